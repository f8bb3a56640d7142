"""Chooses the kernels: for each part, the first in `FAST_PATHS` that can run here and passes the check.

A failure on one rank counts for all, so all ranks choose alike.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import global_batch, replies_of
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import packed_length
from raft_fast.config import Execution, InferenceConfig, TrainConfig, TrainingExecution
from raft_fast.engine.memory.plan import explaining_out_of_memory
from raft_fast.engine.ranks import Ranks, release_memory
from raft_fast.engine.self_check import Trial, refusal
from raft_fast.errors import UserError, error_line
from raft_fast.families.base import Family
from raft_fast.model.fast_path import FAST_PATHS, Kernels

logger = logging.getLogger(__name__)

Candidates = dict[str, list[str]]  # for each part, in the table's order

_FLAGS = {"attention": "--attention", "loss": "--loss-backend", "layers": "--layer-kernels"}
_USE_TRITON = "cublas", "triton", "liger", "compiled"
_MEASURED_EXAMPLES = 8
# Tokens x hidden size x layers, for each thread. Compiling takes about 20 s, and saves about 5 ns on each value.
_VALUES_THAT_REPAY_COMPILING = 1e10


def _flag(part: str, name: str) -> str:
    return "--compile" if name == "compiled" else f"{_FLAGS[part]} {name}"


def _asked_for(config: Execution) -> dict[str, str]:
    """Returns, for each part, the name that the user gave, or "auto"."""
    asked: dict[str, str] = {"attention": config.attention, "loss": config.loss_backend, "layers": config.layer_kernels}
    if isinstance(config, TrainingExecution) and config.compile:
        if config.layer_kernels not in ("auto", "stock"):
            raise UserError(f"--compile takes the place of --layer-kernels {config.layer_kernels}; choose one")
        asked["layers"] = "compiled"
    return asked


def repays_compiling(config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example], ranks: Ranks) -> bool:
    """Whether to compile by default: only a long run on a CPU does. It counts all steps, so a resumed run agrees."""
    if config.compile is not None or ranks.device.type != "cpu":
        return False
    draws = global_batch(rows, 1, config)[:_MEASURED_EXAMPLES]
    sequences = []
    for draw in draws:
        sequences += encoder.answer_and_traces(draw.example, *replies_of(draw, config))
    n_tokens = config.steps * config.batch_size * packed_length(sequences, config.sharing) / len(draws)
    n_values = n_tokens * encoder.family.size("hidden_size", 1) * encoder.family.size("num_hidden_layers", 1)
    n_threads = sum(ranks.gather(torch.get_num_threads()))
    return n_values / n_threads >= _VALUES_THAT_REPAY_COMPILING


def _available(part: str, asked: str, family: Family, dtype: torch.dtype, ranks: Ranks, may_compile: bool) -> list[str]:
    """Returns the part's kernels that can run on every rank, and logs why the faster ones cannot."""
    is_named = asked != "auto"
    names = [asked] if is_named else [name for name in FAST_PATHS[part] if may_compile or name != "compiled"]
    available = []
    by_reason = defaultdict(list)
    for name in names:
        reason = ranks.on_any(FAST_PATHS[part][name].why_unavailable(family, dtype, ranks.device, is_named))
        if reason is None:
            available.append(name)
        elif is_named:
            raise UserError(f"{_flag(part, name)} cannot run: {reason}")
        elif not available:
            by_reason[reason].append(name)
    for reason, dropped in by_reason.items():
        logger.info("%s: falling back from %s: %s", part, ", ".join(dropped), reason)
    return available


def _check_triton_starts() -> None:
    """Without this, a machine that lacks a C compiler would fall back to the slowest kernels."""
    from triton.runtime import driver

    try:
        driver.active.get_current_device()  # builds Triton's C module
    except Exception as error:  # it may lack the compiler, Python's headers or the driver's library
        raise UserError(
            f"Triton cannot start: {error_line(error)}. It needs a C compiler and Python's headers (on Debian, "
            "apt install gcc python3-dev). To run more slowly without it, pass --layer-kernels stock "
            "--loss-backend torch"
        ) from None


def find_candidates(
    config: Execution, family: Family, dtype: torch.dtype, ranks: Ranks, may_compile: bool = False
) -> Candidates:
    """Returns the kernels that can run. One that the user has named is its part's only candidate, or an error."""
    candidates = {}
    for part, asked in _asked_for(config).items():
        if part == "loss" or not family.why_not_packed:
            candidates[part] = _available(part, asked, family, dtype, ranks, may_compile)
        elif asked not in ("auto", "stock"):
            raise UserError(f"{_flag(part, asked)} needs a packed model, and {family.why_not_packed}")
    if ranks.device.type == "cuda" and any(names[0] in _USE_TRITON for names in candidates.values()):
        _check_triton_starts()
    return candidates


def _failure(trial: Trial, kernels: Kernels) -> str | None:
    try:
        trial.check(kernels)
    except torch.OutOfMemoryError:  # no fault of the kernels
        raise
    except Exception as error:  # a kernel can fail to compile or to launch in any way
        return error_line(error)
    return None


def _with_first_that_passes(others: Kernels, part: str, names: list[str], trial: Trial, ranks: Ranks) -> Kernels:
    """Returns `others` with the first of the part's candidates that passes the check. Raises if none does."""
    for name in names:
        kernels = replace(others, **{part: name})
        failure = ranks.on_any(_failure(trial, kernels))
        if not failure:
            return kernels
        if name != names[-1]:
            logger.warning("warning: %s: falling back from %s, which fails its check: %s", part, name, failure)
    finding = f"the fast path fails its check with {_flag(part, name)}: {failure}"
    raise refusal(finding, kernels, trial.sharing, trial.dtype, trial.quantize)


def choose_kernels(candidates: Candidates, trial: Trial | None, ranks: Ranks) -> Kernels:
    """Returns each part's first candidate that passes the trial's check, or without a trial its first."""
    kernels = Kernels()
    for part, names in candidates.items():
        if trial:
            kernels = _with_first_that_passes(kernels, part, names, trial, ranks)
        else:
            kernels = replace(kernels, **{part: names[0]})
        logger.info("%s: %s", part, getattr(kernels, part))
    if trial:
        logger.info("check passed: %s", trial.check(kernels))
    return kernels


def checked_kernels(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    candidates: Candidates,
    ranks: Ranks,
) -> Kernels:
    """Returns the kernels to run. Unless the check is switched off, they have passed it."""
    if encoder.family.why_not_packed:  # its loss is chosen on the real weights
        logger.info("it is not packed, and shares rows in its own forward pass: %s", encoder.family.why_not_packed)
        return Kernels()
    if not config.startup_check:
        return choose_kernels(candidates, None, ranks)
    with explaining_out_of_memory("--no-startup-check, since the check of the kernels does not fit"):
        kernels = choose_kernels(candidates, Trial(encoder, rows, config, ranks.device), ranks)
    release_memory()
    return kernels
