"""The canonical JSON row that an example is written as."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.images import copy_out_of_cache
from raft_fast.data.task import shared_question
from raft_fast.store.files import write_json_lines

CANONICAL = (
    "id",
    "question",
    "answer",
    "choices",
    "images",
    "system",
    "history",
    "positives",
    "negatives",
    "filled_traces",
    "other_answers",
    "task_question",
)
SELDOM_WRITTEN = {"other_answers", "task_question"}


def canonical_row(example: Example, folder: Path) -> dict[str, Any]:
    """Returns the row without its empty fields, and with image paths relative to `folder`."""
    row = {name: getattr(example, name) for name in CANONICAL if name != "task_question"}
    row["images"] = []
    for image in example.images:
        relative = os.path.relpath(image.path.parent.resolve() / image.path.name, folder.resolve())
        row["images"].append(Path(relative).as_posix())
    row["history"] = []
    for turn in example.history:
        row["history"].append({"role": turn.role, "content": turn.parts() if turn.n_images else turn.text})
    if example.answer and example.choices_problem():  # a class that the task lacks; the task brings its choices back
        del row["choices"]
    return {name: value for name, value in row.items() if value}


def canonical_rows(examples: Sequence[Example], folder: Path) -> list[dict[str, Any]]:
    """Returns the rows of one file in `folder`, after copying there the images that only the cache holds."""
    shared = shared_question(examples)
    is_evident = all(example.task_question == shared for example in examples)
    rows = []
    for example in examples:
        images = tuple(replace(image, path=copy_out_of_cache(folder, image.path)) for image in example.images)
        row = canonical_row(replace(example, images=images), folder)
        if example.task_question and not is_evident:
            row["task_question"] = example.task_question
        rows.append(row)
    return rows


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    """Writes canonical JSON Lines, which read back as the same examples with the same task."""
    write_json_lines(path, canonical_rows(examples, path.parent))
