"""Reads paths into checked examples, and reports all bad rows together."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.images import ImageFile, inspect_image
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig
from raft_fast.data.canonical import is_our_file
from raft_fast.data.choices import with_plain_answers
from raft_fast.data.images import downloaded
from raft_fast.data.layouts import Draft
from raft_fast.data.rows import MOST_LISTED, BadRow, DataFile, file_options, parse_files
from raft_fast.data.sources import loose_images, open_split
from raft_fast.data.task import NO_QUESTION
from raft_fast.errors import CannotGoOn, UserError

logger = logging.getLogger(__name__)


# Which split to read, where there are several and none is named.
TRAINING = ("train",)
VALIDATION = ("validation", "test")
TEST = ("test", "validation")

RowCheck = Callable[[Example], object]  # raises a UserError for a row that it refuses

_ROWS_AT_ONCE = 256
_MOST_NAMED = 5  # sources


class Part(NamedTuple):
    """A data set's training, validation or test rows."""

    paths: Path | Sequence[Path]
    splits: Sequence[str] = TRAINING  # of each source, the first of these that it has is read
    check_row: RowCheck | None = None

    @property
    def sources(self) -> Sequence[Path]:
        return [self.paths] if isinstance(self.paths, Path) else self.paths


@dataclass(frozen=True)
class ReadResult:
    name: str
    good: list[Example]
    bad: list[BadRow]

    @property
    def share_bad(self) -> str:
        return f"{len(self.bad):,} of the {len(self.good) + len(self.bad):,} rows of {self.name}"

    def listing(self, in_full: bool) -> list[str]:
        """Returns a line for each bad row, or for the first of them."""
        lines = [str(row) for row in self.bad]
        is_one_fault = not self.good and len({row.cause for row in self.bad}) == 1  # of the file, not of its rows
        if is_one_fault and len(lines) > 1:
            return [lines[0], "... and the same for every other row"]
        if len(lines) > MOST_LISTED and not in_full:
            return [*lines[:MOST_LISTED], "... and more, which `raft-fast check` lists"]
        return lines


def describe_paths(paths: Sequence[Path]) -> str:
    """Names the sources for a message."""
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more


def report_bad_rows(readings: Sequence[ReadResult], skip_bad_rows: bool, in_full: bool = False) -> None:
    """Raises one error that lists the bad rows, or with `skip_bad_rows` warns. A source needs a good row."""
    lines = []
    for reading in readings:
        if not reading.bad and not reading.good:
            lines.append(f"{reading.name}: there are no rows")
        elif not reading.good:
            lines += [*reading.listing(in_full), f"no row of {reading.name} can be used"]
        elif reading.bad and not skip_bad_rows:
            lines += [*reading.listing(in_full), f"{reading.share_bad} are bad; --skip-bad-rows leaves them out"]
    if lines:
        raise UserError("\n".join(lines))
    for reading in readings:
        if reading.bad:
            logger.warning("warning: left out %s:\n%s", reading.share_bad, "\n".join(reading.listing(in_full)))


def _inspected(image: Path | str) -> ImageFile | str:
    """Returns the image, or what is wrong with it."""
    try:
        return inspect_image(downloaded(image) if isinstance(image, str) else image)
    except CannotGoOn:
        raise
    except UserError as error:
        return str(error)


def _with_images(rows: Sequence[Draft | BadRow]) -> Iterator[Example | BadRow]:
    """Decodes each distinct image once, on several threads, and keeps only its size and digest."""
    known: dict[Path | str, ImageFile | str] = {}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = rows[start : start + _ROWS_AT_ONCE]
            new = {image for row in batch if isinstance(row, Draft) for image in row.images if image not in known}
            known.update(zip(new, threads.map(_inspected, new), strict=True))
            for row in batch:
                yield row if isinstance(row, BadRow) else _with_found_images(row, known)


def _with_found_images(draft: Draft, known: dict[Path | str, ImageFile | str]) -> Example | BadRow:
    found = [known[image] for image in draft.images]
    causes = [cause for cause in found if isinstance(cause, str)]
    if causes:
        return BadRow(draft.example.source, "; ".join(causes))
    return replace(draft.example, images=tuple(file for file in found if isinstance(file, ImageFile)))


def open_part(part: Part, config: DataConfig, needs_answers: bool = True) -> list[DataFile]:
    """Opens each of the part's sources. Without `needs_answers`, a folder's images need no class folders."""
    for path, count in Counter(path.resolve() for path in part.sources).items():
        if count > 1:
            raise UserError(f"{path} is given twice")
    is_training = part.splits == TRAINING
    files = []
    for path in part.sources:
        source = None if needs_answers else loose_images(path)
        split = ""
        if source is None:
            source, split = open_split(path, file_options(config), part.splits)
        records = source.splits[split]
        is_ours = is_our_file(path)
        files.append(
            DataFile(str(path), records, config, split or "row", source.question, is_training, is_ours, needs_answers)
        )
    return files


def checked_rows(file: DataFile, config: DataConfig, check_row: RowCheck | None = None) -> ReadResult:
    """Decodes the images of a parsed file, applies `check_row`, and sorts the rows into good and bad ones."""
    reading = ReadResult(file.name, [], [])
    n_filled = 0
    for row in _with_images(file.rows):
        if config.filled_traces == "drop" and isinstance(row, Example) and row.filled_traces:
            n_filled += len(row.filled_traces)
            row = row.without_filled_traces
        if check_row and isinstance(row, Example):
            try:
                check_row(row)
            except CannotGoOn as error:
                raise UserError("\n".join([*map(str, reading.bad[:20]), str(error)])) from None
            except UserError as error:
                row = BadRow(row.source, str(error))
        if isinstance(row, Example):
            reading.good.append(row)
        else:
            reading.bad.append(row)
    if n_filled:
        logger.info("%s: left out %s filled traces", file.name, f"{n_filled:,}")
    return reading


def _checked_part(part: Part, files: Sequence[DataFile], config: DataConfig) -> ReadResult:
    """Returns the good and the bad rows of the part's parsed files.

    Of several sources, each needs a good row, and its ids start with its position: `2/row-1`.
    """
    readings = []
    for file in files:
        readings.append(checked_rows(file, config, part.check_row))
        file.report_unused()
    good = readings[0].good
    if len(readings) > 1:
        report_bad_rows([reading for reading in readings if not reading.good], skip_bad_rows=False)
        good = []
        for number, reading in enumerate(readings, 1):
            good += [replace(row, id=f"{number}/{row.id}") for row in reading.good]
    bad = [row for reading in readings for row in reading.bad]
    return ReadResult(describe_paths(part.sources), with_plain_answers(good), bad)


def read_data_set(parts: Sequence[Part], config: DataConfig, task: Task | None = None) -> list[ReadResult]:
    """Reads all the parts under one question, one list of classes and one system prompt. Returns a result for each.

    `task` is that of the weights that the command starts from.
    """
    files = [open_part(part, config) for part in parts]
    parse_files([file for of_part in files for file in of_part], config, task or Task())
    return [_checked_part(part, of_part, config) for part, of_part in zip(parts, files, strict=True)]


def read_examples(
    paths: Path | Sequence[Path],
    config: DataConfig | None = None,
    splits: Sequence[str] = TRAINING,
    check_row: RowCheck | None = None,
    task: Task | None = None,
) -> list[Example]:
    """Returns the good rows of a data set that has one part, after reporting the bad ones."""
    config = config or DataConfig()
    [reading] = read_data_set([Part(paths, splits, check_row)], config, task)
    report_bad_rows([reading], config.skip_bad_rows)
    return reading.good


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
    lacks_question = task.rows in ("unknown", "own question") and config.question is None and task.question is None
    lacks_choices = task.rows == "unknown" and config.question is None and choices is None and not config.classes
    if config.question == "":  # a text is then asked alone
        task = task.model_copy(update={"question": None})
    if lacks_question:
        task = task.model_copy(update={"question": NO_QUESTION})
    if choices is not None:
        if len(choices) > MOST_CHOICES:
            raise UserError(f"{len(choices)} --choices, and the limit is {MOST_CHOICES}; give them as --classes")
        task = task.model_copy(update={"choices": tuple(choices), "classes": (), "rows": "alike"})

    part = Part(paths, TEST, check_row)
    files = open_part(part, config, needs_answers=False)
    parse_files(files, config, task)
    for file in files:
        for draft in file.drafts:
            row = draft.example
            was_asked = task.question is not None and row.task_question == task.question
            if was_asked and (lacks_question or (lacks_choices and not row.choices)):
                raise UserError(
                    f"{row.source}: what the model was trained to answer about such a row is not known; "
                    "give --question, and --choices if it had any"
                )
    reading = _checked_part(part, files, config)
    report_bad_rows([reading], config.skip_bad_rows)
    return reading.good
