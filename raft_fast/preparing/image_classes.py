"""The fine-grained recognition sets of Table 2, and any folder of classes."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from raft_fast.data.example import MOST_CHOICES
from raft_fast.errors import UserError
from raft_fast.preparing.hub import hub_image_classes, is_hub_set
from raft_fast.preparing.rows import Row, find, lines, reading

logger = logging.getLogger(__name__)

_TRAINING_FOLDERS = "train", "training"
_TEST_FOLDERS = "test", "testing", "val", "valid", "validation", "eval", "dev"
Labelled = Iterator[tuple[Path, str, bool]]  # an image, its class, and whether it is for testing


def _images_under(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in Image.registered_extensions())
    return [path for path in paths if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)]


def _class_folders(root: Path) -> Labelled:
    """`split/class/image`, or `class/image` where there is no split."""
    images = _images_under(root)
    while len(tops := {image.relative_to(root).parts[0] for image in images}) == 1 and (root / min(tops)).is_dir():
        root /= min(tops)  # the folder that an archive unpacks into
    by_name = {top.lower(): root / top for top in tops}
    training = next((by_name[name] for name in _TRAINING_FOLDERS if name in by_name), root)
    tests = [by_name[name] for name in _TEST_FOLDERS if name in by_name and training != root]
    test = next((folder for folder in tests if any(image.parent != folder for image in _images_under(folder))), None)
    unused = []
    for image in images:
        split = next((folder for folder in (test, training) if folder and image.parent.is_relative_to(folder)), None)
        if split and image.parent != split:
            yield image, image.relative_to(split).parts[0], split == test
        else:
            unused.append(image)
    if unused:
        logger.warning(
            "warning: %d images are in no class of the training or test folder, such as %s", len(unused), unused[0]
        )


def _pairs(path: Path) -> dict[str, str]:
    pairs = {}
    for source, line in lines(path):
        with reading(source):
            key, pairs[key] = line.split(maxsplit=1)
    return pairs


def _cub(root: Path) -> Labelled:
    folder = find(root, "train_test_split.txt")[0].parent
    is_training = _pairs(folder / "train_test_split.txt")
    for number, name in _pairs(folder / "images.txt").items():
        yield folder / "images" / name, name.partition("/")[0], is_training[number] == "0"


def _matlab(path: Path, name: str) -> Any:
    import numpy as np
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return np.ravel(loadmat(str(path), squeeze_me=True)[name])
    except (MatReadError, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path}: cannot read {name!r} from it: {error}") from None


def _dogs(root: Path) -> Labelled:
    images = find(root, "Images")[0]
    for split in ("train", "test"):
        for name in _matlab(find(root, f"{split}_list.mat")[0], "file_list"):
            yield images / name, name.partition("/")[0], split == "test"


def _cars(root: Path) -> Labelled:
    classes = _matlab(find(root, "cars_meta.mat")[0], "class_names")
    for split, labels in (("train", "cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        images = find(root, f"cars_{split}/*.jpg")[0].parent
        for record in _matlab(find(root, labels)[0], "annotations"):
            yield images / str(record["fname"]), classes[int(record["class"]) - 1], split == "test"


def _aircraft(root: Path) -> Labelled:
    for split in ("trainval", "test"):
        path = find(root, f"images_variant_{split}.txt")[0]
        for name, variant in _pairs(path).items():
            yield path.parent / "images" / f"{name}.jpg", variant, split == "test"


def _pets(root: Path) -> Labelled:
    for split in ("trainval", "test"):
        path = find(root, f"annotations/{split}.txt")[0]
        for name in _pairs(path):
            yield path.parents[1] / "images" / f"{name}.jpg", name.rpartition("_")[0].title(), split == "test"


def _readable(name: str) -> str:
    """`001.Black_footed_Albatross` and `n02085620-Chihuahua` lose their numbers; `707-320` and `1.5` keep theirs."""
    return re.sub(r"^(\d+\.(?=[^\W\d])|n\d{8}-)", "", name).replace("_", " ").strip()


@dataclass(frozen=True)
class ImageClasses:
    question: str
    published: Callable[[Path], Labelled]
    hub_labels: tuple[str, ...] = ("label", "labels")

    def __call__(self, source: str) -> list[Row]:
        """Where the classes are few enough to list, they become the choices."""
        if is_hub_set(source):
            rows = list(hub_image_classes(source, self.question, self.hub_labels))
        elif not (root := Path(source)).is_dir():
            raise UserError(f"--source {source} must be a folder")
        else:
            rows = [
                Row(path.relative_to(root).as_posix(), self.question, str(name), str(path), is_test, image=path)
                for path, name, is_test in self.published(root)
            ]
        classes = sorted({_readable(row.answer) for row in rows} - {""})
        choices = tuple(classes) if len(classes) <= MOST_CHOICES else ()
        return [replace(row, answer=_readable(row.answer), choices=choices) for row in rows]


READERS = {
    "cub": ImageClasses("What is the type of this bird?", _cub),
    "stanford-dogs": ImageClasses("What is the breed of this dog?", _dogs),
    "stanford-cars": ImageClasses("What are the make, model and year of this car?", _cars),
    "fgvc-aircraft": ImageClasses("What is the model variant of this aircraft?", _aircraft, ("variant", "label")),
    "oxford-pets": ImageClasses("What is the breed of this pet?", _pets),
    "image-folder": ImageClasses("What is shown in this image?", _class_folders),
}
