"""`raft-fast report`: tables and plots from run and evaluation folders."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tyro.conf import Positional

from raft_fast.config import Settings
from raft_fast.errors import UserError
from raft_fast.evaluation.trained_on import read_trained_on
from raft_fast.reporting.caveats import caveats
from raft_fast.reporting.names import with_names
from raft_fast.reporting.results import Result, find_results
from raft_fast.reporting.writing import write_report
from raft_fast.store.files import check_writable
from raft_fast.store.outputs import Outputs
from raft_fast.store.recipes import portable_settings
from raft_fast.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


class ReportConfig(Settings):
    """Compare runs: the paper's table, with mean and spread over seeds, and its plots."""

    runs: Positional[tuple[Path, ...]]
    """Folders that hold runs or evaluations, at any depth."""
    output: Path = Path("report")
    """The folder for report.md, results.csv and the plots."""


def _with_training_rows(run: Result) -> Result:
    folder = RunFolder(run.path)
    trained_on = read_trained_on(folder.adapter) or read_trained_on(folder.model)
    if trained_on is None:
        return run
    return replace(run, content={"training rows": trained_on.checksum})


def _last_validations(runs: Sequence[Result], evaluations: Sequence[Result]) -> list[Result]:
    """Returns the last validation of each finished run that was never evaluated, as a result for the tables."""
    evaluated = [portable_settings(result.recipe) for result in evaluations if result.recipe]
    results = []
    for run in runs:
        assert run.recipe
        validations = run.metrics["validation"]
        is_finished = validations and validations[-1]["step"] == run.recipe.steps
        if is_finished and portable_settings(run.recipe) not in evaluated:
            results.append(replace(run, data=f"{run.data} (in training)", metrics=validations[-1]))
    return results


def report(config: ReportConfig) -> None:
    if not config.runs:
        raise UserError("name at least one folder that holds a run or an evaluation")
    check_writable("--output", config.output)
    evaluations, runs = find_results(config.runs)
    evaluations = with_names(evaluations)
    runs = with_names([_with_training_rows(run) for run in runs])
    for run in runs:
        if run.recipe and len(run.metrics["train"]) < run.recipe.steps:
            logger.warning("warning: %s has %d of its %d steps", run.path, len(run.metrics["train"]), run.recipe.steps)
    compared = evaluations + _last_validations(runs, evaluations)
    warnings = caveats(compared)
    tables = write_report(Outputs("report"), config.output, compared, runs, warnings)
    logger.info("%s", tables)
    if warnings:
        logger.warning("%s", warnings)
    logger.info("saved the tables and plots in %s", config.output)
