"""What the packed path and shared rows have in common: a stock model that scores the replies of a `PackedBatch`."""

from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from torch import Tensor, nn

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import IDLE, Packer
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
