"""Reads which of a row's choices an answer names, by its letter, its text or its value."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from raft_fast.judge.quantities import equal_in_value, is_mathematics
from raft_fast.judge.text import DOUBT, OPTION_LINE, normalise, plain, whole_words, without_explanation

# A letter alone, in either case: "d", "(D)", "option D".
_LETTER_ALONE = re.compile(r"(?:(?:option|choice|选项) ?)?[(\[]?([a-z])[)\]]?(?:选项|项)?", re.IGNORECASE)
# A letter among words. "A" and "I" are words too, and "vitamin C" is no choice, so it needs a sign of being one.
_LETTER_IN_TEXT = re.compile(
    r"""  (?<!\w)[(\[]([A-Za-z])[)\]]
        | (?<![\w(])([A-Z])\)
        | ^([a-z])[):.]\s
        | (?:\b(?i:option|choice|answer|letter)s?\ |选项?)["']?([A-Z])(?![A-Za-z])
        | (?:^|(?<=[,:/&、])\ ?|\b(?:is|be|and|or|then|likely|probably|with|choose|pick|select)\ )["']?([A-Z])
          (?=$|[.,:;/&、"']|\ [-(&"—]|\ (?:is|and|or|would|seems)\b)
    """,
    re.VERBOSE,
)
# A letter and the words that it labels, up to a stop or a reason: "B. food court", "(B) food court because".
_LETTER_AND_TEXT = re.compile(r"(?<!\w)([A-Z])[.):] (?=([^.,;!\n]{1,200}?)(?:[.,;!\n]|$| (?i:because|since)\b))")
_LETTER_LIST = re.compile(r"[A-Z](?:(?:[ ,;&/、()]|\band\b|和)*+[A-Z])*+")  # "A, C", "A and C", "AC"
# Words that add nothing to a choice's text: "in a forest" names "forest", and "rain forest" does not.
_FILLERS = frozenset("a an the to in at on of from by for with it is be that their his her your my".split())  # noqa: SIM905
_SENTENCE_WORDS = 3  # so many more words make a sentence about the choice, and not another name


def letters_in(answer: str) -> set[str] | None:
    """Returns the letters of an answer that is only letters, or that opens with the one letter that it holds."""
    text = plain(answer).strip("$")
    if alone := _LETTER_ALONE.fullmatch(text):
        return {alone[1].upper()}
    if _LETTER_LIST.fullmatch(text.strip("()[]")):
        letters = re.findall("[A-Z]", text)
        is_word = text.isalpha() and letters != sorted(set(letters))
        return None if is_word else set(letters)
    marked = _marked_letters(text)
    return marked if len(marked) == 1 and _LETTER_IN_TEXT.match(text) and " or " not in text else None


def _marked_letters(text: str) -> set[str]:
    return {"".join(groups).upper() for groups in _LETTER_IN_TEXT.findall(text)}


def _key(choice: str) -> str:
    return plain(choice).casefold()


def choice_in_words(text: str, choices: Sequence[str]) -> str | None:
    """Returns the one choice that a phrase or sentence names, unless it also denies or doubts."""
    text = plain(text)
    by_letter = dict(zip(ascii_uppercase, choices, strict=False))
    if opening := re.match(r"([A-Z]) (.+)", text):  # "B food court"
        text = f"({opening[1]}) {opening[2]}" if _key(by_letter.get(opening[1], "")) == _key(opening[2]) else text
    lettered = {_key(by_letter[letter]) for letter in _marked_letters(text) if letter in by_letter}
    rest, spelled = normalise(text), set()
    for choice in sorted(choices, key=len, reverse=True):  # "toy store" is no mention of "store"
        rest, count = whole_words(normalise(choice)).subn(" ", rest) if len(normalise(choice)) > 1 else (rest, 0)
        spelled |= {_key(choice)} if count else set()
    if DOUBT.search(rest):
        return None
    if lettered:
        is_clear = len(lettered) == 1 and (not spelled or lettered <= spelled)
        return lettered.pop() if is_clear else None
    extra = re.findall(r"\w+", rest)
    is_whole = len(extra) >= _SENTENCE_WORDS or set(extra) <= _FILLERS
    return spelled.pop() if len(spelled) == 1 and is_whole else None


def _choice_alone(answer: str, choices: Sequence[str]) -> str | None:
    """A choice's own text comes before a reading as a letter, since a choice may itself be "A" or "B cells"."""
    for form in (_key, normalise):  # choices may differ in what only the first keeps: $5 and £5
        if matches := {_key(choice) for choice in choices if form(choice) == form(answer)}:
            return matches.pop() if len(matches) == 1 else None
    if letter := _LETTER_ALONE.fullmatch(plain(answer).strip("$")):
        return dict(zip(ascii_uppercase, map(_key, choices), strict=False)).get(letter[1].upper())
    return None


def _choice_of_equal_value(answer: str, choices: Sequence[str]) -> str | None:
    matches = {_key(choice) for choice in choices if is_mathematics(choice) and equal_in_value(answer, choice)}
    return matches.pop() if len(matches) == 1 else None


def choice_meant(answer: str, choices: Sequence[str]) -> str | None:
    """Returns the choice's text in lower case, so that a choice that stands twice is one. None for none or several."""
    short = without_explanation(answer)
    if choice := _choice_alone(answer, choices) or _choice_alone(short, choices):
        return choice
    if len(OPTION_LINE.findall(answer)) > 1 and short == plain(answer):
        return None
    if is_mathematics(short) and not _marked_letters(short):
        return _choice_of_equal_value(short, choices)
    if lettered := re.match(r"\(?([A-Za-z])[).:,] ?(.+)", short):
        by_letter, by_text = (_choice_alone(part, choices) for part in lettered.groups())
        if by_letter and by_text:
            return by_letter if by_letter == by_text else None
    return choice_in_words(short, choices)


def confuses_letters(reply: str, label: str, choices: Sequence[str]) -> bool:
    """Whether the reply puts another letter on the right choice's text, or the right letter on another's."""
    texts, right = set(map(_key, choices)), choice_meant(label, choices)
    by_letter = dict(zip(ascii_uppercase, map(_key, choices), strict=False))
    pairs = ((by_letter.get(letter), _key(words)) for letter, words in _LETTER_AND_TEXT.findall(reply))
    return any(own and said in texts and not own.startswith(said) and right in (own, said) for own, said in pairs)
