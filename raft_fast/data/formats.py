"""Opens text files, compressed or not, and reads JSON and JSON Lines into `Record`s."""

import bz2
import gzip
import json
import logging
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from raft_fast.data import records
from raft_fast.data.records import JSON, SPLIT_NAMES, TOO_DEEP, TOO_LARGE, Record, numbered
from raft_fast.errors import UserError

logger = logging.getLogger(__name__)


_UNDECODED = re.compile("[\udc80-\udcff]")
# Among all encodings, a short Western file is often taken for another script.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_MOST_CHAOS = 0.7  # charset-normalizer's score of a guess. Chinese that is read as Windows-1252 has more.
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_WRAPPERS = "data", "rows", "records", "items", "examples", "questions", "annotations"
_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@dataclass(frozen=True)
class FileOptions:
    is_known: Callable[[str], bool]  # whether a column's name means something, by which a table's header is found
    has_positions: bool  # whether --columns gives any, as for a table without a header
    encoding: str | None = None


def format_suffix(path: Path) -> str:
    """Returns ".csv" for both `a.CSV` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


@contextmanager
def open_unpacked(path: Path, mode: str = "rb", **options: str) -> Iterator[IO[Any]]:
    """Opens the file, through the decompressor that its suffix names. A failure to read it becomes a message."""
    try:
        with _UNPACKERS.get(path.suffix.lower(), open)(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def lines_of(file: IO[str]) -> Iterator[str]:
    """Yields each line. Of one that is over the limit, only the start is read into memory."""
    while line := file.readline(records.MAX_ROW_CHARACTERS + 1):
        yield line
        while len(line) > records.MAX_ROW_CHARACTERS and not line.endswith("\n"):
            line = file.readline(records.MAX_ROW_CHARACTERS + 1)


def _detected_encoding(path: Path) -> str:
    from charset_normalizer import from_fp  # here, since --help would wait for it

    # Valid UTF-8 wins over the library's `best()`, which takes some Chinese or accented UTF-8 for another encoding.
    # UTF-16 without a byte order mark is valid UTF-8 too, but starts with a NUL.
    with open_unpacked(path) as file:
        matches = from_fp(cast(BinaryIO, file), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding != "utf_8" or 0 in match.raw[:2], default=None)
    if match is None or (match.encoding not in ("utf_8", "utf_16") and match.chaos > _MOST_CHAOS):
        raise UserError(f"{path}: neither UTF-8, UTF-16 nor Windows-1252; save the file as UTF-8, or give --encoding")
    if match.encoding == "cp1252" and (accent := re.search(r"[^\0-\x7f]", str(match))):
        shown = str(match)[max(accent.start() - 20, 0) : accent.end() + 20].strip()
        logger.warning("warning: %s is read as Windows-1252: %r; if that is garbled, give --encoding", path, shown)
    return match.encoding


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Opens the file after any byte order mark. Bytes that do not decode pass as surrogates, to be named by row."""
    try:
        with open_unpacked(path, "rt", encoding=encoding or _detected_encoding(path), errors="surrogateescape") as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise UserError(f"{path}: not valid {encoding} text: {error}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the whole file, with "\\n" for every kind of line end."""
    with open_text(path, encoding) as file:
        text = file.read()
    if found := _UNDECODED.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(f"{path}:{line}: not valid Unicode; save the file as UTF-8")
    return text


def _json_record(source: str, path: Path, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(source, path.parent, value)
    if isinstance(value, list) and len(value) > 1:
        return Record(source, path.parent, numbered(value))
    return Record(source, path.parent, {}, "each row must be one JSON object")


def _line_record(source: str, path: Path, line: str) -> Record:
    if len(line) > records.MAX_ROW_CHARACTERS:
        return Record(source, path.parent, {}, TOO_LARGE)
    try:
        return _json_record(source, path, JSON.decode(line.lstrip("\ufeff").rstrip()))
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}, column {error.colno}); each line must be one object"
    except RecursionError:
        problem = TOO_DEEP
    return Record(source, path.parent, {}, problem)


def _document_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields (line number, row). There is no telling where a broken row ends, so it ends the reading."""
    position, line, counted = len(text) - len(text.lstrip()), 1, 0
    is_array = text.startswith("[", position)
    position += is_array
    while (position := _BETWEEN_ROWS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        if is_array and text[position] == "]":
            if text[position + 1 :].strip():
                raise UserError(f"{path}:{line}: text follows the array; each row must be one JSON object")
            return
        try:
            value, position = JSON.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})") from None
        except RecursionError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}") from None
        yield line, value
    if is_array:
        raise UserError(f"{path}:{line}: not valid JSON: the array is never closed; is the file cut short?")


def _outermost_pairs(text: str) -> list[tuple[str, Any]]:
    """The outermost object's keys and values. `JSON` folds the case of keys, which suits a column but not an id."""
    last: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> records.Fields:
        last[:] = pairs
        return records.fields_of(pairs)

    records.json_decoder(remember).raw_decode(text.lstrip())
    return last


def _rows_of_splits(document: dict[str, list[Any]]) -> list[Any]:
    """Returns the rows of all splits, each with its `split`. A pair is a text and its label."""
    rows = []
    for split, members in document.items():
        for row in members:
            if isinstance(row, list):
                row = {"text": row[0], "label": row[1]} if len(row) == 2 else numbered(row)
            rows.append(row | {"split": split} if isinstance(row, dict) else row)
    return rows


def _rows_within(document: dict[str, Any], text: str, is_known: Callable[[str], bool]) -> list[Any] | None:
    """Returns the rows that a file's outermost object holds, or None if that object is itself a row."""
    if document.keys() & SPLIT_NAMES.keys() and all(isinstance(rows, list) for rows in document.values()):
        return _rows_of_splits(document)
    lists = [document.get(name) for name in _WRAPPERS]
    wrapped = [rows for rows in lists if isinstance(rows, list) and rows and isinstance(rows[0], dict | list)]
    if len(wrapped) == 1 and "answer" not in document:
        return wrapped[0]
    pairs = _outermost_pairs(text)
    values = [value for _, value in pairs]
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    if not any(map(is_known, document)):
        return [{"id": key} | row for key, row in pairs]
    if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
        return [records.fields_of((name, column[row]) for name, column in pairs) for row in values[0]]  # by pandas
    return None


def _document_records(path: Path, text: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    is_object = text.lstrip().startswith("{")
    for number, (line, value) in enumerate(_document_values(path, text), 1):
        if number == 1 and is_object and (rows := _rows_within(value, text, is_known)):
            yield from (_json_record(f"{path}, item {index}", path, row) for index, row in enumerate(rows, 1))
        else:
            yield _json_record(f"{path}:{line} (item {number})", path, value)


def json_records(path: Path, options: FileOptions) -> Iterator[Record]:
    """Reads JSON Lines, or a document: an array of rows, alone or in an object, rows by id, or indented rows."""
    with open_text(path, options.encoding) as file:
        start = file.tell()
        first, second = [*islice(filter(None, map(str.strip, lines_of(file))), 2), "", ""][:2]
        file.seek(start)
        is_indented = first.endswith(("{", "[", ",")) and (second.startswith('"') or first.endswith("["))
        is_array = first.startswith("[") and not (first.endswith("]") and second.startswith("["))
        if is_array or is_indented or (not second and format_suffix(path) == ".json"):
            yield from _document_records(path, file.read(), options.is_known)
        else:
            lines = enumerate(lines_of(file), 1)
            yield from (_line_record(f"{path}:{number}", path, line) for number, line in lines if line.strip())
