"""The one judge of a model's reply: is its final answer right, wrong or unreadable?

What is in doubt is unreadable, so that a right trace is never trained on as a wrong one.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from raft_fast.batch.example import Example
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.judge.choices import confuses_letters
from raft_fast.judge.finding import find_statement, holds_reasoning, is_bare_answer, split_answer, split_thought
from raft_fast.judge.matching import is_right
from raft_fast.judge.prose import last_sentence, read_prose
from raft_fast.judge.text import explanation_in, mentions, normalise

__all__ = [
    "Judgement",
    "Matcher",
    "answer_of",
    "holds_reasoning",
    "is_right",
    "judge",
    "load_matcher",
    "normalise",
    "split_answer",
]

_LEAST_WORDS = 3  # of an explanation

Matcher = Callable[[str, Example], bool | None]  # None: the prediction cannot be read as an answer to this row


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["right", "wrong", "unreadable"]
    answer: str | None  # as the reply gives it; None if none was found
    has_reasoning: bool  # whether the reply says more than its answer


def _judgement(matches: bool | None, answer: str | None, reasoning: str) -> Judgement:
    if matches is None:
        return Judgement("unreadable", answer, holds_reasoning(reasoning))
    return Judgement("right" if matches else "wrong", answer, holds_reasoning(reasoning))


def judge(reply: str, example: Example, matcher: Matcher = is_right) -> Judgement:
    """Finds the final answer in a whole reply, and compares it with the example's by `matcher`."""
    judgement = _judge(reply, example, matcher)
    if matcher is is_right and example.choices and confuses_letters(reply, example.answer, example.choices):
        judgement = replace(judgement, verdict="unreadable")
    if judgement.has_reasoning or not judgement.answer:
        return judgement
    # "The answer is B, because ...": the reasoning may stand in the answer's own line.
    explanation = normalise(explanation_in(judgement.answer))
    is_part_of_a_name = any(explanation in normalise(name) for name in (example.answer, *example.choices))
    return replace(judgement, has_reasoning=len(explanation.split()) >= _LEAST_WORDS and not is_part_of_a_name)


def _judge(reply: str, example: Example, matcher: Matcher) -> Judgement:
    if reply.strip() == example.answer.strip():  # the label may itself read "The answer is X"
        return _judgement(True, split_answer(reply)[1] or reply.strip(), "")
    statement = find_statement(reply)
    if statement is None:
        return _judge_unmarked(reply, example, matcher)
    matches, rest = matcher(statement.answer, example), reply[statement.end :]
    if statement.is_phrase and matcher is is_right and not matches and holds_reasoning(rest):
        # A phrase such as "the answer is" may be a mere step, when the reply goes on.
        later, later_matches = read_prose(rest, example, follows_thought=False)
        if later and matches is None:
            return _judgement(later_matches, later, reply)
        if later_matches or (not example.choices and mentions(rest, example.answer)):
            matches = None
    if matches is False and matcher is is_right and _may_be_one_part(statement.answer, reply, example.answer):
        matches = None
    return _judgement(matches, statement.answer, reply[: statement.start] + rest)


def _may_be_one_part(answer: str, reply: str, label: str) -> bool:
    """Whether the answer is one of the label's several, and an earlier box may hold the others."""
    part, whole = ("".join(normalise(text).split()) for text in (answer, label))
    return reply.count("\\boxed") > 1 and f",{part}," in f",{whole},"


def _judge_unmarked(reply: str, example: Example, matcher: Matcher) -> Judgement:
    """Judges a reply with no tag, box or closing phrase: it may be an answer alone, or end in a conclusion."""
    thought, conclusion = split_thought(reply)
    conclusion = conclusion.strip()
    is_bare = bool(conclusion) and is_bare_answer(conclusion, example.answer)
    if matcher is not is_right:
        try:
            matches = matcher(conclusion, example)
        except UserError:  # it may expect an answer alone, such as a number
            matches = None
        reasoning = thought + conclusion.removesuffix(last_sentence(conclusion))
        return _judgement(matches if matches or is_bare else None, conclusion or None, reasoning)
    if not conclusion:
        return _judgement(None, None, thought)
    if is_bare and (matches := is_right(conclusion, example)) is not None:
        return _judgement(matches, conclusion, thought)
    answer, matches = read_prose(conclusion, example, follows_thought=bool(thought))
    reasoning = thought + (conclusion.replace(answer, "") if answer else conclusion)
    return _judgement(matches, answer, reasoning)


def answer_of(reply: str, row: Example) -> str | None:
    """Returns the choice that a reply states, or None. Without choices: its final answer, or else all of it."""
    if not row.choices:
        return split_answer(reply)[1] or reply.strip() or None
    for choice in row.choices:
        if judge(reply, replace(row, answer=choice)).verdict == "right":
            return choice
    return None


def load_matcher(name: str | None) -> Matcher:
    """Returns `is_right`, or for "FILE.py:function" the user's `function(prediction, answer) -> bool`."""
    if name is None:
        return is_right
    path, _, function_name = name.rpartition(":")
    try:
        function = runpy.run_path(path)[function_name]
    except (OSError, ImportError, KeyError, SyntaxError) as error:
        raise UserError(f"--matcher {name}: expected FILE.py:function ({type(error).__name__}: {error})") from None

    def matcher(prediction: str, example: Example) -> bool:
        try:
            return bool(function(prediction, example.answer))
        except Exception as error:  # the user's own code
            cause = f"{type(error).__name__}: {error}"
            raise CannotGoOn(f"{example.source}: --matcher {name} failed on {prediction[:80]!r}: {cause}") from None

    return matcher
