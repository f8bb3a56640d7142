"""Reads the answer of a reply that marks none, from the sentence in which it concludes."""

import re

from raft_fast.batch.example import Example
from raft_fast.judge.choices import choice_in_words, choice_meant
from raft_fast.judge.finding import is_bare_answer
from raft_fast.judge.matching import NUMBER_IN_TEXT, is_right
from raft_fast.judge.quantities import is_mathematics
from raft_fast.judge.text import DOUBT, OPTION_LINE, mentions, plain, without_explanation

_LONGEST = 2000  # characters at either end of a reply that are read
# The space between two sentences. "B. school" and "3. step" go on after their full stop.
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])(?<!\b[A-Z\d]\.)[\"')*]* +(?=[A-Z(*\"])|\n+|(?<=。)")
# How a concluding sentence opens.
_THEREFORE = re.compile(
    r"[*\s]*(?:(?:so|therefore|thus|hence|overall|in (?:conclusion|summary|total)|this means(?: that)?"
    r"|(?:this|that) leaves(?: us with)?)\b|所以|因此)[,:\uff0c* ]*",
    re.IGNORECASE,
)
# Words with which a sentence picks a choice.
_PICKS = re.compile(
    r"\b(?:(?:is|be) (?:the )?(?:correct|right answer|answer)|the (?:best|only|more \w+)|most \w+|(?:fits|matches) best"
    r"|I(?:'d|'ll| would| will)? (?:choose|pick|select|go with))\b",
    re.IGNORECASE,
)
# A sentence that sets a condition, or weighs one more possibility, concludes nothing.
_NO_CONCLUSION = re.compile(r"\b(?:if|also|but|however|although|while|could|may|possible|possibility|least)\b", re.I)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _BETWEEN_SENTENCES.split(text) if sentence.strip()] or [""]


def last_sentence(text: str) -> str:
    return _sentences(text[-_LONGEST:])[-1]


def _picked_choice(sentences: list[str], example: Example, follows_thought: bool) -> tuple[str | None, bool | None]:
    """Reads the last sentence that picks a choice, unless a later one concludes otherwise."""
    label = choice_meant(example.answer, example.choices)
    for sentence in reversed(sentences[-3:]):
        claim = without_explanation(sentence.rpartition(", but ")[2])
        if _THEREFORE.match(sentence) or _PICKS.search(claim) or (follows_thought and len(sentences) == 1):
            choice = None if _NO_CONCLUSION.search(claim) else choice_in_words(claim, example.choices)
            return (sentence, choice == label) if choice else (None, None)
        if _NO_CONCLUSION.search(sentence):
            break
    return None, None


def _concluded_value(sentence: str, text: str, example: Example) -> bool | None:
    """Reads the one value in bold, or after the last equals sign, or in the whole sentence."""
    if DOUBT.search(sentence) or _NO_CONCLUSION.search(sentence):
        return None
    claim = _THEREFORE.sub("", sentence, count=1)
    if len(bold := _BOLD.findall(claim)) == 1:
        claim = bold[0]
    elif "=" in claim and NUMBER_IN_TEXT.match(result := claim.rpartition("=")[2].strip()):
        claim = result
    matches = is_right(claim, example)
    return None if matches is False and mentions(text, example.answer) else matches  # it may have been said before


def read_prose(text: str, example: Example, follows_thought: bool) -> tuple[str | None, bool | None]:
    """Returns the sentence that gives the answer and whether that is right, or (None, None).

    What follows a thought is a conclusion anyway. Elsewhere a sentence must say that it is one.
    """
    sentences = _sentences(text[-_LONGEST:])
    last, first = sentences[-1], _sentences(text[:_LONGEST])[0]
    matches = None
    if example.choices:
        if is_bare_answer(last, example.answer) and not OPTION_LINE.search(text[: -len(last)]):
            matches = is_right(last, example) if len(last.split()) == 1 or OPTION_LINE.match(last) else None
        if matches is None and (picked := _picked_choice(sentences, example, follows_thought))[0]:
            return picked
    elif follows_thought or _THEREFORE.match(last):
        if is_mathematics(example.answer):
            matches = _concluded_value(last, text, example)
        elif not DOUBT.search(last) or is_bare_answer(last, example.answer):
            names = _BOLD.findall(last) or [_THEREFORE.sub("", last, count=1)]
            matches = (is_right(names[0], example) or None) if len(names) == 1 else None
    elif "\n" in text.strip() and NUMBER_IN_TEXT.fullmatch(plain(text.strip().splitlines()[-1][:_LONGEST])):
        matches = is_right(last, example) if is_mathematics(example.answer) else None
    if matches is not None:
        return last, matches
    return _opening_answer(first, text, example)


def _opening_answer(first: str, text: str, example: Example) -> tuple[str | None, bool | None]:
    """Reads a reply that gives its answer first, and then explains: "B. It has..." or "Yes, since..."."""
    claim = without_explanation(first)
    is_list = OPTION_LINE.search(text.partition("\n")[2])
    is_yes_or_no = re.match(r"(?i)\W*(?:yes|no)[,.]", first)
    if is_list or not (is_yes_or_no or is_bare_answer(claim, example.answer)) or _THEREFORE.match(last_sentence(text)):
        return None, None
    matches = is_right(claim, example)
    if is_mathematics(example.answer) and not example.choices and not NUMBER_IN_TEXT.fullmatch(claim):
        return None, None  # a first step, such as "She has 3 eggs"
    is_pick = is_yes_or_no or (example.choices and OPTION_LINE.match(f"{first} "))
    return (first, matches) if matches or (matches is False and is_pick) else (None, None)
