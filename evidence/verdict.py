"""How often is `compare`'s verdict a false finding, and how often does it find a real effect? A simulation.

Run it as `python -m evidence.verdict`.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from raft_fast.reporting.paired import paired_difference

GROUP_SIZES = {
    "400 of 1": [1] * 400,
    "40 of 10": [10] * 40,
    "8 of 50": [50] * 8,
    "3 of 50": [50] * 3,
    "1 to 20": list(range(1, 21)),
    "one of 200, 100 of 1": [200] + [1] * 100,
    "40 in a long tail": [200 // rank for rank in range(1, 41)],
}
_N_TRIALS = 2000


def made_up(
    rng: np.random.Generator,
    effect: float,
    sizes: Sequence[int] = (1,) * 600,
    n_seeds: int = 3,
    seed_spread: float = 0.0,
    group_spread: float = 0.0,
    losing_share: float = 0.5,
    shared: float = 0.7,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns whether each of two methods has each row right, [seed, row], and each row's group.

    The first method's true gain in accuracy is `effect`. It is `group_spread` lower in a `losing_share` of the groups,
    and so much higher in the others that the mean stays. In a `shared` part of the answers, both have the same luck.
    """
    groups = np.repeat(np.arange(len(sizes)), sizes)
    accuracy = rng.uniform(0.3, 0.7, len(groups))
    is_losing = rng.random(len(sizes)) < losing_share
    of_group = np.where(is_losing, -group_spread, group_spread * losing_share / (1 - losing_share))
    gain = effect + rng.normal(0, seed_spread, (n_seeds, 1)) + of_group[groups]
    luck = rng.random((2, n_seeds, len(groups)))
    own_luck = np.where(rng.random(luck[0].shape) < shared, luck[0], luck[1])
    return own_luck < accuracy + gain, luck[0] < accuracy, groups


def found_shares(n_trials: int, effect: float, sizes: Sequence[int], **noise: float) -> tuple[float, float]:
    """Returns the share of trials that give "better" or "worse": counting groups, and counting rows as independent."""
    rng = np.random.default_rng(0)
    n_by_groups = 0
    n_by_rows = 0
    for _ in range(n_trials):
        first, second, groups = made_up(rng, effect, sizes, **noise)  # type: ignore[arg-type]
        rows = range(len(groups))
        n_by_groups += paired_difference(first.tolist(), second.tolist(), groups.tolist()).verdict != "can't tell"
        n_by_rows += paired_difference(first.tolist(), second.tolist(), rows).verdict != "can't tell"
    return n_by_groups / n_trials, n_by_rows / n_trials


def main() -> None:
    print(f"Findings in {_N_TRIALS} trials with 3 seeds, counting groups (and counting rows)")
    for (name, sizes), losing_share in itertools.product(GROUP_SIZES.items(), (0.5, 0.2)):
        by_groups, by_rows = found_shares(_N_TRIALS, 0, sizes, group_spread=0.25, losing_share=losing_share)
        print(f"no effect; groups: {name}; {losing_share:.0%} of them lose: {by_groups:.1%} ({by_rows:.1%})")
    for n_groups in (8, 12, 16):  # the hardest case: so few often lack the losing kind
        by_groups, by_rows = found_shares(_N_TRIALS, 0, [200] * n_groups, group_spread=0.3, losing_share=0.2)
        print(f"no effect; groups: {n_groups} of 200; 20% of them lose 30 points: {by_groups:.1%} ({by_rows:.1%})")
    by_groups, _ = found_shares(_N_TRIALS, 0.1, [50] * 12)
    print(f"an effect of 10 points; 12 groups of 50: {by_groups:.1%}")
    for n_rows in (200, 400, 1000):
        by_groups, _ = found_shares(_N_TRIALS, 0.05, [1] * n_rows)
        print(f"an effect of 5 points; {n_rows} single rows: {by_groups:.1%}")


if __name__ == "__main__":
    main()
