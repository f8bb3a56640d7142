"""What is minimised: which sequences an example needs, and the loss as a function of their log-probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raft_fast.config import TrainConfig
from raft_fast.data.sampling import Draw
from raft_fast.packing.sequences import NO_TRACE, SequenceEncoder, TokenSequence
from raft_kernels.loss import loss_from_logprobs


def raft_sequences(encoder: SequenceEncoder, draw: Draw) -> list[TokenSequence]:
    """x -> y, x~ -> z+ and x~ -> z-."""
    answer = encoder.answers(draw.example, [draw.example.answer])
    if draw.positive is None or draw.negative is None:
        return [*answer, NO_TRACE, NO_TRACE]
    return answer + encoder.traces(draw.example, [draw.positive, draw.negative])


@dataclass(frozen=True)
class RaftObjective:
    """Eq. 10 for one global batch. Each micro-batch gives its share, so the shares add up however it is cut."""

    config: TrainConfig
    n_answer_tokens: int  # in the global batch

    def __call__(self, logprobs: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
        """The share of the loss, and figures that `metrics` takes once they are summed over the global batch."""
        config, scored = self.config, torch.ones_like(logprobs, dtype=torch.bool)
        terms = loss_from_logprobs(logprobs, scored, cu_seqlens, config.beta, config.reward, config.loss_backend)
        sft = terms.sft_losses.sum() / (self.n_answer_tokens if config.sft_average == "token" else config.batch_size)
        reasoning = terms.reasoning_losses.sum() / config.batch_size
        loss = sft + config.beta * reasoning
        return loss, torch.stack([loss, sft, reasoning, terms.prefers_positive.sum(), terms.has_pair.sum()]).detach()

    @staticmethod
    def metrics(figures: Tensor) -> dict[str, float | None]:
        loss, sft, reasoning, preferred, pairs = figures.tolist()
        return {"loss": loss, "sft_loss": sft, "reasoning_loss": reasoning, "rda": preferred / pairs if pairs else None}
