"""`raft-fast eval`: measures a model on labelled rows."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.batch.example import Example
from raft_fast.commands.answering import ask_local, ask_server, checked_task
from raft_fast.commands.inputs import Inputs, ModelFit
from raft_fast.data.classes import describe_classes
from raft_fast.data.reading import TEST, read_examples
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.journal import Journal, journal_path
from raft_fast.evaluation.metrics import describe, summarise
from raft_fast.evaluation.replies import generation_seconds, judged_predictions
from raft_fast.evaluation.settings import EvalConfig, fingerprint_of, stored_settings
from raft_fast.evaluation.stored import METRICS_NAME
from raft_fast.evaluation.trained_on import read_trained_on
from raft_fast.judge import Matcher, load_matcher
from raft_fast.reporting.classes import describe_by_class
from raft_fast.store import fingerprints, recipes
from raft_fast.store.files import check_writable
from raft_fast.store.outputs import Outputs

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
    _OUTPUTS.check_replaceable(predictions, metrics, journal_path(predictions), inputs=config.data)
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


class _Evaluation:
    """An evaluation in progress. Its fingerprint is taken before the model runs, in case a file changes meanwhile."""

    def __init__(self, config: EvalConfig, rows: Sequence[Example], likelihoods: bool) -> None:
        _check_free(config)
        self._trained = recipes.trained_folder(config)
        self._trained_on = read_trained_on(self._trained)
        self._fingerprint = fingerprint_of(config, rows)
        # Replies are judged at the end, so another matcher can use them.
        of_replies = {name: value for name, value in self._fingerprint.items() if not name.startswith("matcher")}
        self.journal = Journal(_OUTPUTS, config.output / _PREDICTIONS_NAME, of_replies | {"likelihoods": likelihoods})
        if config.base_url is None:
            config = self.journal.settle_precision(config, rows)
            self._fingerprint["precision"] = config.precision
        self.config = config

    def finish(self, rows: Sequence[Example], matcher: Matcher, n_ranks: int) -> dict[str, Any]:
        """Judges the journal's replies, and writes the result. Returns the content of metrics.json."""
        config = self.config
        replies = self.journal.replies(rows)
        predictions = judged_predictions(rows, replies, matcher)
        metrics: dict[str, Any] = {"format_version": recipes.FORMAT_VERSION}
        metrics |= summarise(predictions, generation_seconds(replies))
        metrics["overlap"] = self._trained_on.overlap(rows) if self._trained_on else None
        metrics["ranks"] = n_ranks
        metrics["data_checksum"] = fingerprints.of_rows(rows)
        metrics["fingerprint"] = self._fingerprint
        metrics["settings"] = stored_settings(config)
        metrics |= self._training()
        _log(metrics)

        # metrics.json goes first and comes last, so that it never stands beside another evaluation's predictions.
        _OUTPUTS.remove(config.output / METRICS_NAME)
        _OUTPUTS.write_json_lines(config.output / _PREDICTIONS_NAME, predictions)
        _write_confusion(config.output / "confusion.png", metrics["classes"])
        _OUTPUTS.write(config.output / METRICS_NAME, f"{json.dumps(metrics, indent=2)}\n".encode())
        self.journal.remove()
        logger.info("saved %s and %s in %s", METRICS_NAME, _PREDICTIONS_NAME, config.output)
        return metrics

    def _training(self) -> dict[str, Any]:
        """Returns how the model was trained. That is not known of a served one, which may be a teacher."""
        training: dict[str, Any] = {"training": None, "training_rows": None}
        if self._trained is None or self.config.base_url is not None:
            return training
        recipe = recipes.training_recipe(self._trained)
        if recipe:
            training["training"] = recipes.portable_settings(recipe)
        if self._trained_on:
            training["training_rows"] = self._trained_on.checksum
        return training


def _log(metrics: dict[str, Any]) -> None:
    logger.info("%s", describe(metrics))
    if metrics["overlap"] and metrics["overlap"]["unseen_classes"]:
        logger.info("the classes that training lacks: %s", describe_classes(metrics["overlap"]["unseen_classes"]))
    if metrics["classes"]:
        logger.info("%s", describe_by_class(metrics["classes"]))


def _write_confusion(path: Path, classes: dict[str, Any] | None) -> None:
    """Replaces or removes the plot of an earlier evaluation, and no other file."""
    if _OUTPUTS.foreign_files(path):
        if classes:
            logger.warning("warning: raft_fast did not write %s, so it stays, and there is no confusion plot", path)
    elif classes:
        from raft_fast.reporting.plots import confusion, png

        _OUTPUTS.write(path, png(confusion({"": [classes]})))
        logger.info("saved the confusion plot in %s", path)
    else:
        _OUTPUTS.remove(path)


def evaluate(
    config: EvalConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    likelihoods: bool = True,
    resident: "ResidentModel | None" = None,
) -> dict[str, Any]:
    """Evaluates a local model, or resumes. Returns the content of metrics.json on every rank."""
    rows = inputs.held_out
    evaluation = ranks.on_first(lambda: _Evaluation(config, rows, likelihoods))
    ask_local(evaluation.config, inputs, ranks, evaluation.journal, show_progress, likelihoods, resident)
    return ranks.on_first(lambda: evaluation.finish(rows, inputs.matcher, ranks.count))


def _evaluate_served(config: EvalConfig) -> dict[str, Any]:
    _check_free(config)
    task = checked_task(config)
    matcher = load_matcher(config.matcher)
    rows = read_examples(config.data, config, TEST, task=task)
    evaluation = _Evaluation(config, rows, likelihoods=False)
    ask_server(config, task, rows, evaluation.journal)
    return evaluation.finish(rows, matcher, n_ranks=1)


def run(config: EvalConfig) -> dict[str, Any]:
    """Evaluates, and returns the content of metrics.json."""
    if config.base_url is not None:
        return _evaluate_served(config)
    inputs = read_eval_inputs(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks:
        return evaluate(config, inputs, ranks, show_progress=is_first_rank())
