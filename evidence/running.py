"""What the experiments share when they run the product."""

from pathlib import Path
from typing import Any

import raft_fast
from evidence.summaries import Record
from raft_fast.cli import run_command

EXECUTION: Record = {"micro_batch_tokens": 1024, "precision": "float32"}


def command(name: str, settings: Record) -> None:
    """Runs a command that has no Python function, with the settings as its flags. Exits if it fails."""
    flags = []
    for setting, value in settings.items():
        flag = setting.replace("_", "-")
        if value is True:
            flags.append(f"--{flag}")
        elif value is False:
            flags.append(f"--no-{flag}")
        elif isinstance(value, tuple):
            flags += [f"--{flag}", *map(str, value)]
        else:
            flags += [f"--{flag}", str(value)]
    status = run_command(name, flags)
    if status:
        raise SystemExit(status)


def train_unless_finished(output: Path, **settings: Any) -> None:
    if not (output / "adapter").exists():
        raft_fast.train(EXECUTION, output=output, **settings)
