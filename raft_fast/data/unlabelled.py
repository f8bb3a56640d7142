"""What to ask of rows without answers, so that a model sees them as it saw its training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from raft_fast.batch.example import Example
from raft_fast.config import DataConfig
from raft_fast.data.reading import TRAINING, ParsedRow, RowReader
from raft_fast.data.sources import open_split

_MOST_READ = 1000  # rows of each source


@dataclass(frozen=True)
class Task:
    question: str | None = None  # for a row that is an image or a text alone
    choices: tuple[str, ...] = ()

    def asked(self, row: Example) -> Example:
        return row if row.choices else replace(row, choices=self.choices)


def task_of(paths: Sequence[Path], config: DataConfig) -> Task:
    """Returns the question and the choices that all the first rows of those sources share. Decodes no image."""
    rows = []
    for path in paths:
        reader = RowReader(path, config)
        source, split = open_split(path, reader.file_options, TRAINING)
        parsed = reader.parsed_rows(islice(source.splits[split], _MOST_READ), "", config.question or source.question)
        rows += [row.example for row in parsed if isinstance(row, ParsedRow)]
    questions, choices = {row.question for row in rows}, {row.choices for row in rows}
    if len(questions) > 1:  # a labelled text has its question after it
        questions = {question.rpartition("\n\n")[2] for question in questions}
    return Task(questions.pop() if len(questions) == 1 else None, choices.pop() if len(choices) == 1 else ())
