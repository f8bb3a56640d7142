"""A row as its file gives it, whatever the format, and the checks that turn its values into text."""

import ast
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.errors import UserError

# Far above real use, so that a wrong file is refused quickly.
MAX_ROW_CHARACTERS = 32_000_000  # room for a photo in base64
MAX_TEXT_CHARACTERS = 1_000_000
MAX_NESTING = 32

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "eval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Fields = dict[str, Any]


@dataclass(frozen=True)
class Record:
    source: str  # for messages
    folder: Path  # where its image paths start
    fields: Fields
    problem: str = ""  # why it has no fields


@dataclass(frozen=True)
class Label:
    """A class, from a source that knows them all."""

    name: str
    classes: tuple[str, ...]

    def __str__(self) -> str:
        return self.name


class Cell(str):
    """A table's text, which may spell a list."""


class Fault(Cell):
    """Stands for a value that can't be used, and says why. It matters only if its field is read."""


class Number(str):
    """A JSON number as it was written: the answer 1.50 is not 1.5."""


@functools.lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", name).strip().lower())


def fields_of(pairs: Iterable[tuple[str, Any]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        name = field_name(key)
        fields[name] = Fault("is given twice") if name in fields else value
    return fields


def numbered(values: Iterable[Any]) -> Fields:
    """Returns the fields of a row whose columns have no names, by their positions from 1."""
    return {str(position): value for position, value in enumerate(values, 1)}


def json_decoder(make_object: Callable[[list[tuple[str, Any]]], Fields]) -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=make_object
    )


JSON = json_decoder(fields_of)
TOO_DEEP = f"the row is nested too deeply; the limit is {MAX_NESTING} levels"
TOO_LARGE = f"the row is too large; the limit is {MAX_ROW_CHARACTERS:,} characters"


def check_size(fields: Fields) -> None:
    level, size = list(fields.values()), 0
    for _ in range(MAX_NESTING):
        size += sum(len(value) + 1 if isinstance(value, str) else 1 for value in level)
        if size > MAX_ROW_CHARACTERS:
            raise UserError(TOO_LARGE)
        nests = [value for value in level if isinstance(value, list | dict)]
        if not nests:
            return
        level = [value for nest in nests for value in (nest.values() if isinstance(nest, dict) else nest)]
    raise UserError(TOO_DEEP)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def usable(name: str, value: Any) -> Any:
    """Returns the value, or raises a UserError for a `Fault`."""
    if isinstance(value, Fault):
        raise UserError(f"{name} {value}")
    return value


def as_text(name: str, value: Any) -> str:
    """Returns the value as stripped NFC text; several lines keep their indentation. `name` is for messages."""
    if is_blank(usable(name, value)):
        raise UserError(f"{name} is missing or empty")
    if isinstance(value, list | dict | bytes):
        kind = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "bytes"
        raise UserError(f"{name} must be text, not {kind}")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(f"{name} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid Unicode; save the file as UTF-8") from None
    stripped = text.strip()
    return unicodedata.normalize("NFC", text.rstrip() if "\n" in stripped else stripped)


_LOOKS_NESTED = re.compile(r"""\[\s*(([\[{"'\d-]|(True|False|true|false|array)\b).*)?\]|\{\s*["'].*\}""", re.DOTALL)
_PYTHON_TOKEN = re.compile(
    r"""(?P<wrapper>array\(|(,\s*dtype=[\w'<>|]+)?\))|(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"""|(?P<unclosed>['"][\s\S]*)|[\w.+-]+|\S"""
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


def _python_as_json(printed: str) -> str:
    """Rewrites what Python or NumPy printed. NumPy leaves out commas, so Python would take ['a' 'b'] for ['ab']."""
    pieces, after_value = [], False
    for token in _PYTHON_TOKEN.finditer(printed):
        if token["wrapper"]:
            continue
        if after_value and token[0] not in ",:]}" and printed[token.start() - 1].isspace():
            pieces.append(",")
        text = json.dumps(ast.literal_eval(token[0])) if token["text"] else _PYTHON_WORDS.get(token[0], token[0])
        pieces.append(text.removesuffix("."))  # NumPy prints 1.0 as 1.
        after_value = token[0] not in ",:[{"
    return " ".join(pieces)


def parse_cell(name: str, value: Any) -> Any:
    """Returns the list or object that a cell spells as JSON, Python or NumPy does. Other values are unchanged."""
    if not isinstance(value, Cell) or not _LOOKS_NESTED.fullmatch(value):
        return value
    with suppress(ValueError, RecursionError):
        return JSON.decode(value)
    if len(value) <= MAX_TEXT_CHARACTERS:
        with suppress(ValueError, SyntaxError, RecursionError):
            return JSON.decode(_python_as_json(value))
    raise UserError(f'{name} looks like a list or an object, but is not valid JSON such as ["a", "b"]')


def as_list(name: str, value: Any) -> list[Any]:
    """Returns the value as a list: a single value is a list of one, and a blank one is empty."""
    value = parse_cell(name, usable(name, value))
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def as_texts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(as_text(f"item {number} of {name}", item) for number, item in enumerate(as_list(name, value), 1))
