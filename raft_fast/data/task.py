"""Derives the task from the training rows, and applies it to other rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import TypeVar

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.task import Task
from raft_fast.data.classes import as_class, classes_among, listed_labels, merged
from raft_fast.data.overlap import prompt_key

_Value = TypeVar("_Value")
_PARAGRAPH_BREAK = "\n\n"
NO_QUESTION = "\ufdd0"  # a noncharacter, which stands for a question that is not known


def _only(values: Iterable[_Value]) -> _Value | None:
    """Returns the value if all are the same, and else None."""
    values = list(values)
    return values[0] if values and values.count(values[0]) == len(values) else None


def released_question(rows: Sequence[Example]) -> str | None:
    """Returns the task's question as earlier releases stored it: as the closing paragraphs that all rows share.

    Returns None if there are none, or if the rows have a `task_question`.
    """
    if not rows or any(row.task_question for row in rows):
        return None
    shared = rows[0].question.split(_PARAGRAPH_BREAK)
    if len(rows) == 1:
        return shared[-1]
    for row in rows:
        paragraphs = row.question.split(_PARAGRAPH_BREAK)
        while shared and paragraphs[-len(shared) :] != shared:
            shared.pop(0)
    return _PARAGRAPH_BREAK.join(shared) or None


def poses(prompt: str, has_images: bool, question: str) -> bool:
    """Returns whether the prompt asks that question about a text before it, or about images."""
    return prompt.endswith(_PARAGRAPH_BREAK + question) or (has_images and prompt == question)


def _whole_question(rows: Sequence[Example]) -> str | None:
    """Returns the question that every row asks. None if they are all the same row, which must not be published."""
    question = _only(row.question for row in rows)
    return question if question and len(set(map(prompt_key, rows))) > 1 else None


def _end_alike(rows: Sequence[Example]) -> bool:
    """Returns whether the rows ask one closing question about different texts."""
    ending = released_question(rows)
    return ending is not None and len(rows) > 1 and all(poses(row.question, False, ending) for row in rows)


def _answer_form(rows: Sequence[Example]) -> str | None:
    """Returns how the rows that have classes or choices all give theirs: as "names" or as "letters". Else None."""
    closed = [row for row in rows if row.candidates]
    if not closed:
        return None
    if all(row.answer in row.candidates for row in closed):
        return "names"
    if all(row.answer in set(ascii_uppercase[: len(row.choices)]) for row in closed):
        return "letters"
    return None


def task_of(training: Sequence[Example], base: Task) -> Task:
    """Returns `base` with the question, choices, classes and system prompt that the training rows have in common."""
    asked = [row for row in training if row.task_question]
    question = _only(row.task_question for row in asked) if asked else _whole_question(training)
    choices = _only(row.choices for row in training)
    rows = "alike"
    if asked and choices is None:
        choices = _only(row.choices for row in asked)
        rows = "mixed"
    if (asked and question is None) or (question and choices is None):
        rows = "unknown"
    elif question is None and _end_alike(training):
        rows = "own question"
    system = _only(row.system for row in training)
    classes = _only(row.classes for row in asked or training)
    found = {"question": question, "choices": choices or (), "classes": classes or (), "system": system, "rows": rows}
    several_labels = bool(question) and any(row.labels for row in asked or training)
    of_answers = {"several_labels": several_labels, "ranks": _answer_form(training), "temperature": None}
    return base.model_copy(update=found | of_answers)


def asked_as_trained(row: Example, question: str, task: Task) -> Example:
    """Returns a held-out row with that question and the task's choices, in place of those that it was stored with."""
    assert row.task_question
    text = row.question.removesuffix(row.task_question)
    classes = task.choices or row.classes
    return replace(row, question=text + question, task_question=question, choices=task.choices, classes=classes)


def _takers_of_choices(rows: Sequence[Example], task: Task, is_training: bool) -> set[str]:
    """Returns the ids of the rows that get the task's choices: all of a file's candidates, or none."""
    if not task.choices:
        return set()
    lacking = [row for row in rows if not row.choices]
    if task.rows == "mixed":
        lacking = [row for row in lacking if row.task_question]
    # The file may belong to another task. So the choices must cover most of its answers, and in training all.
    n_misfits = sum(bool(row.answer and replace(row, choices=task.choices).choices_problem()) for row in lacking)
    if is_training:
        belongs = n_misfits == 0
    else:
        ask_the_same = task.question and all(row.question.endswith(task.question) for row in lacking)
        belongs = bool(ask_the_same) or n_misfits < len(lacking) / 2
    return {row.id for row in lacking} if belongs else set()


def with_task(rows: Sequence[Example], task: Task, is_training: bool) -> list[Example]:
    """Returns one file's rows, with the task's choices and system prompt where they have none of their own."""
    takers = _takers_of_choices(rows, task, is_training)
    completed = []
    for row in rows:
        if row.id in takers:
            row = replace(row, choices=task.choices)
        if task.system and not row.system:
            row = replace(row, system=task.system)
        completed.append(row)
    return completed


def _has_classes_of(task: Task, rows: Sequence[Example], is_training: bool) -> bool:
    """Returns whether rows that are asked one question belong to the task. In training, no class may be new."""
    question = rows[0].task_question
    if not task.classes or (task.question and not question):
        return False
    answers = [row.answer for row in rows if row.answer]
    strangers = {answer for answer in set(answers) if as_class(answer, task.classes) not in task.classes}
    if is_training or not strangers:
        return not strangers
    if question and question == task.question:
        return True
    return sum(answer in strangers for answer in answers) < len(answers) / 2


def _classes_and_labels(
    rows: Sequence[Example], given: tuple[str, ...], task: Task, is_training: bool, are_labels: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the rows' classes; or, where an answer may list several, their labels. The other is empty."""
    answers = [row.answer for row in rows if row.answer]
    shown = _only(row.choices for row in rows)
    if shown and not given:
        are_classes = task.classes == shown or any(row.classes == shown for row in rows)
        return shown if are_classes else (), ()
    if not given and _has_classes_of(task, rows, is_training):
        return task.classes, ()
    known = given or merged(row.classes for row in rows)
    must_list = task.several_labels and not is_training and rows[0].task_question == task.question
    labels = listed_labels(answers, known, must_list)
    if labels:
        return (), labels
    if given:
        return given, ()
    if known:
        return tuple(sorted({as_class(answer, known) for answer in set(answers)}.union(known))), ()
    if rows[0].task_question or _whole_question(rows):
        return classes_among(answers, are_labels), ()
    return (), ()


def with_classes(
    rows: Sequence[Example], given: tuple[str, ...], task: Task, is_training: bool, are_labels: bool
) -> list[Example]:
    """Returns rows that are asked one question with their classes, and their answers spelled as those are.

    The classes are the `given` ones, the choices that the rows are shown, the task's, those of the rows' sources, or
    else the answers. `are_labels` says that the answers' column is named so.
    """
    classes, labels = _classes_and_labels(rows, given, task, is_training, are_labels)
    spelled = {answer: as_class(answer, classes) for answer in {row.answer for row in rows}}
    completed = []
    for row in rows:
        choices = row.choices
        if given and (choices or (row.task_question and not task.question)):  # or the weights trained without any
            choices = classes if len(classes) <= MOST_CHOICES else ()
        completed.append(replace(row, answer=spelled[row.answer], choices=choices, classes=classes, labels=labels))
    return completed
