"""`raft-fast prepare`: from a published set to seeded splits that share no image or, without images, no question."""

import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveInt

from raft_fast.batch.example import Example
from raft_fast.config import AnswerFormat, DataConfig, Encoding, Settings
from raft_fast.data.canonical import portable_row
from raft_fast.data.classes import describe_classes, lost_classes, spare_rows, stratified
from raft_fast.data.published import DATASETS
from raft_fast.data.reading import BadRow, ReadResult, RowReader, report_bad_rows
from raft_fast.errors import UserError
from raft_fast.files import check_writable, write_whole

logger = logging.getLogger(__name__)

_RECORD = ".prepared"  # the SHA-256 of each split that was written, one a line

if TYPE_CHECKING:
    DatasetName = str
else:
    DatasetName = Literal[tuple(DATASETS)]


class PrepareConfig(Settings):
    """Turn one of the paper's data sets, or a folder of image classes, into seeded splits of canonical rows."""

    dataset: DatasetName
    """Which layout to read."""
    source: str
    """The unpacked folder or the file, or a name on the Hugging Face Hub."""
    output: Path
    """The folder for train.jsonl, validation.jsonl and test.jsonl."""
    shots: PositiveInt | None = None
    """Training rows for each class."""
    examples: PositiveInt | None = None
    """Training rows in all; the paper takes 128. With neither this nor --shots, the whole training split."""
    validation: NonNegativeInt = 0
    """Further rows to set aside for validation."""
    test: PositiveInt | None = None
    """Keep at most so many test rows."""
    seed: NonNegativeInt = 0
    """Seeds the choice of rows."""
    question: str | None = None
    """For image classes, the question to ask in place of the usual one."""
    answer_format: AnswerFormat = "auto"
    """As in `check`."""
    encoding: Encoding = None
    """Of the text files, such as cp1250. By default UTF-8, UTF-16 or Windows-1252, whichever fits."""
    skip_bad_rows: bool = False
    """Leave out rows that lack an answer or an image, and count them."""
    overwrite: bool = False
    """Replace the splits that `prepare` wrote in the folder. Any other file is refused."""


@dataclass(frozen=True)
class Row:
    example: Example  # without its images
    images: tuple[Path, ...]
    is_test: bool  # by the publisher's split


def split_rows(
    rows: Sequence[Row], seed: int, shots: int | None, n_training: int | None, n_validation: int, n_test: int | None
) -> dict[str, list[Row]]:
    """Returns {split: rows}. The test rows are the published ones, or else those that the other splits leave.

    For one seed, a smaller training split is part of a larger one. Each split has as many classes as it can.
    """
    digest = cache(lambda image: hashlib.sha256(image.read_bytes()).hexdigest())

    def subject(row: Row) -> Hashable:
        return tuple(map(digest, row.images)) or " ".join(row.example.question.casefold().split())

    order = sorted(rows, key=lambda row: random.Random(f"{seed} {row.example.id}").random())
    test, others = ([row for row in order if row.is_test == is_test] for is_test in (True, False))
    used = set(map(subject, test))

    def in_order(rows: Sequence[Row], arrange: Callable[[Sequence[Example]], list[int]]) -> list[Row]:
        return [rows[index] for index in arrange([row.example for row in rows])]

    def unused(rows: Sequence[Row], taken: Sequence[Row]) -> list[Row]:
        identities = set(map(id, taken))
        return [row for row in rows if id(row) not in identities]

    def take(candidates: Sequence[Row], most: int | None, by_class: bool = False) -> list[Row]:
        taken, counts = [], Counter[str]()
        for row in candidates:
            kind = row.example.answer if by_class else ""
            if (most is None or counts[kind] < most) and subject(row) not in used:
                taken.append(row)
                counts[kind] += 1
        used.update(map(subject, taken))
        return taken

    validation = take(in_order(others, spare_rows), n_validation)
    training = take(in_order(unused(others, validation), stratified), shots or n_training, by_class=bool(shots))
    test = in_order(test, stratified)[:n_test] or take(
        in_order(unused(others, validation + training), stratified), n_test
    )
    counts = Counter(row.example.answer for row in training)
    if shots and (short := sorted({row.example.answer for row in rows if counts[row.example.answer] < shots})):
        raise UserError(f"--shots {shots}: too few training rows for {len(short)} classes, such as {short[0]!r}")
    for flag, asked, found in (("--validation", n_validation, validation), ("--examples", n_training, training)):
        if len(found) < (asked or 0):
            raise UserError(f"{flag} {asked}: only {len(found)} rows are left for it")
    if not test or not training:
        raise UserError(f"no rows are left for {'training' if test else 'testing'}; set or lower --shots or --examples")
    return {"train": training, "validation": validation, "test": test}


def _good_rows(config: PrepareConfig) -> list[Row]:
    """Returns the rows of every part. Images are only looked for; they are decoded when a split is read."""
    dataset = DATASETS[config.dataset]
    settings = DataConfig(columns=dataset.columns, encoding=config.encoding, answer_format=config.answer_format)
    reader, rows, bad = RowReader(config.source, settings), [], []
    for prefix, records, is_test in dataset.parts(Path(config.source), reader.file_options):
        for parsed in reader.parsed_rows(records, prefix, config.question or dataset.question):
            if isinstance(parsed, BadRow):
                bad.append(parsed)
            elif missing := [image for image in parsed.images if not Path(image).is_file()]:
                bad.append(BadRow(parsed.example.source, f"there is no image {missing[0]}"))
            else:
                rows.append(Row(parsed.example, tuple(map(Path, parsed.images)), is_test))
    report_bad_rows([ReadResult(config.source, [row.example for row in rows], bad)], config.skip_bad_rows)
    return rows


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write_splits(folder: Path, contents: dict[Path, bytes]) -> None:
    """Writes each split, and removes an empty one. A file is ours if we recorded it, or would write the same."""
    record, new = folder / _RECORD, {_digest(content) for content in contents.values() if content}
    try:
        ours = new | set(record.read_text(errors="replace").split() if record.exists() else ())
        others = [path for path in contents if path.exists() and _digest(path.read_bytes()) not in ours]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from None
    if others:
        raise UserError(f"{others[0]} is not recorded as written by `prepare`; move it, or choose another --output")
    write_whole(record, "".join(f"{digest}\n" for digest in sorted(ours)).encode())  # first, in case we are killed
    for path, content in contents.items():
        if content:
            write_whole(path, content)
            logger.info("%s: %d rows", path, content.count(b"\n"))
        else:
            path.unlink(missing_ok=True)


def _json_lines(rows: Sequence[Row], folder: Path) -> bytes:
    lines = (json.dumps(portable_row(row.example, row.images, folder), ensure_ascii=False) for row in rows)
    return "".join(f"{line}\n" for line in lines).encode()


def prepare(config: PrepareConfig) -> None:
    if config.shots and config.examples:
        raise UserError("give --shots or --examples, not both")
    if config.question and not DATASETS[config.dataset].question:
        raise UserError(f"--question is for image classes; {config.dataset} has its own questions")
    check_writable("--output", config.output)
    paths = {name: config.output / f"{name}.jsonl" for name in ("train", "validation", "test")}
    if Path(config.source).resolve() in [path.resolve() for path in paths.values()]:
        raise UserError(f"{config.source} would be written over; choose another --output")
    if any(path.exists() for path in paths.values()) and not config.overwrite:
        raise UserError(f"{config.output} already holds splits; choose another --output, or pass --overwrite")

    rows = _good_rows(config)
    splits = split_rows(rows, config.seed, config.shots, config.examples, config.validation, config.test)
    _write_splits(config.output, {paths[name]: _json_lines(chosen, config.output) for name, chosen in splits.items()})
    examples = [row.example for row in rows]
    for name, chosen in splits.items():
        if chosen and (lost := lost_classes(examples, (row.example for row in chosen))):
            logger.warning("warning: %s has no row of %d class(es): %s", paths[name], len(lost), describe_classes(lost))
    if n_unused := len(rows) - sum(map(len, splits.values())):
        logger.info("%d of %d rows are in no split: not asked for, or they would overlap one", n_unused, len(rows))
