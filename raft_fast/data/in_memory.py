"""Writes a program's in-memory rows to a file in the cache, so that a run's recipe can name them and resume."""

import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from raft_fast.batch.images import upright
from raft_fast.data.images import ImageFinder, cache_folder
from raft_fast.errors import UserError


def rows_folder() -> Path:
    """For the files in it, a relative image path starts at the working directory."""
    return cache_folder().parent / "rows"


def is_path(data: Any) -> bool:
    """Whether it names one or more files, folders or sets on the Hub, as `--data` does."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def as_row(item: Any) -> Any:
    """Returns the row of a text or an image alone, and anything else as it is."""
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Image.Image | os.PathLike):
        return {"image": item}
    return item


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):
        file, has_png_mode = io.BytesIO(), value.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        upright(value).save(file, "PNG" if has_png_mode else "TIFF")
        value = file.getvalue()
    if isinstance(value, bytes):
        value = ImageFinder(may_download=False)(value, Path())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which is not text, a number, a list or an image")


def _write(rows: Iterable[Any], path: Path, name: str) -> None:
    with path.open("w") as file:
        for number, row in enumerate(rows, 1):
            try:
                if not isinstance(row, Mapping):
                    raise TypeError(f"a row must be a dict, not a {type(row).__name__}")
                print(json.dumps(row, default=_as_json), file=file)
            except (TypeError, ValueError, OSError, UserError) as error:
                raise UserError(f"{name}:{number}: {error}") from None


@contextmanager
def as_file(rows: Any, name: str, keep: bool = True) -> Iterator[Path]:
    """Yields a file with the rows of a list or a `datasets.Dataset`. A `UserError` meanwhile calls it `name`.

    One that is kept is named by its content, so that the same rows resume the same run.
    """
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        hint = (
            f"; choose one of its splits: {', '.join(map(str, rows))}" if type(rows).__name__ == "DatasetDict" else ""
        )
        raise UserError(f"{name} must be a path, a list of rows or a Dataset, not a {type(rows).__name__}{hint}")
    rows_folder().mkdir(parents=True, exist_ok=True)
    is_table = hasattr(rows, "to_parquet") and hasattr(rows, "__len__")  # which keeps the names of a ClassLabel
    with tempfile.NamedTemporaryFile(dir=rows_folder(), suffix=".parquet" if is_table else ".jsonl") as file:
        path = Path(file.name)
        if is_table:
            rows.to_parquet(path)  # type: ignore[attr-defined]
        else:
            _write(rows, path, name)
        if keep:
            path = path.with_stem(hashlib.file_digest(file, "sha256").hexdigest()[:16])
            with suppress(FileExistsError):
                path.hardlink_to(file.name)
        try:
            yield path
        except UserError as error:
            error.args = (str(error).replace(str(path), name),)
            raise
