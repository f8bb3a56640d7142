"""A stock model's frozen linear layers as `FrozenWeight`s, and the FP8 layer that takes a plain one's place."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raft_kernels.frozen import FP8Weight, FrozenWeight, NF4Weight, PlainWeight
from raft_kernels.lora import Projection, lora_linears


class Tolerance(NamedTuple):
    """How far two right passes may differ by rounding."""

    mean: float  # of the tokens' log-probabilities, in nats
    largest: float
    relative: float  # of hidden states or logits, relative to their norm


_TOLERANCES = {
    torch.float32: Tolerance(1e-3, 1e-2, 1e-4),
    torch.float16: Tolerance(0.03, 0.5, 1e-2),
    torch.bfloat16: Tolerance(0.15, 2.0, 5e-2),
}
_FP8_TOLERANCE = Tolerance(0.5, 5.0, 0.15)  # the least difference in an input can move its FP8 value by an eighth


class FP8Linear(nn.Linear):
    """A frozen layer that multiplies in FP8. It stays on the device where it was made.

    peft takes it for a linear layer. Its `weight` holds the bytes as uint8, which no cast of the model touches.
    """

    def __init__(self, frozen: FP8Weight, joined: FP8Weight) -> None:
        """`joined` holds all the layers that read this one's input, and `frozen` is this layer's slice of it."""
        out_features, in_features = frozen.values.shape
        super().__init__(in_features, out_features, bias=False, device="meta")
        self.weight = nn.Parameter(frozen.values.view(torch.uint8), requires_grad=False)
        self.bias = frozen.bias  # type: ignore[assignment]
        self.frozen = frozen
        self.joined = joined

    def forward(self, x: Tensor) -> Tensor:
        return lora_linears(x, Projection((self.frozen,)))[0]


def matrix_of(layer: Any) -> Tensor:
    """Returns an unquantised layer's weight as [out, in]. GPT-2's `Conv1D` stores the transpose."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def to_fp8(layers: Sequence[Any], device: torch.device) -> list[FP8Linear]:
    """Returns FP8 layers on `device` for plain ones that read one input. All or none of those have a bias."""
    matrices = [matrix_of(layer).to(device) for layer in layers]
    widths = [len(matrix) for matrix in matrices]
    bias = None
    if layers[0].bias is not None:
        bias = torch.cat([layer.bias.data.to(device) for layer in layers])
    joined = FP8Weight.of(torch.cat(matrices), bias)

    converted = []
    start = 0
    for width in widths:
        rows = slice(start, start + width)
        own_bias = None if bias is None else nn.Parameter(bias[rows], requires_grad=False)
        converted.append(FP8Linear(FP8Weight(joined.values[rows], joined.scale, own_bias), joined))
        start += width
    return converted


def fp8_weights(model: nn.Module) -> list[FP8Weight]:
    """Returns the model's FP8 weights: each layer's own, and the joined ones."""
    weights = []
    for module in model.modules():
        if isinstance(module, FP8Linear):
            weights += [module.frozen, module.joined]
    return list(dict.fromkeys(weights))


def keep_transposes(model: nn.Module, keep: bool) -> None:
    """Sets whether FP8 weights keep the transpose that the backward pass needs, or make it for each use."""
    for weight in fp8_weights(model):
        weight.keep_transpose(keep)


def tolerance_of(model: nn.Module, dtype: torch.dtype) -> Tolerance:
    """Returns the tolerance of the model's coarsest products. A float32 model's 4-bit layers may run in 16 bits."""
    module: Any
    for module in model.modules():
        if isinstance(module, FP8Linear):
            return _FP8_TOLERANCE
        if is_4bit(module) and module.compute_dtype in (torch.float16, torch.bfloat16):
            return _TOLERANCES[module.compute_dtype]
    return _TOLERANCES[dtype]


def is_4bit(layer: nn.Module) -> bool:
    """The class is known by its name, since it exists only where bitsandbytes is installed."""
    return type(layer).__name__ == "Linear4bit" and isinstance(layer, nn.Linear)


def _frozen_weight(layer: Any) -> FrozenWeight | None:
    if any(parameter.requires_grad for parameter in layer.parameters()):
        return None
    if isinstance(layer, FP8Linear):
        return layer.frozen
    if is_4bit(layer):
        return NF4Weight(layer)
    if type(layer) is nn.Linear:
        return PlainWeight(layer.weight, layer.bias, layer.out_features)
    return None


def frozen_weights(layers: Sequence[Any]) -> list[FrozenWeight] | None:
    """Returns the weights of layers that read one input: one for each, or one for all if they were joined in FP8.

    Returns None if a layer trains, or is more than a matrix product.
    """
    weights = []
    for layer in layers:
        weight = _frozen_weight(layer)
        if weight is None:
            return None
        weights.append(weight)
    if all(isinstance(layer, FP8Linear) and layer.joined is layers[0].joined for layer in layers):
        width = sum(layer.out_features for layer in layers)
        if width == layers[0].joined.out_features:
            return [layers[0].joined]
    return weights


def _dequantized_matrix(layer: Any) -> Tensor:
    """Returns a quantised layer's weight [out, in] in float32."""
    if isinstance(layer, FP8Linear):
        return layer.frozen.values.float() * layer.frozen.scale
    from bitsandbytes.functional import dequantize_4bit

    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    return dequantize_4bit(layer.weight.data, state)


def dequantized(model: nn.Module) -> Any:
    """Returns a float32 copy of a model, with or without an adapter, in which plain layers replace quantised ones."""
    replacements: dict[int, Any] = {}
    layer: Any
    for layer in model.modules():
        if is_4bit(layer) or isinstance(layer, FP8Linear):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(_dequantized_matrix(layer), requires_grad=False)
            plain.bias = copy.deepcopy(layer.bias)
            replacements[id(layer)] = plain
    copied = copy.deepcopy(model, replacements)
    return nn.Module.float(copied)  # transformers' own method refuses a model that it quantised
