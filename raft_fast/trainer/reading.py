"""Reads the datasets that `Trainer` is given, whole or as a stream, with the commands' readers."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import DataConfig, TrainConfig
from raft_fast.data.in_memory import as_file, is_path
from raft_fast.data.reading import TRAINING, VALIDATION, Part, read_data_set, report_bad_rows
from raft_fast.data.sources import are_splits, split_of
from raft_fast.data.trainable import is_trainable, without_misplaced_traces
from raft_fast.errors import UserError
from raft_fast.judge import load_matcher
from raft_fast.store import recipes

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 128  # of a stream


def is_examples(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and isinstance(data[0], Example)


def read_datasets(
    datasets: Mapping[str, Any], config: DataConfig, encoder: SequenceEncoder, training: str | None = None
) -> dict[str, list[Example]]:
    """Returns the checked examples of each named dataset: paths, a list of rows, a `Dataset`, or a stream's start.

    They are read together, under the encoder's task. All but the one named `training` count as held out.
    """
    examples = dict(datasets)
    parts = {}
    with ExitStack() as temporary_files:
        for name, data in datasets.items():
            if is_examples(data):  # read already
                continue
            if isinstance(data, IterableDataset):
                data = next(chunks_of(data), [])
            if not is_path(data):
                data = temporary_files.enter_context(as_file(data, name, keep=False))
            paths = recipes.checked(TrainConfig, {"data": data}).data or ()
            parts[name] = Part(paths, TRAINING if name == training else VALIDATION, encoder.check_fit)
        readings = read_data_set(list(parts.values()), config, encoder.task)
        report_bad_rows(readings, config.skip_bad_rows)

    for (name, part), reading in zip(parts.items(), readings, strict=True):
        rows = reading.good
        if not is_path(datasets[name]):
            rows = [replace(row, source=row.source.replace(str(part.sources[0]), name)) for row in rows]
        examples[name] = rows
    return examples


def with_fixed_pair(row: Example, n_negatives: int) -> Example:
    """Returns a held-out row with only the traces that every evaluation compares."""
    draw = draw_traces(row, seed=0, epoch=0, n_negatives=n_negatives)
    positives = (draw.positive,) if draw.positive else ()
    return replace(row, positives=positives, negatives=draw.negatives)


def _of_one_split(stream: Any) -> Iterator[Any]:
    """Yields the stream's rows. Raises if its `split` column mixes splits, since a chunk can't show which to read."""
    splits = set()
    for row in stream:
        splits.add(split_of(row) if isinstance(row, Mapping) else "")
        if are_splits(splits):
            raise UserError(f"a stream mixes rows of the splits {sorted(splits)}; filter it by its 'split' column")
        yield row


def chunks_of(stream: Any) -> Iterator[Any]:
    """Yields a stream's rows as lists; or as `Dataset`s if it has features, such as the names of a `ClassLabel`.

    How a column is written is decided from a whole chunk, so a short rest is joined to the chunk before it.
    """
    features = None
    if hasattr(stream, "decode") and stream.features is not None:
        stream = stream.with_format(None).decode(False)  # or each image would be compressed a second time
        features = stream.features
    rows = _of_one_split(stream)
    chunk = list(islice(rows, _CHUNK_ROWS))
    while chunk:
        following = list(islice(rows, _CHUNK_ROWS))
        if len(following) < _CHUNK_ROWS:
            chunk += following
            following = []
        if features is None:
            yield chunk
        else:
            from datasets import Dataset

            yield Dataset.from_list(chunk, features=features)
        chunk = following


class Stream(IterableDataset[Example]):
    """The examples of an `IterableDataset`, read a chunk at a time under the task that is already decided."""

    def __init__(self, name: str, rows: Any, config: TrainConfig, encoder: SequenceEncoder, is_training: bool) -> None:
        self._name = name
        self._rows = rows
        self._config = config
        self._encoder = copy.copy(encoder)
        if is_training:  # the first rows' system prompt is not for later ones that have none
            self._encoder.task = encoder.task.model_copy(update={"system": None})
        self._is_training = is_training

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._rows, "set_epoch"):
            self._rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[Example]:
        n_left_out = 0
        for row in self._examples():
            if not self._is_training:
                yield with_fixed_pair(row, self._config.negatives)
            elif row.choices_problem():
                raise UserError(
                    f"{row.source}: {row.choices_problem()}. A stream's classes are taken from its first rows; "
                    "give the column a ClassLabel, or pass a Dataset"
                )
            elif is_trainable(row, self._config):
                yield row
            else:
                n_left_out += 1
        if n_left_out:
            logger.warning(
                "warning: %d rows of %s lack a trace that is needed, and are left out", n_left_out, self._name
            )

    def _examples(self) -> Iterator[Example]:
        n_before = 0
        for chunk in chunks_of(self._rows):
            name = f"{self._name} after row {n_before}" if n_before else self._name
            # As held-out rows, which take the task as it is. Training rows might change it.
            rows = read_datasets({name: chunk}, self._config, self._encoder)[name]
            if self._is_training:
                rows = without_misplaced_traces(rows, load_matcher(self._config.matcher))
            for row in rows:
                yield _renumbered(row, n_before)
            n_before += len(chunk)


def _renumbered(row: Example, n_before: int) -> Example:
    """Turns a default id from the row's number in its chunk into that in the stream, since the id seeds its pairs."""
    prefix, _, number = row.id.partition("-")
    if prefix == "row" and number.isdecimal():
        return replace(row, id=f"row-{n_before + int(number)}")
    return row
