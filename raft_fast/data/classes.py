"""Detects a classification task, and finds the class of each row."""

from collections import Counter
from collections.abc import Iterable, Sequence

from raft_fast.batch.example import Example
from raft_fast.judge.choices import choice_meant
from raft_fast.judge.matching import choice_of_label

_MOST_SEEN_ONCE = 0.05  # of the rows. Open answers have many more that stand alone.
_MOST_NAMED = 10


def choice_named(answer: str, choices: Sequence[str]) -> str | None:
    """Returns the choice that an answer names by its text or its letter, or None."""
    return choice_of_label(answer, choices) or choice_meant(answer, choices)


def label_of(row: Example) -> str:
    """Returns the row's answer, spelled out if it is a choice's letter."""
    return choice_of_label(row.answer, row.choices) or row.answer


def class_labels(rows: Sequence[Example]) -> list[str] | None:
    """Returns each row's class, or None unless the answers are classes.

    They are if all rows have the same choices; or, without choices, one question, or answers that nearly all recur.
    """
    if len({frozenset(row.choices) for row in rows}) != 1:
        return None
    labels = [label_of(row) for row in rows]
    counts = Counter(labels)
    answers_recur = list(counts.values()).count(1) <= _MOST_SEEN_ONCE * len(rows)
    has_one_question = len({row.question for row in rows}) == 1
    return labels if rows[0].choices or (len(counts) > 1 and (has_one_question or answers_recur)) else None


def lost_classes(rows: Sequence[Example], kept: Iterable[Example]) -> list[str]:
    """Returns the classes of `rows` that none of `kept` has."""
    labels = class_labels(rows)
    return sorted(set(labels) - set(map(label_of, kept))) if labels else []


def describe_classes(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more
