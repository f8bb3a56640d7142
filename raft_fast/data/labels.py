"""Chooses one question and one list of classes for the images and texts that have no question of their own."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from raft_fast.batch.example import MOST_CHOICES
from raft_fast.batch.task import Task
from raft_fast.data.classes import SENTIMENT_OF, as_class, class_key, listed_labels, merged, readable
from raft_fast.data.conversations import without_image_markers
from raft_fast.data.layouts import Draft, Unasked
from raft_fast.data.records import as_text
from raft_fast.errors import UserError

SENTIMENTS = "negative", "positive"
REVIEW_QUESTION = "Is this review negative or positive?"
_IMAGE_QUESTION = "What is shown in this image?"
_TEXT_QUESTION = "What is the label of this text?"
DEFAULT_QUESTIONS = REVIEW_QUESTION, _IMAGE_QUESTION, _TEXT_QUESTION


class Labelled(NamedTuple):
    """A row that still needs a question. Its label is the draft's answer, which is empty for `predict`."""

    draft: Draft
    content: Unasked
    usual_question: str | None  # of its published set
    is_training: bool

    @property
    def label(self) -> str:
        answer = self.draft.answer
        names = _readable_classes(self.content.classes)
        if answer not in names and readable(answer) in names:
            return readable(answer)
        return answer


@functools.lru_cache(maxsize=8)
def _readable_classes(classes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns a source's classes as a prompt names them."""
    written = tuple(unicodedata.normalize("NFC", name.strip()) for name in classes)
    names = tuple(map(readable, written))
    # ImageNet has two classes called "crane", which only their numbers tell apart.
    return names if len(set(names)) == len(set(written)) else written


def _are_sentiments(names: Iterable[str]) -> bool:
    return all(name.lower() in SENTIMENT_OF for name in names)


def _label_sets(rows: Sequence[Labelled]) -> set[tuple[str, ...]]:
    """Returns each source's list of classes, and the distinct labels of the rows that come without one."""
    found = {_readable_classes(row.content.classes) for row in rows if row.content.classes}
    for row in rows:
        own = row.draft.choices
        if own and _are_sentiments(own.texts) and not _are_sentiments([row.label]):
            continue  # a letter, a position or a mistake, but no further class
        if row.label and not row.content.classes:
            found.add((row.label,))
    return found


def _own_task(rows: Sequence[Labelled], question: str | None) -> tuple[str, tuple[str, ...]]:
    """Returns the question and the choices that these rows call for. `question` is the one that was given, if any."""
    label_sets = _label_sets(rows)
    names = {name for labels in label_sets for name in labels}
    are_texts = all(row.content.text for row in rows)
    if are_texts and _are_sentiments(names) and (names or question == REVIEW_QUESTION):
        return question or REVIEW_QUESTION, SENTIMENTS
    known = merged(row.content.classes for row in rows)
    has_sentiments = are_texts and set(SENTIMENTS) <= set(map(class_key, names))
    choices = merged(label_sets) if known or has_sentiments else ()
    if len(choices) > MOST_CHOICES or listed_labels([row.label for row in rows], known):
        choices = ()
    return question or (_TEXT_QUESTION if are_texts else _IMAGE_QUESTION), choices


def _covers(choices: tuple[str, ...], rows: Iterable[Labelled]) -> bool:
    labels = {row.label for row in rows if row.label and not row.draft.choices}
    return all(as_class(label, choices) in choices for label in labels)


def _question_and_choices(rows: Sequence[Labelled], flag: str | None, task: Task) -> tuple[str, tuple[str, ...]]:
    """Returns the task's question and choices, unless --question or new classes in the training rows override them."""
    training = [row for row in rows if row.is_training]
    if task.rows == "own question" and not (flag or training):
        raise UserError(
            f"{rows[0].draft.example.source} has no question, and the training rows all end in one of their own; "
            "give that as --question"
        )
    has_new_classes = bool(task.choices) and not _covers(task.choices, training)
    if task.question and flag in (None, task.question) and task.rows != "unknown" and not has_new_classes:
        return task.question, task.choices
    saved_question = None if has_new_classes else task.question
    question, choices = _own_task(rows, flag or saved_question or rows[0].usual_question)
    if task.choices and _covers(task.choices, rows):
        return question, task.choices
    return question, choices


def _ask(row: Labelled, question: str, choices: tuple[str, ...]) -> None:
    draft = row.draft
    text = row.content.text
    if text and choices == SENTIMENTS:
        text = text.replace("<br />", "\n").strip()  # IMDb's line breaks
    if text:
        asked = unicodedata.normalize("NFC", question).rstrip()
        whole = f"{text}\n\n{asked}"
    else:
        asked = without_image_markers(as_text("--question", question))
        whole = asked
    shown = () if draft.choices else choices
    classes = () if draft.choices else choices or _readable_classes(row.content.classes)
    draft.example = replace(draft.example, question=whole, choices=shown, task_question=asked, classes=classes)
    draft.answer = as_class(row.label, choices)


def ask_labelled_rows(rows: Sequence[Labelled], flag: str | None, task: Task) -> None:
    """Fills in the drafts' questions and classes. `flag` is --question, and `task` what has been decided before.

    Rows with the same question get the same choices, so a prompt never reveals its row's label.
    """
    by_question = defaultdict(list)
    for row in rows:
        is_text = bool(row.content.text)
        by_question[flag or row.usual_question or is_text].append(row)
    for alike in by_question.values():
        question, choices = _question_and_choices(alike, flag, task)
        for row in alike:
            _ask(row, question, choices)
