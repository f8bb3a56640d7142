"""Runs the product's commands from their flags, and skips those that have finished."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evidence.summaries import Record
from raft_fast.cli import parse
from raft_fast.commands.compare import read_comparison, run_comparison
from raft_fast.commands.eval import evaluate, read_eval_inputs
from raft_fast.commands.prepare import prepare
from raft_fast.commands.sample import sample
from raft_fast.commands.train import train
from raft_fast.engine.ranks import Ranks
from raft_fast.inputs import read_inputs

_EXECUTION = {"micro_batch_tokens": 1024, "precision": "float32"}


def _flags(settings: Record) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return flags


def _run_once(command: str, run: Callable[[Any], object], output: Path, settings: Record) -> Path:
    flags = _flags(settings)
    finished = output.with_name(f"{output.name}.finished")
    if not finished.exists():
        run(parse(command, [*flags, "--output", str(output), "--overwrite"]))
        finished.write_text("\n".join(flags))
        gc.collect()  # an engine's hooks and its model refer to each other
    elif finished.read_text().splitlines() != flags:
        raise SystemExit(f"{output} was made with other settings; choose another --output")
    return output


@dataclass(frozen=True)
class Commands:
    """All in one process, which DeepSpeed lets join its ranks only once. Each returns its output folder."""

    ranks: Ranks

    def prepare(self, output: Path, **settings: object) -> Path:
        return _run_once("prepare", prepare, output, settings)

    def sample(self, output: Path, **settings: object) -> Path:
        """It resumes by itself, and so does `compare`."""
        sample(parse("sample", _flags(settings | {"output": output})))
        return output

    def compare(self, output: Path, **settings: object) -> Path:
        config = parse("compare", _flags(_EXECUTION | settings | {"output": output}))
        run_comparison(config, read_comparison(config), self.ranks)
        return output

    def train(self, output: Path, **settings: object) -> Path:
        settings = _EXECUTION | settings
        return _run_once("train", lambda config: train(config, read_inputs(config), self.ranks), output, settings)

    def score_traces(self, output: Path, **settings: object) -> Path:
        """`eval` without generating."""

        def run(config: Any) -> None:
            evaluate(config, read_eval_inputs(config), self.ranks)

        return _run_once("eval", run, output, _EXECUTION | {"generate": False, "startup_check": False} | settings)
