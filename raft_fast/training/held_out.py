"""Scores held-out rows on the same packed path that trains."""

from collections.abc import Sequence

import torch

from raft_fast.config import TrainConfig
from raft_fast.data.example import Example
from raft_fast.data.sampling import draw_pair
from raft_fast.objectives import raft_sequences
from raft_fast.packing.sequences import SequenceEncoder
from raft_fast.packing.tree import PackedBatch, micro_batches
from raft_fast.training.engine import Engine
from raft_kernels.sequences_torch import sequence_sums

_ROWS_AT_ONCE = 256  # for each rank; bounds the tokens held in memory


def _sequence_logprobs(engine: Engine, batches: Sequence[PackedBatch]) -> list[float]:
    sums = [sequence_sums(logprobs, batch.cu_seqlens) for batch, logprobs in engine.forward_each(batches)]
    return torch.cat(sums).tolist()


@torch.no_grad()
def score_held_out(
    engine: Engine, encoder: SequenceEncoder, examples: Sequence[Example], config: TrainConfig
) -> dict[str, float | None]:
    """Accuracy is over the rows with choices: right if the answer is likelier than every other choice.

    RDA (Eq. 6) is over the rows with a pair, on one seeded pair for each. In both, a tie is a miss.
    """
    engine.model.eval()
    totals = torch.zeros(6, dtype=torch.float64)
    chunk = _ROWS_AT_ONCE * engine.ranks.count
    for start in range(0, len(examples), chunk):
        rows = engine.ranks.share(examples[start : start + chunk])
        groups = [
            raft_sequences(encoder, draw_pair(row, config.seed, 0)) + encoder.answers(row, row.wrong_answers() or ())
            for row in rows
        ]
        scores = iter(_sequence_logprobs(engine, micro_batches(groups, config.micro_batch_tokens, config.sharing)))
        for row, group in zip(rows, groups, strict=True):
            answer, positive, negative, *wrong = (next(scores) for _ in group)
            n_positive, n_negative = len(group[1].reply), len(group[2].reply)
            is_right = bool(wrong) and answer > max(wrong)
            is_preferred = row.has_pair and positive / n_positive > negative / n_negative
            totals += torch.tensor(
                [-answer, is_right, bool(wrong), is_preferred, n_positive < n_negative, row.has_pair]
            )

    loss, right, with_choices, preferred, shorter, with_pair = engine.ranks.sum(totals).tolist()
    return {
        "rows": len(examples),
        "rows_with_choices": int(with_choices),
        "rows_with_pair": int(with_pair),
        "sft_loss": loss / len(examples),
        "accuracy": right / with_choices if with_choices else None,
        "rda": preferred / with_pair if with_pair else None,
        "shorter_is_right": shorter / with_pair if with_pair else None,
    }
