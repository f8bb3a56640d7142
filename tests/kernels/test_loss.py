import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from raft_kernels import FusedLinearRAFTLoss, raft_loss
from reference.loss import DEVICE, naive_logprobs, naive_terms, relative_error
from tests.kernels.problems import FLAT, PEAKED, flat_and_peaked


def packed(lengths, spread=2.0):
    torch.manual_seed(0)
    hidden = (torch.randn(sum(lengths), 16) * spread).to(DEVICE).requires_grad_()
    weight = (torch.randn(50, 16) / 4).to(DEVICE).requires_grad_()
    targets = torch.randint(50, (sum(lengths),)).to(DEVICE)
    return hidden, weight, targets, torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def naive_examples(hidden, weight, targets, lengths, reward="log_odds", bias=None):
    logprobs = naive_logprobs(hidden.double(), weight.double(), targets, bias).split(lengths)
    kept = [values[ids != -100] for values, ids in zip(logprobs, targets.split(lengths), strict=True)]
    terms = [naive_terms(*kept[start : start + 3], reward) for start in range(0, len(kept), 3)]
    return torch.stack([sft for sft, _ in terms]), torch.stack([reasoning for _, reasoning in terms]), kept


def assert_same_gradients(loss, expected, leaves, tolerance=2e-5):
    actual = torch.autograd.grad(loss, leaves, retain_graph=True)
    for fused, plain in zip(actual, torch.autograd.grad(expected, leaves, retain_graph=True), strict=True):
        assert relative_error(fused, plain) < tolerance


example_lengths = st.tuples(st.integers(2, 9), *[st.sampled_from([0, 1, 7, 30])] * 2)


@settings(max_examples=8)
@given(
    examples=st.lists(example_lengths, max_size=3),
    beta=st.sampled_from([1e-3, 2.0]),
    reward=st.sampled_from(["log_odds", "mean_logprob"]),
    spread=st.sampled_from([FLAT, 2.0, PEAKED]),
)
@example(examples=[(3, 270, 5)], beta=2.0, reward="log_odds", spread=2.0)  # longer than the kernels' block of tokens
def test_the_loss_is_equation_10(backend, examples, beta, reward, spread):
    lengths = [3, 9, 5] + [length for three in examples for length in three]
    hidden, weight, targets, cu_seqlens = packed(lengths, spread)
    targets[::5] = -100
    output = raft_loss(hidden, weight, targets, cu_seqlens, beta=beta, reward=reward, backend=backend)
    sft, reasoning, kept = naive_examples(hidden, weight, targets, lengths, reward)

    assert relative_error(output.loss, (sft + beta * reasoning).mean()) < 1e-5
    assert relative_error(output.sft_losses, sft) < 1e-5
    assert relative_error(output.reasoning_losses, reasoning) < 1e-5
    assert output.lengths.flatten().tolist() == [len(values) for values in kept]
    pairs = list(zip(kept[1::3], kept[2::3], strict=True))
    assert output.prefers_positive.tolist() == [bool(right.mean() > wrong.mean()) for right, wrong in pairs]
    assert_same_gradients(output.loss, (sft + beta * reasoning).mean(), [hidden, weight])
    assert_same_gradients(output.reasoning_loss, reasoning.mean(), [hidden, weight])  # beta would hide its errors


@pytest.mark.parametrize("lead", [3.0, 6.0, 18.0])
@pytest.mark.parametrize("confident", [1, 2])
def test_log_odds_keep_their_digits_as_a_trace_nears_certainty(backend, confident, lead):
    hidden, weight, targets, cu_seqlens = packed([4, 4, 4], spread=0.2)
    targets.fill_(1)[4 * confident : 4 * confident + 4] = 0
    bias = torch.zeros(50, device=DEVICE)
    bias[:2] = torch.tensor([lead, 1.0])
    output = raft_loss(hidden, weight, targets, cu_seqlens, bias=bias, backend=backend)
    _, reasoning, _ = naive_examples(hidden, weight, targets, [4, 4, 4], bias=bias.double())
    assert relative_error(output.reasoning_loss, reasoning) < 1e-4
    assert_same_gradients(output.reasoning_loss, reasoning.mean(), [hidden, weight], tolerance=1e-4)


@flat_and_peaked
@pytest.mark.parametrize("lead", [45.0, 300.0])
@pytest.mark.parametrize("certain", [slice(4, 8), slice(8, 12), slice(4, 12)])
def test_a_mean_log_probability_of_zero_stays_finite(backend, certain, lead, spread):
    hidden, weight, targets, cu_seqlens = packed([4, 4, 4], spread)
    targets.fill_(1)[certain] = 0
    bias = torch.zeros(50, device=DEVICE)
    bias[0] = lead
    loss = raft_loss(hidden, weight, targets, cu_seqlens, beta=1.0, bias=bias, backend=backend).loss
    assert all(tensor.isfinite().all() for tensor in (loss, *torch.autograd.grad(loss, [hidden, weight])))


@flat_and_peaked
def test_an_example_without_a_pair_has_no_reasoning_loss_or_gradient(backend, spread):
    hidden, weight, targets, cu_seqlens = packed([3, 0, 0, 2, 4, 0], spread)
    loss = raft_loss(hidden, weight, targets, cu_seqlens, backend=backend).reasoning_loss
    assert not any(tensor.any() for tensor in (loss, *torch.autograd.grad(loss, [hidden, weight])))


@pytest.mark.parametrize("lengths", [[], [0, 0, 0], [2, 3, 4]])
def test_no_scored_tokens_give_zero_loss_and_gradient(backend, lengths):
    hidden, weight, targets, cu_seqlens = packed(lengths)
    loss = raft_loss(hidden, weight, targets.fill_(-100), cu_seqlens, backend=backend).loss
    assert not any(tensor.any() for tensor in (loss, *torch.autograd.grad(loss, [hidden, weight])))


def test_the_module_shifts_the_labels_of_a_padded_batch(backend):
    hidden, _, labels, _ = packed([8] * 6)
    labels = labels.view(6, 8)
    labels[:, :3] = labels[1, 6:] = labels[4:] = -100
    head = torch.nn.Linear(16, 50, device=DEVICE)
    weight, bias = head.weight, head.bias
    loss = FusedLinearRAFTLoss(beta=0.5, backend=backend)
    output = loss(hidden.view(6, 8, 16), head, labels)
    assert output.loss == loss(hidden.view(6, 8, 16), weight, labels, bias=bias).loss
    shifted = hidden.view(6, 8, 16)[:, :-1].flatten(0, 1)
    sft, reasoning, _ = naive_examples(shifted, weight, labels[:, 1:].flatten(), [7] * 6, bias=bias.double())
    assert output.has_pair.tolist() == [True, False]
    assert relative_error(output.loss, (sft + 0.5 * reasoning).mean()) < 1e-5
    assert_same_gradients(output.loss, (sft + 0.5 * reasoning).mean(), [hidden, weight, bias])
