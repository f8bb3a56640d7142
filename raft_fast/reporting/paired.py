"""The difference in accuracy between two methods that had the same seeds and the same test rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Marks = Sequence[Sequence[bool]]  # [seed, row]: whether the answer is right

_UNSEEN_GAIN = 1.9  # times the largest that was seen. At 1.5, a rare kind of group gives over 5% false findings.


@dataclass(frozen=True)
class Difference:
    """In shares of the rows. The interval is 95%, and is about new groups of rows and new seeds alike."""

    mean: float
    low: float
    high: float
    by_seed: list[float]
    seeds_share: float  # of the interval's width, which would go with very many seeds
    won: int  # answers, over all seeds, that only the first method has right
    lost: int

    @property
    def verdict(self) -> Literal["better", "worse", "can't tell"]:
        """One seed cannot show how much of a difference is the seed's."""
        if len(self.by_seed) == 1 or self.low <= 0 <= self.high:
            return "can't tell"
        if self.low > 0:
            return "better"
        return "worse"


def _critical_value(degrees_of_freedom: int) -> float:
    from scipy.stats import t  # here, since it takes a second to import

    return float(t.ppf(0.975, degrees_of_freedom))


def _with_a_won_and_a_lost_group(gains: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's mean gain over the seeds and its size, followed by those of two made-up groups.

    Without them a few disagreements that point one way would look certain, though few groups may just lack a rare
    kind that points the other. One is won and one is lost, by more than any real group was with any seed where its size
    allows. For single rows that is Bonett and Price's adjustment.
    """
    size = np.median(sizes)
    largest = max(np.abs(gains).max(), 1)
    gain = max(min(_UNSEEN_GAIN * largest, size), largest)
    return np.append(gains.mean(0), [gain, -gain]), np.append(sizes, [size, size])


def _margin_of_seeds(gains: np.ndarray, sizes: np.ndarray) -> float:
    """Returns the squared half-width, in rows, that the seeds add to the interval over the groups.

    The noise of single answers is in both, so it is taken out here. There are few seeds, so each part keeps its own
    degrees of freedom (Banerjee's rule).
    """
    n_seeds, n_groups = gains.shape
    if n_seeds == 1:
        return 0.0
    by_seed = gains.sum(1)
    margin = _critical_value(n_seeds - 1) ** 2 * by_seed.var(ddof=1) / n_seeds
    seed_effects = np.outer(by_seed - by_seed.mean(), sizes / sizes.sum())
    residuals = gains - gains.mean(0) - seed_effects
    noise = (residuals**2).sum() / (n_seeds - 1) * n_groups / max(n_groups - 1, 1)
    counted_twice = _critical_value(n_groups + 1) ** 2 * noise / n_seeds
    return max(margin - counted_twice, 0.0)


def _interval(gains: np.ndarray, sizes: np.ndarray, margin_of_seeds: float) -> tuple[float, float]:
    """Returns Fieller's interval: each share d for which a t-test finds the mean of gains - d * sizes to be 0.

    The test is on the groups' sums, so it keeps its level when their sizes are uneven.
    """
    n_groups = len(sizes)
    spread = _critical_value(n_groups - 1) ** 2 * n_groups * np.cov(gains, sizes)
    # The test accepts d where a * d**2 - 2 * b * d + c <= 0.
    a = sizes.sum() ** 2 - spread[1, 1]
    b = gains.sum() * sizes.sum() - spread[0, 1]
    c = gains.sum() ** 2 - spread[0, 0] - margin_of_seeds
    if a <= 0:  # most rows are in a few groups, and nothing can be ruled out
        return -1.0, 1.0
    root = math.sqrt(b**2 - a * c)
    return float((b - root) / a), float((b + root) / a)


def paired_difference(first: Marks, second: Marks, groups: Sequence[int]) -> Difference:
    """Returns the first method's accuracy minus the second's, with groups and seeds as crossed random effects.

    `groups` has a number for each row. Rows with the same number, such as questions about one image, tend to be won
    or lost together, so they count as one observation.
    """
    differences = np.array(first, float) - np.array(second, float)
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    gains = np.stack([np.bincount(group_of_row, of_seed) for of_seed in differences])  # [seed, group], in rows
    padded_gains, padded_sizes = _with_a_won_and_a_lost_group(gains, sizes)
    low, high = _interval(padded_gains, padded_sizes, _margin_of_seeds(gains, sizes))
    rows_low, rows_high = _interval(padded_gains, padded_sizes, 0.0)
    mean = float(differences.mean())
    return Difference(
        mean=mean,
        low=max(min(low, mean), -1.0),
        high=min(max(high, mean), 1.0),
        by_seed=differences.mean(1).tolist(),
        seeds_share=1 - (rows_high - rows_low) / (high - low),
        won=int((differences > 0).sum()),
        lost=int((differences < 0).sum()),
    )
