"""Trains or evaluates for each of a JSON list of settings in one launch, since starting DeepSpeed is slow."""

import json
import sys
from pathlib import Path

from raft_fast.config import EvalConfig, TrainConfig
from raft_fast.evaluation.inputs import read_eval_inputs
from raft_fast.evaluation.run import evaluate
from raft_fast.running import start
from raft_fast.running.ranks import join_ranks
from raft_fast.training.inputs import read_inputs
from raft_fast.training.run import train


def main(cases):
    shards = {}
    load_model = start.load_model

    def recording_load(*arguments):
        model = load_model(*arguments)
        head = model.get_output_embeddings().weight
        if hasattr(head, "ds_tensor"):
            shards.update(whole=head.ds_numel, own=head.ds_tensor.numel(), gathered=head.numel())
        return model

    start.load_model = recording_load
    with join_ranks() as ranks:
        for settings in cases:
            shards.clear()
            if "shard" in settings:
                config = EvalConfig(**settings)
                evaluate(config, read_eval_inputs(config), ranks)
            else:
                config = TrainConfig(**settings)
                train(config, read_inputs(config), ranks)
            if ranks.rank == 0:
                (config.output / "head_as_loaded.json").write_text(json.dumps(shards))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
