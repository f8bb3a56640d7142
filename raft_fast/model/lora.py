"""Runs peft's LoRA layers through our fused products. The parameters, and so the saved adapter, stay peft's.

What those products cannot do exactly, such as a merged adapter or DoRA, goes through the layer's own forward pass.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora as peft_lora
from torch import Tensor, nn

from raft_fast.model.frozen import frozen_weights
from raft_fast.patches import Patches
from raft_kernels.fp8 import FP8Rows
from raft_kernels.lora import Lora, Projection, join_projection, lora_linears


class JoinedMatrices:
    """Keeps LoRA's matrices scaled, joined, padded and cast for all the micro-batches of a step, or tokens of a reply.

    After `start_accumulating`, gradients add up on the joined matrices, and reach the adapter only through
    `backward_into_adapter`. At other times the matrices are joined anew for each use.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] | None = None
        self._joined: list[Tensor] = []  # these have a graph back to the adapter
        self._leaves: list[Tensor] = []  # the same values, on which the micro-batches' graphs end

    def start_accumulating(self) -> None:
        if self._kept is None:
            self._kept = {}

    def get(self, key: Hashable, join: Callable[[], Any]) -> Any:
        """Returns what `join` gives: a `Projection`, an `MLP` or None."""
        if self._kept is None:
            return join()
        key = key, torch.is_grad_enabled()  # matrices that were joined without a graph must not serve for training
        if key not in self._kept:
            self._kept[key] = self._detached(join())
        return self._kept[key]

    def _detached(self, joined: Any) -> Any:
        if joined is None:
            return None
        leaves = tuple(matrix.detach().requires_grad_(matrix.requires_grad) for matrix in joined.matrices)
        self._joined += joined.matrices
        self._leaves += leaves
        return joined._replace(matrices=leaves)

    def backward_into_adapter(self) -> None:
        matrices = []
        gradients = []
        for matrix, leaf in zip(self._joined, self._leaves, strict=True):
            if leaf.grad is not None:
                matrices.append(matrix)
                gradients.append(leaf.grad)
        self._kept = None
        self._joined = []
        self._leaves = []
        if matrices:
            torch.autograd.backward(matrices, gradients)


def _is_lora(layer: nn.Module) -> bool:
    """peft's 4-bit layer is known by its name, since it exists only where bitsandbytes is installed."""
    kind = type(layer)
    return kind is peft_lora.Linear or (kind.__module__, kind.__name__) == ("peft.tuners.lora.bnb", "Linear4bit")


def base_of(layer: Any) -> Any:
    return layer.base_layer if _is_lora(layer) else layer


def _active_adapters(layer: Any) -> list[str]:
    if not _is_lora(layer) or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _dropout_of(layer: Any) -> nn.Module | None:
    """Returns the dropout on the adapter's input, if it drops anything now."""
    for name in _active_adapters(layer):
        dropout = layer.lora_dropout[name]
        if isinstance(dropout, nn.Dropout) and dropout.training:
            return dropout
    return None


def _lora_of(layer: Any) -> Lora | None:
    """Returns a linear layer's one plain adapter, which has rank 0 if there is none. Returns None for anything else."""
    if _is_lora(layer) and layer.merged:
        return None
    names = _active_adapters(layer)
    if not names:
        base = base_of(layer)
        empty = partial(torch.empty, device=base.weight.device)
        return Lora(empty(0, base.in_features), empty(base.out_features, 0))
    name = names[0]
    if len(names) > 1 or name in layer.lora_variant or layer.lora_bias[name]:
        return None
    return Lora(layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name])


def loras_of(layers: Sequence[Any]) -> list[Lora] | None:
    """Returns each linear layer's adapter, or None if they cannot be computed together."""
    loras = []
    for layer in layers:
        lora = _lora_of(layer)
        if lora is None:
            return None
        if len(layers) > 1 and _dropout_of(layer):  # dropout prevents fusing: each layer needs its own mask
            return None
        loras.append(lora)
    return loras


def _projection_of(layers: Sequence[Any], dtype: torch.dtype) -> Projection | None:
    weights = frozen_weights([base_of(layer) for layer in layers])
    if weights is None:
        return None
    loras = loras_of(layers)
    if loras is None:
        return None
    return join_projection(weights, loras, dtype)


def _fused(layers: tuple[Any, ...], x: Tensor, matrices: JoinedMatrices, x_fp8: FP8Rows | None) -> Sequence[Tensor]:
    """Returns each layer's output, or nothing if our products cannot compute them."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):  # our backward pass would not follow it
        return ()
    projection = matrices.get(layers, lambda: _projection_of(layers, x.dtype))
    if projection is None:
        return ()
    dropout = _dropout_of(layers[0])
    dropped = dropout(x) if dropout else None
    outputs = lora_linears(x, projection, dropped, x_fp8)
    if len(outputs) == len(layers):
        return outputs
    return outputs[0].split([layer.out_features for layer in layers], dim=-1)


def project(
    layers: tuple[Any, ...], x: Tensor, matrices: JoinedMatrices, x_fp8: FP8Rows | None = None
) -> Sequence[Tensor]:
    """Returns the outputs of linear layers that all read `x`. `x_fp8` is `x` in FP8, if the caller has that already."""
    return _fused(layers, x, matrices, x_fp8) or [layer(x) for layer in layers]


def fuse_lora(model: nn.Module, patches: Patches, matrices: JoinedMatrices | None = None) -> None:
    """Replaces the forward pass of each LoRA layer in the model."""
    joined = matrices or JoinedMatrices()

    def forward(layer: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if not arguments and not keywords:
            outputs = _fused((layer,), x, joined, None)
            if outputs:
                return outputs[0]
        return type(layer).forward(layer, x, *arguments, **keywords)

    for layer in model.modules():
        if _is_lora(layer):
            patches.set(layer, "forward", partial(forward, layer))
