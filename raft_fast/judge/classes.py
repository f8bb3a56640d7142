"""Looks an answer up among a task's classes or labels. A name is only a name here: 4.1 is not 4.10, nor B B-."""

import functools
import re
from collections import defaultdict

from raft_fast.batch.example import Example
from raft_fast.judge.leftovers import split_explanation, without_lead
from raft_fast.judge.text import plain

BETWEEN_LABELS = re.compile(r"\s*[,;|]\s*")
_BETWEEN_WORDS = re.compile(r"_|(?<=[^\W\d])-(?=[^\W\d])")  # not the sign in B- or in -1


def as_words(name: str) -> str:
    """Returns the name in lower case, with spaces between its words."""
    return _BETWEEN_WORDS.sub(" ", name.casefold())


def _spellings(name: str) -> tuple[str, str, str]:
    """From the strictest to the loosest."""
    return name.strip(), plain(name), as_words(plain(name))


@functools.lru_cache(maxsize=16)
def _by_spelling(names: tuple[str, ...]) -> dict[tuple[int, str], set[str]]:
    found = defaultdict(set)
    for name in names:
        for spelling in enumerate(_spellings(name)):
            found[spelling].add(name)
    return dict(found)


def name_spelled(text: str, names: tuple[str, ...]) -> str | None:
    """Returns the one name that the text is, by the strictest comparison that finds any."""
    for spelling in enumerate(_spellings(text)):
        found = _by_spelling(names).get(spelling, set())
        if len(found) == 1:
            return min(found)
    return None


def _readings(answer: str) -> list[str]:
    """Returns the answer, then without its explanation, and then without a lead such as "it is"."""
    claim = split_explanation(answer)[0]
    return [answer, claim, without_lead(claim, "")]


def class_stated(answer: str, classes: tuple[str, ...]) -> str | None:
    """Returns the class that an answer names and nothing more, or None."""
    if not classes:
        return None
    for reading in _readings(answer):
        name = name_spelled(reading, classes)
        if name:
            return name
    return None


def _listed(text: str, labels: tuple[str, ...]) -> set[str | None]:
    """Returns the labels that the text lists, with None for an item that is no label."""
    found: set[str | None] = set()
    for item in BETWEEN_LABELS.split(text.strip("[] ")):
        name = name_spelled(item, labels)
        if name:
            found.add(name)
        else:  # "and" may also be part of a label
            found.update(name_spelled(part, labels) for part in re.split(r"(?:^| )and |\n", item) if part)
    return found


def lists_the_labels(answer: str, row: Example) -> bool | None:
    """Returns whether an answer lists the row's labels and no other, in any order. None unless it lists only labels."""
    for reading in _readings(answer):
        given = _listed(reading, row.labels)
        if given and None not in given:
            return any(given == _listed(accepted, row.labels) for accepted in row.accepted_answers)
    return None
