"""The `Record`s of Arrow tables: Parquet files, `save_to_disk` folders and sets on the Hub."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raft_fast.data.records import Label, Number, Record, fields_of
from raft_fast.errors import UserError

_ROWS_AT_ONCE = 64  # they may hold images


def _arrow_values(column: Any, feature: Any) -> list[Any]:
    import pyarrow as pa

    item = feature.get("feature", feature) if isinstance(feature, dict) else None  # of a list, or else the value
    if isinstance(item, dict) and item.get("_type") == "ClassLabel":
        classes = tuple(item["names"])
        labels = {number: Label(name, classes) for number, name in enumerate(classes)}  # -1 stands for none
        if item is feature:
            return [labels.get(number) for number in column.to_pylist()]
        return [[labels.get(number) for number in numbers or ()] for numbers in column.to_pylist()]
    if pa.types.is_floating(column.type):  # Arrow writes a float32 0.1 as 0.1, and 3.0 as 3
        return [None if text in ("nan", None) else Number(text) for text in column.cast(pa.string()).to_pylist()]
    return column.to_pylist()


def _arrow_records(name: str, folder: Path, batches: Iterable[Any], features: dict[str, Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        columns = [
            _arrow_values(values, features.get(key))
            for key, values in zip(batch.schema.names, batch.columns, strict=True)
        ]
        for values in zip(*columns, strict=True):
            number += 1
            yield Record(f"{name}, row {number}", folder, fields_of(zip(batch.schema.names, values, strict=True)))


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features", {})
            yield from _arrow_records(str(path), path.parent, file.iter_batches(_ROWS_AT_ONCE), features)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{path}: cannot be read as Parquet: {error}") from None


def _dataset_records(name: str, folder: Path, dataset: Any) -> Iterator[Record]:
    return _arrow_records(name, folder, dataset.with_format("arrow").iter(_ROWS_AT_ONCE), dataset.features.to_dict())


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def saved_splits(folder: Path) -> dict[str, Iterator[Record]]:
    """Returns {split: records} of what `save_to_disk` wrote. A single `Dataset` is the split ""."""
    import datasets
    import pyarrow as pa

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise UserError(f"{folder}: cannot be read as a `save_to_disk` folder: {error}") from None
    if isinstance(saved, datasets.Dataset):
        return {"": _dataset_records(str(folder), folder, saved)}
    return {split: _dataset_records(f"{folder}:{split}", folder, rows) for split, rows in saved.items()}


def hub_splits(name: str) -> dict[str, Iterator[Record]]:
    """Returns {split: records} of a set on the Hub. `datasets` runs no code of a set's own."""
    import datasets

    owner, repository, *subset = name.split("/")
    try:
        splits = datasets.load_dataset(f"{owner}/{repository}", *subset)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        hint = f"\nA subset is named as {name}/SUBSET." if "Config name is missing" in str(error) else ""
        raise UserError(f"{name}: neither a path here nor a set that loads from the Hub: {error}{hint}") from None
    return {split: _dataset_records(f"{name}:{split}", Path(), rows) for split, rows in splits.items()}
