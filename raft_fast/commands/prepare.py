"""`raft-fast prepare`: from any data to seeded splits that share no image or, without images, no question."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveInt

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig, DataPaths
from raft_fast.data.canonical import portable_rows
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.data.few_shot import Row, few_shot_splits
from raft_fast.data.published import DATASETS
from raft_fast.data.reading import ReadResult, read_examples, report_bad_rows
from raft_fast.data.rows import BadRow, DataFile, RowReader, parse_files
from raft_fast.data.splitting import split_rows
from raft_fast.errors import UserError
from raft_fast.files import check_writable, json_lines
from raft_fast.outputs import Outputs

logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("prepare")
_NEAR = 0.1  # of the size that was asked for; a split that is further off gets a warning

if TYPE_CHECKING:
    DatasetName = str
else:
    DatasetName = Literal[tuple(DATASETS)]

Splits = dict[str, list[Row]]


class PrepareConfig(DataConfig):
    """Split your own data, or one of the paper's data sets, into seeded files of canonical rows."""

    output: Path
    """The folder for train.jsonl, validation.jsonl and test.jsonl."""
    data: DataPaths | None = None
    """The rows to split, with any traces: files, folders of image classes or Hub names."""
    dataset: DatasetName | None = None
    """In place of --data, the published layout that --source has. Its published test rows stay the test rows."""
    source: str | None = None
    """For --dataset: the unpacked folder or the file, or a name on the Hugging Face Hub."""
    validation: NonNegativeInt = 0
    """Rows to hold out for validation."""
    test: NonNegativeInt | None = None
    """Rows to hold out for testing; with --dataset, at most so many. By default, what --shots or --examples leave."""
    shots: PositiveInt | None = None
    """Training rows for each class."""
    examples: PositiveInt | None = None
    """Training rows in all; the paper takes 128. With neither this nor --shots, all that are not held out."""
    seed: NonNegativeInt = 0
    """Seeds the choice of rows."""
    overwrite: bool = False
    """Replace the splits that `prepare` wrote in the folder. Any other file is refused."""


def _check_settings(config: PrepareConfig) -> None:
    if config.shots and config.examples:
        raise UserError("give --shots or --examples, not both")
    if config.data:
        if config.dataset or config.source:
            raise UserError("give --data, or --dataset with --source, not both")
        if not (config.validation or config.test or config.shots or config.examples):
            raise UserError("say how many rows to hold out, as --test N and --validation N")
        return
    if not (config.dataset and config.source):
        raise UserError("give the rows to split as --data, or a published set as --dataset and --source")
    if config.question and not DATASETS[config.dataset].question:
        raise UserError(f"--question is for image classes; {config.dataset} has its own questions")
    if config.download_images or config.filled_traces == "drop":
        raise UserError("--download-images and --filled-traces are for --data")


def _published_rows(config: PrepareConfig) -> list[Row]:
    """Returns the rows of every part. Images are only looked for; they are decoded when a split is read."""
    assert config.dataset and config.source
    dataset = DATASETS[config.dataset]
    settings = config.model_copy(update={"columns": dataset.columns + config.columns})
    reader = RowReader(config.source, settings)
    files = []
    for prefix, records, is_test in dataset.parts(Path(config.source), reader.file_options):
        files.append(DataFile(reader, records, prefix, dataset.question, is_training=not is_test))
    parse_files(files, settings, Task())

    rows, bad = [], []
    for file in files:
        for parsed in file.parsed:
            if isinstance(parsed, BadRow):
                bad.append(parsed)
                continue
            images = tuple(map(Path, parsed.images))
            missing = [image for image in images if not image.is_file()]
            if missing:
                bad.append(BadRow(parsed.example.source, f"there is no image {missing[0]}"))
            else:
                rows.append(Row(parsed.example, images, is_test=not file.is_training))
    report_bad_rows([ReadResult(config.source, [row.example for row in rows], bad)], config.skip_bad_rows)
    return rows


def _as_rows(examples: Sequence[Example]) -> list[Row]:
    return [Row(example, tuple(image.path for image in example.images)) for example in examples]


def _split_data(examples: Sequence[Example], config: PrepareConfig) -> Splits:
    """Holds out whole groups, and then draws any --shots or --examples from the rows that remain."""
    whole = split_rows(examples, config.validation, config.test or 0, config.seed)
    splits = {"train": _as_rows(whole.train), "validation": _as_rows(whole.validation), "test": _as_rows(whole.test)}
    for name, n_asked in (("validation", config.validation), ("test", config.test)):
        if n_asked and abs(len(splits[name]) - n_asked) > _NEAR * n_asked:
            reason = "rows that share an image or a question stay together, and every class keeps training rows"
            logger.warning("warning: --%s %d gives %d rows, since %s", name, n_asked, len(splits[name]), reason)
    if config.shots or config.examples:
        takes_the_rest = config.test is None
        n_test = None if takes_the_rest else 0
        drawn = few_shot_splits(splits["train"], config.seed, config.shots, config.examples, 0, n_test)
        splits["train"] = drawn["train"]
        if takes_the_rest:
            splits["test"] = drawn["test"]
    return splits


def _write_splits(splits: Splits, paths: dict[str, Path], folder: Path) -> None:
    """Writes each split, and removes an empty one. Changes no split unless all can be written."""
    contents = {}
    for name, rows in splits.items():
        written = portable_rows([row.example for row in rows], [row.images for row in rows], folder)
        contents[paths[name]] = json_lines(written)
    for path, content in contents.items():
        is_unchanged = bool(content) and path.is_file() and path.read_bytes() == content
        if not is_unchanged:
            _OUTPUTS.check_replaceable(path)
    for path, content in contents.items():
        if content:
            _OUTPUTS.write(path, content)
            logger.info("%s: %d rows", path, content.count(b"\n"))
        else:
            _OUTPUTS.remove(path)


def _check_output(config: PrepareConfig, paths: Sequence[Path]) -> None:
    check_writable("--output", config.output)
    targets = [path.resolve() for path in paths]
    for source in config.data or [Path(config.source or "")]:
        without_split = Path(str(source).rpartition(":")[0])
        if source.resolve() in targets or without_split.resolve() in targets:
            raise UserError(f"{source} would be written over; choose another --output")
    if any(path.exists() for path in paths) and not config.overwrite:
        raise UserError(f"{config.output} already holds splits; choose another --output, or pass --overwrite")


def prepare(config: PrepareConfig) -> None:
    _check_settings(config)
    paths = {name: config.output / f"{name}.jsonl" for name in ("train", "validation", "test")}
    _check_output(config, list(paths.values()))
    if config.data:
        examples = read_examples(config.data, config)
        splits = _split_data(examples, config)
    else:
        rows = _published_rows(config)
        examples = [row.example for row in rows]
        splits = few_shot_splits(rows, config.seed, config.shots, config.examples, config.validation, config.test)
    _write_splits(splits, paths, config.output)

    for name, chosen in splits.items():
        lost = lost_classes(examples, (row.example for row in chosen))
        if chosen and lost:
            logger.warning("warning: %s has no row of %d class(es): %s", paths[name], len(lost), describe_classes(lost))
    n_unused = len(examples) - sum(map(len, splits.values()))
    if n_unused:
        logger.info("%d of %d rows are in no split: not asked for, or they would overlap one", n_unused, len(examples))
