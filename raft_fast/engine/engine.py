"""A model on each rank: forward and backward passes, scores, generation, and its trained state."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from raft_fast.batch.balance import micro_batches, prefix_order, size_of
from raft_fast.batch.images import ImageFile
from raft_fast.batch.loader import prefetch
from raft_fast.batch.tokenize import Decoding, TokenSequence
from raft_fast.batch.tree import PackedBatch, load_pixels, pack
from raft_fast.config import Sharing
from raft_fast.engine.memory.plan import MemoryPlan, device_bytes, explaining_out_of_memory, host_bytes
from raft_fast.engine.ranks import Ranks, release_memory
from raft_fast.engine.resident import ResidentModel
from raft_fast.engine.zero import MOMENTS, FlatAdapter, ZeroModel
from raft_fast.errors import UserError
from raft_fast.model.fast_path import layers_of, recompute
from raft_fast.model.frozen import keep_transposes
from raft_fast.model.generate import LIMITS, Generated, Generator
from raft_fast.model.scoring import ModelSpec, ScoringModel
from raft_fast.model.vision import Features, ImageFeatures
from raft_fast.progress import ProgressBar
from raft_kernels.sequences_torch import sequence_sums

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 100  # steps. Each doubling may cost one repeated step


class LossScale:
    """The factor on the loss: 1 unless the run is in float16. All ranks see the same overflows, so theirs agree.

    float16's smallest number is 6e-8, and the reasoning term's gradients lie below that. A step whose gradient
    overflows is taken again at half the scale, so no batch is lost and the schedule holds.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_on = dtype == torch.float16
        self.value = FIRST_SCALE if self.is_on else 1.0

    def halve(self) -> bool:
        """Halves the scale after an overflow. Returns False if it is already 1: the overflow then has another cause."""
        if self.value <= 1:
            return False
        self.value /= 2
        return True

    def after_step(self, step: int) -> None:
        """Doubles the scale at fixed step numbers. It needs no counter, so a checkpoint stores only the value."""
        if self.is_on and step % _GROWTH_INTERVAL == 0:
            self.value = min(2 * self.value, _LARGEST_SCALE)


def free_bytes_beside(model: Any) -> float:
    """Returns the memory that generation may use, on the fullest of the devices that hold a loaded model."""
    if model.device.type != "cuda":  # half of the rest, since a CPU that runs out of memory ends the process
        return (host_bytes() - model.get_memory_footprint()) / 2
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    return min(map(device_bytes, devices))


@dataclass
class Engine:
    """All ranks must call every method in the same order.

    If the model is sharded they must also call its modules equally often. So a rank with fewer batches than the others
    runs idle ones after its own, and a rank with no new image runs the vision encoder whenever another must.
    """

    model: ScoringModel
    zero: ZeroModel | FlatAdapter | None  # None for inference with whole weights
    plan: MemoryPlan
    ranks: Ranks
    dtype: torch.dtype  # of the frozen weights
    resident: ResidentModel | None = None  # gets the stock model back

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def sharing(self) -> Sharing:
        return self.model.spec.sharing

    @cached_property
    def loss_scale(self) -> LossScale:
        return LossScale(self.dtype)

    def close(self) -> None:
        """Undoes all changes to the stock model, and lets its memory go. The engine cannot be used after this."""
        if self.zero:
            self.zero.close()
        self.model.patches.__exit__()
        if self.resident:
            self.resident.keep_stock(self.model.adapted)

    # Training

    def forward(self, batch: PackedBatch, is_last: bool = True) -> Tensor:
        """Returns the targets' log-probabilities [N]. `is_last` marks the last micro-batch of a step."""
        if self.zero:
            return self.zero.forward(batch, is_last=is_last)
        return self.model(batch)

    def backward(self, loss: Tensor) -> None:
        assert self.zero
        self.zero.backward(loss, self.loss_scale.value)

    def step(self, lr: float) -> float | None:
        """Clips and applies the gradient. Returns its norm, or None if it was not finite and nothing was applied."""
        assert self.zero
        with explaining_out_of_memory(self.plan.advice):  # half an update cannot be taken again
            return self.zero.step(lr)

    def restart_step(self, smaller: MemoryPlan) -> None:
        """Discards what a step that ran out of memory has accumulated, and goes over to the `smaller` plan."""
        assert self.zero
        stock = self.model.stock
        keep_transposes(stock, smaller.keeps_transposes)
        layers = layers_of(stock.get_decoder())
        recompute(layers[self.plan.checkpointed_layers : smaller.checkpointed_layers], self.model.patches)
        self.plan = smaller
        release_memory()
        self.zero.discard_gradient()

    # Scoring and generation

    def most(self, count: int) -> int:
        """Returns the largest of the ranks' counts if they must keep step, and else this rank's own."""
        if self.plan.is_sharded:
            return int(self.ranks.max([count]))
        return count

    def forward_each(self, batches: Sequence[PackedBatch]) -> Iterator[tuple[PackedBatch, Tensor]]:
        """Yields each of this rank's micro-batches with its token log-probabilities. Idle ones hold no sequences."""
        self.model.eval()
        images = self.model.images
        idle_batches = [pack([], "none")] * (self.most(len(batches)) - len(batches))
        for batch in [*batches, *idle_batches]:
            if images:
                missing = images.missing(batch.images)
                must_encode = self.most(len(missing)) > 0
                batch = replace(batch, pixels=load_pixels(images.family, missing, must_encode))
            batch = batch.to(self.ranks.device)
            yield batch, self.forward(batch)

    @torch.no_grad()
    def score(self, groups: Sequence[Sequence[TokenSequence]]) -> list[list[float]]:
        """Returns the log-probability of each reply in each group of sequences."""
        sizes = [size_of(group, self.sharing) for group in groups]
        parts = micro_batches(sizes, prefix_order(sizes), self.plan.micro_batch_tokens)
        batches = []
        owners = []  # for each sequence in the batches, its group
        for members in parts:
            sequences: list[TokenSequence] = []
            for member in members:
                sequences += groups[member]
                owners += [member] * len(groups[member])
            self._check_context(sequences)
            batches.append(pack(sequences, self.sharing))

        with explaining_out_of_memory(self.plan.advice):
            sums = [sequence_sums(logprobs, batch.cu_seqlens) for batch, logprobs in self.forward_each(batches)]
        values = torch.cat(sums).tolist() if sums else []
        scores: list[list[float]] = [[] for _ in groups]
        for owner, value in zip(owners, values, strict=True):
            scores[owner].append(value)
        return scores

    def _check_context(self, sequences: Sequence[TokenSequence]) -> None:
        limit = self.model.family.context_length
        for sequence in sequences:
            if len(sequence.tokens) > limit:
                raise UserError(f"a sequence of {len(sequence.tokens)} tokens does not fit the context of {limit}")

    @cached_property
    def _generator(self) -> Generator:
        model = self.model
        most = self.most if self.plan.is_sharded else None
        free_bytes = partial(free_bytes_beside, model.stock)
        return Generator(model.stock, model.family, free_bytes, model.images, model.patches, most)

    def rows_at_once(self, size: int | None) -> int:
        """Returns how many prompts to hand to one call of `generate`, the same number on every rank."""
        if size is None:
            return LIMITS[self.ranks.device.type].most_rows
        return 4 * size  # several batches, so that prompts of like length can go together

    def generate(self, prompts: Sequence[TokenSequence], decoding: Decoding, size: int | None) -> list[Generated]:
        """Returns a reply to each prompt. A batch has at most `size`, by default as many as fit in free memory."""
        self.model.eval()
        with explaining_out_of_memory(f"a lower --generation-batch-size or --max-new-tokens; {self.plan.advice}"):
            replies = dict(self._generator.generate(prompts, decoding, size, idle=self.spec.idle))
        return [replies[index] for index in range(len(prompts))]

    # Images

    @torch.no_grad()
    def cache_images(self, wanted: Sequence[ImageFile], workers: int, show_progress: bool = False) -> set[ImageFile]:
        """Encodes those that fit the cache, each on one rank and for all ranks.

        Returns the images that training can count on finding in the cache.
        """
        images = self.model.images
        if not images or not images.cache_bytes:
            return set()
        fitting = images.that_fit(wanted, self.dtype)
        n_left = len(wanted) - len(fitting)
        if n_left:
            logger.warning("warning: %d images do not fit --image-cache-mb, and are encoded at each use", n_left)
        if not images.outlives_run:
            # Also those that are cached already, so that the features are the same after a resume.
            self._encode_for_all(images, fitting, workers, show_progress)
            return set(fitting)
        images.evict_last(fitting)
        missing_on_some_rank = set().union(*self.ranks.gather(images.missing(fitting)))
        new = [image for image in fitting if image in missing_on_some_rank]
        self._encode_for_all(images, new, workers, show_progress)
        return images.cached()

    def _encode_for_all(
        self, images: ImageFeatures, new: Sequence[ImageFile], workers: int, show_progress: bool
    ) -> None:
        if not new:
            return
        logger.info("encoding %d images once for the whole run", len(new))
        ranks = self.ranks
        tokens_a_rank = math.ceil(sum(map(images.family.image_length, new)) / ranks.count)
        calls = images.in_calls(new, min(tokens_a_rank, self.plan.micro_batch_tokens))
        calls += [[]] * (-len(calls) % ranks.count)  # every rank takes part in every exchange
        self.model.eval()
        load = partial(load_pixels, images.family, even_if_none=self.plan.is_sharded)
        loads = prefetch(load, ranks.share(calls), workers, ranks.device)
        progress = ProgressBar(desc="encoding", total=len(new), unit="image", disable=not show_progress)
        with closing(loads), progress:
            for pixels in loads:
                own: Features = {}
                if pixels:
                    encoded = images.run_encoder(self.model.stock, pixels, ranks.device).cpu()
                    for image, features in images.by_image(pixels, encoded).items():
                        own[image] = features.clone()  # a view would be sent with all of `encoded`
                for of_rank in ranks.gather(own):
                    images.keep(of_rank, make_room=True)
                    progress.update(len(of_rank))

    # The trained state

    def _parameters(self, with_frozen: bool = False) -> dict[str, nn.Parameter]:
        named = self.model.adapted.named_parameters()
        return {name: value for name, value in named if value.requires_grad or with_frozen}

    def weights(self, with_frozen: bool = False, moment: str | None = None) -> Tensors:
        """Returns the trained weights, or one of their AdamW moments, whole and in float32; on the first rank alone."""
        assert self.zero
        parameters = self._parameters(with_frozen)
        gathered = self.zero.whole(list(parameters.values()), moment)
        weights = {}
        for name, value in zip(parameters, gathered, strict=True):  # every rank takes part in gathering each
            if self.ranks.rank == 0:
                weights[name] = value.to("cpu", copy=True)
        return weights

    def moments(self) -> Tensors:
        """Returns both moments of each trained weight, as `weights` does, so that any number of ranks can resume."""
        moments = {}
        for moment in MOMENTS:
            for name, value in self.weights(moment=moment).items():
                moments[f"{moment}/{name}"] = value
        return moments

    def restore(self, weights: Tensors, moments: Tensors, step: int) -> None:
        """Goes back to where `weights` and `moments` were taken, after `step` steps."""
        assert self.zero
        states: dict[nn.Parameter, dict[str | None, Tensor]] = {}
        for name, parameter in self._parameters().items():
            states[parameter] = {None: weights[name]}
            for moment in MOMENTS:
                states[parameter][moment] = moments[f"{moment}/{name}"]
        self.zero.restore(states, step)
