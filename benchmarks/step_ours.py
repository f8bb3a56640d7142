"""Our own step, through the real loop: drawing, tokenising, packing, images, DeepSpeed and metrics."""

import copy
import time
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

import torch
from peft.tuners import lora

from benchmarks.measuring import DEVICE, seconds
from benchmarks.step_workloads import Workload
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.start import start
from raft_fast.model.load import cudnn_switches
from raft_fast.model.quantization import quantize_like_loaded
from raft_fast.training.loop import train_steps

_PROFILED_KERNELS = 40


class OurStep:
    kernels: ClassVar[dict[str, str]] = {}  # of the first, whose check stands for the others'

    def __init__(self, work: Workload, ranks: Ranks, with_pefts_lora: bool = False, **settings: Any) -> None:
        # The plan counts the weights, which are already on the device here. Quantised ones are a second copy.
        memory = {}
        if DEVICE.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            memory["memory_gb"] = (free + unused if "quantize" in settings else total) / 1e9
        defaults: dict[str, Any] = {"precision": str(work.stock.dtype).removeprefix("torch."), "compile": False}
        defaults["startup_check"] = not self.kernels
        config = work.config.model_copy(update=memory | defaults | settings)
        stock = copy.deepcopy(work.stock) if config.shard_weights == "always" else work.model()
        stock, self.is_quantized = quantize_like_loaded(stock, config.quantize, work.family), config.quantize != "none"
        with (
            mock.patch("raft_fast.model.load.load_stock_model", return_value=stock),
            mock.patch("raft_fast.engine.start.check_real_weights"),  # the rivals' first steps are that check
        ):
            self._engine = start(config, work.encoder, work.examples, ranks)
        OurStep.kernels = self.kernels or vars(self._engine.model.kernels)
        for module in self._engine.model.modules():
            if with_pefts_lora and isinstance(module, lora.Linear):
                del module.forward
        from deepspeed.runtime.zero.linear import zero3_linear_wrap  # a sharded load would install it for all

        self._linear = zero3_linear_wrap if self._engine.plan.is_sharded else torch.nn.functional.linear
        self._steps = train_steps(self._engine, work.encoder, work.examples, config)

    def __call__(self) -> tuple[float, float]:
        with mock.patch("torch.nn.functional.linear", self._linear), cudnn_switches():
            metrics: Any = next(self._steps)
        return metrics["loss"], metrics["grad_norm"]

    def weight_bytes(self) -> int:
        """With the scales of 4-bit ones."""
        return sum(value.nbytes for value in self._engine.model.adapted.state_dict().values())

    def overhead(self) -> float:
        """The rest of one step, as a share of its forward and backward passes. On a GPU this stops their overlap."""
        zero, inside = self._engine.zero, []
        assert zero

        def timed(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                results = []
                inside.append(seconds(lambda: results.append(function(*arguments, **keywords))))
                return results[0]

            return call

        vars(zero).update(forward=timed(zero.forward), backward=timed(zero.backward))
        started = time.perf_counter()
        self()
        whole = time.perf_counter() - started
        del zero.forward, zero.backward
        return whole / sum(inside) - 1

    def profile(self) -> str:
        """Returns a table of one step's time by GPU kernel; on a CPU, by operator."""
        on_gpu = DEVICE.type == "cuda"
        activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            whole = 1e3 * seconds(self)
        times = [
            ((each.self_device_time_total if on_gpu else each.self_cpu_time_total) / 1e3, each.count, each.key)
            for each in profile.key_averages()
        ]
        busy = sum(taken for taken, _, _ in times)
        rows = [
            f"| `{name[:100]}` | {count} | {taken:.1f} | {taken / busy:.1%} |"
            for taken, count, name in sorted(times, reverse=True)[:_PROFILED_KERNELS]
        ]
        summary = f"Under the profiler the step took {whole:.0f} ms, of which {busy:.0f} ms in kernels.\n"
        return "\n".join([summary, "| Kernel | Calls | ms | Share |", "| --- " * 4 + "|", *rows, ""])

    def close(self) -> None:
        self._steps.close()
