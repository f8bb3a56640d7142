"""The kernels that each part of a packed model can run on, and how each is patched into a stock model.

Choosing, checking and logging all read the table `FAST_PATHS`.
"""

import importlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from raft_fast.families.base import Family
from raft_fast.model.attention import tree_attention, vision_attention, why_no_flash_attention
from raft_fast.model.block_attention import encoder_attention, why_no_blocks
from raft_fast.model.decoder import CompiledOps, LigerOps, TorchOps, TritonOps, replace_layers
from raft_fast.model.lora import JoinedMatrices, fuse_lora
from raft_fast.patches import Patches
from raft_kernels.backends import why_no_triton


@dataclass(frozen=True)
class Kernels:
    """The fast path of each part, by name. These defaults run anywhere."""

    attention: str = "sdpa"
    loss: str = "torch"
    layers: str = "stock"


class FastPath(NamedTuple):
    # Takes the family, the dtype, the device, and whether the user named this path. Returns None if it can run.
    why_unavailable: Callable[[Family, torch.dtype, torch.device, bool], str | None]
    # Patches the stock model. A loss has nothing to patch, since it is an argument of the head.
    switch_on: Callable[[Any, Family, Patches, JoinedMatrices], None] | None = None


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the transformer layers in a model."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _use_layer(ops: type[TorchOps], model: Any, family: Family, patches: Patches, matrices: JoinedMatrices) -> None:
    replace_layers(model.get_decoder(), family, ops(family.norm_offset), matrices, patches)


def register_vision_attention(backend: str) -> str | None:
    """Returns the name under which a vision encoder finds that build of FlashAttention, or None for SDPA."""
    if backend in ("sdpa", "blocks"):
        return None
    name = f"raft_fast_flash_vision_{backend}"  # transformers passes the windows only to a name with "flash" in it
    AttentionInterface.register(name, partial(vision_attention, backend))
    return name


def _use_attention(backend: str, model: Any, family: Family, patches: Patches, matrices: JoinedMatrices) -> None:
    AttentionInterface.register("raft_fast_tree", tree_attention)
    patches.set(model.get_decoder().config, "_attn_implementation", "raft_fast_tree")
    family.patch(model, patches, register_vision_attention(backend))


def _use_blocks(model: Any, family: Family, patches: Patches, matrices: JoinedMatrices) -> None:
    _use_attention("blocks", model, family, patches, matrices)
    vision_config = getattr(model.config, "vision_config", None)
    if vision_config and vision_config._attn_implementation == "sdpa":
        AttentionInterface.register("raft_fast_blocks", encoder_attention)
        AttentionMaskInterface.register("raft_fast_blocks", sdpa_mask)
        patches.set(vision_config, "_attn_implementation", "raft_fast_blocks")


def _why_no_triton(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    return why_no_triton(device, may_interpret=is_named)


def _why_not_our_layer(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    if not family.layer_classes and not is_named:
        return "the model's family names no layer class that we may replace"
    return None


def _why_no_triton_layers(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    return _why_not_our_layer(family, dtype, device, is_named) or why_no_triton(device, may_interpret=is_named)


def _why_no_liger(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    reason = why_no_triton(device) or _why_no_triton_layers(family, dtype, device, is_named)
    if reason:
        return reason
    try:
        importlib.import_module("liger_kernel.ops")
    except Exception as error:  # a release for another torch or Triton fails in many ways
        return f"it does not import: {type(error).__name__}: {error}"
    return None


def _why_no_compiler(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    compiler = os.environ.get("CXX", "g++")  # as torch.compile finds it
    if device.type == "cpu" and not shutil.which(compiler):
        return f"there is no C++ compiler, {compiler}"
    return _why_not_our_layer(family, dtype, device, is_named)


def _flash(backend: str) -> FastPath:
    return FastPath(partial(why_no_flash_attention, backend), partial(_use_attention, backend))


def _runs_anywhere(*_: object) -> None:
    return None


# For each part, the likeliest to be the fastest comes first.
FAST_PATHS = {
    "attention": {
        "flash_attn_3": _flash("flash_attn_3"),
        "flash_attn_4": _flash("flash_attn_4"),
        "flash_attn": _flash("flash_attn"),
        "torch_varlen": _flash("torch_varlen"),
        "blocks": FastPath(why_no_blocks, _use_blocks),
        "sdpa": FastPath(_runs_anywhere, partial(_use_attention, "sdpa")),
    },
    "loss": {
        "cublas": FastPath(_why_no_triton),
        "triton": FastPath(_why_no_triton),
        "torch": FastPath(_runs_anywhere),
    },
    "layers": {
        "triton": FastPath(_why_no_triton_layers, partial(_use_layer, TritonOps)),
        "liger": FastPath(_why_no_liger, partial(_use_layer, LigerOps)),
        "compiled": FastPath(_why_no_compiler, partial(_use_layer, CompiledOps)),
        "torch": FastPath(_why_not_our_layer, partial(_use_layer, TorchOps)),
        "stock": FastPath(_runs_anywhere),
    },
}


def switch_on(model: Any, family: Family, kernels: Kernels, patches: Patches, matrices: JoinedMatrices) -> None:
    """Patches the stock `model` to run a `PackedBatch` with those kernels."""
    fuse_lora(model.get_decoder(), patches, matrices)
    for part, name in vars(kernels).items():
        path = FAST_PATHS[part][name]
        if path.switch_on:
            path.switch_on(model, family, patches, matrices)


def recompute(layers: list[nn.Module], patches: Patches) -> None:
    """Puts those layers under gradient checkpointing. transformers' own is for all layers or none."""
    for layer in layers:
        patches.set(layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False))
