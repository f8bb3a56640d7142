"""From token log-probabilities to the terms of Eq. 10, in PyTorch. `sequences_ops` describes the arguments."""

import torch
from torch import Tensor

# Log-odds are infinite at a mean log p of 0, so the mean is clamped to this: at most 46 nats of log-odds.
HIGHEST_MEAN = -1e-20


def sequence_sums(values: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Returns the sum [S] of `values` [N] over each sequence. Unlike `index_add`, it is deterministic on a GPU."""
    if not len(values):  # no kernel need be launched
        return values.sum().expand(len(cu_seqlens) - 1).contiguous()
    return torch.segment_reduce(values, "sum", offsets=cu_seqlens, unsafe=True)


def empty_terms(like: Tensor, n_examples: int) -> tuple[Tensor, ...]:
    """Allocates the five outputs of `example_terms`."""
    sft = like.new_empty(n_examples)
    reasoning = like.new_empty(n_examples)
    means = like.new_empty(n_examples, 3)
    lengths = like.new_empty(n_examples, 3)
    slopes = like.new_empty(n_examples, 3)
    return sft, reasoning, means, lengths, slopes


def example_terms(logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, log_odds: bool) -> tuple[Tensor, ...]:
    sums = sequence_sums(torch.where(scored, logprobs, 0.0), cu_seqlens).view(-1, 3)
    lengths = sequence_sums(scored.float(), cu_seqlens).view(-1, 3)
    means = sums / lengths.clamp(min=1)
    rewards = means
    reward_slopes = 1 / lengths.clamp(min=1)  # d reward / d token
    if log_odds:  # Eq. 9
        rewards = means.clamp(max=HIGHEST_MEAN)
        complement = -torch.expm1(rewards)  # 1 - exp(mean)
        rewards = rewards - complement.log()
        reward_slopes = torch.where(means > HIGHEST_MEAN, 0.0, reward_slopes / complement)

    has_pair = (lengths[:, 1:] > 0).all(1)
    margin = rewards[:, 1] - rewards[:, 2]
    reasoning = torch.where(has_pair, -torch.nn.functional.logsigmoid(margin), 0.0)
    margin_slope = -torch.where(has_pair, torch.sigmoid(-margin), 0.0)  # d reasoning / d margin

    answer_slopes = -torch.ones_like(margin)
    positive_slopes = margin_slope * reward_slopes[:, 1]
    negative_slopes = -margin_slope * reward_slopes[:, 2]
    slopes = torch.stack([answer_slopes, positive_slopes, negative_slopes], 1)
    return -sums[:, 0], reasoning, means, lengths, slopes


def token_gradients(sft: Tensor, reasoning: Tensor, slopes: Tensor, scored: Tensor, cu_seqlens: Tensor) -> Tensor:
    upstream = torch.stack([sft, reasoning, reasoning], 1)
    by_sequence = (upstream * slopes).flatten()
    tokens = torch.arange(len(scored), device=scored.device)
    sequence_of_token = torch.bucketize(tokens, cu_seqlens[1:], right=True)
    return torch.where(scored, by_sequence[sequence_of_token], 0.0)
