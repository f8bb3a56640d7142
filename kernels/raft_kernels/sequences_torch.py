"""From token log-probabilities to the terms of Eq. 10, in PyTorch."""

import torch
from torch import Tensor

# Log-odds are infinite at a mean log p of 0, so the mean is held below this: at most 46 nats of log-odds.
HIGHEST_MEAN = -1e-20


def sequence_sums(values: Tensor, cu_seqlens: Tensor) -> Tensor:
    """[N] -> [S], the sum over each sequence."""
    tokens = torch.arange(len(values), device=values.device)
    sequence = torch.bucketize(tokens, cu_seqlens[1:], right=True)
    return values.new_zeros(len(cu_seqlens) - 1).index_add(0, sequence, values)


def example_terms(logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, log_odds: bool) -> tuple[Tensor, ...]:
    """For each example: SFT loss [B], reasoning loss [B], and its sequences' mean log p and length, both [B, 3]."""
    sums = sequence_sums(logprobs * scored, cu_seqlens).view(-1, 3)
    lengths = sequence_sums(scored.float(), cu_seqlens).view(-1, 3)
    means = sums / lengths.clamp(min=1)
    rewards = means[:, 1:]
    if log_odds:  # Eq. 9
        rewards = rewards.clamp(max=HIGHEST_MEAN)
        # Through exp, because autograd's derivative of expm1 loses its digits far below 0.
        complement = torch.where(rewards > -0.5, -torch.expm1(rewards), 1 - rewards.exp())
        rewards = rewards - complement.log()
    reasoning = -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, 1])
    has_pair = (lengths[:, 1:] > 0).all(1)
    return -sums[:, 0], torch.where(has_pair, reasoning, 0.0), means.detach(), lengths
