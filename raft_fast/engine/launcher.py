"""How a run's processes end: on a signal, with their launcher, or with a rank that has died.

`deepspeed` starts a second process on each node, and that one starts the ranks. Only the second passes signals on:
it sends SIGTERM to one rank after another, and waits up to 30 seconds for each before it kills it.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

RANK_DIED = "another rank has died"

_POLL_SECONDS = 0.5
_PARTING_SECONDS = 3  # ranks that end together are not this far apart


def local_ranks() -> int:
    """How many the launcher started on this node."""
    return int(os.environ.get("LOCAL_SIZE", 0))


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _is_first_to_end() -> bool:
    """True for one rank of a node. The ranks may not have joined yet, so they race for an empty file."""
    if local_ranks() > 1:
        with suppress(psutil.Error, OSError):  # better a message twice than not at all
            parent = psutil.Process(os.getppid())
            try:
                Path(tempfile.gettempdir(), f"raft-fast-{parent.pid}-{parent.create_time()}").touch(exist_ok=False)
            except FileExistsError:
                return parent.pid == 1  # orphans of any launch have that parent
    return True


def say_why_ending(message: str) -> None:
    """The first rank to end speaks for all: the others have met the same fault, or only its effects."""
    if _is_first_to_end():
        new_line = "\n" if local_ranks() > 1 else ""  # another rank's progress bar may be open
        print(new_line + message, file=sys.stderr, flush=True)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Lets a run finish its step and save. Yields a function that returns the first SIGINT or SIGTERM so far, or 0."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals, and may set handlers
        yield lambda: 0
        return
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield lambda: received[0] if received else 0
    finally:
        # The launcher follows Ctrl-C with a SIGTERM of its own, which must not cut short a rank that is ending.
        if not (received and local_ranks()):
            for number, handler in before.items():
                signal.signal(number, handler)


def end_with_launcher() -> None:
    """`kill` ends `deepspeed` alone, and its ranks would train on unseen. This sends them the SIGTERM."""
    if not local_ranks():
        return
    parent = psutil.Process(os.getppid())
    grandparent = parent.parent()
    command_pid = None
    with suppress(psutil.Error):
        command_pid = grandparent.pid if grandparent and "deepspeed" in " ".join(grandparent.cmdline()) else None

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while os.getppid() == parent.pid and command_pid in (None, parent.ppid()):
                time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def ending_with_other_ranks() -> Iterator[None]:
    """Ends this process if another rank of this node dies.

    A rank that saves on SIGTERM cannot while it waits in NCCL for a dead one, and each would use up its 30 seconds.
    """
    siblings = psutil.Process(os.getppid()).children() if local_ranks() > 1 else []
    ranks = [process for process in siblings if not _has_ended(process)]
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_POLL_SECONDS):
            if any(map(_has_ended, ranks)) and not is_over.wait(_PARTING_SECONDS):
                say_why_ending(f"error: {RANK_DIED}")
                os._exit(1)

    if ranks:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
