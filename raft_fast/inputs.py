"""Reads and checks a run's files. No weights are loaded until all its rows are known to be good."""

import functools
import logging
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import with_swapped_pairs
from raft_fast.batch.task import Task
from raft_fast.config import ModelConfig, ObjectiveConfig, TrainConfig
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.data.formats import read_text
from raft_fast.data.reading import TRAINING, VALIDATION, describe_overlap, read_rows, report_bad_rows
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.judge import Matcher, load_matcher
from raft_fast.objectives import OBJECTIVES
from raft_fast.recipes import check_adapter
from raft_fast.settings import check_settings, refuse_with_quantized
from raft_fast.training.run_folder import RunFolder

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder

logger = logging.getLogger(__name__)

_MANY_UNPAIRED = 0.2


@dataclass(frozen=True)
class Inputs:
    training: list[Example]
    held_out: list[Example]
    matcher: Matcher
    encoder: "SequenceEncoder"


class ModelFit:
    """Refuses a row that does not fit the model. Loads the tokenizer late, so that a bad file is reported at once."""

    def __init__(self, config: ModelConfig, checkpoint: Path | None = None) -> None:
        self._config, self._checkpoint = config, checkpoint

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
            return SequenceEncoder(family, Task.of(config))
        except UserError as error:
            raise CannotGoOn(error) from None

    def __call__(self, example: Example) -> None:
        self.encoder.check_fit(example)


def _with_needed_traces(row: Example, config: ObjectiveConfig) -> Example:
    objective = OBJECTIVES[config.objective]
    if objective.prefers or config.swap_pairs:
        return row
    return replace(row, positives=row.positives if objective.imitates == "positive" else (), negatives=())


def trainable_rows(rows: list[Example], config: ObjectiveConfig, name: str) -> list[Example]:
    """Returns the rows that the objective trains on, and says how many of the file `name` it cannot."""
    objective = OBJECTIVES[config.objective]
    rows = [_with_needed_traces(row, config) for row in rows]
    if objective.prefers or config.swap_pairs:
        usable, needs = [row for row in rows if row.has_pair], "a right or a wrong trace"
    elif objective.imitates == "positive":
        usable, needs = [row for row in rows if row.positives], "a right trace"
    else:
        return rows
    if not usable:
        raise UserError(
            f"{name}: every row lacks {needs} ('positives', 'negatives'); "
            "add some with `raft-fast sample --fill-pairs`, or use --objective sft"
        )
    usable = with_swapped_pairs(usable, config.swap_pairs, config.seed)
    if n_unusable := len(rows) - len(usable):
        count = f"{n_unusable} of {len(rows)} rows lack {needs}"
        if config.unpaired == "keep" and objective.imitates == "answer":
            logger.info("%s, and train the SFT term alone", count)
            by_id = {row.id: row for row in usable}
            return [by_id.get(row.id, row) for row in rows]
        classes = lost_classes(rows, usable)
        lost = f"These classes lose every row, and are not learned: {describe_classes(classes)}" if classes else ""
        warning = "warning: " if lost or n_unusable > _MANY_UNPAIRED * len(rows) else ""
        advice = "`raft-fast sample --fill-pairs` gets the missing traces"
        advice += "; --unpaired keep trains on their answers" if objective.imitates == "answer" else ""
        sentences = filter(None, [f"{warning}{count}, and are left out", lost, advice])
        logger.log(logging.WARNING if warning else logging.INFO, "%s", ". ".join(sentences))
    return usable


def read_inputs(config: TrainConfig) -> Inputs:
    assert config.data is not None
    check_settings(config)
    for name in config.log_to:
        if find_spec(name) is None:
            raise UserError(f"--log-to {name} needs that package: pip install {name}")
    if not config.dry_run:
        if config.quantize == "nf4" and find_spec("bitsandbytes") is None:
            raise UserError(f"--quantize {config.quantize} needs that package: pip install bitsandbytes")
        RunFolder(config.output).check_free(config)
    if config.adapter:
        check_adapter(config.adapter)
    folder = RunFolder(config.output)
    checkpoint = min(folder.checkpoints.glob("step-*"), default=None) if folder.is_unfinished else None
    matcher, fit = load_matcher(config.matcher), ModelFit(config, checkpoint)
    readings = [read_rows(config.data, config, TRAINING, lambda row: fit(_with_needed_traces(row, config)))]
    readings += [read_rows(config.eval_data, config, VALIDATION, fit)] if config.eval_data else []
    report_bad_rows(readings, config.skip_bad_rows)
    if config.full_fine_tuning:
        fit.encoder.family.refuse_if_quantised("--full-fine-tuning")
    if getattr(fit.encoder.family.config, "quantization_config", None):
        refuse_with_quantized(config, f"the quantised weights of {config.model}")
    training, held_out = (
        trainable_rows(readings[0].good, config, readings[0].name),
        readings[1].good if config.eval_data else [],
    )
    if held_out and (overlap := describe_overlap(training, held_out)):
        logger.warning("warning: %s", overlap)
    if config.eval_every and config.best_by == "rda" and not any(row.has_pair for row in held_out):
        raise UserError(f"{config.eval_data}: no row has a right and a wrong trace, which --best-by rda needs")
    steps = config.in_steps(len(training)).steps
    epochs, files = steps * config.batch_size / len(training), readings[0].name
    logger.info("data: %d examples from %s; %d steps are %.3g epochs", len(training), files, steps, epochs)
    beta = f", beta {config.objective_beta:g}" if OBJECTIVES[config.objective].prefers else ""
    logger.info("objective: %s%s", config.objective, beta)
    return Inputs(training, held_out, matcher, fit.encoder)
