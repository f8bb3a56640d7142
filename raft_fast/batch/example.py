"""One example: a question, its answer, and the teacher's traces."""

from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import NamedTuple

from raft_fast.batch.images import ImageFile
from raft_fast.objectives import Traces

MOST_CHOICES = len(ascii_uppercase)
IMAGE_PLACE = "\ufffc"  # Unicode's object replacement character


class Turn(NamedTuple):
    role: str
    text: str
    n_images: int = 0

    def parts(self) -> list[dict[str, str]]:
        """Returns the content as chat templates take it. Images come first, unless the text has a place for each."""
        if self.n_images and self.text.count(IMAGE_PLACE) == self.n_images:
            texts = self.text.split(IMAGE_PLACE)
        else:
            texts = [""] * self.n_images + [self.text]
        parts = []
        for index, text in enumerate(texts):
            if index > 0:  # an image stands between each two texts
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return parts


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    answer: str  # in held-out rows, it may be a class that is not among the choices
    choices: tuple[str, ...] = ()
    images: tuple[ImageFile, ...] = ()
    system: str | None = None
    positives: tuple[str, ...] = ()
    negatives: tuple[str, ...] = ()
    history: tuple[Turn, ...] = ()  # earlier turns, which take the first of the images
    source: str = ""  # "file:line", for messages
    filled_traces: tuple[str, ...] = ()  # those of the positives and negatives whose teacher was given their answer
    other_answers: tuple[str, ...] = ()  # these are right too, but only `answer` is trained on
    # The end of `question` that is the task's question, if any. It does not count when rows are compared.
    task_question: str | None = field(default=None, compare=False)
    # The task's classes, if this row's answer is one of those. They are the task's, and no part of the row's content.
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # In place of classes, where an answer may list several: all the labels of the row's data set.
    labels: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def has_pair(self) -> bool:
        return bool(self.positives and self.negatives)

    def has(self, traces: Traces | None) -> bool:
        """Whether it has the traces that an objective needs."""
        if traces == "pair":
            return self.has_pair
        return traces is None or bool(self.positives)

    @property
    def accepted_answers(self) -> tuple[str, ...]:
        return (self.answer, *self.other_answers)

    @property
    def candidates(self) -> tuple[str, ...]:
        """All the answers that it can have: its choices, or else its classes. Empty if its answer is open."""
        return self.choices or self.classes

    @property
    def without_filled_traces(self) -> "Example":
        positives = tuple(trace for trace in self.positives if trace not in self.filled_traces)
        negatives = tuple(trace for trace in self.negatives if trace not in self.filled_traces)
        return replace(self, positives=positives, negatives=negatives, filled_traces=())

    @property
    def question_with_choices(self) -> str:
        lines = [self.question]
        for letter, choice in zip(ascii_uppercase, self.choices, strict=False):
            lines.append(f"{letter}. {choice}")
        return "\n".join(lines)

    def turns(self, question: str) -> list[Turn]:
        """Returns the whole prompt, with `question` as the last turn's text."""
        turns = []
        if self.system:
            turns.append(Turn("system", self.system))
        turns.extend(self.history)
        n_earlier_images = sum(turn.n_images for turn in self.history)
        turns.append(Turn("user", question, len(self.images) - n_earlier_images))
        return turns

    def wrong_answers(self) -> tuple[str, ...] | None:
        """Returns the choices that are not accepted, as texts or as letters, whichever the answer is.

        Returns None if the answer is not a choice.
        """
        letters = ascii_uppercase[: len(self.choices)]
        for fold in (str, str.casefold):  # letter case counts wherever there is an exact match
            accepted = [fold(answer.strip()) for answer in self.accepted_answers]
            for options in (self.choices, letters):
                folded = [fold(option.strip()) for option in options]
                if accepted[0] in folded:
                    return tuple(option for option in options if fold(option.strip()) not in accepted)
        return None

    def choices_problem(self) -> str | None:
        """Returns what is wrong with the choices, or None."""
        if len(self.choices) > MOST_CHOICES:
            return f"{len(self.choices)} choices, and the limit is {MOST_CHOICES}; list them in the question"
        if self.choices and self.wrong_answers() is None:
            return f"the answer {self.answer[:80]!r} is neither one of the choices nor the letter of one"
        return None
