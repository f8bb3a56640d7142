"""A model on each rank, and what can be asked of it without training."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from raft_fast.config import ModelConfig
from raft_fast.models.generation import Decoding, Generated, images_of
from raft_fast.models.packed_model import PackedModel
from raft_fast.packing.sequences import TokenSequence
from raft_fast.packing.tree import IDLE, PackedBatch, micro_batches, pack
from raft_fast.running.ranks import Ranks
from raft_kernels.sequences_torch import sequence_sums


class Runner:
    """All ranks must call every method in the same order.

    If the model is sharded they must also call its modules equally often. So a rank with fewer batches than the others
    runs idle ones after its own, and a rank with no new image runs the vision tower whenever another must.
    """

    is_sharded = False

    def __init__(self, model: PackedModel, config: ModelConfig, ranks: Ranks) -> None:
        self.model, self.config, self.ranks = model, config, ranks

    def _forward(self, batch: PackedBatch, run_vision_tower: bool, is_last: bool) -> Tensor:
        return self.model(batch)

    def forward_each(self, batches: Sequence[PackedBatch]) -> Iterator[tuple[PackedBatch, Tensor]]:
        """Yields each of this rank's micro-batches with its token log-probabilities. Idle ones hold no sequences."""
        count = int(self.ranks.max([len(batches)]))
        batches = [*batches, *[pack([], "none")] * (count - len(batches))]
        tower_runs = self.ranks.max([int(self.model.needs_vision_tower(batch.images)) for batch in batches]).tolist()
        for index, batch in enumerate(batches):
            batch = batch.to(self.ranks.device)
            yield batch, self._forward(batch, bool(tower_runs[index]), index == count - 1)

    @torch.no_grad()
    def score(self, groups: Sequence[Sequence[TokenSequence]]) -> list[list[float]]:
        """The log-probability of each reply in each group."""
        self.model.eval()
        batches = micro_batches(groups, self.config.micro_batch_tokens, self.config.sharing)
        sums = [sequence_sums(logprobs, batch.cu_seqlens) for batch, logprobs in self.forward_each(batches)]
        values = iter(torch.cat(sums).tolist())
        return [[next(values) for _ in group] for group in groups]

    def generate(self, prompts: Sequence[TokenSequence], decoding: Decoding) -> list[Generated]:
        """Prompts of like length are batched together."""
        self.model.eval()
        size, order = (
            self.config.generation_batch_size,
            sorted(range(len(prompts)), key=lambda i: len(prompts[i].tokens)),
        )
        replies: dict[int, Generated] = {}
        for start in range(0, int(self.ranks.max([len(prompts)])) if self.is_sharded else len(prompts), size):
            indices = order[start : start + size]
            batch = [prompts[index] for index in indices] or [IDLE]
            run_tower = self.is_sharded and bool(self.ranks.max([int(self.model.needs_vision_tower(images_of(batch)))]))
            replies.update(zip(indices, self.model.generate(batch, decoding, run_tower, self.is_sharded), strict=False))
        return [replies[index] for index in range(len(prompts))]
