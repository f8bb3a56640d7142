"""What is asked of a teacher, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from raft_fast.data.example import Example


@dataclass(frozen=True)
class Request:
    key: str  # equal for requests whose completions are interchangeable
    prompt: Example  # its `question` is the whole user turn
    count: int
    n_stored: int  # how many this key has already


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


Receive = Callable[[Request, Reply], None]


class Teacher(Protocol):
    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        """Hands each reply over as it arrives. A request may be answered in several parts."""
