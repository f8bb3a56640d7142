"""Reads which of a row's choices an answer names, by its letter, its text or its value. It never sees the label."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from raft_fast.judge.leftovers import DOUBT, split_explanation, stands_alone
from raft_fast.judge.quantities import equal_in_value, is_mathematics
from raft_fast.judge.text import differs_in_a_symbol, normalise, plain, whole_words

# A letter alone, in either case: "d", "(D)", "option D".
_LETTER_ALONE = re.compile(r"\$?(?:(?:option|choice|选项) ?)?[(\[]?([a-z])[)\]]?(?:选项|项)?\$?", re.IGNORECASE)
# A letter that opens an answer, up to the words that go with it: "B. moss", "(b) moss", "B - moss", "B (moss)".
_OPENING_LETTER = re.compile(r"\$?(?i:option |choice )?[(\[]?([A-Za-z])(?:(?P<stop>\.) |[)\]:,][.:]? ?| [-—(] ?)")
# A letter among words. "A" and "I" before a word are words themselves.
_LETTER = re.compile(r"(?<![\w'])(?:[B-HJ-Z]|[AI](?! (?!is\b|or\b|and\b)[a-z])|(?<=\()[a-z](?=\)))(?![\w'])")
# A letter and the words that it labels, up to a stop or a reason: "B. food court", "(B) food court because".
_LABELLED = re.compile(r"(?<!\w)(?<!\w (?=.:))([A-Z])[.):] (?=([^.,;!\n]{1,200}?)(?:[.,;!\n]|$| (?i:because|since)\b))")
_NAMED = "\ue000"  # stands in a text for a choice that was found there


def choice_at(letter: str, choices: Sequence[str]) -> str | None:
    return dict(zip(ascii_uppercase, choices, strict=False)).get(letter.upper())


def choice_with_text(text: str, choices: Sequence[str]) -> str | None:
    """Returns the one choice with this text, by the strictest comparison that finds any."""
    for form in (str.strip, plain, normalise):
        found = {choice for choice in choices if form(choice) == form(text)}
        if len(found) == 1:
            return None if differs_in_a_symbol(text, *found) else found.pop()
    return None


def _choice_alone(text: str, choices: Sequence[str]) -> str | None:
    """A capital letter means its position, even where a choice's text is that letter."""
    letter = _LETTER_ALONE.fullmatch(plain(text))
    if letter is None or (letter[1].islower() and plain(text) in map(plain, choices)):
        return choice_with_text(text, choices)
    return choice_at(letter[1], choices) or choice_with_text(text, choices)


def _choices_in(text: str, choices: Sequence[str]) -> tuple[set[str | None], str]:
    """Returns the choices that a text names, with None for a doubtful one, and the text with a mark for each."""
    named: set[str | None] = set()
    for choice in sorted(choices, key=len, reverse=True):  # "toy store" is no mention of "store"
        if plain(choice) and not _LETTER_ALONE.fullmatch(plain(choice)):
            pattern = whole_words(re.sub(r"(?i)^(?:an?|the) ", "", plain(choice)))
            named.update(choice_with_text(found, choices) for found in pattern.findall(text))
            text = pattern.sub(_NAMED, text)
    named.update(choice_at(letter, choices) for letter in _LETTER.findall(text))
    return named, _LETTER.sub(_NAMED, text)


def choice_in_claim(claim: str, choices: Sequence[str], question: str) -> str | None:
    """Reads a sentence that names one choice among harmless words, or a value that equals one choice."""
    named, marked = _choices_in(claim, choices)
    before, _, after = re.sub(rf"{_NAMED}[-.,:()\[\] ]*{_NAMED}", _NAMED, marked).partition(_NAMED)
    if len(named) == 1 and stands_alone(before, after, question):
        return named.pop()
    equal = {choice for choice in choices if is_mathematics(choice) and equal_in_value(claim, choice, question)}
    return equal.pop() if len(equal) == 1 else None


def _agrees_with_letter(words: str, own: str, choices: Sequence[str], is_new_sentence: bool) -> bool:
    """Whether the words after a letter only spell out or explain its choice, `own`."""
    claim = split_explanation(words)[0]
    spelled = choice_with_text(words, choices) or choice_with_text(claim, choices)
    if spelled:
        return spelled == own
    if plain(words).startswith(plain(own)):
        claim = split_explanation(_NAMED + plain(words).removeprefix(plain(own)))[0]
    elif is_new_sentence and not re.match(r"(?i)\W*(?:or|and)\b", words):
        return choice_in_claim(claim, choices, "") in (own, None)
    named, rest = _choices_in(claim, choices)
    if re.match(r"\W*(?:(?:is|was|can|fails|[a-z]+ed)\b|[a-z]+[^\Ws]s \w)", rest):  # the letter is a sentence's subject
        return stands_alone("", rest.lstrip(_NAMED), "")
    return named <= {own, None} and not DOUBT.search(rest)


def choice_meant(answer: str, choices: Sequence[str], question: str = "") -> str | None:
    """Returns the one choice that an answer names, or None."""
    choice = _choice_alone(answer, choices)
    if choice or re.search(r"\n[-* ]*\(?[B-Z][.):] ", answer.strip().partition("\n\n")[0]):  # a list of options
        return choice
    claim = split_explanation(answer)[0]
    first_line = plain(answer.strip().partition("\n")[0])
    letter = _OPENING_LETTER.match(first_line)
    own = letter and choice_at(letter[1], choices)
    choice = _choice_alone(claim, choices)
    if letter and own and (not choice or (letter["stop"] and choice == own)):
        return own if _agrees_with_letter(first_line[letter.end() :], own, choices, bool(letter["stop"])) else None
    return choice or choice_in_claim(claim, choices, question)


def confuses_letters(reply: str, stated: str, choices: Sequence[str]) -> bool:
    """Whether the reply anywhere puts another letter on the stated choice's text, or its letter on another's."""
    for letter, words in set(_LABELLED.findall(reply)):
        own = choice_at(letter, choices)
        said = choice_with_text(words, choices)
        if own and said and not own.startswith(said) and stated in (own, said):
            return True
    return False
