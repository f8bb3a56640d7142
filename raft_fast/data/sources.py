"""Finds out what a path is (a file, a folder of shards or of images, a name on the Hub), and which splits it has."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from raft_fast.batch.images import image_suffixes
from raft_fast.data.arrow import hub_splits, is_saved_dataset, parquet_records, saved_splits
from raft_fast.data.formats import FileOptions, format_suffix, json_records, open_unpacked, read_text
from raft_fast.data.in_memory import rows_folder
from raft_fast.data.records import SPLIT_NAMES, Fault, Label, Record
from raft_fast.data.tables import sheet_records, table_records
from raft_fast.errors import UserError
from raft_fast.store.files import is_hub_name

logger = logging.getLogger(__name__)

_UNREADABLE = ".svg", ".dcm"  # images all the same, which must not go missing in silence
_TABLE_SUFFIXES = ".csv", ".tsv", ".tab"
_JSON_SUFFIXES = ".jsonl", ".json", ".ndjson"
_WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
_BINARY_STARTS = b"PK\x03\x04", b"\x1f\x8b", b"\x80", b"\xd0\xcf\x11\xe0"  # zip and xlsx, gzip, pickle, xls
_ROWS_SEARCHED = 16  # for a `split` column
_MOST_NAMED = 20  # splits

Labelled = Iterator[tuple[Path, str, str]]  # an image, its class and its split


def find(root: Path, pattern: str) -> list[Path]:
    """Returns the matches in `root`, or a little below it, since archives unpack into folders of their own."""
    for depth in range(3):
        if paths := sorted(root.glob("*/" * depth + pattern)):
            return paths
    raise UserError(f"{root}: found no {pattern} in or just below this folder")


def _pairs(path: Path) -> dict[str, str]:
    pairs = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(words := line.strip().split(maxsplit=1)) == 1:
            raise UserError(f"{path}:{number}: not in the published layout, which has two values a line")
        if words:
            pairs[words[0]] = words[1]
    return pairs


def _cub(root: Path) -> Labelled:
    folder = find(root, "train_test_split.txt")[0].parent
    is_training = _pairs(folder / "train_test_split.txt")
    for number, name in _pairs(folder / "images.txt").items():
        yield folder / "images" / name, name.partition("/")[0], "test" if is_training[number] == "0" else "train"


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
            yield images / name, name.partition("/")[0], split


def _cars(root: Path) -> Labelled:
    classes = _matlab(find(root, "cars_meta.mat")[0], "class_names")
    for split, labels in (("train", "cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        images = find(root, f"cars_{split}/*.jpg")[0].parent
        for record in _matlab(find(root, labels)[0], "annotations"):
            yield images / str(record["fname"]), classes[int(record["class"]) - 1], split


def _aircraft(root: Path) -> Labelled:
    for split in ("trainval", "test"):
        path = find(root, f"images_variant_{split}.txt")[0]
        for name, variant in _pairs(path).items():
            yield path.parent / "images" / f"{name}.jpg", variant, split.removesuffix("val")


def _pets(root: Path) -> Labelled:
    for split in ("trainval", "test"):
        path = find(root, f"annotations/{split}.txt")[0]
        for name in _pairs(path):
            yield path.parents[1] / "images" / f"{name}.jpg", name.rpartition("_")[0].title(), split.removesuffix("val")


class ImageSet(NamedTuple):
    marker: str  # a file by which its folder is recognised
    read: Callable[[Path], Labelled]
    question: str


# The fine-grained recognition sets of Table 2, which are published with list files.
IMAGE_SETS = {
    "cub": ImageSet("train_test_split.txt", _cub, "What is the type of this bird?"),
    "stanford-dogs": ImageSet("train_list.mat", _dogs, "What is the breed of this dog?"),
    "stanford-cars": ImageSet("cars_meta.mat", _cars, "What are the make, model and year of this car?"),
    "fgvc-aircraft": ImageSet("images_variant_trainval.txt", _aircraft, "What is the model variant of this aircraft?"),
    "oxford-pets": ImageSet("annotations/trainval.txt", _pets, "What is the breed of this pet?"),
}


def _images_under(root: Path) -> list[tuple[str, ...]]:
    """Returns the parts of each image's path below `root`, without hidden files."""
    suffixes = image_suffixes().union(_UNREADABLE)
    # Patterns of a fixed depth go through linked folders, which `**` does not.
    found = {path for pattern in ("**/*", "*/**/*", "*/*/**/*") for path in root.glob(pattern)}
    images = sorted(path.relative_to(root).parts for path in found if path.suffix.lower() in suffixes)
    return [parts for parts in images if not any(part.startswith((".", "__")) for part in parts)]


def _class_folders(root: Path) -> Labelled:
    """`split/class/image`, or `class/image` where there is no split."""
    images = _images_under(root)
    depth = 0  # of the folder that an archive unpacks into
    while len(tops := {parts[depth] for parts in images}) == 1 and min(map(len, images)) > depth + 2:
        if min(tops).lower() in SPLIT_NAMES:
            break
        depth += 1
    has_splits = any(top.lower() in SPLIT_NAMES for top in tops) and any(len(parts) > depth + 2 for parts in images)
    has_splits = has_splits and (len(tops) == 1 or sum(top.lower() in SPLIT_NAMES for top in tops) > len(tops) / 3)
    unused = []
    for parts in images:
        split = SPLIT_NAMES.get(parts[depth].lower()) if has_splits else ""
        if split is not None and len(parts) > depth + has_splits + 1:
            yield root.joinpath(*parts), parts[depth + has_splits], split
        else:
            unused.append(root.joinpath(*parts))
    if unused:
        logger.warning("warning: %d images are in no class's folder, such as %s", len(unused), unused[0])


def published_set(root: Path) -> str | None:
    for name, image_set in IMAGE_SETS.items():
        with suppress(UserError):
            find(root, image_set.marker)
            return name
    return None


def image_splits(root: Path, published: str | None) -> dict[str, Iterator[Record]]:
    """Returns {split: records} of labelled images: by the list files of the set `published`, or else by folder."""
    try:
        labelled = list(IMAGE_SETS[published].read(root) if published else _class_folders(root))
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise UserError(f"{root}: not in the published layout of {published}: {error!r}") from None
    classes = tuple(sorted({str(name) for _, name, _ in labelled}))
    if len(classes) == 1:
        raise UserError(f"{root}: all images are in one class, {classes[0]!r}; to read a data file, name that file")
    splits = defaultdict(list)
    for path, name, split in labelled:
        relative = path.relative_to(root)
        fields = {"id": relative.as_posix(), "image": relative, "label": Label(str(name), classes)}
        splits[split].append(Record(str(path), root, fields))
    return {split: iter(records) for split, records in splits.items()}


@dataclass(frozen=True)
class Source:
    splits: dict[str, Iterator[Record]]  # the only one is "" if there is no division
    question: str | None = None  # the usual one of a published set
    strays: tuple[str, ...] = ()  # the rows whose `split` column names none that is known


def loose_images(path: Path) -> Source | None:
    """Returns a row without a label for an image, or for each at any depth of a folder. None for other data."""
    if path.is_file() and path.suffix.lower() in image_suffixes():
        root, images = path.parent, [Path(path.name)]
    elif path.is_dir() and not (is_saved_dataset(path) or parquet_shards(path)):
        root, images = path, [Path(*parts) for parts in _images_under(path)]
        if not images:
            raise UserError(f"{path}: found neither images nor Parquet files; to read a file in it, name that file")
    else:
        return None
    return Source({"": (Record(str(root / name), root, {"id": name.as_posix(), "image": name}) for name in images)})


def parquet_shards(root: Path) -> list[Path]:
    return sorted(root.glob("[!.]*.parquet")) or sorted(root.glob("*/[!.]*.parquet"))


def _parquet_splits(root: Path) -> dict[str, Iterator[Record]]:
    """Returns {split: records} of shards such as `data/train-00000-of-00002.parquet` or `train/0.parquet`."""
    shards = defaultdict(list)
    for path in parquet_shards(root):
        words = re.findall("[a-z]+", path.relative_to(root).as_posix().lower())
        shards[next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")].append(path)
    for paths in shards.values():
        if len(folders := sorted({path.parent.name for path in paths})) > 1:
            raise UserError(f"{root} holds several subsets; name one of its folders: {', '.join(folders)}")
    if len(shards) > 1 and "" in shards:
        logger.warning("warning: %s belongs to no known split, and is not read", ", ".join(map(str, shards.pop(""))))
    return {split: chain.from_iterable(map(parquet_records, paths)) for split, paths in shards.items()}


def _only_sheet(path: Path, sheets: dict[str, Iterator[Record]]) -> Iterator[Record]:
    if len(sheets) > 1:
        raise UserError(f"{path} has rows in the sheets {', '.join(sheets)}; save the one to read as a file of its own")
    return next(iter(sheets.values()))


def file_records(path: Path, options: FileOptions) -> Iterator[Record]:
    """Returns the file's records, from the reader that its suffix or its first bytes call for."""
    with open_unpacked(path) as file:
        start, suffix = file.read(256), format_suffix(path)
    if suffix == ".parquet" or start.startswith(b"PAR1"):
        return parquet_records(path)
    if suffix in _WORKBOOK_SUFFIXES:
        return _only_sheet(path, sheet_records(path, options))
    if not start.startswith(_BINARY_STARTS):
        if suffix in _JSON_SUFFIXES or (
            suffix not in _TABLE_SUFFIXES and re.match(rb"[\s\0\xbb\xbf\xef\xfe\xff]*[\[{]", start)
        ):
            return json_records(path, options)
        if suffix in (*_TABLE_SUFFIXES, ".txt", ""):
            return table_records(path, options)
    raise UserError(f"{path}: not JSON Lines, JSON, CSV, TSV, Excel or Parquet; unpack it, or save it as one of them")


def _folder(root: Path) -> Source:
    if is_saved_dataset(root):
        return Source(saved_splits(root))
    if splits := _parquet_splits(root):
        return Source(splits)
    published = published_set(root)
    suffixes = _TABLE_SUFFIXES + _JSON_SUFFIXES + _WORKBOOK_SUFFIXES
    files = [path.name for path in sorted(root.iterdir()) if format_suffix(path) in suffixes]
    hint = f"; to read a file in it, such as {files[0]}, name that file" if files else ""
    if not (splits := image_splits(root, published)):
        raise UserError(f"{root}: found neither a folder of images for each class nor Parquet files{hint}")
    if hint and not published:
        logger.warning("warning: %s is read as a folder of images for each class%s", root, hint)
    return Source(splits, IMAGE_SETS[published].question if published else None)


def open_source(path: Path, options: FileOptions) -> Source:
    """Returns the splits of a file, a folder or a set on the Hub."""
    if path.is_file() and format_suffix(path) in _WORKBOOK_SUFFIXES:
        return Source(sheet_records(path, options))
    if path.parent == rows_folder() and path.is_file():
        return Source({"": (replace(record, folder=Path()) for record in file_records(path, options))})
    if path.is_file():
        return Source({"": file_records(path, options)})
    if path.is_dir():
        return _folder(path)
    if is_hub_name(path):
        return Source(hub_splits(path.as_posix()))
    raise UserError(f"{path}: cannot read the data: there is no such file or folder")


def split_of(fields: Mapping[str, Any]) -> str:
    """Returns the split that a row's own `split` column names, or "" if it names none."""
    name = fields.get("split")
    if not isinstance(name, str) or isinstance(name, Fault):
        return ""
    name = unicodedata.normalize("NFKC", name.strip())
    return SPLIT_NAMES.get(name.lower().rstrip("."), name)


def are_splits(values: Collection[str]) -> bool:
    """Returns whether these distinct values of a `split` column divide their rows into splits."""
    return len(set(values) - {""}) > 1 and not SPLIT_NAMES.keys().isdisjoint(values)


def _divided_by_column(records: Iterator[Record], asked: str) -> Source:
    """Divides a file by its `split` column. The only split is "" if it has none, or if that divides nothing."""
    first = list(islice(records, _ROWS_SEARCHED))
    if not (asked or any("split" in record.fields for record in first)):
        return Source({"": chain(first, records)})
    rows = [*first, *records]
    names = sorted({split_of(row.fields) for row in rows} - {""})
    if not (names and (asked or are_splits(names))):
        return Source({"": iter(rows)})

    splits: dict[str, list[Record]] = {name: [] for name in names}
    strays = []
    for row in rows:
        name = split_of(row.fields)
        if isinstance(row.fields.get("split"), Fault):
            row = replace(row, problem=f"'split' {row.fields['split']}")
        if row.problem:  # it may belong to any split, so each reports it
            for members in splits.values():
                members.append(row)
            continue
        if name:
            splits[name].append(row)
        if not name or (name not in SPLIT_NAMES and not asked):
            strays.append(f"{name!r} at {row.source}")
    spelling = {SPLIT_NAMES.get(asked, asked): asked}  # row ids start with the split's name, as the user gave it
    return Source({spelling.get(name, name): iter(rows) for name, rows in splits.items()}, strays=tuple(strays))


def _first_present(wanted: Sequence[str], splits: Collection[str]) -> str:
    """Returns the first wanted split that is there, under its own name or else a synonym. "" if none is."""
    spellings = {SPLIT_NAMES.get(split.lower(), split): split for split in splits}
    spellings |= {split: split for split in splits}
    synonyms = [SPLIT_NAMES.get(name, name) for name in wanted]
    return next((spellings[name] for name in (*wanted, *synonyms) if name in spellings), "")


def without_split(path: Path) -> tuple[Path, str]:
    """Returns the two parts of PATH:SPLIT, or else the path and ""."""
    name, colon, split = str(path).rpartition(":")
    if colon and not path.exists() and re.fullmatch(r"[^/\\]+", split):
        return Path(name), split
    return path, ""


def _find_split(path: Path, asked: str, options: FileOptions, usual: Sequence[str]) -> tuple[Source, str]:
    source = open_source(path, options)
    split = _first_present([asked] if asked else usual, source.splits)
    is_named_sheet = split and path.is_file() and split.lower() not in SPLIT_NAMES
    is_undivided = not split and ("" in source.splits or (path.is_file() and len(source.splits) == 1))
    if is_named_sheet or is_undivided:  # a workbook's only sheet is read whatever its name
        records = source.splits[split] if split else next(iter(source.splits.values()))
        asked = "" if is_named_sheet else asked
        divided = _divided_by_column(records, asked)
        if "" in divided.splits:
            if asked:
                raise UserError(f"{path} is not divided into splits")
            return replace(source, splits={split: divided.splits[""]}), split
        source = divided
        split = _first_present([asked] if asked else usual, source.splits)
    if not split:
        known = ", ".join(list(source.splits)[:_MOST_NAMED])
        raise UserError(f"{path} has no split {asked or usual[0]!r}, only {known}; name one as {path}:SPLIT")
    return source, split


def open_split(path: Path, options: FileOptions, usual: Sequence[str]) -> tuple[Source, str]:
    """Returns the source and the split to read: the one named as PATH:SPLIT, or else the first of `usual` there."""
    path, asked = without_split(path)
    source, split = _find_split(path, asked, options, usual)
    if split:
        logger.info("%s: reading the split %r", path, split)
    if strays := source.strays:
        logger.warning("warning: %d rows name no known split, and are not read, such as %s", len(strays), strays[0])
    return source, split


def has_split(path: Path, options: FileOptions, name: str) -> bool:
    """Returns whether the source has that split beside its training rows. PATH:SPLIT has no other."""
    path, asked = without_split(path)
    source, _ = _find_split(path, asked, options, ["train"])
    return not asked and bool(_first_present([name], source.splits))
