"""Infers from a whole file how its answers are written, and then turns each draft into an example."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from raft_fast.batch.example import Example
from raft_fast.data.choices import FORMS, Choices, Question, answer_form, chosen, spells_out_choices
from raft_fast.data.layouts import Draft
from raft_fast.data.traces import Notes, is_long, stated_answer, states_the_answer, with_generations, with_solution
from raft_fast.errors import UserError
from raft_fast.judge import normalise

logger = logging.getLogger(__name__)

_NO_FINAL_ANSWER = "this solution states no final answer, as the others do; --answer-format text keeps them all whole"
_PRINTED_LIST_OF_ONE = re.compile(r"""\[(['"])([^'"\\]+)\1\]""")


def _unwrap_printed_lists(drafts: Sequence[Draft]) -> None:
    """Turns ['12'], as pandas prints a list of one, into 12, if every answer looks so and none is a JSON string."""
    matches = [_PRINTED_LIST_OF_ONE.fullmatch(draft.answer) if draft.likely_form is None else None for draft in drafts]
    if all(matches):
        for draft, match in zip(drafts, filter(None, matches), strict=True):
            draft.answer = match[2]


def _may_hold_working(draft: Draft) -> bool:
    is_a_choice = draft.choices and FORMS["text"].find(draft.answer, draft.choices) is not None
    is_a_trace = draft.answer in draft.example.positives  # a pair's reply that states no answer
    return not (draft.answer.isalnum() or is_a_choice or is_a_trace or draft.example.choices)


def _take_out_working(name: str, drafts: Sequence[Draft], asked: str) -> None:
    """If most long answers are worked solutions, makes each a right trace, and its final answer the label."""
    stated = [(draft, *stated_answer(draft.answer)) for draft in drafts if _may_hold_working(draft)]
    n_stated = sum(answer is not None for _, answer, _ in stated)
    unstated = [draft for draft, answer, _ in stated if answer is None and is_long(draft.answer)]
    if asked != "solution" and n_stated <= len(unstated):
        if n_stated:
            logger.warning(
                "warning: %s: %d of %d long answers end in a final answer, too few to take them for solutions; "
                "each is kept whole, unless you give --answer-format solution",
                *(name, n_stated, n_stated + len(unstated)),
            )
        return
    if asked == "solution" or n_stated > len(drafts) / 2:
        for draft in unstated:
            draft.problem = _NO_FINAL_ANSWER
    else:  # among plain labels, a short one that looks like a statement is a label too
        stated = [found for found in stated if is_long(found[0].answer)]
    for draft, answer, is_worked in stated:
        if answer and is_worked and not draft.example.positives:
            draft.example = replace(draft.example, positives=(draft.answer,))
        if answer and (is_worked or normalise(answer) != normalise(draft.answer)):
            draft.answer = answer
    if any(is_worked for _, _, is_worked in stated):
        logger.info("%s: the answers are solutions: the final answer is the label, and the whole a right trace", name)


def _other_answers(draft: Draft, answer: str, forms: Sequence[str]) -> tuple[str, ...]:
    """Returns the row's other accepted answers, written as `answer` is."""
    others = []
    for other in draft.other_answers:
        if draft.choices:
            with suppress(UserError):  # an annotator's own words for a choice stay as they are
                other = chosen(other, draft.choices, forms)
        elif answer in (stated_answer(trace)[0] for trace in draft.example.positives):
            other = stated_answer(other)[0] or other
        if other != answer and other not in others:
            others.append(other)
    return tuple(others)


def _with_answer(draft: Draft, forms: Sequence[str], notes: Notes) -> Example:
    answer, other_answers = draft.answer, draft.other_answers
    if not draft.is_verbatim:
        answer = chosen(answer, draft.choices, forms) if draft.choices else answer
        other_answers = _other_answers(draft, answer, forms)
    example = replace(draft.prompt, answer=answer, other_answers=other_answers)
    problem = example.choices_problem()
    if problem and draft.choices:  # a label, on the other hand, may be a class that the task lacks
        raise UserError(problem)
    if draft.other_reply:
        reply, objection = draft.other_reply
        if not states_the_answer(reply, example):
            raise UserError(objection)
        example = example if example.positives else with_solution(example, reply, notes)
    if draft.generations:
        example = with_generations(example, draft.generations, notes)
    if draft.solution and not example.positives:
        example = with_solution(example, draft.solution, notes)
    return example


def could_be_reinterpreted(row: Example) -> bool:
    """Returns whether the inferences above, or that on choices' prefixes, could change this finished row."""
    if row.choices and Choices(row.choices).without_prefixes():
        return True
    return any(_PRINTED_LIST_OF_ONE.fullmatch(answer) or stated_answer(answer)[0] for answer in row.accepted_answers)


def _multiple_choice(drafts: Sequence[Draft]) -> list[Question]:
    return [
        Question(draft.example.source, draft.answer, draft.choices, draft.likely_form)
        for draft in drafts
        if draft.choices and not draft.problem
    ]


def answer_formats(files: Sequence[Sequence[Draft]], asked: str) -> list[str]:
    """Returns the --answer-format for each of a command's files.

    A file that plainly spells out its choices, as those that we write do, is exempt while another file takes the flag.
    """
    if asked not in FORMS or asked == "text":
        return [asked] * len(files)
    questions = [_multiple_choice(drafts) for drafts in files]
    is_exempt = [spells_out_choices(rows, asked) for rows in questions]
    is_taken = any(rows and not exempt for rows, exempt in zip(questions, is_exempt, strict=True))
    if any(files) and not is_taken:
        cause = "no row has choices for an answer to point at"
        if any(questions):
            first = next(rows[0] for rows in questions if rows)
            cause = f"the answers spell out their choices, as {first.answer[:40]!r} does at {first.source}"
        raise UserError(f"--answer-format {asked} does not apply: {cause}; leave the flag out")
    return ["auto" if exempt else asked for exempt in is_exempt]


def add_answers(name: str, drafts: Sequence[Draft], asked: str, notes: Notes) -> None:
    """Puts each draft's answer and traces into its example, or sets its `problem`. `asked` is --answer-format."""
    undecided = [draft for draft in drafts if not draft.is_verbatim]
    if drafts and not undecided and asked != "auto":
        logger.info("%s is read as it was written; --answer-format does not apply to it", name)
    if asked != "text":
        _unwrap_printed_lists(undecided)
        _take_out_working(name, undecided, asked)
    questions = _multiple_choice(undecided)
    forms = answer_form(questions, asked) if questions else ("text",)
    if forms[0].startswith("index"):
        logger.info("%s: each answer is read as %s", name, FORMS[forms[0]].meaning)
    for draft in drafts:
        if not draft.problem:
            try:
                draft.example = _with_answer(draft, forms, notes)
            except UserError as error:
                draft.problem = str(error)
