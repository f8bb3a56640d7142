"""Runs `raft-fast train` in processes that suffer real faults at chosen moments.

Importing torch and DeepSpeed takes long, so all of them are forked from one process that has done it.
"""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from raft_fast.cli import run_command
from raft_fast.engine import launcher
from raft_fast.store.files import checksum
from reference import tiny
from tests.launching import flags, free_port, read_lines

_WARM = multiprocessing.get_context("forkserver")
_WARM.set_forkserver_preload(["tests.training.warm_up", "deepspeed"])  # ranks know that command by its name


def _rank(folder, faults, arguments, environment):
    os.environ.update(environment)
    for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
        signal.signal(number, handler)
    for fault in faults:
        fault.arm(folder)
    sys.exit(run_command("train", arguments))


class _Forked(multiprocessing.get_context("fork").Process):
    """As much of `Popen` as DeepSpeed uses."""

    returncode = multiprocessing.Process.exitcode
    wait = multiprocessing.Process.join

    def poll(self):
        return self.returncode


def _fork_in_place_of_popen(module, target):
    def fork(command, env):
        process = _Forked(target=target, args=(command, env))
        process.start()
        return process

    module.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": fork})


def _deepspeed(command, n_ranks, rank=None):
    """The `deepspeed` command itself, but it forks the node's launcher, and all poll faster.

    The launcher forks `rank(arguments, environment)` for each rank, or without that starts real processes.
    """
    from deepspeed.launcher import launch, runner

    def node(command, _):
        sys.argv = command[3:]
        launch.main()

    launch.time = runner.time = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(seconds / 20)})
    launcher._POLL_SECONDS = 0.05
    _fork_in_place_of_popen(runner, node)
    if rank:
        _fork_in_place_of_popen(launch, lambda command, environment: rank(command[3:], environment))
    options = {"master_addr": "127.0.0.1", "master_port": free_port(), "hostfile": os.devnull, "num_gpus": n_ranks}
    runner.main([*(f"--{name}={value}" for name, value in options.items()), "--log_level=error", *command])


def _detach(log):
    """Gives this process a group of its own, and sends its output to the log."""
    os.setsid()
    multiprocessing.set_start_method(None, force=True)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(log.parent)


def _job(log, arguments, folder, faults, n_ranks, around):
    _detach(log)
    rank = partial(_rank, folder, faults)
    with around() if around else nullcontext():
        if n_ranks:
            _deepspeed(["train.py", *arguments], n_ranks, rank)
        else:
            rank(arguments, {})


def _script(log, command, n_ranks, environment):
    os.environ.update(environment)
    _detach(log)
    _deepspeed(command, n_ranks)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _is_alive(group):
    """A killed process keeps its locks until its last thread has gone."""
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getpgid(process.pid) == group and (process.status() != "zombie" or process.num_threads() > 1):
                return True
    return False


class _Job:
    """A process that runs `target(log, *arguments)`."""

    def __init__(self, target, *arguments):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._log.touch()
        self.process = _WARM.Process(target=target, args=(self._log, *arguments))
        self.process.start()

    def wait(self):
        """Its exit status and output, once all its processes have ended."""
        try:
            self.process.join(1500)
            wait_until(lambda: not _is_alive(self.process.pid))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with self._scratch:
            return self.process.exitcode, self._log.read_text(errors="replace")


class Victim(_Job):
    """A run that has been started; with `n_ranks`, under the launcher. `around` makes a context to run it in."""

    def __init__(self, settings, *faults, n_ranks=0, switches=(), around=None, check=False):
        arguments = [*flags(settings), *switches, "--startup-check" if check else "--no-startup-check"]
        super().__init__(_job, arguments, settings["output"], faults, n_ranks, around)


def launch_on_cpu(n_ranks, command, environment):
    """Runs a script under DeepSpeed's launcher. Only the ranks import their libraries anew."""
    return _Job(_script, command, n_ranks, environment).wait()


def _calling(log, function, arguments):
    _detach(log)
    function(*arguments)


def in_warm_process(function, *arguments):
    """Calls it in a process of its own, and returns that one's exit status and output."""
    return _Job(_calling, function, arguments).wait()


def run(settings, *faults, **options):
    return Victim(settings, *faults, **options).wait()


def messages(output):
    """The lines with which a run ends early. No traceback passes through our code."""
    assert not re.search(r'File ".*raft_fast/\w', output), output
    return re.findall(r"^(?:error: |stopped, |interrupted).*", output, re.MULTILINE)


def recipe(tiny_model, folder, family="qwen2"):
    """Nearly five epochs with dropout, drawn pairs, checkpoints and validation."""
    images = [[]] * 6 if family == "qwen2" else [["a.png"], [], [], ["c.png"], ["b.png"], ["a.png"]]
    rows = [row | {"negatives": [*row.get("negatives", []), "No."]} for row in tiny.rows(images)]
    data = tiny.write_rows(folder, rows)
    paths = {"model": tiny_model(family)[0], "data": data, "eval_data": data, "output": folder / "run"}
    steps = {"steps": 8, "batch_size": 3, "save_every": 2, "eval_every": 3, "max_new_tokens": 1}
    return paths | steps | {"lr": 0.01, "beta": 1, "lora_dropout": 0.1}


def outcome(folder):
    """Every name in a finished run's folder, and all that it holds but times and paths."""
    found = {}
    for path in folder.rglob("*"):
        if path.name == ".lock":  # only a kill leaves it
            continue
        name = str(path.relative_to(folder))
        if path.name.endswith("metrics.jsonl"):
            kept = "step", "loss", "sft_loss", "rda", "lr", "grad_norm", "accuracy", "reasoning_share"
            found[name] = [{key: line.get(key) for key in kept} for line in read_lines(path)]
        else:
            found[name] = checksum(path) if path.suffix in (".safetensors", ".jsonl") else None
    return found
