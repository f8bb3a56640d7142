"""Reads and checks a run's files. No weights are loaded until all its rows are known to be good."""

import copy
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.config import ModelConfig, TrainConfig, check_settings, refuse_with_quantized
from raft_fast.data.formats import read_text
from raft_fast.data.overlap import describe_overlap, without_prompts_of
from raft_fast.data.reading import (
    TRAINING,
    VALIDATION,
    Part,
    describe_paths,
    read_data_set,
    report_bad_rows,
)
from raft_fast.data.task import task_of
from raft_fast.data.trainable import trainable_rows, with_needed_traces, without_misplaced_traces
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.judge import Matcher, load_matcher
from raft_fast.objectives import OBJECTIVES
from raft_fast.store.run_folder import RunFolder
from raft_fast.store.trained import check_adapter, template_of_run, trained_task

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    training: list[Example]
    held_out: list[Example]
    matcher: Matcher
    encoder: "SequenceEncoder"

    @property
    def validates_on_training_rows(self) -> bool:
        """Whether the held-out rows were all trained on, so that no confidence can be fitted on them."""
        return not without_prompts_of(self.held_out, self.training)


class ModelFit:
    """Refuses a row that does not fit the model. Loads the tokenizer late, so that a bad file is reported at once."""

    def __init__(self, config: ModelConfig, task: Task | None = None, checkpoint: Path | None = None) -> None:
        """`task` is the saved one, if any. The instruction and the image size are those of `config` all the same."""
        self._config = config
        self._task = (task or Task()).with_settings(config)
        self._checkpoint = checkpoint

    @functools.cached_property
    def encoder(self) -> "SequenceEncoder":
        from raft_fast.batch.tokenize import SequenceEncoder
        from raft_fast.families import load_family

        config = self._config
        try:
            trained: dict[str, Any] = {"adapter": config.adapter, "checkpoint": self._checkpoint}
            family = load_family(config.model, config.max_image_tokens, config.trust_remote_code, **trained)
            if config.chat_template:
                family.use_chat_template(read_text(config.chat_template))
            return SequenceEncoder(family, self._task)
        except UserError as error:
            raise CannotGoOn(error) from None

    def __call__(self, example: Example) -> None:
        self.encoder.check_fit(example)

    def encoder_for(self, training: Sequence[Example]) -> "SequenceEncoder":
        """Returns the encoder, with the question, the choices and the system prompt of these rows in its task."""
        encoder = copy.copy(self.encoder)
        encoder.task = task_of(training, encoder.task)
        return encoder


def task_to_train_from(config: ModelConfig) -> Task:
    """Returns the task of the adapter or tuned model that a run starts from, or else a new one."""
    task = trained_task(config) or Task.new()
    if task.template.framing == "prompt":  # new training is in the template's own format
        return task.model_copy(update={"template": TemplateOptions()})
    return task


def check_packages(config: TrainConfig) -> None:
    """Refuses a setting whose optional package is not installed."""
    for name in config.log_to:
        if find_spec(name) is None:
            raise UserError(f"--log-to {name} needs that package: pip install {name}")
    if config.quantize == "nf4" and not config.dry_run and find_spec("bitsandbytes") is None:
        raise UserError(f"--quantize {config.quantize} needs that package: pip install bitsandbytes")


def inputs_of(
    config: TrainConfig, training: list[Example], held_out: list[Example], encoder: "SequenceEncoder", name: str
) -> Inputs:
    """Returns a run's inputs from rows that have been read and checked. `name` is the training data's, for messages."""
    if config.full_fine_tuning:
        encoder.family.refuse_if_quantised("--full-fine-tuning")
    if getattr(encoder.family.config, "quantization_config", None):
        refuse_with_quantized(config, f"the quantised weights of {config.model}")
    if config.eval_every and config.best_by == "rda" and not any(row.has_pair for row in held_out):
        raise UserError(f"{config.eval_data}: no row has a right and a wrong trace, which --best-by rda needs")
    return Inputs(trainable_rows(training, config, name), held_out, load_matcher(config.matcher), encoder)


def _not_trained_on(held_out: list[Example], training: list[Example]) -> list[Example]:
    """Leaves out the validation rows that are training rows. If all are, they stay, and measure the training set."""
    kept = without_prompts_of(held_out, training)
    if kept and len(kept) < len(held_out):
        message = "warning: %d of %d validation rows are training rows too, and are left out of validation"
        logger.warning(message, len(held_out) - len(kept), len(held_out))
    return kept or held_out


def _read(config: TrainConfig, checkpoint: Path | None) -> Inputs:
    """Reads the rows for a new run, or for the one that left that checkpoint."""
    assert config.data is not None
    task = task_to_train_from(config)
    if checkpoint:
        task = task.model_copy(update={"template": template_of_run(checkpoint.parent)})
    fit = ModelFit(config, task, checkpoint)
    parts = [Part(config.data, TRAINING, lambda row: fit(with_needed_traces(row, config)))]
    if config.eval_data:
        parts.append(Part(config.eval_data, VALIDATION, fit))
    readings = read_data_set(parts, config, task)
    report_bad_rows(readings, config.skip_bad_rows)
    training = [with_needed_traces(row, config) for row in readings[0].good]
    training = without_misplaced_traces(training, load_matcher(config.matcher))
    held_out = _not_trained_on(readings[1].good, training) if config.eval_data else []
    encoder = fit.encoder_for(training)
    return inputs_of(config, training, held_out, encoder, readings[0].name)


def _read_for_run(config: TrainConfig) -> Inputs:
    folder = RunFolder(config.output)
    checkpoint = min(folder.checkpoints.glob("step-*"), default=None) if folder.is_unfinished else None
    inputs = _read(config, checkpoint)
    if checkpoint and config.overwrite and not folder.resumed(config, inputs.training, inputs.held_out):
        return _read(config, None)  # it starts anew, and owes the old run nothing
    return inputs


def read_inputs(config: TrainConfig) -> Inputs:
    """Checks the settings, the run's folder and every row. Returns the rows, and an encoder that holds the task."""
    assert config.data is not None
    check_settings(config)
    check_packages(config)
    if not config.dry_run:
        RunFolder(config.output).check_free(config)
    if config.adapter:
        check_adapter(config.adapter)
    load_matcher(config.matcher)  # so that a wrong one is reported before the rows are read
    inputs = _read_for_run(config)

    overlap = describe_overlap(inputs.training, inputs.held_out)
    if overlap:
        logger.warning("warning: %s", overlap)
    n_rows = len(inputs.training)
    steps = config.in_steps(n_rows).steps
    epochs = steps * config.batch_size / n_rows
    name = describe_paths(config.data)
    logger.info("data: %d examples from %s; %d steps are %.3g epochs", n_rows, name, steps, epochs)
    beta = f", beta {config.objective_beta:g}" if OBJECTIVES[config.objective].prefers else ""
    logger.info("objective: %s%s", config.objective, beta)
    return inputs
