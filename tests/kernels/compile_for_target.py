"""Compiles every kernel that can be launched on one GPU, with no GPU, and prints what was built as JSON.

    python tests/kernels/compile_for_target.py 90 [DTYPE ...]

It needs a process of its own because the interpreter, once switched on, replaces the compiler for the whole process.
The launches are the package's own: only the driver and the clock are replaced, and kernels are built but not started.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from raft_kernels import backends, raft_loss, tile_triton, tuning
from raft_kernels.fp8_triton import quantize_rows
from raft_kernels.frozen import PlainWeight
from raft_kernels.lora import Lora
from raft_kernels.mlp import join_mlp, lora_mlp
from raft_kernels.rms_norm import rms_norm
from raft_kernels.rotary import rotate
from raft_kernels.swiglu import swiglu

HIDDEN, MLP, HEADS, HEAD = 3584, 18_944, 28, 128
# Padded, the three adapters then have 16, 32 and 64. float16 has the blocks of bf16, and float32 one shape for all.
RANKS = {torch.bfloat16: (4, 8, 16), torch.float16: (4,), torch.float32: (16,)}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)", ptx))),
        "copy_bytes": sorted({int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared.*\], (\w+)", ptx)}),
        "casts_to_fp8": "e4m3x2" in ptx,
        "has_wide_loads": bool(re.search(r"ld\.global[.\w:]*\.v(4\.[bf]32|2\.b64)", ptx)),
    }


def run_loss(dtype, n_rows=6, vocabulary=256, reward="log_odds", trained=True, misaligned=False, **options):
    hidden = torch.zeros(n_rows, HIDDEN, dtype=dtype, requires_grad=trained)
    weight = torch.zeros(vocabulary * HIDDEN + misaligned, dtype=dtype, requires_grad=trained)
    weight = weight[misaligned:].view(vocabulary, HIDDEN)
    targets, cu_seqlens = torch.zeros(n_rows, dtype=torch.long), torch.tensor([0, 0, 1, n_rows])
    output = raft_loss(hidden, weight, targets, cu_seqlens, reward=reward, **{"backend": "triton"} | options)
    if trained:
        (output.loss + output.sft_loss).backward()  # which recomputes the tiles


def tensor(dtype, *shape, trains=True):
    """On the meta device, which spares a CPU the frozen products."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)


def run_mlp(x, rank, is_joined=False):
    shapes = [(MLP, HIDDEN), (MLP, HIDDEN), (HIDDEN, MLP)]
    loras = [Lora(tensor(x.dtype, rank, inputs), tensor(x.dtype, outputs, rank)) for outputs, inputs in shapes]
    shapes = [(2 * MLP, HIDDEN), (HIDDEN, MLP)] if is_joined else shapes
    weights = [PlainWeight(tensor(x.dtype, *shape, trains=False), None, shape[0]) for shape in shapes]
    return lora_mlp(x, join_mlp(weights, *loras, x.dtype))


def run_layers(dtype, ranks, n_rows=3):
    stream, heads = tensor(dtype, n_rows, HIDDEN), tensor(dtype, n_rows, HEADS, HEAD)
    weight, angles = tensor(dtype, HIDDEN, trains=False), tensor(dtype, n_rows, HEAD, trains=False)
    outputs = [
        *(run_mlp(stream, rank) for rank in ranks),
        swiglu(tensor(dtype, n_rows, MLP), tensor(dtype, n_rows, MLP)),
        *rms_norm(stream, weight, 1e-6, update=stream)[:2],
        rms_norm(heads, weight[:HEAD], 1e-6).output,
        *rotate(heads, heads, angles, angles),
    ]
    sum(output.sum() for output in outputs).backward()


def run_fp8_layers(n_rows=3):
    """What a layer launches only in FP8: the quantising kernels, and the others on slices of joined products."""
    dtype = torch.bfloat16
    stream, weight = tensor(dtype, n_rows, HIDDEN), tensor(dtype, HIDDEN, trains=False)
    for update in (None, stream):
        rms_norm(stream, weight, 1e-6, update=update, with_fp8=True)
    for width in (HIDDEN, (HEADS + 8) * HEAD, MLP, 2 * MLP):
        quantize_rows(tensor(dtype, n_rows, width))
    heads, angles = tensor(dtype, n_rows, HEADS + 8, HEAD), tensor(dtype, n_rows, HEAD, trains=False)
    rotate(heads[:, :HEADS], heads[:, HEADS : HEADS + 4], angles, angles)
    run_mlp(stream, 4, is_joined=True).sum().backward()


def compile_all(architecture, dtypes):
    """Returns the report. One process can call this for one architecture after another."""
    tile_triton.tuned_blocks.cache_clear()
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps a target and its kernels for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    launched = []
    JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: launched.append(kernel.warmup(*arguments, grid=grid, **options))
    )
    card = tuning.Card(architecture // 10, 50 * 2**20)
    backends.why_no_triton, tuning.card_of = (lambda device, may_interpret=False: None), (lambda device: card)
    tuning.do_bench, tile_triton.TUNING_TILE = mock.Mock(return_value=1.0), (16, 256)

    builds = {}

    def record(dtype, kind):
        for kernel in set(launched) - set(builds):
            builds[kernel] = {"dtype": str(dtype), "kind": kind} | describe(kernel)

    for dtype in dtypes:
        for blocks, reward in itertools.product(tuning.candidates(card, dtype), ("log_odds", "mean_logprob")):
            with mock.patch.object(tile_triton, "tuned_blocks", return_value=blocks):
                run_loss(dtype, reward=reward)
            record(dtype, f"triton, {blocks}")
        run_loss(dtype, backend="cublas")
        record(dtype, "cublas")
        for rank in RANKS[dtype]:
            run_layers(dtype, [rank])
            record(dtype, f"layers, rank {rank}")

    has_fp8 = architecture >= 89
    if has_fp8:
        run_fp8_layers()
        record(torch.bfloat16, "fp8")

    with mock.patch.object(torch, "equal", return_value=True):  # no kernel has written the results that tuning compares
        run_loss(torch.bfloat16)
    first_timings = tuning.do_bench.call_count
    for n_rows, vocabulary in ((1, 1), (16, 257), (17, 4096), (300, 1000)):
        bias = torch.zeros(vocabulary + 1)[1:]
        run_loss(torch.bfloat16, n_rows, vocabulary, trained=False)
        run_loss(torch.bfloat16, n_rows, vocabulary, misaligned=True, scratch_bytes=2**23)
        run_loss(torch.bfloat16, n_rows, vocabulary, bias=bias, logit_scale=0.5, softcap=30)
        run_loss(torch.bfloat16, n_rows, vocabulary, bias=bias, backend="cublas")
        run_layers(torch.bfloat16, [1, 5], n_rows)
        if has_fp8:
            run_fp8_layers(n_rows)
    return {
        "builds": list(builds.values()),
        "first_timings": first_timings,
        "later_timings": tuning.do_bench.call_count - first_timings,
        "later_builds": [kernel.name for kernel in set(launched) - set(builds)],
    }


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]), [getattr(torch, name) for name in sys.argv[2:]] or list(RANKS))))
