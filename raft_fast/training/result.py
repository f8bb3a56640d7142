"""What a training returns, and what its metrics say."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raft_fast.engine.memory.planner import Estimate

SMALL_SHARE = 0.01  # of the gradient. A reasoning term that stays under it gets a warning.


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # the run's. A dry run leaves it as it is
    saved: Path | None = None  # the adapter's folder, or the tuned model's
    metrics: tuple[dict[str, Any], ...] = ()  # the lines of metrics.jsonl, those before a resume included
    validation_metrics: tuple[dict[str, Any], ...] = ()  # the lines of validation_metrics.jsonl
    plan: "Estimate | None" = None  # of a dry run, which has none of the three above


def median_share(history: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns the median `reasoning_share` in the lines of metrics.jsonl, or None if it was not measured."""
    shares = [line["reasoning_share"] for line in history if "reasoning_share" in line]
    if not shares:
        return None
    return statistics.median(shares)


def best_step(validation_history: Sequence[Mapping[str, Any]], best_by: str) -> int | None:
    """Returns the validated step, after step 0, that is best by that metric. The SFT term breaks a tie."""
    trained = validation_history[1:]
    if not trained:
        return None
    return max(trained, key=lambda metrics: (metrics[best_by], -metrics["sft_loss"]))["step"]
