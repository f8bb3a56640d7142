"""Gets a row the kind of trace that it lacks, by giving the teacher the answer to end on.

A right and a wrong answer are given in the same words, so that the two kinds of trace do not differ in style.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice
from typing import Any, Literal

from raft_fast.batch.example import Example
from raft_fast.data.classes import choice_named, label_of
from raft_fast.judge import Matcher, judge
from raft_fast.judge.classes import class_stated
from raft_fast.teacher.pools import Pool, count_verdicts
from raft_fast.teacher.prompts import Templates, teacher_prompt
from raft_fast.teacher.wording import gives_a_reason, mentions_hint

_VERDICTS = "accepted", "mentions_the_hint", "other_answer", "without_reasoning", "cut_off", "refused", "unparsed"
_MOST_CANDIDATES = 50  # among the teacher's mistakes for a label, and again among other rows' answers
_LONGEST_ANSWER = 200  # characters; a longer "answer" is a reply that was misread


class HintedPool(Pool):
    """A row's completions for the prompt that gives `hint` as the answer."""

    at_a_time = 2
    copies_written = 2  # it also stands in `filled_traces`
    kept_verdicts = ("accepted",)

    def __init__(self, row: Example, templates: Templates, hint: str, kind: Literal["positives", "negatives"]) -> None:
        super().__init__(row, templates)
        self.hint = hint
        self.kind = kind

    def prompt(self, row: Example) -> Example:
        return teacher_prompt(row, self.templates.hinted, self.hint)

    def _verdict(self, text: str, matcher: Matcher) -> tuple[str, str | None]:
        verdict, answer = super()._verdict(text, matcher)
        if verdict == "unparsed":
            return verdict, answer
        if not self._ends_on_hint(text, verdict, matcher):
            return "other_answer", answer
        if mentions_hint(text, self.row.question_with_choices, self.templates, self.hint):
            return "mentions_the_hint", answer
        # A teacher that is given the answer needs no reasoning to be right, so more is asked of its words.
        stated = self.hint if answer == text.strip() else answer
        has_reason = gives_a_reason(text, self.row, self.templates.hint_wording, stated)
        if verdict.endswith("without_reasoning") or not has_reason:
            return "without_reasoning", answer
        return "accepted", answer

    def _ends_on_hint(self, text: str, verdict: str, matcher: Matcher) -> bool:
        if self.kind == "positives":
            return verdict.startswith("right")
        labelled_with_hint = replace(self.row, answer=self.hint, other_answers=())
        return verdict.startswith("wrong") and judge(text, labelled_with_hint, matcher).verdict == "right"

    @property
    def has_enough(self) -> bool:
        return "accepted" in self.verdicts


def _most_similar_first(answers: Sequence[str], label: str) -> list[str]:
    similarity = SequenceMatcher(None, b=label[:_LONGEST_ANSWER])

    def distance(answer: str) -> float:
        similarity.set_seq1(answer[:_LONGEST_ANSWER])
        return -similarity.ratio()

    return sorted(answers, key=distance)


class _WrongAnswers:
    """Chooses a plausible wrong answer for a row, from its choices and from what the teacher has answered.

    The answer is part of the prompt, so stored journals depend on the order of the candidates.
    """

    def __init__(self, pools: Sequence[Pool], matcher: Matcher) -> None:
        self._matcher = matcher
        self._mistakes: dict[str, Counter[str]] = defaultdict(Counter)  # by label
        for pool in pools:
            mistakes = self._mistakes[label_of(pool.row)]
            for verdict, answer in zip(pool.verdicts, pool.answers, strict=True):
                if verdict.startswith("wrong") and answer and len(answer) <= _LONGEST_ANSWER:
                    named = choice_named(answer, pool.row.choices) or class_stated(answer, pool.row.classes)
                    if named or not pool.row.classes:  # an invented class is no mistake to argue for
                        mistakes[named or answer] += 1
        self._all_answers = sorted(set(self._mistakes).union(*self._mistakes.values()))
        self._ranked_mistakes: dict[str, list[str]] = {}  # by label, since many rows may have the same

    def choose(self, row: Example) -> str | None:
        """Returns the first candidate that the judge takes for wrong, or None."""
        for answer in self._candidates(row):
            if self._matcher(answer, row) is False:
                return answer
        return None

    def _candidates(self, row: Example) -> Iterator[str]:
        """Yields what the teacher took this label for; then the other choices, or the most similar other answers."""
        label = label_of(row)
        mistakes = self._mistakes[label]
        rng = random.Random(row.id)
        if row.choices:
            shuffled = rng.sample(row.choices, len(row.choices))
            yield from sorted(shuffled, key=lambda answer: -mistakes[answer])
            return
        if label not in self._ranked_mistakes:
            similar = _most_similar_first(list(mistakes), label)
            self._ranked_mistakes[label] = sorted(similar, key=lambda answer: -mistakes[answer])
        yield from islice(self._ranked_mistakes[label], _MOST_CANDIDATES)
        answers = row.classes or self._all_answers
        others = rng.sample(answers, min(len(answers), _MOST_CANDIDATES))
        yield from _most_similar_first(others, label)


def hinted_pools(pools: Sequence[Pool], matcher: Matcher) -> list[HintedPool]:
    """Returns an empty pool for each kind of trace that a row lacks, unless no wrong answer is known for it."""
    wrong_answers = _WrongAnswers(pools, matcher)
    hinted = []
    for pool in pools:
        row = pool.with_traces
        if not row.positives:
            hinted.append(HintedPool(row, pool.templates, label_of(row), "positives"))
        if not row.negatives:
            hint = wrong_answers.choose(row)
            if hint:
                hinted.append(HintedPool(row, pool.templates, hint, "negatives"))
    return hinted


def with_filled_traces(rows: Sequence[Example], pools: Sequence[HintedPool]) -> list[Example]:
    """Returns the rows with the accepted traces added, and marked as filled."""
    by_id = {row.id: row for row in rows}
    for pool in pools:
        row = by_id[pool.row.id]
        traces = pool.texts("accepted")
        if pool.kind == "positives":
            row = replace(row, positives=row.positives + traces)
        else:
            row = replace(row, negatives=row.negatives + traces)
        by_id[row.id] = replace(row, filled_traces=row.filled_traces + traces)
    return list(by_id.values())


def summarise_filling(
    before: Sequence[Example], after: Sequence[Example], pools: Sequence[HintedPool]
) -> dict[str, Any]:
    """Returns the counts of rows with a pair before and after filling, and of the hinted completions by verdict."""
    asked = Counter(pool.kind for pool in pools)
    filled = Counter(pool.kind for pool in pools if pool.has_enough)
    return {
        "rows": {
            "paired_before": sum(row.has_pair for row in before),
            "paired_after": sum(row.has_pair for row in after),
            "asked_for_right": asked["positives"],
            "got_right": filled["positives"],
            "asked_for_wrong": asked["negatives"],
            "got_wrong": filled["negatives"],
            "with_no_wrong_answer_to_ask_for": sum(not row.negatives for row in before) - asked["negatives"],
        },
        "completions": count_verdicts(pools, _VERDICTS),
    }
