"""Is RAFT more accurate than SFT? `compare`, as a user would run it."""

import json
from dataclasses import dataclass
from pathlib import Path

import raft_fast
from evidence.rows import Banking77, Grocery
from evidence.summaries import Record, read_lines


@dataclass(frozen=True)
class Comparison:
    """`compare` holds the flags of that command."""

    rows: Banking77 | Grocery
    compare: Record

    def run(self, folder: Path) -> None:
        self.rows.write(folder)
        held_out = {"test_data": folder / "test.jsonl", "eval_data": folder / "validation.jsonl"}
        raft_fast.compare(data=folder / "train.jsonl", output=folder / "compare", **held_out, **self.compare)

    def summary(self, folder: Path) -> Record:
        last_steps: Record = {}
        for path in sorted(folder.glob("compare/runs/*/seed-*/metrics.jsonl")):
            step = read_lines(path)[-1]
            figures = {name: step[name] for name in ("sft_loss", "reasoning_loss", "rda")}
            last_steps.setdefault(path.parents[1].name, []).append(figures)
        results = json.loads((folder / "compare/comparison.json").read_text())["results"]
        del results["trained"]  # a local path
        return {"comparison": results, "last_steps": last_steps}
