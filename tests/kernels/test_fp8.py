"""FP8's kernels and products against E4M3's grid in float64."""

import pytest
import torch
import torch.nn.functional as F

from raft_kernels import fp8, fp8_triton
from raft_kernels.frozen import FP8Weight
from raft_kernels.lora import Lora, join_projection, lora_linears
from raft_kernels.mlp import join_mlp, lora_mlp
from raft_kernels.rms_norm import rms_norm
from reference.fp8 import GRID, Product, rounded
from reference.loss import DEVICE, relative_error
from tests.kernels.test_layers import random, results

ON_GPU = torch.device(DEVICE).type == "cuda"
if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
    pytest.skip("this GPU has no FP8", allow_module_level=True)

ROUNDS_TWICE = ON_GPU and torch.cuda.get_device_capability() == (8, 9)  # Triton on Ada goes through float16
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
QUANTIZERS = pytest.mark.parametrize("quantize", [fp8.quantize_rows, fp8_triton.quantize_rows], ids=["torch", "triton"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def value_of(rows):
    return rows.values.double() * rows.scales.double()


def assert_nearest(rows, x):
    """Near a tie, float32's division may choose the other neighbour, which is then as near."""
    x = x.double()
    assert rows.values.is_contiguous() and rows.scales.shape == (len(x), 1) and (rows.scales > 0).all()
    near = 2**-8 if ROUNDS_TWICE else 1e-6
    assert ((value_of(rows) - x).abs() <= (rounded(x) - x).abs() + near * x.abs()).all()


@QUANTIZERS
def test_every_value_every_tie_and_their_neighbours_round_to_the_nearest_even(quantize):
    """126 rounds up to a power of two, which the interpreter's own cast would halve."""
    ties = (GRID[1:] + GRID[:-1]) / 2
    row = torch.cat([GRID, ties, ties * 0.999, ties * 1.001, torch.tensor([126.0])])
    x = torch.stack([row, -row / 1024]).float().to(DEVICE)
    assert_nearest(quantize(x), x)
    assert ROUNDS_TWICE or torch.equal(value_of(quantize(x)), rounded(x))


@QUANTIZERS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (70, 48), (20, 9000)])
def test_rows_of_any_size_keep_their_precision(quantize, dtype, shape):
    exponents = (3, -5) if dtype == torch.float16 else (30, -25)
    x = (torch.randn(shape) * torch.logspace(*exponents, shape[0])[:, None]).to(DEVICE, dtype)
    x[1::7] = 0
    assert_nearest(quantize(x), x)


@QUANTIZERS
def test_an_overflow_stays_visible_to_the_loss_scale(quantize):
    x = torch.ones(2, 16, device=DEVICE)
    x[0, 3] = torch.inf
    assert value_of(quantize(x)).isfinite().all(1).tolist() == [False, True]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_writes_its_output_in_fp8_too(dtype):
    stream, update, weight = random(70, 80, dtype=dtype), random(70, 80, dtype=dtype), random(80, dtype=dtype)
    normed = rms_norm(stream, weight, 0.01, update=update, with_fp8=True)
    assert torch.equal(normed.output, rms_norm(stream, weight, 0.01, update=update).output)
    assert_nearest(normed.fp8, normed.output.detach())


# A GPU multiplies FP8 only for bf16, whose rounding moves some values to another FP8 number.
PRODUCTS = pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param(torch.bfloat16, 3e-2, marks=pytest.mark.gpu), *([] if ON_GPU else [(torch.float32, 2e-6)])],
)


def layer(outputs, inputs, dtype):
    """Our weight, the plain formula, and the adapter's matrices."""
    matrix = random(outputs, inputs, dtype=dtype, scale=inputs**-0.5, trains=False)
    bias = random(outputs, dtype=dtype, trains=False)
    weight = FP8Weight.of(matrix, bias)
    weight.quantize_rows = fp8_triton.quantize_rows

    def plain(x, a, b, dropped=None):
        return Product.apply(x, rounded(matrix, (0, 1))) + bias + (x if dropped is None else dropped) @ a.T @ b.T

    return weight, plain, [random(4, inputs, scale=inputs**-0.5), random(outputs, 4, scale=0.3)]


def assert_matches_emulation(fused, plain, inputs, tolerance):
    exact = results(plain, [each.double() for each in inputs])
    assert max(map(relative_error, results(fused, inputs), exact)) < tolerance


@PRODUCTS
@pytest.mark.parametrize("with_dropout", [False, True])
def test_a_projection_with_lora(dtype, tolerance, with_dropout):
    weight, plain, lora = layer(48, 32, dtype)

    def fused(x, a, b, dropped=None):
        return lora_linears(x, join_projection([weight], [Lora(a, b)], dtype), dropped)

    inputs = [random(30, 32, dtype=dtype), *lora, *[random(30, 32, dtype=dtype)] * with_dropout]
    assert_matches_emulation(fused, plain, inputs, tolerance)


@PRODUCTS
def test_the_mlp(dtype, tolerance):
    (both, plain_both, both_lora), (down, plain_down, down_lora) = layer(96, 32, dtype), layer(32, 48, dtype)

    def fused(x, a, b, down_a, down_b):
        loras = Lora(a, b[:48]), Lora(a, b[48:]), Lora(down_a, down_b)
        return lora_mlp(x, join_mlp([both, down], *loras, dtype))

    def plain(x, a, b, down_a, down_b):
        gate, up = plain_both(x, a, b).chunk(2, 1)
        return plain_down(F.silu(gate) * up, down_a, down_b)

    assert_matches_emulation(fused, plain, [random(30, 32, dtype=dtype), *both_lora, *down_lora], tolerance)


@PRODUCTS
def test_the_transpose_is_kept_only_on_request_and_changes_nothing(dtype, tolerance):
    weight, grad = layer(48, 32, dtype)[0], random(5, 48, dtype=dtype, trains=False)
    first = weight.backward(grad)
    assert weight._transpose is None
    weight.keep_transpose(True)
    assert torch.equal(weight.backward(grad), first)
    kept = weight._transpose
    assert torch.equal(weight.backward(grad), first) and kept is not None and weight._transpose is kept
    weight.keep_transpose(False)
    assert weight._transpose is None
