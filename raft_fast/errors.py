"""The exceptions that the command line shows as a message, with no traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from safetensors import SafetensorError

_MOST_LISTED = 20


class UserError(Exception):
    """Something that the user can put right. The message says what and where."""


class CannotGoOn(UserError):
    """An error that came up while a row was read, but is not that row's fault. --skip-bad-rows does not skip it."""


class Stopped(Exception):
    """The run was asked to stop, and has saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@contextmanager
def loading(what: str, remedy: str = "") -> Iterator[None]:
    """Turns a library's error into one line, which ends with the `remedy`."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot load {what}: {cause}{remedy}") from None


def error_line(error: Exception) -> str:
    """Returns a library's error as one short line."""
    if isinstance(error, UserError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def raise_problems(problems: Sequence[str]) -> None:
    """Reports all problems at once, if there are any."""
    if not problems:
        return
    lines = list(problems[:_MOST_LISTED])
    if len(problems) > _MOST_LISTED:
        lines.append(f"... and {len(problems) - _MOST_LISTED} more")
    raise UserError("\n".join(lines))


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the known word that is most like `word`, or None if none is near."""
    matches = difflib.get_close_matches(word, list(known), 1, cutoff)
    return matches[0] if matches else None
