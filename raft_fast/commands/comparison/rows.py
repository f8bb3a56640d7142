"""Reads a comparison's rows, and splits them: for training, for validation, and for the test."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.commands.comparison.settings import CompareConfig, methods_of
from raft_fast.commands.inputs import ModelFit, task_to_train_from
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.data.overlap import describe_overlap, prompt_key, without_prompts_of
from raft_fast.data.reading import TEST, TRAINING, VALIDATION, Part, read_data_set, report_bad_rows
from raft_fast.data.splitting import Splits, split_rows
from raft_fast.data.trainable import without_misplaced_traces
from raft_fast.errors import UserError
from raft_fast.evaluation.trained_on import read_trained_on
from raft_fast.judge import load_matcher
from raft_fast.objectives import OBJECTIVES

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder

_NEED_FOR_VALIDATION = "only several betas, and --eval-every, need them"

# {split: the row ids in rows/} of a comparison that an earlier release began, whose splitter was a different one
StoredSplit = Mapping[str, Container[str]]


@dataclass(frozen=True)
class Rows:
    splits: dict[str, list[Example]]  # "train", "validation" and "test"
    warnings: list[str]
    encoder: "SequenceEncoder"  # it holds the task of all three


def _read(config: CompareConfig, fit: ModelFit, task: Task | None) -> Splits:
    """Returns the rows of --data, --eval-data and --test-data."""
    assert config.data
    parts = {"train": Part(config.data, TRAINING, fit)}
    if config.eval_data:
        parts["validation"] = Part(config.eval_data, VALIDATION, fit)
    if config.test_data:
        parts["test"] = Part(config.test_data, TEST, fit)
    readings = read_data_set(list(parts.values()), config, task)
    report_bad_rows(readings, config.skip_bad_rows)
    good = {name: reading.good for name, reading in zip(parts, readings, strict=True)}
    if config.test_data and not without_prompts_of(good["test"], good["train"]):
        raise UserError(
            "every test row is a training row, so a verdict would only measure memory; give other rows as "
            "--test-data, or leave that flag out to hold some of --data out"
        )
    return Splits(good["train"], good.get("validation", []), good.get("test", []))


def _with_held_out(given: Splits, config: CompareConfig) -> Splits:
    """Holds out of the training rows each split that the user gave no file for. It is the same for every seed.

    Validation rows that would only calibrate the confidence are held out if the rows can spare them.
    """
    if any(row.candidates for row in given.train):
        with suppress(UserError):
            return _split(given, config, validates=True)
    return _split(given, config, config.needs_validation)


def _split(given: Splits, config: CompareConfig, validates: bool) -> Splits:
    n_validation = 0
    n_test = 0
    remedies = []
    if validates and not given.validation:
        n_validation = max(round(config.validation_share * len(given.train)), 1)
        remedies.append(f"give validation rows as --eval-data ({_NEED_FOR_VALIDATION})")
    if not given.test:
        n_test = max(round(config.test_share * len(given.train)), 1)
        remedies.append("give test rows as --test-data")
    if not remedies:
        return given
    try:
        held_out = split_rows(given.train, n_validation, n_test)
    except UserError as error:
        raise UserError("; ".join([str(error), *remedies])) from None
    return Splits(held_out.train, given.validation or held_out.validation, given.test or held_out.test)


def _with_stored_split(given: Splits, config: CompareConfig, stored: StoredSplit) -> Splits:
    """Holds out the rows that were held out then. A new row goes to training, and so shows up as a change."""
    holds_out_validation = config.needs_validation and not given.validation
    holds_out_test = not given.test
    # Held-out rows that `_without_leaks` removed were not stored.
    tested = set(map(prompt_key, given.test))
    earlier = read_trained_on(config.adapter)
    were_trained_on = earlier.has_seen(given.train) if earlier else [False] * len(given.train)

    splits = Splits([], list(given.validation), list(given.test))
    for row, was_trained_on in zip(given.train, were_trained_on, strict=True):
        if row.id in stored["train"]:
            splits.train.append(row)
        elif holds_out_validation and (row.id in stored["validation"] or prompt_key(row) in tested):
            splits.validation.append(row)
        elif holds_out_test and (row.id in stored["test"] or was_trained_on):
            splits.test.append(row)
        else:
            splits.train.append(row)
    if not (splits.train and splits.test) or (holds_out_validation and not splits.validation):
        return _with_held_out(given, config)
    return splits


def _trained_by_all(rows: list[Example], config: CompareConfig, warnings: list[str]) -> list[Example]:
    """Returns the rows that every method trains on, and adds a warning about those without a pair."""
    remedy = "`raft-fast sample --fill-pairs` adds pairs"
    if config.filled_traces == "drop":
        remedy = "--filled-traces drop has left out any that `sample` filled in"
    elif any(row.filled_traces for row in rows):
        remedy = "a better teacher may give more pairs"
    paired = [row for row in rows if row.has_pair]
    if not paired:
        raise UserError(f"no training row has a right and a wrong trace; {remedy}")
    if len(paired) == len(rows):
        return rows
    lacking = f"{len(rows) - len(paired)} of {len(rows)} training rows lack a pair"
    if config.unpaired == "drop":
        lost = lost_classes(rows, paired)
        classes = f", nor on the classes {describe_classes(lost)}" if lost else ""
        warnings.append(f"{lacking}, and no method trains on them{classes}; {remedy}.")
        return paired
    for method in methods_of(config):
        if OBJECTIVES[method.objective].required_traces(config.unpaired):
            raise UserError(
                f"{lacking}, which {method.title} needs; pass --unpaired drop to leave them out for all methods"
            )
    warnings.append(f"{lacking}, so RAFT trains on them as SFT does; {remedy}.")
    return rows


def _without_leaks(splits: Splits, config: CompareConfig, warnings: list[str]) -> Splits:
    """Leaves out the test rows that the runs or --adapter train on, and the validation rows in another split."""
    test = without_prompts_of(splits.test, splits.train)
    earlier = read_trained_on(config.adapter)
    if earlier:
        test = [row for row, is_seen in zip(test, earlier.has_seen(test), strict=True) if not is_seen]
        if not test:
            raise UserError(f"--adapter {config.adapter} trained on every test row; give other rows as --test-data")
    n_trained = len(splits.test) - len(test)
    if n_trained:
        warnings.append(f"{n_trained} of {len(splits.test)} test rows are training rows too, and are not tested.")

    validation = without_prompts_of(splits.validation, splits.test + splits.train)
    if config.needs_validation and not validation:
        raise UserError(f"every validation row is a test row or a training row; give others ({_NEED_FOR_VALIDATION})")
    n_shared = len(splits.validation) - len(validation)
    if n_shared:
        count = f"{n_shared} of {len(splits.validation)} validation rows"
        warnings.append(f"{count} are test rows too, or training rows, and are left out of validation.")

    for name, held_out in (("Test", test), ("Validation", validation)):
        overlap = describe_overlap(splits.train, held_out)
        if overlap:
            warnings.append(f"{name} accuracy may be inflated: {overlap}.")
    return Splits(splits.train, validation, test)


def read_splits(
    config: CompareConfig, template: TemplateOptions | None = None, stored: StoredSplit | None = None
) -> Rows:
    """Reads each file once, under one task.

    A comparison that is resumed gives its `template`, so that all its runs have one date and one format. One that an
    earlier release began also gives its `stored` split.
    """
    task = task_to_train_from(config)
    if template:
        task = task.model_copy(update={"template": template})
    fit = ModelFit(config, task)
    given = _read(config, fit, task)
    splits = _with_stored_split(given, config, stored) if stored else _with_held_out(given, config)
    warnings: list[str] = []
    training = _trained_by_all(without_misplaced_traces(splits.train, load_matcher(config.matcher)), config, warnings)
    splits = _without_leaks(Splits(training, splits.validation, splits.test), config, warnings)
    return Rows(vars(splits), warnings, fit.encoder_for(splits.train))
