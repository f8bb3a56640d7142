"""What a training returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raft_fast.engine.memory.planner import Estimate


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # the run's. A dry run leaves it as it is
    saved: Path | None = None  # the adapter's folder, or the tuned model's
    metrics: tuple[dict[str, Any], ...] = ()  # the lines of metrics.jsonl, those before a resume included
    validation_metrics: tuple[dict[str, Any], ...] = ()  # the lines of validation_metrics.jsonl
    plan: "Estimate | None" = None  # of a dry run, which has none of the three above
