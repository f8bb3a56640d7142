"""From token log-probabilities to the terms of Eq. 10, in one Triton kernel each way. See `sequences_ops`."""

import triton
import triton.language as tl
from torch import Tensor

from raft_kernels.sequences_torch import HIGHEST_MEAN, empty_terms

_HIGHEST_MEAN = tl.constexpr(HIGHEST_MEAN)
_BLOCK_TOKENS = 256


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Returns -expm1(x) for x <= 0. Near 0 it is a Taylor series, since the interpreter has no libdevice."""
    near = tl.maximum(x, -0.25)
    series = 1 + near / 2 * (1 + near / 3 * (1 + near / 4 * (1 + near / 5 * (1 + near / 6 * (1 + near / 7)))))
    return tl.where(x > -0.25, -near * series, 1 - tl.exp(x))


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + x) for x >= 0, likewise."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6)))))
    return tl.where(x < 0.1, series, tl.log(1 + x))


@triton.jit
def _bounds(cu_seqlens_ptr: tl.tensor, sequence: tl.tensor, n_tokens: int) -> tuple[tl.tensor, tl.tensor]:
    """Returns a sequence's start and end, clamped so that bad offsets cannot cause an access out of bounds."""
    start = tl.maximum(tl.load(cu_seqlens_ptr + sequence), 0)
    end = tl.minimum(tl.load(cu_seqlens_ptr + sequence + 1), n_tokens)
    return start, end


@triton.jit(do_not_specialize=["n_tokens"])
def _terms_kernel(
    logprobs_ptr: tl.tensor,
    scored_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    sft_ptr: tl.tensor,
    reasoning_ptr: tl.tensor,
    means_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    n_tokens: int,
    LOG_ODDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each example. Lanes 0, 1 and 2 hold y, z+ and z-; a fourth pads them to a power of two."""
    example = tl.program_id(0)
    lanes = tl.arange(0, 4)
    sums = tl.zeros((4,), tl.float32)
    lengths = tl.zeros((4,), tl.float32)
    for lane in tl.static_range(3):
        start, end = _bounds(cu_seqlens_ptr, 3 * example + lane, n_tokens)
        while start < end:
            tokens = start + tl.arange(0, BLOCK)
            scored = tl.load(scored_ptr + tokens, mask=tokens < end, other=0) != 0
            is_this_lane = lanes == lane
            logprobs = tl.load(logprobs_ptr + tokens, mask=scored, other=0.0)
            sums += tl.where(is_this_lane, tl.sum(logprobs, 0), 0.0)
            lengths += tl.where(is_this_lane, tl.sum(scored.to(tl.float32), 0), 0.0)
            start += BLOCK

    means = sums / tl.maximum(lengths, 1.0)
    rewards = means
    reward_slopes = 1 / tl.maximum(lengths, 1.0)  # d reward / d token
    if LOG_ODDS:  # Eq. 9
        is_clamped = means > _HIGHEST_MEAN
        rewards = tl.where(is_clamped, _HIGHEST_MEAN, means)
        complement = _one_minus_exp(rewards)
        rewards -= tl.log(complement)
        reward_slopes = tl.where(is_clamped, 0.0, reward_slopes / complement)

    is_trace = (lanes == 1) | (lanes == 2)
    signs = tl.where(lanes == 1, 1.0, -1.0)
    margin = tl.sum(tl.where(is_trace, signs * rewards, 0.0), 0)
    has_pair = tl.min(tl.where(is_trace, lengths, 1.0), 0) > 0
    decay = tl.exp(-tl.abs(margin))
    reasoning = tl.maximum(-margin, 0.0) + _log1p(decay)  # -log sigmoid(margin)
    margin_slope = -tl.where(margin > 0, decay, 1.0) / (1 + decay)
    slopes = tl.where(lanes == 0, -1.0, tl.where(has_pair, margin_slope * signs * reward_slopes, 0.0))

    tl.store(sft_ptr + example, -tl.sum(tl.where(lanes == 0, sums, 0.0), 0))
    tl.store(reasoning_ptr + example, tl.where(has_pair, reasoning, 0.0))
    tl.store(means_ptr + 3 * example + lanes, means, mask=lanes < 3)
    tl.store(lengths_ptr + 3 * example + lanes, lengths, mask=lanes < 3)
    tl.store(slopes_ptr + 3 * example + lanes, slopes, mask=lanes < 3)


@triton.jit(do_not_specialize=["n_tokens"])
def _token_gradients_kernel(
    sft_upstream_ptr: tl.tensor,
    reasoning_upstream_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    scored_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    n_tokens: int,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each sequence. All its scored tokens get the same gradient."""
    sequence = tl.program_id(0)
    example = sequence // 3
    upstream = tl.where(
        sequence % 3 == 0, tl.load(sft_upstream_ptr + example), tl.load(reasoning_upstream_ptr + example)
    )
    gradient = upstream * tl.load(slopes_ptr + sequence)
    start, end = _bounds(cu_seqlens_ptr, sequence, n_tokens)
    while start < end:
        tokens = start + tl.arange(0, BLOCK)
        scored = tl.load(scored_ptr + tokens, mask=tokens < end, other=0) != 0
        tl.store(gradients_ptr + tokens, tl.where(scored, gradient, 0.0), mask=tokens < end)
        start += BLOCK


def example_terms(logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, log_odds: bool) -> tuple[Tensor, ...]:
    n_examples = len(cu_seqlens) // 3
    terms = empty_terms(logprobs, n_examples)
    _terms_kernel[(n_examples,)](logprobs, scored, cu_seqlens, *terms, len(scored), log_odds, _BLOCK_TOKENS)
    return terms


def token_gradients(sft: Tensor, reasoning: Tensor, slopes: Tensor, scored: Tensor, cu_seqlens: Tensor) -> Tensor:
    gradients = slopes.new_empty(len(scored))
    _token_gradients_kernel[(slopes.numel(),)](
        sft, reasoning, slopes, scored, cu_seqlens, gradients, len(scored), _BLOCK_TOKENS
    )
    return gradients
