"""`raft-fast compare`: does RAFT beat SFT on these rows? Trains both, evaluates them, and gives a verdict."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.commands.comparison.folder import ComparisonFolder
from raft_fast.commands.comparison.rows import Rows, read_splits
from raft_fast.commands.comparison.settings import (
    CompareConfig,
    Method,
    check_comparable,
    evaluation_config,
    methods_of,
    training_config,
)
from raft_fast.commands.eval import evaluate, read_eval_inputs
from raft_fast.config import TrainConfig
from raft_fast.data.splitting import group_numbers
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.files import exclusive_lock
from raft_fast.inputs import ModelFit, read_inputs
from raft_fast.judge import load_matcher
from raft_fast.outputs import Outputs
from raft_fast.recipes import check_adapter
from raft_fast.reporting.names import with_names
from raft_fast.reporting.results import find_results, read_lines
from raft_fast.reporting.verdict import UNTRAINED, Outcome, compare_outcomes
from raft_fast.reporting.verdict_page import opening_page
from raft_fast.reporting.writing import write_report
from raft_fast.settings import check_settings
from raft_fast.training.run_folder import fingerprint

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """A training run, or the evaluation of one."""

    output: Path
    split: str
    run: TrainConfig | None  # None for the untrained model

    @property
    def trains(self) -> bool:
        return self.split == "train"


def _runs(config: CompareConfig) -> dict[Method, list[TrainConfig]]:
    seeds = range(config.seed, config.seed + config.seeds)
    return {method: [training_config(config, method, seed) for seed in seeds] for method in methods_of(config)}


def _jobs(config: CompareConfig, rows: Rows) -> list[_Job]:
    """Seed by seed, so that a comparison that is stopped early can be reported with fewer --seeds."""
    jobs = [_Job(config.output / "runs" / "untrained" / "test", "test", None)]
    for of_seed in zip(*_runs(config).values(), strict=True):
        for run in of_seed:
            splits = ["validation", "test"] if run.objective == "raft" and rows.splits["validation"] else ["test"]
            jobs += [_Job(run.output, "train", run), *(_Job(run.output / split, split, run) for split in splits)]
    return jobs


def _do(job: _Job, config: CompareConfig, ranks: "Ranks", show_progress: bool) -> None:
    from raft_fast.commands.train import train

    if job.run and job.trains:
        train(job.run, read_inputs(job.run), ranks, show_progress)
    else:
        settings = evaluation_config(config, job.run, job.split)
        likelihoods = config.likelihoods or job.split == "validation"
        evaluate(settings, read_eval_inputs(settings), ranks, show_progress, likelihoods)
    gc.collect()  # an engine's hooks and its model refer to each other, and the next needs the memory


def _report(config: CompareConfig, rows: Rows, jobs: Sequence[_Job]) -> dict[str, Any]:
    """Writes the report, and returns the figures behind its verdict."""
    outputs = {job.output for job in jobs}

    def predictions(folder: Path) -> list[dict[str, Any]]:
        return read_lines(folder / "predictions.jsonl") if folder in outputs else []

    def outcome(run: Path) -> Outcome:
        return Outcome(predictions(run / "test"), predictions(run / "validation"), read_lines(run / "metrics.jsonl"))

    runs = _runs(config)
    outcomes = {UNTRAINED: [Outcome(predictions(jobs[0].output))]}
    outcomes |= {method.title: [outcome(run.output) for run in seeds] for method, seeds in runs.items()}
    candidates = [method.title for method in runs if method.objective == "raft"]
    test = rows.splits["test"]
    groups = dict(zip([row.id for row in test], group_numbers(test), strict=True))
    results = compare_outcomes(outcomes, candidates, config.batch_size, groups)
    results |= {"training_rows": len(rows.splits["train"]), "warnings": rows.warnings}

    evaluations, curves = find_results([job.output for job in jobs if job.split != "validation"])
    tests = [result for result in evaluations if result.path.name == "test"]
    write_report(
        Outputs("compare"), config.output, with_names(tests), with_names(curves), page := opening_page(results)
    )
    logger.info("\n%s\nsaved the report in %s", page, config.output / "report.md")
    return results


def read_comparison(config: CompareConfig) -> Rows:
    """Checks all that the runs need, and returns their rows. Loads no weights."""
    check_comparable(config)
    for seeds in _runs(config).values():
        check_settings(seeds[0])
    ComparisonFolder(config).check_free()
    if config.adapter:
        check_adapter(config.adapter)
    load_matcher(config.matcher)
    rows = read_splits(config, ModelFit(config))
    counts = ", ".join(f"{len(each):,} for {split}" for split, each in rows.splits.items() if each)
    logger.info("rows: %s\nmethods: %s", counts, ", ".join(method.title for method in methods_of(config)))
    for warning in rows.warnings:
        logger.warning("warning: %s", warning)
    return rows


def run_comparison(config: CompareConfig, rows: Rows, ranks: "Ranks", show_progress: bool = False) -> dict[str, Any]:
    """Does the runs and evaluations that are not finished, and returns the results on every rank."""
    folder, jobs = ComparisonFolder(config), _jobs(config, rows)
    checksums = {split: fingerprint(each) for split, each in rows.splits.items()}
    if config.likelihoods:
        checksums["test"] += ", with likelihoods"
    in_use = f"{config.output} is in use by another comparison; stop it, or choose another --output"
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(exclusive_lock(config.output / ".lock", in_use)))
        ranks.on_first(lambda: folder.claim(rows.splits))
        for number, job in enumerate(jobs, 1):
            name, wanted = job.output.relative_to(config.output).as_posix(), checksums[job.split]
            if ranks.on_first(partial(folder.is_finished, name, wanted)):
                continue
            logger.info("\n[%d of %d] %s %s", number, len(jobs), "training" if job.trains else "evaluating", name)
            ranks.on_first(partial(folder.mark, name, None))
            _do(job, config, ranks, show_progress)
            ranks.on_first(partial(folder.mark, name, wanted))
        results = ranks.on_first(lambda: _report(config, rows, jobs))
        ranks.on_first(lambda: folder.save_results(results))
    return results


def run(config: CompareConfig) -> dict[str, Any]:
    """Compares, and returns the `results` of comparison.json."""
    rows = read_comparison(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks, ending_with_other_ranks():
        return run_comparison(config, rows, ranks, show_progress=is_first_rank())
