"""The command line: flags in, messages and an exit status out."""

import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from typing import Any

import tyro

from raft_fast.engine import launcher
from raft_fast.errors import Stopped, UserError

# Each is a module of `commands`, imported only when asked for, to keep --help quick. It has a class `NameConfig` and a
# function `name`; or, where the flags depend on files, `parse` and `run`.
COMMANDS = {
    "prepare": "split a published data set, or a folder of image classes",
    "check": "find what is wrong with your data, and see it as the model will",
    "sample": "get right and wrong reasoning traces from a teacher",
    "train": "train an adapter with RAFT or a baseline",
    "eval": "measure accuracy, RDA and more",
    "predict": "answer rows, or a folder of images, that have no answers",
    "compare": "find out whether RAFT beats SFT on your data",
    "report": "show runs in tables and plots",
    "export": "merge an adapter into a plain transformers model",
}
_LISTS = "--data", "--test-data", "--columns", "--betas", "--objectives", "--choices"


def _module(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"raft_fast.commands.{name}"))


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
    if not launcher.is_first_rank():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _without_launchers(arguments: Sequence[str]) -> list[str]:
    return [argument for argument in arguments if not argument.startswith("--local_rank=")]


def _with_repeats_joined(flags: list[str]) -> list[str]:
    """`--data a --data b` becomes `--data a b`. The parser would keep only the last."""
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.split("=")[0] in _LISTS else [flag])]
    for name in _LISTS:
        if flags.count(name) > 1:
            values, others, current = list[str](), list[str](), ""
            for flag in flags:
                current = flag if flag.startswith("--") else current
                (values if current == name else others).append(flag)
            flags = [*others, name, *(value for value in values if value != name)]
    return flags


def parse(name: str, arguments: Sequence[str], program: str | None = None) -> Any:
    """Returns the command's settings."""
    module, program = _module(name), program or f"raft-fast {name}"
    flags = _with_repeats_joined(_without_launchers(arguments))
    if "parse" in module:
        return module["parse"](flags, program)
    return tyro.cli(module[f"{name.title()}Config"], prog=program, args=flags)


def run_command(name: str, arguments: Sequence[str], program: str | None = None) -> int:
    """Runs the command of that name with those flags, and returns its exit status."""
    _start_logging()
    launcher.end_with_launcher()
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint) if launcher.local_ranks() > 1 else nullcontext():
            config = parse(name, arguments, program)
        (_module(name).get("run") or _module(name)[name])(config)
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
    summaries = "".join(f"  {name:9}{summary}\n" for name, summary in COMMANDS.items())
    usage = f"usage: raft-fast COMMAND [flags]\n\n{summaries}\n`raft-fast COMMAND --help` lists a command's flags."
    print(usage, file=sys.stdout if asked_for_help else sys.stderr)
    return 0 if asked_for_help else 2
