"""What a teacher is asked, with which settings, and what it gives back."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from raft_fast.batch.example import Example
from raft_fast.config import Affects, Precision, Quantize, Settings
from raft_fast.data.formats import read_text
from raft_fast.errors import UserError

MOST_FAILED_ROUNDS = 3  # then a prompt is given up

_QUESTION = "{question}"
_ANSWER = "{answer}"
_PLACES = re.compile(r"\{question\}|\{answer\}")
_TEMPLATE = f"""Answer the question below.
First work it out step by step, between <think> and </think>.
Then give only the final answer, as a short phrase, a number or one of the options, between <answer> and </answer>.

{_QUESTION}"""
_HINT = f"""Your final answer must be: {_ANSWER}
Give the reasoning that leads there, as if you had found it yourself. Never mention having been given it."""


class TeacherSettings(Settings):
    """The teacher, and how it samples."""

    teacher: str
    """The model's name on the server; without --base-url, a Hugging Face name or a folder to run here."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that add up to this probability."""
    max_tokens: PositiveInt = 1024
    """The longest completion. Raising it later asks again for those that were cut off."""
    max_image_tokens: PositiveInt = 1280
    """Larger images are scaled down; for a server, to this many squares of 28 x 28 pixels."""
    quantize: Quantize = "none"
    """Hold a local teacher's language model in 4 bits, or multiply it in FP8."""


class ConnectionSettings(Settings):
    """A model on an OpenAI-compatible server."""

    affects = Affects.NOTHING  # a fingerprint adds the address and `extra_body` itself, without any key in them

    base_url: str | None = None
    """An OpenAI-compatible server, such as http://localhost:8000/v1 or https://api.openai.com/v1."""
    api_key_env: str | None = None
    """The variable that holds the server's key. By default OPENAI_API_KEY, but only for HTTPS or this machine."""
    concurrency: PositiveInt = 8
    """The most requests that the server has at once."""
    retries: NonNegativeInt = 8
    """For each request, after a rate limit, a server error or a time-out."""
    timeout: PositiveFloat = 600.0
    """Seconds for one try of a request, to the last byte of its reply."""
    extra_body: str | None = None
    """A JSON object of further fields for each request, such as chat_template_kwargs."""


class ServerSettings(ConnectionSettings, TeacherSettings):
    """A teacher on a server."""


class LocalSettings(TeacherSettings):
    """A teacher that runs in this process."""

    batch_size: PositiveInt | None = None
    """Completions that a local teacher generates at once. By default as many as fit in free memory."""
    precision: Precision = "auto"
    """Of a local teacher; auto is bfloat16 on a GPU or CPU that multiplies it natively."""
    trust_remote_code: bool = False
    """Run the code that comes with a local teacher."""
    seed: NonNegativeInt = 0
    """Seeds a local teacher."""


@dataclass(frozen=True)
class Request:
    key: str  # equal for requests whose completions are interchangeable
    prompt: Example  # its `question` is the whole user turn
    count: int
    n_stored: int  # how many this key has already
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # further ones for a server


@dataclass(frozen=True)
class Completion:
    text: str
    ending: Literal["finished", "cut_off", "refused"]


@dataclass(frozen=True)
class Reply:
    """Perhaps fewer completions than were asked for. With none, `failure` says why."""

    completions: Sequence[Completion] = ()
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failure: str = ""
    is_refusal: bool = False  # of this prompt in particular, as for its length or content


Receive = Callable[[Request, Reply], None]


class Teacher(Protocol):
    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        """Hands each reply over as it arrives. A request may be answered in several parts."""


@dataclass(frozen=True)
class Templates:
    plain: str
    hinted: str  # also has a placeholder for the answer to end on

    @property
    def plain_wording(self) -> list[str]:
        """The texts between its placeholders."""
        return _PLACES.split(self.plain)

    @property
    def hint_wording(self) -> list[str]:
        return _PLACES.split(self.hinted)


def _read_template(path: Path, places: Sequence[str]) -> str:
    template = "\n".join(read_text(path).strip().splitlines())
    for place in places:
        if place not in template:
            raise UserError(f"{path}: the template has no {place}")
    if _ANSWER in template and _ANSWER not in places:
        raise UserError(
            f"{path}: {_ANSWER} would give the teacher every row's answer; "
            "it belongs in --fill-template, which --fill-pairs uses for the rows that lack a trace"
        )
    return template


def read_templates(plain: Path | None, hinted: Path | None) -> Templates:
    """Returns the user's templates; or else the think-then-answer protocol of A.10, and the same with a hint."""
    template = _read_template(plain, [_QUESTION]) if plain else _TEMPLATE
    if hinted:
        return Templates(template, _read_template(hinted, [_QUESTION, _ANSWER]))
    return Templates(template, f"{template}\n\n{_HINT}")


def teacher_question(row: Example) -> str:
    """Returns the question with its choices, or with all its classes unless it names them itself."""
    names = row.classes or row.labels
    if row.choices or all(name in row.question for name in names):
        return row.question_with_choices
    heading = "The answer is one of these:" if row.classes else "The answer lists all of these that apply:"
    return "\n".join([row.question, heading, *names])


def teacher_prompt(row: Example, template: str, answer: str = "") -> Example:
    """Returns the row with the filled template as its question. Placeholders in the row's text are not substituted."""
    values = {_QUESTION: teacher_question(row), _ANSWER: answer}
    question = _PLACES.sub(lambda place: values[place[0]], template)
    return replace(row, question=question, choices=(), positives=(), negatives=(), filled_traces=())


def prompt_key(prompt: Example, config: ServerSettings) -> str:
    """Returns a digest of all that shapes a completion. Stored journals depend on this staying as it is."""
    images = [[image.digest, config.max_image_tokens] for image in prompt.images]
    parts = [
        config.teacher,
        config.temperature,
        config.top_p,
        config.extra_body,
        prompt.system,
        prompt.question,
        images,
        *prompt.history,
    ]
    if config.quantize != "none":
        parts.append(config.quantize)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
