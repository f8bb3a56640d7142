"""One checked row of a data file."""

from dataclasses import dataclass
from string import ascii_uppercase

from raft_fast.data.images import ImageFile

MOST_CHOICES = len(ascii_uppercase)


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
    source: str = ""  # "file:line", for messages

    @property
    def has_pair(self) -> bool:
        return bool(self.positives and self.negatives)

    @property
    def question_with_choices(self) -> str:
        lettered = zip(ascii_uppercase, self.choices, strict=False)
        return "\n".join([self.question, *(f"{letter}. {choice}" for letter, choice in lettered)])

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
            return f"the answer {self.answer!r} is neither one of the choices nor the letter of one"
        return None
