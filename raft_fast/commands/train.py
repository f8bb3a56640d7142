"""`raft-fast train`, and `deepspeed launch/train.py`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.commands import demo
from raft_fast.config import TrainConfig
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.inputs import Inputs, read_inputs
from raft_fast.settings import resolve
from raft_fast.training.result import TrainResult

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel


def example_settings(given: Mapping[str, Any]) -> TrainConfig:
    """Returns the settings of the bundled example, under those that were given."""
    defaults = demo.RECIPE.model_dump(exclude_unset=True)
    # The example may replace its own earlier run, but no other.
    defaults["overwrite"] = given.get("output", demo.RECIPE.output) == demo.RECIPE.output
    return resolve(TrainConfig, given, defaults=defaults)


def _dry_run(config: TrainConfig) -> TrainResult:
    with tempfile.TemporaryDirectory() as folder:  # for the example's pictures
        elsewhere = config.model_copy(update={"output": Path(folder)})
        inputs = read_inputs(demo.with_demo_data(elsewhere) if config.data is None else config)
        from raft_fast.engine.memory.planner import dry_run

        return TrainResult(config.output, plan=dry_run(config, inputs.encoder, [*inputs.training, *inputs.held_out]))


def train(
    config: TrainConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    resident: "ResidentModel | None" = None,
) -> TrainResult:
    """Trains on rows that are already read, on ranks that have already joined."""
    from raft_fast.training import loop

    return loop.train(config, inputs, ranks, show_progress, resident)


def run(config: TrainConfig, show_progress: bool = True) -> TrainResult:
    """Trains, or with `dry_run` only plans. A process may call this several times, from any one thread at a time."""
    if config.dry_run:
        return _dry_run(config)
    config = demo.with_demo_data(config) if config.data is None else config
    inputs = read_inputs(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks, release_memory

    with join_ranks() as ranks, ending_with_other_ranks():
        result = train(config, inputs, ranks, show_progress and is_first_rank())
        ranks.on_first(lambda: None)  # it may still be closing its dashboards, and would take the others for dead
    release_memory()
    return result
