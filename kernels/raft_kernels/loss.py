"""The RAFT objective (Eq. 10 of the paper) on top of `token_logprobs`."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from raft_kernels.backends import Backend
from raft_kernels.checks import check_indices, check_tensors, linear_parameters
from raft_kernels.logprobs import checked_arguments, logprobs_of_rows
from raft_kernels.owner import check_owner
from raft_kernels.sequences_ops import example_terms
from raft_kernels.trained_head import TrainedHead

Reward = Literal["log_odds", "mean_logprob"]


class RAFTLossOutput(NamedTuple):
    """The five losses carry gradients. Columns of the [B, 3] tensors are y, z+ and z-."""

    loss: Tensor  # sft_loss + beta * reasoning_loss
    sft_loss: Tensor  # mean of sft_losses
    reasoning_loss: Tensor  # mean of reasoning_losses
    sft_losses: Tensor  # [B] -log p(y), summed over the answer's tokens
    reasoning_losses: Tensor  # [B] -log sigmoid(reward(z+) - reward(z-)); 0 without a pair
    mean_logprobs: Tensor  # [B, 3] length-normalised log-likelihood; 0 for an empty sequence
    lengths: Tensor  # [B, 3] scored tokens, as float32

    @property
    def has_pair(self) -> Tensor:
        """[B] whether both traces have a scored token."""
        return (self.lengths[:, 1:] > 0).all(1)

    @property
    def prefers_positive(self) -> Tensor:
        """[B] whether z+ has a higher mean log-probability than z- (Eq. 6). False for a tie."""
        return self.has_pair & (self.mean_logprobs[:, 1] > self.mean_logprobs[:, 2])


def loss_from_logprobs(
    logprobs: Tensor, scored: Tensor, cu_seqlens: Tensor, beta: float, reward: Reward, backend: str
) -> RAFTLossOutput:
    """Returns the loss of Eq. 10 from token log-probabilities [N]. Only the tokens marked in `scored` [N] count."""
    if reward not in ("log_odds", "mean_logprob"):
        raise ValueError(f"reward must be 'log_odds' or 'mean_logprob', not {reward!r}")
    log_odds = reward == "log_odds"
    sft_losses, reasoning_losses, means, lengths, _ = example_terms(logprobs, scored, cu_seqlens, log_odds, backend)
    n_examples = max(sft_losses.shape[0], 1)
    sft = sft_losses.sum() / n_examples
    reasoning = reasoning_losses.sum() / n_examples
    loss = sft + beta * reasoning
    return RAFTLossOutput(loss, sft, reasoning, sft_losses, reasoning_losses, means, lengths)


def raft_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    cu_seqlens: Tensor,
    *,
    beta: float = 1e-3,
    reward: Reward = "log_odds",
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    skip_ignored: bool | None = None,
    scratch_bytes: int | None = None,
    backend: Backend = "auto",
) -> RAFTLossOutput:
    """Returns the RAFT loss of B packed examples. The head's keywords are those of `token_logprobs`.

    Args:
        hidden: [N, H] the states that predict y, z+ and z- of example 0, then of example 1, and so on.
        weight: [V, H] the head.
        targets: [N] token ids, already shifted.
        cu_seqlens: [3B + 1] where each sequence starts, then N. Empty z+ and z- mean an example without a pair.
        beta: the weight of the reasoning term.
        reward: the log-odds of `exp(mean log p)` (Eq. 9), or the mean log p itself.
    """
    check_tensors(hidden=hidden, cu_seqlens=cu_seqlens)
    if hidden.ndim != 2:
        raise ValueError(f"hidden must be [tokens, hidden size], not {list(hidden.shape)}")
    if cu_seqlens.ndim != 1 or len(cu_seqlens) % 3 != 1:
        raise ValueError(f"cu_seqlens must be [3 * examples + 1], not {list(cu_seqlens.shape)}")
    check_indices("cu_seqlens", cu_seqlens, hidden.device)
    hidden, options = checked_arguments(
        hidden, weight, targets, bias, logit_scale, softcap, ignore_index, skip_ignored, scratch_bytes, backend
    )
    check_owner(weight, bias, logit_scale, softcap)
    trains_head = weight.requires_grad and torch.is_grad_enabled()
    # A compiled graph sends zero gradients through unused outputs, so `TrainedHead` would recompute its tiles anyway.
    if trains_head and not hidden.is_meta and not torch.compiler.is_compiling():
        log_odds = reward == "log_odds"
        arguments = hidden, weight, bias, targets, cu_seqlens, beta, log_odds, options
        logprobs, gradient_carrier = TrainedHead.apply(*arguments)
    else:
        logprobs = logprobs_of_rows(hidden, weight, bias, targets, options)
        gradient_carrier = None
    output = loss_from_logprobs(logprobs, targets != ignore_index, cu_seqlens, beta, reward, backend)
    if gradient_carrier is None:
        return output
    # The carrier is 0, and has the gradient of the whole loss. The two terms add only their values.
    loss = gradient_carrier + output.sft_loss.detach() + beta * output.reasoning_loss.detach()
    return output._replace(loss=loss)


class FusedLinearRAFTLoss(nn.Module):
    """`raft_loss` for a padded batch. Takes the same keywords."""

    def __init__(
        self,
        *,
        beta: float = 1e-3,
        reward: Reward = "log_odds",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        ignore_index: int = -100,
        skip_ignored: bool | None = None,
        scratch_bytes: int | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.beta = beta
        self.reward = reward
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.ignore_index = ignore_index
        self.skip_ignored = skip_ignored
        self.scratch_bytes = scratch_bytes
        self.backend = backend

    def forward(
        self, hidden: Tensor, weight: Tensor | nn.Module, labels: Tensor, *, bias: Tensor | None = None
    ) -> RAFTLossOutput:
        """Returns the RAFT loss of B padded examples.

        Args:
            hidden: [3B, T, H] the rows are y, z+ and z- of example 0, then of example 1, and so on.
            weight: [V, H] the head's weight, or the head itself, whose bias then comes along.
            labels: [3B, T] as transformers takes them: not shifted, and `ignore_index` on prompts and padding.
        """
        if isinstance(weight, nn.Module):
            weight, bias = linear_parameters(weight, bias)
        check_tensors(hidden=hidden, labels=labels)
        check_indices("labels", labels, hidden.device)
        if hidden.ndim != 3 or len(hidden) % 3:
            raise ValueError(f"hidden must be [3 * examples, length, hidden size], not {list(hidden.shape)}")
        if labels.shape != hidden.shape[:2]:
            raise ValueError(f"labels must be {list(hidden.shape[:2])} to match hidden, not {list(labels.shape)}")
        targets = torch.full_like(labels, self.ignore_index)
        targets[:, :-1] = labels[:, 1:]
        n_sequences, length, _ = hidden.shape
        cu_seqlens = torch.arange(n_sequences + 1, device=hidden.device) * length
        return raft_loss(
            hidden.flatten(0, 1),
            weight,
            targets.flatten(),
            cu_seqlens,
            beta=self.beta,
            reward=self.reward,
            bias=bias,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            ignore_index=self.ignore_index,
            skip_ignored=self.skip_ignored,
            scratch_bytes=self.scratch_bytes,
            backend=self.backend,
        )
