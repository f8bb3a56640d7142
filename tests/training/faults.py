"""Real faults, and the moment at which a victim brings one on itself."""

import ctypes
import os
import re
import resource
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raft_fast.engine import launcher
from raft_fast.store import checkpoints

NOT_PERMITTED = 77
_VERBS = {
    "os.rename": "rename",
    "os.remove": "remove",
    "os.rmdir": "remove",
    "os.mkdir": "make",
    "os.truncate": "truncate",
}


@dataclass(frozen=True)
class Fault:
    """Calls `action` just before the `nth` change to the run's folder that matches, such as "write metrics.jsonl"."""

    pattern: str
    action: Callable[[], object]
    nth: int = 1

    def arm(self, folder):
        count = 0

        def hook(event, arguments):
            nonlocal count
            verb = _VERBS.get(event)
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                verb = "write"
            if event == "os.rename" and str(arguments[1]).endswith(".jsonl"):  # a new file is renamed into place
                verb, arguments = "write", arguments[1:]
            # rmtree names its files from their folder's descriptor.
            if verb and (str(arguments[0]).startswith(f"{folder}/") or (verb == "remove" and arguments[1] != -1)):
                matches = re.search(self.pattern, f"{verb} {str(arguments[0]).removeprefix(f'{folder}/')}")
                count += bool(matches)
                if matches and count == self.nth:
                    self.action()

        sys.addaudithook(hook)


def signal_all(number):
    """As a terminal or a scheduler does. A victim has a process group of its own."""
    os.killpg(0, number)


def kill():
    signal_all(signal.SIGKILL)


def signal_launcher(number):
    os.kill(os.getppid(), number)


def signal_deepspeed_command(number):
    os.kill(os.getpgrp(), number)


def signal_other_rank(number):
    [other] = (rank for rank in psutil.Process(os.getppid()).children() if rank.pid != os.getpid())
    other.send_signal(number)


def kill_other_rank_and_hang():
    """NCCL, unlike gloo, goes on waiting for a dead rank."""
    launcher._PARTING_SECONDS = 0.1
    signal_other_rank(signal.SIGKILL)
    time.sleep(600)


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def close_the_output():
    """As when Ctrl-C has ended the `tee` that it goes to."""
    reading, writing = os.pipe()
    os.close(reading)
    for descriptor in (1, 2):
        os.dup2(writing, descriptor)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def die_in_mid_file():
    """The kernel ends the process when it has written part of the next large file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    limit_file_size(20_000)


def fill_disk(folder, bytes_left):
    with (folder.parent / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(folder).free - bytes_left)


@contextmanager
def small_disk(folder):
    """Puts `folder` on a tmpfs that only this process sees, and afterwards copies it to the real disk."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    os.chdir(folder.parent)  # which stays the real one
    if libc.unshare(0x10000000 | 0x00020000):  # CLONE_NEWUSER | CLONE_NEWNS
        sys.exit(NOT_PERMITTED)
    with suppress(OSError):
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    if libc.mount(b"tmpfs", bytes(folder.parent), b"tmpfs", 0, b"size=8m"):
        sys.exit(NOT_PERMITTED)
    try:
        yield
    finally:
        shutil.copytree(folder, folder.name)


@contextmanager
def minutes_passing_at_once():
    checkpoints.SECONDS_BETWEEN_CHECKPOINTS = 0.0
    yield


@contextmanager
def launched_on(port):
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    yield
