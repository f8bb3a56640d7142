"""The table of fast paths, and all that they change in a stock model.

Choosing, checking, timing and logging all read `FAST_PATHS`.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family
from raft_fast.model.attention import tower_attention, tree_attention, why_no_flash_attention
from raft_fast.model.layers import fuse_lora, use_liger, use_triton
from raft_fast.patches import Patches
from raft_kernels.backends import why_no_triton


@dataclass(frozen=True)
class Kernels:
    """The fast path of each part, by name. These defaults run anywhere."""

    attention: str = "sdpa"
    loss: str = "torch"
    layers: str = "stock"


class FastPath(NamedTuple):
    why_unavailable: Callable[[Family, torch.dtype, torch.device, bool], str | None]  # the last: the user named it
    switch_on: Callable[[Any, Family, Patches], None] = lambda *_: None  # a loss is an argument of the head instead


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


class _Opaque:
    """Hides a frozen dataclass from torch 2.11's compiler, which would compile again for each length of its tuples."""

    def __init__(self, batch: PackedBatch) -> None:
        vars(self).update(vars(batch))


def _compiled(layer: nn.Module) -> Any:
    """All layers share one compilation, in which the number of tokens is a variable. Attention stays outside it."""
    stock, compiled = layer.forward, torch.compile(layer.forward, dynamic=True)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():  # scoring is too short to repay a compilation of its own
            return stock(*arguments, **keywords)
        # Or a first length that happened to equal a width would be taken to equal it always.
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*arguments, **keywords | {"packed_batch": _Opaque(keywords["packed_batch"])})

    return forward


def _use_compiler(model: Any, family: Family, patches: Patches) -> None:
    for layer in layers_of(model.get_decoder()):
        patches.set(layer, "forward", _compiled(layer))


def register_tower_attention(backend: str) -> str | None:
    """Returns the name under which a vision tower finds that build of FlashAttention."""
    if backend == "sdpa":
        return None
    name = f"raft_fast_flash_tower_{backend}"  # transformers passes the windows to a name with "flash" in it
    AttentionInterface.register(name, partial(tower_attention, backend))
    return name


def _use_attention(backend: str, model: Any, family: Family, patches: Patches) -> None:
    AttentionInterface.register("raft_fast_tree", tree_attention)
    patches.set(model.get_decoder().config, "_attn_implementation", "raft_fast_tree")
    family.patch(model, patches, register_tower_attention(backend))


def _why_no_triton(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    return why_no_triton(device, may_interpret=is_named)


def _why_no_liger(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    if reason := why_no_triton(device):
        return reason
    try:
        importlib.import_module("liger_kernel.ops")
    except Exception as error:  # a release for another torch or Triton fails in many ways
        return f"it does not import: {type(error).__name__}: {error}"
    return None


def _flash(backend: str) -> FastPath:
    return FastPath(partial(why_no_flash_attention, backend), partial(_use_attention, backend))


def _on_layers(use: Callable[[Any, float, Patches], None]) -> Callable[[Any, Family, Patches], None]:
    return lambda model, family, patches: use(model.get_decoder(), family.norm_offset, patches)


def _runs_anywhere(*_: object) -> None:
    return None


# For each part, the likeliest to be the fastest comes first.
FAST_PATHS = {
    "attention": {
        **{name: _flash(name) for name in ("flash_attn_3", "flash_attn_4", "flash_attn", "torch_varlen")},
        "sdpa": FastPath(_runs_anywhere, partial(_use_attention, "sdpa")),
    },
    "loss": {"cublas": FastPath(_why_no_triton), "triton": FastPath(_why_no_triton), "torch": FastPath(_runs_anywhere)},
    "layers": {
        "compiled": FastPath(_runs_anywhere, _use_compiler),  # only with --compile
        "triton": FastPath(_why_no_triton, _on_layers(use_triton)),
        "liger": FastPath(_why_no_liger, _on_layers(use_liger)),
        "stock": FastPath(_runs_anywhere),
    },
}


def switch_on(model: Any, family: Family, kernels: Kernels, patches: Patches) -> None:
    """Patches the stock `model` to run a `PackedBatch` with those kernels."""
    fuse_lora(model.get_decoder(), patches)
    for part, name in vars(kernels).items():
        FAST_PATHS[part][name].switch_on(model, family, patches)


def recompute(layers: list[nn.Module], patches: Patches) -> None:
    """Activation checkpointing. transformers' own is for all layers or none, and would enclose the compilation."""
    for layer in layers:
        patches.set(layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False))
