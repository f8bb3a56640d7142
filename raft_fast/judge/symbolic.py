"""Compares two LaTeX formulas with math-verify, in a process of its own.

A formula such as 9^{9^{9^9}} can take any time and memory inside one C call. math-verify's own time limit cannot
interrupt that, and works on the main thread alone. Here the kernel ends the process, and the next call starts another.
This file is also that process's script, so it imports nothing of ours.
"""

import functools
import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

CPU_SECONDS = 5.0  # for one comparison. It is processor time, so a busy machine gives the same verdicts.
# A command that is no capital Greek letter, or else a capital symbol.
_CAPITAL = re.compile(
    r"\\mathbb ?\{?\w|\\(?!Ome|Del|P[hs]i|The|Sig|Lam)[A-Za-z]+|(\\[A-Za-z]+|(?<!\d(?=E[-+]?\d))[A-Z])"
)

_lock = threading.Lock()


def _values(formula: Any) -> list[Any]:
    """Returns the value of each expression in a formula, a tuple or a matrix, with its symbols set to fixed numbers."""
    if formula.is_Matrix or not hasattr(formula, "as_coeff_Mul"):
        return [value for part in (formula if hasattr(formula, "rows") else formula.args) for value in _values(part)]
    point = {symbol: 1 + sum(map(ord, str(symbol))) / 997 for symbol in formula.free_symbols}
    value = formula.doit().subs(point).evalf()
    return [value] if value.is_number and value.is_finite else []


def _compare(answer: str, label: str, rounding: float) -> bool | None:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # LaTeX alone, which a grammar reads. math-verify's reader of plain expressions hands text to Python's `eval`.
    tidying = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    latex = [LatexExtractionConfig(normalization_config=tidying)]
    # math-verify takes R for r, so each capital symbol gets a hat.
    texts = [_CAPITAL.sub(lambda it: rf"\hat{{{it[1].lower()}}}" if it[1] else it[0], text) for text in (answer, label)]
    parsed = [parse(f"$${text}$$", latex, "no_fallback", "first_match", parsing_timeout=0) for text in texts]
    if not all(parsed):
        return None
    [given], [wanted] = parsed
    options = {"timeout_seconds": 0, "raise_on_error": True, "allow_set_relation_comp": True}
    # math-verify's margin makes all small numbers equal, so their values are also compared relatively.
    values = _values(given) + _values(wanted)
    if len(values) == 2 and all(getattr(each, "is_number", False) for each in (given, wanted)):
        error = abs(values[0] - values[1])
        if error > abs(values[1]) * (1e-5 if error < rounding else 1e-12):
            return None if error < rounding else False
        return bool(rounding) or verify(wanted, given, **options) or None
    if not verify(wanted, given, **options):
        return None if verify(given, wanted, **options) else False
    small = [value for value in values if 0 < abs(value) < 1e-3]
    return all(sum(bool(abs(value / other - 1) < 1e-9) for other in small) > 1 for value in small) or None


def _serve() -> None:
    """Answers each line of input, a JSON list of `_compare`'s arguments and the time limit, with a line of JSON."""
    logging.disable()
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))  # 2 GB
    _compare("1+x", "x+1", 0)  # so that imports do not count against the first limit
    print("ready", flush=True)
    for line in sys.stdin:
        *arguments, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # no handler: the signal ends the process
        verdict = None
        with suppress(Exception):  # SymPy raises errors of every kind on formulas that make no sense
            verdict = _compare(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


@functools.cache
def _worker(owner: int) -> subprocess.Popen[str] | None:
    """Returns the worker of the process `owner`, so that a fork starts its own. None if it cannot start."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-P", __file__]  # in a session of its own: Ctrl-C is for us, and it ends with its input
    worker = subprocess.Popen(command, text=True, env=environment, start_new_session=True, **pipes)
    if worker.stdout and worker.stdout.readline():
        return worker
    logging.getLogger(__name__).warning("warning: math-verify cannot be imported, so most formulas are unreadable")
    return None


@functools.lru_cache(maxsize=2**16)
def equal_expressions(answer: str, label: str, rounding: float = 0) -> bool | None:
    """Returns None if one cannot be parsed, time runs out, or they agree only to within `rounding`."""
    with _lock:
        worker = _worker(os.getpid())
        if not (worker and worker.stdin and worker.stdout):
            return None
        line = ""
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([answer, label, rounding, CPU_SECONDS]), file=worker.stdin, flush=True)
                line = worker.stdout.readline()
        finally:
            if not line:  # also after an interrupt, whose late verdict would be taken for the next one's
                _worker.cache_clear()
                with suppress(OSError), worker:
                    worker.kill()
        return json.loads(line or "null")


if __name__ == "__main__":
    _serve()
