"""Chooses the kernels on the device itself: each part's candidates are checked and timed, and the fastest one runs.

A failure or a slow time on one rank counts for all, so all ranks choose alike.
"""

import hashlib
import importlib.metadata
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from raft_fast.config import Execution, TrainingExecution
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.self_check import Trial, refusal
from raft_fast.errors import UserError, error_line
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


def _first_reason(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _asked_for(config: Execution) -> dict[str, str]:
    """Returns, for each part, the name that the user gave, or "auto"."""
    asked: dict[str, str] = {"attention": config.attention, "loss": config.loss_backend, "layers": config.layer_kernels}
    if isinstance(config, TrainingExecution) and config.compile:
        if config.layer_kernels not in ("auto", "stock"):
            raise UserError(f"--compile takes the place of --layer-kernels {config.layer_kernels}; choose one")
        asked["layers"] = "compiled"
    return asked


def _available(part: str, asked: str, family: Family, dtype: torch.dtype, ranks: Ranks) -> list[str]:
    """Returns the part's kernels that can run on every rank, and logs why the others cannot."""
    is_named = asked != "auto"
    names = [asked] if is_named else [name for name in FAST_PATHS[part] if name != "compiled"]
    available = []
    by_reason = defaultdict(list)
    for name in names:
        own_reason = FAST_PATHS[part][name].why_unavailable(family, dtype, ranks.device, is_named)
        reason = _first_reason(ranks.gather(own_reason))
        if reason is None:
            available.append(name)
        elif is_named:
            raise UserError(f"{_flag(part, name)} cannot run: {reason}")
        else:
            by_reason[reason].append(name)
    for reason, dropped in by_reason.items():
        logger.info("%s: falling back from %s: %s", part, ", ".join(dropped), reason)
    return available


def find_candidates(config: Execution, family: Family, dtype: torch.dtype, ranks: Ranks) -> Candidates:
    """Returns the kernels that can run. One that the user has named is its part's only candidate, or an error."""
    candidates = {}
    for part, asked in _asked_for(config).items():
        if part == "loss" or not family.why_not_packed:
            candidates[part] = _available(part, asked, family, dtype, ranks)
        elif asked not in ("auto", "stock"):
            raise UserError(f"{_flag(part, asked)} needs a packed model, and {family.why_not_packed}")
    return candidates


def _cache_file(device: torch.device, *workload: object) -> Path:
    """Returns where the choices for that workload are kept, on this device and with these versions of the libraries."""
    installed = {f"{each.name} {each.version}".replace("_", "-") for each in importlib.metadata.distributions()}
    versions = sorted(each for each in installed if each.startswith(_PACKAGES))
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = json.dumps([device_name, versions, *workload], default=str)
    return cache_root() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read_cache(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _attempt(trial: Trial, kernels: Kernels, is_timed: bool, ranks: Ranks) -> tuple[str | None, float]:
    """Returns why the kernels fail on any rank, or None; and the slowest rank's milliseconds."""
    failure = None
    milliseconds = 0.0
    try:
        trial.check(kernels)
        if is_timed:
            milliseconds = trial.milliseconds(kernels)
    except Exception as error:  # a kernel can fail to compile or to launch in any way
        failure = error_line(error)
    failures, times = zip(*ranks.gather((failure, milliseconds)), strict=True)
    return _first_reason(failures), max(times)


def _best(part: str, names: list[str], others: Kernels, trial: Trial, deadline: float | None, ranks: Ranks) -> str:
    """Returns the part's fastest candidate that passes. Without a deadline none is timed, and the first one wins."""
    times: dict[str, float] = {}
    for name in names:
        if times and deadline is None:
            break
        if times and deadline and any(ranks.gather(time.monotonic() > deadline)):
            logger.info("%s: dropped %s: there was no time left to try it", part, name)
            continue
        kernels = replace(others, **{part: name})
        failure, milliseconds = _attempt(trial, kernels, deadline is not None, ranks)
        if not failure:
            times[name] = milliseconds
        elif times or name != names[-1]:
            logger.warning("%s: dropped %s: %s", part, name, failure)
        else:
            finding = f"the fast path fails its check with {_flag(part, name)}: {failure}"
            raise refusal(finding, kernels, trial.sharing, trial.dtype, trial.quantize)

    fast_enough = (1 + _MARGIN) * min(times.values())
    best = next(name for name in times if times[name] <= fast_enough)
    for name in times:
        if name != best:
            logger.info("%s: dropped %s: it takes %.1f ms, and %s %.1f ms", part, name, times[name], best, times[best])
    return best


def choose_kernels(candidates: Candidates, trial: Trial | None, kept: Mapping[str, str], ranks: Ranks) -> Kernels:
    """Returns each part's kernels. Without a trial those are the first candidates, and without its batch none is timed.

    A choice that is `kept` from a run's first start, or that is in the cache, is tried first and is not timed again.
    """
    cache = None
    cached: dict[str, str] = {}
    if trial and trial.batch:
        cache = _cache_file(ranks.device, candidates, trial.workload)
        cached = ranks.on_first(partial(_read_cache, cache))

    kernels = Kernels()
    deadline = time.monotonic() + MOST_SECONDS
    timed = {}
    for part, names in candidates.items():
        earlier = kept[part] if kept.get(part) in names else cached.get(part)
        if earlier in names:
            names = [earlier, *(name for name in names if name != earlier)]
        is_timed = cache is not None and len(names) > 1 and earlier not in names
        best = names[0]
        if trial:
            best = _best(part, names, kernels, trial, deadline if is_timed else None, ranks)
        if is_timed and time.monotonic() < deadline:
            timed[part] = best
        kernels = replace(kernels, **{part: best})

        note = ""
        if part in kept:
            note = f" (the run began with {kept[part]})"
        elif best == earlier:
            note = f" (as timed before, in {cache})"
        logger.info("%s: %s%s", part, best, note)

    if trial:
        logger.info("check passed: %s", trial.check(kernels))
    if cache and timed and ranks.rank == 0:
        with suppress(UserError):  # it is only a cache
            write_whole(cache, json.dumps(cached | timed).encode())
    return kernels
