"""DPO's reference: the starting policy's log-probability of every reply that the run will draw.

The draws follow from the seed, so they can be scored before the first step, and no second model is needed.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import Draw, global_batch, replies_of
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import ObjectiveConfig
from raft_fast.engine.engine import Engine
from raft_fast.objectives import OBJECTIVES

logger = logging.getLogger(__name__)


class Reference:
    def __init__(
        self,
        engine: Engine,
        encoder: SequenceEncoder,
        examples: Sequence[Example],
        config: ObjectiveConfig,
        scores: list[list[float]] | None = None,
    ) -> None:
        """A resumed run passes the `scores` of its first start, since its model has moved on from that policy."""
        self._config = config
        drawn: dict[Example, dict[str, None]] = defaultdict(dict)  # in order, so that all ranks agree on it
        for step in range(1, config.steps + 1):
            for draw in global_batch(examples, step, config):
                drawn[draw.example].update(dict.fromkeys(filter(None, replies_of(draw, config)[1:])))
        with_answer = OBJECTIVES[config.objective].imitates == "answer"

        def score(rows: Sequence[Example]) -> list[list[float]]:
            answers = [encoder.answers(row, [row.answer]) if with_answer else [] for row in rows]
            return engine.score(
                [encoder.traces(row, drawn[row]) + answer for row, answer in zip(rows, answers, strict=True)]
            )

        if scores is None:
            logger.info("scoring %d traces under the starting policy", sum(map(len, drawn.values())))
            scores = engine.ranks.map(score, list(drawn))
        self.scores = scores  # for each row, its traces' and then its answer's
        self._answers = {row.id: values[-1] if with_answer else 0.0 for row, values in zip(drawn, scores, strict=True)}
        self._traces = {
            row.id: dict(zip(drawn[row], values, strict=False)) for row, values in zip(drawn, scores, strict=True)
        }

    def sums(self, draw: Draw) -> list[float]:
        """Returns the log-probabilities of y, z+ and each z-, with 0 for one that is left out."""
        row, (_, *traces) = draw.example.id, replies_of(draw, self._config)
        return [self._answers[row], *(0.0 if trace is None else self._traces[row][trace] for trace in traces)]
