"""Maps a record's columns to an example's fields: by --columns, or else by their usual names."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raft_fast.data.records import Fields, Label, field_name
from raft_fast.errors import UserError, closest

# The fields of a canonical row, in the order that they are written.
EXAMPLE_FIELDS = (
    *("id", "question", "answer", "choices", "images", "system", "history"),
    *("positives", "negatives", "filled_traces", "other_answers", "task_question"),
)
_CANONICAL = {*EXAMPLE_FIELDS, "verbatim", "task_classes"}
# A column with a name like one of these is no misspelling.
_SELDOM_TYPED = {"other_answers", "task_question", "task_classes", "verbatim"}
CONVERSATIONS = "messages", "conversations", "conversation"
_LABELS = "label", "labels", "sentiment", "class"
_TOPICS = "category", "intent", "topic"  # the label of a text or an image; beside a question they only describe it
CHOSEN = "chosen", "preferred_output", "chosen_response", "chosen_messages"
REJECTED_BESIDE_REPLY = "rejected_response", "rejected_messages"  # the row's own reply is the chosen one
MARKS = "correctness_math_verify", "correctness_llama", "correctness", "is_correct", "correct"  # of generations
UNSUPPORTED = "video", "videos", "audio", "audios", "tools"
# Of a field's names, the first that a record has is read. Of the context's, all are.
_NAMES = {
    "id": ("id", "question_id"),
    "question": (
        *("question", *CONVERSATIONS, "prompt", "instruction", "query", "problem"),
        *("question_stem", "goal", "ctx"),
    ),
    "input": ("input",),
    "context": ("context", "passage", "paragraph", "article", "story", "premise", "body"),
    "hint": ("hint",),
    "text": ("text", "review", "sentence"),
    "answer": ("answer_label", "answer", "answerkey", "answer_key", "gt_answer", "completion", "output", "response"),
    # The answer of a row that has neither that nor a reply.
    "reference": (
        *("multiple_choice_answer", "final_answer", "expected_answer", "correct_answer", "ground_truth", "gold"),
        *("target", "correct_choice_idx", "answer_index", "answer_idx", "correct_option", "cop", "answers", "correct"),
    ),
    "solution": ("solution", "rationale", "reasoning", "reasoning_content", "cot", "generated_solution"),
    "generations": ("generations", "responses", "completions"),
    "choices": ("choices", "options", "endings"),
    "images": ("images", "image", "image_path", "image_paths", "figure_path", "img_path", "image_url", "file_name"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "positives": ("positives", "positive", *CHOSEN),
    "negatives": ("negatives", "negative", "rejected", *REJECTED_BESIDE_REPLY, "non_preferred_output"),
    "filled_traces": ("filled_traces",),
    "other_answers": ("other_answers", "accepted_answers", "answer_aliases"),
    "task_question": ("task_question",),
    "verbatim": ("verbatim",),
}
_KNOWN = {*_LABELS, *_TOPICS, *(name for names in _NAMES.values() for name in names)}
_POSITION = re.compile(r"[1-9]\d?")
_OPTION = re.compile(r"(?:(?:choice|option)_?|(?:op|answer_?)(?=[a-e]$)|(?=[a-j]$))([a-z])")
_NUMBERED_OPTION = re.compile(r"(?:choice|option|ending|sol)_?(\d)")
_NUMBERED_IMAGE = re.compile(r"image_?(\d+)")


@dataclass(frozen=True)
class ColumnRoles:
    column_of: dict[str, str]  # by field
    options: dict[str, str]  # the column of each letter or number, where each choice has its own
    contexts: tuple[str, ...]
    more_images: tuple[str, ...]
    mapped: frozenset[str]  # the fields whose columns the user named
    has_label: bool  # whether the answer's column is one of labels
    problem: str

    @property
    def has_choices(self) -> bool:
        return bool(self.options) or "choices" in self.column_of


def _is_embedded_image(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def value_at(fields: Fields, column: str | None) -> Any:
    """Returns the value in `column`, which may be a path into nested values: `answers.text.0`."""
    if column is None or column in fields:
        return fields.get(column or "")
    value: Any = fields
    for step in column.split("."):
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def roots(columns: Iterable[str]) -> set[str]:
    """Returns the columns, and of a path such as `answers.text` its first step too."""
    return {name for column in columns if column for name in (column, column.partition(".")[0])}


def is_among(column: str, names: Collection[str]) -> bool:
    """Returns whether a column, given by its name, a path or its position, is one of these."""
    is_position = bool(_POSITION.fullmatch(column)) and int(column) <= len(names)
    return is_position or not roots([column]).isdisjoint(names)


def _option_columns(free: list[str]) -> dict[str, str]:
    for pattern, needed in ((_OPTION, {"a", "b"}), (_NUMBERED_OPTION, {"1", "2"}), (_NUMBERED_OPTION, {"0", "1"})):
        options = {match[1]: name for name in sorted(free) if (match := pattern.fullmatch(name))}
        if needed <= options.keys():
            return options
    return {}


def _column_of(free: list[str], mapping: dict[str, str], classes: tuple[str, ...], has_options: bool) -> dict[str, str]:
    labels = [name for name in (*_LABELS, *(classes if len(classes) == 1 else ())) if name in free]
    answers = [name for name in _NAMES["answer"] if has_options or name != "answer_label"]
    may_have_reply = {*CONVERSATIONS, *CHOSEN} & set(free)
    if not may_have_reply:  # beside a reply, a label says something about it and is not the answer
        answers += labels
    usual = {**_NAMES, "answer": answers}
    found = {field: next((name for name in names if name in free), "") for field, names in usual.items()} | mapping
    if "question" not in mapping:
        found["question"] = "" if mapping.get("text") else found["question"] or found["input"]
    if found["question"] == found["input"] or (found["question"] != "instruction" and "input" not in mapping):
        found["input"] = ""
    if found["question"]:
        found["text"] = ""
    if "answer" in mapping and "reference" not in mapping:
        found["reference"] = ""
    if "answer" not in mapping and not any(found[field] for field in ("answer", "reference", "solution")):
        found["reference"] = labels[0] if labels else ""  # for a conversation that turns out to have no reply
        if not (found["question"] or may_have_reply):
            found["answer"] = next((name for name in _TOPICS if name in free), "")
    return {field: column for field, column in found.items() if column}


class Columns:
    def __init__(self, pairs: Sequence[str]) -> None:
        self.given: dict[str, str] = {}  # as --columns has them
        self.mapping: dict[str, str] = {}  # likewise, but a label is an answer
        for pair in pairs:
            name, equals, column = map(field_name, pair.partition("="))
            field = "answer" if name == "label" else name
            if not equals or field not in _NAMES or field in self.mapping:
                raise UserError(f"--columns {pair}: expected FIELD=COLUMN, once for any of label, {', '.join(_NAMES)}")
            self.given[name] = self.mapping[field] = column
        self.has_positions = any(map(_POSITION.fullmatch, self.mapping.values()))
        self._mapped = roots(self.mapping.values())
        self._roles = functools.lru_cache(maxsize=256)(self._make_roles)

    def is_known(self, name: str) -> bool:
        return name in _KNOWN or name in self._mapped

    def roles(self, fields: Fields) -> ColumnRoles:
        """Returns what each column of this record is for. Records with the same columns share the result."""
        classes = tuple(name for name, value in fields.items() if isinstance(value, Label))
        images = tuple(name for name, value in fields.items() if _is_embedded_image(value))
        return self._roles(tuple(fields), classes, images)

    def _make_roles(self, names: tuple[str, ...], classes: tuple[str, ...], images: tuple[str, ...]) -> ColumnRoles:
        # --columns may be meant for another file of the command, so it skips canonical rows that lack the column.
        is_canonical = set(names) <= _CANONICAL
        mapping = {
            field: column
            for field, column in self.mapping.items()
            if not (is_canonical and column) or roots([column]) & set(names)
        }
        for field, column in mapping.items():
            if column.isdecimal() and column not in names and is_among(column, names):
                mapping[field] = names[int(column) - 1]
        free = [name for name in names if name not in mapping.values()]
        has_choices = "choices" in mapping or set(_NAMES["choices"]) & set(free)
        options = {} if has_choices else _option_columns(free)
        contexts = (
            [mapping["context"]] if "context" in mapping else [name for name in _NAMES["context"] if name in free]
        )
        column_of = _column_of(free, mapping, classes, bool(options))
        numbered = sorted((int(match[1]), name) for name in free if (match := _NUMBERED_IMAGE.fullmatch(name)))
        more_images = () if "images" in column_of | mapping else tuple(name for _, name in numbered) or images

        unused = frozenset(names) - roots(column_of.values()) - {*options.values(), *more_images, *contexts}
        present = {"id", *column_of, *mapping, *["images"] * bool(more_images), *["choices"] * bool(options)}
        present |= {"answer"} if {"reference", "solution"} & present else set()
        misspelt = (
            f"unknown field {name!r}; did you mean {meant!r}? Say so with --columns {meant}={name}, or else {meant}="
            for name in sorted(unused)
            if (meant := closest(name, _CANONICAL - _SELDOM_TYPED - present, cutoff=0.8))
        )
        has_label = column_of.get("answer") in (*_LABELS, *_TOPICS) or ("label" in self.given and "answer" in mapping)
        passages = tuple(filter(None, contexts))
        return ColumnRoles(column_of, options, passages, more_images, frozenset(mapping), has_label, next(misspelt, ""))

    def check_mapping(self, source: object, seen: set[str]) -> None:
        """Refuses a mapping to a column that is not in `seen`, which is every column of the source."""
        for field, column in self.mapping.items():
            if column and not is_among(column, seen) and seen - _CANONICAL:
                known = ", ".join(sorted(seen)[:50])
                raise UserError(f"--columns {field}={column}: {source} has no such column, only {known}")
