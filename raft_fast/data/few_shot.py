"""Draws seeded few-shot splits, as the paper's experiments use. Rows that are not asked for are in no split."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from raft_fast.batch.example import Example
from raft_fast.data.classes import label_of, spare_rows, stratified
from raft_fast.data.splitting import question_key
from raft_fast.errors import UserError
from raft_fast.files import checksum


@dataclass(frozen=True, eq=False)
class Row:
    example: Example  # its images need not have been looked at
    images: tuple[Path, ...]
    is_test: bool = False  # by the publisher's split


def _arranged(rows: Sequence[Row], arrange: Callable[[Sequence[Example]], list[int]] = stratified) -> list[Row]:
    return [rows[index] for index in arrange([row.example for row in rows])]


def _without(rows: Sequence[Row], taken: Sequence[Row]) -> list[Row]:
    gone = set(taken)
    return [row for row in rows if row not in gone]


class _Drawer:
    """Takes rows for one split after another. None shares an image, or without images a question, with an earlier."""

    def __init__(self) -> None:
        self._checksum = cache(checksum)  # only the images of rows that come up are read
        self._used: set[str] = set()

    def _subjects(self, row: Row) -> list[str]:
        return [self._checksum(image) for image in row.images] or [question_key(row.example)]

    def take(self, candidates: Sequence[Row], most: int | None, by_class: bool = False) -> list[Row]:
        """Returns the first `most` candidates that are free, or so many of each class."""
        taken = []
        counts = Counter[str]()
        for row in candidates:
            kind = label_of(row.example) if by_class else ""
            if most is not None and counts[kind] >= most:
                continue
            if self._used.isdisjoint(self._subjects(row)):
                taken.append(row)
                counts[kind] += 1
        for row in taken:
            self._used.update(self._subjects(row))
        return taken


def few_shot_splits(
    rows: Sequence[Row], seed: int, shots: int | None, n_training: int | None, n_validation: int, n_test: int | None
) -> dict[str, list[Row]]:
    """Returns {split: rows}. The test rows are the published ones, or else those that the other splits leave.

    For one seed, a smaller training split is part of a larger one. Each split has as many classes as it can.
    """
    shuffled = sorted(rows, key=lambda row: random.Random(f"{seed} {row.example.id}").random())
    drawer = _Drawer()
    published = drawer.take([row for row in shuffled if row.is_test], None)
    others = _without(shuffled, published)
    validation = drawer.take(_arranged(others, spare_rows), n_validation)
    others = _without(others, validation)
    training = drawer.take(_arranged(others), shots or n_training, by_class=bool(shots))
    test = _arranged(published)[:n_test]
    if not published:
        test = drawer.take(_arranged(_without(others, training)), n_test)

    if shots:
        counts = Counter(label_of(row.example) for row in training)
        short = sorted(name for name in {label_of(row.example) for row in rows} if counts[name] < shots)
        if short:
            raise UserError(f"--shots {shots}: too few training rows for {len(short)} classes, such as {short[0]!r}")
    for flag, asked, found in (("--validation", n_validation, validation), ("--examples", n_training, training)):
        if asked and len(found) < asked:
            raise UserError(f"{flag} {asked}: only {len(found)} rows are left for it")
    if not training:
        raise UserError("no rows are left for training; set or lower --shots or --examples")
    if not test and n_test != 0:
        raise UserError("no rows are left for testing; set or lower --shots or --examples")
    return {"train": training, "validation": validation, "test": test}
