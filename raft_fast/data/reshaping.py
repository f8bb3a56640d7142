"""Published layouts that nest or scatter a row's parts, rewritten as the usual columns."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from raft_fast.data.columns import value_at
from raft_fast.data.records import Fields, Record

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ")


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _objects(value: Any) -> list[Fields]:
    return [item if isinstance(item, dict) else {} for item in value] if isinstance(value, list) else [{}]


def _squad(record: Record) -> Iterator[Record]:
    """An article has paragraphs, and a paragraph has questions."""
    rows = (
        _without(record.fields, "paragraphs") | _without(paragraph, "qas") | question
        for paragraph in _objects(record.fields["paragraphs"])
        for question in _objects(paragraph.get("qas"))
    )
    for number, row in enumerate(rows, 1):
        yield replace(record, source=f"{record.source}, question {number}", fields=row)


def _is_transcript(fields: Fields) -> bool:
    return all(isinstance(text := fields.get(name), str) and _SPEAKER.match(text) for name in ("chosen", "rejected"))


def _transcripts(record: Record) -> Record:
    """Anthropic's HH-RLHF writes each conversation as one text."""
    fields = dict(record.fields)
    for name in ("chosen", "rejected"):
        parts = _SPEAKER.split(fields[name])
        fields[name] = [{"role": role, "content": text} for role, text in zip(parts[1::2], parts[2::2], strict=True)]
    return replace(record, fields=fields)


def _science_qa(record: Record) -> Record:
    """Every image has the same name, in the folder SPLIT/ID."""
    image = Path(str(record.fields["split"]), str(record.fields["id"]), "image.png")
    return replace(record, fields=record.fields | {"image": image.as_posix()})


def reshaped(records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records, those of a layout above as the rows that they hold."""
    for record in records:
        fields = record.fields
        if value_at(fields, "paragraphs.0.qas") is not None:
            yield from _squad(record)
        elif "preferred_output" in fields and isinstance(fields.get("input"), dict):  # OpenAI's is a whole request
            yield replace(record, fields=_without(fields, "input") | fields["input"])
        elif _is_transcript(fields):
            yield _transcripts(record)
        elif fields.get("image") == "image.png" and {"id", "split", "lecture"} <= fields.keys():
            yield _science_qa(record)
        else:
            yield record
