"""The block shapes that the product kernels may use on each GPU, and the choice among them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench


class Blocks(NamedTuple):
    rows: int
    columns: int
    hidden: int
    warps: int
    stages: int


EPILOGUE_BLOCKS = Blocks(64, 64, 0, 4, 1)  # behind cuBLAS, where the kernels only read, exponentiate and write


class Card(NamedTuple):
    major: int  # of the compute capability
    l2_bytes: int


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter stands in for an H100
        return Card(9, 50 * 2**20)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.L2_cache_size)


def candidates(card: Card, dtype: torch.dtype) -> Sequence[Blocks]:
    """Returns the block shapes to time, the likeliest first. Each fits in shared memory and spills no register."""
    if dtype == torch.float32:
        return [Blocks(64, 64, 16, 8, 2)]
    if card.major == 9:  # Hopper
        # With the last shape two programs share a multiprocessor, so one multiplies while the other exponentiates.
        return [Blocks(128, 256, 64, 8, 3), Blocks(128, 256, 64, 8, 4), Blocks(64, 256, 32, 4, 5)]
    if card.major == 10:  # Blackwell
        return [Blocks(128, 256, 64, 8, 4), Blocks(128, 256, 64, 8, 3), Blocks(128, 128, 64, 8, 3)]
    # These fit the 99 kB of shared memory on consumer GPUs.
    return [Blocks(128, 256, 32, 8, 4), Blocks(128, 128, 64, 8, 3), Blocks(128, 64, 64, 4, 3)]


def fastest(choices: Sequence[Blocks], run: Callable[[Blocks], Sequence[Tensor]]) -> Blocks:
    """Returns the fastest of the shapes whose results equal the first's bit for bit, so no result depends on timing."""
    expected = run(choices[0])
    milliseconds = {}
    for blocks in choices:
        is_same = all(map(torch.equal, run(blocks), expected))
        if is_same:
            milliseconds[blocks] = do_bench(partial(run, blocks), return_mode="median")
    return min(milliseconds, key=milliseconds.__getitem__, default=choices[0])
