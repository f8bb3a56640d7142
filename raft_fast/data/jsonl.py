"""Canonical rows as JSON Lines. Reading reports every bad row at once."""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raft_fast.data.example import Example
from raft_fast.data.images import ImageFile, inspect_image
from raft_fast.data.text import encoding_of
from raft_fast.errors import UserError, closest, raise_problems
from raft_fast.files import write_json_lines

logger = logging.getLogger(__name__)

_FIELDS = ("id", "question", "answer", "choices", "images", "system", "positives", "negatives")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.read(2))
        # Bytes that are not UTF-8 pass as surrogates, so that `_text` can name their row.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except OSError as error:
        raise UserError(f"{path}: cannot read the data: {error.strerror}") from None
    except UnicodeError as error:
        raise UserError(f"{path}: damaged UTF-16 text: {error}") from None


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in fields and name in _FIELDS:
            raise UserError(f"{name!r} is given twice")
        fields[name] = value
    return fields


def _parse(line: str) -> dict[str, Any]:
    try:
        # Numbers stay as they were written: the answer 1.50 is not 1.5.
        row = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_fields)
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON ({error.msg}, column {error.colno}); each line must be one object") from None
    except RecursionError:
        raise UserError("the JSON is nested too deeply") from None
    if not isinstance(row, dict):
        raise UserError("each line must be one JSON object")
    return row


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | dict):
        raise UserError(f"{name} must be text, not {'a list' if isinstance(value, list) else 'an object'}")
    if value is None or not value.strip():
        raise UserError(f"{name} is missing or empty")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid Unicode; save the file as UTF-8") from None
    return value


def _texts(name: str, value: Any) -> tuple[str, ...]:
    if value in (None, ""):
        return ()
    items = value if isinstance(value, list) else [value]
    return tuple(_text(f"item {number} of {name!r}", item) for number, item in enumerate(items, 1))


def _example(row: dict[str, Any], path: Path, number: int, inspect: Callable[[Path], ImageFile]) -> Example:
    for name in row.keys() - _FIELDS:
        if meant := closest(name, set(_FIELDS) - row.keys(), cutoff=0.8):
            raise UserError(f"unknown field {name!r}; did you mean {meant!r}?")
    image_names = _texts("images", row.get("images"))
    example = Example(
        id=f"line-{number}" if row.get("id") in (None, "") else _text("'id'", row["id"]),
        question=_text("'question'", row.get("question")),
        answer=_text("'answer'", row.get("answer")),
        choices=_texts("choices", row.get("choices")),
        images=tuple(inspect(path.parent / name.replace("\\", "/")) for name in image_names),
        system=None if row.get("system") in (None, "") else _text("'system'", row["system"]),
        positives=_texts("positives", row.get("positives")),
        negatives=_texts("negatives", row.get("negatives")),
        source=f"{path}:{number}",
    )
    if problem := example.choices_problem():
        raise UserError(problem)
    return example


def read_examples(path: Path) -> list[Example]:
    examples, problems = [], []
    line_of_id: dict[str, int] = {}
    unused_fields: set[str] = set()
    inspect = functools.cache(inspect_image)
    for number, line in _lines(path):
        try:
            row = _parse(line)
            example = _example(row, path, number, inspect)
            if line_of_id.setdefault(example.id, number) != number:
                raise UserError(f"the id {example.id!r} is already used on line {line_of_id[example.id]}")
        except UserError as error:
            problems.append(f"{path}:{number}: {error}")
        else:
            examples.append(example)
            unused_fields |= row.keys() - _FIELDS
    raise_problems(problems)
    if not examples:
        raise UserError(f"{path}: the file has no rows")
    if unused_fields:
        logger.warning("warning: %s: these fields are not used: %s", path, ", ".join(map(repr, sorted(unused_fields))))
    return examples


def canonical_row(example: Example, images: Sequence[Path], folder: Path) -> dict[str, Any]:
    """For a file in `folder`. Empty fields are left out."""
    paths = [
        Path(os.path.relpath(image.parent.resolve() / image.name, folder.resolve())).as_posix() for image in images
    ]
    row = {name: getattr(example, name) for name in _FIELDS} | {"images": paths}
    return {name: value for name, value in row.items() if value}


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    write_json_lines(path, [canonical_row(row, [image.path for image in row.images], path.parent) for row in examples])
