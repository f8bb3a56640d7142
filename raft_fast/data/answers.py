"""Finds the final answer in a model's reply, and decides whether it is the right one."""

import re
import runpy
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from string import ascii_lowercase

from raft_fast.data.example import Example
from raft_fast.errors import UserError

Matcher = Callable[[str, Example], bool | None]  # None: the prediction cannot be read as an answer to this row

_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_LEAD_IN = re.compile(r"\b(?:the )?(?:(?:final|correct|right|best) )?answer(?: is\b\**:?|\**:)", re.IGNORECASE)
_MARKUP = re.compile(r"</?(?:think|answer)>", re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")
_NUMBER = re.compile(r"([-+]?)[$€£]?((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
_LETTERED = re.compile(r"(?:option |choice )?[(\[]?([a-z])(?:[)\]]?$|[)\]:.]+ ?(.*)| \((.*)\)$)")


def split_answer(reply: str) -> tuple[str, str | None]:
    """The reasoning, and the last complete answer tag or else a closing "the answer is X"."""
    tags = list(_TAG.finditer(reply))
    for opening, closing in reversed(list(pairwise(tags))):
        if not opening[1] and closing[1]:
            return reply[: opening.start()] + reply[closing.end() :], reply[
                opening.end() : closing.start()
            ].strip() or None
    for lead_in in list(_LEAD_IN.finditer(reply))[-1:]:
        answer = _MARKUP.sub("", reply[lead_in.end() :]).strip()
        if answer and "\n" not in answer:
            return reply[: lead_in.start()], answer
    return reply, None


def holds_reasoning(reasoning: str) -> bool:
    return any(character.isalnum() for character in _MARKUP.sub("", reasoning))


def _unadorned(answer: str) -> str:
    text = " ".join(_BOXED.sub(r"\1", unicodedata.normalize("NFKC", answer)).casefold().split())
    text = text.replace("\u2019", "'").replace("\u2212", "-").replace("**", "")
    return text.lstrip("*`\"'\u201c ").rstrip("*`\"'\u201d.!, ") or text


def normalise(answer: str) -> str:
    """Leaves out letter case, emphasis, quotes, a closing full stop, and how words are joined or numbers written."""
    text = _unadorned(answer)
    if number := _NUMBER.fullmatch(text.removeprefix("$").removesuffix("$")):
        digits = format(Decimal(number[2].replace(",", "")), "f")
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return digits if number[1] != "-" or digits == "0" else f"-{digits}"
    return re.sub(r"(?<=\w)[-_](?=\w)", " ", text)


def _choice_meant(answer: str, example: Example) -> str | None:
    """A choice's own text comes before a reading as a letter, since a choice may itself be "A" or "B cells"."""
    for form in (_unadorned, normalise):  # choices may differ in what only the first keeps: $5 and £5
        if matches := {_unadorned(choice) for choice in example.choices if form(choice) == form(answer)}:
            return matches.pop() if len(matches) == 1 else None
    lettered = _LETTERED.fullmatch(_unadorned(answer))
    if lettered and (index := ascii_lowercase.index(lettered[1])) < len(example.choices):
        choice, spelled_out = example.choices[index], lettered[2] or lettered[3] or ""
        return _unadorned(choice) if normalise(spelled_out) in ("", normalise(choice)) else None
    return None


def is_right(prediction: str, example: Example) -> bool | None:
    """Answers are compared whole. Where there are choices, one that names none of them is unreadable."""
    if not example.choices:
        return normalise(prediction) == normalise(example.answer)
    choice = _choice_meant(prediction, example)
    return None if choice is None else choice == _choice_meant(example.answer, example)


def load_matcher(name: str | None) -> Matcher:
    """`name` is "FILE.py:function", for the user's `function(prediction, answer) -> bool`."""
    if name is None:
        return is_right
    path, _, function_name = name.rpartition(":")
    try:
        function = runpy.run_path(path)[function_name]
    except (OSError, ImportError, KeyError, SyntaxError) as error:
        raise UserError(f"--matcher {name}: expected FILE.py:function ({type(error).__name__}: {error})") from None
    return lambda prediction, example: bool(function(prediction, example.answer))
