"""What the packed path and shared rows have in common: a stock model that scores the replies of a `PackedBatch`."""

from collections.abc import Sequence
from typing import Any

from peft import PeftModel
from torch import Tensor, nn

from raft_fast.batch.tokenize import Decoding, TokenSequence
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.fast_path import Kernels
from raft_fast.model.generate import Generated, features_of, generate
from raft_fast.model.vision import ImageFeatures
from raft_fast.patches import Patches
from raft_kernels import token_logprobs


class FusedHead(nn.Module):
    """Shares the stock head's parameters, so that ZeRO-3 gathers them for the length of the fused call."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, hidden: Tensor, targets: Tensor, **options: Any) -> Tensor:
        return token_logprobs(hidden, self.weight, targets, bias=self.bias, **options)


def is_plain_head(head: nn.Module | None) -> bool:
    """Whether it is one matrix product. The fused loss would pass over an adapter or a hook."""
    return type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks or head._backward_hooks)


def logprobs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """[N, V] and [N] -> [N]."""
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


class ScoringModel(nn.Module):
    """Its forward pass takes a `PackedBatch`, and returns the log-probabilities [N] of its targets in float32."""

    def __init__(self, adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int = 0) -> None:
        """`adapted` is a stock model or a `PeftModel`. All changes to it go through `patches`."""
        super().__init__()
        self.adapted: Any = adapted
        self.family, self.kernels = family, kernels
        self.images = ImageFeatures(family, image_cache_bytes) if isinstance(family, VisionFamily) else None
        self.patches = Patches()

    @property
    def stock(self) -> Any:
        return self.adapted.get_base_model() if isinstance(self.adapted, PeftModel) else self.adapted

    def generate(
        self, prompts: Sequence[TokenSequence], decoding: Decoding, run_vision_tower: bool, ranks_in_lockstep: bool
    ) -> list[Generated]:
        features = features_of(self.stock, self.images, prompts, run_vision_tower)
        with self.patches.lifted():
            return generate(self.stock, self.family, prompts, features, decoding, ranks_in_lockstep)
