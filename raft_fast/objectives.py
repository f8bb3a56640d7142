"""What can be minimised, and the scores that it reads.

An example has an answer y, a right trace z+ and K wrong traces z-. With m for a trace's mean token log-probability and
r = m - log(1 - exp(m)) for its log-odds, RAFT's loss (Eq. 10 of its paper) is the mean over the global batch of

    -log p(y), summed over the answer's tokens   +   beta * -log sigmoid(r(z+) - r(z-))

An objective imitates one sequence, prefers one trace to another, or does both. Its loss is
`imitation + beta * preference`, or the one term that it has. To add one, add a line to `OBJECTIVES`.
torch is imported where it is used, since the command line reads that table.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Traces = Literal["pair", "positive"]  # a right and a wrong trace, or a right one alone


class ObjectiveSettings(Protocol):
    """The settings of a run that its loss depends on. `config.ObjectiveConfig` explains them."""

    objective: str
    simpo_gamma: float
    reward: Literal["log_odds", "mean_logprob"]
    sft_average: Literal["example", "token"]
    negatives: int
    without: Literal["neither", "positive", "negative"]
    batch_size: int

    @property
    def objective_beta(self) -> float: ...


@dataclass(frozen=True)
class Scores:
    """A micro-batch's scores, each [B, 2 + K]: for y, z+ and K z- of each example, and 0 for one that is left out."""

    logprobs: Tensor  # [N]
    cu_seqlens: Tensor  # [B * (2 + K) + 1]
    reference_sums: Tensor  # under the starting policy, as DPO needs; else zeros, which give the shape alone
    backend: str = "torch"  # of the loss

    @cached_property
    def lengths(self) -> Tensor:
        """The number of tokens in each reply."""
        return self.cu_seqlens.diff().view_as(self.reference_sums)

    @cached_property
    def sums(self) -> Tensor:
        """The log-probability of each reply."""
        from raft_kernels.sequences_torch import sequence_sums

        return sequence_sums(self.logprobs, self.cu_seqlens).view_as(self.lengths)

    @cached_property
    def means(self) -> Tensor:
        """The mean log-probability of each reply's tokens."""
        return self.sums / self.lengths.clamp(min=1)

    @property
    def log_odds(self) -> Tensor:
        """log(p / (1 - p)) of each reply, where p = exp(mean log-probability) (Eq. 9)."""
        from raft_kernels.sequences_torch import HIGHEST_MEAN

        is_present = self.lengths > 0
        log_p = self.means.where(is_present, -1.0).clamp(max=HIGHEST_MEAN)  # p = 1 would give an infinite gradient
        log_not_p = log_p.expm1().neg().log()
        return (log_p - log_not_p).where(is_present, 0.0)

    def bradley_terry(self, rewards: Tensor, margin: float = 0.0) -> Tensor:
        """[B] `-log sigmoid(reward(z+) - reward(z-) - margin)` (Eq. 7), averaged over the example's negatives."""
        from torch.nn.functional import logsigmoid

        losses = -logsigmoid(rewards[:, 1:2] - rewards[:, 2:] - margin)
        counted = self.lengths[:, 2:] > 0
        counted[:, 0] |= self.lengths[:, 1] > 0  # z+ without any z- still makes one term
        return losses.where(counted, 0.0).sum(1) / counted.sum(1).clamp(min=1)

    def fused_reasoning_losses(self, reward: str) -> Tensor:
        """[B] `bradley_terry` of that reward, for one z+ and one z-, in one kernel forward and one backward."""
        from raft_kernels.sequences_ops import example_terms

        scored = self.logprobs.new_ones(len(self.logprobs)).bool()
        terms = example_terms(self.logprobs, scored, self.cu_seqlens, reward == "log_odds", self.backend)
        return terms[1]  # the kernel's SFT term goes unused, since `loss_terms` computes its own


def _raft(scores: Scores, config: ObjectiveSettings) -> Tensor:
    """Eq. 10. A trace that is left out (Table 6) has a reward of 0."""
    if config.negatives == 1 and config.without == "neither":
        return scores.fused_reasoning_losses(config.reward)
    if config.reward == "log_odds":
        return scores.bradley_terry(scores.log_odds)
    return scores.bradley_terry(scores.means)


def _dpo(scores: Scores, config: ObjectiveSettings) -> Tensor:
    """Eq. 11."""
    return scores.bradley_terry(config.objective_beta * (scores.sums - scores.reference_sums))


def _simpo(scores: Scores, config: ObjectiveSettings) -> Tensor:
    return scores.bradley_terry(config.objective_beta * scores.means, margin=config.simpo_gamma)


def _orpo(scores: Scores, config: ObjectiveSettings) -> Tensor:
    return scores.bradley_terry(scores.log_odds)


@dataclass(frozen=True)
class Objective:
    """Which sequence an objective imitates, and the loss by which it prefers z+ to z-."""

    title: str
    imitates: Literal["answer", "positive"] | None = None  # the target of its SFT term
    prefers: Callable[[Scores, ObjectiveSettings], Tensor] | None = None  # returns each example's preference loss [B]
    beta: float = 0.0  # unless the recipe sets one
    averages_tokens: bool = False  # imitation is a mean over the batch's tokens, whatever the recipe says
    needs_reference: bool = False

    @property
    def imitated_column(self) -> int:
        """The imitated sequence's column in `Scores`."""
        return 1 if self.imitates == "positive" else 0

    @property
    def traces(self) -> Traces | None:
        """The traces that it trains on, or None if it uses the answer alone."""
        if self.prefers:
            return "pair"
        return "positive" if self.imitates == "positive" else None

    def required_traces(self, unpaired: str) -> Traces | None:
        """Returns the traces without which a row is left out. With `unpaired="keep"`, an answer is enough for RAFT."""
        if self.imitates == "answer" and unpaired == "keep":
            return None
        return self.traces


OBJECTIVES = {
    "raft": Objective("RAFT", "answer", _raft, beta=1e-3),
    "sft": Objective("SFT", "answer"),
    "cot": Objective("CoT-FT", "positive"),
    "dpo": Objective("DPO", None, _dpo, beta=0.1, needs_reference=True),
    "simpo": Objective("SimPO", None, _simpo, beta=2.0),
    "orpo": Objective("ORPO", "positive", _orpo, beta=0.1, averages_tokens=True),
}


def imitation_divisor(config: ObjectiveSettings, n_examples: int, n_imitated_tokens: int) -> int:
    """Returns the count that the imitation term is a mean over."""
    if OBJECTIVES[config.objective].averages_tokens or config.sft_average == "token":
        return n_imitated_tokens
    return n_examples


def preference_weight(config: ObjectiveSettings) -> float:
    """Returns beta; or 1 for an objective that only prefers, such as DPO, whose beta is inside the preference term."""
    return config.objective_beta if OBJECTIVES[config.objective].imitates else 1.0


def loss_terms(scores: Scores, config: ObjectiveSettings, n_imitated_tokens: int) -> tuple[Tensor, Tensor]:
    """Returns a micro-batch's shares of the imitation term and of the preference term, before beta."""
    objective = OBJECTIVES[config.objective]
    imitation = scores.logprobs.new_zeros(())
    preference = scores.logprobs.new_zeros(())
    if objective.imitates:
        divisor = imitation_divisor(config, config.batch_size, n_imitated_tokens)
        imitation = -scores.sums[:, objective.imitated_column].sum() / divisor
    if objective.prefers:
        preference = objective.prefers(scores, config).sum() / config.batch_size
    return imitation, preference


def batch_loss(scores: Scores, config: ObjectiveSettings, n_imitated_tokens: int) -> tuple[Tensor, Tensor]:
    """Returns a micro-batch's share of the global batch's loss. The shares add up to it, however the batch is split.

    Also returns its sums for the metrics [5]: the loss, its two terms, the pairs ranked rightly, and all pairs.
    `n_imitated_tokens` counts over the global batch.
    """
    import torch

    imitation, preference = loss_terms(scores, config, n_imitated_tokens)
    loss = imitation + preference_weight(config) * preference

    is_pair = (scores.lengths[:, 1:2] > 0) & (scores.lengths[:, 2:] > 0)
    is_preferred = is_pair & (scores.means[:, 1:2] > scores.means[:, 2:])  # Eq. 6
    metrics = torch.stack([loss, imitation, preference, is_preferred.sum(), is_pair.sum()])
    return loss, metrics.detach()
