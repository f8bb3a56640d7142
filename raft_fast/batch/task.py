"""What a model is asked. It is decided once for a data set, and saved with every adapter, checkpoint and export."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, ValidationError

from raft_fast.batch.example import Example
from raft_fast.config import ModelConfig, Settings
from raft_fast.errors import UserError

TASK_NAME = "task.json"
PROMPT_SETTINGS = {"instruction", "instruction_position", "max_image_tokens"}


class TemplateOptions(Settings):
    """How a prompt is laid out. A run keeps these from its first step on."""

    framing: Literal["template", "prompt"] = "template"
    """A reply stands where the template puts it; or straight after the prompt, for adapters that were trained so."""
    date: str | None = None
    """What the template takes for today, as YYYY-MM-DD. None until an encoder has fixed it."""
    switch: str | None = None
    """The template's variable that turns thinking on and off. None if it has none, or until an encoder has found it."""
    question_first: bool = False
    """Whether the task's question and choices stand before a row's text, so that all rows share them as a prefix."""


class Task(Settings):
    """The parts of a prompt that do not come from its row."""

    format_version: Literal[1] = 1
    question: str | None = None
    """For a row that is an image or a text alone. An empty line stands between it and the text."""
    choices: tuple[str, ...] = ()
    """For a row that has none of its own."""
    classes: tuple[str, ...] = ()
    """All the answers that the question has, spelled as they were trained on. Empty if its answers are open."""
    several_labels: bool = False
    """Whether an answer to the question may list several labels. It then has no classes."""
    system: str | None = None
    """For a row that has none of its own."""
    rows: Literal["alike", "mixed", "unknown", "own question"] = "alike"
    """Which training rows had these choices: all of them; or only those that were asked this question.
    Or unknown, if they had no one question and one list of choices, or could not be read.
    "own question" is "alike" for rows that all end in one question of their own, which is not saved."""
    instruction: str = ""
    instruction_position: Literal["after", "before"] = "after"
    max_image_tokens: int = ModelConfig().max_image_tokens
    template: TemplateOptions = TemplateOptions()
    reasoning: bool | None = None
    """Whether the saved weights reason before they answer. None where only their recipe says so."""
    ranks: Literal["names", "letters"] | None = None
    """What the saved weights were trained to give of a class or a choice, and so what is ranked. None if neither."""
    temperature: PositiveFloat | None = None
    """Turns the ranked answers' log-probabilities into confidences. None unless it was fitted on held-out rows."""

    @classmethod
    def of(cls, config: ModelConfig) -> "Task":
        """Returns the part of a task that the settings decide."""
        return cls().with_settings(config)

    @classmethod
    def new(cls) -> "Task":
        """Returns the task that training starts from. Weights without a saved task get `Task()`, the rows' order."""
        return cls(template=TemplateOptions(question_first=True))

    def with_settings(self, config: ModelConfig) -> "Task":
        """Returns this task with the instruction and the image size of those settings."""
        return self.model_copy(update=config.model_dump(include=PROMPT_SETTINGS))

    def _ordered_text(self, example: Example) -> str:
        """Returns the row's text, the question and the choices, in the order that was trained."""
        if not (self.template.question_first and self.question) or example.images:
            return example.question_with_choices
        question = example.task_question or self.question
        text = example.question.removesuffix(f"\n\n{question}")
        if text == example.question:  # the row has a question of its own
            return example.question_with_choices
        shared = replace(example, question=question).question_with_choices
        return f"{shared}\n\n{text}"

    def user_text(self, example: Example, is_trace: bool) -> str:
        """Returns the text of the prompt's last turn: the question, its choices, and for a trace the instruction."""
        text = self._ordered_text(example)
        if not (is_trace and self.instruction):
            return text
        if self.instruction_position == "before":
            return f"{self.instruction}\n{text}"
        return f"{text}\n{self.instruction}"

    def save(self, folder: Path) -> None:
        (folder / TASK_NAME).write_bytes(self.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, folder: Path) -> "Task | None":
        """Returns the task that was saved in the folder, or None if there is none."""
        path = folder / TASK_NAME
        if not path.is_file():
            return None
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{name}: " for name in problem["loc"])
            raise UserError(f"{path}: not a valid task: {where}{problem['msg']}") from None
        except (OSError, UnicodeError) as error:
            raise UserError(f"{path}: cannot be read: {error}") from None
