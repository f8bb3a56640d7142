"""Estimates a step's memory from a model's sizes: what is always held, and what each packed token adds."""

from typing import Any

import torch
from torch import nn

from raft_fast.config import TrainConfig
from raft_fast.families.base import Family
from raft_fast.model import quantization
from raft_fast.model.fast_path import layers_of

# What a layer keeps for the backward pass, as a multiple of its projections' input and output widths.
_KEPT, _KEPT_FOR_DROPOUT = 1.5, 0.9
_PADDING = 4  # with shared rows, the padded batch has at most so many rows for each of the tree's
_RECURRENCE_BYTES = 48  # for each channel of its convolution: PyTorch's form of a recurrence keeps float32 chunks
_SCORE_BYTES = 20  # where the scores are written out: a few copies of each, some in float32
_STATE_BYTES = 20  # float32: the weight, two moments, the gradient and its copy in the step


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _widths(layer: nn.Module, n_experts: int) -> int:
    """Returns the inputs and outputs of the matrices that a token meets. A mixture stacks its experts' matrices."""
    convolutions = {module.weight for module in layer.modules() if isinstance(module, nn.Conv1d)}
    matrices = [each for each in layer.parameters() if each.ndim > 1 and each not in convolutions]
    return sum(sum(each.shape[-2:]) * (n_experts if each.ndim > 2 else 1) for each in matrices)


def _padded_row_bytes(layer: nn.Module, attention_width: int, hidden: int, size: int) -> int:
    """Returns what a layer keeps of a padded row: the residual stream, and q, k, v and their result or a recurrence."""
    channels = sum(module.out_channels for module in layer.modules() if isinstance(module, nn.Conv1d))
    return size * hidden + (_RECURRENCE_BYTES * channels if channels else 4 * size * attention_width)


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
        size, (vocabulary, hidden) = (dtype or model.dtype).itemsize, model.get_input_embeddings().weight.shape
        layers, text = layers_of(model.get_decoder()) or [model.get_decoder()], family.text_config
        self.is_full_fine_tuning, self.element_bytes, self.layers = config.full_fine_tuning, size, len(layers)
        self.parameters, self.layer_parameters = _count(model), max(map(_count, layers))
        self.embedding_parameters = vocabulary * hidden
        adapter = config.lora_rank * sum(_widths(layer, n_experts=0) for layer in layers)
        self.trained = self.parameters if config.full_fine_tuning else adapter

        self.is_quantized = quantization.is_quantized(config.quantize, family)
        quantized = quantization.layers_to_quantize(model, config.quantize, family)
        packed = [layer.weight.numel() for layer in quantized.values()]
        unpacked = self.parameters - sum(packed) + max(packed, default=0)  # one at a time is dequantised
        self.weight_bytes = size * unpacked + quantization.BYTES_A_WEIGHT * sum(packed)

        # The rest is for each token.
        n_experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        kept = _KEPT + _KEPT_FOR_DROPOUT * bool(config.lora_dropout)
        self.layer_bytes = size * kept * max(_widths(layer, n_experts) for layer in layers)
        self.checkpoint_bytes, self.other_bytes = size * hidden, 32 * hidden  # the latter for the loss
        heads = getattr(text, "num_attention_heads", None) or 1
        # Without FlashAttention, a token has a row of the mask, or of the scores, as long as its sequence.
        mask, scores = size * longest_sequence, _SCORE_BYTES * heads * longest_sequence
        if family.why_not_packed:
            width = heads * (getattr(text, "head_dim", None) or hidden // heads)
            row = sum(_padded_row_bytes(layer, width, hidden, size) for layer in layers) / len(layers)
            if model.get_decoder().config._attn_implementation == "eager":
                row += scores
            elif getattr(text, "sliding_window", None):  # otherwise, padding on the right needs no mask
                row += mask
            self.layer_bytes += _PADDING * row
            self.checkpoint_bytes *= _PADDING
        elif not has_flash and family.softcaps()[0]:
            self.other_bytes += scores  # recomputed, so one layer's at a time
        elif not has_flash:
            self.layer_bytes += mask

    def token_bytes(self, checkpointed: int) -> float:
        at_work = 2 if checkpointed else 1  # a recomputed layer, and the gradients within one
        layers = (self.layers - checkpointed + at_work) * self.layer_bytes
        return layers + checkpointed * self.checkpoint_bytes + self.other_bytes

    def fixed_bytes(self, offload: str, is_sharded: bool, n_ranks: int) -> float:
        weights = self.weight_bytes
        if is_sharded:
            gathered = max(self.embedding_parameters, self.layer_parameters) + self.layer_parameters
            weights = self.element_bytes * (gathered + (0 if offload == "all" else self.parameters / n_ranks))
        state = _STATE_BYTES * self.trained / n_ranks if offload == "none" else 0
        unsharded = 8 * self.embedding_parameters if self.is_full_fine_tuning else 16 * self.trained  # gradients
        return weights + state + unsharded
