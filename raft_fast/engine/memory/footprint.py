"""Estimates a step's memory from a model's sizes: what is always held, and what each packed token adds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from raft_fast.config import ModelConfig, TrainConfig, TuningConfig
from raft_fast.families.base import Family
from raft_fast.model import quantization
from raft_fast.model.fast_path import layers_of

# What a layer keeps for the backward pass, as a multiple of its projections' input and output widths.
_KEPT = 1.5
_KEPT_FOR_DROPOUT = 0.9
_PADDING = 4  # with shared rows, the padded batch has at most so many rows for each of the tree's
_RECURRENCE_BYTES = 48  # for each channel of its convolution: PyTorch's form of a recurrence keeps float32 chunks
_SCORE_BYTES = 20  # where attention scores are written out: a few copies of each, some in float32
_LOSS_BYTES = 32  # for each element of a token's hidden state
_STATE_BYTES = 20  # float32: the weight, two moments, the gradient and its copy in the step
_4BIT_BYTES = 0.5 + 4 / 64  # a weight, and a float32 scale for each block of 64
_FP8_BYTES = 1


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _convolutions(layer: nn.Module) -> list[nn.Conv1d]:
    return [module for module in layer.modules() if isinstance(module, nn.Conv1d)]


def _widths(layer: nn.Module, n_experts: int) -> int:
    """Returns the summed input and output widths of the matrices that a token meets, in so many of any experts."""
    convolutions = {module.weight for module in _convolutions(layer)}
    total = 0
    for matrix in layer.parameters():
        if matrix.ndim == 2:
            total += sum(matrix.shape)
        elif matrix.ndim > 2 and matrix not in convolutions:  # a mixture stacks its experts' matrices
            total += sum(matrix.shape[-2:]) * n_experts
    return total


def _padded_row_bytes(layers: Sequence[nn.Module], attention_width: int, hidden: int, element_bytes: int) -> float:
    """Returns what a layer keeps of a padded row, on average: the residual stream, and attention or a recurrence."""
    total = 0
    for layer in layers:
        channels = sum(module.out_channels for module in _convolutions(layer))
        if channels:
            total += _RECURRENCE_BYTES * channels
        else:
            total += 4 * element_bytes * attention_width  # q, k, v and their result
    return element_bytes * hidden + total / len(layers)


class Footprint:
    def __init__(
        self,
        model: Any,
        family: Family,
        config: TrainConfig,
        dtype: torch.dtype | None = None,
        longest_sequence: int = 0,
        has_flash: bool = False,
    ) -> None:
        """`model` is the stock one, unquantised, and may be on the meta device. `dtype` is by default its own."""
        layers = layers_of(model.get_decoder()) or [model.get_decoder()]
        self.element_bytes = (dtype or model.dtype).itemsize
        self.layers = len(layers)
        self.parameters = _count(model)
        self.layer_parameters = max(map(_count, layers))
        self.embedding_parameters = model.get_input_embeddings().weight.numel()
        self.is_full_fine_tuning = config.full_fine_tuning
        self.trained = self.parameters
        if not config.full_fine_tuning:
            self.trained = config.lora_rank * sum(_widths(layer, n_experts=0) for layer in layers)
        self._count_weights(model, family, config)
        self._count_activations(model, family, config, layers)
        self._count_attention(model, family, layers, longest_sequence, has_flash)

    def _count_weights(self, model: Any, family: Family, config: ModelConfig) -> None:
        self.is_quantized = quantization.is_quantized(config.quantize, family)
        layers = quantization.layers_to_quantize(model, config.quantize, family)
        sizes = [layer.weight.numel() for layer in layers.values()]
        is_fp8 = config.quantize == "fp8"
        quantized_bytes = sum(sizes) * (_FP8_BYTES if is_fp8 else _4BIT_BYTES)
        plain = self.parameters - sum(sizes) + max(sizes, default=0)  # one at a time is dequantised or transposed
        self.weight_bytes = self.element_bytes * plain + quantized_bytes
        self.transpose_bytes = quantized_bytes if is_fp8 else 0  # if FP8's backward pass keeps them all

    def _count_activations(self, model: Any, family: Family, config: TuningConfig, layers: list[nn.Module]) -> None:
        """Sets the bytes for each token: in a layer, in a checkpointed layer, and outside the layers."""
        text = family.text_config
        hidden = model.get_input_embeddings().weight.shape[1]
        n_experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        kept = _KEPT
        if config.lora_dropout:
            kept += _KEPT_FOR_DROPOUT
        self.layer_bytes = self.element_bytes * kept * max(_widths(layer, n_experts) for layer in layers)
        self.checkpoint_bytes = self.element_bytes * hidden
        self.other_bytes = _LOSS_BYTES * hidden

    def _count_attention(
        self, model: Any, family: Family, layers: list[nn.Module], longest_sequence: int, has_flash: bool
    ) -> None:
        """Without FlashAttention, a token has a row of the mask, or of the scores, as long as its sequence."""
        text = family.text_config
        hidden = model.get_input_embeddings().weight.shape[1]
        heads = family.size("num_attention_heads", 1)
        mask_bytes = self.element_bytes * longest_sequence
        score_bytes = _SCORE_BYTES * heads * longest_sequence
        attention_softcap, _ = family.softcaps()
        if family.why_not_packed:
            head_size = family.size("head_dim", hidden // heads)
            row_bytes = _padded_row_bytes(layers, heads * head_size, hidden, self.element_bytes)
            if model.get_decoder().config._attn_implementation == "eager":
                row_bytes += score_bytes
            elif getattr(text, "sliding_window", None):  # without a window, padding on the right needs no mask
                row_bytes += mask_bytes
            self.layer_bytes += _PADDING * row_bytes
            self.checkpoint_bytes *= _PADDING
        elif not has_flash and attention_softcap:
            self.other_bytes += score_bytes  # checkpointed, so one layer's at a time
        elif not has_flash:
            self.layer_bytes += mask_bytes

    def token_bytes(self, checkpointed: int) -> float:
        """Returns the bytes for each token of a micro-batch, with so many layers under gradient checkpointing."""
        whole_layers = self.layers - checkpointed + 1  # one more for the gradients within a layer
        if checkpointed:
            whole_layers += 1  # the one that is being recomputed
        return whole_layers * self.layer_bytes + checkpointed * self.checkpoint_bytes + self.other_bytes

    def fixed_bytes(self, offload: str, is_sharded: bool, n_ranks: int) -> float:
        """Returns the bytes of a rank's weights, optimizer state and gradients."""
        weights = self.weight_bytes
        if is_sharded:
            gathered = max(self.embedding_parameters, self.layer_parameters) + self.layer_parameters
            own_shard = 0 if offload == "all" else self.parameters / n_ranks
            weights = self.element_bytes * (gathered + own_shard)
        state = _STATE_BYTES * self.trained / n_ranks if offload == "none" else 0
        whole_gradients = 8 * self.embedding_parameters if self.is_full_fine_tuning else 16 * self.trained
        return weights + state + whole_gradients
