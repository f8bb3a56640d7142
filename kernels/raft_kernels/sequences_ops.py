"""From token log-probabilities to the terms of Eq. 10, as PyTorch operators."""

from typing import Any

import torch
from torch import Tensor

from raft_kernels.backends import running
from raft_kernels.checks import check_first_derivative, check_offsets
from raft_kernels.sequences_torch import empty_terms


@torch.library.custom_op("raft_kernels::example_terms", mutates_args=())
def example_terms(
    logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, log_odds: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Reduces token log-probabilities [N] to the two terms of each of B examples.

    Args:
        scored: [N] whether each token counts.
        cu_seqlens: [3B + 1] where y, z+ and z- of each example start, and then N.
        log_odds: whether the reward is the log-odds (Eq. 9), or else the mean log p.

    Returns:
        The SFT losses [B] and the reasoning losses [B]. Then, each [B, 3] and not differentiable, the sequences' mean
        log p, lengths and slopes. A slope is the derivative of the sequence's term by any of its scored tokens.
    """
    check_offsets(cu_seqlens, len(logprobs))
    with running("sequences", backend, logprobs) as implementation:
        return implementation.example_terms(
            logprobs.contiguous(), scored.contiguous(), cu_seqlens.long().contiguous(), log_odds
        )


@example_terms.register_fake
def _example_terms_shapes(logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, *options: Any) -> tuple[Tensor, ...]:
    n_examples = cu_seqlens.shape[0] // 3
    return empty_terms(logprobs, n_examples)


@torch.library.custom_op("raft_kernels::token_gradients", mutates_args=())
def token_gradients(
    sft_upstream: Tensor, reasoning_upstream: Tensor, slopes: Tensor, scored: Tensor, cu_seqlens: Tensor, backend: str
) -> Tensor:
    """Returns the gradient [N] of the token log-probabilities, from those [B] of the two terms."""
    with running("sequences", backend, slopes) as implementation:
        return implementation.token_gradients(
            sft_upstream.contiguous(),
            reasoning_upstream.contiguous(),
            slopes.contiguous(),
            scored.contiguous(),
            cu_seqlens.long().contiguous(),
        )


@token_gradients.register_fake
def _token_gradients_shape(sft: Tensor, reasoning: Tensor, slopes: Tensor, scored: Tensor, *arguments: Any) -> Tensor:
    return slopes.new_empty(scored.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, scored, cu_seqlens, _, backend = inputs
    _, _, means, lengths, slopes = output
    ctx.backend = backend
    ctx.mark_non_differentiable(means, lengths, slopes)
    ctx.save_for_backward(slopes, scored, cu_seqlens)


def _backward(ctx: Any, sft: Tensor, reasoning: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    check_first_derivative()
    slopes, scored, cu_seqlens = ctx.saved_tensors
    gradient = token_gradients(sft, reasoning, slopes, scored, cu_seqlens, ctx.backend)
    return gradient, None, None, None, None


example_terms.register_autograd(_backward, setup_context=_save_for_backward)
