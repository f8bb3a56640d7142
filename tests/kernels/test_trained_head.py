"""`raft_loss` with a trained head: three products where examples fit in groups, and the same gradients where not."""

import pytest
import torch

from benchmarks.measuring import peak_bytes
from raft_kernels import raft_loss
from reference.loss import DEVICE, naive_logprobs, naive_terms, relative_error
from tests.kernels.problems import FLAT, PEAKED, problem, skip_what_the_interpreter_cannot_do

LENGTHS = [3, 9, 8, 0, 0, 0, 2, 0, 0, 4, 11, 5, 1, 7, 12]  # examples of 20, 0, 2, 20 and 20 rows
# A row of tiles takes 2,048 bytes in float32, and a quarter of the budget is for the tile at work.
ONE_GROUP, THREE_GROUPS, NO_GROUP = 2**20, 64_000, 20_000


def leaves_and_targets(spread=3.0, dtype=torch.float32):
    hidden, weight, targets = problem(sum(LENGTHS), 24, 500, spread, dtype)
    targets[::7], targets[1:4] = -100, 5
    return [each.requires_grad_() for each in (hidden, weight, torch.randn(500).to(weight))], targets


def fused(leaves, targets, **options):
    cu_seqlens = torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0)
    return raft_loss(*leaves[:2], targets, cu_seqlens, bias=leaves[2], **options)


def plain(leaves, targets, dtype=torch.float64, **options):
    """The two terms."""
    hidden, weight, bias = (leaf.to(dtype) for leaf in leaves)
    logprobs = naive_logprobs(hidden, weight, targets, bias, **options).split(LENGTHS)
    kept = [values[ids != -100] for values, ids in zip(logprobs, targets.split(LENGTHS), strict=True)]
    terms = [naive_terms(*kept[start : start + 3]) for start in range(0, len(kept), 3)]
    return [torch.stack(each).mean() for each in zip(*terms, strict=True)]


def gradients(loss, leaves):
    return torch.autograd.grad(loss, leaves, retain_graph=True)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("scratch_bytes", [ONE_GROUP, THREE_GROUPS, NO_GROUP])
def test_gradients_match_float64_however_they_arrive(backend, scratch_bytes, skip_ignored):
    (leaves, targets), head = leaves_and_targets(), {"logit_scale": 0.7, "softcap": 9.0}
    options = {"beta": 4.0, "backend": backend, "scratch_bytes": scratch_bytes, "skip_ignored": skip_ignored}
    output, (sft, reasoning) = fused(leaves, targets, **head, **options), plain(leaves, targets, **head)
    loss = sft + 4 * reasoning
    assert relative_error(output.loss, loss) < 1e-5
    twice_and_mixed = [(output.loss * 3, loss * 3), (output.loss, loss), (output.loss + output.sft_loss, loss + sft)]
    for ours, theirs in twice_and_mixed[: 3 if scratch_bytes == ONE_GROUP else 1]:
        assert max(map(relative_error, gradients(ours, leaves), gradients(theirs, leaves))) < 2e-5


def test_a_head_trains_on_frozen_hidden_states(backend):
    leaves, targets = leaves_and_targets()
    leaves[0].requires_grad_(False)
    output = fused(leaves, targets, beta=1.0, softcap=9.0, backend=backend, scratch_bytes=ONE_GROUP)
    loss = sum(plain(leaves, targets, softcap=9.0))
    assert relative_error(output.loss, loss) < 1e-5
    assert max(map(relative_error, gradients(output.loss, leaves[1:]), gradients(loss, leaves[1:]))) < 2e-5


@pytest.mark.parametrize("spread", [FLAT, PEAKED])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_a_small_reasoning_term(backend, dtype, spread):
    """No answer is scored, so the whole gradient is weighted 1e-6. A loss scale brings it back into range."""
    skip_what_the_interpreter_cannot_do(backend, dtype)
    leaves, targets = leaves_and_targets(spread, dtype)
    for answer in targets.split(LENGTHS)[::3]:
        answer.fill_(-100)
    ours = gradients(fused(leaves, targets, beta=1e-6, backend=backend, scratch_bytes=32_000 * 2).loss * 1e9, leaves)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    assert max(map(relative_error, ours, gradients(plain(exact, targets)[1] * 1e3, exact))) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("scratch_bytes", "products"), [(ONE_GROUP, 3), (THREE_GROUPS, 3), (NO_GROUP, 4)])
def test_the_number_of_products(scratch_bytes, products):
    (hidden, weight, _), targets = leaves_and_targets()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        fused([hidden, weight, None], targets.abs(), backend="torch", scratch_bytes=scratch_bytes).loss.backward()
    first_factor = {"aten::mm": 0, "aten::addmm_": 1}
    factors = [each.input_shapes[first_factor[each.name] :] for each in profile.events() if each.name in first_factor]
    assert sum(left[0] * left[1] * right[1] for left, right, *_ in factors) == products * hidden.numel() * len(weight)


def test_memory_beside_the_gradients_stays_within_scratch_bytes():
    hidden, weight, targets = problem(600, 32, 8000)
    leaves, cu_seqlens = [hidden.requires_grad_(), weight.requires_grad_()], torch.arange(0, 601, 10, device=DEVICE)

    def step():
        torch.autograd.grad(raft_loss(*leaves, targets, cu_seqlens, scratch_bytes=2**22).loss, leaves)

    step()  # a GPU tunes, and cuBLAS takes its workspace
    assert 2**21 < peak_bytes(step, hidden.device) - weight.nbytes < 2**22 + 600 * 64 * 4 * 3
