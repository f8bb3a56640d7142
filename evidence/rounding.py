"""Does bf16 with a shared prefix learn the reasoning term, weighted 0.001, as float32 does?"""

import itertools
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evidence.running import train_unless_finished
from evidence.summaries import Record, over_seeds, read_lines
from raft_fast.store.files import write_json_lines
from reference import tiny

METHODS: dict[str, Record] = {
    "float32-all": {"precision": "float32", "sharing": "all", "beta": 0.001},
    "bfloat16-all": {"precision": "bfloat16", "sharing": "all", "beta": 0.001},
    "bfloat16-pair": {"precision": "bfloat16", "sharing": "pair", "beta": 0.001},
    "bfloat16-all-beta-0": {"precision": "bfloat16", "sharing": "all", "beta": 0.0},
}
_COMPARED = ("bfloat16-all", "bfloat16-pair"), ("bfloat16-all", "float32-all"), ("bfloat16-pair", "float32-all")


def _rows(distractors: str) -> list[Record]:
    """A question is a letter, a digit and a distractor. The letter gives the answer, and the digit the right trace.

    So the reasoning term is learnt only through the shared prompt, and from a token that the SFT term has no use for.
    Every trace is right as often as wrong, which puts chance at 50%.
    """
    answers, traces = dict(zip("abcd", "WXYZ", strict=True)), dict(zip("1234", "PQRS", strict=True))
    made = [
        {
            "id": letter + digit + distractor,
            "question": letter + digit + distractor,
            "answer": answers[letter],
            "positives": [f"It is{traces[digit]}"],
            "negatives": [f"It is{trace}" for trace in traces.values() if trace != traces[digit]],
        }
        for letter, digit, distractor in itertools.product(answers, traces, distractors)
    ]
    return random.Random(0).sample(made, len(made))


def _outcome(run: Path, steps: int) -> Record:
    """Of one run. The training losses are means over the last tenth of the steps."""
    last = read_lines(run / "metrics.jsonl")[-max(steps // 10, 1) :]
    losses = {name: statistics.fmean(step[name] for step in last) for name in ("sft_loss", "reasoning_loss")}
    return losses | {"held_out_rda": read_lines(run / "validation_metrics.jsonl")[-1]["rda"]}


def _curves(runs: list[Path]) -> Record:
    """Means over the seeds, and over each fortieth of the steps."""
    names = "step", "sft_loss", "reasoning_loss"
    values = np.mean(
        [[[step[name] for name in names] for step in read_lines(run / "metrics.jsonl")] for run in runs], 0
    )
    means = np.stack([part.mean(0) for part in np.array_split(values, min(40, len(values)))], 1)
    return dict(zip(names, means.tolist(), strict=True))


@dataclass(frozen=True)
class Rounding:
    seeds: int = 5
    steps: int = 400
    batch_size: int = 8
    lr: float = 1e-2
    distractors: str = "ghjklmnp"

    def run(self, folder: Path) -> None:
        model = tiny.save_model("llama", folder / "model")
        rows = _rows(self.distractors)
        training = folder / "train.jsonl"
        held_out = folder / "held-out.jsonl"
        write_json_lines(training, rows[::2])
        write_json_lines(held_out, rows[1::2])
        for seed, (name, method) in itertools.product(range(self.seeds), METHODS.items()):
            train_unless_finished(
                folder / f"{name}-seed-{seed}",
                model=model,
                data=training,
                eval_data=held_out,
                generate=False,
                instruction="Say",
                steps=self.steps,
                batch_size=self.batch_size,
                lr=self.lr,
                seed=seed,
                **method,
            )

    def summary(self, folder: Path) -> Record:
        runs = {name: [folder / f"{name}-seed-{seed}" for seed in range(self.seeds)] for name in METHODS}
        outcomes = {name: [_outcome(run, self.steps) for run in each] for name, each in runs.items()}

        def spread(name: str, less: str | None = None) -> Record:
            return {
                figure: over_seeds(
                    [
                        own[figure] - (outcomes[less][seed][figure] if less else 0)
                        for seed, own in enumerate(outcomes[name])
                    ]
                )
                for figure in outcomes[name][0]
            }

        return {
            "methods": {name: spread(name) | {"curves": _curves(runs[name])} for name in METHODS},
            "differences": {f"{name} less {other}": spread(name, other) for name, other in _COMPARED},
        }
