"""SFT at several rates or seeds, measured on validation rows."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from evidence.rows import Banking77, Grocery
from evidence.summaries import Record, read_lines
from raft_fast.commands.inputs import read_inputs
from raft_fast.commands.train import train
from raft_fast.config import TrainConfig
from raft_fast.engine.ranks import join_ranks
from raft_fast.engine.resident import ResidentModel


@dataclass(frozen=True)
class Sweep:
    """`training` holds the flags of `train` that all runs share."""

    rows: Banking77 | Grocery
    training: Record
    rates: tuple[float, ...]
    seeds: int = 1

    def run(self, folder: Path) -> None:
        self.rows.write(folder)
        shared: Record = {"objective": "sft", "data": folder / "train.jsonl", "eval_data": folder / "validation.jsonl"}
        resident = ResidentModel()  # so that the weights are loaded, and the photos encoded, only once
        with join_ranks() as ranks:
            for rate, seed in itertools.product(self.rates, range(self.seeds)):
                output = folder / f"{rate:g}/seed-{seed}"
                if not (output / "adapter").exists():
                    config = TrainConfig(output=output, lr=rate, seed=seed, **shared, **self.training)
                    train(config, read_inputs(config), ranks, resident=resident, validates_first=False)

    def summary(self, folder: Path) -> Record:
        runs = []
        for rate, seed in itertools.product(self.rates, range(self.seeds)):
            metrics = read_lines(folder / f"{rate:g}/seed-{seed}/validation_metrics.jsonl")[-1]
            runs.append({"lr": rate, "seed": seed, "accuracy": metrics["accuracy"], "sft_loss": metrics["sft_loss"]})
        return {"runs": runs}
