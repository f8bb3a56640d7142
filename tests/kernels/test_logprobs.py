"""Values and gradients of `token_logprobs`."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raft_kernels import token_logprobs
from reference.loss import DEVICE, naive_logprobs, relative_error
from tests.kernels.problems import (
    FLAT,
    PEAKED,
    assert_matches_float64,
    flat_and_peaked,
    outputs,
    problem,
    skip_what_the_interpreter_cannot_do,
)

# Two tiles each way, with few rows: the interpreter takes its time for each.
small_problem = partial(problem, rows=19)
assert_matches_in_small_tiles = partial(assert_matches_float64, scratch_bytes=1)


@settings(max_examples=15)
@given(
    rows=st.integers(3, 70),
    width=st.integers(2, 70),
    vocabulary=st.integers(20, 530),
    spread=st.sampled_from([0.1, 3.0, 20.0]),
    with_bias=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "logit_scale": st.sampled_from([1.0, 0.3]),
            "softcap": st.sampled_from([None, 15.0]),
            "skip_ignored": st.booleans(),
            "scratch_bytes": st.sampled_from([1, 100_000, 2**30]),
        }
    ),
)
def test_values_and_gradients_match_float64(backend, rows, width, vocabulary, spread, with_bias, options):
    hidden, weight, targets = problem(rows, width, vocabulary, spread)
    targets[::4] = -100
    bias = torch.randn(vocabulary, device=DEVICE) if with_bias else None
    assert_matches_float64(backend, hidden, weight, targets, bias, **options)


@pytest.mark.parametrize("spread", [FLAT, 3.0, PEAKED])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("master_dtype", [None, torch.float32], ids=["half weights", "autocast"])
def test_half_precision_errs_no_more_than_eager(backend, dtype, master_dtype, spread):
    skip_what_the_interpreter_cannot_do(backend, dtype)
    inputs = (*problem(spread=spread, dtype=master_dtype or dtype), torch.randn(301).to(DEVICE, master_dtype or dtype))
    exact = outputs(naive_logprobs, *inputs, dtype=torch.float64)
    with torch.autocast(DEVICE, dtype, enabled=master_dtype is not None):
        fused, eager = outputs(token_logprobs, *inputs, backend=backend), outputs(naive_logprobs, *inputs)
    for ours, theirs, truth in zip(fused, eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) <= relative_error(theirs, truth)


@flat_and_peaked
@pytest.mark.parametrize("miss", [1e-3, 1e-7])  # 1 - p
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nearly_certain_target_keeps_its_digits(backend, dtype, miss, spread):
    skip_what_the_interpreter_cannot_do(backend, dtype)
    hidden, weight, targets = small_problem(spread=spread, dtype=dtype)
    hidden[:, 0], weight[:, 0], weight[200] = 0, 0, torch.eye(24)[0]  # the first feature now sets token 200's logit
    hidden[:, 0] = (hidden.float() @ weight.float().T).logsumexp(1) - torch.tensor(miss).log()
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    assert_matches_in_small_tiles(backend, hidden, weight, targets.fill_(200), tolerance=tolerance)


@flat_and_peaked
@pytest.mark.parametrize("best", [0, 150, 300])
def test_a_target_hundreds_of_nats_below_the_best_logit(backend, best, spread):
    hidden, weight, targets = small_problem(spread=spread)
    bias = torch.zeros(len(weight), device=DEVICE)
    bias[best] = 400.0
    assert_matches_in_small_tiles(backend, hidden, weight, targets, bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("vocabulary", "scratch_bytes"), [(1100, 1), (16_500, 2**30)], ids=["tiles", "one wide tile"])
def test_logits_that_rise_along_the_vocabulary_keep_moving_the_shift(backend, dtype, vocabulary, scratch_bytes):
    inputs = *problem(rows=3, vocabulary=vocabulary, dtype=dtype), torch.linspace(0, 60, vocabulary).to(DEVICE, dtype)
    assert_matches_float64(backend, *inputs, scratch_bytes=scratch_bytes, tolerance=max(2e-5, torch.finfo(dtype).eps))


@flat_and_peaked
def test_the_unfilled_end_of_the_last_tile_adds_nothing(backend, spread):
    hidden, weight, targets = small_problem(vocabulary=257, spread=spread)
    assert_matches_in_small_tiles(backend, hidden, weight, targets, torch.full((257,), -120.0, device=DEVICE))


@flat_and_peaked
def test_a_logit_scale_and_a_soft_cap_are_honoured(backend, spread):
    assert_matches_in_small_tiles(backend, *small_problem(spread=spread), logit_scale=2.5, softcap=5.0)


def test_tokens_banned_by_an_infinite_bias(backend):
    hidden, weight, targets = small_problem()
    bias = torch.zeros(len(weight), device=DEVICE)
    bias[:270] = -torch.inf
    assert_matches_in_small_tiles(backend, hidden, weight, targets.clamp(min=270), bias)


@flat_and_peaked
@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("case", ["all ignored", "no rows", "no rivals"])
def test_nothing_to_learn_gives_exact_zeros(backend, case, skip_ignored, spread):
    hidden, weight, targets = problem(0 if case == "no rows" else 5, 24, 1 if case == "no rivals" else 30, spread)
    if case == "all ignored":
        targets.fill_(-100)
    for result in outputs(token_logprobs, hidden, weight, targets, skip_ignored=skip_ignored, backend=backend):
        assert torch.equal(result, torch.zeros_like(result))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_in_its_own_row_alone_unless_that_is_ignored(backend):
    hidden, weight, targets = problem(rows=4)
    hidden[1:3, 0], targets[2] = torch.nan, -100
    values, gradient, _ = outputs(token_logprobs, hidden, weight, targets, skip_ignored=False, backend=backend)
    assert values.isnan().tolist() == gradient.isnan().any(1).tolist() == [False, True, False, False]


def test_a_token_of_the_vocabulary_can_be_the_ignored_one(backend):
    hidden, weight, targets = problem(rows=20, vocabulary=3)
    actual = outputs(token_logprobs, hidden, weight, targets.int(), ignore_index=1, backend=backend)
    expected = outputs(naive_logprobs, hidden, weight, targets.masked_fill(targets == 1, -100))
    assert max(map(relative_error, actual, expected)) < 2e-5


@flat_and_peaked
def test_a_non_contiguous_slice_gets_its_gradient_twice_with_retain_graph(backend, spread):
    hidden, weight, targets = problem(spread=spread)
    gradients = []
    for function, options in ((token_logprobs, {"backend": backend}), (naive_logprobs, {})):
        leaves = hidden.view(7, 10, -1).clone().requires_grad_(), weight.T.contiguous().requires_grad_()
        loss = function(leaves[0][:, :-1], leaves[1].T, targets.view(7, 10)[:, 1:], **options).sum()
        (loss * 3).backward(retain_graph=True)
        loss.backward()
        gradients.append([leaf.grad for leaf in leaves])
    assert max(map(relative_error, *gradients)) < 2e-5


@flat_and_peaked
def test_a_tied_head_sums_both_gradients(backend, spread):
    _, weight, targets = problem()
    gradients = []
    for function, options in ((token_logprobs, {"backend": backend}), (naive_logprobs, {})):
        leaf = weight.clone().requires_grad_()
        function(leaf[targets.roll(1)] * spread * 24**0.5, leaf, targets, **options).sum().backward()
        gradients.append(leaf.grad)
    assert relative_error(*gradients) < 2e-5


def test_the_bias_alone_can_be_trained(backend):
    gradients = []
    for function, options in ((token_logprobs, {"backend": backend}), (naive_logprobs, {})):
        bias = torch.zeros(301, device=DEVICE, requires_grad=True)
        function(*problem(), bias=bias, **options).sum().backward()
        gradients.append(bias.grad)
    assert relative_error(*gradients) < 2e-5


@flat_and_peaked
@pytest.mark.slow
def test_a_trained_head_is_accumulated_in_float32(backend, spread):
    hidden, weight, targets = problem(rows=1, vocabulary=30, spread=spread, dtype=torch.float16)
    leaf = weight.clone().requires_grad_()
    many = hidden.expand(1500, -1), leaf, targets.expand(1500)
    token_logprobs(*many, scratch_bytes=1, backend=backend).mean().backward()  # 94 tiles
    exact = weight.double().requires_grad_()
    naive_logprobs(hidden.double(), exact, targets).sum().backward()
    assert relative_error(leaf.grad, exact.grad) < torch.finfo(torch.float16).eps


def test_float16_keeps_the_head_gradient_of_a_row_with_a_small_weight(backend):
    """A trace's tokens weigh beta / length, some 200,000 times less than the answer's."""
    hidden, weight, targets = problem(rows=2, spread=FLAT, dtype=torch.float16)
    hidden[0, 12:], hidden[1, :12] = 0, 0
    gradients = []
    for function, dtype in ((token_logprobs, torch.float16), (naive_logprobs, torch.float64)):
        leaf, options = weight.to(dtype, copy=True).requires_grad_(), {"backend": backend}
        values = function(hidden.to(dtype), leaf, targets, **(options if function is token_logprobs else {}))
        values.backward(values.new_tensor([1e5, 0.5]))
        gradients.append(leaf.grad[:, 12:])
    assert relative_error(*gradients) < torch.finfo(torch.float16).eps


def test_without_gradients_the_values_are_the_same(backend):
    hidden, weight, targets = problem()
    with_gradient = token_logprobs(hidden.clone().requires_grad_(), weight, targets, backend=backend)
    assert torch.equal(token_logprobs(hidden, weight, targets, backend=backend), with_gradient)
