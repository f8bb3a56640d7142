"""The canonical JSON row that an example is written as."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.images import copy_out_of_cache
from raft_fast.data.task import shared_question
from raft_fast.files import write_json_lines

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


def canonical_row(example: Example, images: Sequence[Path], folder: Path) -> dict[str, Any]:
    """Returns the row without its empty fields, and with the paths of `images` relative to `folder`."""
    row = {name: getattr(example, name) for name in CANONICAL if name != "task_question"}
    row["images"] = []
    for image in images:
        relative = os.path.relpath(image.parent.resolve() / image.name, folder.resolve())
        row["images"].append(Path(relative).as_posix())
    row["history"] = []
    for turn in example.history:
        row["history"].append({"role": turn.role, "content": turn.parts() if turn.n_images else turn.text})
    if example.answer and example.choices_problem():  # a class that the task lacks; the task brings its choices back
        del row["choices"]
    return {name: value for name, value in row.items() if value}


def portable_rows(examples: Sequence[Example], images: Sequence[Sequence[Path]], folder: Path) -> list[dict[str, Any]]:
    """Returns the canonical rows of one file in `folder`, after copying there the images that only the cache holds.

    Rows name the task's question only if a reader could not tell it from how their questions end.
    """
    shared = shared_question(examples)
    is_evident = all(example.task_question == shared for example in examples)
    rows = []
    for example, paths in zip(examples, images, strict=True):
        row = canonical_row(example, [copy_out_of_cache(folder, path) for path in paths], folder)
        if example.task_question and not is_evident:
            row["task_question"] = example.task_question
        rows.append(row)
    return rows


def example_rows(examples: Sequence[Example], folder: Path) -> list[dict[str, Any]]:
    """Returns `portable_rows` of examples that hold their images."""
    return portable_rows(examples, [[image.path for image in row.images] for row in examples], folder)


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    """Writes canonical JSON Lines, which read back as the same examples with the same task."""
    write_json_lines(path, example_rows(examples, path.parent))
