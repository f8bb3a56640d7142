"""Finds the task that training rows have in common, and gives it to other rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task

_Value = TypeVar("_Value")
_PARAGRAPH_BREAK = "\n\n"


def _only(values: Iterable[_Value]) -> _Value | None:
    """Returns the value if all are the same, and else None."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def shared_question(rows: Sequence[Example]) -> str | None:
    """Returns the question that all the rows ask, or the closing paragraphs that they have in common, or None."""
    if len(rows) == 1:
        return rows[0].question.rpartition(_PARAGRAPH_BREAK)[2]
    shared = rows[0].question.split(_PARAGRAPH_BREAK) if rows else []
    for row in rows:
        paragraphs = row.question.split(_PARAGRAPH_BREAK)
        while shared and paragraphs[-len(shared) :] != shared:
            shared.pop(0)
        if not shared:
            return None
    return _PARAGRAPH_BREAK.join(shared) or None


def with_shared_question(rows: list[Example]) -> list[Example]:
    """Marks what one file's questions all end in as the task's question, unless the rows are marked already."""
    if any(row.task_question for row in rows):
        return rows
    question = shared_question(rows)
    if question is None:
        return rows
    return [replace(row, task_question=question) for row in rows]


def task_of(training: Sequence[Example], base: Task) -> Task:
    """Returns `base` with the question, the choices and the system prompt that the training rows have in common."""
    asked = [row for row in training if row.task_question]
    question = _only(row.task_question for row in asked)
    choices = _only(row.choices for row in training)
    rows = "alike"
    if asked and choices is None:
        choices = _only(row.choices for row in asked)
        rows = "mixed"
    if asked and (question is None or choices is None):
        rows = "unknown"
    system = _only(row.system for row in training)
    return base.model_copy(update={"question": question, "choices": choices or (), "system": system, "rows": rows})


def _asks(row: Example, question: str | None) -> bool:
    """Returns whether the row was given a question, or has spelled this one out."""
    if row.task_question:
        return True
    return row.question == question or row.question.endswith(f"{_PARAGRAPH_BREAK}{question}")


def _takers_of_choices(rows: Sequence[Example], task: Task, is_training: bool) -> set[str]:
    """Returns the ids of one file's rows that get the task's choices: all that could, or none."""
    if not task.choices:
        return set()
    lacking = [row for row in rows if not row.choices]
    if task.rows == "mixed":
        lacking = [row for row in lacking if _asks(row, task.question)]
    # The file may be of another task altogether, whose answers these choices would rule out.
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
