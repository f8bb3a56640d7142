"""From settings to a checked model that is ready to run."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from raft_fast.config import ModelConfig
from raft_fast.data.example import Example
from raft_fast.errors import UserError
from raft_fast.models.loading import load_family, load_model, resolve_precision
from raft_fast.models.packed_model import PackedModel
from raft_fast.packing.attention import resolve_attention
from raft_fast.packing.sequences import SequenceEncoder
from raft_fast.running.ranks import Ranks
from raft_fast.running.runner import Runner
from raft_fast.running.startup_check import check_fast_path
from raft_kernels.backends import resolve_backend, triton_obstacle

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Runner)
Build = Callable[[], PackedModel]


def replicated(build: Build, config: ModelConfig, dtype: torch.dtype, ranks: Ranks) -> Runner:
    return Runner(build().to(ranks.device), config, ranks)


def start(
    kind: Callable[[Build, ModelConfig, torch.dtype, Ranks], Kind],
    config: ModelConfig,
    examples: Sequence[Example],
    ranks: Ranks,
) -> tuple[Kind, SequenceEncoder]:
    """Refuses rows that the model cannot take before it loads any weights."""
    family = load_family(config.model, config.max_image_tokens)
    encoder = SequenceEncoder(family, config.instruction, config.instruction_position == "before")
    encoder.check(examples)

    dtype = resolve_precision(config.precision, ranks.device)
    attention, obstacle = resolve_attention(config.attention, ranks.device, dtype)
    try:
        loss_backend = resolve_backend(config.loss_backend, ranks.device)
    except ValueError as error:
        raise UserError(f"--loss-backend: {error}") from None
    sharding = "" if kind is replicated else " with ZeRO-3"
    logger.info("model: %s in %s, on %d %s rank(s)%s", family.name, dtype, ranks.count, ranks.device.type, sharding)
    logger.info("attention: %s%s", attention, f" (a fallback: {obstacle})" if obstacle else "")
    obstacle = triton_obstacle(ranks.device) if config.loss_backend == "auto" and ranks.device.type == "cuda" else None
    logger.info("loss: fused, on %s%s", loss_backend, f" (a fallback: {obstacle})" if obstacle else "")
    logger.info("sharing: %s", config.sharing)

    def build() -> PackedModel:
        adapted = load_model(family, config, dtype)
        return PackedModel(adapted, family, attention, loss_backend, config.image_cache_mb * 2**20)

    runner = kind(build, config, dtype, ranks)
    if config.startup_check:
        check_fast_path(runner, encoder, examples, dtype)
    return runner, encoder
