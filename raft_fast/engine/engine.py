"""A model on each rank: forward and backward passes, scores, generation, and its trained state."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from tqdm import tqdm

from raft_fast.batch.balance import micro_batches, prefix_order, size_of
from raft_fast.batch.loader import prefetch
from raft_fast.batch.tokenize import Decoding, TokenSequence
from raft_fast.batch.tree import IDLE, PackedBatch, load_pixels, pack
from raft_fast.config import Sharing
from raft_fast.engine.loss_scale import LossScale
from raft_fast.engine.memory.plan import MemoryPlan, explaining_out_of_memory
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel
from raft_fast.engine.zero import MOMENTS, FlatAdapter, ZeroModel
from raft_fast.images import ImageFile
from raft_fast.model.generate import Generated, images_of
from raft_fast.model.scoring import ScoringModel
from raft_kernels.sequences_torch import sequence_sums

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Engine:
    """All ranks must call every method in the same order.

    If the model is sharded they must also call its modules equally often. So a rank with fewer batches than the others
    runs idle ones after its own, and a rank with no new image runs the vision tower whenever another must.
    """

    model: ScoringModel
    zero: ZeroModel | FlatAdapter | None  # None for inference with whole weights
    plan: MemoryPlan
    ranks: Ranks
    dtype: torch.dtype  # of the frozen weights
    sharing: Sharing
    resident: ResidentModel | None = None  # gets the stock model back

    @cached_property
    def loss_scale(self) -> LossScale:
        return LossScale(self.dtype)

    def forward(self, batch: PackedBatch, is_last: bool = True) -> Tensor:
        """Returns the targets' log-probabilities [N]. `is_last` marks the last micro-batch of a step."""
        return self.zero.forward(batch, is_last=is_last) if self.zero else self.model(batch)

    def backward(self, loss: Tensor) -> None:
        assert self.zero
        self.zero.backward(loss, self.loss_scale.value)

    def step(self, lr: float) -> float | None:
        """Clips and applies the gradient. Returns its norm, or None if it was not finite and nothing was applied."""
        assert self.zero
        return self.zero.step(lr)

    def close(self) -> None:
        """Undoes all changes to the stock model, and lets its memory go. The engine cannot be used after this."""
        if self.zero:
            self.zero.close()
        self.model.patches.__exit__()
        if self.resident:
            self.resident.keep_stock(self.model.adapted)

    def _most(self, count: int) -> int:
        return int(self.ranks.max([count])) if self.plan.is_sharded else count

    def _runs_vision_tower(self, images: Sequence[ImageFile]) -> bool:
        return bool(self.model.images and self._most(len(self.model.images.missing(images))))

    def forward_each(self, batches: Sequence[PackedBatch]) -> Iterator[tuple[PackedBatch, Tensor]]:
        """Yields each of this rank's micro-batches with its token log-probabilities. Idle ones hold no sequences."""
        self.model.eval()
        for batch in [*batches, *[pack([], "none")] * (self._most(len(batches)) - len(batches))]:
            if images := self.model.images:
                pixels = load_pixels(images.family, images.missing(batch.images), self._runs_vision_tower(batch.images))
                batch = replace(batch, pixels=pixels)
            batch = batch.to(self.ranks.device)
            yield batch, self.forward(batch)

    @torch.no_grad()
    def score(self, groups: Sequence[Sequence[TokenSequence]]) -> list[list[float]]:
        """Returns the log-probability of each reply in each group of sequences."""
        sizes = [size_of(group, self.sharing) for group in groups]
        parts = micro_batches(sizes, prefix_order(sizes), self.plan.micro_batch_tokens)
        batches = [pack([sequence for member in part for sequence in groups[member]], self.sharing) for part in parts]
        with explaining_out_of_memory(self.plan.advice):
            sums = [sequence_sums(logprobs, batch.cu_seqlens) for batch, logprobs in self.forward_each(batches)]
        values = (value for each in sums for value in each.tolist())
        scores = {member: [next(values) for _ in groups[member]] for part in parts for member in part}
        return [scores[member] for member in range(len(groups))]

    def rows_at_once(self, size: int | None) -> int:
        """Returns how many prompts to hand to one call of `generate`, the same number on every rank."""
        return 4 * (size or 32)

    def generate(self, prompts: Sequence[TokenSequence], decoding: Decoding, size: int | None) -> list[Generated]:
        """Returns a reply to each prompt. Prompts of like length go together, in batches of that size."""
        self.model.eval()
        size = size or 32
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
        replies: dict[int, Generated] = {}
        for start in range(0, self._most(len(prompts)), size):
            indices = order[start : start + size]
            batch = [prompts[index] for index in indices] or [IDLE]
            run_tower = self._runs_vision_tower(images_of(batch))
            with explaining_out_of_memory(f"a lower --generation-batch-size; {self.plan.advice}"):
                generated = self.model.generate(batch, decoding, run_tower, self.plan.is_sharded)
            replies.update(zip(indices, generated, strict=False))
        return [replies[index] for index in range(len(prompts))]

    @torch.no_grad()
    def cache_images(self, wanted: Sequence[ImageFile], workers: int, show_progress: bool = False) -> set[ImageFile]:
        """Encodes those that fit the cache, each on one rank and for all ranks. Returns them."""
        images, ranks = self.model.images, self.ranks
        if not images or not images.cache_bytes:
            return set()
        share = math.ceil(sum(map(images.family.image_length, wanted)) / ranks.count)
        fitting = images.that_fit(wanted, self.dtype)
        new = fitting
        if images.outlives_run:
            images.evict_last(fitting)
            missing_somewhere = set().union(*ranks.gather(images.missing(fitting)))
            new = [image for image in fitting if image in missing_somewhere]
        calls = images.in_calls(new, min(share, self.plan.micro_batch_tokens))
        if new:
            logger.info("encoding %d images once for the whole run", len(new))
        n_left = len(wanted) - len(fitting)
        if n_left:
            logger.warning("warning: %d more do not fit --image-cache-mb, and are encoded at each use", n_left)
        self.model.eval()
        own_calls = ranks.share(calls + [[]] * (-len(calls) % ranks.count))
        loads = prefetch(
            lambda call: load_pixels(images.family, call, self.plan.is_sharded), own_calls, workers, ranks.device
        )
        progress = tqdm(desc="encoding", total=len(new), unit="image", disable=not (show_progress and new))
        with closing(loads), progress:
            for pixels in loads:
                encoded = {}
                if pixels:
                    encoded = images.by_image(pixels, images.run_tower(self.model.stock, pixels, ranks.device).cpu())
                for features in ranks.gather({image: values.clone() for image, values in encoded.items()}):
                    images.keep(features, make_room=True)
                    progress.update(len(features))
        return images.cached() if images.outlives_run else set(fitting)

    def _parameters(self, with_frozen: bool = False) -> dict[str, nn.Parameter]:
        named = self.model.adapted.named_parameters()
        return {name: value for name, value in named if value.requires_grad or with_frozen}

    def weights(self, with_frozen: bool = False, moment: str | None = None) -> Tensors:
        """Returns the trained weights, or one of their AdamW moments, whole and in float32; on the first rank alone."""
        assert self.zero
        parameters = self._parameters(with_frozen)
        gathered = zip(parameters, self.zero.whole(list(parameters.values()), moment), strict=True)
        return {name: value.to("cpu", copy=True) for name, value in gathered if self.ranks.rank == 0}

    def moments(self) -> Tensors:
        """Returns both moments of each trained weight, as `weights` does, so that any number of ranks can resume."""
        return {f"{moment}/{name}": value for moment in MOMENTS for name, value in self.weights(moment=moment).items()}

    def restore(self, weights: Tensors, moments: Tensors, step: int) -> None:
        """Goes back to where `weights` and `moments` were taken, after `step` steps."""
        assert self.zero
        states = {
            value: {None: weights[name], **{moment: moments[f"{moment}/{name}"] for moment in MOMENTS}}
            for name, value in self._parameters().items()
        }
        self.zero.restore(states, step)
