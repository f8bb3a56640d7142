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
_PARTING_SECONDS = 3  # ranks that end normally do so within this time of each other


def local_ranks() -> int:
    """Returns the number of ranks that the launcher started on this node, or 0 without a launcher."""
    return int(os.environ.get("LOCAL_SIZE", 0))


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _is_first_to_end() -> bool:
    """Returns True for one rank of a node. There may be no process group yet, so the ranks race to create a file."""
    if local_ranks() <= 1:
        return True
    try:
        parent = psutil.Process(os.getppid())
        marker = Path(tempfile.gettempdir(), f"raft-fast-{parent.pid}-{parent.create_time()}")
        marker.touch(exist_ok=False)
    except FileExistsError:
        return parent.pid == 1  # orphans of any launch have that parent, so the file may be another launch's
    except (psutil.Error, OSError):
        pass  # better a message twice than not at all
    return True


def say_why_ending(message: str) -> None:
    """Prints the message, on the first rank of a node to end. The others have met the same error, or its effects."""
    if _is_first_to_end():
        new_line = "\n" if local_ranks() > 1 else ""  # another rank's progress bar may be open
        print(new_line + message, file=sys.stderr, flush=True)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Lets a run finish its step and save. Yields a function that returns the first SIGINT or SIGTERM so far, or 0."""
    received: list[int] = []

    def first_signal() -> int:
        return received[0] if received else 0

    def record(number: int, frame: object) -> None:
        received.append(number)

    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield first_signal
        return
    previous_handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[number] = signal.signal(number, record)
    try:
        yield first_signal
    finally:
        # The launcher follows Ctrl-C with a SIGTERM of its own, which must not cut short a rank that is ending.
        expects_sigterm = received and local_ranks()
        if not expects_sigterm:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end_with_launcher() -> None:
    """Sends this rank a SIGTERM once its launcher is gone. `kill` ends `deepspeed` alone, and ranks would train on."""
    if not local_ranks():
        return
    launchers = [psutil.Process(os.getppid())]
    with suppress(psutil.Error):
        grandparent = launchers[0].parent()
        if grandparent and "deepspeed" in " ".join(grandparent.cmdline()):
            launchers.append(grandparent)

    def watch() -> None:
        while not any(map(_has_ended, launchers)):
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def ending_with_other_ranks() -> Iterator[None]:
    """Ends this process if another rank of this node dies.

    A rank that waits in NCCL for a dead one cannot handle SIGTERM, so the launcher would wait 30 seconds for each.
    """
    ranks = []
    if local_ranks() > 1:
        siblings = psutil.Process(os.getppid()).children()
        ranks = [process for process in siblings if not _has_ended(process)]
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_POLL_SECONDS):
            if not any(map(_has_ended, ranks)):
                continue
            if not is_over.wait(_PARTING_SECONDS):
                say_why_ending(f"error: {RANK_DIED}")
                os._exit(1)

    if ranks:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
