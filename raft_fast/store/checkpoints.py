"""Moves a run's state between its engine and its folder: checkpoints, and the weights that users load."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import RECIPE_NAME, TrainConfig
from raft_fast.engine.engine import Engine, Tensors
from raft_fast.errors import UserError
from raft_fast.model.generate import plain_generation_config
from raft_fast.store.recipes import as_yaml
from raft_fast.store.run_folder import OUTPUTS, RunFolder
from raft_fast.store.trained import task_to_save

SECONDS_BETWEEN_CHECKPOINTS = 300.0
_SHARE_SPENT_SAVING = 0.05  # at most, so large checkpoints come less often

_WEIGHTS = "weights.safetensors"
_MOMENTS = "optimizer.safetensors"
_REFERENCE = "reference.json"
_LOSS_SCALE = "loss_scale.json"

# Takes a folder of saved weights, and their validation metrics if they have any.
WriteCard = Callable[[Path, dict[str, Any] | None], None]


class RunCheckpointer:
    """The training loop's `Checkpointer`. All ranks call every method, and the first one writes."""

    def __init__(
        self, engine: Engine, encoder: SequenceEncoder, config: TrainConfig, step: int, write_card: WriteCard
    ) -> None:
        self.step = step  # of the newest checkpoint, or 0
        self._engine = engine
        self._encoder = encoder
        self._config = config
        self._write_card = write_card
        self._folder = RunFolder(config.output)
        self._due_at = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    @property
    def newest(self) -> Path:
        return self._folder.checkpoint(self.step)

    @property
    def result(self) -> Path:
        return self._folder.model if self._config.full_fine_tuning else self._folder.adapter

    def restore(self) -> list[list[float]] | None:
        engine = self._engine
        checkpoint = self.newest
        if engine.ranks.max([int(not checkpoint.is_dir())]):
            raise UserError(f"not every node can see {checkpoint}; share or copy that folder")
        engine.restore(load_file(checkpoint / _WEIGHTS), load_file(checkpoint / _MOMENTS), self.step)
        if engine.loss_scale.is_on and (checkpoint / _LOSS_SCALE).exists():
            engine.loss_scale.value = json.loads((checkpoint / _LOSS_SCALE).read_bytes())
        return json.loads((checkpoint / _REFERENCE).read_bytes())

    def is_due(self, step: int) -> bool:
        if self._config.save_every:
            return step % self._config.save_every == 0
        return time.monotonic() >= self._due_at

    def save(self, step: int, reference_scores: list[list[float]] | None) -> None:
        engine = self._engine
        started = time.monotonic()
        weights = engine.weights()
        moments = engine.moments()

        def write() -> None:
            with self._folder.adding_checkpoint(step, self._config.keep_checkpoints) as staging:
                save_file(weights, staging / _WEIGHTS)
                save_file(moments, staging / _MOMENTS)
                (staging / _REFERENCE).write_text(json.dumps(reference_scores))
                if engine.loss_scale.is_on:
                    (staging / _LOSS_SCALE).write_text(json.dumps(engine.loss_scale.value))
                # A resumed run reads the task back. An adapter is small, so it is also saved ready for use.
                if self._config.full_fine_tuning:
                    task_to_save(self._encoder.task, self._config).save(staging)
                else:
                    self._write_weights(weights, staging, validation=None)

        engine.ranks.on_first(write)
        self.step = step
        now = time.monotonic()
        self._due_at = now + max(SECONDS_BETWEEN_CHECKPOINTS, (now - started) / _SHARE_SPENT_SAVING)

    def save_best(self) -> None:
        self._save_weights(self._folder.best)

    def save_result(self) -> None:
        self._save_weights(self.result)
        self._engine.ranks.on_first(self._folder.unfinished.unlink)

    def _save_weights(self, folder: Path) -> None:
        """Saves the present weights as a peft adapter or a transformers model, with their latest validation."""
        weights = self._engine.weights(with_frozen=self._config.full_fine_tuning)

        def write() -> None:
            self._folder.sync_logs()  # no result without the metrics that led to it
            validations = self._folder.validation_history()
            with OUTPUTS.filling(folder) as staging:
                self._write_weights(weights, staging, validations[-1] if validations else None)

        self._engine.ranks.on_first(write)

    def _write_weights(self, weights: Tensors, folder: Path, validation: dict[str, Any] | None) -> None:
        model = self._engine.model.adapted
        if self._config.full_fine_tuning:
            # So that a server decodes as `eval` does, whatever the base model's own sampling settings.
            model.generation_config = plain_generation_config(model, self._encoder.stop_token)
            saved_names = model.state_dict().keys()
            buffers = {name: value for name, value in model.named_buffers() if name in saved_names}
            model.save_pretrained(str(folder), state_dict=weights | buffers)
        else:
            model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
        self._encoder.save(folder)
        temperature = validation.get("temperature") if validation else None
        task_to_save(self._encoder.task, self._config).model_copy(update={"temperature": temperature}).save(folder)
        (folder / RECIPE_NAME).write_bytes(as_yaml(self._config))
        self._write_card(folder, validation)
