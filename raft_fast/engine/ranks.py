"""The processes of a run, and the few things that they tell each other."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raft_fast.engine.launcher import RANK_DIED, local_ranks
from raft_fast.errors import UserError
from raft_fast.model.load import cudnn_switches

Item = TypeVar("Item")
Result = TypeVar("Result")

TIMEOUT = timedelta(minutes=30)  # a rank that waits this long for the others ends the job
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Ranks:
    """This process's place among a run's processes. All ranks must make the same calls, in the same order.

    A single rank needs no process group.
    """

    rank: int
    count: int
    device: torch.device

    def workers(self, requested: int | None) -> int:
        """Returns how many processes prepare this rank's batches. On a CPU they would only take the model's cores."""
        if requested is not None or self.device.type != "cuda":
            return requested or 0
        return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks_on_this_node())

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns this rank's every n-th item."""
        return items[self.rank :: self.count]

    def gather(self, value: Item) -> list[Item]:
        """Returns every rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def on_any(self, value: Item) -> Item | None:
        """Returns the first of the ranks' values that is true, or None. With it, one rank's failure counts for all."""
        return next(filter(None, self.gather(value)), None)

    def map(
        self,
        function: Callable[[Sequence[Item]], Sequence[Result]],
        items: Sequence[Item],
        at_once: int = 128,
        on_progress: Callable[[int], object] | None = None,
    ) -> list[Result]:
        """Each rank calls `function` on its share, `at_once` items at a time. All get all the results, in order."""
        results: list[Result] = []
        for start in range(0, len(items), at_once * self.count):
            chunk = items[start : start + at_once * self.count]
            shares = self.gather(function(self.share(chunk)))
            for index in range(len(chunk)):
                position, rank = divmod(index, self.count)
                results.append(shares[rank][position])
            if on_progress:
                on_progress(len(chunk))
        return results

    def on_first(self, function: Callable[[], Result]) -> Result:
        """Only the first rank calls `function`. All wait for it, and get its result or its `UserError`."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [function()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def sum(self, values: Tensor | Sequence[float]) -> Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor | Sequence[float]) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def least(self, value: float) -> int:
        """Returns the smallest of the ranks' values, so that all come to the same choice."""
        return -int(self.max([-int(value)]))

    def _reduce(self, values: Tensor | Sequence[float], operation: dist.ReduceOp.RedOpType) -> Tensor:
        result = torch.as_tensor(values, device=self.device).clone()
        if self.count > 1:
            dist.all_reduce(result, operation)
        return result


def ranks_on_this_node() -> int:
    """Returns how many ranks this node runs: under DeepSpeed's launcher, under torchrun, or alone."""
    return local_ranks() or int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def own_device() -> torch.device:
    """Returns this rank's GPU, or the CPU if there is none. Raises a UserError for a GPU that torch cannot use."""
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.device_count():  # counts them without CUDA
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"there is a GPU, but CUDA {torch.version.cuda}, which this torch is built for, does not start on it. "
            "Update NVIDIA's driver, or install a build of torch for the CUDA version that nvidia-smi shows. "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES=""'
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def release_memory() -> None:
    """Frees a finished run's model, whose modules and patches refer to each other, so that the next plan finds room."""
    gc.collect()
    torch.cuda.empty_cache()


def _start_group(device: torch.device) -> None:
    if sys.platform == "linux" and os.environ.get("MASTER_ADDR", "127.0.0.1") == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's own name may not resolve
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:  # or every rank would take every core
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_on_this_node()))
    options: dict[str, Any] = {"backend": "gloo", "timeout": TIMEOUT}
    if device.type == "cuda":
        options |= {"backend": "nccl", "device_id": device}
    if "WORLD_SIZE" not in os.environ:
        options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    try:
        dist.init_process_group(**options)
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        port = os.environ["MASTER_PORT"]
        raise UserError(f"port {port} is in use, perhaps by another run; give deepspeed a --master_port") from None


@contextmanager
def _cores_for_this_thread(device: torch.device) -> Iterator[None]:
    """On a CPU, makes other threads, such as gloo's, run their operators alone.

    Each would otherwise start a team of OpenMP threads. Once those outnumber the cores, OpenMP lets them all sleep
    between operators, and waking them takes longer than a small operator does.
    """
    if device.type != "cpu":
        yield
        return
    n_threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(torch.set_num_threads, 1)  # holds for every thread that has run no operator yet
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Joins the launcher's other processes; without a launcher, this process is the only rank.

    The group lasts until the process ends, and a later call uses it again, since DeepSpeed holds on to it.
    """
    device = own_device()
    had_local_rank = "LOCAL_RANK" in os.environ
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _start_group(device)
    os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed needs it
    atexit.unregister(_leave_group)
    try:
        with cudnn_switches(), _cores_for_this_thread(device):
            yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    except RuntimeError as error:
        if re.search("gloo.*(closed by peer|reset by peer|Broken pipe)", str(error)):  # it has no class of its own
            raise UserError(RANK_DIED) from None
        raise
    finally:
        if not had_local_rank:
            del os.environ["LOCAL_RANK"]  # or accelerate would take the caller's process for a launched one
    atexit.register(_leave_group)  # not after an error, when it could wait for ranks that are still at work
