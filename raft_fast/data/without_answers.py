"""Reads rows without answers, so that a model sees them as it saw its training rows."""

from collections.abc import Sequence
from pathlib import Path

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig
from raft_fast.data.reading import TEST, Part, RowCheck, checked_part, open_part, report_bad_rows
from raft_fast.data.rows import parse_files
from raft_fast.errors import UserError

_NO_QUESTION = "\ufdd0"  # a noncharacter, which stands for the question that is not known


def read_without_answers(
    paths: Path | Sequence[Path],
    config: DataConfig,
    task: Task | None = None,
    choices: Sequence[str] | None = None,
    check_row: RowCheck | None = None,
) -> list[Example]:
    """Returns the rows with empty answers, after reporting the bad ones. A folder's images need no classes.

    Rows without their own question, choices or system prompt get the task's. --question and `choices` override it.
    """
    task = task or Task()
    is_unknown = task.rows == "unknown" and config.question is None
    lacks_question = is_unknown and task.question is None
    lacks_choices = is_unknown and choices is None
    if config.question == "":  # a text is then asked alone
        task = task.model_copy(update={"question": None})
    if lacks_question:
        task = task.model_copy(update={"question": _NO_QUESTION})
    if choices is not None:
        if len(choices) > MOST_CHOICES:
            raise UserError(f"{len(choices)} --choices, and the limit is {MOST_CHOICES}; list them in --question")
        task = task.model_copy(update={"choices": tuple(choices), "rows": "alike"})

    part = Part(paths, TEST, check_row)
    files = open_part(part, config, needs_answers=False)
    parse_files(files, config, task)
    for file in files:
        for row in file.examples:
            was_asked = task.question is not None and row.task_question == task.question
            if was_asked and (lacks_question or (lacks_choices and not row.choices)):
                raise UserError(
                    f"{row.source}: what the model was trained to answer about such a row is not known; "
                    "give --question, and --choices if it had any"
                )
    reading = checked_part(part, files, config)
    report_bad_rows([reading], config.skip_bad_rows)
    return reading.good
