"""Reads and checks a run's files. Imports nothing heavy, so a mistake in them is reported at once."""

import logging
from dataclasses import dataclass, replace

from raft_fast.config import TrainConfig
from raft_fast.data.example import Example
from raft_fast.data.jsonl import read_examples
from raft_fast.errors import UserError
from raft_fast.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_MANY_UNPAIRED = 0.2


@dataclass(frozen=True)
class Inputs:
    training: list[Example]
    held_out: list[Example]


def _trainable(rows: list[Example], config: TrainConfig) -> list[Example]:
    if config.objective == "sft":
        return [replace(row, positives=(), negatives=()) for row in rows]
    paired = [row for row in rows if row.has_pair]
    if not paired:
        raise UserError(f"{config.data}: no row has both 'positives' and 'negatives'; add some, or use --objective sft")
    if n_unpaired := len(rows) - len(paired):
        count = f"{n_unpaired} of {len(rows)} rows lack a right or a wrong trace"
        if config.unpaired == "keep":
            logger.info("%s, and train the SFT term alone", count)
        else:
            warning = "warning: " if n_unpaired > _MANY_UNPAIRED * len(rows) else ""
            level = logging.WARNING if warning else logging.INFO
            logger.log(level, "%s%s, and are left out; --unpaired keep trains on their answers", warning, count)
    return rows if config.unpaired == "keep" else paired


def read_inputs(config: TrainConfig) -> Inputs:
    assert config.data is not None
    RunFolder(config.output).check_free(config.overwrite, config.adapter)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if config.adapter and not (config.adapter / name).is_file():
            raise UserError(f"{config.adapter}: not an adapter; it has no {name}")
    training = _trainable(read_examples(config.data), config)
    epochs = config.steps * config.batch_size / len(training)
    logger.info("data: %d examples from %s; %d steps are %.3g epochs", len(training), config.data, config.steps, epochs)
    return Inputs(training, read_examples(config.eval_data) if config.eval_data else [])
