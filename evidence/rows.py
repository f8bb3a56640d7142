"""An experiment's rows. A classifier's go to train.jsonl, validation.jsonl and test.jsonl, and are counted by class.

Its validation rows come from the published training split, so only `test` ever touches the test split.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evidence.summaries import Record, read_lines
from evidence.traces import banking77_rows, grocery_rows, messages, photo
from raft_fast.store.files import write_json_lines

_INTENT_QUESTION = "Which intent does the customer have?"


def _drawn(rows: Sequence[Record], field: str, count: int) -> list[Record]:
    by_class = defaultdict(list)
    for row in rows:
        by_class[row[field]].append(row)
    generator = random.Random(0)
    return [row for name in sorted(by_class) for row in generator.sample(by_class[name], count)]


@dataclass(frozen=True)
class Banking77:
    source: Path
    shots: int
    validation: int
    test: int = 0  # all are 40
    intents: int = 77
    listed: Literal["first", "last"] | None = None  # where a list of the intents stands in the prompt

    def _asked(self, row: Record, intents: list[str]) -> Record:
        if self.listed == "first":
            whole = f"{row['text']}\n\n{_INTENT_QUESTION}"
            return {"question": whole, "task_question": _INTENT_QUESTION, "choices": intents, "answer": row["label"]}
        if self.listed == "last":  # a question of the row's own stays in its place
            return {"question": f"{row['text']}\n\n{_INTENT_QUESTION}", "choices": intents, "answer": row["label"]}
        return row

    def write(self, folder: Path) -> None:
        traced = banking77_rows(self.source)
        taken = {row["text"] for row in traced}
        others = [row for row in messages(self.source / "train.csv") if row["text"] not in taken]
        splits = {
            "train": traced[: 77 * self.shots],
            "validation": _drawn(others, "label", self.validation),
            "test": _drawn(messages(self.source / "test.csv"), "label", self.test),
        }
        intents = sorted(random.Random(0).sample(sorted({row["label"] for row in traced}), self.intents))
        for name, rows in splits.items():
            kept = [self._asked(row, intents) for row in rows if row["label"] in intents]
            write_json_lines(folder / f"{name}.jsonl", kept)


@dataclass(frozen=True)
class Grocery:
    source: Path
    validation: int
    test: int = 0  # all are 16

    def write(self, folder: Path) -> None:
        training = grocery_rows(self.source)
        taken = [row["images"] for row in training]
        others = [row for row in map(photo, sorted(self.source.glob("train/*/*.jpg"))) if row["images"] not in taken]
        test = list(map(photo, sorted(self.source.glob("test/*/*.jpg"))))
        write_json_lines(folder / "train.jsonl", training)
        write_json_lines(folder / "validation.jsonl", _drawn(others, "answer", self.validation))
        write_json_lines(folder / "test.jsonl", _drawn(test, "answer", self.test))


@dataclass(frozen=True)
class Published:
    """Splits the shortest pairs of a file of canonical rows into traces.jsonl and rows/pairs.jsonl."""

    source: Path
    training: int
    held_out_pairs: int
    system: str | None = None

    def run(self, folder: Path) -> None:
        rng, sides = random.Random(0), ("positives", "negatives")
        rows: list[Record] = [row | {"system": self.system} for row in read_lines(self.source)]
        # One pair a row, so that training RDA is of the pairs trained on.
        paired = [row | {side: [rng.choice(row[side])] for side in sides} for row in rows if all(map(row.get, sides))]
        paired.sort(key=lambda row: len(row["question"] + row["positives"][0] + row["negatives"][0]))
        count = self.training + self.held_out_pairs
        pairs = rng.sample(paired[:count], count)
        write_json_lines(folder / "traces.jsonl", pairs[: self.training])
        write_json_lines(folder / "rows/pairs.jsonl", pairs[self.training :])
