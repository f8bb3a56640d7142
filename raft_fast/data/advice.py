"""Refuses a source whose columns are not recognised, with the `--columns` that would read it."""

import shlex
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from raft_fast.batch.images import image_suffixes
from raft_fast.data.columns import CONVERSATIONS, Columns, is_among
from raft_fast.data.records import Fields, Record, field_name, is_blank, numbered
from raft_fast.data.tables import could_be_header
from raft_fast.errors import UserError

_MOST_SEARCHED = 1000  # rows
_MOST_DISTINCT = 0.8  # of a column's values, for them to be labels
_MOST_NAMED = 20  # columns


def _lacking(fields: Fields, columns: Columns, needs_answers: bool) -> list[str]:
    """Returns which of "question" and "answer" the record has no column for."""
    roles = columns.roles(fields)
    found = {field for field, column in roles.column_of.items() if is_among(column, fields)}
    question = roles.column_of.get("question", "")
    may_be_turns = question in CONVERSATIONS or str(fields.get(question)).startswith("[")
    if roles.problem or may_be_turns:  # the row's own error says more
        return []
    lacking = []
    if not (found & {"question", "text", "images", "positives"} or roles.more_images):
        lacking.append("question")
    if needs_answers and not found & {"answer", "reference", "solution", "positives"}:
        lacking.append("answer")
    return lacking


def _likely_columns(values: dict[str, list[str]], lacking: list[str]) -> dict[str, str]:
    """Returns {field: column}, guessed from the columns' values."""

    def share_distinct(name: str) -> float:
        return len(set(values[name])) / len(values[name])

    likely = {}
    names = sorted(values, key=lambda name: -sum(map(len, values[name])))  # the longest first
    labels = [name for name in names[len(lacking) - 1 :] if share_distinct(name) <= _MOST_DISTINCT]
    if "answer" in lacking and labels:
        varied = [name for name in labels if len(set(values[name])) > 1]
        likely["label"] = min(varied or labels, key=share_distinct)
        names.remove(likely["label"])
    elif "answer" in lacking:  # it usually follows its question
        likely["answer"] = max(names[: len(lacking)], key=list(values).index)
        names.remove(likely["answer"])
    if "question" in lacking:
        images = [name for name in names if Path(values[name][0]).suffix.lower() in image_suffixes()]
        likely = ({"images": images[0]} if images else {"text": names[0]}) | likely
    return likely


def _flag(mapping: dict[str, str]) -> str:
    return shlex.join(["--columns", *(f"{field}={column}" for field, column in mapping.items())])


def _advice(rows: list[Fields], columns: Columns, lacking: list[str]) -> str:
    rows = [row for row in rows if row.keys() == rows[-1].keys()]
    most_filled = max(sum(not is_blank(value) for value in row.values()) for row in rows)
    while sum(not is_blank(value) for value in rows[0].values()) < min(most_filled, 2):  # a title
        rows = rows[1:]
    first = rows[0]
    taken = [column for column in columns.roles(first).column_of.values() if column in first]
    values = {}
    for name, value in first.items():
        if name not in (*taken, "split") and not is_blank(value) and not isinstance(value, list | dict | bytes):
            values[name] = [str(row[name]) for row in rows]
    if len(values) < len(lacking):
        return "name them with --columns FIELD=COLUMN"

    kept = {field: column for field, column in columns.given.items() if not column or is_among(column, first)}
    likely = _likely_columns(values, lacking)
    table = [[str(value) for value in row.values()] for row in rows]
    if first.keys() != numbered(first).keys() or not could_be_header(table):
        shown = ", and ".join(f"{values[column][0][:40]!r} as its {field}" for field, column in likely.items())
        return f"to read the first row with {shown}, give {_flag(kept | likely)}"
    by_name = {field: field_name(first[column]) for field, column in likely.items()}
    return f"if the first row is a header, give {_flag(kept | by_name)}; if it is not, {_flag(kept | likely)}"


def recognised(name: str, records: Iterator[Record], columns: Columns, needs_answers: bool) -> Iterator[Record]:
    """Returns the records, or raises a UserError if none of the first has the columns that a row needs."""
    first = []
    lacking: list[str] = []
    for record in islice(records, _MOST_SEARCHED):
        first.append(record)
        if record.fields:
            lacking = _lacking(record.fields, columns, needs_answers)
            if not lacking:
                break
    if not lacking:
        return chain(first, records)
    rows = [record.fields for record in first if record.fields]
    listed = ", ".join(list(rows[-1])[:_MOST_NAMED])
    advice = _advice(rows, columns, lacking)
    broken = [f"{record.source}: {record.problem}" for record in first if record.problem]  # which may be the cause
    refusal = f"{name}: found no {' and no '.join(lacking)} among the columns {listed}; {advice}"
    raise UserError("\n".join([*broken[:1], refusal]))
