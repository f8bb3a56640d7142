"""One step of `RAFTTrainer` on each of two ranks: MODEL ADAPTER DATA. Saves the rank's parameters beside DATA."""

import os
import sys
from pathlib import Path

import torch
from tests.training.test_transformers_trainer import ONE_SGD_STEP, trainer_of

*folders, data = map(Path, sys.argv[-3:])
os.chdir(data.parent)
trainer = trainer_of(folders, data, per_device_train_batch_size=1, gradient_accumulation_steps=2, **ONE_SGD_STEP)
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
torch.save(dict(trainer.model.named_parameters()), f"rank-{trainer.args.process_index}.pt")
torch.distributed.destroy_process_group()
