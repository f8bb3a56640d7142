"""From a path to checked examples. Every bad row is found, and reported with the others."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from raft_fast.batch.example import Example
from raft_fast.config import DataConfig
from raft_fast.data.choices import with_plain_answers
from raft_fast.data.columns import Columns
from raft_fast.data.conventions import finish, finish_without_answers
from raft_fast.data.formats import FileOptions
from raft_fast.data.images import ImageFinder, downloaded
from raft_fast.data.layouts import Draft, draft_of
from raft_fast.data.records import Record, check_size
from raft_fast.data.reshaping import reshaped
from raft_fast.data.sources import loose_images, open_split
from raft_fast.data.traces import Notes
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.images import ImageFile, inspect_image

logger = logging.getLogger(__name__)


# Which split to read, where there are several and none is named.
TRAINING, VALIDATION, TEST = ("train",), ("validation", "test"), ("test", "validation")

RowCheck = Callable[[Example], object]  # raises a UserError for a row that it refuses

_ROWS_AT_ONCE = 256
_MOST_LISTED = 50
_MOST_NAMED = 5  # sources


class BadRow(NamedTuple):
    source: str
    cause: str

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


@dataclass(frozen=True)
class ReadResult:
    name: str
    good: list[Example]
    bad: list[BadRow]

    @property
    def share_bad(self) -> str:
        return f"{len(self.bad):,} of the {len(self.good) + len(self.bad):,} rows of {self.name}"

    def listing(self, in_full: bool) -> list[str]:
        is_one_fault = not self.good and len({row.cause for row in self.bad}) == 1  # of the file, not of its rows
        listed = self.bad[: 1 if is_one_fault else None if in_full else _MOST_LISTED]
        more = "the same for every other row" if is_one_fault else "more, which `raft-fast check` lists"
        return [*map(str, listed), *([f"... and {more}"] if len(listed) < len(self.bad) else [])]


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


@dataclass(frozen=True)
class ParsedRow:
    """An example whose images have not been looked at."""

    example: Example
    images: tuple[Path | str, ...]  # a str is a URL


class RowReader:
    """Reads one source, and keeps track of its ids and of what goes unused."""

    def __init__(self, name: object, config: DataConfig, needs_answers: bool = True) -> None:
        self._needs_answers = needs_answers
        self.columns = Columns(config.columns)
        self.file_options = FileOptions(self.columns.is_known, config.encoding)
        self._name, self._answer_format = name, config.answer_format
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
        if found and isinstance(index := record.fields.get("index"), str):
            self._images_of_index[index] = found
        return found

    def _draft(self, record: Record, default_id: str, question: str | None) -> Draft:
        if record.problem:
            raise UserError(record.problem)
        check_size(record.fields)
        self._seen.update(record.fields)
        roles, used = self.columns.roles(record.fields), set[str]()
        draft = draft_of(
            record.fields, roles, default_id, record.source, question, used, self._notes, self._needs_answers
        )
        self._unused |= record.fields.keys() - used
        name = draft.example.id
        if (earlier := self._source_of_id.setdefault(name, record.source)) != record.source:
            raise UserError(f"the id {name!r} is already used at {earlier}; --columns id= numbers the rows anew")
        draft.images = self._images(record, draft.images)  # now, so that no embedded image stays in memory
        return draft

    def parsed_rows(self, records: Iterable[Record], prefix: str, question: str | None) -> Iterator[ParsedRow | BadRow]:
        """Yields a result for each row of one file. A row without an id gets `prefix` and its number."""
        rows: list[Draft | BadRow] = []
        for number, record in enumerate(reshaped(records), 1):
            try:
                rows.append(self._draft(record, f"{prefix}-{number}", question))
            except CannotGoOn:
                raise
            except UserError as error:
                rows.append(BadRow(record.source, str(error)))
        drafts = [row for row in rows if isinstance(row, Draft)]
        try:
            results = iter(
                finish(self._name, drafts, self._answer_format, self._notes)
                if self._needs_answers
                else finish_without_answers(drafts)
            )
        except UserError as error:  # a bad row may be the one that would have settled it
            bad = [str(row) for row in rows if isinstance(row, BadRow)]
            raise UserError("\n".join([*bad[:_MOST_LISTED], str(error)])) from None
        for row in rows:
            if isinstance(row, BadRow):
                yield row
            elif isinstance(result := next(results), str):
                yield BadRow(row.example.source, result)
            else:
                yield ParsedRow(result, tuple(row.images))

    def report_unused(self) -> None:
        self.columns.check_mapping(self._name, self._seen)
        if self._unused:
            listed = ", ".join(map(repr, sorted(self._unused)))
            logger.warning("warning: %s: these fields are not used: %s", self._name, listed)
        for note, count in self._notes.items():
            logger.warning("warning: %s: %s %s", self._name, f"{count:,}", note)


def _inspected(image: Path | str) -> ImageFile | str:
    """Returns the image, or what is wrong with it."""
    try:
        return inspect_image(downloaded(image) if isinstance(image, str) else image)
    except CannotGoOn:
        raise
    except UserError as error:
        return str(error)


def _with_images(parsed_rows: Iterator[ParsedRow | BadRow]) -> Iterator[Example | BadRow]:
    """Each image is decoded once, on as many threads as help, and only its size and digest are kept."""
    known: dict[Path | str, ImageFile | str] = {}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        while batch := list(islice(parsed_rows, _ROWS_AT_ONCE)):
            new = {image for row in batch if isinstance(row, ParsedRow) for image in row.images if image not in known}
            known.update(zip(new, threads.map(_inspected, new), strict=True))
            for parsed in batch:
                if isinstance(parsed, BadRow):
                    yield parsed
                    continue
                found = [known[image] for image in parsed.images]
                if causes := [cause for cause in found if isinstance(cause, str)]:
                    yield BadRow(parsed.example.source, "; ".join(causes))
                else:
                    images = tuple(file for file in found if isinstance(file, ImageFile))
                    yield replace(parsed.example, images=images) if images else parsed.example


def _read_source(
    path: Path, config: DataConfig, splits: Sequence[str], check_row: RowCheck | None, needs_answers: bool
) -> ReadResult:
    reader = RowReader(path, config, needs_answers)
    loose = None if needs_answers else loose_images(path)
    source, split = (loose, "") if loose else open_split(path, reader.file_options, splits)
    parsed_rows = reader.parsed_rows(source.splits[split], split or "row", config.question or source.question)
    reading = ReadResult(str(path), [], [])
    n_filled = 0
    for row in _with_images(parsed_rows):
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
    reader.report_unused()
    if n_filled:
        logger.info("%s: left out %s filled traces", path, f"{n_filled:,}")
    return reading


def read_rows(
    paths: Path | Sequence[Path],
    config: DataConfig,
    splits: Sequence[str] = TRAINING,
    check_row: RowCheck | None = None,
    needs_answers: bool = True,
) -> ReadResult:
    """Returns the good rows and the bad ones, of the first of `splits` that each source has.

    Of several sources, each needs a good row, and its ids start with its position: `2/row-1`.
    Unless it `needs_answers`, every answer is left empty, and a folder's images need no classes.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    if repeated := [path for path, count in Counter(path.resolve() for path in paths).items() if count > 1]:
        raise UserError(f"{repeated[0]} is given twice")
    readings = [_read_source(path, config, splits, check_row, needs_answers) for path in paths]
    good = readings[0].good
    if len(readings) > 1:
        report_bad_rows([reading for reading in readings if not reading.good], skip_bad_rows=False)
        good = [replace(row, id=f"{number}/{row.id}") for number, part in enumerate(readings, 1) for row in part.good]
    bad = [row for reading in readings for row in reading.bad]
    return ReadResult(describe_paths(paths), with_plain_answers(good), bad)


def read_examples(
    paths: Path | Sequence[Path],
    config: DataConfig | None = None,
    splits: Sequence[str] = TRAINING,
    check_row: RowCheck | None = None,
) -> list[Example]:
    """Returns the good rows, after reporting the bad ones."""
    config = config or DataConfig()
    reading = read_rows(paths, config, splits, check_row)
    report_bad_rows([reading], config.skip_bad_rows)
    return reading.good


def prompt_identity(row: Example) -> Hashable:
    """Letter case, spacing and the order of the choices make no difference. Images are compared by their bytes."""
    return " ".join(row.question.casefold().split()), frozenset(row.choices), row.images, row.history


def describe_overlap(training: Sequence[Example], held_out: Sequence[Example]) -> str | None:
    """Returns a sentence on the held-out rows that repeat a training prompt or image, or None if none does."""
    prompts = {prompt_identity(row): row for row in training}
    images = {image: row for row in training for image in row.images}
    same_prompt, same_image = [], []
    for row in held_out:
        if twin := prompts.get(prompt_identity(row)):
            same_prompt.append((row, twin))
        elif twin := next(filter(None, map(images.get, row.images)), None):
            same_image.append((row, twin))
    findings = [
        f"{len(pairs):,} of {len(held_out):,} held-out rows {what} a training row, "
        f"such as {pairs[0][0].source} and {pairs[0][1].source}"
        for what, pairs in (("ask the same as", same_prompt), ("share an image with", same_image))
        if pairs
    ]
    return "; ".join(findings) or None
