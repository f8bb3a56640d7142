"""Fits the temperature that turns a ranking's log-probabilities into a confidence."""

import math
from collections.abc import Sequence

import numpy as np

from raft_fast.batch.example import Example
from raft_fast.batch.trie import Ranking
from raft_fast.evaluation.replies import RowReply
from raft_fast.judge import Matcher, judge

_TEMPERATURES = 0.1, 100.0


def fit_temperature(rankings: Sequence[Ranking], is_right: Sequence[bool]) -> float:
    """Returns the temperature at which each likeliest answer's probability best predicts whether it is right."""
    from scipy.optimize import minimize_scalar  # here, since it takes a second to import

    # Platt's targets: a few rows that are all right do not justify certainty.
    n_right = sum(is_right)
    n_wrong = len(is_right) - n_right
    targets = np.where(is_right, (n_right + 1) / (n_right + 2), 1 / (n_wrong + 2))

    def log_loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        confidences = np.array([ranking.probabilities(temperature)[0] for ranking in rankings])
        confidences = confidences.clip(max=1 - 1e-15)
        return -np.mean(targets * np.log(confidences) + (1 - targets) * np.log1p(-confidences))

    return math.exp(minimize_scalar(log_loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


def fitted_temperature(rows: Sequence[Example], replies: Sequence[RowReply], matcher: Matcher) -> float | None:
    """Returns the temperature for those replies to held-out rows, or None if none was ranked."""
    rankings = []
    is_right = []
    for row, reply in zip(rows, replies, strict=True):
        if reply.ranking and reply.text:
            rankings.append(reply.ranking)
            is_right.append(judge(reply.text, row, matcher).verdict == "right")
    return fit_temperature(rankings, is_right) if rankings else None
