"""The files that a run leaves."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.config import FORMAT_VERSION, TrainConfig, write_recipe
from raft_fast.errors import UserError


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def _results(self) -> list[Path]:
        paths = (self.path / name for name in ("adapter", "checkpoints", "metrics.jsonl", "held_out.json"))
        return [path for path in paths if path.exists()]

    def check_free(self, overwrite: bool, starting_adapter: Path | None) -> None:
        existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"--output {self.path}: {existing} is not a folder that can be written to")
        results = self._results()
        if starting_adapter and any(starting_adapter.resolve().is_relative_to(path.resolve()) for path in results):
            raise UserError(f"{self.path} holds the adapter that this run starts from; choose another --output")
        if results and not overwrite:
            raise UserError(f"{self.path} already holds a run; choose another --output, or pass --overwrite")

    def start(self, config: TrainConfig) -> None:
        for path in self._results():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        write_recipe(config.model_copy(update={"overwrite": False}), self.path / "config.yaml")

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def write_held_out(self, results: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2)
        (self.path / "held_out.json").write_text(text + "\n", encoding="utf-8")


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the name `folder` only once it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(folder)
