"""`raft-fast train`, and `deepspeed launch/train.py`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from raft_fast.commands import demo
from raft_fast.config import TrainConfig
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.errors import UserError
from raft_fast.inputs import Inputs, read_inputs
from raft_fast.recipes import read_recipe, settings_as_trained, with_given_length
from raft_fast.training.result import TrainResult

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel


def parse(arguments: Sequence[str], program: str) -> TrainConfig:
    """Returns the flags over the recipe, over how the adapter was trained, over the defaults or the example."""
    flags = list(arguments)
    path = Path(flags.pop(0)) if flags and not flags[0].startswith("-") else None
    recipe = read_recipe(path) if path else TrainConfig()

    def over(default: TrainConfig) -> TrainConfig:
        config = tyro.cli(TrainConfig, prog=f"{program} [RECIPE.yaml]", args=flags, default=default)
        return with_given_length(config, {flag[2:].partition("=")[0] for flag in flags if flag.startswith("--")})

    config = over(recipe)
    if config.data is None:
        if path:
            raise UserError(f"{path}: no training data; set `data` in the recipe or pass --data")
        config = over(demo.RECIPE)
        # The example may replace its own earlier run, but no other.
        return config.model_copy(update={"overwrite": config.overwrite or config.output == demo.RECIPE.output})
    if config.adapter:
        open_settings = TrainConfig.model_fields.keys() - recipe.model_fields_set
        as_trained = settings_as_trained(config.adapter)
        return over(recipe.model_copy(update={name: as_trained[name] for name in as_trained.keys() & open_settings}))
    return config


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
