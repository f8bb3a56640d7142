"""The layers' kernels against the same formulas in float64, in values and gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from raft_kernels import swiglu as swiglu_kernels
from raft_kernels.frozen import PlainWeight
from raft_kernels.lora import Lora, join_projection, lora_linears
from raft_kernels.mlp import join_mlp, lora_mlp
from raft_kernels.rms_norm import rms_norm
from raft_kernels.rotary import rotate
from raft_kernels.swiglu import swiglu
from reference.loss import DEVICE, relative_error

# The interpreter cannot multiply bf16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32, scale=1.0, trains=True):
    return (torch.randn(shape) * scale).to(DEVICE, dtype).requires_grad_(trains)


def projection(outputs, inputs, rank, dtype, bias=True):
    """The adapter is float32, as in training."""
    frozen = random(outputs, inputs, dtype=dtype, scale=inputs**-0.5, trains=False)
    frozen_bias = random(outputs, dtype=dtype, trains=False) if bias else None
    return [frozen, frozen_bias, random(rank, inputs, scale=inputs**-0.5), random(outputs, rank, scale=0.3)]


def plain_linear(x, weight, bias, lora_a, lora_b):
    return F.linear(x, weight, bias) + x @ lora_a.T.to(x.dtype) @ lora_b.T.to(x.dtype)


def results(function, inputs):
    outputs = function(*inputs)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    leaves = [each for each in inputs if each is not None and each.requires_grad and each.numel()]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def assert_matches_float64(fused, plain, inputs):
    """In half precision, it errs at most twice as much as the plain formula does there."""
    exact = results(plain, [None if each is None else each.double() for each in inputs])
    for ours, eager, truth in zip(results(fused, inputs), results(plain, inputs), exact, strict=True):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        assert relative_error(ours, truth) < max(2e-6, 2 * relative_error(eager, truth))


def parts(matrices, n_joined=0):
    """The frozen weights and the adapters, from four matrices a layer. The first `n_joined` layers share a weight."""
    frozen = list(zip(matrices[0::4], matrices[1::4], strict=True))
    if n_joined:
        weights, biases = zip(*frozen[:n_joined], strict=True)
        frozen[:n_joined] = [(torch.cat(weights), None if biases[0] is None else torch.cat(biases))]
    weights = [PlainWeight(weight, bias, len(weight)) for weight, bias in frozen]
    return weights, list(map(Lora, matrices[2::4], matrices[3::4]))


def fused_mlp(x, *matrices, n_joined=0):
    weights, loras = parts(matrices, n_joined)
    return lora_mlp(x[0], join_mlp(weights, *loras, x.dtype))[None]


def fused_linears(x, *matrices, n_joined=0):
    return lora_linears(x, join_projection(*parts(matrices, n_joined), x.dtype))


def plain_mlp(x, *matrices):
    return plain_linear(F.silu(plain_linear(x, *matrices[:4])) * plain_linear(x, *matrices[4:8]), *matrices[8:])


def mlp_inputs(n_rows, width, ranks, dtype, bias=False):
    shapes = zip([(width, 24), (width, 24), (24, width)], ranks, strict=True)
    matrices = [matrix for shape, rank in shapes for matrix in projection(*shape, rank, dtype, bias)]
    return [random(1, n_rows, 24, dtype=dtype), *matrices]


@pytest.mark.parametrize(
    ("n_rows", "width", "ranks", "bias"),
    [
        (530, 650, (4, 4, 4), False),  # several spans each way, with ragged edges
        (1, 40, (3, 5, 7), True),
        (33, 40, (16, 16, 32), False),
        (33, 40, (0, 0, 8), True),
        (33, 40, (0, 8, 0), False),
        (33, 40, (8, 0, 0), False),
    ],
)
def test_the_mlp(dtype, n_rows, width, ranks, bias):
    assert_matches_float64(fused_mlp, plain_mlp, mlp_inputs(n_rows, width, ranks, dtype, bias))


@pytest.mark.parametrize("n_rows", [1, 270])
def test_the_mlp_with_gate_and_up_in_one_weight(dtype, n_rows):
    inputs = mlp_inputs(n_rows, 150, (4, 4, 4), dtype, bias=True)
    assert_matches_float64(partial(fused_mlp, n_joined=2), plain_mlp, inputs)


def test_the_mlp_in_the_blocks_that_a_gpu_takes(dtype, monkeypatch):
    """The interpreter otherwise takes larger ones."""
    monkeypatch.setattr(swiglu_kernels, "_is_interpreted", lambda: False)
    assert_matches_float64(fused_mlp, plain_mlp, mlp_inputs(70, 70 if dtype.itemsize == 2 else 20, (4, 4, 4), dtype))


def test_the_mlp_saves_gate_and_up_but_no_hidden_activation_and_sums_the_adapters_gradients_in_float32(dtype):
    inputs, saved = mlp_inputs(33, 40, (4, 4, 4), dtype), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        gradients = results(fused_mlp, inputs)[2:]
    assert [tensor.shape for tensor in saved].count((33, 40)) == 2
    assert all(each.dtype == torch.float32 and not torch.equal(each, each.half().float()) for each in gradients)


def test_swiglu_alone(dtype):
    inputs = [random(520, 300, dtype=dtype, scale=scale) for scale in (5.0, 1.0)]
    assert_matches_float64(swiglu, lambda gate, up: F.silu(gate) * up, inputs)


@pytest.mark.parametrize("ranks", [(4, 4, 4), (3, 0, 130), (0, 0, 0)])
def test_projections_that_share_an_input(dtype, ranks):
    matrices = [
        each for width, rank in zip((48, 8, 8), ranks, strict=True) for each in projection(width, 24, rank, dtype)
    ]

    def plain(x, *all):
        return [plain_linear(x, *all[start : start + 4]) for start in (0, 4, 8)]

    inputs = [random(2, 30, 24, dtype=dtype), *matrices]
    assert_matches_float64(fused_linears, plain, inputs)
    assert_matches_float64(partial(fused_linears, n_joined=3), lambda *all: torch.cat(plain(*all), -1), inputs)


def test_every_lora_product_has_rows_of_whole_16_bytes(dtype):
    inputs = [random(30, 24, dtype=dtype), *projection(48, 24, 3, dtype)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        results(fused_linears, inputs)
    products = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert {size for shapes in products for shape in shapes for size in shape} == {30, 24, 48, 16 // dtype.itemsize}


@pytest.mark.parametrize(("shape", "offset"), [((2, 5, 5000), 0.0), ((1, 70, 3, 48), 1.0)])
@pytest.mark.parametrize("has_update", [False, True])
def test_the_norm_and_its_residual_sum(dtype, shape, offset, has_update):
    def plain(stream, weight, update):
        stream = stream if update is None else stream + update
        return F.rms_norm(stream, shape[-1:], eps=0.01) * (weight + offset), stream

    inputs = [random(*shape, dtype=dtype), random(shape[-1], dtype=dtype), random(*shape, dtype=dtype)]
    inputs[2] = inputs[2] if has_update else None
    for outputs in (slice(2), slice(1)):
        assert_matches_float64(
            lambda stream, weight, update, used=outputs: rms_norm(stream, weight, 0.01, offset, update)[used],
            lambda *arguments, used=outputs: plain(*arguments)[used],
            inputs,
        )


@pytest.mark.parametrize("size", [16, 80])
def test_rope_on_slices_of_a_wider_product_and_on_other_layouts(dtype, size):
    def plain(query, key, cos, sin):
        return [
            x * cos[:, None] + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin[:, None]
            for x in (query, key)
        ]

    angles = random(50, size // 2, scale=3.0, trains=False).repeat(1, 2)
    states = [random(50, 9, size + 8, dtype=dtype)[:, 1:7, :size], random(2, 50, size, dtype=dtype).transpose(0, 1)]
    assert_matches_float64(rotate, plain, [*states, angles.cos().to(dtype), angles.sin().to(dtype)])
