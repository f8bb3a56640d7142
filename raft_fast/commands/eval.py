"""`raft-fast eval`: measures a model on labelled rows."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.commands.answering import Answers, checked_task, local_answers, served_answers
from raft_fast.commands.inputs import Inputs, ModelFit
from raft_fast.data.classes import describe_classes
from raft_fast.data.reading import TEST, read_examples
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.metrics import describe, summarise
from raft_fast.evaluation.replies import generation_seconds, judged_predictions
from raft_fast.evaluation.settings import EvalConfig, fingerprint_of_verdicts, stored_settings
from raft_fast.evaluation.trained_on import TRAINED_ON_NAME, TrainedOn, read_trained_on
from raft_fast.judge import Matcher, load_matcher
from raft_fast.reporting.classes import describe_by_class
from raft_fast.store import fingerprints, recipes
from raft_fast.store.files import check_writable, json_file, json_lines
from raft_fast.store.outputs import Outputs
from raft_fast.store.trained import METRICS_NAME, trained_folder, training_recipe

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel

logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("eval")
_PREDICTIONS_NAME = "predictions.jsonl"


def _check_free(config: EvalConfig) -> None:
    check_writable("--output", config.output)
    predictions = config.output / _PREDICTIONS_NAME
    metrics = config.output / METRICS_NAME
    _OUTPUTS.check_replaceable(predictions, metrics, inputs=config.data)
    if metrics.exists() and not config.overwrite:
        raise UserError(f"{config.output} already holds an evaluation; choose another --output, or pass --overwrite")


def read_eval_inputs(config: EvalConfig) -> Inputs:
    """Checks the settings and every row for a local model, and loads no weights."""
    _check_free(config)
    task = checked_task(config)
    matcher = load_matcher(config.matcher)
    fit = ModelFit(config, task)
    rows = read_examples(config.data, config, TEST, fit, task)
    return Inputs([], rows, matcher, fit.encoder)


def _provenance(config: EvalConfig) -> tuple[dict[str, Any], TrainedOn | None]:
    """Returns what metrics.json says of the judge and of the model's training, and the record of its training rows.

    They are read before the model runs, in case a file changes meanwhile.
    """
    found: dict[str, Any] = {"fingerprint": fingerprint_of_verdicts(config), "training": None, "training_rows": None}
    folder = trained_folder(config)
    trained_on = read_trained_on(folder)
    if folder and not trained_on:
        logger.info("%s has no %s, so it is unknown whether it trained on any of these rows", folder, TRAINED_ON_NAME)
    if folder and config.base_url is None:  # a served model may be a teacher
        recipe = training_recipe(folder)
        found["training"] = recipes.portable_settings(recipe) if recipe else None
        found["training_rows"] = trained_on.checksum if trained_on else None
    return found, trained_on


def _save(
    answers: Answers, matcher: Matcher, provenance: dict[str, Any], trained_on: TrainedOn | None, n_ranks: int
) -> dict[str, Any]:
    """Judges the replies, and writes the result. Returns the content of metrics.json."""
    config = answers.config
    _check_free(config)  # again, since answering may have taken hours
    predictions = judged_predictions(answers.rows, answers.replies, matcher)
    metrics: dict[str, Any] = {"format_version": recipes.FORMAT_VERSION}
    metrics |= summarise(predictions, generation_seconds(answers.replies))
    metrics["overlap"] = trained_on.overlap(answers.rows) if trained_on else None
    metrics["ranks"] = n_ranks
    metrics["data_checksum"] = fingerprints.of_rows(answers.rows)
    metrics["settings"] = stored_settings(config)
    metrics |= provenance
    metrics["fingerprint"] |= answers.fingerprint | {"data": metrics["data_checksum"]}
    _log(metrics)

    contents = {config.output / _PREDICTIONS_NAME: json_lines(predictions)}
    plot = _confusion_plot(config.output / "confusion.png", metrics["classes"])
    _OUTPUTS.commit(contents | plot | {config.output / METRICS_NAME: json_file(metrics)})
    logger.info("saved %s and %s in %s", METRICS_NAME, _PREDICTIONS_NAME, config.output)
    return metrics


def _log(metrics: dict[str, Any]) -> None:
    logger.info("%s", describe(metrics))
    if metrics["overlap"] and metrics["overlap"]["unseen_classes"]:
        logger.info("the classes that training lacks: %s", describe_classes(metrics["overlap"]["unseen_classes"]))
    if metrics["classes"]:
        logger.info("%s", describe_by_class(metrics["classes"]))


def _confusion_plot(path: Path, classes: dict[str, Any] | None) -> dict[Path, bytes | None]:
    """Returns what to commit: the plot, or None to remove an earlier one. A user's file of that name is left out."""
    if _OUTPUTS.foreign_files(path):
        if classes:
            logger.warning("warning: raft_fast did not write %s, so it stays, and there is no confusion plot", path)
        return {}
    if not classes:
        return {path: None}
    from raft_fast.reporting.plots import confusion, png

    logger.info("the confusion plot is %s", path)
    return {path: png(confusion({"": [classes]}))}


def evaluate(
    config: EvalConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    likelihoods: bool = True,
    resident: "ResidentModel | None" = None,
) -> dict[str, Any]:
    """Evaluates a local model, or resumes. Returns the content of metrics.json on every rank."""
    provenance, trained_on = ranks.on_first(lambda: _provenance(config))
    predictions = config.output / _PREDICTIONS_NAME
    with local_answers(config, inputs, predictions, ranks, show_progress, likelihoods, resident) as answers:
        return ranks.on_first(lambda: _save(answers, inputs.matcher, provenance, trained_on, ranks.count))


def _evaluate_served(config: EvalConfig) -> dict[str, Any]:
    _check_free(config)
    task = checked_task(config)
    matcher = load_matcher(config.matcher)
    rows = read_examples(config.data, config, TEST, task=task)
    provenance, trained_on = _provenance(config)
    with served_answers(config, task, rows, config.output / _PREDICTIONS_NAME) as answers:
        return _save(answers, matcher, provenance, trained_on, n_ranks=1)


def run(config: EvalConfig) -> dict[str, Any]:
    """Evaluates, and returns the content of metrics.json."""
    if config.base_url is not None:
        return _evaluate_served(config)
    inputs = read_eval_inputs(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks:
        return evaluate(config, inputs, ranks, show_progress=is_first_rank())
