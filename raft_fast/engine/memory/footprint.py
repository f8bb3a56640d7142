"""Estimates a step's memory from a model's sizes: what is always held, and what each packed token adds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from raft_fast.batch.balance import MOST_PADDING
from raft_fast.config import ModelConfig, TrainConfig
from raft_fast.families.base import Family
from raft_fast.model import quantization
from raft_fast.model.block_attention import MOST_KEPT_KEYS
from raft_fast.model.fast_path import Kernels, layers_of
from raft_kernels.lora import MOST_MLP_RANKS

# The activations that an unknown layer saves, as a multiple of its projections' input and output widths.
_KEPT = 1.5
_KEPT_FOR_DROPOUT = 0.9
_RECURRENCE_BYTES = 48  # for each channel of its convolution: PyTorch's form of a recurrence keeps float32 chunks
_SCORE_BYTES = 20  # where attention scores are written out: a few copies of each, some in float32
_LOSS_BYTES = 16  # for each element of a token's hidden state
# By ZeRO's stage, in float32: the weight, two moments and the gradient, and copies of the gradient in the step.
_STATE_BYTES = {3: 18, 2: 24}
_4BIT_BYTES = 0.5 + 4 / 64  # a weight, and a float32 scale for each block of 64
_FP8_BYTES = 1


class Lengths(NamedTuple):
    """Of a run's examples, in packed tokens."""

    longest: int
    shortest: int  # without what it shares with another example
    longest_sequence: int
    keys_a_token: float  # attention has a copy of a prefix's keys for each branch
    image_share: float  # of an example's tokens, at most


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _convolutions(layer: nn.Module) -> list[nn.Conv1d]:
    return [module for module in layer.modules() if isinstance(module, nn.Conv1d)]


def _widths(layer: nn.Module, n_experts: int = 0) -> int:
    """Returns the summed input and output widths of the layer's matrices, counting `n_experts` of any experts."""
    convolutions = {module.weight for module in _convolutions(layer)}
    total = 0
    for matrix in layer.parameters():
        if matrix.ndim == 2:
            total += sum(matrix.shape)
        elif matrix.ndim > 2 and matrix not in convolutions:  # a mixture stacks its experts' matrices
            total += sum(matrix.shape[-2:]) * n_experts
    return total


def _is_known(layer: Any, family: Family) -> bool:
    """Whether the layer is norm, attention, norm and one gated MLP."""
    return type(layer).__name__ in family.layer_classes and hasattr(layer.mlp, "down_proj")


def _known_layer_bytes(
    layer: Any, family: Family, config: TrainConfig, kernels: Kernels, element_bytes: int, keys_a_token: float
) -> float:
    """Returns what such a layer keeps of a token for the backward pass, counted tensor by tensor."""
    hidden, inner = layer.mlp.down_proj.weight.shape
    queries = layer.self_attn.o_proj.in_features
    keys = layer.self_attn.head_dim * family.text_config.num_key_value_heads
    is_ours = kernels.layers != "stock"

    normed = (4 if family.norms_outputs else 2) * hidden
    if hasattr(layer.self_attn, "q_norm"):
        normed += queries + keys
    norm_bytes = normed * (element_bytes if is_ours else 4)  # a stock norm keeps its input in float32
    if config.full_fine_tuning and not is_ours:
        norm_bytes += 4 * normed

    widths: float = 2 * hidden + 2 * queries  # the projections' inputs, the queries and attention's output
    if _has_flash_attention(kernels):
        widths += 2 * keys * keys_a_token
    else:  # keys and values are repeated for each head, and the segments' outputs are joined
        widths += 2 * queries * keys_a_token + queries

    widths += 2 * inner  # gate and up
    fuses_swiglu = kernels.layers in ("triton", "liger") and getattr(family.text_config, "hidden_act", None) == "silu"
    has_plain_lora = not (config.full_fine_tuning or config.lora_dropout) and 3 * config.lora_rank <= MOST_MLP_RANKS
    if not fuses_swiglu:
        widths += inner  # the gate's activation
    if not (fuses_swiglu and has_plain_lora and kernels.layers == "triton"):
        widths += inner  # its product with up

    dropout_bytes = 0
    if config.lora_dropout:  # each adapter keeps an input of its own, and a mask
        dropout_bytes = element_bytes * (3 * hidden + queries) + 5 * hidden + queries + inner
    return norm_bytes + element_bytes * widths + dropout_bytes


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


def _has_flash_attention(kernels: Kernels) -> bool:
    return kernels.attention.startswith(("flash", "torch_varlen"))


class Footprint:
    def __init__(
        self, model: Any, family: Family, config: TrainConfig, dtype: torch.dtype, kernels: Kernels, lengths: Lengths
    ) -> None:
        """`model` is the stock one, unquantised, and may be on the meta device."""
        layers = layers_of(model.get_decoder()) or [model.get_decoder()]
        vision_layers = [layer for layer in layers_of(model) if layer not in layers]
        self.lengths = lengths
        self.element_bytes = dtype.itemsize
        self.layers = len(layers)
        self.parameters = _count(model)
        self.layer_parameters = max(map(_count, layers))
        self.embedding_parameters = model.get_input_embeddings().weight.numel()
        self.is_full_fine_tuning = config.full_fine_tuning
        self.trained = self.parameters
        if not config.full_fine_tuning:
            adapted = layers + vision_layers if config.train_vision else layers
            self.trained = config.lora_rank * sum(map(_widths, adapted))
        self._hidden = model.get_input_embeddings().weight.shape[1]
        self._count_weights(model, family, config)
        self._count_activations(family, config, kernels, layers)
        self._count_attention(model, family, kernels, layers)
        self._count_vision(family, config, vision_layers)

    def _count_weights(self, model: Any, family: Family, config: ModelConfig) -> None:
        self.is_quantized = quantization.is_quantized(config.quantize, family)
        layers = quantization.layers_to_quantize(model, config.quantize, family)
        sizes = [layer.weight.numel() for layer in layers.values()]
        is_fp8 = config.quantize == "fp8"
        quantized_bytes = sum(sizes) * (_FP8_BYTES if is_fp8 else _4BIT_BYTES)
        plain = self.parameters - sum(sizes) + max(sizes, default=0)  # one at a time is dequantised or transposed
        self.weight_bytes = self.element_bytes * plain + quantized_bytes
        self.transpose_bytes = quantized_bytes if is_fp8 else 0  # if FP8's backward pass keeps them all

    def _count_activations(self, family: Family, config: TrainConfig, kernels: Kernels, layers: list[Any]) -> None:
        """Sets the bytes for each token: in a layer, in a checkpointed layer, and outside the layers."""
        if all(_is_known(layer, family) for layer in layers):
            keys_a_token = self.lengths.keys_a_token
            self.layer_bytes = _known_layer_bytes(layers[0], family, config, kernels, self.element_bytes, keys_a_token)
        else:
            text = family.text_config
            n_experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
            kept = _KEPT + _KEPT_FOR_DROPOUT if config.lora_dropout else _KEPT
            self.layer_bytes = self.element_bytes * kept * max(_widths(layer, n_experts) for layer in layers)
        self.checkpoint_bytes = self.element_bytes * self._hidden
        self.other_bytes: float = _LOSS_BYTES * self._hidden

    def _count_attention(self, model: Any, family: Family, kernels: Kernels, layers: list[nn.Module]) -> None:
        """Without FlashAttention, a token has a row of the mask, or of the scores, as long as its sequence."""
        heads = family.size("num_attention_heads", 1)
        mask_bytes = self.element_bytes * self.lengths.longest_sequence
        score_bytes = _SCORE_BYTES * heads * self.lengths.longest_sequence
        attention_softcap, _ = family.softcaps()
        if family.why_not_packed:
            head_size = family.size("head_dim", self._hidden // heads)
            row_bytes = _padded_row_bytes(layers, heads * head_size, self._hidden, self.element_bytes)
            if model.get_decoder().config._attn_implementation == "eager":
                row_bytes += score_bytes
            elif getattr(family.text_config, "sliding_window", None):  # without one, right padding needs no mask
                row_bytes += mask_bytes
            self.layer_bytes += MOST_PADDING * row_bytes
            self.checkpoint_bytes *= MOST_PADDING
        elif kernels.attention == "blocks":
            self.layer_bytes += self.element_bytes * heads * min(self.lengths.longest, MOST_KEPT_KEYS)
        elif not _has_flash_attention(kernels) and attention_softcap:
            self.other_bytes += score_bytes  # checkpointed, so one layer's at a time
        elif not _has_flash_attention(kernels):
            self.layer_bytes += mask_bytes

    def _count_vision(self, family: Family, config: TrainConfig, layers: list[nn.Module]) -> None:
        """A frozen encoder's memory is free again when the decoder runs. One that trains is checkpointed."""
        self.encoder_bytes = 0.0
        if not layers:
            return
        vision = getattr(family.config, "vision_config", None)
        patches = self.lengths.image_share * getattr(vision, "spatial_merge_size", 4) ** 2  # for each packed token
        widths = max(map(_widths, layers))
        self.encoder_bytes = patches * self.element_bytes * widths
        if config.train_vision:
            width = max(min(matrix.shape) for matrix in layers[0].parameters() if matrix.ndim == 2)
            self.other_bytes += patches * (self.element_bytes * width * len(layers) + 4 * _KEPT * widths)

    def token_bytes(self, checkpointed: int) -> float:
        """Returns the bytes for each token of a micro-batch, with so many layers under gradient checkpointing."""
        whole_layers = max(1, self.layers - checkpointed) + 1  # one more for the gradients within a layer
        in_decoder = whole_layers * self.layer_bytes + checkpointed * self.checkpoint_bytes + self.other_bytes
        return max(in_decoder, self.encoder_bytes)

    def fixed_bytes(self, config: TrainConfig, is_sharded: bool, n_ranks: int) -> float:
        """Returns the bytes of a rank's weights, optimizer state and gradients."""
        weights = self.weight_bytes
        if is_sharded:
            gathered = max(self.embedding_parameters, self.layer_parameters) + self.layer_parameters
            own_shard = 0 if config.offload == "all" else self.parameters / n_ranks
            weights = self.element_bytes * (gathered + own_shard)
        state = _STATE_BYTES[config.zero_stage] * self.trained / n_ranks if config.offload == "none" else 0
        whole_gradients = 8 * self.embedding_parameters if self.is_full_fine_tuning else 16 * self.trained
        reasoning_share = 8 * self._hidden**2  # its two matrices
        return weights + state + whole_gradients + reasoning_share
