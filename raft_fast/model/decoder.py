"""The packed decoder layer, written out over the stock module's own parameters: norm, attention, norm, gated MLP.

It replaces the forward pass of the layer classes that a family names. Its activations are [T, ...], with no batch axis.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family
from raft_fast.model import attention
from raft_fast.model.frozen import FP8Linear, fp8_weights, frozen_weights
from raft_fast.model.lora import JoinedMatrices, base_of, loras_of, project
from raft_fast.patches import Patches
from raft_kernels import layers_torch
from raft_kernels.fp8 import FP8Rows
from raft_kernels.layers_torch import Normed
from raft_kernels.lora import MOST_MLP_RANKS, Lora

logger = logging.getLogger(__name__)


class TorchOps:
    """The layer's element-wise parts, in PyTorch."""

    fuses_mlp = False  # whether SwiGLU's kernels also do the MLP's LoRA
    quantize_rows: Callable[[Tensor], FP8Rows] | None = None  # for FP8 weights, in place of their own

    def __init__(self, norm_offset: float) -> None:
        self.norm_offset = norm_offset
        self.rms_norm: Callable[..., Tensor] = layers_torch.rms_norm
        self.rope: Callable[..., tuple[Tensor, Tensor]] = layers_torch.rotate
        self.swiglu: Callable[..., Tensor] = layers_torch.swiglu

    def norm(self, module: Any, stream: Tensor, update: Tensor | None = None, with_fp8: bool = False) -> Normed:
        """Adds `update` to the residual stream, if it is given, and normalises the sum."""
        if update is not None:
            stream = stream + update
        return Normed(self.rms_norm(stream, module.weight, _epsilon(module), self.norm_offset), stream)


class CompiledOps(TorchOps):
    """The same through `torch.compile`, which makes one pass over memory of each."""

    def __init__(self, norm_offset: float) -> None:
        super().__init__(norm_offset)
        self.rms_norm = _compiled(self.rms_norm)
        self.rope = _compiled(self.rope)
        self.swiglu = _compiled(self.swiglu)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function compiled once for all numbers of tokens."""
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():  # scoring is too short to repay a compilation of its own
            return function(*arguments)
        for argument in arguments:
            if torch.is_tensor(argument) and argument.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


class TritonOps(TorchOps):
    """The same in our kernels."""

    fuses_mlp = True

    def __init__(self, norm_offset: float) -> None:
        from raft_kernels import fp8_triton, rms_norm, rotary, swiglu  # here, since they import Triton

        super().__init__(norm_offset)
        self.rope = rotary.rotate
        self.swiglu = swiglu.swiglu
        self.quantize_rows = fp8_triton.quantize_rows
        self._add_and_norm = rms_norm.rms_norm

    def norm(self, module: Any, stream: Tensor, update: Tensor | None = None, with_fp8: bool = False) -> Normed:
        return self._add_and_norm(stream, module.weight, _epsilon(module), self.norm_offset, update, with_fp8)


class LigerOps(TorchOps):
    """The same in Liger's kernels, for this model alone. Liger's own patches would change every model."""

    def __init__(self, norm_offset: float) -> None:
        from liger_kernel import ops

        super().__init__(norm_offset)
        self.rms_norm = self._rms_norm
        self.rope = self._rope
        self.swiglu = ops.LigerSiLUMulFunction.apply
        self._ops = ops

    def _rms_norm(self, stream: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        rounding = "gemma" if offset else "llama"
        in_place = False  # the incoming gradient can be the residual stream's too
        return self._ops.LigerRMSNormFunction.apply(stream, weight, epsilon, offset, rounding, in_place)

    def _rope(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query = query.transpose(0, 1)[None]
        key = key.transpose(0, 1)[None]
        query, key = self._ops.LigerRopeFunction.apply(query, key, cos[None], sin[None])
        return query.squeeze(0).transpose(0, 1), key.squeeze(0).transpose(0, 1)


def _epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


class DecoderLayer:
    """One stock layer's forward pass on a `PackedBatch`."""

    def __init__(self, layer: Any, family: Family, ops: TorchOps, matrices: JoinedMatrices) -> None:
        self.layer = layer
        self.family = family
        self.ops = ops
        self.matrices = matrices
        self.has_fp8 = isinstance(base_of(layer.self_attn.o_proj), FP8Linear)

    def __call__(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        packed_batch: PackedBatch,
        attention_backend: str,
        **unused: Any,
    ) -> Tensor:
        """[1, T, H] in and out."""
        layer = self.layer
        norm = self.ops.norm
        cos, sin = position_embeddings  # [1, T, D] each. Under M-RoPE, the model has merged the three axes already

        normed = norm(layer.input_layernorm, hidden_states.squeeze(0), with_fp8=self.has_fp8)
        update = self.attention(normed, cos.squeeze(0), sin.squeeze(0), packed_batch, attention_backend)
        mlp_norm = layer.post_attention_layernorm
        if self.family.norms_outputs:
            update = norm(layer.post_attention_layernorm, update).output
            mlp_norm = layer.pre_feedforward_layernorm

        normed = norm(mlp_norm, normed.stream, update, with_fp8=self.has_fp8)
        update = self.mlp(normed)
        if self.family.norms_outputs:
            update = norm(layer.post_feedforward_layernorm, update).output
        return (normed.stream + update)[None]

    def attention(self, x: Normed, cos: Tensor, sin: Tensor, batch: PackedBatch, backend: str) -> Tensor:
        module = self.layer.self_attn
        if self.family.joins_projections:
            [joined] = project((module.qkv_proj,), x.output, self.matrices, x.fp8)
            key_width = module.num_key_value_heads * module.head_dim
            query, key, value = joined.split([joined.shape[1] - 2 * key_width, key_width, key_width], dim=1)
        else:
            query, key, value = project((module.q_proj, module.k_proj, module.v_proj), x.output, self.matrices, x.fp8)
        query = query.unflatten(1, (-1, module.head_dim))
        key = key.unflatten(1, (-1, module.head_dim))
        value = value.unflatten(1, (-1, module.head_dim))

        if hasattr(module, "q_norm"):
            query = self.ops.norm(module.q_norm, query).output
            key = self.ops.norm(module.k_norm, key).output
        query, key = self.rope(query, key, cos, sin)
        if batch.kept:
            key, value = batch.kept.extend(module, key, value)

        window = self.family.sliding_window(module)
        softcap, _ = self.family.softcaps()
        scoring = attention.Scoring(module.scaling, window=window, softcap=softcap)
        attended = attention.attend(query, key, value, batch, backend, scoring)
        [output] = project((module.o_proj,), attended.flatten(1), self.matrices)
        return output

    def rope(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        width = cos.shape[1]
        if width == query.shape[2]:
            return self.ops.rope(query, key, cos, sin)
        # Phi-4-mini rotates only the first part of each head.
        rotated_query, rotated_key = self.ops.rope(query[..., :width], key[..., :width], cos, sin)
        return torch.cat([rotated_query, query[..., width:]], 2), torch.cat([rotated_key, key[..., width:]], 2)

    def mlp(self, x: Normed) -> Tensor:
        module = self.layer.mlp
        if not hasattr(module, "down_proj"):  # a mixture of experts
            return module(x.output[None]).squeeze(0)
        if self.family.joins_projections:
            gate_and_up: tuple[Any, ...] = (module.gate_up_proj,)
            activation = module.activation_fn
        else:
            gate_and_up = (module.gate_proj, module.up_proj)
            activation = module.act_fn
        is_swiglu = isinstance(activation, nn.SiLU | SiLUActivation)

        if is_swiglu and self.ops.fuses_mlp:
            from raft_kernels.mlp import lora_mlp

            fused = self.matrices.get(module, lambda: _fused_mlp(gate_and_up, module.down_proj, x.output.dtype))
            if fused is not None:
                return lora_mlp(x.output, fused, x.fp8)

        outputs = project(gate_and_up, x.output, self.matrices, x.fp8)
        gate, up = outputs[0].chunk(2, dim=1) if self.family.joins_projections else outputs
        hidden = self.ops.swiglu(gate, up) if is_swiglu else activation(gate) * up
        [output] = project((module.down_proj,), hidden, self.matrices)
        return output


def _fused_mlp(gate_and_up: tuple[Any, ...], down: Any, dtype: torch.dtype) -> Any:
    """Returns the MLP for `lora_mlp`. Returns None if it has no adapter, or one that the kernels cannot compute."""
    from raft_kernels.mlp import join_mlp

    weights = frozen_weights([base_of(layer) for layer in gate_and_up])
    down_weights = frozen_weights([base_of(down)])
    if weights is None or down_weights is None:
        return None
    loras = loras_of([*gate_and_up, down])
    if loras is None:
        return None
    if len(gate_and_up) == 1:  # one adapter on both is two that have the same A
        both, down_lora = loras
        gate_b, up_b = both.b.chunk(2)
        loras = [Lora(both.a, gate_b), Lora(both.a, up_b), down_lora]
    if not 0 < sum(len(lora.a) for lora in loras) <= MOST_MLP_RANKS:
        return None
    gate_lora, up_lora, down_lora = loras
    return join_mlp([*weights, *down_weights], gate_lora, up_lora, down_lora, dtype)


def _can_replace(layer: nn.Module, family: Family) -> bool:
    """Phi-3's layer may have dropout on the residual stream, which ours lacks."""
    has_dropout = any(isinstance(child, nn.Dropout) and child.p > 0 for child in layer.children())
    return type(layer).__name__ in family.layer_classes and not has_dropout


def _output_of_norm(ops: TorchOps, module: nn.Module, x: Tensor) -> Tensor:
    return ops.norm(module, x.flatten(0, -2)).output.view_as(x)


def replace_layers(decoder: Any, family: Family, ops: TorchOps, matrices: JoinedMatrices, patches: Patches) -> None:
    """Runs the decoder's layers as `DecoderLayer`s. A layer of any other class keeps its own forward pass."""
    layers = [layer for layer in getattr(decoder, "layers", ()) if _can_replace(layer, family)]
    if not layers:
        logger.info("layers: falling back to the model's own forward pass: its family names no class that we replace")
        return
    for layer in layers:
        patches.set(layer, "forward", DecoderLayer(layer, family, ops, matrices))
    patches.set(decoder.norm, "forward", partial(_output_of_norm, ops, decoder.norm))
    if ops.quantize_rows:  # on a GPU they use that kernel already
        for weight in fp8_weights(decoder):
            patches.set(weight, "quantize_rows", ops.quantize_rows)
