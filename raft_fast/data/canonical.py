"""Writes examples as canonical JSON rows, which read back unchanged, and recognises the files that hold them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.columns import EXAMPLE_FIELDS
from raft_fast.data.conventions import could_be_reinterpreted
from raft_fast.data.images import copy_out_of_cache
from raft_fast.data.task import poses, released_question
from raft_fast.store.outputs import Outputs

_WRITERS = "prepare", "sample", "compare"
_VERBATIM = {"verbatim": True}


def is_our_file(path: Path) -> bool:
    """Returns whether one of our commands, of any release, wrote these rows, and they are unchanged."""
    return path.is_file() and any(Outputs(command).wrote(path.resolve()) for command in _WRITERS)


def _canonical_row(example: Example, folder: Path) -> dict[str, Any]:
    row = {name: getattr(example, name) for name in EXAMPLE_FIELDS}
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
    """Returns the rows without empty fields, and with image paths relative to `folder`.

    The first row that is asked a question also has all that question's classes, as `task_classes`.
    If a reader's inferences could change any of them, all are marked `verbatim`. That holds in a copy of the file too.
    """
    mark = _VERBATIM if any(map(could_be_reinterpreted, examples)) else {}
    rows = []
    listed = set()  # the questions whose classes have been written
    for example in examples:
        row = _canonical_row(example, folder) | mark
        if example.classes and example.task_question not in listed:
            listed.add(example.task_question)
            row["task_classes"] = example.classes
        rows.append(row)
    return rows


def portable_rows(examples: Sequence[Example], folder: Path) -> list[dict[str, Any]]:
    """Returns the `canonical_rows` of a file in `folder`, after copying there the images that only the cache holds."""
    copied = []
    for example in examples:
        images = tuple(replace(image, path=copy_out_of_cache(folder, image.path)) for image in example.images)
        copied.append(replace(example, images=images))
    rows = canonical_rows(copied, folder)
    ending = released_question(examples)
    if ending and any(poses(row.question, bool(row.images), ending) for row in examples):
        return [row | _VERBATIM for row in rows]  # or the file would pass for an earlier release's, with that question
    return rows
