"""`raft-fast eval`: measures a model on labelled rows."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import tyro

from raft_fast import recipes
from raft_fast.data.reading import TEST, read_examples
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.metrics import describe, summarise
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.files import check_writable, write_json_lines, write_whole
from raft_fast.inputs import Inputs, ModelFit
from raft_fast.judge import load_matcher
from raft_fast.reporting.classes import describe_by_class
from raft_fast.reporting.pictures import is_our_picture, png
from raft_fast.training.ownership import evaluation_settings
from raft_fast.training.run_folder import fingerprint

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=EvalConfig)


def parse(arguments: Sequence[str], program: str) -> EvalConfig:
    return parse_as_trained(EvalConfig, arguments, program)


def parse_as_trained(kind: type[Config], arguments: Sequence[str], program: str) -> Config:
    """Returns the flags over how the adapter or model was trained, over the defaults."""
    config = tyro.cli(kind, prog=program, args=arguments)
    if not (trained := recipes.trained_folder(config)):
        return config
    as_trained = kind(data=config.data, output=config.output, **recipes.settings_as_trained(trained))
    return tyro.cli(kind, prog=program, args=arguments, default=as_trained)


def read_eval_inputs(config: EvalConfig) -> Inputs:
    """No weights are loaded until all the rows are known to be good."""
    check_writable("--output", config.output)
    metrics, predictions = config.output / "metrics.json", config.output / "predictions.jsonl"
    for path in filter(Path.exists, (predictions, metrics)):
        if any(source.exists() and path.samefile(source) for source in config.data):
            raise UserError(f"{path} is an input of this command; choose another --output")
        if not evaluation_settings(metrics):
            raise UserError(f"raft_fast did not write {path}; move that away, or choose another --output")
        if not config.overwrite:
            raise UserError(
                f"{config.output} already holds an evaluation; choose another --output, or pass --overwrite"
            )
    if config.adapter:
        recipes.check_adapter(config.adapter)
    matcher, fit = load_matcher(config.matcher), ModelFit(config)
    return Inputs([], read_examples(config.data, config, TEST, fit), matcher, fit.encoder)


def evaluate(
    config: EvalConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    likelihoods: bool = True,
    resident: "ResidentModel | None" = None,
) -> dict[str, Any]:
    """Writes the evaluation, and returns the content of its metrics.json on every rank."""
    from tqdm import tqdm

    from raft_fast.engine.start import start
    from raft_fast.evaluation.predictions import Predictor

    engine = start(config, inputs.encoder, inputs.held_out, ranks, kept={}, resident=resident)
    predict = Predictor(engine, inputs.encoder, inputs.held_out, config, inputs.matcher, config.reasoning, likelihoods)
    with tqdm(total=len(inputs.held_out), desc="evaluating", unit="row", disable=not show_progress) as progress:
        predictions, seconds = predict(progress.update)
    metrics = summarise(predictions, seconds)
    logger.info("%s", describe(metrics))
    if metrics["classes"]:
        logger.info("%s", describe_by_class(metrics["classes"]))

    def write() -> dict[str, Any]:
        recipe = recipes.training_recipe(trained) if (trained := recipes.trained_folder(config)) else None
        record = {"format_version": recipes.FORMAT_VERSION, **metrics, "ranks": ranks.count}
        record["data_checksum"] = fingerprint(inputs.held_out)
        record["settings"] = recipes.portable_settings(config)
        record["training"] = recipes.portable_settings(recipe) if recipe else None
        write_json_lines(config.output / "predictions.jsonl", predictions)
        write_whole(config.output / "metrics.json", f"{json.dumps(record, indent=2)}\n".encode())
        logger.info("saved metrics.json and predictions.jsonl in %s", config.output)
        _write_confusion(config.output / "confusion.png", metrics["classes"])
        return record

    return ranks.on_first(write)


def _write_confusion(path: Path, classes: dict[str, Any] | None) -> None:
    """Replaces or removes the plot of an earlier evaluation, and no other file."""
    if path.exists() and not is_our_picture(path):
        if classes:
            logger.warning("warning: raft_fast did not write %s, so it stays, and there is no confusion plot", path)
    elif classes:
        from raft_fast.reporting.plots import confusion

        write_whole(path, png(confusion({"": [classes]})))
        logger.info("saved the confusion plot in %s", path)
    else:
        path.unlink(missing_ok=True)


def run(config: EvalConfig) -> dict[str, Any]:
    """Evaluates, and returns the content of metrics.json."""
    inputs = read_eval_inputs(config)
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks:
        return evaluate(config, inputs, ranks, show_progress=is_first_rank())
