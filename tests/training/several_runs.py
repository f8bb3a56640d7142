"""Runs several trainings in one launch, since starting DeepSpeed is most of the time. Takes a JSON list of settings."""

import json
import sys
from pathlib import Path

from raft_fast.config import TrainConfig
from raft_fast.training import run
from raft_fast.training.inputs import read_inputs
from raft_fast.training.ranks import join_ranks


def main(cases):
    shards = {}
    load_model = run.load_model

    def recording_load(*arguments):
        model = load_model(*arguments)
        head = model.get_output_embeddings().weight
        shards.update(whole=head.ds_numel, own=head.ds_tensor.numel(), gathered=head.numel())
        return model

    run.load_model = recording_load
    with join_ranks() as ranks:
        for settings in cases:
            config = TrainConfig(**settings)
            inputs = read_inputs(config)
            run.train(config, inputs, ranks)
            if ranks.rank == 0:
                (config.output / "head_as_loaded.json").write_text(json.dumps(shards))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
