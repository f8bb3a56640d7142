"""The one judge of a model's reply: is its final answer right, wrong or unreadable?

What is left over around an answer must be known to be harmless. Else it is unreadable, as is all that is in doubt.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from raft_fast.batch.example import Example
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.judge import finding
from raft_fast.judge.choices import confuses_letters
from raft_fast.judge.classes import class_stated, name_spelled
from raft_fast.judge.finding import PHRASE, UNMARKED, Statement, find_statement, holds_reasoning, split_thought
from raft_fast.judge.leftovers import split_explanation
from raft_fast.judge.matching import choice_of_label, choice_stated, is_name, is_right
from raft_fast.judge.text import mentions, normalise

__all__ = ["Judgement", "Matcher", "answer_of", "is_right", "judge", "load_matcher", "normalise", "split_answer"]

Matcher = Callable[[str, Example], bool | None]  # None: the prediction cannot be read as an answer to this row
Verdict = Literal["right", "wrong", "unreadable"]
_VERDICTS: dict[bool | None, Verdict] = {True: "right", False: "wrong", None: "unreadable"}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    answer: str | None  # as the reply gives it; None if none was found
    has_reasoning: bool  # whether the reply says more than its answer


def _match(reply: str, example: Example, matcher: Matcher) -> tuple[bool | None, Statement | None]:
    """All readable answers in the reply must agree. Which choice is read never depends on the label."""
    read = choice_stated if example.choices else matcher
    readings = {read(found.answer, example): found for found in reversed(finding.possible_answers(reply))}
    readings.pop(None, None)
    if len(readings) != 1:
        return None, find_statement(reply)
    [(reading, found)] = readings.items()
    if isinstance(reading, str):
        is_in_doubt = confuses_letters(reply, reading, example.choices)
    else:
        is_in_doubt = not reading and any(_may_be_elsewhere(label, reply, found) for label in example.accepted_answers)
    return (None if is_in_doubt else matcher(found.answer, example)), found


def _may_be_elsewhere(label: str, reply: str, found: Statement) -> bool:
    """Whether a reply whose answer is not the label may still give the label, or the rest of it."""
    if found.rank > PHRASE:
        return reply.count("\\boxed") > 1 and "," in label and mentions(label, found.answer)
    if found.rank == PHRASE:
        return mentions(reply[found.end :], label)
    text = split_thought(reply)[1]
    return not finding.is_bare_answer(text, label) and (mentions(text, label) or is_name(label))


def _match_by_user(reply: str, example: Example, matcher: Matcher) -> tuple[bool | None, Statement | None]:
    """A reply that marks no answer is passed whole, and is wrong only if it is as short as an answer."""
    found = find_statement(reply)
    text = split_thought(reply)[1]
    if found or not text:
        return (matcher(found.answer, example) if found else None), found
    try:
        matches = matcher(text, example)
    except UserError:  # it may expect an answer alone, such as a number
        matches = None
    found = Statement(reply.rfind(finding.sentences_of(text)[-1]), len(reply), text, UNMARKED)
    return (matches if matches or finding.is_bare_answer(text, example.answer) else None), found


def judge(reply: str, example: Example, matcher: Matcher = is_right) -> Judgement:
    """Finds the final answer in a whole reply, and compares it with the example's by `matcher`."""
    thought, text = split_thought(reply)
    labels = [choice_of_label(label, example.choices) or label for label in example.accepted_answers]
    if reply.strip() == example.answer.strip():  # the label may itself read "The answer is X"
        return Judgement("right", split_answer(reply)[1] or reply.strip(), has_reasoning=False)
    if matcher is is_right and text in example.choices and not holds_reasoning(thought):  # as trained, even a letter
        return Judgement(_VERDICTS[text in labels], text, has_reasoning=False)
    if matcher is is_right and not example.choices and name_spelled(text, example.classes):
        return Judgement(_VERDICTS[is_right(text, example)], text, holds_reasoning(thought))
    match = _match if matcher is is_right else _match_by_user
    matches, found = match(reply, example, matcher)
    if found is None:
        return Judgement("unreadable", None, holds_reasoning(reply))
    # "The answer is B, because ...": the reasoning may stand in the answer's own line.
    explanation = normalise(split_explanation(found.answer)[1])
    is_part_of_a_name = any(explanation in normalise(name) for name in (example.answer, *example.choices))
    is_explained = len(explanation.split()) >= 3 and not is_part_of_a_name
    has_reasoning = is_explained or holds_reasoning(reply[: found.start] + reply[found.end :])
    return Judgement(_VERDICTS[matches], found.answer, has_reasoning)


def split_answer(reply: str) -> tuple[str, str | None]:
    """Returns the reply without its final answer, and that answer: None unless marked, or alone after a thought."""
    found = find_statement(reply)
    if found:
        return reply[: found.start] + reply[found.end :], found.answer
    thought, text = split_thought(reply)
    return (thought, text) if thought and text and finding.is_bare_answer(text) else (reply, None)


def answer_of(reply: str, row: Example) -> str | None:
    """Returns the choice for which the reply is right, or None.

    Without choices, returns its final answer or all after its thought, spelled as the class that it names, if any.
    """
    for choice in row.choices:
        if judge(reply, replace(row, answer=choice, other_answers=())).verdict == "right":
            return choice
    answer = split_answer(reply)[1] or split_thought(reply)[1]
    if row.choices or not answer:
        return None
    return class_stated(answer, row.classes) or answer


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
            return any(function(prediction, label) for label in example.accepted_answers)
        except Exception as error:  # the user's own code
            cause = f"{type(error).__name__}: {error}"
            raise CannotGoOn(f"{example.source}: --matcher {name} failed on {prediction[:80]!r}: {cause}") from None

    return matcher
