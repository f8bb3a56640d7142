"""The loss, its two terms and the RDA, summed over batches and ranks."""

from typing import Any

import torch
from torch import Tensor

from raft_fast.config import ObjectiveConfig
from raft_fast.objectives import imitation_divisor, preference_weight


def _named(sft: float, reasoning: float, n_preferred: float, n_pairs: float) -> dict[str, float]:
    metrics = {"sft_loss": sft, "reasoning_loss": reasoning}
    if n_pairs:
        metrics["rda"] = n_preferred / n_pairs
    return metrics


class TrainingMetrics:
    """The means over the steps since the last log line, as `Trainer`'s own loss is."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(5, device=device)
        self._n_steps = 0

    def count_step(self) -> None:
        self._n_steps += 1

    def add(self, sums: Tensor) -> None:
        """Takes `batch_loss`'s sums, whose terms are a batch's shares of its step's."""
        self._sums += sums

    def result(self, accelerator: Any) -> dict[str, float]:
        """All ranks must call it."""
        if not self._n_steps:
            return {}
        _, sft, reasoning, n_preferred, n_pairs = accelerator.reduce(self._sums, "sum").tolist()
        return _named(sft / self._n_steps, reasoning / self._n_steps, n_preferred, n_pairs)


class EvaluationMetrics:
    """The metrics that the whole dataset would have as one batch."""

    def __init__(self, config: ObjectiveConfig, device: torch.device) -> None:
        self._config = config
        self._sums = torch.zeros(6, device=device)

    def add(self, sums: Tensor, n_examples: int, n_tokens: int) -> None:
        """Takes `batch_loss`'s sums, whose terms are means over a batch of so many examples and imitated tokens."""
        _, sft, reasoning, n_preferred, n_pairs = sums
        sft_count = imitation_divisor(self._config, n_examples, n_tokens)
        self._sums[:4] += torch.stack([sft * sft_count, reasoning * n_examples, n_preferred, n_pairs])
        self._sums[4] += sft_count
        self._sums[5] += n_examples

    def result(self, accelerator: Any) -> tuple[dict[str, float], int]:
        """Returns the metrics and the number of examples. All ranks must call it."""
        sft, reasoning, n_preferred, n_pairs, sft_count, n_examples = accelerator.reduce(self._sums, "sum").tolist()
        if not n_examples:
            return {}, 0
        sft /= max(sft_count, 1)
        reasoning /= n_examples
        loss = sft + preference_weight(self._config) * reasoning
        return {"loss": loss} | _named(sft, reasoning, n_preferred, n_pairs), int(n_examples)
