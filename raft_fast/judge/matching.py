"""Compares an answer with a row's label. The label's kind decides how: a choice, yes or no, a value, or a name."""

import re
import unicodedata

from raft_fast.batch.example import Example
from raft_fast.judge.choices import choice_meant, letters_in
from raft_fast.judge.quantities import equal_in_value, is_mathematics
from raft_fast.judge.text import (
    DIGITS,
    DOUBT,
    mentions,
    normalise,
    plain,
    without_explanation,
    without_remark,
)

_LONGEST = 2000  # characters of an answer that are read, unless the whole is the label
_SENTENCE_WORDS = 3  # beyond the label's; fewer make a longer name

_YES = "yes|true|是的?|对|正确|はい|예|네|sí|oui|ja|sim|да"
_NO = "no|false|否|不是|不对|错误?|いいえ|아니[요오]|non|nein|não|нет"
# A yes or a no that stands alone, or opens a sentence. "No idea" and "yes and no" are neither.
_YES_OR_NO = re.compile(
    rf"(?:(?P<yes>{_YES})|{_NO})(?:$|[,.;:!。]| [-(—]| (?:it|they|he|she|we|you|there|that|this|the)\b)"
)
_LETTERS_LABEL = re.compile(r"\(?[A-J]\)?(?:(?:, ?| and |、)[A-J])*")  # the options stand in the question's text
_BETWEEN_ITEMS = re.compile(r",? (?:and|&) |[,;、/] ?")
_NO_ANSWER = re.compile(
    r"\b(?:sorry|unknown|unclear|unsure|unable|cannot|can't|don't know|not sure|hope|let me know)\b"
)
_DATE_OR_TIME = re.compile(r"\d+([-/.])\d+\1\d+|\d\d?:\d\d")
_FORMULA_IN_TEXT = re.compile(r"\$([^$]+)\$|\\\((.+?)\\\)")
NUMBER_IN_TEXT = re.compile(rf"(?<![\w.])-?\$?(?:{DIGITS})(?:/\d+)?(?: ?%| (?:hundred|thousand|[mb]illion))?", re.ASCII)


def _yes_or_no(answer: str) -> bool | None:
    word = _YES_OR_NO.match(plain(answer).casefold())
    return bool(word["yes"]) if word else None


def _match_choice(prediction: str, label: str, choices: tuple[str, ...]) -> bool | None:
    if all(_yes_or_no(choice) is not None and len(choice.split()) == 1 for choice in choices):
        said = _yes_or_no(prediction)
        prediction = next((choice for choice in choices if _yes_or_no(choice) == said), prediction)
    choice = choice_meant(prediction, choices)
    return None if choice is None else choice == label


def _match_value(prediction: str, label: str) -> bool | None:
    """A sentence is read if it holds one value and no doubt. With several, it is never right."""
    short = without_explanation(prediction)
    for reading in (prediction, short):
        if is_mathematics(reading):
            return equal_in_value(reading, label)
    formulas = ["".join(groups) for groups in _FORMULA_IN_TEXT.findall(prediction)]
    if len(formulas) == 1 and is_mathematics(formulas[0]):
        around = _FORMULA_IN_TEXT.sub("", prediction)
        return None if DOUBT.search(around) or re.search(r"\d", around) else equal_in_value(formulas[0], label)
    numbers = NUMBER_IN_TEXT.findall(short)
    words = NUMBER_IN_TEXT.sub("", short)
    opens_with_words = len(numbers) == 1 and len(short.partition(numbers[0])[0].split()) > 1
    if not opens_with_words or DOUBT.search(words) or re.search(r"[\\^=√]|\b(?:root|half|minus|negative)\b", words):
        return None
    return equal_in_value(short[short.index(numbers[0]) :], label)


def _scripts(text: str) -> set[str]:
    return {unicodedata.name(character, "?").split()[0] for character in text if character.isalpha()}


def _skeleton(name: str) -> str:
    """The name without accents, spaces, punctuation and a plural's ending."""
    return re.sub(r"[^\w+#]|e?s$|e$", "", unicodedata.normalize("NFKD", name))


def _items(name: str) -> list[str]:
    return [normalise(item) for item in _BETWEEN_ITEMS.split(name)]


def _may_be_meant(given: str, label: str) -> bool:
    """Whether a name that is not the label may still say it. Both are normalised."""
    if _NO_ANSWER.search(given) or _skeleton(given) == _skeleton(label) or set(_items(given)) == set(_items(label)):
        return True
    if _scripts(given) and _scripts(label) and not _scripts(given) & _scripts(label):  # it may be a translation
        return True
    if without_remark(given) == without_remark(label):
        return True
    if re.search(r"\d", given) and mentions(label, given):  # a model's number without its maker
        return True
    if not mentions(given, label):
        return False
    is_sentence = len(given.split()) >= len(label.split()) + _SENTENCE_WORDS or "CJK" in _scripts(given)
    is_set_off = re.search(r"[,;:(/]|\b(?:and|is|it|in|at|of)\b", given.replace(label, ""))
    may_add_the_kind = given.startswith(label)  # "Granny Smith apples"
    return bool(is_sentence or is_set_off or may_add_the_kind or DOUBT.search(given) or re.search(r"\d", label))


def _match_name(prediction: str, label: str) -> bool | None:
    short = without_explanation(prediction)
    given, wanted = normalise(prediction), normalise(label)
    if wanted in map(normalise, (short, without_remark(short))) or normalise(short) == normalise(without_remark(label)):
        return True
    if _items(given) == _items(wanted):
        return True
    if _DATE_OR_TIME.match(wanted.replace(" ", "-")):  # these have many forms, so compare only within one
        shapes = {re.sub(r"\d", "0", plain(text)) for text in (short, label)}
        return False if len(shapes) == 1 else None
    return None if _may_be_meant(given, wanted) or _may_be_meant(normalise(short), wanted) else False


def is_right(prediction: str, example: Example) -> bool | None:
    """Compares an answer, already taken out of its reply, with the example's. Returns None when in doubt."""
    label = example.answer
    if len(prediction) > _LONGEST and normalise(prediction) != normalise(label):
        return is_right(prediction[:_LONGEST], example) or None
    if example.choices and (choice := choice_meant(label, example.choices)):
        return _match_choice(prediction, choice, example.choices)
    if plain(prediction).casefold() == plain(label).casefold():
        return True
    if _LETTERS_LABEL.fullmatch(plain(label)):
        letters = letters_in(prediction) or letters_in(without_explanation(prediction))
        return None if letters is None else letters == letters_in(label)
    if normalise(label) in ("yes", "no", "true", "false", "是", "否"):
        if (said := _yes_or_no(prediction)) is not None:
            return said == _yes_or_no(label)
        return False if normalise(prediction) == "maybe" else None  # the third label of some data sets
    if not is_mathematics(label):
        return _match_name(prediction, label)
    verdict = _match_value(prediction, label)
    if verdict is None and re.search(r"[^\W\d]{3}", plain(label)) and normalise(prediction) == normalise(label):
        return True  # a name that opens with a number, such as "3 Musketeers"
    is_said_later = mentions(prediction, label) and not is_mathematics(prediction)
    return None if verdict is False and is_said_later else verdict
