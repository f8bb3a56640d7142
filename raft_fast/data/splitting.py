"""Divides rows into training, validation and test rows, so that nothing held out has been seen in training."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raft_fast.batch.example import Example
from raft_fast.data.classes import class_labels
from raft_fast.errors import UserError


@dataclass(frozen=True)
class Splits:
    """Each keeps the order that its rows came in."""

    train: list[Example]
    validation: list[Example]
    test: list[Example]


@dataclass(frozen=True)
class _Group:
    indices: list[int]
    classes: set[str]  # empty unless the answers are classes


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def question_key(row: Example) -> str:
    """Returns the question and the turns before it, without regard to letter case and spacing."""
    texts = [turn.text for turn in row.history]
    texts.append(row.question)
    return _folded(" ".join(texts))


def _subjects(rows: Sequence[Example]) -> list[list[str]]:
    """Returns what each row is about: the digests of its images, or else its question."""
    questions = Counter(question_key(row) for row in rows if not row.images)
    subjects = []
    for row in rows:
        if row.images:
            subjects.append([image.digest for image in row.images])
            continue
        subject = question_key(row)
        # A file that only ever asks "Which is the odd one out?" has its content in the choices.
        if len(questions) == 1:
            subject += "\n".join(sorted(map(_folded, row.choices)))
        subjects.append([subject])
    return subjects


def group_numbers(rows: Sequence[Example]) -> list[int]:
    """Returns each row's group, numbered from 0 in order of appearance.

    Rows are in one group if a chain of shared images joins them, or if they have no images and share a question.
    """
    from scipy.sparse import coo_array  # here, since --help would wait for it
    from scipy.sparse.csgraph import connected_components

    if not rows:
        return []
    first_row: dict[str, int] = {}
    starts, ends = [], []
    for index, subjects in enumerate(_subjects(rows)):
        for subject in subjects:
            starts.append(index)
            ends.append(first_row.setdefault(subject, index))
    links = coo_array(([True] * len(starts), (starts, ends)), shape=(len(rows), len(rows)))
    _, components = connected_components(links, directed=False)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(component, len(numbers)) for component in components.tolist()]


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


def _shuffled_groups(rows: Sequence[Example], seed: int) -> list[_Group]:
    """The order depends on the seed and on what the rows are about, not on their ids or their order."""
    numbers = group_numbers(rows)
    labels = _classes(rows, numbers)
    subjects = _subjects(rows)
    members = defaultdict(list)
    for index, number in enumerate(numbers):
        members[number].append(index)

    def place(indices: list[int]) -> float:
        subject = min(min(subjects[index]) for index in indices)
        return random.Random(f"{seed} {subject}").random()

    groups = []
    for indices in sorted(members.values(), key=place):
        classes = {labels[index] for index in indices} if labels else set()
        groups.append(_Group(indices, classes))
    return groups


def _stratified(groups: Sequence[_Group], n_groups: Counter[str]) -> list[_Group]:
    """Orders the groups: first one of each class, and then each class by its share.

    `n_groups` counts the groups that hold each class. A group of several classes counts for its rarest.
    """
    kinds = []
    for group in groups:
        kinds.append(min(sorted(group.classes), key=n_groups.__getitem__, default=""))
    sizes = Counter(kinds)
    seen = Counter[str]()
    places = []
    for kind in kinds:
        places.append((seen[kind] + 0.5) / sizes[kind] if seen[kind] else 0.0)
        seen[kind] += 1
    return [groups[index] for index in sorted(range(len(groups)), key=places.__getitem__)]


def _hold_out(groups: Sequence[_Group], n_wanted: int) -> set[int]:
    """Returns the row indices of whole groups, about `n_wanted` of them. Leaves a group of every class."""
    n_groups = Counter(name for group in groups for name in group.classes)
    n_rows = sum(len(group.indices) for group in groups)
    taken: set[int] = set()

    def can_spare(group: _Group) -> bool:
        leaves_rows = len(taken) + len(group.indices) < n_rows
        return leaves_rows and all(n_groups[name] > 1 for name in group.classes)

    too_large = []
    for group in _stratified(groups, n_groups):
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
    """Holds out whole groups, as near to so many rows as they allow. Every class keeps training rows.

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
                f"the {len(rows):,} rows have none to spare for {purpose}: those that share an image or a question "
                f"stay together, which makes {len(groups):,} group(s), and every class keeps training rows"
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
