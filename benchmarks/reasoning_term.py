"""Measures the reasoning term's gradient on a real model. Takes `raft-fast train`'s flags after its first argument.

share:   trains, and sets each logged `reasoning_share` beside the same ratio of the adapter's own gradients.
float16: compares the term's gradient at the first step in float16, with and without the loss scale, with float32's.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raft_fast.batch.loader import Loader, StepInputs
from raft_fast.cli import parse
from raft_fast.commands.inputs import Inputs, read_inputs
from raft_fast.config import TrainConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.ranks import Ranks, join_ranks
from raft_fast.engine.start import start
from raft_fast.objectives import Scores, loss_terms
from raft_fast.training.reasoning_share import ShareMeter, is_due
from raft_fast.training.step import learning_rate, take_step

_REPEATS = 4


def _started(config: TrainConfig, inputs: Inputs, ranks: Ranks) -> tuple[Engine, Loader]:
    engine = start(config, inputs.encoder, inputs.training, ranks)
    engine.model.train()
    loader = Loader(inputs.encoder, inputs.training, config, engine.model.packer, engine.plan.micro_batch_tokens)
    return engine, loader


def gradients(engine: Engine, step: StepInputs, config: TrainConfig, weights: list[tuple[float, float]]) -> Tensor:
    """[len(weights), parameters] the trained weights' gradient, for each weighting of the SFT and reasoning terms."""
    trained, total = [value for value in engine.model.parameters() if value.requires_grad], torch.zeros(())
    for batch in step.micro_batches:
        packed = batch.packed.to(engine.ranks.device)
        scores = Scores(engine.model(packed), packed.cu_seqlens, batch.reference_sums.to(engine.ranks.device))
        sft, reasoning = loss_terms(scores, config, step.n_imitated_tokens)
        found = [torch.autograd.grad(a * sft + b * reasoning, trained, retain_graph=True) for a, b in weights]
        total = total + torch.stack([torch.cat([part.flatten() for part in each]) for each in found])
    return total.double()


def compare_shares(config: TrainConfig, inputs: Inputs, ranks: Ranks) -> None:
    (engine, loader), seconds = _started(config, inputs, ranks), {"meter": 0.0, "steps": 0.0}

    def timed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.process_time(), function(*arguments)
            seconds[name] += time.process_time() - started
            return result

        return call

    print("| Step | SFT term | reasoning_share | The same of the adapter's gradient |\n" + "| --- " * 4 + "|")
    with ExitStack() as stack:
        for name in ("__init__", "add_in_backward", "_add", "share"):
            stack.enter_context(mock.patch.object(ShareMeter, name, timed(getattr(ShareMeter, name), "meter")))
        for step in map(loader.load, range(1, config.steps + 1)):
            if is_due(step.step, config):
                sft, reasoning = gradients(engine, step, config, [(1, 0), (0, config.objective_beta)])
            metrics, _ = timed(take_step, "steps")(engine, step, config, learning_rate(step.step, config.steps, config))
            if is_due(step.step, config):
                figures = metrics["sft_loss"], metrics["reasoning_share"], reasoning.norm() / (sft + reasoning).norm()
                print(f"| {step.step} | " + " | ".join(f"{each:.2g}" for each in figures) + " |", flush=True)
    print(
        f"measuring took {seconds['meter'] / seconds['steps']:.2%} of the steps' {seconds['steps']:.0f} s of CPU time"
    )


class _ProductsAsOnAGpu(TorchDispatchMode):
    """Sums float16 products in float32, and rounds once. A CPU's own are many times slower."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name not in ("mm", "addmm", "addmm_") or arguments[0].dtype != torch.float16 or arguments[0].is_cuda:
            return function(*arguments, **keywords or {})
        result = function(*(each.float() for each in arguments), **keywords or {})
        return arguments[0].copy_(result) if name == "addmm_" else result.half()


def float16_survival(
    config: TrainConfig, inputs: Inputs, ranks: Ranks, repeats: int
) -> dict[float, tuple[float, list[float]]]:
    """Returns {loss scale: (error, arrived)} on the first micro-batch, for 1 and for the scale that it settles on.

    `error` is that of the term's gradient by itself, relative to float32's. `arrived` is what the term adds to the
    whole gradient, projected on float32's, as a share of that. It is taken at scales close by, which round otherwise.
    """
    beta = config.objective_beta
    engine, loader = _started(config.model_copy(update={"precision": "float32"}), inputs, ranks)
    step = replace(whole_step := loader.load(1), micro_batches=whole_step.micro_batches[:1])
    [exact] = gradients(engine, step, config, [(0, beta)])
    results = {}
    with _ProductsAsOnAGpu():
        engine, _ = _started(config.model_copy(update={"precision": "float16"}), inputs, ranks)
        take_step(engine, step, config, lr=0.0)
        for scale in (1.0, engine.loss_scale.value):
            near = [scale * (1 - 0.013 * index) for index in range(repeats)]
            weights = [(0.0, scale * beta), *((each, each * weight) for each in near for weight in (0, beta))]
            alone, *found = gradients(engine, step, config, weights)
            added = [(whole - sft) / each for each, sft, whole in zip(near, found[::2], found[1::2], strict=True)]
            error = (alone / scale - exact).norm() / exact.norm()
            results[scale] = error.item(), [(each @ exact / (exact @ exact)).item() for each in added]
    return results


def main() -> None:
    if sys.argv[1:2] not in (["share"], ["float16"]):
        sys.exit(__doc__)
    config = parse("train", sys.argv[2:])
    inputs = read_inputs(config)
    with join_ranks() as ranks:
        if sys.argv[1] == "share":
            return compare_shares(config.in_steps(len(inputs.training)), inputs, ranks)
        print(
            "| Loss scale | Relative error of the term's gradient | Share of it in the whole |\n" + "| --- " * 3 + "|"
        )
        for scale, (error, arrived) in float16_survival(config, inputs, ranks, _REPEATS).items():
            spread = statistics.stdev(arrived) / _REPEATS**0.5
            print(f"| {scale:g} | {error:.2g} | {statistics.mean(arrived):.2f} ± {spread:.2f} |")


if __name__ == "__main__":
    main()
