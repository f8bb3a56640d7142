"""The loss, its two terms and the RDA, over many batches and all ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from raft_fast.config import ObjectiveConfig
from raft_fast.objectives import imitation_divisor, preference_weight


class Size(NamedTuple):
    """Of one batch, or of a step: all its accumulated batches on all ranks."""

    n_examples: int
    n_imitated_tokens: int
    n_batches: int = 1


class Metrics:
    """Gives the metrics that the added batches would have as one batch."""

    def __init__(self, config: ObjectiveConfig, device: torch.device) -> None:
        self._config = config
        self._totals = torch.zeros(6, device=device)

    def add(self, sums: Tensor, batch: Size, step: Size) -> None:
        """Takes a batch's sums from `batch_loss`, which has divided both terms by the size of the `step`."""
        _, sft, reasoning, n_preferred, n_pairs = sums
        sft = sft * imitation_divisor(self._config, step.n_examples, step.n_imitated_tokens)
        self._totals[:4] += torch.stack([sft, reasoning * step.n_examples, n_preferred, n_pairs])
        self._totals[4] += imitation_divisor(self._config, batch.n_examples, batch.n_imitated_tokens)
        self._totals[5] += batch.n_examples

    def take(self, accelerator: Any) -> tuple[dict[str, float], int]:
        """Returns the metrics and the number of examples, and starts anew. All ranks must call it."""
        sft, reasoning, n_preferred, n_pairs, sft_count, n_examples = accelerator.reduce(self._totals, "sum").tolist()
        self._totals.zero_()
        if not n_examples:
            return {}, 0
        sft /= max(sft_count, 1)
        reasoning /= n_examples
        loss = sft + preference_weight(self._config) * reasoning
        metrics = {"loss": loss, "sft_loss": sft, "reasoning_loss": reasoning}
        if n_pairs:
            metrics["rda"] = n_preferred / n_pairs
        return metrics, int(n_examples)
