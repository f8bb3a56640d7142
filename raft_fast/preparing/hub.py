"""Sets on the Hugging Face Hub, or copies of them as Parquet files in a folder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from raft_fast.errors import UserError
from raft_fast.preparing.rows import Row


def is_hub_set(source: str) -> bool:
    return not Path(source).exists() or any(any(Path(source).glob("*/" * depth + "*.parquet")) for depth in range(2))


def hub_splits(source: str, test_names: tuple[str, ...] = ("test", "validation")) -> Iterator[tuple[str, Any, bool]]:
    """The training split, and the first of `test_names` that there is: each one's name, rows and whether it is test."""
    import datasets

    try:
        splits = datasets.load_dataset(source)
    except (OSError, ValueError) as error:
        raise UserError(f"--source {source}: neither a path here nor a set that loads from the Hub: {error}") from None
    if "train" not in splits:
        raise UserError(f"{source} has no train split, only {', '.join(splits)}")
    for name in ["train", *[name for name in test_names if name in splits][:1]]:
        yield name, splits[name], name != "train"


def _image_bytes(images: Any, index: int, column: str) -> bytes:
    image = images[index][column]
    return image["bytes"] or Path(image["path"]).read_bytes()


def hub_image_classes(source: str, question: str, label_names: tuple[str, ...]) -> Iterator[Row]:
    import datasets

    for name, split, is_test in hub_splits(source):
        image = next((column for column, kind in split.features.items() if isinstance(kind, datasets.Image)), None)
        label = next(
            (column for column in label_names if isinstance(split.features.get(column), datasets.ClassLabel)), None
        )
        if not image or not label:
            wanted = " or ".join(label_names)
            raise UserError(
                f"{source}: needs an image column and a ClassLabel called {wanted}; it has {split.column_names}"
            )
        images, classes = split.cast_column(image, datasets.Image(decode=False)), split.features[label].names
        for index, number in enumerate(split[label]):
            answer = classes[number] if number is not None and number >= 0 else ""
            where, fetch = f"{source}, {name} row {index}", partial(_image_bytes, images, index, image)
            yield Row(f"{name}-{index}", question, answer, where, is_test, image=fetch)
