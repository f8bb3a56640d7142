"""What the packed path and shared rows have in common: a stock model that scores the replies of a `PackedBatch`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import IDLE, PackedBatch, Packer
from raft_fast.config import Sharing
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.fast_path import Kernels
from raft_fast.model.lora import JoinedMatrices
from raft_fast.model.vision import ImageFeatures
from raft_fast.patches import Patches
from raft_kernels import token_logprobs


@dataclass(frozen=True)
class HeadSpec:
    """How the fused loss stands in for a model's head."""

    backend: str
    logit_scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    """How a model scores a batch. A packed model sets only `sharing`; for any other, the start probes all fields."""

    sharing: Sharing = "none"
    places_features: bool = True  # it takes encoded images in their placeholders; else it must be shown the pixels
    idle: TokenSequence = IDLE  # what a rank runs to keep step with the others

    # For shared rows alone. These defaults give the plain padded batch.
    shares_rows: bool = False  # projections and norms run on the prefix tree's rows
    shares_blocks: bool = False  # so do whole MLPs and mixtures of experts
    head: HeadSpec | None = None  # None for the model's own head


class FusedHead(nn.Module):
    """Shares the stock head's parameters, so that ZeRO-3 gathers them for the length of the fused call."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias

    def forward(self, hidden: Tensor, targets: Tensor, **options: Any) -> Tensor:
        return token_logprobs(hidden, self.weight, targets, bias=self.bias, **options)


def is_plain_head(head: nn.Module | None) -> bool:
    """Whether the head is one matrix product. The fused loss would skip an adapter or a hook on it."""
    if type(head) is not nn.Linear:
        return False
    return not (head._forward_hooks or head._forward_pre_hooks or head._backward_hooks)


def logprobs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the log-probabilities [N] of `targets` [N] under `logits` [N, V]."""
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def stock_model(model: Any) -> Any:
    """Returns the transformers model inside a `PeftModel`, or else the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _longrope(
    rotary: Callable[..., tuple[Tensor, Tensor]], limit: int, is_long: Tensor, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns cos and sin with the long frequencies where `is_long`. The stock module goes by its largest position."""
    short_cos, short_sin = rotary(x, position_ids.clamp(max=limit - 1))
    long_cos, long_sin = rotary(x, nn.functional.pad(position_ids, (0, 1), value=limit))
    return long_cos[:, :-1].where(is_long, short_cos), long_sin[:, :-1].where(is_long, short_sin)


class ScoringModel(nn.Module):
    """Its forward pass takes a `PackedBatch`, and returns the log-probabilities [N] of its targets in float32."""

    def __init__(self, adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int = 0) -> None:
        """`adapted` is a stock model or a `PeftModel`. All changes to it go through `patches`."""
        super().__init__()
        self.adapted: Any = adapted
        self.family = family
        self.kernels = kernels
        self.patches = Patches()
        self.lora_matrices = JoinedMatrices()
        self.spec = ModelSpec()
        self.head: nn.Module | None = None  # takes hidden states and targets; None if the model runs its own
        self.image_features: ImageFeatures | None = None
        if isinstance(family, VisionFamily):
            self.image_features = ImageFeatures(family, image_cache_bytes)

    @property
    def stock(self) -> Any:
        """The transformers model. An adapter's layers are inside it."""
        return stock_model(self.adapted)

    @property
    def images(self) -> ImageFeatures | None:
        """None for a text model, and for one that must be shown the pixels."""
        return self.image_features if self.spec.places_features else None

    @property
    def packer(self) -> Packer:
        """Makes this model's batches."""
        return Packer(self.spec.sharing, self.images.family if self.images else None)

    def follow(self, spec: ModelSpec) -> None:
        """Applies `spec` to all later forward passes."""
        self.spec = spec

    @contextmanager
    def longrope_by_sequence(self, batch: PackedBatch) -> Iterator[None]:
        """Within the block, each sequence has the frequencies that it would have alone."""
        limit = self.family.longrope_limit
        with Patches() as patches:
            if max(batch.key_lengths) >= limit:  # a sequence's last token is not run
                is_long = torch.tensor(batch.key_lengths)[:, None, None] >= limit
                if not batch.segments:  # packed, they all stand in one row
                    is_long = is_long.repeat_interleave(torch.tensor(batch.query_lengths), 0).transpose(0, 1)
                rotary = self.stock.get_decoder().rotary_emb
                by_sequence = partial(_longrope, rotary.forward, limit, is_long.to(batch.tokens.device))
                patches.set(rotary, "forward", by_sequence)
            yield
