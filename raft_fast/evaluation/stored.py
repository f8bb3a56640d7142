"""Finds the stored evaluations of an adapter or a tuned model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from raft_fast.errors import UserError
from raft_fast.store import fingerprints
from raft_fast.store.files import cached_checksum

METRICS_NAME = "metrics.json"


def _measures(metrics: dict[str, Any], trained: Path) -> bool:
    """Returns whether the evaluation ran these very weights, wherever they were then."""
    fingerprint = metrics["fingerprint"]
    if "model_checksum" not in fingerprint:  # a server answered
        return False
    weights = trained / "adapter_model.safetensors"
    if weights.is_file():
        return str(fingerprint["adapter"]).endswith(cached_checksum(weights)[:16])
    return not fingerprint["adapter"] and fingerprint["model_checksum"] == fingerprints.of_model(str(trained))


def _read(path: Path, trained: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # another tool's file
        metrics = json.loads(path.read_bytes())
        if _measures(metrics, trained):
            return metrics
    return None


def read_evaluation(folder: Path, trained: Path) -> dict[str, Any]:
    """Returns the content of the folder's metrics.json. Raises a UserError unless it measures `trained`."""
    metrics = _read(folder / METRICS_NAME, trained)
    if not metrics:
        raise UserError(f"{folder} holds no evaluation of the weights in {trained}; `raft-fast eval` writes one")
    return metrics


def evaluations_of(trained: Path) -> list[dict[str, Any]]:
    """Returns the evaluations of these weights that stand in their run's folder, or beside that."""
    run = trained.resolve().parent
    paths = {*run.glob(f"*/{METRICS_NAME}"), *run.parent.glob(f"*/{METRICS_NAME}")}
    found = [_read(path, trained) for path in sorted(paths)]
    return list(filter(None, found))
