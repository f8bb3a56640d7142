"""DPO's reference: the starting policy's log-probability of every reply that the run will draw.

The draws follow from the seed, so they can be scored before the first step, and no second model is needed.
"""

import logging
from collections.abc import Sequence

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import Draw, global_batch, replies_of
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import ObjectiveConfig
from raft_fast.engine.engine import Engine
from raft_fast.objectives import OBJECTIVES

logger = logging.getLogger(__name__)


def _drawn_traces(examples: Sequence[Example], config: ObjectiveConfig) -> dict[Example, list[str]]:
    """Returns the distinct traces that the run draws for each row, in the order of their first use."""
    drawn: dict[Example, list[str]] = {}
    for step in range(1, config.steps + 1):
        for draw in global_batch(examples, step, config):
            known = drawn.setdefault(draw.example, [])
            _, *traces = replies_of(draw, config)
            for trace in traces:
                if trace and trace not in known:
                    known.append(trace)
    return drawn


class Reference:
    """`scores` holds, for each drawn row, the log-probabilities of its traces, and then of its answer if that trains.

    A resumed run passes the `scores` of its first start, since its model is no longer the starting policy.
    """

    def __init__(
        self,
        engine: Engine,
        encoder: SequenceEncoder,
        examples: Sequence[Example],
        config: ObjectiveConfig,
        scores: list[list[float]] | None = None,
    ) -> None:
        drawn = _drawn_traces(examples, config)
        with_answer = OBJECTIVES[config.objective].imitates == "answer"

        def score(rows: Sequence[Example]) -> list[list[float]]:
            groups = []
            for row in rows:
                sequences = encoder.traces(row, drawn[row])
                if with_answer:
                    sequences = sequences + encoder.answers(row, [row.answer])
                groups.append(sequences)
            return engine.score(groups)

        if scores is None:
            logger.info("scoring %d traces under the starting policy", sum(map(len, drawn.values())))
            scores = engine.ranks.map(score, list(drawn))
        self.scores = scores
        self._config = config
        self._answers: dict[str, float] = {}
        self._traces: dict[str, dict[str, float]] = {}
        for row, values in zip(drawn, scores, strict=True):
            self._answers[row.id] = values[-1] if with_answer else 0.0
            self._traces[row.id] = dict(zip(drawn[row], values, strict=False))

    def sums(self, draw: Draw) -> list[float]:
        """Returns the log-probabilities of y, z+ and each z-, with 0 for one that is left out."""
        row_id = draw.example.id
        _, *traces = replies_of(draw, self._config)
        sums = [self._answers[row_id]]
        for trace in traces:
            sums.append(0.0 if trace is None else self._traces[row_id][trace])
        return sums
