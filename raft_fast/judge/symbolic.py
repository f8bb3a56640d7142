"""Compares two LaTeX formulas with math-verify, in a process of its own.

A formula such as 9^{9^{9^9}} can take any time and memory inside one C call. math-verify's own time limit cannot
interrupt that, and works on the main thread alone. Here the kernel ends the process, and the next call starts another.

This file is also that process's script, so it imports nothing of ours.
"""

import atexit
import functools
import importlib.util
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

logger = logging.getLogger(__name__)

CPU_SECONDS = 5.0  # for one comparison. It is processor time, so a busy machine gives the same verdicts.
_MOST_BYTES = 2 * 2**30

_lock = threading.Lock()


def _compare(answer: str, label: str, decimal_places: int) -> bool | None:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # LaTeX alone, which a grammar reads. math-verify's reader of plain expressions hands text to Python's `eval`.
    tidying = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    latex = [LatexExtractionConfig(normalization_config=tidying)]
    parsed = [parse(f"$${text}$$", latex, "no_fallback", "first_match", parsing_timeout=0) for text in (answer, label)]
    if not all(parsed):
        return None
    [given], [wanted] = parsed
    options = {"timeout_seconds": 0, "raise_on_error": True, "allow_set_relation_comp": True}
    is_equal = verify(wanted, given, **options)
    if all(getattr(each, "is_number", False) and each.is_finite for each in (given, wanted)):
        first, second = (complex(each.doit().evalf()) for each in (given, wanted))
        error = abs(first - second)
        if error > 1e-5 * abs(second) + 1e-30:  # math-verify rounds to 6 places, which makes all small numbers equal
            is_equal = False
        elif not decimal_places and not is_equal and error <= 1e-12 * abs(second):
            return None
        if not is_equal and decimal_places and error < 10**-decimal_places:
            return None
    return is_equal or (None if verify(given, wanted, **options) and not decimal_places else False)


def _serve() -> None:
    """Answers each line of input, a JSON list of `_compare`'s arguments and the time limit, with a line of JSON."""
    logging.disable()
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    _compare("1+x", "x+1", 0)  # so that imports do not count against the first limit
    print("ready", flush=True)
    for line in sys.stdin:
        *arguments, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # no handler: the signal ends the process
        try:
            verdict = _compare(*arguments)
        except Exception:  # SymPy raises errors of every kind on formulas that make no sense
            verdict = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


def _end(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    with suppress(OSError):
        worker.communicate()


@functools.cache
def _worker(owner: int) -> subprocess.Popen[str] | None:
    """Returns the worker of the process `owner`, so that a fork starts its own. None if it cannot start."""
    if importlib.util.find_spec("math_verify"):
        pipe = subprocess.PIPE
        worker = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for us; the worker ends with its input
        )
        atexit.register(lambda: _end(worker) if os.getpid() == owner else None)
        if worker.stdout and worker.stdout.readline():
            return worker
    logger.warning("warning: math-verify cannot be imported, so formulas that differ in form are unreadable")
    return None


@functools.lru_cache(maxsize=2**16)
def equal_expressions(answer: str, label: str, decimal_places: int = 0) -> bool | None:
    """Returns None if one cannot be parsed, time runs out, or they agree only when rounded to `decimal_places`."""
    with _lock:
        worker = _worker(os.getpid())
        if not (worker and worker.stdin and worker.stdout):
            return None
        line = ""
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([answer, label, decimal_places, CPU_SECONDS]), file=worker.stdin, flush=True)
                line = worker.stdout.readline()
        finally:
            if not line:  # also after an interrupt, whose late verdict would be taken for the next one's
                _end(worker)
                _worker.cache_clear()
        return json.loads(line or "null")


if __name__ == "__main__":
    _serve()
