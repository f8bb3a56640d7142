"""The canonical JSON row that an example is written as."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.images import copy_out_of_cache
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
)


def canonical_row(example: Example, images: Sequence[Path], folder: Path) -> dict[str, Any]:
    """Returns the row without its empty fields, and with the paths of `images` relative to `folder`."""
    paths = [
        Path(os.path.relpath(image.parent.resolve() / image.name, folder.resolve())).as_posix() for image in images
    ]
    history = [{"role": turn.role, "content": turn.parts() if turn.n_images else turn.text} for turn in example.history]
    row = {name: getattr(example, name) for name in CANONICAL} | {"images": paths, "history": history}
    return {name: value for name, value in row.items() if value}


def portable_row(example: Example, images: Sequence[Path], folder: Path) -> dict[str, Any]:
    """Returns the canonical row, after copying to `folder` the images that only the cache holds."""
    return canonical_row(example, [copy_out_of_cache(folder, image) for image in images], folder)


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    """Writes canonical JSON Lines, which read back as the same examples."""
    write_json_lines(path, (portable_row(row, [image.path for image in row.images], path.parent) for row in examples))
