"""Counts, not timings: FLOPs and memory of one example at the true 7B size, on tensors that hold no data.

They cover the language model and the loss, in bf16 without recomputation. FLOPs are those of the linear layers.
A second table has one layer's memory traffic and saved activations for each token of a full micro-batch, and the
operators that it launches.
"""

import argparse
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from raft_fast.batch.tree import PackedBatch, pack
from raft_fast.config import Quantize, Sharing
from raft_fast.engine.memory.plan import MOST_TOKENS
from raft_fast.model.fast_path import Kernels
from raft_fast.model.frozen import keep_transposes
from raft_fast.model.load import adapt, random_model
from raft_fast.model.packed import PackedModel
from raft_fast.model.quantization import quantize_like_loaded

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
    packed.image_features = None  # a placeholder then costs what an image's token does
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


class _Traffic(TorchDispatchMode):
    """Counts the operators that are launched, and the bytes that they move, without the frozen products' own."""

    def __init__(self, frozen: Iterable[Tensor]) -> None:
        super().__init__()
        self.bytes = 0
        self.operators = 0
        self._frozen = {weight.untyped_storage() for weight in frozen if weight.ndim == 2}

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.aten.addmm.dtype_out:  # torch 2.11 can't run it on meta tensors
            result = keywords["out"]
        else:
            result = function(*arguments, **keywords or {})
        read = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        written = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        name = function.overloadpacket.__name__
        if not written or function.is_view or "empty" in name or name == "_unsafe_view":
            return result
        self.operators += 1
        if name != "_scaled_mm" and not any(tensor.untyped_storage() in self._frozen for tensor in read):
            self.bytes += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in read + written)
        elif name.startswith("addmm"):
            self.bytes += read[0].nbytes  # what the frozen product is added to
        return result

    def launch(self, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        """In place of a Triton launch: each tensor is read or written once, or both if the kernel works in place."""
        self.operators += 1
        in_place = _IN_PLACE.get(kernel.fn.__name__, ())
        for name, value in (dict(zip(kernel.arg_names, arguments, strict=False)) | keywords).items():
            if isinstance(value, Tensor):
                self.bytes += value.nbytes * (2 if name in in_place else 1)


class _NoAttention(torch.autograd.Function):
    """Saves and returns what FlashAttention does, in its layout, and moves nothing."""

    @staticmethod
    def forward(ctx: Any, *states: Tensor) -> Tensor:
        output = states[0].new_empty(states[0].shape)
        ctx.save_for_backward(*states, output)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.new_empty(each.shape) for each in ctx.saved_tensors[:3])


def _no_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return _NoAttention.apply(query.contiguous(), key.contiguous(), value.contiguous())


class LayerCounts(NamedTuple):
    moved: float  # bytes for each token, outside the frozen products and attention
    saved: float  # bytes for each token
    operators: int  # forward and backward, outside attention


def count_layer(work: Workload, layers: str, quantize: Quantize = "none") -> LayerCounts:
    """Counts one layer in a full micro-batch that is not its step's first, on the meta device."""
    from triton.runtime.jit import KernelInterface

    n_tokens = MOST_TOKENS["cuda"]
    stock = quantize_like_loaded(work.model(), quantize, work.family)
    keep_transposes(stock, True)
    model = PackedModel(adapt(stock, None, work.config), work.family, Kernels(layers=layers))
    decoder = stock.get_decoder()
    upstream = torch.empty(1, n_tokens, decoder.config.hidden_size, dtype=torch.bfloat16, device="meta")
    angles = decoder.rotary_emb(upstream, torch.zeros(3, 1, n_tokens, dtype=torch.long, device="meta"))
    traffic = _Traffic(value for value in model.parameters() if not value.requires_grad)
    saved = {}

    def save(tensor: Tensor) -> Tensor:
        if n_tokens in tensor.shape:  # and not a weight
            saved[tensor.untyped_storage()] = tensor
        return tensor

    def micro_batch() -> None:
        hidden = torch.empty_like(upstream, requires_grad=True)
        batch = SimpleNamespace(kept=None)  # all that a layer reads of it outside attention
        output = decoder.layers[0](hidden, position_embeddings=angles, packed_batch=batch, attention_backend="none")
        output.backward(upstream)

    model.lora_matrices.start_accumulating()
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(traffic.launch, kernel)),
        mock.patch("raft_fast.model.attention.attend", _no_attention),
        mock.patch("raft_kernels.swiglu._is_interpreted", return_value=False),
        mock.patch("torch.cuda.device_of", lambda tensor: nullcontext()),
        mock.patch.object(Tensor, "is_cuda", True),  # where a float32 product takes its factors as they are
    ):
        with traffic:
            micro_batch()
        traffic.bytes = traffic.operators = 0
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor), traffic:
            micro_batch()
    activations = saved.keys() - {each.untyped_storage() for each in angles}
    saved_bytes = sum(storage.nbytes() for storage in activations)
    return LayerCounts(traffic.bytes / n_tokens, saved_bytes / n_tokens, traffic.operators)


def _print_layers(work: Workload) -> None:
    print("\n| Layer kernels | Frozen weights | kB moved for a token, counted | kB saved, counted | Operators |")
    print("| --- " * 5 + "|")
    cases: list[tuple[str, Quantize]] = [("stock", "none"), ("liger", "none"), ("triton", "none"), ("triton", "fp8")]
    for layers, quantize in cases:
        moved, saved, operators = count_layer(work, layers, quantize)
        form = "bf16" if quantize == "none" else "FP8"
        print(f"| {layers} | {form} | {moved / 1e3:,.0f} | {saved / 1e3:,.0f} | {operators} |")


def _print_steps(works: dict[str, Workload]) -> None:
    print("| Shape | Step | Tokens | TFLOP, counted | GB above the weights, counted |")
    print("| --- " * 5 + "|")
    for shape, work in works.items():
        for way in ("padded", "flat", "tree", "SFT"):
            n_tokens, flops, peak = count(work, way)
            print(f"| {shape} | {way} | {n_tokens} | {flops / 1e12:.3g} | {peak / 1e9:.3g} |", flush=True)
    _print_layers(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        family = save_family(options.size, Path(folder))
        stock = random_model(family, family.config, torch.bfloat16, torch.device("meta"))
        _print_steps({shape: workload(family, stock, SHAPES[shape], 1, Path(folder)) for shape in options.shapes})


if __name__ == "__main__":
    main()
