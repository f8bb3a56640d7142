"""Counts, not timings: FLOPs and memory of one example at the true 7B size, on tensors that hold no data.

They cover the language model and the loss, in bf16 without recomputation. FLOPs are those of the linear layers.
A second table has one layer's memory traffic and saved activations, for each token of a full micro-batch.
A third has all the memory of a step with 4-bit weights, as planned for a small card.
"""

import argparse
import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface

from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from raft_fast.batch.tree import PackedBatch, pack
from raft_fast.config import Sharing
from raft_fast.engine.memory.footprint import Footprint
from raft_fast.engine.memory.plan import MOST_TOKENS
from raft_fast.engine.memory.planner import Hardware, Planner
from raft_fast.model.fast_path import Kernels, layers_of, recompute
from raft_fast.model.load import adapt, random_model
from raft_fast.model.packed import PackedModel
from raft_fast.model.quantization import layers_to_quantize
from raft_kernels.tiling import DEFAULT_SCRATCH_BYTES

Pass = tuple[Any, Callable[[], Tensor], int]  # the model, its forward pass, and the tokens that it runs

_FORMULAS = {
    torch.ops.aten.addmm_: lambda _, left, right, **rest: 2 * left[0] * left[1] * right[1],
    torch.ops.raft_kernels.logprobs: lambda hidden, weight, *_, **rest: 4 * hidden[0] * weight[0] * weight[1],
}
_IN_PLACE = {"_swiglu_backward_kernel": ("a_ptr", "b_ptr"), "_triton_rope": ("q_ptr", "k_ptr")}  # Liger's


class _Peak(TorchDispatchMode):
    """The most bytes held in storages that are made within it. torch's MemTracker refuses frozen parameters."""

    held = most = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        given, returned = (
            {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
            for values in ((arguments, keywords), result)
        )
        for storage in returned - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.most = max(self.most, self.held)


def _padded(work: Workload, model: Any, n_sequences: int) -> Pass:
    tokens = pad_sequence(
        [torch.zeros(len(each.tokens), dtype=torch.long) for each in work.groups[0][:n_sequences]], True
    )

    def forward() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return model, forward, tokens.numel()


def _packed(work: Workload, model: Any, batch: PackedBatch) -> Pass:
    packed = PackedModel(model, work.family, Kernels())
    packed.images = None  # a placeholder then costs what an image's token does
    return packed, lambda: packed(batch).sum(), len(batch.tokens)


def _make_fake(model: torch.nn.Module) -> None:
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            fake = torch.empty_like(parameter, device="cpu")
            module._parameters[name] = torch.nn.Parameter(fake, parameter.requires_grad)
        module._buffers.update(
            {name: torch.empty_like(each, device="cpu") for name, each in module.named_buffers("", False)}
        )


def count(work: Workload, way: str) -> tuple[int, int, int]:
    """Tokens, FLOPs, and the peak of bytes above the weights."""
    sharing: Sharing = "all" if way == "tree" else "none"
    batch = pack(work.groups[0], sharing)
    model = adapt(work.model(), None, work.config)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        lengths = {"padded": 3, "SFT": 1}
        model, forward, n_tokens = _padded(work, model, lengths[way]) if way in lengths else _packed(work, model, batch)
        with FlopCounterMode(display=False, custom_mapping=_FORMULAS) as flops, _Peak() as peak:
            forward().backward()
    return n_tokens, flops.get_total_flops(), peak.most


def count_nf4(work: Workload, n_examples: int, checkpointed: int) -> tuple[int, int]:
    """Returns a step's bytes with 4-bit weights: those held throughout, the tower's included, and the peak above them.

    bitsandbytes' layers cannot hold tensors without data, so ours are handed its functions directly.
    """
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    batch = pack([sequence for group in work.groups[:n_examples] for sequence in group], "all")
    stock = work.model()
    layers = layers_to_quantize(stock, "nf4", work.family).values()
    model = adapt(stock, None, work.config)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        stored = {layer: quantize_4bit(layer.weight, quant_type="nf4") for layer in layers}
        # Of the adapter: its weights and gradients, two copies of each under DeepSpeed, and two moments.
        held = sum(value.nbytes * (8 if value.requires_grad else 1) for value in model.parameters())
        held += sum(data.nbytes + state.absmax.nbytes - layer.weight.nbytes for layer, (data, state) in stored.items())
        packed, forward, _ = _packed(work, model, batch)
        recompute(layers_of(stock.get_decoder())[:checkpointed], packed.patches)
        with (
            mock.patch("raft_fast.model.layers.is_4bit", stored.__contains__),
            mock.patch("raft_fast.model.layers.dequantizer", lambda layer: partial(dequantize_4bit, *stored[layer])),
            _Peak() as peak,
        ):
            forward().backward()
    return held, peak.most + DEFAULT_SCRATCH_BYTES["cuda"]


def _print_nf4(work: Workload, card_gb: float) -> None:
    config = work.config.model_copy(update={"quantize": "nf4", "batch_size": 32})
    planner = Planner(config, work.encoder, work.examples)
    plan = planner.estimate(config, Hardware("cuda", 1, card_gb * 1e9, torch.bfloat16)).memory_plan
    planned = max(1, min(len(work.groups), plan.micro_batch_tokens // planner.longest)), plan.checkpointed_layers
    print("\n| NF4, CUB | Examples at once | Layers recomputed | GB held, counted | GB at the peak, counted |")
    print("| --- " * 5 + "|")
    for name, sizes in {f"as planned for {card_gb:g} GB": planned, "the least": (1, plan.layers)}.items():
        held, peak = count_nf4(work, *sizes)
        print(f"| {name} | {sizes[0]} | {sizes[1]} | {held / 1e9:.3g} | {(held + peak) / 1e9:.3g} |", flush=True)


class _Traffic(TorchDispatchMode):
    """The bytes that operators read and write, without those of the frozen products themselves."""

    def __init__(self, frozen: Iterable[Tensor]) -> None:
        super().__init__()
        self.total, self._frozen = 0, {weight.untyped_storage() for weight in frozen if weight.ndim == 2}

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        read, written = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (arguments, result))
        name = function.overloadpacket.__name__
        if any(tensor.untyped_storage() in self._frozen for tensor in read):
            self.total += read[0].nbytes if name.startswith("addmm") else 0  # what the product is added to
        elif written and not function.is_view and not any(word in name for word in ("empty", "_unsafe_view")):
            self.total += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in read + written)
        return result

    def launch(self, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        """In place of a Triton launch: each tensor is read or written once, or both if the kernel works in place."""
        in_place = _IN_PLACE.get(kernel.fn.__name__, ())
        for name, value in (dict(zip(kernel.arg_names, arguments, strict=False)) | keywords).items():
            self.total += value.nbytes * (1 + (name in in_place)) if isinstance(value, Tensor) else 0


class _NoAttention(torch.autograd.Function):
    """Saves and returns what FlashAttention does, in its layout, and moves nothing."""

    @staticmethod
    def forward(ctx: Any, *states: Tensor) -> Tensor:
        ctx.save_for_backward(*states, output := states[0].new_empty(states[0].transpose(1, 2).shape))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for each in ctx.saved_tensors[:3])


def count_layer(work: Workload, layers: str, n_tokens: int = MOST_TOKENS["cuda"]) -> tuple[float, float]:
    """Returns one layer's bytes for each token: moved outside its frozen products and attention, and saved."""
    from triton.runtime.jit import KernelInterface

    model = adapt(work.model(), None, work.config)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        decoder = PackedModel(model, work.family, Kernels(layers=layers)).stock.get_decoder()
        AttentionInterface.register("none", lambda module, *given, **_: (_NoAttention.apply(*given[:3]), None))
        decoder.config._attn_implementation = "none"
        hidden, upstream = (torch.empty(1, n_tokens, decoder.config.hidden_size, dtype=torch.bfloat16) for _ in "xy")
        angles = decoder.rotary_emb(hidden, torch.zeros(3, 1, n_tokens, dtype=torch.long))
        traffic, saved = _Traffic(value for value in model.parameters() if not value.requires_grad), set()

        def save(tensor: Tensor) -> Tensor:
            saved.add(tensor.untyped_storage())
            return tensor

        with (
            mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(traffic.launch, kernel)),
            mock.patch("raft_kernels.swiglu._is_interpreted", return_value=False),
            mock.patch.object(Tensor, "is_cuda", True),  # where a float32 product takes its factors as they are
            torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
            traffic,
        ):
            decoder.layers[0](hidden.requires_grad_(), position_embeddings=angles).backward(upstream)
    activations = saved - {each.untyped_storage() for each in (*model.parameters(), *angles)}
    return traffic.total / n_tokens, sum(storage.nbytes() for storage in activations) / n_tokens


def _print_steps(works: dict[str, Workload]) -> None:
    print("| Shape | Step | Tokens | TFLOP, counted | GB above the weights, counted | GB, as the plan estimates |")
    print("| --- " * 6 + "|")
    for shape, work in works.items():
        for way in ("padded", "flat", "tree", "SFT"):
            n_tokens, flops, peak = count(work, way)
            planned = n_tokens * Footprint(work.stock, work.family, work.config).token_bytes(checkpointed=0)
            estimate = f"{planned / 1e9:.3g}" if way in ("flat", "tree") else ""
            print(f"| {shape} | {way} | {n_tokens} | {flops / 1e12:.3g} | {peak / 1e9:.3g} | {estimate} |", flush=True)
    print("\n| Layer kernels | kB moved for a token, counted | kB saved, counted |\n" + "| --- " * 3 + "|")
    for layers in ("stock", "liger", "triton"):
        print(f"| {layers} | " + " | ".join(f"{size / 1e3:,.0f}" for size in count_layer(work, layers)) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--card-gb", type=float, default=12, help="the card that the 4-bit step is planned for")
    parser.add_argument("--only-nf4", action="store_true", help="print the last table alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        family = save_family(options.size, Path(folder))
        stock = random_model(family, family.config, torch.bfloat16, torch.device("meta"))
        if not options.only_nf4:
            _print_steps({shape: workload(family, stock, SHAPES[shape], 1, Path(folder)) for shape in options.shapes})
        _print_nf4(workload(family, stock, SHAPES["cub"], 11, Path(folder)), options.card_gb)


if __name__ == "__main__":
    main()
