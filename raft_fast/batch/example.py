"""One example: a question, its answer, and the teacher's traces."""

from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import NamedTuple

from raft_fast.images import ImageFile

MOST_CHOICES = len(ascii_uppercase)
IMAGE_PLACE = "\ufffc"  # Unicode's object replacement character


class Turn(NamedTuple):
    role: str
    text: str
    n_images: int = 0

    def parts(self) -> list[dict[str, str]]:
        """Returns the content as chat templates take it. Images come first, unless the text has a place for each."""
        has_places = 0 < self.n_images == self.text.count(IMAGE_PLACE)
        texts = self.text.split(IMAGE_PLACE) if has_places else [*[""] * self.n_images, self.text]
        parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
        return [part for part in parts[1:] if part.get("text") != ""]


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    answer: str
    choices: tuple[str, ...] = ()
    images: tuple[ImageFile, ...] = ()
    system: str | None = None
    positives: tuple[str, ...] = ()
    negatives: tuple[str, ...] = ()
    history: tuple[Turn, ...] = ()  # earlier turns, which take the first of the images
    source: str = ""  # "file:line", for messages
    filled_traces: tuple[str, ...] = ()  # those of the positives and negatives whose teacher was given their answer

    @property
    def has_pair(self) -> bool:
        return bool(self.positives and self.negatives)

    @property
    def without_filled_traces(self) -> "Example":
        positives, negatives = (
            tuple(trace for trace in traces if trace not in self.filled_traces)
            for traces in (self.positives, self.negatives)
        )
        return replace(self, positives=positives, negatives=negatives, filled_traces=())

    @property
    def question_with_choices(self) -> str:
        lettered = zip(ascii_uppercase, self.choices, strict=False)
        return "\n".join([self.question, *(f"{letter}. {choice}" for letter, choice in lettered)])

    def turns(self, question: str) -> list[Turn]:
        """The whole prompt, with `question` as the last turn's text."""
        n_images = len(self.images) - sum(turn.n_images for turn in self.history)
        return [
            *([Turn("system", self.system)] if self.system else []),
            *self.history,
            Turn("user", question, n_images),
        ]

    def wrong_answers(self) -> tuple[str, ...] | None:
        """The other choices, in the answer's own form: texts or letters. None if the answer is not a choice."""
        answer = self.answer.strip()
        for fold in (str, str.casefold):
            for options in (self.choices, ascii_uppercase[: len(self.choices)]):
                wrong = tuple(option for option in options if fold(option.strip()) != fold(answer))
                if len(wrong) < len(options):
                    return wrong
        return None

    def choices_problem(self) -> str | None:
        if len(self.choices) > MOST_CHOICES:
            return f"{len(self.choices)} choices, and the limit is {MOST_CHOICES}; list them in the question"
        if self.choices and self.wrong_answers() is None:
            return f"the answer {self.answer[:80]!r} is neither one of the choices nor the letter of one"
        return None
