"""Where a comparison's rows come from: a teacher that is sampled here, or published solutions.

Each writes the training rows to traces.jsonl in its folder, and validation.jsonl and test.jsonl to rows/.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import raft_fast
from evidence.running import command
from evidence.summaries import Record, read_lines
from raft_fast.store.files import write_json_lines


@dataclass(frozen=True)
class Sampled:
    """`prepare` and `sample --fill-pairs`, with the flags of those commands. Its summary is the teacher's yield."""

    source: Path
    prepare: Record
    sample: Record
    template: str
    fill_template: str
    system: str | None = None  # a short one saves the tokens of the model's own
    lists_choices: bool = True

    def run(self, folder: Path) -> None:
        changes: Record = {"system": self.system} | ({} if self.lists_choices else {"choices": []})
        splits = folder / "splits"
        command("prepare", {"source": self.source, "output": splits, "overwrite": True} | self.prepare)
        for split in splits.glob("*.jsonl"):
            write_json_lines(folder / "rows" / split.name, (row | changes for row in read_lines(split)))
        templates = {name: folder / f"{name}.txt" for name in ("template", "fill_template")}
        for name, path in templates.items():
            path.write_text(getattr(self, name))
        settings = {"data": folder / "rows/train.jsonl", "fill_pairs": True, **templates, **self.sample}
        raft_fast.sample(output=folder / "traces.jsonl", **settings)

    def summary(self, folder: Path) -> Record:
        return {"teacher": json.loads((folder / "traces.jsonl.summary.json").read_text())}


@dataclass(frozen=True)
class Published:
    """Splits a file of canonical rows. The shortest pairs save compute; the other rows are drawn from the rest."""

    source: Path
    training: int
    held_out_pairs: int
    validation: int
    test: int
    system: str | None = None

    def run(self, folder: Path) -> None:
        rng, sides = random.Random(0), ("positives", "negatives")
        rows: list[Record] = [row | {"system": self.system} for row in read_lines(self.source)]
        # One pair a row, so that training RDA is of the pairs trained on.
        paired = [row | {side: [rng.choice(row[side])] for side in sides} for row in rows if all(map(row.get, sides))]
        paired.sort(key=lambda row: len(row["question"] + row["positives"][0] + row["negatives"][0]))
        count = self.training + self.held_out_pairs
        pairs = rng.sample(paired[:count], count)
        taken = {row["question"] for row in pairs}
        rest: list[Record] = [row | {side: [] for side in sides} for row in rows if row["question"] not in taken]
        drawn = rng.sample(rest, self.validation + self.test)
        write_json_lines(folder / "traces.jsonl", pairs[: self.training])
        write_json_lines(folder / "rows/pairs.jsonl", pairs[self.training :])
        write_json_lines(folder / "rows/validation.jsonl", drawn[: self.validation])
        write_json_lines(folder / "rows/test.jsonl", drawn[self.validation :])

    def summary(self, folder: Path) -> Record:
        return {}
