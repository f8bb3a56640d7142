"""Prepares each step's micro-batches for one rank, in worker processes, ahead of their use.

Every rank draws the same global batch from the seed and the step's number. To balance it, they need each example's
size, and tokenising them all on every rank would not scale. So each rank measures every n-th example some steps early,
and the ranks exchange those sizes between steps. A rank then tokenises and packs only what it is assigned.
"""

import gc
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raft_fast.batch.balance import Members, Size, assign_to_ranks, size_of
from raft_fast.batch.example import Example
from raft_fast.batch.sampling import Draw, global_batch, replies_of
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import PackedBatch, load_pixels, pack
from raft_fast.config import ObjectiveConfig, Sharing
from raft_fast.errors import UserError
from raft_fast.families.base import VisionFamily
from raft_fast.images import ImageFile
from raft_fast.objectives import OBJECTIVES

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")

_ITEMS_A_WORKER = 2  # that it is handed ahead


class _Results(Dataset[Any]):
    def __init__(self, prepare: Callable[[Any], Any]) -> None:
        self._prepare = prepare

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._prepare(item)
        except UserError as error:  # raised in a worker, it would come back with a traceback in its message
            return error


def prefetch(
    prepare: Callable[[Item], Prepared], items: Iterable[Item], workers: int, device: torch.device
) -> Generator[Prepared, None, None]:
    """Yields `prepare` of each item, in order. For a GPU, a result is pinned through its `pin_memory` method."""
    if workers:
        gc.collect()  # or a worker might free CUDA objects that it inherits as garbage
    loader = DataLoader(
        _Results(prepare),
        sampler=items,
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=workers,
        prefetch_factor=_ITEMS_A_WORKER if workers else None,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    # Workers inherit this mask. A launcher signals every process, and they must last until the run has saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        results = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        if workers:  # at exit, Python would send them SIGTERM and wait for ever
            results._shutdown_workers()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class MicroBatch:
    packed: PackedBatch
    sources: tuple[str, ...]  # of its examples
    reference_sums: Tensor  # [examples, 2 + negatives], as `Scores` takes them

    def pin_memory(self) -> Self:
        return replace(self, packed=self.packed.pin_memory(), reference_sums=self.reference_sums.pin_memory())


@dataclass(frozen=True)
class StepInputs:
    step: int
    micro_batches: list[MicroBatch]
    n_imitated_tokens: int  # over all ranks
    later_sizes: Sequence[Size] = ()  # this rank's measurements of a later step

    def pin_memory(self) -> Self:
        return replace(self, micro_batches=[batch.pin_memory() for batch in self.micro_batches])


@dataclass(frozen=True)
class Loader:
    encoder: SequenceEncoder
    examples: Sequence[Example]
    config: ObjectiveConfig
    sharing: Sharing
    micro_batch_tokens: int
    rank: int = 0
    n_ranks: int = 1
    ranks_in_lockstep: bool = False
    cached_images: Set[ImageFile] = frozenset()
    reference_sums: Callable[[Draw], list[float]] | None = None

    def sequences(self, draw: Draw) -> list[TokenSequence]:
        """Returns y, z+ and each z-, as far as the objective runs them."""
        return self.encoder.answer_and_traces(draw.example, *replies_of(draw, self.config))

    def measure(self, step: int) -> list[Size]:
        """Returns the sizes of this rank's every n-th example of the step."""
        draws = global_batch(self.examples, step, self.config)[self.rank :: self.n_ranks]
        return [size_of(self.sequences(draw), self.sharing) for draw in draws]

    def load(self, step: int, measured: Sequence[Sequence[Size]] = ()) -> StepInputs:
        """Returns this rank's micro-batches, given each rank's `measure` of the step. A lone rank needs none."""
        draws, family = global_batch(self.examples, step, self.config), self.encoder.family
        tokenised = [] if measured else [self.sequences(draw) for draw in draws]
        sizes = [size_of(sequences, self.sharing) for sequences in tokenised]
        sizes = sizes or [measured[index % self.n_ranks][index // self.n_ranks] for index in range(len(draws))]
        assigned = assign_to_ranks(sizes, self.n_ranks, self.micro_batch_tokens, self.ranks_in_lockstep)

        def new_images(members: Members) -> list[ImageFile]:
            shown = dict.fromkeys(image for member in members for image in draws[member].example.images)
            return [image for image in shown if image not in self.cached_images]

        micro_batches, width = [], 2 + self.config.negatives
        for index, members in enumerate(assigned[self.rank]):
            groups = [tokenised[member] if tokenised else self.sequences(draws[member]) for member in members]
            packed = pack([sequence for group in groups for sequence in group], self.sharing)
            if isinstance(family, VisionFamily) and family.places_features:
                others_have_some = self.ranks_in_lockstep and any(new_images(parts[index]) for parts in assigned)
                packed = replace(packed, pixels=load_pixels(family, new_images(members), others_have_some))
            sums = [self.reference_sums(draws[member]) if self.reference_sums else [0.0] * width for member in members]
            sources = tuple(draws[member].example.source for member in members)
            micro_batches.append(MicroBatch(packed, sources, torch.tensor(sums).view(-1, width)))
        column = OBJECTIVES[self.config.objective].imitated_column
        return StepInputs(step, micro_batches, sum(size.reply_lengths[column] for size in sizes))

    def stream(
        self, steps: range, gather: Callable[[Any], list[Any]], workers: int, device: torch.device
    ) -> Generator[StepInputs, None, None]:
        """Yields each step's inputs. `gather` takes this rank's value and returns every rank's."""
        if self.n_ranks == 1:
            yield from prefetch(self.load, steps, workers, device)
            return
        lead = 1 + _ITEMS_A_WORKER * max(gather(workers))  # the steps that are handed out before the first is back
        measured = deque(gather(self.measure(step)) for step in steps[:lead])

        def prepare(item: tuple[int, list[list[Size]]]) -> StepInputs:
            later = item[0] + lead
            return replace(self.load(*item), later_sizes=self.measure(later) if later in steps else ())

        with closing(prefetch(prepare, ((step, measured.popleft()) for step in steps), workers, device)) as results:
            for inputs in results:
                measured.append(gather(inputs.later_sizes))
                yield inputs
