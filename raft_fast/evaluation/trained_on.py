"""What a model was trained on, as digests, so that an evaluation can count the rows that it has already seen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from raft_fast.batch.example import Example
from raft_fast.data.classes import class_labels, label_of
from raft_fast.data.overlap import folded, prompt_key
from raft_fast.errors import UserError
from raft_fast.store.fingerprints import digest

TRAINED_ON_NAME = "trained_on.json"


def _prompt_digest(row: Example, with_choices: bool) -> str:
    return prompt_key(row if with_choices else replace(row, choices=()))


def _digest_of_version_1(row: Example, with_choices: bool) -> str:
    """It left the system prompt out, and compared earlier turns exactly."""
    choices = sorted(row.choices) if with_choices else []
    return digest([folded(row.question), choices, [image.digest for image in row.images], row.history])


class TrainedOn(BaseModel):
    """Holds no row's text. Even so it is not published: whoever has a row can test it against the digests."""

    format_version: int = 2
    rows: int
    has_images: bool
    prompts: list[str]
    classes: list[str] | None  # None if the answers are not classes
    validation: dict[str, Any] | None = None  # the metrics of these very weights

    @property
    def checksum(self) -> str:
        """Returns a text that is the same for the same training prompts, in any order and whatever their traces."""
        return f"{self.rows} rows with checksum {digest(self.prompts)}"

    def save(self, folder: Path) -> None:
        (folder / TRAINED_ON_NAME).write_bytes(self.model_dump_json().encode())

    def has_seen(self, rows: Sequence[Example]) -> list[bool]:
        """Returns, for each row, whether its prompt was trained on."""
        prompts = set(self.prompts)
        # Where the choices are the classes, a test set with another class still repeats the row.
        with_choices = self.classes is None
        kinds = (_prompt_digest, _digest_of_version_1) if self.format_version == 1 else (_prompt_digest,)
        return [any(digest_of(row, with_choices) in prompts for digest_of in kinds) for row in rows]

    def overlap(self, rows: Sequence[Example]) -> dict[str, Any]:
        """Returns how many of these rows were trained on, and which of their classes were not."""
        n_trained = sum(self.has_seen(rows))
        unseen = []
        if self.classes is not None:
            classes = set(self.classes)
            unseen = [label for label in map(label_of, rows) if digest(folded(label)) not in classes]
        return {"training_rows": n_trained, "unseen_classes": sorted(set(unseen)), "unseen_class_rows": len(unseen)}


def read_trained_on(folder: Path | None) -> TrainedOn | None:
    """Returns None for a folder from another tool, or from a release that kept no such record."""
    if folder is None or not (folder / TRAINED_ON_NAME).is_file():
        return None
    try:
        return TrainedOn.model_validate_json((folder / TRAINED_ON_NAME).read_bytes())
    except ValidationError:
        raise UserError(f"{folder / TRAINED_ON_NAME} is damaged; copy it again, or delete it") from None


def record_of(
    rows: Sequence[Example], validation: Mapping[str, Any] | None = None, earlier: Path | None = None
) -> TrainedOn:
    """Returns the record of weights that trained on these rows. `earlier` is the adapter that they started from."""
    labels = class_labels(rows)
    prompts = {_prompt_digest(row, with_choices=labels is None) for row in rows}
    classes = {digest(folded(label)) for label in labels or ()}
    before = read_trained_on(earlier)
    if before:
        prompts.update(before.prompts)
        classes.update(before.classes or ())
    record = TrainedOn(
        rows=len(rows),
        has_images=any(row.images for row in rows),
        prompts=sorted(prompts),
        classes=sorted(classes) if labels else None,
    )
    if before:
        record.format_version = before.format_version  # its digests are among these
    if validation:
        record.validation = {name: value for name, value in validation.items() if name != "classes"}
    return record
