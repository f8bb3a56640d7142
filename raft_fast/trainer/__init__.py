"""`RAFTTrainer`: the engine's batches, model and loss inside transformers' `Trainer`."""
