"""The command line: the only module that reads flags or decides what is printed."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import tyro

from raft_fast import demo
from raft_fast.config import TrainConfig, read_recipe
from raft_fast.errors import UserError

_USAGE = "usage: raft-fast train [RECIPE.yaml] [flags]\n\n`raft-fast train --help` lists the flags."


def parse_config(arguments: Sequence[str], program: str) -> TrainConfig:
    """Flags over the recipe over the defaults. The result has no `data` only for the bundled example."""
    flags = [argument for argument in arguments if not argument.startswith("--local_rank=")]  # the launcher's
    recipe = Path(flags.pop(0)) if flags and not flags[0].startswith("-") else None

    def over(default: TrainConfig) -> TrainConfig:
        return tyro.cli(TrainConfig, prog=f"{program} [RECIPE.yaml]", args=flags, default=default)

    config = over(read_recipe(recipe) if recipe else TrainConfig())
    if config.data is not None:
        return config
    if recipe:
        raise UserError(f"{recipe}: no training data; set `data` in the recipe or pass --data")
    config = over(demo.RECIPE)
    # The example may replace its own earlier run, but no other.
    return config.model_copy(update={"overwrite": config.overwrite or config.output == demo.RECIPE.output})


def _start_logging(is_first_rank: bool) -> None:
    logger = logging.getLogger("raft_fast")
    logger.handlers = [logging.StreamHandler(sys.stdout)]
    logger.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    logger.propagate = False
    # DeepSpeed calls collectives by their older names, which is nothing a user can change.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    if not is_first_rank:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def train_command(arguments: Sequence[str], program: str) -> int:
    """Returns the exit status."""
    is_first_rank = int(os.environ.get("RANK", 0)) == 0
    _start_logging(is_first_rank)
    try:
        config = parse_config(arguments, program)
        # Imported in this order so that --help and errors in the data do not wait for torch.
        from raft_fast.training.inputs import read_inputs

        config = demo.with_demo_data(config) if config.data is None else config
        inputs = read_inputs(config)
        from raft_fast.training.run import run

        run(config, inputs, show_progress=is_first_rank)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    command, *arguments = sys.argv[1:] or [""]
    if command == "train":
        return train_command(arguments, "raft-fast train")
    asked_for_help = command in ("-h", "--help")
    print(_USAGE, file=sys.stdout if asked_for_help else sys.stderr)
    return 0 if asked_for_help else 2
