"""The loss as PyTorch sees it: operators, `torch.compile`, and no waiting for the device."""

import pytest
import torch

from raft_kernels import FusedLinearRAFTLoss, checks, head_ops, raft_loss, sequences_ops, token_logprobs
from reference.loss import DEVICE, relative_error
from tests.kernels.problems import problem


@pytest.mark.parametrize(("train_hidden", "train_head"), [(True, False), (True, True), (False, True)])
def test_the_head_operators_pass_opcheck(backend, train_hidden, train_head):
    hidden, weight, targets = problem(rows=5, vocabulary=40, dtype=torch.float16)
    targets[0], bias = -100, torch.randn(40, device=DEVICE)
    options = 0.5, 20.0, -100, train_head, None, backend
    leaves = hidden.requires_grad_(train_hidden), weight.requires_grad_(train_head), bias.requires_grad_(train_head)
    results = torch.library.opcheck(head_ops.logprobs, (*leaves, targets, *options, train_hidden))
    assert set(results.values()) == {"SUCCESS"}
    tensors = *torch.rand(2, 5, device=DEVICE), *(leaf.detach() for leaf in leaves), targets
    assert set(torch.library.opcheck(head_ops.head_gradients, (*tensors, *options)).values()) == {"SUCCESS"}


def test_the_sequence_operators_pass_opcheck(backend):
    layout = torch.arange(12, device=DEVICE) != 3, torch.arange(0, 13, 2, device=DEVICE)
    logprobs = torch.rand(12, device=DEVICE).log().requires_grad_()
    results = torch.library.opcheck(sequences_ops.example_terms, (logprobs, *layout, True, backend))
    assert set(results.values()) == {"SUCCESS"}
    upstream = *torch.rand(2, 2, device=DEVICE), torch.rand(2, 3, device=DEVICE)
    results = torch.library.opcheck(sequences_ops.token_gradients, (*upstream, *layout, backend))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("compiler", "trained"), [pytest.param("inductor", False, marks=pytest.mark.slow), ("aot_eager", True)]
)
def test_torch_compile_traces_one_graph_for_all_lengths(backend, compiler, trained):
    torch.compiler.reset()
    eager = FusedLinearRAFTLoss(beta=0.5, softcap=20.0, backend=backend)
    compiled = torch.compile(eager, fullgraph=True, dynamic=True, backend=compiler)
    head = torch.nn.Linear(24, 301, device=DEVICE).requires_grad_(trained)
    for call, (n_sequences, length) in enumerate([(6, 4), (9, 5)]):
        hidden, _, labels = problem(rows=n_sequences * length)
        hidden, labels = hidden.view(n_sequences, length, -1).clone().requires_grad_(), labels.view(-1, length).clone()
        labels[0, 1] = -100
        leaves = [hidden, *head.parameters()] if trained else [hidden]
        with torch.autocast(DEVICE, torch.float16), torch._dynamo.config.patch(error_on_recompile=call > 0):
            losses = [loss(hidden, head, labels).loss for loss in (compiled, eager)]
        assert relative_error(*losses) < 1e-6
        assert max(map(relative_error, *(torch.autograd.grad(loss, leaves) for loss in losses))) < 1e-3


def test_compiled_code_still_checks_its_targets():
    compiled = torch.compile(token_logprobs, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="targets must lie"):
        compiled(torch.zeros(2, 3), torch.zeros(5, 3), torch.tensor([0, 5]))


def test_meta_tensors_give_shapes():
    hidden, weight, targets = (tensor.to("meta") for tensor in problem())
    token_logprobs(hidden.requires_grad_(), weight.requires_grad_(), targets).sum().backward()
    assert (hidden.grad.shape, weight.grad.shape) == (hidden.shape, weight.shape)


def trained_step(backend, dtype, **sizes):
    hidden, weight, targets = problem(dtype=dtype, **sizes)
    leaves = [tensor.requires_grad_() for tensor in (hidden, weight, torch.zeros_like(weight[:, 0]))]
    cu_seqlens = torch.tensor([0, 4, 30, len(hidden)], device=DEVICE)
    targets[::3] = -100

    def step(**options):
        loss = raft_loss(hidden, weight, targets, cu_seqlens, bias=leaves[2], backend=backend, **options).loss
        return loss, *torch.autograd.grad(loss, leaves)

    return step


@pytest.mark.skipif(DEVICE == "cuda", reason="the next test does this for real")
@pytest.mark.parametrize(("skip_ignored", "expected"), [(False, set()), (True, {"aten::nonzero"})])
def test_no_operation_reads_a_value_back(backend, skip_ignored, expected, monkeypatch):
    step = trained_step(backend, torch.float16)
    monkeypatch.setattr(checks, "check_values", lambda condition, message: None)  # on a GPU it asserts on the device
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(skip_ignored=skip_ignored)
    waits = {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::masked_select", "aten::equal"}
    assert {event.name for event in profile.events()} & waits == expected


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu(backend):
    step = trained_step(backend, torch.bfloat16)
    expected = step()  # the first call tunes
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))


def test_two_runs_give_the_same_bits(backend):
    sizes = {}
    if DEVICE == "cuda":
        sizes = {"rows": 3000, "width": 512, "vocabulary": 20_000}
    elif backend == "torch":  # still several tiles each way
        sizes = {"rows": 3000, "width": 64, "vocabulary": 5000}
    first, second = (trained_step(backend, torch.float16, **sizes)(scratch_bytes=2**23) for _ in range(2))
    assert all(map(torch.equal, first, second))
