"""From token log-probabilities to the terms of Eq. 10, in PyTorch. `sequences_ops` describes the arguments."""

import torch
from torch import Tensor

# Log-odds are infinite at a mean log p of 0, so the mean is held below this: at most 46 nats of log-odds.
HIGHEST_MEAN = -1e-20


def sequence_sums(values: Tensor, cu_seqlens: Tensor) -> Tensor:
    """[N] -> [S], the sum over each sequence. Unlike `index_add`, it adds in a fixed order on a GPU too."""
    if not len(values):  # spares a GPU a launch over nothing
        return values.sum().expand(len(cu_seqlens) - 1).contiguous()
    return torch.segment_reduce(values, "sum", offsets=cu_seqlens, unsafe=True)


def example_terms(logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, log_odds: bool) -> tuple[Tensor, ...]:
    sums = sequence_sums(torch.where(scored, logprobs, 0.0), cu_seqlens).view(-1, 3)
    lengths = sequence_sums(scored.float(), cu_seqlens).view(-1, 3)
    means = sums / lengths.clamp(min=1)
    rewards, reward_slopes = means, 1 / lengths.clamp(min=1)
    if log_odds:  # Eq. 9
        rewards = means.clamp(max=HIGHEST_MEAN)
        complement = -torch.expm1(rewards)
        rewards = rewards - complement.log()
        reward_slopes = torch.where(means > HIGHEST_MEAN, 0.0, reward_slopes / complement)

    has_pair = (lengths[:, 1:] > 0).all(1)
    margin = rewards[:, 1] - rewards[:, 2]
    reasoning = torch.where(has_pair, -torch.nn.functional.logsigmoid(margin), 0.0)
    pull = torch.where(has_pair, torch.sigmoid(-margin), 0.0)
    slopes = torch.stack([-torch.ones_like(pull), -pull * reward_slopes[:, 1], pull * reward_slopes[:, 2]], 1)
    return -sums[:, 0], reasoning, means, lengths, slopes


def token_gradients(sft: Tensor, reasoning: Tensor, slopes: Tensor, scored: Tensor, cu_seqlens: Tensor) -> Tensor:
    by_sequence = (torch.stack([sft, reasoning, reasoning], 1) * slopes).flatten()
    sequence = torch.bucketize(torch.arange(len(scored), device=scored.device), cu_seqlens[1:], right=True)
    return torch.where(scored, by_sequence[sequence], 0.0)
