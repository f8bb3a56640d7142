"""Reasoning that comes in a file: the working in an answer, a publisher's solution, and a model's generations."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from raft_fast.batch.example import Example
from raft_fast.judge import judge
from raft_fast.judge.finding import find_statement, holds_reasoning, split_thought

_LONGEST_LABEL = 4  # words; a longer answer may be a solution
# The end of an answer's sentence, which the stops in "B. fern", "St. Paul" and "U.S." are not.
_SENTENCE_END = re.compile(r"(?:(?<=[^\W\d]{3})|(?<=[\d}$)]))\. +[A-Z].*|(?<!\.\w)\.$", re.DOTALL)
_MATCHES = {"right": True, "wrong": False, "unreadable": None}

Notes = Counter[str]  # what was done to how many rows or traces, for the log


class Generation(NamedTuple):
    text: str
    mark: bool | None  # the publisher's: right, wrong, or none given


def stated_answer(text: str) -> tuple[str | None, bool]:
    """Returns the final answer that a reply states, if any, and whether it holds reasoning too."""
    statement = find_statement(text)
    if statement:
        reasoning = text[: statement.start] + text[statement.end :]
        answer = statement.answer
        if not text[statement.start :].startswith(("<", "\\")):
            answer = _SENTENCE_END.sub("", answer).removeprefix("**").removesuffix("**")
    else:
        reasoning, answer = split_thought(text)
        answer = answer.strip() if reasoning else ""
    return answer or None, bool(answer) and holds_reasoning(reasoning)


def is_long(answer: str) -> bool:
    return "\n" in answer or len(answer.split(maxsplit=_LONGEST_LABEL)) > _LONGEST_LABEL


def states_the_answer(text: str, example: Example) -> bool | None:
    """The judge's verdict on a whole trace. None if it has no final answer, or one that is in doubt."""
    return _MATCHES[judge(text, example).verdict]


def with_solution(example: Example, solution: str, notes: Notes) -> Example:
    """Makes a publisher's solution the row's right trace, closed with the answer if it states none."""
    answer, is_worked = stated_answer(solution)
    if answer is None and len(solution.split()) > 2:
        return replace(example, positives=(f"{solution}\nThe answer is {example.answer}",))
    if not is_worked:
        notes["solutions are too short to hold reasoning, and are not used"] += 1
    elif states_the_answer(solution, example) is False:
        notes["solutions end in another answer than their row's, and are not used"] += 1
    else:
        return replace(example, positives=(solution,))
    return example


def with_generations(example: Example, generations: Sequence[Generation], notes: Notes) -> Example:
    """Sorts a model's replies into right and wrong traces: by the publisher's marks, or else by the judge."""
    positives, negatives = list(example.positives), list(example.negatives)
    for text, mark in generations:
        verdict = mark or states_the_answer(text, example)
        if mark is False and verdict:
            notes["generations are marked wrong but state the right answer, and are not used"] += 1
        elif mark is None and verdict is None:
            notes["generations have no readable answer, and are not used"] += 1
        else:
            (positives if verdict else negatives).append(text)
    return replace(example, positives=tuple(positives), negatives=tuple(negatives))
