"""Turns a comparison's finished jobs into its verdict, its report, and the weights to use."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from raft_fast.commands.comparison.folder import OUTPUTS
from raft_fast.commands.comparison.jobs import Job
from raft_fast.commands.comparison.rows import Rows
from raft_fast.commands.comparison.settings import CompareConfig, methods_of, trained_weights, training_config
from raft_fast.config import RECIPE_NAME, TrainConfig
from raft_fast.data.overlap import group_numbers
from raft_fast.evaluation.metrics import decode_of
from raft_fast.reporting.names import with_names
from raft_fast.reporting.results import Result, find_results, method_settings, read_lines
from raft_fast.reporting.verdict import UNTRAINED, Outcome, Record, compare_outcomes
from raft_fast.reporting.verdict_page import advice, opening_page
from raft_fast.reporting.writing import write_report
from raft_fast.serving.servers import serving_commands
from raft_fast.store.recipes import read_recipe
from raft_fast.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def _outcomes(config: CompareConfig, jobs: Sequence[Job]) -> dict[str, list[Outcome]]:
    """Returns {a method's title: its outcome with each seed}."""
    outcomes: dict[str, list[Outcome]] = {UNTRAINED: []}
    for method in methods_of(config):
        outcomes[method.title] = []
    validated = {job.output for job in jobs if job.split == "validation"}
    for job in jobs:
        if job.split != "test":
            continue
        run = job.output.parent
        test = read_lines(job.output / "predictions.jsonl")
        validation = []
        if run / "validation" in validated:
            validation = read_lines(run / "validation" / "predictions.jsonl")
        title = job.method.title if job.method else UNTRAINED
        outcomes[title].append(Outcome(test, validation, read_lines(run / "metrics.jsonl"), decode_of(test)))
    return outcomes


def _rate_of(run: TrainConfig) -> float | None:
    """Returns the learning rate that a finished run had, which may be its objective's default."""
    return read_recipe(trained_weights(run) / RECIPE_NAME).lr


def _results_to_show(config: CompareConfig, jobs: Sequence[Job]) -> tuple[list[Result], list[Result]]:
    """Returns the test evaluations and the runs.

    Each gets its job's settings, since the paths that it stored set it apart from the other seeds if the folder moved.
    """
    by_folder = {job.output.resolve(): job for job in jobs if job.split != "validation"}
    curves_of = config.rows_file("validation" if config.eval_every else "train")

    def of_these_jobs(results: Sequence[Result]) -> list[Result]:
        kept = []
        for result in results:
            job = by_folder.get(result.path)
            if job is None:
                continue
            data = curves_of if job.trains else config.rows_file("test")
            metrics = result.metrics
            if job.trains and not config.eval_every:  # one validation makes no curve
                metrics = metrics | {"validation": []}
            settings = method_settings(job.run)
            if job.run:
                settings["lr"] = _rate_of(job.run)
            kept.append(replace(result, data=str(data), settings=settings, metrics=metrics, content={}))
        return with_names(kept)

    evaluations, runs = find_results([job.output for job in by_folder.values()])
    return of_these_jobs(evaluations), of_these_jobs(runs)


def conclude(config: CompareConfig, rows: Rows, jobs: Sequence[Job]) -> Record:
    """Writes the report, prints its opening, and returns the metrics behind its verdict."""
    methods = {method.title: method for method in methods_of(config)}
    candidates = [title for title, method in methods.items() if method.objective == "raft"]
    test = rows.splits["test"]
    groups = {row.id: number for row, number in zip(test, group_numbers(test), strict=True)}
    results = compare_outcomes(_outcomes(config, jobs), candidates, config.batch_size, groups)
    run = training_config(config, methods[results["recommended"]], config.seed)
    trained = trained_weights(run)
    for job in jobs:
        if job.trains:
            RunFolder(job.output).point_to_model(config.model)  # it may have moved since that run
    results["trained"] = str(trained)
    results["training_rows"] = len(rows.splits["train"])
    results["validation_rows"] = len(rows.splits["validation"])
    results["steps"] = run.in_steps(results["training_rows"]).steps
    results["lr"] = _rate_of(run)
    results["warnings"] = rows.warnings

    opening = opening_page(results)
    what_to_use = advice(results, "\n".join(serving_commands(trained)))
    evaluations, runs = _results_to_show(config, jobs)
    write_report(OUTPUTS, config.output, evaluations, runs, f"{opening}\n{what_to_use}")
    logger.info("\n%s\nsaved the report in %s\n\n%s", opening, config.output / "report.md", what_to_use)
    return results
