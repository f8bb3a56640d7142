"""Where a run's metrics go: its folder, TensorBoard, and Weights & Biases."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from raft_fast.config import TrainConfig
from raft_fast.engine.ranks import Ranks
from raft_fast.errors import UserError
from raft_fast.store.recipes import portable_settings
from raft_fast.store.run_folder import OUTPUTS, RunFolder

logger = logging.getLogger(__name__)

OnStep = Callable[[Mapping[str, Any]], object]


class RunLog:
    """The training loop's `Log`. All ranks call every method, and the first one writes the metrics."""

    def __init__(self, config: TrainConfig, ranks: Ranks, on_step: OnStep | None = None) -> None:
        self._config = config
        self._ranks = ranks
        self._on_step = on_step
        self._folder = RunFolder(config.output)
        self._board: Any = None
        self._wandb: Any = None

    def open_dashboards(self, stack: ExitStack, resumed_step: int) -> None:
        """Starts those that --log-to names, on the first rank. They close with `stack`."""
        names = self._config.log_to if self._ranks.rank == 0 else ()
        folder = self._folder.path
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard then hides the steps that an interrupted run took after its checkpoint.
            purge_step = resumed_step + 1 if resumed_step else None
            OUTPUTS.reserve(folder / "tensorboard", "events.out.tfevents.*")
            self._board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step))
        if "wandb" in names:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "raft-fast")
            try:
                run = wandb.init(project=project, name=str(folder), dir=folder, config=portable_settings(self._config))
            except wandb.Error as error:
                raise UserError(f"--log-to wandb: {error}") from None
            self._wandb = stack.enter_context(run)

    def record(self, metrics: Mapping[str, Any]) -> None:
        self._ranks.on_first(lambda: self._folder.append_metrics(metrics))

    def show(self, metrics: Mapping[str, Any], section: str = "train") -> None:
        values = {f"{section}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, metrics["step"])
        if self._wandb:
            self._wandb.log(values, step=metrics["step"])
        if self._on_step and section == "train":
            self._on_step(metrics)

    def save_profile(self, trace: bytes) -> None:
        """Every rank saves its own."""
        path = self._folder.path / "profile" / f"rank-{self._ranks.rank}.json.gz"
        OUTPUTS.commit({path: trace})
        logger.info("saved a trace for Perfetto in %s", path)
