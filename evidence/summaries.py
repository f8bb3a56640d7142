"""Reads what the commands wrote, and sums it up over seeds."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scipy import stats

Record = dict[str, Any]


def read_lines(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def over_seeds(values: Sequence[float]) -> Record:
    """The mean, with Student's 95% interval."""
    mean = statistics.fmean(values)
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return {"value": mean, "interval": [mean - half, mean + half], "seeds": list(values)}
