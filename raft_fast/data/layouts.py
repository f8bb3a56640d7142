"""Parses one record into a `Draft`, whatever its layout: a question, a label, a conversation or a pair.

`draft_of`, at the end, is the entry point. Decisions that need the whole file are made in `conventions`,
and those that need the whole data set in `labels`.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, NamedTuple

from raft_fast.batch.example import Example
from raft_fast.data.choices import Choices, choices_of
from raft_fast.data.columns import (
    CHOSEN,
    CONVERSATIONS,
    MARKS,
    REJECTED_BESIDE_REPLY,
    UNSUPPORTED,
    ColumnRoles,
    roots,
    value_at,
)
from raft_fast.data.conversations import (
    Message,
    Reply,
    messages_of,
    prompt_turns,
    split_reply,
    turns_in,
    up_to_last_learned,
)
from raft_fast.data.records import Cell, Fields, Label, as_list, as_text, as_texts, is_blank, parse_cell, usable
from raft_fast.data.traces import Generation, Notes, stated_answer
from raft_fast.errors import UserError

_FORM_OF_COLUMN = {"answer_label": "letter", "answerkey": "letter", "answer_key": "letter", "gt_answer": "text"}
_PASSAGE_KEYS = "text", "contexts", "sentences"
_NOT_YET_ASKED = "?"
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Unasked(NamedTuple):
    """An image or a text that has no question of its own."""

    text: str | None
    classes: tuple[str, ...]  # all that its source has, if that knows them


@dataclass(slots=True)
class Draft:
    """A row while it is parsed."""

    example: Example  # without images, and at first without its answer; its choices are a labelled row's classes
    answer: str  # as the file wrote it
    images: list[Any]  # as the file gave them; then each one's path, or a URL that is still to be fetched
    choices: Choices | None
    likely_form: str | None  # of the answer, by its column's name or its value's type
    solution: str | None
    generations: tuple[Generation, ...]
    other_reply: tuple[str, str] | None  # an assistant's turn beside the answer, and what to say unless they agree
    other_answers: tuple[str, ...]
    unasked: Unasked | None  # `labels` gives such a row its question and its classes
    is_verbatim: bool  # its answer and its choices are taken as they stand
    problem: str = ""

    @property
    def prompt(self) -> Example:
        """The example with the row's own choices."""
        return replace(self.example, choices=self.choices.texts) if self.choices else self.example


def _replies(name: str, value: Any) -> tuple[list[Message], tuple[str, ...]]:
    """Returns the prompt, if the traces come as a whole conversation, and the traces."""
    if (messages := turns_in(name, value)) is None:
        return [], as_texts(name, value)
    prompt, reply = split_reply(name, messages)
    if reply is None:
        raise UserError(f"{name} must end with the assistant's turn")
    return prompt, (reply.whole,)


def _passages(value: Any) -> list[str]:
    """Returns the texts of a passage, of a list of them, or of objects that hold them."""
    if isinstance(value, dict):
        return _passages([value.get(key) for key in _PASSAGE_KEYS])
    if isinstance(value, list):
        return [text for item in value for text in _passages(item)]
    return [] if is_blank(value) else [as_text("the context", value)]


def _answer_texts(name: str, items: list[Any]) -> list[str]:
    """Returns the texts of a list of answers, which may be objects as in VQA and SQuAD."""
    texts = []
    for item in items:
        answer = item.get("answer", item.get("text", item)) if isinstance(item, dict) else item
        texts.append(as_text(name, answer))
    return texts


def _one_answer(name: str, value: Any, column: str | None) -> Any:
    """Returns the answer in a list of one, the commonest of several annotators' answers, or else the value."""
    value = parse_cell(name, value) if column == "answers" else value
    if isinstance(value, dict):  # SQuAD on the Hub, and TriviaQA
        value = value.get("text", value.get("value", value))
    if not isinstance(value, list):
        return value
    counts = Counter(_answer_texts(name, value))
    if len(counts) > 1 and column != "answers":
        raise UserError(
            f"{name} lists several answers; join them in one text, or take one: --columns answer={column}.0"
        )
    return max(counts, key=counts.__getitem__, default=None)


class _Row:
    """A record's fields by their roles. Asking for one marks its column as used."""

    def __init__(self, fields: Fields, roles: ColumnRoles, used: set[str], notes: Notes) -> None:
        self._fields, self._roles, self._used, self._notes = fields, roles, used, notes

    def column(self, field: str) -> str | None:
        return self._roles.column_of.get(field)

    def _value(self, column: str | None) -> Any:
        if column:
            self._used.update(roots([column]))
        return usable(repr(column), value_at(self._fields, column))

    def __getitem__(self, field: str) -> tuple[str, Any]:
        """The field's name for messages, and its value."""
        return repr(self.column(field) or field), self._value(self.column(field))

    def peek(self, field: str) -> Any:
        return value_at(self._fields, self.column(field))

    def optional(self, field: str) -> str | None:
        name, value = self[field]
        return None if is_blank(value) else as_text(name, value)

    def images(self) -> list[Any]:
        values = [self["images"][1], *map(self._value, self._roles.more_images)]
        return [image for value in values for image in as_list("'images'", value)]

    def choices(self) -> Any:
        if options := {label: self._value(column) for label, column in self._roles.options.items()}:
            if "a" in options:
                return options
            return list(dropwhile(is_blank, reversed(options.values())))[::-1]  # a gap would shift the positions
        return self["choices"][1]

    def with_context(self, question: str) -> str:
        """Puts passages before the question and a hint after it, unless it quotes them already."""
        passages = []
        for column in self._roles.contexts:
            value = usable(repr(column), value_at(self._fields, column))
            if _passages(value) or is_blank(value):  # any other shape is left to be named as unused
                passages += _passages(self._value(column))
        before = [text for text in passages if text not in question]
        after = [text for text in _passages(self["hint"][1]) if text not in question]
        return "\n\n".join([*before, question, *after])

    def prompt(self) -> tuple[list[Message], Reply | None, Any]:
        """The turns that the question's column holds, a reply that ends them, and the choices."""
        (name, value), choices = self["question"], self.choices()
        is_conversation = self.column("question") in CONVERSATIONS
        if messages := messages_of(name, value) if is_conversation else turns_in(name, value):
            if len(learned := up_to_last_learned(messages)) < len(messages):
                self._notes["rows end in turns that are marked not to be learned, which are left off"] += 1
            return *split_reply("the assistant's last turn", learned), choices
        if isinstance(value, Cell) and value.startswith("{") and "stem" in value:
            value = parse_cell(name, value)
        if isinstance(value, dict) and "stem" in value:
            value, choices = value["stem"], value.get("choices", choices)
        texts = [] if is_blank(value) else [as_text(name, value)]
        text = "\n".join(filter(None, [*texts, self.optional("input")]))
        return [Message("user", (self.with_context(text),))] if text else [], None, choices

    def direct_answer(self, field: str = "answer") -> Reply:
        name, value = self[field]
        if (messages := turns_in(name, value)) is None:
            return Reply(as_text(name, _one_answer(name, value, self.column(field))))
        prompt, reply = split_reply(name, messages)
        if prompt or reply is None:
            raise UserError(f"{name} must be one turn of the assistant's")
        return reply

    def answer(self, reply: Reply | None, positives: tuple[str, ...]) -> tuple[Reply, str | None]:
        """Returns the answer as written and the field that gave it, from the first of these that the row has:

        its answer; what a pair's chosen reply states, or else that whole reply; the assistant's last turn;
        a reference answer; a solution.
        """
        is_pair = positives and (
            self.column("positives") in CHOSEN or self.column("negatives") in REJECTED_BESIDE_REPLY
        )
        if self.column("answer") and not (is_pair and self.direct_answer().whole == positives[0]):
            return self.direct_answer(), "answer"
        if is_pair:
            return Reply(stated_answer(positives[0])[0] or positives[0]), None
        if reply:
            return reply, None
        field = next(filter(self.column, ("reference", "solution")), "answer")
        return self.direct_answer(field), field

    def other_answers(self, field: str | None) -> list[str]:
        """Returns what else is right, beside the answer in that field."""
        column = self.column(field or "")
        value = self.peek(field or "")
        if self.column("other_answers") or "other_answers" in self._roles.mapped:
            name, value = self["other_answers"]
        elif column == "answers" or (column == "multiple_choice_answer" and "answers" in self._fields):
            name, value = "'answers'", self._value("answers")
        elif isinstance(value, dict):  # TriviaQA
            name, value = "'aliases'", value.get("aliases")
        else:
            return []
        value = parse_cell(name, value)
        if isinstance(value, dict):  # SQuAD on the Hub
            value = value.get("text", value.get("aliases"))
        return _answer_texts(name, [item for item in as_list(name, value) if not is_blank(item)])

    def likely_form(self, field: str | None) -> str | None:
        """Returns the answer format that the column's name or the value's type suggests, or None."""
        if "figure_path" in self._fields:  # PMC-VQA 2 has the letter
            return "letter"
        value = self.peek(field or "")
        is_ours = type(value) is str and (self.column("choices") == "choices" or not self._roles.has_choices)
        is_letter = isinstance(value, Label) and value.classes[0] == "A"
        return _FORM_OF_COLUMN.get(
            self.column(field or "") or "", "text" if is_ours else "letter" if is_letter else None
        )

    def generations(self) -> tuple[Generation, ...]:
        """A model's replies. One is right if any column of marks says so. One that was cut short is not marked."""
        name, value = repr(self.column("generations")), self.peek("generations")
        if not isinstance(value, list | Cell) or not all(isinstance(item, str) for item in as_list(name, value)):
            return ()
        texts = as_list(*self["generations"])
        marks = [self._marks(column, len(texts)) for column in MARKS if column in self._fields]
        generations = []
        for index, is_complete in enumerate(self._marks("is_reasoning_complete", len(texts))):
            given = [column[index] for column in marks if column[index] is not None]
            if is_blank(texts[index]) or (is_complete is False and not any(given)):
                self._notes["generations are empty or cut short, and are not used"] += 1
            else:
                generations.append(Generation(as_text(name, texts[index]), any(given) if given else None))
        return tuple(generations)

    def filled_traces(self, traces: tuple[str, ...]) -> tuple[str, ...]:
        marked = as_texts(*self["filled_traces"])
        if n_stray := sum(trace not in traces for trace in marked):
            self._notes["texts in 'filled_traces' are none of their row's traces, and mark nothing"] += n_stray
        return tuple(trace for trace in marked if trace in traces)

    def _marks(self, column: str, count: int) -> list[bool | None]:
        marks = as_list(repr(column), self._value(column))
        if len(marks) not in (0, count):
            raise UserError(f"{column!r} has {len(marks)} marks for {count} generations")
        return [_TRUTH.get(str(mark).lower()) for mark in marks] or [None] * count

    def text(self) -> str | None:
        return self.with_context(as_text(*self["text"])) if self.column("text") else None

    def unasked(self, has_question: bool, needs_answer: bool) -> Unasked | None:
        """For a row with no column of questions: returns it as an image or a text to classify, if it is one."""
        text = self.text()
        label = self.peek("answer")
        if isinstance(label, list) and label:
            label = label[0]
        if not (text or self.images()):
            return None
        if isinstance(label, Label):
            return Unasked(text, label.classes)
        if has_question or (needs_answer and self._roles.has_label):
            return Unasked(text, ())
        return None

    def task_question(self, question: str) -> str | None:
        """Returns the row's `task_question`, unless its question has been edited and no longer ends with that."""
        value = self["task_question"][1]
        return value if isinstance(value, str) and value and question.endswith(value) else None

    def check_supported(self, has_reply: bool) -> None:
        if self._roles.problem:
            raise UserError(self._roles.problem)
        if kind := next((name for name in UNSUPPORTED if not is_blank(self._fields.get(name))), None):
            raise UserError(f"the row has {kind!r}; only text and images are read")
        if has_reply or self.column("answer") in ("completion", "response"):
            for name in ("label", "correct", "is_correct"):
                if str(self._fields.get(name)).lower() == "false":
                    raise UserError(
                        f"its {name!r} marks the reply as a bad one, which must not be learned as the answer"
                    )

    def objection(self) -> str:
        return (
            f"both the assistant's last turn and {self.column('answer')!r} give an answer; "
            f"take the turn with --columns answer=, or the column with --columns answer={self.column('answer')}"
        )


def draft_of(
    fields: Fields,
    roles: ColumnRoles,
    default_id: str,
    source: str,
    question: str | None,
    used: set[str],
    notes: Notes,
    needs_answer: bool = True,
) -> Draft:
    """Returns the row's draft, and adds the columns that it read to `used`. `question` is for rows without one.

    Unless it `needs_answer`, the row's answer is not read, and is left empty.
    """
    row = _Row(fields, roles, used, notes)
    messages, reply, choices = row.prompt()
    row.check_supported(has_reply=bool(reply))
    chosen_prompt, positives = _replies(*row["positives"])
    rejected_prompt, negatives = _replies(*row["negatives"])
    if row.column("negatives") in REJECTED_BESIDE_REPLY and negatives and not positives:
        chosen_prompt = messages
        positives = ((reply or row.direct_answer()).whole,)
    if chosen_prompt and rejected_prompt and chosen_prompt != rejected_prompt:
        raise UserError("the chosen and the rejected conversation differ before their last turn")
    messages = chosen_prompt or messages
    generations = row.generations()
    written, answer_field = row.answer(reply, positives) if needs_answer else (Reply(""), None)
    answer = written.text
    if written.thought and not positives:
        positives = (written.whole,)
    unasked = None
    if not messages and not row.column("question"):
        unasked = row.unasked(bool(question), needs_answer)
        text = _NOT_YET_ASKED if unasked else row.text()
        messages = [Message("user", (text,))] if text else []
    if not messages:
        hint = "" if row.column("question") else "; name its column with --columns question=COLUMN, or give --question"
        raise UserError(f"{row['question'][0]} is missing or empty{hint}")

    accounted_for = written.whole, *positives, *(generation.text for generation in generations)
    is_other_reply = reply and reply.whole not in accounted_for and "answer" not in roles.mapped
    has_solution = answer_field != "solution" and not positives and isinstance(row.peek("solution"), str)
    system = row.optional("system")
    opening = [Message("system", (system,))] if system and messages[0] != Message("system", (system,)) else []
    has_markers = row.column("question") != "question" and not row.column("text")
    turns, images = prompt_turns([*opening, *messages_of(*row["history"]), *messages], row.images(), has_markers)
    system = turns.pop(0).text if turns[0].role == "system" else None
    choices = choices_of(choices)
    asked = turns[-1].text or as_text("the question", question)
    other_answers = [other for other in dict.fromkeys(row.other_answers(answer_field)) if other != answer]
    example = Example(
        id=row.optional("id") or default_id,
        question=asked,
        answer="",
        system=system,
        positives=positives,
        negatives=negatives,
        history=tuple(turns[:-1]),
        source=source,
        filled_traces=row.filled_traces(positives + negatives),
        task_question=row.task_question(asked) if turns[-1].text else asked,
    )
    return Draft(
        example,
        answer,
        images,
        choices,
        likely_form=row.likely_form(answer_field),
        solution=row.optional("solution") if has_solution else None,
        generations=generations,
        other_reply=(reply.whole, row.objection()) if reply and is_other_reply else None,
        other_answers=tuple(other_answers) if needs_answer else (),
        unasked=unasked,
        is_verbatim=_TRUTH.get(str(row["verbatim"][1]).lower(), False),
    )
