"""Sorts a row's completions into right and wrong traces (Eq. 5), and sums up how the teacher did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raft_fast.data.answers import Matcher, holds_reasoning, is_right, split_answer
from raft_fast.data.example import Example
from raft_fast.teacher.completions import Completion

_VERDICTS = "right", "wrong", "right_without_reasoning", "wrong_without_reasoning", "cut_off", "refused", "unparsed"


def verdict(completion: Completion, row: Example, matcher: Matcher) -> str:
    """Only "right" and "wrong" are trained on."""
    if completion.ending != "finished":
        return completion.ending
    reasoning, answer = split_answer(completion.text)
    if answer is None and (bare := is_right(completion.text, row)) is not None and (bare or row.choices):
        reasoning, answer = "", completion.text  # no more than "C. school"
    if answer is None or (matches := matcher(answer, row)) is None:
        return "unparsed"
    return ("right" if matches else "wrong") + ("" if holds_reasoning(reasoning) else "_without_reasoning")


@dataclass(frozen=True)
class Pool:
    row: Example
    completions: list[Completion]
    verdicts: list[str]

    @property
    def with_traces(self) -> Example:
        """The traces that the row already had are kept."""
        right, wrong = (
            tuple(c.text for c, verdict in zip(self.completions, self.verdicts, strict=True) if verdict == wanted)
            for wanted in ("right", "wrong")
        )
        return replace(self.row, positives=self.row.positives + right, negatives=self.row.negatives + wrong)


def summarise(pools: Sequence[Pool]) -> dict[str, Any]:
    verdicts = Counter(verdict for pool in pools for verdict in pool.verdicts)
    kinds = Counter(("right" in pool.verdicts, "wrong" in pool.verdicts) for pool in pools)
    n_right = verdicts["right"] + verdicts["right_without_reasoning"]
    n_answered = n_right + verdicts["wrong"] + verdicts["wrong_without_reasoning"]
    several = [pool for pool in pools if len(pool.completions) > 1]
    return {
        "rows": {
            "total": len(pools),
            "both_kinds": kinds[True, True],
            "all_right": kinds[True, False],
            "all_wrong": kinds[False, True],
            "no_trace": kinds[False, False],
            "without_variety": sum(len(set(pool.completions)) == 1 for pool in several),
        },
        "completions": {"total": verdicts.total()} | {name: verdicts[name] for name in _VERDICTS},
        "teacher_accuracy": n_right / n_answered if n_answered else None,  # over the completions with an answer
    }
