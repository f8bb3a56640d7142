"""Runs one experiment, and records its figures with the recipe, commit and hardware that gave them."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Protocol

from matplotlib.figure import Figure

from benchmarks.measuring import machine
from evidence.summaries import Record
from raft_fast import UserError
from raft_fast.store.files import write_whole


class Experiment(Protocol):
    def run(self, folder: Path) -> None: ...

    def summary(self, folder: Path) -> Record: ...


def origin() -> Record:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
    described = machine()
    return {"commit": commit or None, "hardware": described["hardware"], "versions": described["versions"]}


def _recipe(design: object) -> Record:
    given = {name: value for name, value in vars(design).items() if not isinstance(value, Path)}
    return {name: _recipe(value) if is_dataclass(value) else value for name, value in given.items()}


def record(experiment: Experiment, plot: Callable[[Record], Figure] | None, folder: Path, results: Path) -> None:
    """Writes NAME.json, and the plot as NAME.png, to `results`, where NAME is that of the runs' `folder`."""
    recipe = json.loads(json.dumps(_recipe(experiment)))
    origin_file = folder / "origin.json"
    if not origin_file.exists():
        write_whole(origin_file, json.dumps(origin() | {"recipe": recipe}).encode())
    started = json.loads(origin_file.read_text())
    if started.get("recipe") != recipe:
        raise UserError(f"{folder} was made with other settings; choose another --output")
    experiment.run(folder)
    summary = experiment.summary(folder)
    recorded = started | {"results": summary}
    write_whole(results / f"{folder.name}.json", f"{json.dumps(recorded)}\n".encode())
    if plot:
        plot(summary).savefig(results / f"{folder.name}.png", dpi=90)
