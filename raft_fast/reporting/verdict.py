"""Works out whether RAFT beat SFT, from the methods' predictions and training metrics."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from raft_fast.errors import UserError
from raft_fast.reporting.paired import paired_difference

Record = dict[str, Any]
UNTRAINED = "Untrained"
SFT = "SFT"

_LAST_SHARE = 0.1  # of a run's steps, which stand for its end


@dataclass(frozen=True)
class Outcome:
    """What one method gave with one seed. The lists hold the lines of the files of those names."""

    test: Sequence[Record]  # predictions.jsonl
    validation: Sequence[Record] = ()  # likewise
    steps: Sequence[Record] = ()  # metrics.jsonl
    decode: str | None = "free"  # how the test rows were answered


def _mean(rows: Sequence[Record], name: str) -> float | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    if not values:
        return None
    return statistics.fmean(values)


def _metrics(seeds: Sequence[Outcome], batch_size: int) -> Record:
    """Returns a method's means over its seeds."""
    test: list[Record] = []
    validation: list[Record] = []
    last_steps: list[Record] = []
    seconds = 0.0
    n_tokens = 0.0
    for seed in seeds:
        test += seed.test
        validation += seed.validation
        n_last = max(round(_LAST_SHARE * len(seed.steps)), 1)
        last_steps += seed.steps[-n_last:]
        for step in seed.steps:
            step_seconds = batch_size / step["examples_per_second"]
            seconds += step_seconds
            n_tokens += step["tokens_per_second"] * step_seconds
    return {
        "decode": seeds[0].decode,
        "accuracy": _mean(test, "correct"),
        "accuracy_by_seed": [_mean(seed.test, "correct") for seed in seeds],
        "unreadable": _mean(test, "unreadable"),
        "output_tokens": _mean(test, "output_tokens"),
        "validation_accuracy": _mean(validation, "correct"),
        "validation_log_probability": _mean(validation, "answer_logprob"),
        "training_seconds": seconds / len(seeds),
        "training_tokens": round(n_tokens / len(seeds)),
        "final_sft_loss": _mean(last_steps, "sft_loss"),
        "final_training_rda": _mean(last_steps, "rda"),
        "final_reasoning_share": _mean(last_steps, "reasoning_share"),
    }


def _by_row(method: str, seeds: Sequence[Outcome], ids: Sequence[str], field: str) -> list[list[Any]]:
    """Returns that field of the test predictions as [seed, row], with the rows in the order of `ids`."""
    table = []
    for seed in seeds:
        if sorted(row["id"] for row in seed.test) != sorted(ids):
            raise UserError(f"the predictions of {method} are not for the comparison's {len(ids):,} test rows")
        values = {row["id"]: row[field] for row in seed.test}
        table.append([values[name] for name in ids])
    return table


def _against_sft(method: str, outcomes: Mapping[str, Sequence[Outcome]], groups: Mapping[str, int]) -> Record | None:
    """Sets each of the method's answers against SFT's to the same row, with the same seed.

    Returns None unless all their seeds answered in one way: ranking alone is worth more than most methods.
    """
    baseline = outcomes[SFT]
    seeds = list(outcomes[method])
    if len({seed.decode for seed in [*seeds, *baseline]}) > 1:
        return None
    if method == UNTRAINED:
        seeds *= len(baseline)
    ids = list(groups)
    marks = _by_row(method, seeds, ids, "correct")
    sft_marks = _by_row(SFT, baseline, ids, "correct")
    difference = paired_difference(marks, sft_marks, list(groups.values()))

    replies = _by_row(method, seeds, ids, "output")
    sft_replies = _by_row(SFT, baseline, ids, "output")
    n_different = 0
    for of_seed, of_sft_seed in zip(replies, sft_replies, strict=True):
        n_different += sum(reply != other for reply, other in zip(of_seed, of_sft_seed, strict=True))
    return asdict(difference) | {"verdict": difference.verdict, "different": n_different}


def compare_outcomes(
    outcomes: Mapping[str, Sequence[Outcome]], candidates: Sequence[str], batch_size: int, groups: Mapping[str, int]
) -> Record:
    """Returns each method's metrics, its difference from SFT, and the verdict on the chosen one of `candidates`.

    The choice reads the validation rows alone: accuracy, and the answers' likelihood to break a tie.
    `groups` is {a test row's id: the number of its group}.
    """
    methods = {name: _metrics(seeds, batch_size) for name, seeds in outcomes.items()}
    for name, metrics in methods.items():
        if name != SFT:
            metrics["against_sft"] = _against_sft(name, outcomes, groups)

    def on_validation_rows(name: str) -> tuple[float, float]:
        return methods[name]["validation_accuracy"], methods[name]["validation_log_probability"]

    chosen = max(candidates, key=on_validation_rows)
    if methods[chosen]["against_sft"] is None:
        raise UserError(f"the runs of {chosen} and SFT answered in different ways; pass --decode free to compare them")
    recommended = SFT
    if methods[chosen]["against_sft"]["mean"] > 0:
        recommended = chosen
    return {
        "verdict": methods[chosen]["against_sft"]["verdict"],
        "chosen": chosen,
        "recommended": recommended,
        "candidates": list(candidates),
        "seeds": len(outcomes[SFT]),
        "test_rows": len(groups),
        "test_groups": len(set(groups.values())),
        "methods": methods,
    }
