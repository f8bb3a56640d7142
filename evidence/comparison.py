"""Is RAFT more accurate than SFT? `compare` as a user would run it, and then the RDA of each model."""

import json
from dataclasses import dataclass
from pathlib import Path

import raft_fast
from evidence.running import EXECUTION, command
from evidence.summaries import Record, evaluated, read_lines
from evidence.traces import Published, Sampled


def _pairs(folder: Path) -> dict[str, Path]:
    """The files of pairs to score, by the name of their figure. Sampled traces have none that are held out."""
    files = {"training_rda": folder / "traces.jsonl", "held_out_rda": folder / "rows/pairs.jsonl"}
    return {name: path for name, path in files.items() if path.exists()}


def _seeds(method: Path) -> list[Path]:
    return sorted(path for path in method.glob("seed-*") if path.is_dir())


def _score_traces(output: Path, **settings: object) -> None:
    if not (output / "metrics.json").exists():
        raft_fast.evaluate(output=output, generate=False, startup_check=False, **EXECUTION, **settings)


@dataclass(frozen=True)
class Comparison:
    """`compare` holds the flags of that command."""

    rows: Sampled | Published
    compare: Record

    def run(self, folder: Path) -> None:
        self.rows.run(folder)
        held_out = {"test_data": folder / "rows/test.jsonl", "eval_data": folder / "rows/validation.jsonl"}
        settings = {"data": folder / "traces.jsonl", "output": folder / "compare", "likelihoods": False}
        command("compare", EXECUTION | settings | held_out | self.compare)
        runs = folder / "compare/runs"
        # SFT's own metrics have no RDA, since it runs no traces.
        for name, pairs in _pairs(folder).items():
            _score_traces(folder / name / "untrained/seed-0", data=pairs, model=self.compare["model"])
            for adapter in sorted(runs.glob("*/seed-*/adapter")):
                _score_traces(folder / name / adapter.parent.relative_to(runs), data=pairs, adapter=adapter)

    def summary(self, folder: Path) -> Record:
        summary = self.rows.summary(folder)
        summary["comparison"] = json.loads((folder / "compare/comparison.json").read_text())["results"]
        for name in _pairs(folder):
            summary[name] = {
                method.name: [evaluated(seed, "rda")["value"] for seed in _seeds(method)]
                for method in sorted((folder / name).iterdir())
            }
        summary["shorter_is_right"] = {
            name: evaluated(folder / name / "untrained/seed-0", "shorter_is_right") for name in _pairs(folder)
        }
        summary["sft_term"] = {
            method.name: [
                [float(f"{step['sft_loss']:.3g}") for step in read_lines(seed / "metrics.jsonl")]
                for seed in _seeds(method)
            ]
            for method in sorted((folder / "compare/runs").iterdir())
            if _seeds(method)
        }
        return summary
