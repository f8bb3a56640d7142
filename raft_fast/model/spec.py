"""What is found out about a loaded model by running it. Each is probed once, and never changes afterwards."""

from dataclasses import dataclass

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import IDLE
from raft_fast.config import Sharing


@dataclass(frozen=True)
class HeadSpec:
    """How the fused loss stands in for a model's head."""

    backend: str
    logit_scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    """How a model scores a batch. Only `sharing` varies for a packed model; `shared_rows.check` probes the others."""

    sharing: Sharing = "none"
    places_features: bool = True  # it takes encoded images in their placeholders; else it must be shown the pixels
    idle: TokenSequence = IDLE  # what a rank runs to keep step with the others

    # For shared rows alone. These defaults give the plain padded batch.
    shares_rows: bool = False  # projections and norms run on the prefix tree's rows
    shares_blocks: bool = False  # so do whole MLPs and mixtures of experts
    head: HeadSpec | None = None  # None for the model's own head


@dataclass(frozen=True)
class GenerationSpec:
    """How a model generates. These defaults hold for a packed model; any other is probed when it first generates."""

    takes_left_padding: bool = True  # masked tokens before a prompt change nothing
    selects_rows: bool = True  # its cache's rows can be repeated and dropped
    state_bytes: int = 0  # what its cache holds for a row however short, such as a recurrence's state
