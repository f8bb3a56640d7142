"""Parses files in two passes: from records to drafts, and then, with the whole data set in view, to examples."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig
from raft_fast.data.choices import unprefixed
from raft_fast.data.columns import Columns
from raft_fast.data.conventions import answer_formats, finish
from raft_fast.data.formats import FileOptions
from raft_fast.data.images import ImageFinder
from raft_fast.data.labels import DEFAULT_QUESTIONS, Labelled, ask_labelled_rows
from raft_fast.data.layouts import Draft, draft_of
from raft_fast.data.records import Record, check_size
from raft_fast.data.reshaping import reshaped
from raft_fast.data.task import poses, released_question, task_of, with_task
from raft_fast.data.traces import Notes
from raft_fast.errors import CannotGoOn, UserError

logger = logging.getLogger(__name__)

MOST_LISTED = 50  # bad rows


class BadRow(NamedTuple):
    source: str
    cause: str

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


@dataclass(frozen=True)
class ParsedRow:
    """An example whose images have not been looked at."""

    example: Example
    images: tuple[Path | str, ...]  # a str is a URL


def _drafts(rows: Sequence[Draft | BadRow]) -> list[Draft]:
    return [row for row in rows if isinstance(row, Draft)]


def _mark_task_question(drafts: Sequence[Draft], questions: Sequence[str | None]) -> None:
    """Sets the `task_question` of each row whose own question spells out one of these."""
    for question in filter(None, questions):
        for draft in drafts:
            if not draft.example.task_question and poses(draft.example.question, bool(draft.images), question):
                draft.example = replace(draft.example, task_question=question)


class RowReader:
    """Reads one source, and keeps track of its ids and of what goes unused."""

    def __init__(self, name: object, config: DataConfig, needs_answers: bool = True) -> None:
        self._name = name
        self._needs_answers = needs_answers
        self.columns = Columns(config.columns)
        self.file_options = FileOptions(self.columns.is_known, config.encoding)
        self._find_image = ImageFinder(config.download_images)
        self._source_of_id: dict[str, str] = {}
        self._images_of_index: dict[str, list[Path | str]] = {}
        self._seen: set[str] = set()
        self._unused: set[str] = set()
        self._notes = Notes()

    def _images(self, record: Record, images: list[Any]) -> list[Path | str]:
        """MMBench's tables embed an image once, and later rows give that row's `index` in its place."""
        if len(images) == 1 and isinstance(images[0], str) and images[0] in self._images_of_index:
            return self._images_of_index[images[0]]
        found = [self._find_image(image, record.folder) for image in images]
        index = record.fields.get("index")
        if found and isinstance(index, str):
            self._images_of_index[index] = found
        return found

    def _draft(self, record: Record, default_id: str, question: str | None) -> Draft:
        if record.problem:
            raise UserError(record.problem)
        check_size(record.fields)
        self._seen.update(record.fields)
        roles = self.columns.roles(record.fields)
        for column, fault in record.faults.items():
            if roles.is_read(column, self._needs_answers):
                raise UserError(f"{column!r} holds {fault}")
        used: set[str] = set()
        draft = draft_of(
            record.fields, roles, default_id, record.source, question, used, self._notes, self._needs_answers
        )
        self._unused |= record.fields.keys() - used - {"split"}
        name = draft.example.id
        earlier = self._source_of_id.setdefault(name, record.source)
        if earlier != record.source:
            raise UserError(f"the id {name!r} is already used at {earlier}; --columns id= numbers the rows anew")
        draft.images = self._images(record, draft.images)  # now, so that no embedded image stays in memory
        if draft.other_answers and roles.column_of.get("reference") == "answers":
            self._notes["rows have differing answers, of which the commonest is the label"] += 1
        return draft

    def drafted(self, records: Iterable[Record], prefix: str, question: str | None) -> list[Draft | BadRow]:
        """Drafts the rows of one file. A row without an id gets `prefix` and its number."""
        rows: list[Draft | BadRow] = []
        for number, record in enumerate(reshaped(records), 1):
            try:
                rows.append(self._draft(record, f"{prefix}-{number}", question))
            except CannotGoOn:
                raise
            except UserError as error:
                rows.append(BadRow(record.source, str(error)))
        return rows

    def finished(self, rows: Sequence[Draft | BadRow], answer_format: str) -> list[ParsedRow | BadRow]:
        """Returns a result for each row of one file. Its labelled rows must have been asked."""
        results: Iterator[Example | str]
        try:
            if self._needs_answers:
                results = iter(finish(self._name, _drafts(rows), answer_format, self._notes))
            else:
                results = (draft.prompt for draft in _drafts(rows))
        except UserError as error:  # a bad row may be the one that would have settled it
            bad = [str(row) for row in rows if isinstance(row, BadRow)]
            raise UserError("\n".join([*bad[:MOST_LISTED], str(error)])) from None
        parsed: list[ParsedRow | BadRow] = []
        for row in rows:
            if isinstance(row, BadRow):
                parsed.append(row)
                continue
            result = next(results)
            if isinstance(result, str):
                parsed.append(BadRow(row.example.source, result))
            else:
                parsed.append(ParsedRow(result, tuple(row.images)))
        return parsed

    def report_unused(self) -> None:
        self.columns.check_mapping(self._name, self._seen)
        if self._unused:
            listed = ", ".join(map(repr, sorted(self._unused)))
            logger.warning("warning: %s: these fields are not used: %s", self._name, listed)
        for note, count in self._notes.items():
            logger.warning("warning: %s: %s %s", self._name, f"{count:,}", note)


@dataclass
class DataFile:
    """One file of a data set, or one split of a source."""

    reader: RowReader
    records: Iterable[Record]
    prefix: str  # of the ids of rows that have none
    usual_question: str | None  # of a published set
    is_training: bool
    is_ours: bool = False  # one of our commands wrote it
    rows: list[Draft | BadRow] = field(default_factory=list)  # after the first pass
    parsed: list[ParsedRow | BadRow] = field(default_factory=list)  # after the second

    def draft(self, flag: str | None, task: Task) -> None:
        """Fills in `rows`. `flag` is --question."""
        self.rows = self.reader.drafted(self.records, self.prefix, flag or task.question or self.usual_question)
        drafts = _drafts(self.rows)
        questions = [flag, task.question, *DEFAULT_QUESTIONS]
        if self.is_ours:
            if not any(draft.is_verbatim for draft in drafts):
                questions.insert(0, released_question([draft.example for draft in drafts]))
            for draft in drafts:
                draft.is_verbatim = True
        _mark_task_question(drafts, questions)

        undecided = [draft for draft in drafts if not draft.is_verbatim]
        for draft, choices in zip(undecided, unprefixed([draft.choices for draft in undecided]), strict=True):
            draft.choices = choices

    @property
    def labelled(self) -> list[Labelled]:
        drafts = _drafts(self.rows)
        return [Labelled(row, row.unasked, self.usual_question, self.is_training) for row in drafts if row.unasked]

    @property
    def examples(self) -> list[Example]:
        return [row.example for row in self.parsed if isinstance(row, ParsedRow)]

    def finish(self, answer_format: str, task: Task) -> None:
        """Fills in `parsed`, with the choices and the system prompt of `task` where a row has none."""
        _mark_task_question(_drafts(self.rows), [task.question])
        self.parsed = self.reader.finished(self.rows, answer_format)
        self.rows = []
        examples = iter(with_task(self.examples, task, self.is_training))
        for index, row in enumerate(self.parsed):
            if isinstance(row, ParsedRow):
                self.parsed[index] = replace(row, example=next(examples))


def _task_for_labelled_rows(training: Sequence[DataFile], saved: Task) -> Task:
    """Returns the task that the training files spell out, as those of `sample` do, or else the saved one."""
    spelled_out = []
    for file in training:
        if not file.labelled:
            spelled_out += [draft.prompt for draft in _drafts(file.rows)]
    task = task_of(spelled_out, saved)
    if task.question is None or task.rows == "unknown":
        return saved
    if not task.choices and any(file.labelled for file in training):
        return saved  # nothing shows that those files are of the same task
    return task


def prompts_before_tasks(files: Sequence[DataFile], question: str | None) -> list[Example]:
    """Returns the rows, without answers, as adapters without a task.json were asked them: each labelled row alone."""
    prompts = []
    for file in files:
        file.draft(question, Task())
        for row in file.labelled:
            ask_labelled_rows([row], question or None, Task())
        prompts += [draft.prompt for draft in _drafts(file.rows)]
    return prompts


def parse_files(files: Sequence[DataFile], config: DataConfig, saved: Task) -> None:
    """Fills in each file's `parsed`, under one task. `saved` is that of the weights that the command starts from."""
    training = [file for file in files if file.is_training]
    held_out = [file for file in files if not file.is_training]
    for file in training:
        file.draft(config.question, saved)
    task = _task_for_labelled_rows(training, saved)
    for file in held_out:
        file.draft(config.question, task)
    ask_labelled_rows([row for file in files for row in file.labelled], config.question or None, task)

    drafts = [_drafts(file.rows) for file in training + held_out]
    formats = iter(answer_formats(drafts, config.answer_format))
    for file in training:
        file.finish(next(formats), saved)
    if training:
        task = task_of([row for file in training for row in file.examples], saved)
    for file in held_out:
        file.finish(next(formats), task)
