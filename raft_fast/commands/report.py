"""`raft-fast report`: tables and plots from run and evaluation folders."""

import logging
from dataclasses import replace
from pathlib import Path

from tyro.conf import Positional

from raft_fast.config import Settings
from raft_fast.errors import UserError
from raft_fast.files import check_writable
from raft_fast.outputs import Outputs
from raft_fast.reporting.names import with_names
from raft_fast.reporting.results import find_results
from raft_fast.reporting.writing import write_report

logger = logging.getLogger(__name__)


class ReportConfig(Settings):
    """Compare runs: the paper's table, with mean and spread over seeds, and its plots."""

    runs: Positional[tuple[Path, ...]]
    """Folders that hold runs or evaluations, at any depth."""
    output: Path = Path("report")
    """The folder for report.md, results.csv and the plots."""


def report(config: ReportConfig) -> None:
    if not config.runs:
        raise UserError("name at least one folder that holds a run or an evaluation")
    check_writable("--output", config.output)
    evaluations, runs = map(with_names, find_results(config.runs))
    # A run that was never evaluated stands in the table with its last validation.
    evaluated = {result.recipe.output for result in evaluations if result.recipe}
    compared = evaluations + [
        replace(run, data=f"{run.data} (in training)", metrics=run.metrics["validation"][-1])
        for run in runs
        if run.recipe and run.recipe.output not in evaluated and _is_validated_to_the_end(run.metrics, run.recipe.steps)
    ]
    for run in runs:
        if run.recipe and len(run.metrics["train"]) < run.recipe.steps:
            logger.warning("warning: %s has %d of its %d steps", run.path, len(run.metrics["train"]), run.recipe.steps)
    tables = write_report(Outputs("report"), config.output, compared, runs)
    logger.info("%s\nsaved the tables and plots in %s", tables, config.output)


def _is_validated_to_the_end(curves: dict[str, list[dict[str, float]]], steps: int) -> bool:
    return bool(curves["validation"]) and curves["validation"][-1]["step"] == steps
