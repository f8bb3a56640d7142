"""The command line: flags in, messages and an exit status out."""

import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from raft_fast.commands import flags, settings
from raft_fast.config import TrainConfig
from raft_fast.engine import launcher
from raft_fast.errors import Stopped, UserError


class Command(NamedTuple):
    """A module of `commands`, with a class `NameConfig` and a function `run` or `name` that takes one."""

    summary: str
    main_flags: str  # the few that most uses need; --help shows them first


COMMANDS = {
    "prepare": Command(
        "split your data, or a published data set", "data dataset source output validation test examples shots"
    ),
    "check": Command("find what is wrong with your data, and see it as the model will", "data eval_data model"),
    "sample": Command(
        "get right and wrong reasoning traces from a teacher", "data output teacher base_url k fill_pairs"
    ),
    "train": Command(
        "train an adapter with RAFT or a baseline", "data model output objective beta steps epochs eval_data quantize"
    ),
    "eval": Command("measure accuracy, RDA and more", "data output adapter model base_url"),
    "predict": Command(
        "answer rows, or a folder of images, that have no answers", "data output adapter model base_url"
    ),
    "compare": Command(
        "find out whether RAFT beats SFT on your data", "data test_data model output steps epochs seeds betas dry_run"
    ),
    "report": Command("show runs in tables and plots", "runs output"),
    "export": Command("merge an adapter into a plain transformers model", "adapter output precision"),
}


def _module(name: str) -> ModuleType:
    """Imports only the command that was asked for, to keep --help quick."""
    return importlib.import_module(f"raft_fast.commands.{name}")


class _Output(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), BrokenPipeError):  # as from `| head`; the work goes on
            super().handleError(record)


def _start_logging() -> None:
    logger = logging.getLogger("raft_fast")
    logger.handlers = [_Output(sys.stdout)]
    logger.setLevel(logging.INFO if launcher.is_first_rank() else logging.ERROR)
    logger.propagate = False
    # DeepSpeed calls collectives by their older names, which is nothing a user can change.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    if not (launcher.is_first_rank() and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _without_launchers(arguments: Sequence[str]) -> list[str]:
    return [argument for argument in arguments if not argument.startswith("--local_rank=")]


def parse(name: str, arguments: Sequence[str], program: str | None = None) -> Any:
    """Returns the command's settings. Exits after --help, or if a flag is wrong."""
    module = _module(name)
    kind = getattr(module, f"{name.title()}Config")
    program = program or f"raft-fast {name}"
    arguments = _without_launchers(arguments)
    recipe = None
    if issubclass(kind, TrainConfig):
        program += " [RECIPE.yaml]"
        if arguments and not arguments[0].startswith("-"):
            recipe = Path(arguments.pop(0))
    if "--help" in arguments or "-h" in arguments:
        flags.show_help(kind, program, COMMANDS[name].main_flags.split())
    given = flags.given_flags(kind, arguments, program)
    if kind is TrainConfig and recipe is None and given.get("data") is None:
        return module.example_settings(given)
    config = settings.resolve(kind, given, recipe)
    if kind is TrainConfig and config.data is None:
        raise UserError(f"{recipe}: no training data; set `data` in the recipe or pass --data")
    return config


def run_command(name: str, arguments: Sequence[str], program: str | None = None) -> int:
    """Runs the command of that name with those flags, and returns its exit status."""
    _start_logging()
    launcher.end_with_launcher()
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint) if launcher.local_ranks() > 1 else nullcontext():
            config = parse(name, arguments, program)
        module = _module(name)
        run = getattr(module, "run", None) or getattr(module, name)
        run(config)
        sys.stdout.flush()
    except SystemExit:
        if complaint.getvalue():
            launcher.say_why_ending(complaint.getvalue())
        raise
    except UserError as error:
        launcher.say_why_ending(f"error: {error}")
        return 1
    except Stopped as stop:
        launcher.say_why_ending(str(stop))
        return 128 + stop.signal
    except KeyboardInterrupt:
        launcher.say_why_ending("interrupted")
        return 130
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail again as it exits
        return 141
    except OSError as error:
        if not error.filename:
            raise
        launcher.say_why_ending(f"error: {error.filename}: {error.strerror}")
        return 1
    return 0


def main() -> int:
    name, *arguments = _without_launchers(sys.argv[1:]) or [""]
    if name in COMMANDS:
        return run_command(name, arguments)
    asked_for_help = name in ("-h", "--help")
    summaries = "".join(f"  {name:9}{command.summary}\n" for name, command in COMMANDS.items())
    usage = f"usage: raft-fast COMMAND [flags]\n\n{summaries}\n`raft-fast COMMAND --help` lists a command's flags."
    print(usage, file=sys.stdout if asked_for_help else sys.stderr)
    return 0 if asked_for_help else 2
