"""Saves trained weights in the form that their users load: a peft adapter, or a transformers model."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import RECIPE_NAME, TrainConfig
from raft_fast.engine.engine import Engine, Tensors
from raft_fast.model.generate import plain_generation_config
from raft_fast.store import files
from raft_fast.store.recipes import write_recipe
from raft_fast.store.run_folder import OUTPUTS

# Takes a folder of saved weights, and their validation metrics if they have any.
WriteCard = Callable[[Path, dict[str, Any] | None], None]


def save_beside_weights(folder: Path, encoder: SequenceEncoder, config: TrainConfig) -> None:
    """Saves what prompts the weights as in training: the processor with its image size, the task and the recipe."""
    encoder.save(folder)
    write_recipe(config, folder / RECIPE_NAME)


@dataclass(frozen=True)
class WeightSaver:
    engine: Engine
    encoder: SequenceEncoder
    config: TrainConfig
    write_card: WriteCard | None = None

    def save(self, folder: Path, validation: dict[str, Any] | None) -> None:
        """Saves the present weights as that folder, whole or not at all. All ranks call this; the first one writes."""
        weights = self.engine.weights(with_frozen=self.config.full_fine_tuning)

        def replace_folder() -> None:
            with files.appearing_whole(folder) as partial:
                self._write(weights, partial, validation)
                OUTPUTS.record_folder(partial)
                _carry_over_foreign_files(folder, partial)

        self.engine.ranks.on_first(replace_folder)

    def add_to_checkpoint(self, weights: Tensors, folder: Path) -> None:
        """Saves the task, which a resumed run reads back. An adapter is small, so it is also saved ready for use."""
        if self.config.full_fine_tuning:
            self.encoder.task.save(folder)
        else:
            self._write(weights, folder, validation=None)

    def _write(self, weights: Tensors, folder: Path, validation: dict[str, Any] | None) -> None:
        model = self.engine.model.adapted
        if self.config.full_fine_tuning:
            # So that a server decodes as `eval` does, whatever the base model's own sampling settings.
            model.generation_config = plain_generation_config(model, self.encoder.stop_token)
            saved_names = model.state_dict().keys()
            buffers = {name: value for name, value in model.named_buffers() if name in saved_names}
            model.save_pretrained(str(folder), state_dict=weights | buffers)
        else:
            model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
        save_beside_weights(folder, self.encoder, self.config)
        if self.write_card:
            self.write_card(folder, validation)


def _carry_over_foreign_files(old: Path, new: Path) -> None:
    """Keeps what the user has put in an earlier best/."""
    for path in OUTPUTS.foreign_files(old):
        copy = new / path.relative_to(old)
        if copy.exists():
            OUTPUTS.refuse([path])
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)
