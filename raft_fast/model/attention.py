"""Attention over a packed prefix tree: gather each segment's keys and values, then one stock varlen call.

A segment has fewer queries than keys, and its queries are the last of them, so the causal mask is aligned bottom right.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family


class _Package(NamedTuple):
    module: str
    generations: range  # of the cards that it is written for, by their major compute capability


_PACKAGES = {
    "flash_attn_3": _Package("flash_attn_interface", range(9, 10)),
    "flash_attn_4": _Package("flash_attn.cute", range(9, 12)),
    "flash_attn": _Package("flash_attn.flash_attn_interface", range(8, 100)),
}


class Lengths(NamedTuple):
    """Of the G varlen sequences."""

    cu_queries: Tensor  # [G + 1] int32
    cu_keys: Tensor
    longest_queries: int
    longest_keys: int


@dataclass(frozen=True)
class Scoring:
    """How a query scores its keys."""

    scale: float | None
    is_causal: bool = True  # aligned bottom right
    window: int | None = None  # the most keys that a query sees, its own included
    softcap: float | None = None


def why_no_flash_attention(
    backend: str, family: Family, dtype: torch.dtype, device: torch.device, is_named: bool
) -> str | None:
    """Returns why that build of FlashAttention cannot run this model here, or None if it can."""
    if device.type != "cuda" or (generation := torch.cuda.get_device_capability(device)[0]) < 8:
        return "FlashAttention needs a GPU of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "FlashAttention does not take float32"
    has_softcap = bool(family.softcaps()[0])
    if backend == "torch_varlen":
        return "only the flash-attn packages have this model's soft cap" if has_softcap else None
    if generation not in _PACKAGES[backend].generations:
        return "it is not written for this card"
    is_capped_at_256 = has_softcap and family.text_config.head_dim > 128
    if backend == "flash_attn_4" and generation >= 10 and is_capped_at_256 and not is_named:
        return "on this card, only its newest releases have a soft cap at this head size"
    try:
        parameters = inspect.signature(_varlen_function(backend)).parameters
    except Exception as error:  # a build for another torch or CUTLASS fails in many ways
        return f"it does not import: {type(error).__name__}: {error}"
    # flash-attn 2.8 ships an early `flash_attn.cute`, which is not FlashAttention 4.
    return None if "max_seqlen_q" in parameters else "the installed module is an early form, with other arguments"


def _varlen_function(backend: str) -> Callable[..., Any]:
    return importlib.import_module(_PACKAGES[backend].module).flash_attn_varlen_func


@functools.cache
def _torch_varlen() -> tuple[Callable[..., Any], bool]:
    """Returns torch's function, and whether it has a keyword for grouped heads. torch 2.11 takes them unasked."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def flash_attention(
    backend: str, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scoring: Scoring
) -> Tensor:
    """[tokens, heads, D] in and out."""
    states = query.contiguous(), key.contiguous(), value.contiguous()
    window = (scoring.window - 1 if scoring.window else -1, 0 if scoring.is_causal else -1)
    if backend == "torch_varlen":
        function, has_keyword = _torch_varlen()
        # With it set for equal heads, the forward pass would run on FlashAttention and the backward pass on cuDNN.
        grouping = {"enable_gqa": True} if has_keyword and query.shape[1] != key.shape[1] else {}
        return function(*states, *lengths, scale=scoring.scale, window_size=window, **grouping)
    output = _varlen_function(backend)(
        *states,
        cu_seqlens_q=lengths.cu_queries,
        cu_seqlens_k=lengths.cu_keys,
        max_seqlen_q=lengths.longest_queries,
        max_seqlen_k=lengths.longest_keys,
        softmax_scale=scoring.scale,
        causal=scoring.is_causal,
        **({"window_size": window} if scoring.window else {}),
        softcap=scoring.softcap or 0.0,
    )
    return output[0] if isinstance(output, tuple) else output  # some builds add the log-sum-exp


def tower_attention(
    backend: str, module: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> tuple[Tensor, None]:
    """All of a Qwen vision block's windows in one call. With SDPA, transformers makes a call for each."""
    lengths = Lengths(given["cu_seq_lens_q"], given["cu_seq_lens_k"], *[int(given["max_length_q"])] * 2)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return flash_attention(backend, query, key, value, lengths, Scoring(given["scaling"], is_causal=False))[None], None


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = source.shape
        if rows.ndim == 1:
            return source.index_select(0, rows)
        return source[rows]  # not a view of the above, which a model could not change in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        [rows] = ctx.saved_tensors
        return total.index_add_(0, rows.flatten(), gradient.flatten(0, rows.ndim - 1).float()).to(gradient.dtype), None


def gather_rows(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`. A repeated row's gradients are summed in float32: bf16 would round the reasoning term away."""
    return _GatherRows.apply(source, rows)


def _mask(query: Tensor, n_keys: int, window: int | None) -> Tensor:
    n_ancestors = n_keys - len(query)
    mask = query.new_ones(len(query), n_keys, dtype=torch.bool).tril_(n_ancestors)
    return mask.triu_(n_ancestors - window + 1) if window else mask


def _capped(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """SDPA has no soft cap."""
    assert scoring.softcap and scoring.scale
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * (scoring.scale / scoring.softcap)
    scores = (scores.tanh() * scoring.softcap).masked_fill(~_mask(query, len(key), scoring.window), -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1, torch.float32).to(value.dtype), value).flatten(1, 2)


def _one_segment(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap:  # recomputed, since the scores are quadratic in the length
        return checkpoint(_capped, query, key, value, scoring, use_reentrant=False)
    # `is_causal` aligns top left, which is right only for a segment without ancestors.
    mask = _mask(query, len(key), scoring.window) if len(query) < len(key) or scoring.window else None
    if not query.is_cpu:  # torch 2.11's memory-efficient kernel takes no grouped heads, and its fallback is quadratic
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    queries, keys, values = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=query.is_cpu
    )
    return output.squeeze(0).transpose(0, 1)


@torch.compiler.disable  # the segments change with every batch
def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_batch: PackedBatch,
    attention_backend: str,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`: [1, heads, T, D] in, [1, T, heads, D] out.

    A segment's keys are its own sequence's, in order, so a sliding window over them is that sequence's window.
    """
    batch = packed_batch
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if len(batch.key_rows) > len(key):
        key, value = gather_rows(key, batch.key_rows), gather_rows(value, batch.key_rows)
    lengths = Lengths(batch.cu_query_lengths, batch.cu_key_lengths, max(batch.query_lengths), max(batch.key_lengths))
    window = sliding_window if sliding_window and sliding_window < lengths.longest_keys else None
    scoring = Scoring(scaling, window=window, softcap=softcap)
    if attention_backend != "sdpa":
        return flash_attention(attention_backend, query, key, value, lengths, scoring)[None], None
    parts = query.split(batch.query_lengths), key.split(batch.key_lengths), value.split(batch.key_lengths)
    return torch.cat([_one_segment(*segment, scoring) for segment in zip(*parts, strict=True)])[None], None
