"""What the experiments share when they run the product."""

from pathlib import Path
from typing import Any

import raft_fast
from evidence.summaries import Record

EXECUTION: Record = {"micro_batch_tokens": 1024, "precision": "float32"}


def train_unless_finished(output: Path, **settings: Any) -> None:
    if not (output / "adapter").exists():
        raft_fast.train(EXECUTION, output=output, **settings)
