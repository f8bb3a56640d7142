"""Compares an answer with a row's label. The label's kind decides how: a choice, yes or no, signs, a value, a name."""

import re
import unicodedata
from collections.abc import Sequence

from raft_fast.batch.example import Example
from raft_fast.judge.choices import choice_at, choice_in_claim, choice_meant, choice_with_text
from raft_fast.judge.classes import class_stated, lists_the_labels
from raft_fast.judge.leftovers import DOUBT, has_verb, split_explanation, without_lead
from raft_fast.judge.quantities import equal_in_value, is_mathematics
from raft_fast.judge.text import differs_in_a_symbol, mentions, normalise, plain

_LONGEST = 2000  # characters of an answer that are read, unless the whole is the label
_YES = "yes|true|是的?|对|正确|はい|예|네|sí|oui|ja|sim|да"
_NO = "no|false|否|不是|不对|错误?|いいえ|아니[요오]|non|nein|não|нет"
# A yes or a no that stands alone, or opens a sentence. "No idea", "yes and no" and "yes, if" are neither.
_YES_OR_NO = re.compile(
    rf"(?:(?P<yes>{_YES})|{_NO})(?:$|(?:[,.;:!。]| [-(—]| (?=(?:it|they|he|she|we|you|there|that|this|the|because)\b))"
    rf"(?! ?(?:but )?(?:or|if|only|not really|unless|maybe|and no|and yes|(?:{_YES}|{_NO})$)\b))"
)
_LETTERS_LABEL = re.compile(r"\(?[A-J]\)?(?:(?:, ?| and |、)[A-J])*")  # the options stand in the question's text
_LETTER_LIST = re.compile(r"\(?[A-Z](?:(?:[ ,;&、()]|\band\b|和)*+[A-Z])*+\)?")  # "A, C", "A and C", "AC"
_OTHER_NAME = re.compile(r"(?<=\S)(?: \(|\uff08)[^\Wa-z\d][^()]+[)\uff09]$")  # "Oslo (Norway)"


def _yes_or_no(answer: str) -> bool | None:
    word = _YES_OR_NO.match(plain(answer).casefold()) or _YES_OR_NO.match(without_lead(plain(answer), "").casefold())
    return bool(word["yes"]) if word else None


def _letters(answer: str) -> set[str]:
    """Returns the letters of an answer that is only letters: "A, C", "(A) and (C)", or "AC" but not "CAT"."""
    claim = split_explanation(answer)[0]
    letters = re.findall("[A-Z]", claim)
    is_word = claim.isalpha() and letters != sorted(set(letters))
    return set(letters) if _LETTER_LIST.fullmatch(claim) and not is_word else set()


def choice_stated(answer: str, row: Example) -> str | None:
    """Returns the choice that an answer names. "" stands for letters that plainly are no single choice."""
    answer = answer[:_LONGEST]
    alike = [choice for choice in row.choices if " " not in choice and _yes_or_no(choice) == _yes_or_no(answer)]
    choice = choice_meant(answer, row.choices, row.question)
    if choice or (len(alike) == 1 and _yes_or_no(answer) is not None):  # "True" and "Yes, it can" name "yes"
        return choice or alike[0]
    letters = _letters(answer) if re.search(r"[(,]| and ", answer) else set()
    named = {choice_at(letter, row.choices) for letter in letters}
    may_be_one = row.other_answers or re.search(r"(?i)\b(?:both|all|and|none)\b", " ".join(row.choices))
    return "" if (len(named) > 1 or named == {None}) and not may_be_one else None


def choice_of_label(label: str, choices: Sequence[str]) -> str | None:
    """Returns the choice that a label is. Unlike a reply, a label is a choice's text before it is a letter."""
    return label if label in choices else choice_at(label.strip(), choices) or choice_with_text(label, choices)


def _items(name: str) -> list[str]:
    return [normalise(item) for item in re.split(r",? (?:and|&) |[,;、/] ?", plain(name))]


def _is_another_name(given: str, label: str) -> bool:
    """Whether the text is a name, and cannot be the label in other words. Both are normalised."""
    if len(given.split()) > len(label.split()) + 3 or re.search(r"\b(?:sorry|un(?:known|clear|sure|able))\b", given):
        return False
    if (" " in given and DOUBT.search(given) and not DOUBT.search(label)) or (has_verb(given) and not has_verb(label)):
        return False
    # Without accents, spaces, punctuation and a plural's ending.
    first, second = (re.sub(r"[^\w+#]|e?s$|e$", "", unicodedata.normalize("NFKD", name)) for name in (given, label))
    if first == second or set(_items(given)) == set(_items(label)) or first.isascii() != second.isascii():
        return False  # another spelling, another order, or a translation
    if re.match(r"\d+([ /.])\d+\1\d+|\d\d?:\d\d", label):  # dates and times have many forms, so compare within one
        return re.sub(r"\d", "0", given) == re.sub(r"\d", "0", label)
    return not (re.search(r"\d", given) and mentions(label, given))  # a model's number without its maker


def _match_name(prediction: str, claim: str, label: str, question: str) -> bool | None:
    short_label = _OTHER_NAME.sub("", plain(label))
    if claim == short_label or (short_label == plain(label) and not DOUBT.search(claim)):
        claim, label = _OTHER_NAME.sub("", claim), short_label
    for reading in (prediction, claim):
        if _items(reading) == _items(label):
            return None if differs_in_a_symbol(reading, label) else True
    if mentions(prediction, label):
        lists_more = len(_items(without_lead(claim, question))) > len(_items(label))
        return True if choice_in_claim(claim, [label], question) and not lists_more else None
    return False if _is_another_name(normalise(without_lead(claim, question)), normalise(label)) else None


def is_name(label: str) -> bool:
    return not (is_mathematics(label) or _yes_or_no(label) is not None or _LETTERS_LABEL.fullmatch(plain(label)))


def _match(prediction: str, label: str, question: str) -> bool | None:
    if plain(prediction) == plain(label):
        return True
    if len(prediction) > _LONGEST:
        return _match(" ".join(prediction.split())[:_LONGEST], label, question) or None
    claim, explanation = split_explanation(prediction)
    if re.fullmatch(r"\W+", plain(label)):  # signs alone, such as "] )" or ">"
        given = re.sub(r"[ \\]", "", without_lead(claim, question))
        return given == re.sub(r"[ \\]", "", plain(label)) if re.fullmatch(r"\W+", given) else None
    if _LETTERS_LABEL.fullmatch(plain(label)):
        letters = _letters(prediction) or set(choice_meant(prediction, "ABCDEFGHIJ") or "")
        return letters == _letters(label) if letters else None
    if normalise(label) in ("yes", "no", "true", "false", "是", "否"):
        said = _yes_or_no(prediction)  # "maybe" is the third label of some data sets
        return None if said is None and normalise(prediction) != "maybe" else said == _yes_or_no(label)
    if not is_mathematics(label):
        return _match_name(prediction, claim, label, question)
    verdict = equal_in_value(prediction, label, question)
    if verdict is None:
        verdict = equal_in_value(claim, label, question)
    return None if verdict is False and mentions(explanation, label) else verdict  # "6, which makes 42 in all"


def _match_without_choices(prediction: str, row: Example) -> bool | None:
    """Looks the prediction up among the classes. Only one that is none of them is compared by its label's kind."""
    if row.labels:
        return lists_the_labels(prediction[:_LONGEST], row)
    if prediction.strip() in row.accepted_answers:  # it may be a class that the task lacks
        return True
    named = class_stated(prediction[:_LONGEST], row.classes)
    if named:
        return named in row.accepted_answers
    verdicts = {_match(prediction, label, row.question) for label in row.accepted_answers}
    if True not in verdicts:
        return None if None in verdicts else False
    rivals = [name for name in row.classes if name in prediction and name not in row.accepted_answers]
    return None if any(_match(prediction, name, row.question) for name in rivals) else True


def is_right(prediction: str, example: Example) -> bool | None:
    """Compares an answer, already taken out of its reply, with each accepted one. Returns None when in doubt."""
    if not example.choices:
        return _match_without_choices(prediction, example)
    stated = choice_stated(prediction, example)
    accepted = [choice_of_label(label, example.choices) or label for label in example.accepted_answers]
    # A letter may be the right choice's text as well as a wrong one's position.
    may_mean_the_text = any(_letters(choice) and _letters(choice) == _letters(prediction) for choice in accepted)
    return stated in accepted or (None if stated is None or may_mean_the_text else False)
