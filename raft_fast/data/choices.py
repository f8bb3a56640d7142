"""A row's choices, and how a file's answers point at them: by text, by letter or by position.

One answer seldom shows which. In a row whose choices are 1, 2, 4 and 8, the answer 2 may mean any of three.
So `answer_form` decides once, from all the rows of a file, and `chosen` then reads each row that way.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any, NamedTuple

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.data.records import Cell, as_list, as_text, as_texts, is_blank
from raft_fast.errors import UserError

_LABEL = re.compile(r"\(?([a-z]|\d+)(?:[).:]\s*(.*))?", re.DOTALL | re.IGNORECASE)  # B, (B), B. fern
_POSITION = re.compile(r"(\d{1,2})(?:\.0)?")


@dataclass(frozen=True, slots=True)
class Choices:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # in lower case, if the file gives any
    written: tuple[str, ...] = ()  # the texts with their prefixes, if those were taken off

    def without_prefixes(self) -> "Choices | None":
        """Strips each choice's label, as in "A) moss" or " A: lung ". Returns None unless every choice has one."""
        texts = []
        for label, text in zip(self.labels or ascii_lowercase, self.texts, strict=False):
            if not (prefix := re.match(rf"(?i)(\(?{re.escape(label)}\s*(?:[:)]\s*|\.\s+))+(?=\S)", text)):
                return None
            texts.append(text[prefix.end() :])
        return Choices(tuple(texts), self.labels, self.texts)


def _labelled(items: list[Any]) -> list[tuple[Any, Any]] | None:
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    if len(items) > 1 or isinstance(items[0].get("text"), str):
        return [(item.get("label", item.get("key")), item.get("text", item.get("value"))) for item in items]
    if "text" not in items[0]:
        return [(label, text) for label, text in items[0].items() if not is_blank(text)]
    labels, texts = (as_list("the choices", items[0].get(key)) for key in ("label", "text"))
    if len(labels) != len(texts):
        raise UserError(f"the choices have {len(labels)} labels and {len(texts)} texts")
    return list(zip(labels, texts, strict=True))


def choices_of(value: Any) -> Choices | None:
    """Takes a list of texts, a list of labelled texts, {label: text}, or {"label": [...], "text": [...]}."""
    items = as_list("'choices'", Cell(value) if isinstance(value, str) else value)  # MMMU prints its lists as text
    if len(items) > MOST_CHOICES:
        raise UserError(f"{len(items)} choices, and the limit is {MOST_CHOICES}; list them in the question")
    if (pairs := _labelled(items)) is None:
        return Choices(as_texts("'choices'", items)) if items else None
    texts = {as_text("a choice's label", key).lower(): as_text(f"choice {key}", text) for key, text in pairs}
    if len(texts) < len(pairs):
        raise UserError("two choices have the same label")
    return Choices(tuple(texts.values()), tuple(texts)) if texts else None


def unprefixed(all_choices: Sequence[Choices | None]) -> list[Choices | None]:
    """Strips the choices' prefixes if most rows have them. Otherwise "A. thaliana" and "B. subtilis" are names."""
    bare = [choices and choices.without_prefixes() for choices in all_choices]
    is_usual = sum(map(bool, bare)) > sum(map(bool, all_choices)) / 2
    return [
        new if new and (is_usual or (new.labels and new.written[0][1] != ".")) else old
        for old, new in zip(all_choices, bare, strict=True)
    ]


def _by_text(answer: str, choices: Choices) -> int | None:
    for texts in (choices.texts, choices.written):
        if answer in texts:
            return texts.index(answer)
    folded = [text.casefold() for text in choices.texts]
    return folded.index(answer.casefold()) if answer.casefold() in folded else None


def _by_letter(answer: str, choices: Choices) -> int | None:
    if not (match := _LABEL.fullmatch(answer)):
        return None
    label, letters = match[1].lower(), tuple(ascii_lowercase[: len(choices.texts)])
    # ARC numbers the choices of some rows. Other labels leave the letters to mean what the model is shown.
    labels = choices.labels if label in choices.labels or "a" in choices.labels else letters
    if label not in labels:
        return None
    index = labels.index(label)
    return index if not match[2] or match[2].casefold() == choices.texts[index].casefold() else None


def _by_position(first: int) -> Callable[[str, Choices], int | None]:
    def find(answer: str, choices: Choices) -> int | None:
        if not (match := _POSITION.fullmatch(answer)) or (choices.labels and choices.labels[0].isdecimal()):
            return None
        return index if 0 <= (index := int(match[1]) - first) < len(choices.texts) else None

    return find


class Form(NamedTuple):
    find: Callable[[str, Choices], int | None]  # the choice that an answer points at
    meaning: str


FORMS = {
    "text": Form(_by_text, "a choice's text"),
    "letter": Form(_by_letter, "a choice's letter"),
    "index0": Form(_by_position(0), "a position counted from 0"),
    "index1": Form(_by_position(1), "a position counted from 1"),
}
# Two forms that one file can mix, or that fit nearly the same rows, so that a count does not tell them apart.
_TWINS = {"text": "letter", "letter": "text", "index0": "index1", "index1": "index0"}


class Question(NamedTuple):
    """The parts of a multiple-choice row that `answer_form` needs."""

    source: str
    answer: str
    choices: Choices
    likely_form: str | None  # by its column's name or its value's type


def _two_readings(row: Question, forms: Sequence[str]) -> UserError:
    meanings = []
    for form in forms:
        index = FORMS[form].find(row.answer, row.choices)
        meanings.append(
            f"{'nothing' if index is None else repr(row.choices.texts[index][:40])} as {FORMS[form].meaning}"
        )
    return UserError(
        f"{row.source}: the answer {row.answer[:40]!r} means {' and '.join(meanings)}, and the other rows do not "
        f"settle it; give {' or '.join(f'--answer-format {form}' for form in forms)}"
    )


def spells_out_choices(rows: Sequence[Question], form: str) -> bool:
    """Returns whether the answers are clearly the choices' texts, and not in `form`.

    That is so if none fits `form`, or if some do not and all are JSON strings beside `choices`, as we write them.
    """
    if any(_by_text(row.answer, row.choices) is None for row in rows):
        return False
    n_in_form = sum(FORMS[form].find(row.answer, row.choices) is not None for row in rows)
    is_plain = n_in_form == 0 or all(row.likely_form == "text" for row in rows)
    return n_in_form < len(rows) and is_plain


def answer_form(rows: Sequence[Question], asked: str) -> tuple[str, ...]:
    """Returns the form that fits the most rows, and a second one if the file mixes texts and letters.

    `asked` is --answer-format. Raises a UserError where two forms fit as well and give different answers.
    """
    if asked in FORMS:
        return (asked,)
    found = {name: [form.find(row.answer, row.choices) for row in rows] for name, form in FORMS.items()}
    fits = Counter({name: len(indices) - indices.count(None) for name, indices in found.items()})
    best = [name for name in FORMS if fits[name] == max(fits.values())]
    likely = rows[0].likely_form if len({row.likely_form for row in rows}) == 1 else None
    form = likely if likely and likely in best else best[0]
    is_mixed = any(
        ours is None and twins is not None for ours, twins in zip(found[form], found[_TWINS[form]], strict=True)
    )
    if form != likely:
        rivals = [name for name in FORMS if name in best or (is_mixed and name == _TWINS[form])]
        for number, row in enumerate(rows):
            meant = {row.choices.texts[index] for name in rivals if (index := found[name][number]) is not None}
            if len(meant) > 1:
                raise _two_readings(row, rivals)
    if is_mixed and form.startswith("index"):
        raise _two_readings(rows[found[form].index(None)], ("index0", "index1"))
    return (form, _TWINS[form]) if is_mixed else (form,)


def chosen(answer: str, choices: Choices, forms: Sequence[str]) -> str:
    """Returns the example's answer: the choice's text, except that a plain list's bare letter stays a letter."""
    for form in forms:
        if (index := FORMS[form].find(answer, choices)) is None:
            continue
        if form == "text" and answer not in choices.written:
            return answer
        is_bare_letter = form == "letter" and len(answer) == 1 and answer.lower() not in choices.labels
        may_stay = is_bare_letter and not choices.written and _by_text(answer, choices) in (None, index)
        return answer if may_stay else choices.texts[index]
    if forms[0].startswith("index"):
        raise UserError(f"the answer {answer[:80]!r} is not {FORMS[forms[0]].meaning}, as the file's answers are")
    if any(FORMS[form].find(answer, choices) is not None for form in ("text", "letter")):
        raise UserError(f"the answer {answer[:80]!r} is not {FORMS[forms[0]].meaning}, as --answer-format says")
    raise UserError(f"the answer {answer[:80]!r} is neither one of the choices nor the letter of one")


def with_plain_answers(examples: list[Example]) -> list[Example]:
    """Replaces letter answers by their choices' texts, if any answer is both a text and another choice's letter.

    Otherwise a file with these rows would be ambiguous.
    """

    def readings(row: Example) -> tuple[int | None, int | None]:
        if len(row.answer) > 1 or not row.choices:
            return None, None
        return _by_text(row.answer, Choices(row.choices)), _by_letter(row.answer, Choices(row.choices))

    found = [readings(row) for row in examples]
    if not any(None not in pair and pair[0] != pair[1] for pair in found):
        return examples
    return [
        replace(row, answer=row.choices[letter]) if text is None and letter is not None else row
        for row, (text, letter) in zip(examples, found, strict=True)
    ]
