import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from raft_kernels import token_logprobs
from tests.naive import DEVICE, naive_logprobs, relative_error


def problem(rows=90, width=24, vocabulary=301, spread=3.0, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    hidden = torch.randn(rows, width) * spread
    weight = torch.randn(vocabulary, width) / width**0.5
    return hidden.to(DEVICE, dtype), weight.to(DEVICE, dtype), torch.randint(vocabulary, (rows,)).to(DEVICE)


def outputs(function, hidden, weight, targets, bias=None, dtype=None, **options):
    """Values, then the gradients of hidden, weight and bias under a different upstream gradient for each token."""
    leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in (hidden, weight, bias) if t is not None]
    values = function(leaves[0], leaves[1], targets, bias=leaves[2] if bias is not None else None, **options)
    upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).to(values)
    return [values, *torch.autograd.grad(values, leaves, upstream)]


def assert_matches_float64(backend, *inputs, tolerance=2e-5, **options):
    actual = outputs(token_logprobs, *inputs, backend=backend, **options)
    expected = outputs(naive_logprobs, *inputs, dtype=torch.float64, **options)
    assert actual[0].dtype == torch.float32
    for fused, plain in zip(actual, expected, strict=True):
        assert relative_error(fused, plain) < tolerance


@given(
    rows=st.integers(3, 100),
    width=st.integers(2, 40),
    vocabulary=st.integers(20, 330),
    spread=st.sampled_from([0.1, 3.0, 20.0]),
    with_bias=st.booleans(),
    logit_scale=st.sampled_from([1.0, 0.3]),
    softcap=st.sampled_from([None, 15.0]),
)
def test_values_and_gradients_match_float64(backend, rows, width, vocabulary, spread, with_bias, logit_scale, softcap):
    hidden, weight, targets = problem(rows, width, vocabulary, spread)
    targets[::4] = -100
    bias = torch.randn(vocabulary, device=DEVICE) if with_bias else None
    assert_matches_float64(backend, hidden, weight, targets, bias, logit_scale=logit_scale, softcap=softcap)


@pytest.mark.parametrize("spread", [0.1, 3.0, 20.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_errs_at_most_twice_as_much_as_eager(backend, dtype, spread):
    if backend == "triton" and dtype == torch.bfloat16 and DEVICE == "cpu":
        pytest.skip("Triton's interpreter cannot multiply bf16")
    inputs = problem(spread=spread, dtype=dtype)
    exact = outputs(naive_logprobs, *inputs, dtype=torch.float64)
    fused, eager = outputs(token_logprobs, *inputs, backend=backend), outputs(naive_logprobs, *inputs)
    for ours, theirs, truth in zip(fused, eager, exact, strict=True):
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)


@pytest.mark.parametrize("lead", [12.6, 22.0])  # p = 0.999 and 1 - 1e-7
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nearly_certain_target_keeps_its_digits(backend, dtype, lead):
    if backend == "triton" and dtype == torch.bfloat16 and DEVICE == "cpu":
        pytest.skip("Triton's interpreter cannot multiply bf16")
    hidden, weight, targets = problem(spread=0.1, dtype=dtype)
    bias = torch.zeros(len(weight), device=DEVICE, dtype=dtype)
    bias[200] = lead
    assert_matches_float64(
        backend, hidden, weight, targets.fill_(200), bias, tolerance=max(2e-5, torch.finfo(dtype).eps)
    )


@pytest.mark.parametrize("best", [0, 150, 300])
def test_a_target_hundreds_of_nats_below_the_best_logit(backend, best):
    hidden, weight, targets = problem()
    bias = torch.zeros(len(weight), device=DEVICE)
    bias[best] = 400.0
    assert_matches_float64(backend, hidden, weight, targets, bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_logits_that_rise_along_the_vocabulary_move_the_shift_in_every_tile(backend, dtype):
    hidden, weight, targets = problem(vocabulary=600, dtype=dtype)
    bias = torch.linspace(0, 40, 600, device=DEVICE, dtype=dtype)
    assert_matches_float64(backend, hidden, weight, targets, bias, tolerance=max(2e-5, torch.finfo(dtype).eps))


def test_the_unfilled_end_of_the_last_tile_adds_nothing(backend):
    hidden, weight, targets = problem(vocabulary=145)
    assert_matches_float64(backend, hidden, weight, targets, torch.full((145,), -120.0, device=DEVICE))


def test_tokens_banned_by_an_infinite_bias(backend):
    hidden, weight, targets = problem()
    bias = torch.zeros(len(weight), device=DEVICE)
    bias[:200] = -torch.inf
    assert_matches_float64(backend, hidden, weight, targets.clamp(min=200), bias)


@pytest.mark.parametrize("case", ["all ignored", "no rows", "no rivals"])
def test_nothing_to_learn_gives_exact_zeros(backend, case):
    hidden, weight, targets = problem(rows=0 if case == "no rows" else 5, vocabulary=1 if case == "no rivals" else 30)
    if case == "all ignored":
        targets.fill_(-100)
    for result in outputs(token_logprobs, hidden, weight, targets, backend=backend):
        assert torch.equal(result, torch.zeros_like(result))


def test_a_non_contiguous_slice_gets_its_gradient_twice_with_retain_graph(backend):
    hidden, weight, targets = problem()
    targets = targets.view(9, 10)[:, 1:]
    gradients = []
    for function, options in ((token_logprobs, {"backend": backend}), (naive_logprobs, {})):
        leaf = hidden.view(9, 10, -1).clone().requires_grad_()
        loss = function(leaf[:, :-1], weight, targets, **options).sum()
        (loss * 3).backward(retain_graph=True)
        loss.backward()
        gradients.append(leaf.grad)
    assert relative_error(*gradients) < 2e-5


def test_a_tied_head_sums_both_gradients(backend):
    _, weight, targets = problem()
    gradients = []
    for function, options in ((token_logprobs, {"backend": backend}), (naive_logprobs, {})):
        leaf = weight.clone().requires_grad_()
        function(leaf[targets.roll(1)], leaf, targets, **options).sum().backward()
        gradients.append(leaf.grad)
    assert relative_error(*gradients) < 2e-5


def test_a_trained_head_is_accumulated_in_float32(backend):
    hidden, weight, targets = problem(rows=1, vocabulary=30, dtype=torch.float16)
    leaf = weight.clone().requires_grad_()
    token_logprobs(hidden.expand(4000, -1), leaf, targets.expand(4000), backend=backend).mean().backward()
    exact = weight.double().requires_grad_()
    naive_logprobs(hidden.double(), exact, targets).sum().backward()
    assert relative_error(leaf.grad, exact.grad) < torch.finfo(torch.float16).eps


def test_without_gradients_the_values_are_the_same(backend):
    hidden, weight, targets = problem()
    with_gradient = token_logprobs(hidden.clone().requires_grad_(), weight, targets, backend=backend)
    assert torch.allclose(token_logprobs(hidden, weight, targets, backend=backend), with_gradient, rtol=1e-6)


def test_autocast_multiplies_in_its_dtype_and_returns_float32(backend):
    hidden, weight, targets = problem()
    with torch.autocast(DEVICE, torch.float16):
        values = token_logprobs(hidden, weight, targets, backend=backend)
    assert torch.equal(values, token_logprobs(hidden.half(), weight.half(), targets, backend=backend))


@pytest.mark.parametrize(("with_gradient", "products"), [(True, 2), (False, 1)])
def test_a_frozen_head_takes_two_products_and_never_holds_full_logits(with_gradient, products):
    hidden, weight, targets = problem(rows=100, width=8, vocabulary=1000)
    hidden, weight, targets = hidden.cpu().requires_grad_(with_gradient), weight.cpu(), targets.cpu()
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        values = token_logprobs(hidden, weight, targets)
        if with_gradient:
            values.sum().backward()
    assert counter.get_total_flops() == products * 2 * 100 * 8 * 1000
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        token_logprobs(hidden, weight, targets)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 80 * 144 * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, 5])}, r"targets must lie in \[0, 5\)"),
        ({"targets": torch.tensor([0, -1])}, r"targets must lie in \[0, 5\)"),
        ({"targets": torch.zeros(2)}, "targets must be int"),
        ({"targets": torch.tensor([0])}, r"targets must be \[2\]"),
        ({"weight": torch.zeros(0)}, "If it is sharded"),
        ({"weight": torch.zeros(5, 4)}, r"hidden must be \[..., 4\]"),
        ({"weight": torch.zeros(5, 3).half()}, "weight is torch.float16"),
        ({"weight": torch.zeros(5, 3, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(4)}, r"bias must be \[5\]"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {"hidden": torch.zeros(2, 3), "weight": torch.zeros(5, 3), "targets": torch.tensor([0, 1])}
    with pytest.raises((ValueError, TypeError), match=message):
        token_logprobs(**arguments | change)


def test_the_library_runs_without_triton_transformers_or_deepspeed(request):
    program = (
        "import sys; sys.modules.update(triton=None, transformers=None, deepspeed=None)\n"
        "import torch, raft_kernels\n"
        "print(raft_kernels.token_logprobs(torch.zeros(3), torch.zeros(4, 3), torch.tensor(1)).exp().item())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=request.config.rootpath / "kernels", capture_output=True, text=True
    )
    assert float(result.stdout or "nan") == pytest.approx(0.25), result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width", "vocabulary"), [(14_200, 64, 152_064), (64, 8192, 263_000)])
def test_more_than_two_billion_elements(rows, width, vocabulary, monkeypatch):
    """One tile covers the whole head, so the kernels' own offsets pass 2^31: in the tile, then in the weight."""
    monkeypatch.setattr("raft_kernels.head.TILE_SHAPES", {"cuda": (rows, vocabulary)})
    hidden = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16).requires_grad_()
    weight = torch.randn(vocabulary, width, device="cuda", dtype=torch.bfloat16).mul_(2 / width**0.5)
    targets = torch.randint(vocabulary - 100, vocabulary, (rows,), device="cuda")
    values = token_logprobs(hidden, weight, targets)
    values.sum().backward()
    last = hidden[-16:].detach().float().requires_grad_()
    expected = naive_logprobs(last, weight.float(), targets[-16:])
    expected.sum().backward()
    assert relative_error(values[-16:], expected) < 1e-4
    assert relative_error(hidden.grad[-16:], last.grad) < torch.finfo(torch.bfloat16).eps
