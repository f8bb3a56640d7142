"""`raft-fast prepare`: splits any data into seeded training, validation and test files that do not overlap."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveInt

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.config import DataConfig, DataPaths
from raft_fast.data.canonical import portable_rows
from raft_fast.data.classes import describe_classes, label_of, lost_classes
from raft_fast.data.published import DATASETS
from raft_fast.data.reading import Part, ReadResult, checked_rows, read_data_set, report_bad_rows
from raft_fast.data.rows import DataFile, file_options, parse_files
from raft_fast.data.sources import has_split, without_split
from raft_fast.data.splitting import WHY_SIZES_DIFFER, Splits, apart_from, draw, split_rows
from raft_fast.errors import UserError
from raft_fast.store.files import check_writable, json_lines, locked
from raft_fast.store.outputs import Outputs

logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("prepare")
_NEAR = 0.1  # of the size that was asked for; a split that is further off gets a warning

if TYPE_CHECKING:
    DatasetName = str
else:
    DatasetName = Literal[tuple(DATASETS)]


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
    """Rows to hold out for validation, or to draw from the data's own validation split."""
    test: NonNegativeInt | None = None
    """Rows to hold out for testing, or to draw from the data's own test split. By default all of that split, or else
    what --shots or --examples leave."""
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


def _given_rows(config: PrepareConfig) -> Splits:
    """Returns the training rows of --data, and the rows of each held-out split that is wanted and all sources have."""
    assert config.data
    parts = {"train": Part(config.data)}
    for name, count in (("validation", config.validation), ("test", config.test)):
        if count != 0 and all(has_split(path, file_options(config), name) for path in config.data):
            logger.info("the %s rows are the data's own; with SOURCE:train they come from its training rows", name)
            parts[name] = Part(config.data, [name])
    readings = read_data_set(list(parts.values()), config)
    report_bad_rows(readings, config.skip_bad_rows)
    good = {name: reading.good for name, reading in zip(parts, readings, strict=True)}
    return Splits(good["train"], good.get("validation", []), good.get("test", []))


def _published_rows(config: PrepareConfig) -> Splits:
    """Returns a published set's training rows, and its test rows if the publisher has set any apart."""
    assert config.dataset and config.source
    dataset = DATASETS[config.dataset]
    settings = config.model_copy(update={"columns": dataset.columns + config.columns})
    files = []
    for prefix, records, is_test in dataset.parts(Path(config.source), file_options(settings)):
        files.append(DataFile(config.source, records, settings, prefix, dataset.question, is_training=not is_test))
    parse_files(files, settings, Task())

    training: list[Example] = []
    test: list[Example] = []
    bad = []
    for file in files:
        reading = checked_rows(file, config)
        (training if file.is_training else test).extend(reading.good)
        bad += reading.bad
    report_bad_rows([ReadResult(config.source, training + test, bad)], config.skip_bad_rows)
    return Splits(training, [], test)


def _hold_out(rows: list[Example], n_validation: int, n_test: int, seed: int) -> Splits:
    splits = split_rows(rows, n_validation, n_test, seed)
    for flag, n_asked, found in (("--validation", n_validation, splits.validation), ("--test", n_test, splits.test)):
        if abs(len(found) - n_asked) > _NEAR * n_asked:
            logger.warning("warning: %s %d gives %d rows, since %s", flag, n_asked, len(found), WHY_SIZES_DIFFER)
    return splits


def _draw_training(rows: list[Example], classes: set[str], config: PrepareConfig) -> list[Example]:
    """Returns the rows that --shots or --examples asks for, or else all. `classes` are those of the whole data."""
    training = draw(rows, config.shots or config.examples, config.seed, per_class=bool(config.shots))
    if config.shots:
        counts = Counter(map(label_of, training))
        short = sorted(name for name in classes if counts[name] < config.shots)
        if short:
            raise UserError(
                f"--shots {config.shots}: too few training rows for {len(short)} classes, such as {short[0]!r}"
            )
    if config.examples and len(training) < config.examples:
        raise UserError(f"--examples {config.examples}: only {len(training)} rows are left for it")
    return training


def _split(given: Splits, config: PrepareConfig) -> Splits:
    """The test rows are the data's own, or those that --test holds out of --data, or those that training leaves."""
    classes = set(map(label_of, given.train + given.test))
    validation = draw(apart_from(given.validation, given.test), config.validation, config.seed)
    rows = apart_from(given.train, validation + given.test) if validation or given.test else given.train
    n_test = config.test if config.data and config.test and not given.test else 0
    whole = _hold_out(rows, 0 if validation else config.validation, n_test, config.seed)
    validation = validation or whole.validation
    training = _draw_training(whole.train, classes, config)
    wants_test = config.test != 0 and (given.test or config.dataset or config.shots or config.examples)
    if whole.test or not wants_test:
        return Splits(training, validation, whole.test)
    test = draw(given.test or apart_from(whole.train, training), config.test, config.seed)
    if not test:
        raise UserError("no rows are left for testing; set or lower --shots or --examples")
    return Splits(training, validation, test)


def _check_output(config: PrepareConfig, paths: Sequence[Path]) -> None:
    check_writable("--output", config.output)
    targets = [path.resolve() for path in paths]
    for source in config.data or [Path(config.source or "")]:
        if without_split(source)[0].resolve() in targets:
            raise UserError(f"{source} would be written over; choose another --output")
    if any(path.exists() for path in paths) and not config.overwrite:
        raise UserError(f"{config.output} already holds splits; choose another --output, or pass --overwrite")


def prepare(config: PrepareConfig) -> None:
    _check_settings(config)
    paths = {name: config.output / f"{name}.jsonl" for name in ("train", "validation", "test")}
    _check_output(config, list(paths.values()))
    given = _given_rows(config) if config.data else _published_rows(config)
    examples = given.train + given.validation + given.test
    splits = vars(_split(given, config))
    contents = {paths[name]: json_lines(portable_rows(chosen, config.output)) for name, chosen in splits.items()}
    with locked(config.output, "splits"):
        _check_output(config, list(paths.values()))  # again, since another command may have come first
        _OUTPUTS.commit({path: content or None for path, content in contents.items()})  # an empty split is removed

    for name, chosen in splits.items():
        if chosen:
            logger.info("%s: %d rows", paths[name], len(chosen))
        lost = lost_classes(examples, chosen)
        if chosen and lost:
            logger.warning("warning: %s has no row of %d class(es): %s", paths[name], len(lost), describe_classes(lost))
    n_unused = len(examples) - sum(map(len, splits.values()))
    if n_unused:
        logger.info("%d of %d rows are in no split: not asked for, or they would overlap one", n_unused, len(examples))
