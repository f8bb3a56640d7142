"""Attention over a packed prefix tree: gather each segment's keys and values, then one stock varlen call.

A segment has fewer queries than keys, and its queries are the last of them, so the causal mask is aligned bottom right.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family
from raft_fast.model.block_attention import block_attention


class _Package(NamedTuple):
    module: str
    generations: range  # of the GPUs that it is written for, by their major compute capability


_PACKAGES = {
    "flash_attn_3": _Package("flash_attn_interface", range(9, 10)),
    "flash_attn_4": _Package("flash_attn.cute", range(9, 12)),
    "flash_attn": _Package("flash_attn.flash_attn_interface", range(8, 100)),
}


class Lengths(NamedTuple):
    """The lengths of G varlen sequences, as FlashAttention takes them."""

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
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if generation < 8:
        return "FlashAttention needs a GPU of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "FlashAttention does not take float32"
    has_softcap = bool(family.softcaps()[0])
    if backend == "torch_varlen":
        if has_softcap:
            return "only the flash-attn packages have this model's soft cap"
        return None
    if generation not in _PACKAGES[backend].generations:
        return "it is not written for this GPU"
    is_capped_at_256 = has_softcap and family.text_config.head_dim > 128
    if backend == "flash_attn_4" and generation >= 10 and is_capped_at_256 and not is_named:
        return "on this GPU, only its newest releases have a soft cap at this head size"
    try:
        parameters = inspect.signature(_varlen_function(backend)).parameters
    except Exception as error:  # a build for another torch or CUTLASS fails in many ways
        return f"it does not import: {type(error).__name__}: {error}"
    if "max_seqlen_q" not in parameters:  # flash-attn 2.8 ships a `flash_attn.cute` that is not FlashAttention 4
        return "the installed module is an early form, with other arguments"
    return None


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
    """Calls that build of FlashAttention. [tokens, heads, D] in and out."""
    states = query.contiguous(), key.contiguous(), value.contiguous()
    keys_before = scoring.window - 1 if scoring.window else -1  # -1 is no limit
    keys_after = 0 if scoring.is_causal else -1
    window = keys_before, keys_after
    options: dict[str, Any] = {}
    if backend == "torch_varlen":
        function, has_keyword = _torch_varlen()
        # Set for equal heads, it would run the forward pass on FlashAttention and the backward pass on cuDNN.
        if has_keyword and query.shape[1] != key.shape[1]:
            options["enable_gqa"] = True
        if window == (-1, -1):  # this would select cuDNN, which builds a plan for each new shape
            window = lengths.longest_keys, lengths.longest_keys
        return function(*states, *lengths, scale=scoring.scale, window_size=window, **options)
    if scoring.window:
        options["window_size"] = window
    output = _varlen_function(backend)(
        *states,
        cu_seqlens_q=lengths.cu_queries,
        cu_seqlens_k=lengths.cu_keys,
        max_seqlen_q=lengths.longest_queries,
        max_seqlen_k=lengths.longest_keys,
        softmax_scale=scoring.scale,
        causal=scoring.is_causal,
        softcap=scoring.softcap or 0.0,
        **options,
    )
    return output[0] if isinstance(output, tuple) else output  # some builds add the log-sum-exp


def _tokens_first(states: Tensor) -> Tensor:
    """[1, heads, T, D] -> [T, heads, D]."""
    return states.squeeze(0).transpose(0, 1)


def _heads_first(states: Tensor) -> Tensor:
    """[T, heads, D] -> [1, heads, T, D]."""
    return states.transpose(0, 1)[None]


def vision_attention(
    backend: str, module: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> tuple[Tensor, None]:
    """Runs all the windows of a Qwen vision block in one call. With SDPA, transformers makes a call for each."""
    longest = int(given["max_length_q"])
    lengths = Lengths(given["cu_seq_lens_q"], given["cu_seq_lens_k"], longest, longest)
    scoring = Scoring(given["scaling"], is_causal=False)
    output = flash_attention(backend, _tokens_first(query), _tokens_first(key), _tokens_first(value), lengths, scoring)
    return output[None], None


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
        total.index_add_(0, rows.flatten(), gradient.flatten(0, rows.ndim - 1).float())
        return total.to(gradient.dtype), None


def gather_rows(source: Tensor, rows: Tensor) -> Tensor:
    """Returns `source[rows]`. A repeated row's gradients are summed in float32, or the reasoning term would be lost."""
    return _GatherRows.apply(source, rows)


def _mask(query: Tensor, n_keys: int, window: int | None) -> Tensor:
    """Returns [queries, keys], true where a segment's query sees a key."""
    n_ancestors = n_keys - len(query)
    mask = query.new_ones(len(query), n_keys, dtype=torch.bool).tril_(n_ancestors)
    if window:
        mask.triu_(n_ancestors - window + 1)
    return mask


def _soft_capped(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Attention written out, since SDPA has no soft cap."""
    assert scoring.softcap and scoring.scale
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * (scoring.scale / scoring.softcap)
    scores = scores.tanh() * scoring.softcap
    scores = scores.masked_fill(~_mask(query, len(key), scoring.window), -torch.inf)
    weights = scores.softmax(-1, torch.float32).to(value.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2)


def _one_segment(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    if scoring.softcap:  # checkpointed, since the scores are quadratic in the length
        return checkpoint(_soft_capped, query, key, value, scoring, use_reentrant=False)
    mask = None
    if len(query) < len(key) or scoring.window:  # `is_causal` aligns top left, which suits only a segment at the root
        mask = _mask(query, len(key), scoring.window)
    if not query.is_cpu:  # torch 2.11's memory-efficient kernel takes no grouped heads, and its fallback is quadratic
        group_size = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
    output = nn.functional.scaled_dot_product_attention(
        _heads_first(query),
        _heads_first(key),
        _heads_first(value),
        mask,
        is_causal=mask is None,
        scale=scoring.scale,
        enable_gqa=query.is_cpu,
    )
    return _tokens_first(output)


def attend(query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, backend: str, scoring: Scoring) -> Tensor:
    """Lets each token of the tree attend to its own path. [T, heads, D] in and out.

    A segment's keys are its own sequence's, in order, so a sliding window over them is that sequence's window.
    """
    if backend == "blocks":
        return block_attention(query, key, value, batch, scoring.scale, scoring.window)
    if batch.kept or len(batch.key_rows) > len(key):
        key = gather_rows(key, batch.key_rows)
        value = gather_rows(value, batch.key_rows)
    lengths = Lengths(batch.cu_query_lengths, batch.cu_key_lengths, max(batch.query_lengths), max(batch.key_lengths))
    if scoring.window and scoring.window >= lengths.longest_keys:
        scoring = replace(scoring, window=None)
    if backend != "sdpa":
        return flash_attention(backend, query, key, value, lengths, scoring)

    queries = query.split(batch.query_lengths)
    keys = key.split(batch.key_lengths)
    values = value.split(batch.key_lengths)
    outputs = [_one_segment(*segment, scoring) for segment in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs)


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
    """`attend` for a stock layer, through transformers' `AttentionInterface`: [1, heads, T, D] -> [1, T, heads, D]."""
    scoring = Scoring(scaling, window=sliding_window, softcap=softcap)
    query = _tokens_first(query)
    key = _tokens_first(key)
    value = _tokens_first(value)
    if packed_batch.kept:
        key, value = packed_batch.kept.extend(module, key, value)
    return attend(query, key, value, packed_batch, attention_backend, scoring)[None], None
