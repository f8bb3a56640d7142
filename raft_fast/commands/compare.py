"""`raft-fast compare`: does RAFT beat SFT on these rows? Trains both, evaluates them, and gives a verdict."""

import copy
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raft_fast.batch.task import Task
from raft_fast.commands.comparison.conclusion import conclude
from raft_fast.commands.comparison.folder import ComparisonFolder, read_record, stored_split
from raft_fast.commands.comparison.jobs import FIRST_STEPS, Job, Pace, describe_plan, jobs_of
from raft_fast.commands.comparison.rows import Rows, read_splits
from raft_fast.commands.comparison.settings import (
    CompareConfig,
    check_comparable,
    evaluation_config,
    methods_of,
    trained_weights,
    training_config,
)
from raft_fast.commands.eval import evaluate
from raft_fast.commands.inputs import Inputs, ModelFit, check_packages, inputs_of
from raft_fast.commands.settings import with_actual_precision
from raft_fast.commands.train import train
from raft_fast.config import Precision, TrainConfig, check_settings
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.evaluation.replies import check_rankable
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.judge import Matcher, load_matcher
from raft_fast.serving.card import add_evaluations_to_card
from raft_fast.store.files import locked
from raft_fast.store.trained import check_adapter, trained_task

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """All that is read and checked before any weights are loaded."""

    config: CompareConfig
    rows: Rows
    matcher: Matcher
    folder: ComparisonFolder
    jobs: list[Job]

    def training_inputs(self, run: TrainConfig) -> Inputs:
        held_out = self.rows.splits["validation"] if run.eval_data else []
        inputs = inputs_of(run, self.rows.splits["train"], held_out, self.rows.encoder, "the training rows")
        return replace(inputs, matcher=self.matcher)  # as it was when its fingerprint was taken

    def evaluation_inputs(self, job: Job, config: EvalConfig) -> Inputs:
        """Weights are asked in the format, and ranked in the way, that their own task records."""
        encoder = copy.copy(self.rows.encoder)
        own = trained_task(config) or Task(template=encoder.task.template)
        task = encoder.task.model_copy(update={"ranks": own.ranks, "temperature": own.temperature})
        if own.template.framing != task.template.framing:
            encoder = ModelFit(config, task.model_copy(update={"template": own.template})).encoder
        elif config.model != self.config.model:  # an encoder says which model to load
            encoder = ModelFit(config, task).encoder
        else:
            encoder.task = task
        return Inputs([], self.rows.splits[job.split], self.matcher, encoder)


def _rows_and_folder(config: CompareConfig) -> tuple[CompareConfig, Rows, ComparisonFolder]:
    """Reads the rows, and answers, as the stored comparison did, if these settings go on with it."""
    stored = read_record(config)
    if stored:
        kept = config
        if stored.is_from_earlier_release and config.decode == "auto":  # or only its new runs would be ranked
            kept = config.model_copy(update={"decode": "free"})
        rows = read_splits(kept, stored.template, stored_split(config) if stored.is_from_earlier_release else None)
        folder = ComparisonFolder(kept, rows)
        if folder.continues(stored):
            if stored.is_from_earlier_release:
                logger.info("%s is from an earlier release, and keeps its split; --decode %s", kept.output, kept.decode)
            return kept, rows, folder
    rows = read_splits(config)
    return config, rows, ComparisonFolder(config, rows)


def read_comparison(config: CompareConfig) -> Comparison:
    """Checks the settings, the folder and every row. Loads no weights, and writes nothing."""
    check_comparable(config)
    check_packages(config)
    for method in methods_of(config):
        check_settings(training_config(config, method, config.seed))
    if config.adapter:
        check_adapter(config.adapter)
    matcher = load_matcher(config.matcher)
    config, rows, folder = _rows_and_folder(config)
    check_rankable(config, rows.splits["validation"] + rows.splits["test"])
    counts = [f"{len(of_split):,} for {split}" for split, of_split in rows.splits.items() if of_split]
    logger.info("rows: %s", ", ".join(counts))
    for warning in rows.warnings:
        logger.warning("warning: %s", warning)
    config = with_actual_precision(config)
    return Comparison(config, rows, matcher, folder, jobs_of(config, rows))


def _dry_run(comparison: Comparison, precision: Precision) -> None:
    """Prints the plan, and the memory that a run of RAFT needs. It may be for another machine's `precision` auto."""
    from raft_fast.engine.memory.planner import dry_run

    config = comparison.config
    unfinished = comparison.folder.unfinished(comparison.jobs)
    logger.info("%s", describe_plan(config, comparison.rows, comparison.jobs, unfinished))
    run = next(job.run for job in comparison.jobs if job.run)
    inputs = comparison.training_inputs(run)
    dry_run(run.model_copy(update={"precision": precision}), inputs.encoder, [*inputs.training, *inputs.held_out])


class _Worker:
    """Does a comparison's jobs, one after another, on one loaded model."""

    def __init__(self, comparison: Comparison, ranks: "Ranks", show_progress: bool) -> None:
        from raft_fast.engine.resident import ResidentModel

        self._comparison = comparison
        self._ranks = ranks
        self._show_progress = show_progress
        self._resident = ResidentModel()
        self._pace = Pace(comparison.config, comparison.rows)

    def _train(self, run: TrainConfig, jobs_left: Sequence[Job]) -> None:
        def on_step(metrics: Mapping[str, Any]) -> None:
            self._pace.add_step(run.objective, metrics)
            if self._pace.n_timed_steps == min(FIRST_STEPS, self._pace.steps):
                logger.info("expected time: %s", self._pace.time_left(jobs_left, metrics["step"]))

        inputs = self._comparison.training_inputs(run)
        # All runs start from one model, and the verdict has the results and the advice.
        options = {"validates_first": False, "logs_result": False}
        train(run, inputs, self._ranks, self._show_progress, self._resident, on_step, **options)

    def _evaluate(self, job: Job, is_first: bool) -> None:
        comparison = self._comparison
        config = evaluation_config(comparison.config, job.run, job.split)
        inputs = comparison.evaluation_inputs(job, config)
        likelihoods = comparison.config.scores_likelihoods(job.split)
        started = time.perf_counter()
        metrics = evaluate(config, inputs, self._ranks, self._show_progress, likelihoods, self._resident)
        seconds = time.perf_counter() - started
        if is_first:  # it also loaded the model, which the others need not
            seconds = metrics["generation_seconds"]
        self._pace.add_evaluation(job.split, seconds)
        if job.run and job.split == "test":
            self._ranks.on_first(partial(add_evaluations_to_card, trained_weights(job.run), job.run.model))

    def do(self, jobs: Sequence[Job]) -> None:
        folder = self._comparison.folder
        for index, job in enumerate(jobs):
            verb = "training" if job.trains else "evaluating"
            heading = f"[{index + 1} of {len(jobs)}] {verb} {folder.name_of(job)}"
            if self._pace.n_timed_steps:
                heading += f" ({self._pace.time_left(jobs[index:])} in all)"
            logger.info("\n%s", heading)
            if job.run and job.trains:
                self._train(job.run, jobs[index:])
            else:
                self._evaluate(job, is_first=index == 0)
            self._ranks.on_first(partial(folder.mark_finished, job))


def run_comparison(comparison: Comparison, ranks: "Ranks", show_progress: bool = False) -> dict[str, Any]:
    """Does the runs and evaluations that are not finished, and returns the results on every rank."""
    config = comparison.config
    folder = comparison.folder
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(locked(config.output)))
        ranks.on_first(folder.claim)
        unfinished = ranks.on_first(lambda: folder.unfinished(comparison.jobs))
        logger.info("%s", describe_plan(config, comparison.rows, comparison.jobs, unfinished))
        _Worker(comparison, ranks, show_progress).do(unfinished)
        results = ranks.on_first(lambda: conclude(config, comparison.rows, comparison.jobs))
        ranks.on_first(lambda: folder.save_results(results))
    return results


def run(config: CompareConfig) -> dict[str, Any] | None:
    """Compares, and returns the `results` of comparison.json. A dry run has none."""
    comparison = read_comparison(config)
    if config.dry_run:
        _dry_run(comparison, config.precision)
        return None
    from raft_fast.engine.ranks import join_ranks, release_memory

    with join_ranks() as ranks, ending_with_other_ranks():
        results = run_comparison(comparison, ranks, show_progress=is_first_rank())
    release_memory()
    return results
