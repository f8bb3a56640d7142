"""Compiles every kernel launch of the loss for one GPU architecture, with no GPU, and prints a JSON line for each.

It is a program of its own because the interpreter, once switched on, replaces the compiler for the whole process.
The launches are the package's own: only the driver is replaced, and each kernel is built but not started.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from raft_kernels import head, sequences_triton
from raft_kernels.tile import Tile


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": kernel.name,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)", kernel.asm["ptx"]))),
    }


def main(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    built = []
    JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: built.append(kernel.warmup(*arguments, grid=grid, **options))
    )

    def report(case):
        for kernel in dict.fromkeys(built):
            print(json.dumps({"case": case} | describe(kernel)))
        built.clear()

    cases = [
        ("bfloat16", torch.bfloat16, 3584, 256, None),
        ("float16, ragged, with bias and cap", torch.float16, 200, 131, 30.0),
        ("float32", torch.float32, 576, 256, None),
    ]
    for case, dtype, width, vocabulary, softcap in cases:
        hidden, weight = torch.zeros(5, width, dtype=dtype), torch.zeros(vocabulary, width, dtype=dtype)
        bias = None if softcap is None else torch.zeros(vocabulary, dtype=dtype)
        tile = Tile(hidden, weight, bias, torch.zeros(5, dtype=torch.long), 1.0, softcap)
        head.head_forward(tile, "triton", with_hidden_gradient=True)
        head.head_forward(tile, "triton", with_hidden_gradient=False)
        head.head_backward(tile, "triton", torch.zeros(5), torch.zeros(5))
        report(case)
    for log_odds in (True, False):
        logprobs, scored = torch.zeros(6, requires_grad=True), torch.ones(6, dtype=torch.bool)
        sequences_triton.example_terms(logprobs, scored, torch.arange(0, 7, 2), log_odds)[0].sum().backward()
    report("sequences")


if __name__ == "__main__":
    main(int(sys.argv[1]))
