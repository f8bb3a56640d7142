"""Gets a row the kind of trace that it lacks, by giving the teacher the answer to end on.

A right and a wrong answer are given in the same words, so that the two kinds of trace do not differ in style.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any, ClassVar

from raft_fast.batch.example import Example
from raft_fast.data.classes import choice_named, label_of
from raft_fast.judge import Matcher, judge
from raft_fast.teacher.prompts import Completion, Templates
from raft_fast.teacher.sampling import Pool, verdict_of

_VERDICTS = "accepted", "mentions_the_hint", "other_answer", "without_reasoning", "cut_off", "refused", "unparsed"
_MOST_CANDIDATES = 50  # among other rows' answers
_LONGEST_ANSWER = 200  # characters; a longer "answer" is a reply that was misread
_QUOTED_WORDS = 5  # so many of the hint's words in a row are a quotation
_ANSWER = r"(?:answer|label|option|choice|conclusion|solution)"
_BEING_TOLD = re.compile(
    rf"""\b(?: (?:the|this|that|your|a)\ hints?(?!\ of\b)
      | (?:I|we)(?:'m|'re|'ve|\ am|\ are|\ was|\ were|\ have)(?:\ been)?\ (?:told|instructed|informed|supposed\ to)
      | (?:I|we)(?:'m|'re|'ve|\ am|\ are|\ was|\ were|\ have)(?:\ been)?\ given\ (?:that\ )?the\ (?:\w+\ )?{_ANSWER}
      | (?:told|tells?|telling)\ (?:me|us)\ (?:to|(?:that\ )?the\ (?:\w+\ )?{_ANSWER})
      | (?:asked|asks|wants?|needs?|have|has)\ (?:me\ |us\ )?to\ (?:argue|justify|defend|pretend|end\ (?:on|with))
      | as\ (?:instructed|hinted|told|you\ (?:said|say|stated|suggested|mentioned|indicated))
      | (?:you|the\ user|the\ prompt|the\ instructions?)\ (?:has\ |have\ )?
        (?:said|says|told|gave|gives|provided|claims?)
      | (?:given|provided|supplied|suggested|stated|specified|required|target)\ (?:correct\ |final\ )?answer\b
        (?!\ (?:choices|options))
      | answer\ (?:that\ )?(?:was\ |is\ |I\ was\ )?(?:given|provided|supplied)(?!\ (?:the|that)\b)
      | (?:given|since\ we\ know)\ (?:that\ )?the\ (?:correct\ |right\ |final\ )?answer\ (?:is|must)
      | answer\ key | ground\ truth | for\ the\ sake\ of\ argument | (?:make|makes|making)\ the\ (?:best\ )?case
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold())
    return {tuple(words[start : start + _QUOTED_WORDS]) for start in range(len(words) - _QUOTED_WORDS + 1)}


def mentions_hint(trace: str, question: str, templates: Templates) -> bool:
    """Whether the trace speaks of being told, or quotes the hint. The question's own words do not count."""
    if any(
        found[0].casefold() not in question.casefold() for found in _BEING_TOLD.finditer(trace.replace("\u2019", "'"))
    ):
        return True
    hint = set().union(*map(_phrases, templates.hint_wording)) - _phrases(templates.plain) - _phrases(question)
    return not hint.isdisjoint(_phrases(trace))


@dataclass(frozen=True, kw_only=True)
class HintedPool(Pool):
    """A row's completions for the prompt that gives `hint` as the answer."""

    hint: str
    kind: str  # "positives" or "negatives"
    templates: Templates

    at_a_time: ClassVar[int] = 2

    def verdict(self, completion: Completion, matcher: Matcher) -> tuple[str, str | None]:
        verdict, answer = verdict_of(completion, self.row, matcher)
        if verdict in ("cut_off", "refused", "unparsed"):
            return verdict, answer
        ends_on_hint = verdict.startswith("right")
        if self.kind == "negatives":
            by_hint = judge(completion.text, replace(self.row, answer=self.hint), matcher)
            ends_on_hint = verdict.startswith("wrong") and by_hint.verdict == "right"
        if not ends_on_hint:
            return "other_answer", answer
        if verdict.endswith("without_reasoning"):
            return "without_reasoning", answer
        is_told = mentions_hint(completion.text, self.row.question_with_choices, self.templates)
        return "mentions_the_hint" if is_told else "accepted", answer

    @property
    def has_enough(self) -> bool:
        return "accepted" in self.verdicts


class _WrongAnswers:
    """Chooses a plausible wrong answer for a row, from its choices and from what the teacher has answered."""

    def __init__(self, pools: Sequence[Pool], matcher: Matcher) -> None:
        self._matcher = matcher
        self._mistakes: dict[str, Counter[str]] = defaultdict(Counter)  # by label
        for pool in pools:
            row = pool.row
            for verdict, answer in zip(pool.verdicts, pool.answers, strict=True):
                if verdict.startswith("wrong") and answer and len(answer) <= _LONGEST_ANSWER:
                    self._mistakes[label_of(row)][choice_named(answer, row.choices) or answer] += 1
        labels = {label_of(pool.row) for pool in pools}
        self._elsewhere = sorted(labels.union(*self._mistakes.values()))

    def __call__(self, row: Example) -> str | None:
        """First what the teacher took this label for; then any other choice, or the most similar other answer."""
        label, rng = label_of(row), random.Random(row.id)
        mistakes = self._mistakes[label]
        if row.choices:
            candidates = rng.sample(row.choices, len(row.choices))
        else:
            candidates = [*mistakes, *rng.sample(self._elsewhere, min(len(self._elsewhere), _MOST_CANDIDATES))]
            candidates.sort(key=lambda answer: -SequenceMatcher(None, answer, label).ratio())
        candidates.sort(key=lambda answer: -mistakes[answer])
        return next((answer for answer in candidates if self._matcher(answer, row) is False), None)


def hinted_pools(pools: Sequence[Pool], templates: Templates, matcher: Matcher) -> list[HintedPool]:
    """Returns an empty pool for each kind of trace that a row lacks, unless no wrong answer is known for it."""
    wrong_answer, hinted = _WrongAnswers(pools, matcher), []
    for row in (pool.with_traces for pool in pools):
        if not row.positives:
            hinted.append(HintedPool(row, hint=label_of(row), kind="positives", templates=templates))
        if not row.negatives and (hint := wrong_answer(row)):
            hinted.append(HintedPool(row, hint=hint, kind="negatives", templates=templates))
    return hinted


def with_filled_traces(rows: Sequence[Example], pools: Sequence[HintedPool]) -> list[Example]:
    """Returns the rows with the accepted traces added, and marked as filled."""
    by_id = {row.id: row for row in rows}
    for pool in pools:
        row, traces = by_id[pool.row.id], pool.texts("accepted")
        added: dict[str, Any] = {pool.kind: getattr(row, pool.kind) + traces}
        by_id[row.id] = replace(row, filled_traces=row.filled_traces + traces, **added)
    return list(by_id.values())


def summarise_filling(
    before: Sequence[Example], after: Sequence[Example], pools: Sequence[HintedPool]
) -> dict[str, Any]:
    """Returns the counts of rows with a pair before and after filling, and of the hinted completions by verdict."""
    verdicts = Counter(verdict for pool in pools for verdict in pool.verdicts)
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
        "completions": {"total": verdicts.total()} | {name: verdicts[name] for name in _VERDICTS},
    }
