"""Where each of the paper's sets keeps its rows, and what it calls their columns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from raft_fast.data.formats import FileOptions, read_text
from raft_fast.data.labels import SENTIMENTS
from raft_fast.data.records import SPLIT_NAMES, Label, Record
from raft_fast.data.sources import (
    IMAGE_SETS,
    file_records,
    find,
    image_splits,
    open_source,
    parquet_shards,
)
from raft_fast.errors import UserError

Parts = Iterator[tuple[str, Iterable[Record], bool]]  # a prefix for ids, the records, and whether they are for testing


def _training_and_test(root: Path, splits: dict[str, Iterator[Record]], tests: tuple[str, ...]) -> Parts:
    splits = {SPLIT_NAMES.get(name, name) or "train": records for name, records in splits.items()}
    if "train" not in splits:
        raise UserError(f"{root}: found no training rows" + (f", only {', '.join(splits)}" if splits else ""))
    for name in ["train", *[name for name in tests if name in splits][:1]]:
        yield name, splits[name], name != "train"


def _image_classes(name: str | None, root: Path, options: FileOptions) -> Parts:
    if not root.is_dir():
        raise UserError(f"--source {root} must be a folder")
    return _training_and_test(root, image_splits(root, name), ("test", "validation"))


def _files(pattern: str, root: Path, options: FileOptions) -> Parts:
    for path in [root] if root.is_file() else find(root, pattern):
        yield path.stem, file_records(path, options), False


def _commonsense_qa(root: Path, options: FileOptions) -> Parts:
    for name in ("train", "dev"):
        yield name, file_records(find(root, f"{name}_rand_split.jsonl")[0], options), name == "dev"


def _imdb(root: Path, options: FileOptions) -> Parts:
    if root.is_file():
        yield "review", file_records(root, options), False
        return
    for name, sentiment in product(("train", "test"), SENTIMENTS):
        records = []
        for path in find(root, f"{name}/{sentiment[:3]}/*.txt"):
            review = read_text(path, options.encoding)
            records.append(Record(str(path), root, {"review": review, "sentiment": sentiment}))
        yield f"{name}-{sentiment}", records, name == "test"


def _as_sentiment(record: Record) -> Record:
    """Here 0 and 1 are known to be sentiments, and any other label to be a fault."""
    fields = dict(record.fields)
    label = fields.pop("sentiment", None) or fields.pop("label", None)
    label = label if isinstance(label, Label) else {"0": "negative", "1": "positive"}.get(str(label), label)
    return replace(record, fields=fields | {"label": label, "choices": list(SENTIMENTS)})


def _by_variant(record: Record) -> Record:
    """The Hub's copies of FGVC-Aircraft label each image with its family and its maker too."""
    return replace(record, fields={"label" if key == "variant" else key: value for key, value in record.fields.items()})


@dataclass(frozen=True)
class Dataset:
    unpacked: Callable[[Path, FileOptions], Parts]
    columns: tuple[str, ...] = ()
    question: str | None = None  # of image classes only
    tests: tuple[str, ...] = ("test", "validation")
    adjusted: Callable[[Record], Record] = lambda record: record

    def parts(self, root: Path, options: FileOptions) -> Parts:
        """Returns the set's parts, from the Hub's Parquet files or from the publisher's own layout."""
        is_from_hub = not root.exists() or parquet_shards(root)
        parts = (
            _training_and_test(root, open_source(root, options).splits, self.tests)
            if is_from_hub
            else self.unpacked(root, options)
        )
        return ((prefix, map(self.adjusted, records), is_test) for prefix, records, is_test in parts)


DATASETS = {
    **{name: Dataset(partial(_image_classes, name), question=question) for name, (*_, question) in IMAGE_SETS.items()},
    "image-folder": Dataset(partial(_image_classes, None), question="What is shown in this image?"),
    # The counterfactual questions of C-VQA-Real.
    "cvqa": Dataset(partial(_files, "C-VQA-Real_questions.csv"), ("question=new query", "answer=new answer")),
    # The open-access part; the rest comes without its images.
    "omnimedvqa": Dataset(partial(_files, "QA_information/Open-access/*.json"), ("id=",)),
    # Version 1 or 2. In a folder, version 1's cleaned test file.
    "pmc-vqa": Dataset(partial(_files, "test_clean.csv")),
    # The development split is the test set, since the real one has no answers.
    "commonsenseqa": Dataset(_commonsense_qa, tests=("validation",)),
    "imdb": Dataset(_imdb, adjusted=_as_sentiment),
}
DATASETS["fgvc-aircraft"] = replace(DATASETS["fgvc-aircraft"], adjusted=_by_variant)
