"""A row's completions, sorted into right traces, wrong traces and those of no use (Eq. 5)."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.records import MAX_ROW_CHARACTERS, MAX_TEXT_CHARACTERS
from raft_fast.judge import Matcher, judge
from raft_fast.teacher.prompts import Completion, Templates, teacher_prompt
from raft_fast.teacher.wording import is_placeholder, own_words

_VERDICTS = "right", "wrong", "right_without_reasoning", "wrong_without_reasoning", "cut_off", "refused", "unparsed"
_SPARE_CHARACTERS = 100_000  # of a row's line, for its names, its id and its images' paths


def _written_size(text: str) -> int:
    return len(json.dumps(text, ensure_ascii=False)) + len(", ")


def _room_in(row: Example) -> int:
    """Returns how many characters can be added to the row's line, before the reader would refuse it."""
    texts = [row.question, row.system or "", *row.accepted_answers, *row.choices]
    texts += [turn.text for turn in row.history]
    texts += [*row.positives, *row.negatives, *row.filled_traces]
    return MAX_ROW_CHARACTERS - _SPARE_CHARACTERS - sum(map(_written_size, texts))


class Pool:
    """A row's completions, each with its verdict and the answer that was found in it."""

    at_a_time = 4  # completions to ask for, when the row may need no more
    copies_written = 1  # of each trace, in the row's line
    kept_verdicts: tuple[str, ...] = "right", "wrong"

    def __init__(self, row: Example, templates: Templates) -> None:
        self.row = row
        self.templates = templates
        self.completions: list[Completion] = []
        self.verdicts: list[str] = []
        self.answers: list[str | None] = []
        self._room = _room_in(row)

    def prompt(self, row: Example) -> Example:
        """Returns what the teacher is asked about that row."""
        return teacher_prompt(row, self.templates.plain)

    def add(self, completion: Completion, matcher: Matcher) -> tuple[str, str | None]:
        """Returns the completion's verdict and answer. One that the reader would refuse as too long is cut off."""
        size = self.copies_written * _written_size(completion.text)
        verdict: str
        if completion.ending != "finished":
            verdict, answer = completion.ending, None
        elif len(completion.text) > MAX_TEXT_CHARACTERS or size > self._room:
            verdict, answer = "cut_off", None
        else:
            verdict, answer = self._verdict(completion.text, matcher)
        if verdict in self.kept_verdicts:
            self._room -= size
        self.completions.append(completion)
        self.verdicts.append(verdict)
        self.answers.append(answer)
        return verdict, answer

    def _verdict(self, text: str, matcher: Matcher) -> tuple[str, str | None]:
        """Returns one of `_VERDICTS`, and the answer that was found."""
        wording = self.templates.plain_wording
        judgement = judge(text, self.row, matcher)
        answer = judgement.answer
        if judgement.verdict == "unreadable":
            return "unparsed", answer
        if judgement.verdict == "wrong" and answer and is_placeholder(answer, wording):
            return "unparsed", answer
        # A user's matcher may be given a whole reply as the answer.
        stated = self.row.answer if answer == text.strip() else answer
        if judgement.has_reasoning and own_words(text, self.row, wording, stated):
            return judgement.verdict, answer
        return f"{judgement.verdict}_without_reasoning", answer

    def texts(self, wanted: str) -> tuple[str, ...]:
        """Returns the texts of the completions with that verdict."""
        texts = []
        for completion, verdict in zip(self.completions, self.verdicts, strict=True):
            if verdict == wanted:
                texts.append(completion.text)
        return tuple(texts)

    @property
    def has_enough(self) -> bool:
        return self.with_traces.has_pair

    @property
    def with_traces(self) -> Example:
        """The row with the new right and wrong traces after those that it had."""
        positives = self.row.positives + self.texts("right")
        negatives = self.row.negatives + self.texts("wrong")
        return replace(self.row, positives=positives, negatives=negatives)


def count_verdicts(pools: Sequence[Pool], names: Sequence[str]) -> dict[str, int]:
    """Returns the number of completions in all, and with each of these verdicts."""
    verdicts: Counter[str] = Counter()
    for pool in pools:
        verdicts.update(pool.verdicts)
    return {"total": verdicts.total()} | {name: verdicts[name] for name in names}


def summarise(pools: Sequence[Pool]) -> dict[str, Any]:
    """Returns the counts of rows and of completions by kind, and the teacher's accuracy where it gave an answer."""
    verdicts = count_verdicts(pools, _VERDICTS)
    n_right = verdicts["right"] + verdicts["right_without_reasoning"]
    n_answered = n_right + verdicts["wrong"] + verdicts["wrong_without_reasoning"]
    kinds: Counter[tuple[bool, bool]] = Counter()
    n_without_variety = 0
    for pool in pools:
        kinds["right" in pool.verdicts, "wrong" in pool.verdicts] += 1
        if len(pool.completions) > 1 and len(set(pool.completions)) == 1:
            n_without_variety += 1
    return {
        "rows": {
            "total": len(pools),
            "both_kinds": kinds[True, True],
            "all_right": kinds[True, False],
            "all_wrong": kinds[False, True],
            "no_trace": kinds[False, False],
            "without_variety": n_without_variety,
        },
        "completions": verdicts,
        "teacher_accuracy": n_right / n_answered if n_answered else None,
    }
