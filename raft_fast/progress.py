"""The progress bar of every command."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 60


class ProgressBar(tqdm):
    """Is redrawn only on a terminal. A file or a pipe gets a line at the start, one a minute, and one at the end."""

    _next_line = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if sys.stderr.isatty() or self.disable:  # tqdm disables a bar before it draws it for the last time
            super().display(msg, pos)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        if sys.stderr.isatty():
            super().clear(nolock)
