"""What a user gets who sets only the length of the run: `train`, and then `eval` on the test rows."""

import json
from dataclasses import dataclass
from pathlib import Path

import raft_fast
from evidence.rows import Banking77
from evidence.summaries import Record

_FIGURES = "rows", "decode", "accuracy", "macro_f1", "top5_accuracy", "calibration_error", "by_confidence", "intervals"


@dataclass(frozen=True)
class Classifier:
    """`training` holds the flags of `train`."""

    rows: Banking77
    training: Record

    def run(self, folder: Path) -> None:
        self.rows.write(folder)
        adapter = folder / "run/adapter"
        if not adapter.exists():
            rows = {"data": folder / "train.jsonl", "eval_data": folder / "validation.jsonl"}
            raft_fast.train(self.training | rows, output=folder / "run")
        if not (folder / "test/metrics.json").exists():
            raft_fast.evaluate(adapter=adapter, data=folder / "test.jsonl", output=folder / "test")

    def summary(self, folder: Path) -> Record:
        metrics = json.loads((folder / "test/metrics.json").read_text())
        task = json.loads((folder / "run/adapter/task.json").read_text())
        figures = {name: metrics[name] for name in _FIGURES}
        return figures | {"lr": metrics["training"]["lr"], "temperature": task["temperature"]}
