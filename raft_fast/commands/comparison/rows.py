"""Reads a comparison's rows, and settles which are for training, for choosing beta, and for the verdict."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from raft_fast.batch.example import Example
from raft_fast.commands.comparison.settings import CompareConfig, methods_of
from raft_fast.data.classes import describe_classes, lost_classes, spare_rows
from raft_fast.data.reading import (
    TEST,
    TRAINING,
    VALIDATION,
    RowCheck,
    describe_overlap,
    prompt_identity,
    read_rows,
    report_bad_rows,
)
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES

_ONE_BETA = "give other rows as --eval-data, or one beta as --betas"


@dataclass(frozen=True)
class Rows:
    splits: dict[str, list[Example]]  # "train", "validation" and "test"
    warnings: list[str]


def _subject(row: Example) -> Hashable:
    return row.images or prompt_identity(row)


def _held_out(rows: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Returns training and validation rows that share no question or image. The seeds have no say in it."""
    shuffled = sorted(rows, key=lambda row: random.Random(f"validation {row.id}").random())
    spare = spare_rows(shuffled)[: max(round(share * len(rows)), 1)]
    subjects = {_subject(shuffled[index]) for index in spare}
    training, validation = ([row for row in rows if (_subject(row) in subjects) == side] for side in (False, True))
    if not (training and validation):
        raise UserError(f"the {len(rows)} training rows have none to spare for choosing beta; {_ONE_BETA}")
    return training, validation


def _trained_by_all(rows: list[Example], config: CompareConfig, warnings: list[str]) -> list[Example]:
    paired = [row for row in rows if row.has_pair]
    if not paired:
        raise UserError("no training row has a right and a wrong trace; add them with `raft-fast sample --fill-pairs`")
    if len(paired) == len(rows):
        return rows
    lacking, remedy = (
        f"{len(rows) - len(paired)} of {len(rows)} training rows lack a pair",
        "sample --fill-pairs adds pairs",
    )
    if config.unpaired == "drop":
        lost = lost_classes(rows, paired)
        classes = f", nor on the classes {describe_classes(lost)}" if lost else ""
        warnings.append(f"{lacking}, and no method trains on them{classes}; {remedy}.")
        return paired
    for method in methods_of(config):
        if OBJECTIVES[method.objective].imitates != "answer":
            raise UserError(
                f"{lacking}, which {method.title} needs; pass --unpaired drop to leave them out for all methods. "
                f"Otherwise, {remedy}"
            )
    warnings.append(f"{lacking}, so RAFT trains on them as SFT does; {remedy}.")
    return rows


def read_splits(config: CompareConfig, fits: RowCheck) -> Rows:
    assert config.data and config.test_data
    readings = [read_rows(config.data, config, TRAINING, fits), read_rows(config.test_data, config, TEST, fits)]
    readings += [read_rows(config.eval_data, config, VALIDATION, fits)] if config.eval_data else []
    report_bad_rows(readings, config.skip_bad_rows)
    training, test, validation = readings[0].good, readings[1].good, readings[2].good if config.eval_data else []
    if config.needs_validation and not validation:
        training, validation = _held_out(training, config.validation_share)

    warnings, tested = list[str](), set(map(prompt_identity, test))
    untested = [row for row in validation if prompt_identity(row) not in tested]
    if validation and not untested:
        raise UserError(f"every validation row is a test row, and beta must not be chosen on those; {_ONE_BETA}")
    if n_tested := len(validation) - len(untested):
        warnings.append(
            f"{n_tested} of {len(validation)} validation rows are test rows too, and are left out of validation."
        )
    training = _trained_by_all(training, config, warnings)
    for name, held_out in (("Test", test), ("Validation", untested)):
        if overlap := describe_overlap(training, held_out):
            warnings.append(f"{name} accuracy may be inflated: {overlap}.")
    if (n_repeats := len(test) - len(tested)) > 0:
        warnings.append(f"{n_repeats} of {len(test)} test rows repeat another, which makes the intervals too narrow.")
    return Rows({"train": training, "validation": untested, "test": test}, warnings)
