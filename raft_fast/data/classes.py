"""A task's classes: how their names are spelled, whether answers are classes at all, and each row's class."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from raft_fast.batch.example import Example
from raft_fast.data.formats import read_text
from raft_fast.data.traces import is_long
from raft_fast.errors import UserError
from raft_fast.judge.choices import choice_meant
from raft_fast.judge.classes import BETWEEN_LABELS, as_words
from raft_fast.judge.matching import choice_of_label

_MOST_SEEN_ONCE = 0.05  # of the rows. Open answers have many more that stand alone.
_MOST_NAMED = 10
SENTIMENT_OF = {"negative": "negative", "neg": "negative", "positive": "positive", "pos": "positive"}


def readable(name: str) -> str:
    """`001.Black_footed_Albatross` and `n02085620-Chihuahua` lose their numbers; `707-320` and `1.5` keep theirs."""
    return re.sub(r"^(\d+\.(?=[^\W\d])|n\d{8}-)", "", name).replace("_", " ").strip() or name


def class_key(name: str) -> str:
    """Normalises a class name, so that its different spellings compare equal."""
    name = unicodedata.normalize("NFKC", readable(name)).removesuffix(".")
    return SENTIMENT_OF.get(as_words(name), as_words(name))


@functools.lru_cache(maxsize=8)
def _by_key(classes: tuple[str, ...]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in classes:
        names[class_key(name)].append(name)
    return dict(names)


def as_class(label: str, classes: tuple[str, ...]) -> str:
    """Returns the one class that the label spells, or else the label."""
    matches = _by_key(classes).get(class_key(label), [])
    return matches[0] if len(matches) == 1 else label


def merged(label_sets: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Returns the names of all the sets, sorted. Of two spellings, a whole list's is taken before a single label's."""

    def precedence(labels: tuple[str, ...]) -> tuple[object, ...]:
        is_single = len(labels) == 1
        return is_single, is_single and labels[0] != class_key(labels[0]), labels

    names: list[str] = []
    known: set[str] = set()
    for labels in sorted(set(label_sets), key=precedence):
        names += [label for label in labels if class_key(label) not in known]
        known.update(map(class_key, labels))
    return tuple(sorted(names))


def read_classes(flag: Sequence[str]) -> tuple[str, ...]:
    """Returns the distinct names that --classes gives. A single value is a file with one name on each line."""
    names = flag
    if len(flag) == 1:
        if not Path(flag[0]).is_file():
            raise UserError(f"--classes: there is no file {flag[0]}; give one, or the names with spaces between them")
        names = read_text(Path(flag[0])).split("\n")
    names = [unicodedata.normalize("NFC", name.strip()) for name in names]
    classes = tuple(dict.fromkeys(filter(None, names)))
    if flag and len(classes) < 2:
        raise UserError(f"--classes {' '.join(flag)}: a task needs two classes or more; a file has one on each line")
    return classes


def listed_labels(answers: Iterable[str], known: Iterable[str] = (), must_list: bool = False) -> tuple[str, ...]:
    """Returns all the labels if any answer lists several, as `price, delivery` does; and else none.

    Its parts must be among a source's `known` classes. Or else each must occur in another answer too, and one of them
    alone, so that `Salem, Oregon` is one label. With `must_list`, training has shown that they are lists.
    """
    known = set(known)
    distinct = set(answers) - known
    lists = [set(BETWEEN_LABELS.split(answer)) for answer in distinct]
    counts = Counter(label for labels in lists for label in labels)
    for labels in lists:
        recur = labels & distinct and all(counts[label] > 1 for label in labels)
        if must_list or (len(labels) > 1 and (recur or labels <= known)):
            return tuple(sorted(known.union(counts)))
    return ()


def _recur(answers: Sequence[str]) -> bool:
    return list(Counter(answers).values()).count(1) <= _MOST_SEEN_ONCE * len(answers)


def classes_among(answers: Sequence[str], are_labels: bool) -> tuple[str, ...]:
    """Returns the classes that the answers to one question plainly are, each in its commonest spelling; or else none.

    `are_labels` says that their column is named so. Other answers must be short words, and nearly all recur.
    """
    counts = Counter(answers)
    are_short = sum(map(is_long, counts)) <= len(counts) / 2
    if are_labels:
        are_classes = are_short or _recur(answers)
    else:
        are_words = all(any(map(str.isalpha, answer)) for answer in counts)
        are_classes = are_short and are_words and _recur(answers)
    if not are_classes:
        return ()
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        # `a` and `A` may be two letters, and `1.crane` and `2.crane` two things.
        is_word = len(name) > 1 and not any(map(str.isdigit, name))
        spellings.setdefault(class_key(name) if is_word else f"={name}", name)
    return tuple(sorted(spellings.values())) if len(spellings) > 1 else ()


def choice_named(answer: str, choices: Sequence[str]) -> str | None:
    """Returns the choice that an answer names by its text or its letter, or None."""
    return choice_of_label(answer, choices) or choice_meant(answer, choices)


def label_of(row: Example) -> str:
    """Returns the row's answer, spelled out if it is a choice's letter."""
    return choice_of_label(row.answer, row.choices) or row.answer


def class_labels(rows: Sequence[Example]) -> list[str] | None:
    """Returns each row's class, or None unless the answers are classes.

    They are if all rows have the task's classes or the same choices; or one question, or answers that nearly all recur.
    """
    labels = [label_of(row) for row in rows]
    if rows and all(row.classes for row in rows):
        return labels
    if len({frozenset(row.choices) for row in rows}) != 1:
        return None
    has_one_question = len({row.question for row in rows}) == 1
    return labels if rows[0].choices or (len(set(labels)) > 1 and (has_one_question or _recur(labels))) else None


def lost_classes(rows: Sequence[Example], kept: Iterable[Example]) -> list[str]:
    """Returns the classes of `rows` that none of `kept` has."""
    labels = class_labels(rows)
    return sorted(set(labels) - set(map(label_of, kept))) if labels else []


def describe_classes(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more
