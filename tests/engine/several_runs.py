"""Trains or evaluates for each of a JSON list of settings in one launch, since starting DeepSpeed is slow."""

import contextlib
import gc
import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch

from raft_fast.commands.eval import evaluate, read_eval_inputs
from raft_fast.commands.inputs import read_inputs
from raft_fast.commands.train import train
from raft_fast.config import TrainConfig
from raft_fast.engine import selection, start
from raft_fast.engine.ranks import join_ranks
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.model import load
from raft_fast.model.vision import ImageFeatures
from raft_fast.training import loop
from tests.interpreter import speed_up_the_interpreter

OWN_SETTINGS = "plan", "begun_with", "counts_gathers", "validates_first"
seen, case, tried_models = {}, {}, set()


class Interruption(Exception):
    pass


def watch(owner, name):
    def install(watcher):
        stock = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: watcher(stock, *arguments, **keywords))

    return install


@watch(load, "load_stock_model")
def _(load_model, *arguments, **keywords):
    model = load_model(*arguments, **keywords)
    head = model.get_output_embeddings().weight
    seen["head"] = {"whole": getattr(head, "ds_numel", head.numel()), "held": getattr(head, "ds_tensor", head).numel()}
    seen["parameters"] = sum(getattr(value, "ds_numel", value.numel()) for value in model.parameters())
    return model


@watch(start, "plan_training")
def _(plan, *arguments):
    return replace(plan(*arguments), **case.get("plan", {}))


@watch(selection, "Trial")
def _(trial, encoder, rows, config, device):
    """The kernels' trial uses no sharding, so each model has it once. Every run still checks its real weights."""
    if config.model in tried_models:
        return None
    tried_models.add(config.model)
    return trial(encoder, rows, config, device)


@watch(ImageFeatures, "run_encoder")
def _(run, features, model, pixels, device):
    seen.setdefault("encoded", Counter()).update(image.path.name for image in pixels.images)
    return run(features, model, pixels, device)


@watch(loop, "train")
def _(train, engine, encoder, examples, config, checkpointer, log, validation, *rest):
    """The tests read the last validation. One before the first step matters only for the order of DeepSpeed's calls."""
    if "validates_first" not in case:
        is_due = validation.is_due
        validation = SimpleNamespace(is_due=lambda step: step > 0 and is_due(step), run=validation.run)
    return train(engine, encoder, examples, config, checkpointer, log, validation, *rest)


class Gathers(torch.utils._python_dispatch.TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "allgather" in str(function):
            self.elements += sum(output.numel() for output in torch.utils._pytree.tree_leaves(arguments[0]))
        return function(*arguments, **keywords or {})


@watch(loop, "take_step")
def _(step, engine, inputs, config, lr):
    seen.setdefault("steps", []).append(inputs.step)
    if inputs.step == config.steps and "begun_with" in case:
        raise Interruption
    if inputs.step < config.steps:
        return step(engine, inputs, config, lr)
    gathers = Gathers()
    with gathers if "counts_gathers" in case else contextlib.nullcontext():  # which slows every operation
        metrics = step(engine, inputs, config, lr)
    seen["trained"] = [value.double().sum().item() for value in engine.model.parameters() if value.requires_grad]
    seen["linear"] = torch.nn.functional.linear.__name__
    seen["buffers"] = {name: value.tolist() for name, value in engine.model.stock.named_buffers() if "freq" in name}
    seen.update(gathered=gathers.elements, micro_batches=len(inputs.micro_batches))
    return metrics


def main(cases):
    with join_ranks() as ranks:
        for settings in cases:
            gc.freeze()  # DeepSpeed collects garbage several times as it starts
            case.clear()
            case.update({name: settings.pop(name) for name in OWN_SETTINGS if name in settings})
            if "begun_with" in case:  # all but the last step, in another way
                config = TrainConfig(**settings | case["begun_with"], save_every=2, startup_check=False)
                with contextlib.suppress(Interruption):
                    train(config, read_inputs(config), ranks)
                del case["begun_with"]
            seen.clear()
            if "shard" in settings:
                config = EvalConfig(**settings)
                evaluate(config, read_eval_inputs(config), ranks)
            else:
                config = TrainConfig(**settings)
                train(config, read_inputs(config), ranks)
            config.output.mkdir(exist_ok=True)
            (config.output / f"seen-{ranks.rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    speed_up_the_interpreter()
    main(json.loads(Path(sys.argv[-1]).read_text()))
