"""Lets the card choose the kernels: each part's candidates are checked and timed, and the fastest that passes runs.

Whatever one rank finds counts for all, so all choose alike.
"""

import hashlib
import importlib.metadata
import json
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from raft_fast.config import Execution, TrainingExecution
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.self_check import Trial, refusal
from raft_fast.engine.shared_check import error_line
from raft_fast.errors import UserError
from raft_fast.families.base import Family
from raft_fast.files import cache_root, write_whole
from raft_fast.model.fast_path import FAST_PATHS, Kernels

logger = logging.getLogger(__name__)

Candidates = dict[str, list[str]]  # for each part

MOST_SECONDS = 45.0  # after these, a part with a candidate that has passed tries no other
_MARGIN = 0.01  # by which a candidate must beat those before it, so that noise does not decide
_FLAGS = {"attention": "--attention", "loss": "--loss-backend", "layers": "--layer-kernels"}
_PACKAGES = "raft-fast", "torch", "triton", "transformers", "peft", "liger-kernel", "flash-attn"


def _flag(part: str, name: str) -> str:
    return "--compile" if name == "compiled" else f"{_FLAGS[part]} {name}"


def find_candidates(config: Execution, family: Family, dtype: torch.dtype, ranks: Ranks) -> Candidates:
    """Returns the fast paths that can run on every rank. One that the user has named is the only one, or an error."""
    asked: dict[str, str] = {"attention": config.attention, "loss": config.loss_backend, "layers": config.layer_kernels}
    if isinstance(config, TrainingExecution) and config.compile:
        if config.layer_kernels not in ("auto", "stock"):
            raise UserError(f"--compile takes the place of --layer-kernels {config.layer_kernels}; choose one")
        asked["layers"] = "compiled"
    candidates = {}
    for part, paths in FAST_PATHS.items():
        by_reason, is_named = defaultdict(list), asked[part] != "auto"
        if family.why_not_packed and part != "loss":
            if asked[part] not in ("auto", "stock"):
                raise UserError(f"{_flag(part, asked[part])} needs a packed model, and {family.why_not_packed}")
            continue
        for name in [asked[part]] if is_named else [name for name in paths if name != "compiled"]:
            reasons = ranks.gather(paths[name].why_unavailable(family, dtype, ranks.device, is_named))
            by_reason[next(filter(None, reasons), None)].append(name)
        candidates[part] = by_reason.pop(None, [])
        for reason, names in by_reason.items():
            if is_named:
                raise UserError(f"{_flag(part, names[0])} cannot run: {reason}")
            logger.info("%s: falling back from %s: %s", part, ", ".join(names), reason)
    return candidates


def _cache_file(device: torch.device, *workload: object) -> Path:
    """Returns where the choices for that workload are kept, on this card and with these versions of the libraries."""
    packages = {f"{each.name} {each.version}".replace("_", "-") for each in importlib.metadata.distributions()}
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = json.dumps([card, sorted(each for each in packages if each.startswith(_PACKAGES)), *workload], default=str)
    return cache_root() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read_cache(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _attempt(trial: Trial, kernels: Kernels, is_timed: bool, ranks: Ranks) -> tuple[str | None, float]:
    """Returns why the kernels fail on any rank, or None, and the slowest rank's milliseconds."""
    failure, milliseconds = None, 0.0
    try:
        trial.check(kernels)
        milliseconds = trial.milliseconds(kernels) if is_timed else 0.0
    except Exception as error:  # a kernel can fail to compile or to launch in any way
        failure = error_line(error)
    failures, times = zip(*ranks.gather((failure, milliseconds)), strict=True)
    return next(filter(None, failures), None), max(times)


def _best(part: str, names: list[str], others: Kernels, trial: Trial, deadline: float | None, ranks: Ranks) -> str:
    """Returns the part's fastest candidate that passes; or, without a deadline for timing, the first."""
    times: dict[str, float] = {}
    for name in names:
        if times and deadline is None:
            break
        if times and deadline and any(ranks.gather(time.monotonic() > deadline)):
            logger.info("%s: dropped %s: there was no time left to try it", part, name)
            continue
        failure, milliseconds = _attempt(trial, tried := replace(others, **{part: name}), bool(deadline), ranks)
        if not failure:
            times[name] = milliseconds
        elif times or name != names[-1]:
            logger.warning("%s: dropped %s: %s", part, name, failure)
        else:
            finding = f"the fast path fails its check with {_flag(part, name)}: {failure}"
            raise refusal(finding, tried, trial.sharing, trial.dtype)
    best = next(name for name in times if times[name] <= (1 + _MARGIN) * min(times.values()))
    for name in (name for name in times if name != best):
        logger.info("%s: dropped %s: it takes %.1f ms, and %s %.1f ms", part, name, times[name], best, times[best])
    return best


def choose_kernels(candidates: Candidates, trial: Trial | None, kept: Mapping[str, str], ranks: Ranks) -> Kernels:
    """Returns each part's kernels. Without a trial those are the first candidates, and without its batch none is timed.

    A choice that is `kept` from a run's first start, or that was timed before, goes first and is not timed again.
    """
    cache = _cache_file(ranks.device, candidates, trial.workload) if trial and trial.batch else None
    cached = ranks.on_first(lambda: _read_cache(cache)) if cache else {}
    kernels, deadline, timed = Kernels(), time.monotonic() + MOST_SECONDS, {}
    for part, names in candidates.items():
        earlier = next((choices[part] for choices in (kept, cached) if choices.get(part) in names), None)
        names = sorted(names, key=lambda name: name != earlier)
        is_timed = cache and len(names) > 1 and not earlier
        best = _best(part, names, kernels, trial, deadline if is_timed else None, ranks) if trial else names[0]
        if is_timed and time.monotonic() < deadline:
            timed[part] = best
        note = f" (as timed before, in {cache})" if best == earlier else ""
        logger.info("%s: %s%s", part, best, f" (the run began with {kept[part]})" if part in kept else note)
        kernels = replace(kernels, **{part: best})
    if trial:
        logger.info("check passed: %s", trial.check(kernels))
    if cache and timed and ranks.rank == 0:
        with suppress(UserError):  # it is only a cache
            write_whole(cache, json.dumps(cached | timed).encode())
    return kernels
