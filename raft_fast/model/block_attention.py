"""Attention on a CPU: blocks of consecutive tokens, each in one masked product against the keys that it sees.

SDPA needs a call for each segment, and its backward pass in bf16 is slow on a CPU. A block's scores stay in the cache,
and few shapes occur, so oneDNN reuses its code.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family
from raft_kernels.products import cpu_has_bfloat16, products_as_precise_as

_BLOCK_TOKENS = 96
_BLOCK_PATCHES = 512  # of an image, for one head
_KEY_MULTIPLE = 16
MOST_KEPT_KEYS = 640  # a block that sees more computes its softmax again in the backward pass, so memory stays linear


def why_no_blocks(family: Family, dtype: torch.dtype, device: torch.device, is_named: bool) -> str | None:
    """Returns why this attention cannot run the model here, or None if it can."""
    if device.type != "cpu":
        return "it is for a CPU"
    if family.softcaps()[0]:
        return "it has no soft cap"
    if not is_named and not (dtype == torch.bfloat16 and cpu_has_bfloat16()):
        return "it is faster than SDPA only in native bfloat16"
    return None


class _Block(NamedTuple):
    rows: slice  # its B tokens
    key_rows: Tensor  # [K] the tokens that any of them sees, and padding
    mask: Tensor  # [B, 1, K] 0 where a token sees a key, and else -inf


@functools.lru_cache(maxsize=2)  # all layers share them: those with a window, and those without
def _blocks(
    paths: Tensor, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], window: int | None
) -> list[_Block]:
    """A token sees its segment's path, up to itself."""
    own_lengths = torch.tensor(query_lengths)
    path_lengths = torch.tensor(key_lengths)
    path_ends = path_lengths.cumsum(0)
    # For each token, the places in `paths` of the last key that it sees, and of the first.
    lasts = torch.arange(sum(query_lengths)) + (path_ends - own_lengths.cumsum(0)).repeat_interleave(own_lengths)
    firsts = (path_ends - path_lengths).repeat_interleave(own_lengths)
    if window:
        firsts = firsts.maximum(lasts - window + 1)

    blocks = []
    for start in range(0, len(lasts), _BLOCK_TOKENS):
        own = slice(start, start + _BLOCK_TOKENS)
        first = firsts[own, None]
        last = lasts[own, None]
        places = first + torch.arange(int((last - first).max()) + 1)
        seen = paths[places.minimum(last)]  # [B, the longest path], in which a shorter path repeats its last key
        keys = seen.flatten().bincount().nonzero()[:, 0]
        mask = torch.full((len(seen), len(keys) + -len(keys) % _KEY_MULTIPLE), -torch.inf)
        mask.scatter_(1, torch.searchsorted(keys, seen), 0.0)
        blocks.append(_Block(own, nn.functional.pad(keys, (0, mask.shape[1] - len(keys))), mask[:, None]))
    return blocks


def _by_key_head(states: Tensor, n_key_heads: int) -> Tensor:
    """[T, heads, D] -> [key heads, T, heads that share each, D]."""
    return states.unflatten(1, (n_key_heads, -1)).transpose(0, 1)


def _of_block(states: Tensor, block: _Block) -> Tensor:
    """Returns [key heads, B * heads that share each, D]: those heads run as one head's queries."""
    return states[:, block.rows].flatten(1, 2)


def _weights(queries: Tensor, keys: Tensor, block: _Block, scale: float) -> Tensor:
    """Returns the block's softmax [key heads, queries, K]. Its scores are float32, as FlashAttention's are."""
    with products_as_precise_as(queries):
        scores = torch.bmm(queries.float(), keys.float().mT)
    by_token = scores.unflatten(1, (len(block.mask), -1))
    torch.add(block.mask, by_token, alpha=scale, out=by_token)
    return scores.softmax(-1).to(queries.dtype)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[_Block], scale: float) -> Tensor:
        n_key_heads = key.shape[1]
        queries = _by_key_head(query, n_key_heads).contiguous()
        keys = key.transpose(0, 1).contiguous()
        values = value.transpose(0, 1).contiguous()
        output = query.new_empty(query.shape)
        outputs = _by_key_head(output, n_key_heads)
        kept = []
        for block in blocks:
            weights = _weights(_of_block(queries, block), keys.index_select(1, block.key_rows), block, scale)
            attended = torch.bmm(weights, values.index_select(1, block.key_rows))
            outputs[:, block.rows] = attended.unflatten(1, (len(block.mask), -1))
            kept.append(weights if len(block.key_rows) <= MOST_KEPT_KEYS else None)
        ctx.save_for_backward(queries, keys, values, *kept)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *kept = ctx.saved_tensors
        n_key_heads = len(keys)
        grad_query = grad_output.new_empty(grad_output.shape)
        grad_queries = _by_key_head(grad_query, n_key_heads)
        grad_outputs = _by_key_head(grad_output, n_key_heads)
        # A shared prefix's gradients are summed in float32, or the reasoning term would be lost.
        grad_keys = torch.zeros_like(keys, dtype=torch.float32)
        grad_values = torch.zeros_like(values, dtype=torch.float32)
        for block, weights in zip(ctx.blocks, kept, strict=True):
            own_queries = _of_block(queries, block)
            own_grad = _of_block(grad_outputs, block)
            seen_keys = keys.index_select(1, block.key_rows)
            if weights is None:
                weights = _weights(own_queries, seen_keys, block, ctx.scale)
            grad_weights = torch.bmm(own_grad, values.index_select(1, block.key_rows).mT)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_queries[:, block.rows] = torch.bmm(grad_scores, seen_keys).unflatten(1, (len(block.mask), -1))
            grad_keys.index_add_(1, block.key_rows, torch.bmm(grad_scores.mT, own_queries).float())
            grad_values.index_add_(1, block.key_rows, torch.bmm(weights.mT, own_grad).float())
        grad_key = grad_keys.mul_(ctx.scale).transpose(0, 1).to(keys.dtype)
        grad_value = grad_values.transpose(0, 1).to(values.dtype)
        return grad_query.mul_(ctx.scale), grad_key, grad_value, None, None


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float | None, window: int | None
) -> Tensor:
    """Lets each token of the tree attend to its own path. [T, heads, D] in and out."""
    blocks = _blocks(batch.key_rows, batch.query_lengths, batch.key_lengths, window)
    return _BlockAttention.apply(query, key, value, blocks, scale or query.shape[2] ** -0.5)


def encoder_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """A frozen vision encoder's attention over whole images: [B, heads, L, D] -> [B, L, heads, D].

    SDPA takes all else: small windows, masks, and an encoder that trains.
    """
    n_images, n_heads, n_patches, head_size = query.shape
    is_plain = attention_mask is None and not options.get("is_causal", True) and key.shape == query.shape
    if not is_plain or n_patches < _BLOCK_PATCHES or query.requires_grad or key.requires_grad or value.requires_grad:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or head_size**-0.5
    output = query.new_empty(n_images, n_patches, n_heads, head_size)
    for image, head in itertools.product(range(n_images), range(n_heads)):
        keys = key[image, head].float()
        for start in range(0, n_patches, _BLOCK_PATCHES):
            rows = slice(start, start + _BLOCK_PATCHES)
            with torch.autocast("cpu", enabled=False), products_as_precise_as(query):
                scores = (query[image, head, rows].float() * scale) @ keys.T
            output[image, rows, head] = scores.softmax(-1).to(value.dtype) @ value[image, head]
    return output, None
