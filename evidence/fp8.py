"""What does FP8 cost on real weights? `python -m evidence.fp8 --gsm8k FILE`.

One experiment compares its gradient with float32's. The other trains adapters in FP8, float32 and NF4, and evaluates
them all on the unquantised base.
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import tyro
from safetensors.torch import load_file
from torch import Tensor

import raft_fast
from evidence.recording import record
from evidence.rows import Published
from evidence.running import EXECUTION, train_unless_finished
from evidence.summaries import Record, over_seeds, read_lines
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tree import PackedBatch, pack
from raft_fast.commands.inputs import Inputs, read_inputs
from raft_fast.config import TrainConfig
from raft_fast.model.fast_path import Kernels
from raft_fast.model.load import adapt, load_stock_model
from raft_fast.model.packed import PackedModel
from raft_fast.objectives import Scores, batch_loss
from raft_kernels import fp8

_FORMS = {"float32": "none", "fp8": "fp8", "nf4": "nf4"}
_METRICS = "accuracy", "sft_loss", "answer_discrimination", "rda"


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.double(), second.double(), dim=0, eps=1e-300))


def _one_scale_a_tensor(x: Tensor) -> fp8.FP8Rows:
    scales = fp8.scale_of(x.abs().amax()).repeat(len(x), 1)
    return fp8.FP8Rows((x / scales).to(fp8.E4M3), scales)


def _trace_rows(batch: PackedBatch) -> Tensor:
    """Returns the rows of the traces' own tokens: without the prompt's last, which predicts a trace's first."""
    sequences = batch.predictor_rows.split(batch.cu_seqlens.diff().tolist())
    return torch.cat([rows[1:] for index, rows in enumerate(sequences) if index % 3]).unique()


def _gradients(config: TrainConfig, inputs: Inputs) -> dict[str, Tensor]:
    """Returns a new adapter's whole gradient, and the part that the traces' own tokens add to it."""
    family = inputs.encoder.family
    stock = load_stock_model(family, torch.float32, config.quantize)
    model = PackedModel(adapt(stock, None, config), family, Kernels()).train()
    sequences = [sequence for row in inputs.training for sequence in inputs.encoder.drawn(draw_traces(row, 0))]
    batch = pack(sequences, config.sharing)
    rows = _trace_rows(batch)
    on_traces = {}

    def watch(layer: Any, arguments: tuple[Tensor], output: Tensor) -> None:
        """B is zero in a new adapter, so only B has a gradient."""
        low_rank = arguments[0][0, rows].detach() @ layer.lora_A["default"].weight.detach().T
        output.register_hook(lambda grad: on_traces.update({layer: grad[0, rows].T @ low_rank}))

    layers = [module for module in model.modules() if hasattr(module, "lora_B")]
    for layer in layers:
        layer.register_forward_hook(watch)
    scores = Scores(model(batch), batch.cu_seqlens, torch.zeros(len(inputs.training), 3))
    loss, _ = batch_loss(scores, config, 0)
    loss.backward()
    return {
        "whole": torch.cat([value.grad.flatten() for value in model.parameters() if value.grad is not None]),
        "on_traces": torch.cat([on_traces[layer].flatten() for layer in layers]),
    }


@dataclass(frozen=True)
class Gradient:
    """The cosine with float32's gradient, for a new adapter at the paper's beta."""

    rows: Published
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"

    def run(self, folder: Path) -> None:
        if (folder / "cosines.json").exists():
            return
        self.rows.run(folder)
        cosines = {}
        for sharing in ("all", "none"):
            settings = {"model": self.model, "data": folder / "traces.jsonl", "output": folder / "unused"}
            config = TrainConfig.model_validate(settings | {"batch_size": self.rows.training, "sharing": sharing})
            inputs = read_inputs(config)
            exact = _gradients(config, inputs)
            in_fp8 = config.model_copy(update={"quantize": "fp8"})
            found = {"a scale for each token": _gradients(in_fp8, inputs)}
            with mock.patch.object(fp8, "quantize_rows", _one_scale_a_tensor):
                found["a scale for each tensor"] = _gradients(in_fp8, inputs)
            for name, gradients in found.items():
                cosines[f"sharing {sharing}, {name}"] = {part: _cosine(gradients[part], exact[part]) for part in exact}
        (folder / "cosines.json").write_text(json.dumps(cosines))

    def summary(self, folder: Path) -> Record:
        return json.loads((folder / "cosines.json").read_text())


def _change(run: Path) -> Tensor:
    """Returns what the run's adapter adds to the weights, up to its scale, as one vector."""
    weights = load_file(run / "adapter/adapter_model.safetensors")
    names = sorted(name for name in weights if "lora_A" in name)
    return torch.cat([(weights[name.replace("lora_A", "lora_B")] @ weights[name]).flatten() for name in names])


@dataclass(frozen=True)
class Adapters:
    """The same recipe in each form of the frozen weights. A seed fixes the initial adapter and the batches."""

    rows: Published
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seeds: int = 3
    steps: int = 12
    batch_size: int = 4
    lr: float = 2e-3

    def _evaluate(self, folder: Path, output: Path, **settings: Any) -> None:
        if not (output / "metrics.json").exists():
            data = folder / "rows/pairs.jsonl"
            raft_fast.evaluate(data=data, output=output, quantize="none", max_new_tokens=8, **EXECUTION, **settings)

    def run(self, folder: Path) -> None:
        self.rows.run(folder)
        recipe = {"steps": self.steps, "batch_size": self.batch_size, "lr": self.lr, "startup_check": False}
        for seed, (name, quantize) in itertools.product(range(self.seeds), _FORMS.items()):
            run = folder / f"{name}-seed-{seed}"
            data = folder / "traces.jsonl"
            train_unless_finished(run, model=self.model, data=data, seed=seed, quantize=quantize, **recipe)
            self._evaluate(folder, run / "test", adapter=run / "adapter")
        self._evaluate(folder, folder / "untrained", model=self.model)

    def _outcome(self, folder: Path, name: str, seed: int) -> Record:
        run = folder / f"{name}-seed-{seed}"
        metrics = json.loads((run / "test/metrics.json").read_text())
        outcome = {metric: metrics[metric] for metric in _METRICS}
        outcome["last_training_loss"] = read_lines(run / "metrics.jsonl")[-1]["loss"]
        outcome["cosine_with_float32"] = _cosine(_change(run), _change(folder / f"float32-seed-{seed}"))
        return outcome

    def summary(self, folder: Path) -> Record:
        untrained = json.loads((folder / "untrained/metrics.json").read_text())
        found: Record = {"untrained": {metric: untrained[metric] for metric in _METRICS}}
        for name in _FORMS:
            outcomes = [self._outcome(folder, name, seed) for seed in range(self.seeds)]
            found[name] = {metric: over_seeds([each[metric] for each in outcomes]) for metric in outcomes[0]}
        for name in ("fp8", "nf4"):
            pairs = zip(found[name]["sft_loss"]["seeds"], found["float32"]["sft_loss"]["seeds"], strict=True)
            found[name]["sft_loss_above_float32"] = over_seeds([own - exact for own, exact in pairs])
        return found


def main(
    gsm8k: Path,
    only: tuple[Literal["fp8-gradient", "fp8-adapters"], ...] = ("fp8-gradient", "fp8-adapters"),
    output: Path = Path("runs/evidence"),
    results: Path = Path("evidence/results"),
) -> None:
    """Run the experiments on FP8. A second call skips what has finished.

    Args:
        gsm8k: The file of questions with published solutions, as canonical rows.
        only: The experiments to run.
        output: The folder for the runs.
        results: The folder for each experiment's results.
    """
    experiments: dict[str, Gradient | Adapters] = {
        "fp8-gradient": Gradient(Published(gsm8k, 4, held_out_pairs=0, system="Be brief.")),
        "fp8-adapters": Adapters(Published(gsm8k, 24, held_out_pairs=40, system="Be brief.")),
    }
    for name in only:
        record(experiments[name], None, output / name, results)
        print(f"saved the results of {name} in {results}")


if __name__ == "__main__":
    tyro.cli(main, prog="python -m evidence.fp8")
