"""What a model is asked. It is decided once for a data set, and saved with every adapter, checkpoint and export."""

from pathlib import Path
from typing import Literal

from raft_fast.config import ModelConfig, Settings
from raft_fast.files import write_whole

TASK_NAME = "task.json"


class TemplateOptions(Settings):
    """How the chat template is used."""

    framing: Literal["template", "prompt"] = "template"
    """A reply stands where the template puts it; or straight after the prompt, for adapters that were trained so."""
    date: str | None = None
    """What the template takes for today, as YYYY-MM-DD. None until an encoder has fixed it."""


class Task(Settings):
    question: str | None = None
    """For a row that is an image or a text alone."""
    choices: tuple[str, ...] = ()
    """For a row that has none of its own."""
    system: str | None = None
    instruction: str = ""
    instruction_position: Literal["after", "before"] = "after"
    max_image_tokens: int = ModelConfig().max_image_tokens
    template: TemplateOptions = TemplateOptions()

    @classmethod
    def of(cls, config: ModelConfig) -> "Task":
        """Returns the part of a task that the settings decide."""
        return cls(**config.model_dump(include={"instruction", "instruction_position", "max_image_tokens"}))

    def save(self, folder: Path) -> None:
        write_whole(folder / TASK_NAME, self.model_dump_json(indent=2).encode())
