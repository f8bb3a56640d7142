"""One step of `RAFTTrainer` on each of two ranks: MODEL ADAPTER DATA. Saves the rank's results beside DATA."""

import os
import sys
from pathlib import Path

import torch

from tests.launching import read_lines
from tests.trainer.test_transformers_trainer import ONE_SGD_STEP, trainer_of


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(read_lines(data))


*folders, data = map(Path, sys.argv[-3:])
os.chdir(data.parent)
trainer = trainer_of(folders, data, per_device_train_batch_size=1, **ONE_SGD_STEP)
evaluated = trainer.evaluate()
streamed = trainer.evaluate(Rows())
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
results = dict(trainer.model.named_parameters()), evaluated, streamed, trainer.state.log_history[0]
torch.save(results, f"rank-{trainer.args.process_index}.pt")
torch.distributed.destroy_process_group()
