"""Parses files in two passes: each record by itself, and then what depends on the whole data set."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig
from raft_fast.data.advice import recognised
from raft_fast.data.choices import unprefixed
from raft_fast.data.classes import as_class, read_classes
from raft_fast.data.columns import Columns
from raft_fast.data.conventions import add_answers, answer_formats
from raft_fast.data.formats import FileOptions
from raft_fast.data.images import ImageFinder
from raft_fast.data.labels import DEFAULT_QUESTIONS, Labelled, ask_labelled_rows
from raft_fast.data.layouts import Draft, draft_of
from raft_fast.data.records import Record, as_texts, check_size
from raft_fast.data.reshaping import reshaped
from raft_fast.data.task import (
    NO_QUESTION,
    asked_as_trained,
    poses,
    released_question,
    task_of,
    with_classes,
    with_task,
)
from raft_fast.data.traces import Notes
from raft_fast.errors import CannotGoOn, UserError

logger = logging.getLogger(__name__)

MOST_LISTED = 50  # bad rows


class BadRow(NamedTuple):
    source: str
    cause: str

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


def file_options(config: DataConfig) -> FileOptions:
    columns = Columns(config.columns)
    return FileOptions(columns.is_known, columns.has_positions, config.encoding)


class DataFile:
    """One file of a data set, or one split of a source. `draft` and then `finish` parse its records into `rows`."""

    def __init__(
        self,
        name: str,
        records: Iterable[Record],
        config: DataConfig,
        id_prefix: str,
        usual_question: str | None,
        is_training: bool,
        is_ours: bool = False,
        needs_answers: bool = True,
    ) -> None:
        """`id_prefix` is for rows without an id, and `usual_question` is a published set's."""
        self.name = name
        self.is_training = is_training
        self.rows: list[Draft | BadRow] = []
        self.has_label_column = False
        self._records = records
        self._flag = config.question
        self._id_prefix = id_prefix
        self._usual_question = usual_question
        self._is_ours = is_ours
        self._needs_answers = needs_answers
        self._columns = Columns(config.columns)
        self._find_image = ImageFinder(config.download_images)
        self._source_of_id: dict[str, str] = {}
        self._images_of_index: dict[str, list[Path | str]] = {}
        self._stored_classes: dict[str | None, tuple[str, ...]] = {}  # by the task's question
        self._seen_columns: set[str] = set()
        self._unused_columns: set[str] = set()
        self._notes = Notes()

    @property
    def drafts(self) -> list[Draft]:
        return [row for row in self.rows if isinstance(row, Draft)]

    @property
    def labelled(self) -> list[Labelled]:
        """The rows that have no question of their own."""
        return [
            Labelled(row, row.unasked, self._usual_question, self.is_training) for row in self.drafts if row.unasked
        ]

    def draft(self, task: Task) -> None:
        """The first pass: parses each record by itself."""
        question = self._flag or task.question or self._usual_question
        records = recognised(self.name, reshaped(self._records), self._columns, self._needs_answers)
        for number, record in enumerate(records, 1):
            try:
                self.rows.append(self._draft(record, f"{self._id_prefix}-{number}", question))
            except CannotGoOn:
                raise
            except UserError as error:
                self.rows.append(BadRow(record.source, str(error)))

        if self._is_ours:
            self._read_as_written()
        for draft in self.drafts:
            classes = self._stored_classes.get(draft.example.task_question)
            if classes and draft.prompt.choices in ((), classes):
                draft.example = replace(draft.example, classes=classes)
        for known in (self._flag, task.question, *DEFAULT_QUESTIONS):
            self._mark_task_question(known)
        undecided = [draft for draft in self.drafts if not draft.is_verbatim]
        for draft, choices in zip(undecided, unprefixed([draft.choices for draft in undecided]), strict=True):
            draft.choices = choices

    def finish(self, answer_format: str, task: Task) -> None:
        """The second pass: completes each draft's example. Labelled rows must have been given their question."""
        self._mark_task_question(task.question)
        if self._needs_answers:
            try:
                add_answers(self.name, self.drafts, answer_format, self._notes)
            except UserError as error:  # a bad row may be the one that would have settled it
                bad = [str(row) for row in self.rows if isinstance(row, BadRow)]
                raise UserError("\n".join([*bad[:MOST_LISTED], str(error)])) from None
        for index, row in enumerate(self.rows):
            if isinstance(row, Draft) and row.problem:
                self.rows[index] = BadRow(row.example.source, row.problem)

        examples = with_task([self._as_asked(draft, task) for draft in self.drafts], task, self.is_training)
        for draft, example in zip(self.drafts, examples, strict=True):
            draft.example = example

    def report_unused(self) -> None:
        self._columns.check_mapping(self.name, self._seen_columns)
        if self._unused_columns:
            listed = ", ".join(map(repr, sorted(self._unused_columns)))
            logger.warning("warning: %s: these fields are not used: %s", self.name, listed)
        for note, count in self._notes.items():
            logger.warning("warning: %s: %s %s", self.name, f"{count:,}", note)

    def refuse_unused_question(self) -> None:
        """Raises a UserError if --columns makes a column the rows' whole question, so that --question is not asked."""
        column = self._columns.mapping.get("question")
        if self._flag and column in self._seen_columns:
            raise UserError(
                f"{self.name}: --question is not asked of rows that have their own, and --columns question={column} "
                f"gives them one; to ask it about that column, write text={column} in place of question={column}"
            )

    def _draft(self, record: Record, default_id: str, question: str | None) -> Draft:
        if record.problem:
            raise UserError(record.problem)
        check_size(record.fields)
        self._seen_columns.update(record.fields)
        roles = self._columns.roles(record.fields)
        used = {"split", "task_classes"}
        draft = draft_of(
            record.fields, roles, default_id, record.source, question, used, self._notes, self._needs_answers
        )
        self._unused_columns |= record.fields.keys() - used
        self.has_label_column |= roles.has_label
        classes = as_texts("'task_classes'", record.fields.get("task_classes"))
        if classes:
            self._stored_classes[draft.example.task_question] = classes
        name = draft.example.id
        earlier = self._source_of_id.setdefault(name, record.source)
        if earlier != record.source:
            raise UserError(f"the id {name!r} is already used at {earlier}; --columns id= numbers the rows anew")
        draft.images = self._images(record, draft.images)  # now, so that no embedded image stays in memory
        # Until the images are decoded, their paths tell the rows apart.
        unread = tuple(ImageFile(path=Path(image), width=0, height=0, digest=str(image)) for image in draft.images)
        draft.example = replace(draft.example, images=unread)
        if draft.other_answers and roles.column_of.get("reference") == "answers":
            self._notes["rows have differing answers, of which the commonest is the label"] += 1
        return draft

    def _images(self, record: Record, images: list[Any]) -> list[Path | str]:
        """Returns a path or a URL for each image. MMBench embeds an image once, and later rows give its `index`."""
        if len(images) == 1 and isinstance(images[0], str) and images[0] in self._images_of_index:
            return self._images_of_index[images[0]]
        found = [self._find_image(image, record.folder) for image in images]
        index = record.fields.get("index")
        if found and isinstance(index, str):
            self._images_of_index[index] = found
        return found

    def _read_as_written(self) -> None:
        """Marks our own rows verbatim. Earlier releases stored the question and the classes only in each prompt."""
        if not any(draft.is_verbatim for draft in self.drafts):
            self._mark_task_question(released_question([draft.example for draft in self.drafts]))
        task = task_of([draft.prompt for draft in self.drafts], Task())
        if task.question and all(draft.answer in (*task.choices, "") for draft in self.drafts):
            self._stored_classes.setdefault(task.question, task.choices)
        for draft in self.drafts:
            draft.is_verbatim = True

    def _as_asked(self, draft: Draft, task: Task) -> Example:
        """Returns the row's example. The default question and the choices of a stored split give way to the task's."""
        row = draft.prompt
        is_known = task.question not in (None, NO_QUESTION) and task.rows != "unknown"
        if self.is_training or draft.unasked or not is_known or row.choices not in ((), row.classes):
            return row
        if row.task_question in (task.question, *DEFAULT_QUESTIONS):
            return asked_as_trained(row, self._flag or task.question or "", task)
        return row

    def _mark_task_question(self, question: str | None) -> None:
        """Makes `question` the `task_question` of each row that spells it out, and has no other."""
        if not question:
            return
        for draft in self.drafts:
            if not draft.example.task_question and poses(draft.example.question, bool(draft.images), question):
                draft.example = replace(draft.example, task_question=question)


def _task_for_labelled_rows(training: Sequence[DataFile], saved: Task) -> Task:
    """Returns the task of the training files that hold their questions, as `sample`'s do, or else the saved one."""
    spelled_out = []
    for file in training:
        if not file.labelled:
            spelled_out += [draft.prompt for draft in file.drafts]
    task = task_of(spelled_out, saved)
    if task.rows == "own question":
        return saved.model_copy(update={"rows": task.rows})
    if task.question is None or task.rows == "unknown":
        return saved
    if not task.choices and any(file.labelled for file in training):
        return saved  # nothing shows that those files are of the same task
    return task


def _add_classes(files: Sequence[DataFile], given: tuple[str, ...], task: Task) -> None:
    """Decides the classes of each question in the training files, or in the held-out ones. `given` is --classes."""
    by_question: dict[str | None, list[Draft]] = defaultdict(list)
    labelled = set(DEFAULT_QUESTIONS)  # the questions whose answers are in a column of labels
    for file in files:
        for draft in file.drafts:
            row = draft.example
            has_own_choices = draft.choices and row.choices not in ((), row.classes, task.classes)
            if not has_own_choices:
                by_question[row.task_question].append(draft)
            if file.has_label_column and row.task_question:
                labelled.add(row.task_question)

    for question, drafts in by_question.items():
        rows = [draft.example for draft in drafts]
        names = given if question or len(by_question) == 1 else ()  # not for other rows beside labelled ones
        rows = with_classes(rows, names, task, files[0].is_training, question in labelled)
        for draft, row in zip(drafts, rows, strict=True):
            draft.example = row


def _refuse_unlisted(file: DataFile, given: tuple[str, ...]) -> None:
    """Makes a bad row of each training row whose answer is none of --classes."""
    listed = set(given)
    for index, row in enumerate(file.rows):
        if isinstance(row, Draft) and row.example.classes is given and row.example.answer not in listed:
            file.rows[index] = BadRow(row.example.source, f"its answer {row.example.answer[:80]!r} is not in --classes")


def parse_files(files: Sequence[DataFile], config: DataConfig, saved: Task) -> None:
    """Fills in each file's `rows`, under one task. `saved` is that of the weights that the command starts from."""
    given = tuple(as_class(name, saved.classes) for name in read_classes(config.classes))
    system = {} if config.system is None else {"system": config.system}
    saved = saved.model_copy(update=system)
    training = [file for file in files if file.is_training]
    held_out = [file for file in files if not file.is_training]
    for file in training:
        file.draft(saved)
    task = _task_for_labelled_rows(training, saved)
    for file in held_out:
        file.draft(task)
    ask_labelled_rows([row for file in files for row in file.labelled], config.question or None, task)
    drafts = [draft for file in files for draft in file.drafts]
    if drafts and not any(draft.example.task_question for draft in drafts):
        for file in files:
            file.refuse_unused_question()

    formats = iter(answer_formats([file.drafts for file in training + held_out], config.answer_format))
    for file in training:
        file.finish(next(formats), saved)
    _add_classes(training, given, saved)
    if given:
        for file in training:
            _refuse_unlisted(file, given)
    if training:
        task = task_of([draft.example for file in training for draft in file.drafts], saved).model_copy(update=system)
    for file in held_out:
        file.finish(next(formats), task)
    _add_classes(held_out, given, task)
