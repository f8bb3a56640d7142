"""Splits rows into training, validation and test rows that do not overlap, and draws few-shot subsets.

A result depends on the seed and on the rows' content, not on their ids or their order. Each list keeps the input order.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from raft_fast.batch.example import Example
from raft_fast.data.classes import class_labels, label_of
from raft_fast.data.overlap import folded, group_numbers, prompt_key
from raft_fast.errors import UserError

WHY_SIZES_DIFFER = "rows that share a prompt, an image or a conversation stay together, and every class keeps some"

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]
    test: list[Example]


@dataclass(frozen=True)
class _Group:
    indices: list[int]
    classes: set[str]  # empty unless the answers are classes


def _classes(rows: Sequence[Example], numbers: Sequence[int]) -> list[str] | None:
    """Returns each row's class, or None if the answers are no classes."""
    labels = class_labels(rows)
    if labels is None or rows[0].choices:
        return labels
    # Open answers can look like classes: captions share one question, and repeated lines repeat their answer.
    n_groups = Counter(label for label, _ in set(zip(labels, numbers, strict=True)))
    n_in_one_group = list(n_groups.values()).count(1)
    if n_in_one_group > n_groups.total() / 2:
        return None
    return labels


def _subject(row: Example) -> str:
    """Returns the text that seeds a row's position in the shuffle: an image's digest, or else its turns."""
    if row.images:
        return min(image.digest for image in row.images)
    return folded(" ".join([*(turn.text for turn in row.history), row.question]))


def _shuffled_groups(rows: Sequence[Example], seed: int) -> list[_Group]:
    numbers = group_numbers(rows)
    labels = _classes(rows, numbers)
    members = defaultdict(list)
    for index, number in enumerate(numbers):
        members[number].append(index)
    subjects = [min(_subject(rows[index]) for index in indices) for indices in members.values()]
    n_with_subject = Counter(subjects)

    placed = []
    for indices, subject in zip(members.values(), subjects, strict=True):
        if n_with_subject[subject] > 1:  # such groups differ in their choices or their system prompt
            subject += min(prompt_key(rows[index]) for index in indices)
        classes = {labels[index] for index in indices} if labels else set()
        placed.append((random.Random(f"{seed} {subject}").random(), _Group(indices, classes)))
    return [group for _, group in sorted(placed, key=lambda pair: pair[0])]


def _stratified(items: Sequence[_Item], classes: Sequence[str]) -> list[_Item]:
    """Reorders the items so that one of each class comes first, and every longer prefix has the classes' shares."""
    sizes = Counter(classes)
    seen = Counter[str]()
    places = []
    for name in classes:
        places.append((seen[name] + 0.5) / sizes[name] if seen[name] else 0.0)
        seen[name] += 1
    return [items[index] for index in sorted(range(len(items)), key=places.__getitem__)]


def _hold_out(groups: Sequence[_Group], n_wanted: int) -> set[int]:
    """Returns the row indices of whole groups, about `n_wanted` of them. Leaves a group of every class."""
    n_groups = Counter(name for group in groups for name in group.classes)
    n_rows = sum(len(group.indices) for group in groups)
    taken: set[int] = set()

    def can_spare(group: _Group) -> bool:
        leaves_rows = len(taken) + len(group.indices) < n_rows
        return leaves_rows and all(n_groups[name] > 1 for name in group.classes)

    rarest_classes = [min(sorted(group.classes), key=n_groups.__getitem__, default="") for group in groups]
    too_large = []
    for group in _stratified(groups, rarest_classes):
        if len(taken) + len(group.indices) > n_wanted:
            too_large.append(group)
        elif can_spare(group):
            taken.update(group.indices)
            n_groups.subtract(group.classes)

    # One more group overshoots, but may still come nearer.
    n_short = n_wanted - len(taken)
    smallest = min(filter(can_spare, too_large), key=lambda group: len(group.indices), default=None)
    if smallest and n_short and (not taken or len(smallest.indices) < 2 * n_short):
        taken.update(smallest.indices)
    return taken


def split_rows(rows: Sequence[Example], n_validation: int, n_test: int, seed: int = 0) -> Splits:
    """Holds out whole groups, as close to the requested sizes as possible. Every class keeps training rows.

    The test rows do not depend on `n_validation`. Raises a UserError if a split that is asked for would be empty.
    """
    if n_validation + n_test >= len(rows):
        raise UserError(f"holding out {n_validation + n_test:,} of {len(rows):,} rows leaves none for training")
    groups = _shuffled_groups(rows, seed)
    test = _hold_out(groups, n_test)
    others = [group for group in groups if group.indices[0] not in test]
    validation = _hold_out(others, n_validation)
    for purpose, n_wanted, indices in (("testing", n_test, test), ("validation", n_validation, validation)):
        if n_wanted and not indices:
            raise UserError(
                f"the {len(rows):,} rows have none to spare for {purpose}: they form {len(groups):,} group(s), "
                f"since {WHY_SIZES_DIFFER}"
            )

    splits = Splits([], [], [])
    for index, row in enumerate(rows):
        if index in test:
            splits.test.append(row)
        elif index in validation:
            splits.validation.append(row)
        else:
            splits.train.append(row)
    return splits


def draw(rows: Sequence[Example], count: int | None, seed: int, per_class: bool = False) -> list[Example]:
    """Returns at most `count` rows, in all or of each class; all rows if it is None.

    A draw covers as many classes as it can, and for one seed a smaller draw is part of a larger one.
    """
    n_copies = Counter[str]()
    places = {}
    for row in sorted(rows, key=lambda row: (row.answer, row.positives, row.negatives)):
        key = prompt_key(row)
        n_copies[key] += 1  # or the copies of one prompt would be drawn together
        places[row] = random.Random(f"{seed} {key} {n_copies[key]}").random()
    shuffled = sorted(rows, key=places.__getitem__)

    if per_class:
        by_class = defaultdict(list)
        for row in shuffled:
            by_class[label_of(row)].append(row)
        drawn = {row for members in by_class.values() for row in members[:count]}
    else:
        drawn = set(_stratified(shuffled, class_labels(shuffled) or [""] * len(rows))[:count])
    return [row for row in rows if row in drawn]


def apart_from(rows: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    """Returns the rows that are in no group with any of `others`."""
    numbers = group_numbers([*rows, *others])
    taken = set(numbers[len(rows) :])
    return [row for row, number in zip(rows, numbers, strict=False) if number not in taken]
