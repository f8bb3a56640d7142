"""Prepares each step's micro-batches for one rank, in worker processes, ahead of their use.

Every rank draws the same global batch from the seed and the step's number. To balance it, they need each example's
size, and tokenising them all on every rank would not scale. So each rank measures every n-th example some steps early,
and the ranks exchange those sizes between steps. A rank then tokenises and packs only what it is assigned.
"""

import functools
import gc
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raft_fast.batch.balance import Members, Size, assign_to_ranks, size_of
from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.sampling import Draw, global_batch, replies_of
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import PackedBatch, Packer
from raft_fast.config import ObjectiveConfig
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")

_PREFETCH_FACTOR = 2  # items that each worker is handed ahead


class _Results(Dataset[Any]):
    """Lets a DataLoader call any function: its sampler gives the arguments."""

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
    worker_options: dict[str, Any] = {}
    if workers:
        worker_options = {"prefetch_factor": _PREFETCH_FACTOR, "multiprocessing_context": "fork"}
        gc.collect()  # or a worker might free CUDA objects that it inherits as garbage
    loader = DataLoader(
        _Results(prepare),
        sampler=items,
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
        **worker_options,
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
    """Turns a step's number into this rank's micro-batches."""

    encoder: SequenceEncoder
    examples: Sequence[Example]
    config: ObjectiveConfig
    packer: Packer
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
        return [size_of(self.sequences(draw), self.packer.sharing) for draw in draws]

    def load(self, step: int, measured: Sequence[Sequence[Size]] = ()) -> StepInputs:
        """Returns this rank's micro-batches, given each rank's `measure` of the step. A lone rank needs none."""
        draws = global_batch(self.examples, step, self.config)

        @functools.cache
        def sequences_of(member: int) -> list[TokenSequence]:
            return self.sequences(draws[member])

        sizes = []
        for member in range(len(draws)):
            if measured:
                index, rank = divmod(member, self.n_ranks)
                sizes.append(measured[rank][index])
            else:
                sizes.append(size_of(sequences_of(member), self.packer.sharing))
        assigned = assign_to_ranks(sizes, self.n_ranks, self.micro_batch_tokens, self.ranks_in_lockstep)

        micro_batches = []
        for index, members in enumerate(assigned[self.rank]):
            sequences = []
            sources = []
            for member in members:
                sequences += sequences_of(member)
                sources.append(draws[member].example.source)
            # Ranks in lockstep all run the vision encoder if one of them must.
            must_encode = self.ranks_in_lockstep and any(self._has_uncached(draws, parts[index]) for parts in assigned)
            packed = self.packer(sequences, self.cached_images, even_if_none=must_encode)
            micro_batches.append(MicroBatch(packed, tuple(sources), self._reference_sums(draws, members)))

        column = OBJECTIVES[self.config.objective].imitated_column
        n_imitated_tokens = sum(size.reply_lengths[column] for size in sizes)
        return StepInputs(step, micro_batches, n_imitated_tokens)

    def _has_uncached(self, draws: Sequence[Draw], members: Members) -> bool:
        """Whether one of the members has an image whose features are not cached."""
        return any(not set(draws[member].example.images) <= self.cached_images for member in members)

    def _reference_sums(self, draws: Sequence[Draw], members: Members) -> Tensor:
        """Returns the reference model's log-probabilities [members, 2 + negatives], or zeros if there is none."""
        sums = torch.zeros(len(members), 2 + self.config.negatives)
        if self.reference_sums:
            for row, member in enumerate(members):
                sums[row] = torch.tensor(self.reference_sums(draws[member]))
        return sums

    def stream(
        self, steps: range, gather: Callable[[Any], list[Any]], workers: int, device: torch.device
    ) -> Generator[StepInputs, None, None]:
        """Yields each step's inputs. `gather` takes this rank's value and returns every rank's."""
        if self.n_ranks == 1:
            yield from prefetch(self.load, steps, workers, device)
            return

        # The workers are handed this many steps before the first comes back, so sizes must be known that far ahead.
        lookahead = 1 + _PREFETCH_FACTOR * max(gather(workers))
        measured: deque[list[list[Size]]] = deque()
        for step in steps[:lookahead]:
            measured.append(gather(self.measure(step)))

        def steps_with_sizes() -> Iterator[tuple[int, list[list[Size]]]]:
            for step in steps:
                yield step, measured.popleft()

        def prepare(item: tuple[int, list[list[Size]]]) -> StepInputs:
            step, sizes = item
            inputs = self.load(step, sizes)
            if step + lookahead in steps:
                return replace(inputs, later_sizes=self.measure(step + lookahead))
            return inputs

        with closing(prefetch(prepare, steps_with_sizes(), workers, device)) as results:
            for inputs in results:
                measured.append(gather(inputs.later_sizes))
                yield inputs
