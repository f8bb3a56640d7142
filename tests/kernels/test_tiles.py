"""What the loss costs in products and memory, and the block shapes of its kernels."""

import pytest
import torch

from benchmarks.measuring import peak_bytes
from raft_kernels import backends, tile_triton, token_logprobs, tuning
from raft_kernels.tile import LOWEST_SHIFT, RunningSums, Tile
from reference.loss import DEVICE, naive_logprobs, relative_error
from tests.kernels.problems import assert_matches_float64, flat_and_peaked, outputs, problem


@pytest.mark.parametrize(("trained", "products"), [([], 1), ([0], 2), ([1], 3), ([0, 1], 4)])
@pytest.mark.parametrize(("skip_ignored", "n_rows"), [(False, 100), (True, 60)])
def test_the_number_of_products(trained, products, skip_ignored, n_rows):
    inputs = problem(rows=100, width=8, vocabulary=1000)
    inputs[2][:40] = -100
    for index in trained:
        inputs[index].requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        values = token_logprobs(*inputs, skip_ignored=skip_ignored, backend="torch")
        if trained:
            values.sum().backward()
    first_factor = {"aten::mm": 0, "aten::addmm_": 1}
    factors = [
        event.input_shapes[first_factor[event.name] :] for event in profile.events() if event.name in first_factor
    ]
    assert sum(left[0] * left[1] * right[1] for left, right, *_ in factors) == products * n_rows * 8 * 1000


@pytest.mark.parametrize("case", ["frozen", "trained", "soft cap", "weight to convert"])
@pytest.mark.parametrize(("rows", "vocabulary"), [(300, 8000), (2400, 8000), (10, 64_000)])
def test_memory_beyond_the_tokens_and_the_gradients_stays_within_scratch_bytes(rows, vocabulary, case):
    dtype = torch.bfloat16 if case == "weight to convert" else torch.float32
    hidden, weight, targets = problem(rows, 32, vocabulary, dtype=dtype)
    leaves = [hidden.requires_grad_()] + ([weight.requires_grad_()] if case == "trained" else [])
    options = {"softcap": 30.0 if case == "soft cap" else None, "scratch_bytes": 2**21}

    def step():
        torch.autograd.grad(token_logprobs(hidden, weight, targets, **options).sum(), leaves)

    step()  # a GPU tunes, and cuBLAS takes its workspace
    gradients = weight.nbytes + 4 * vocabulary if case == "trained" else 0
    assert 2**19 < peak_bytes(step, hidden.device) - gradients < 2**21 + rows * 64 * 4 * 3


@flat_and_peaked
def test_a_tile_that_reaches_past_two_billion_elements(backend, spread):
    """Its rows lie 2^30 elements apart. A CPU maps only the pages that are touched."""
    hidden, weight, _ = problem(rows=3, width=64, vocabulary=256, spread=spread)
    tile = Tile(hidden, weight, None, torch.full((3,), -1, device=DEVICE), 1.0, None)
    shift, mass = torch.full((3,), LOWEST_SHIFT, device=DEVICE), torch.zeros(3, device=DEVICE)
    scratch = torch.empty_strided((3, 256), (2**30, 1), device=DEVICE)
    with backends.running("tile", backend, hidden) as implementation:
        implementation.accumulate(tile, RunningSums(shift, mass, torch.zeros_like(hidden), mass.clone()), scratch)
    assert relative_error(scratch / mass[:, None], (hidden @ weight.T).softmax(1)) < 2e-5


@pytest.mark.gpu
@flat_and_peaked
@pytest.mark.parametrize(("rows", "width", "vocabulary"), [(14_200, 64, 152_064), (64, 8192, 263_000)])
def test_more_than_two_billion_elements(backend, rows, width, vocabulary, spread):
    """One tile covers the whole head, so the kernels' own offsets pass 2^31: in the tile, then in the weight."""
    hidden = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
    weight = torch.randn(vocabulary, width, device=DEVICE, dtype=torch.bfloat16).mul_(spread / width**0.5)
    targets = torch.randint(vocabulary - 100, vocabulary, (rows,), device=DEVICE)
    values = token_logprobs(hidden, weight, targets, scratch_bytes=2**34, backend=backend)
    values.sum().backward()
    last = hidden[-16:].detach().float().requires_grad_()
    expected = naive_logprobs(last, weight.float(), targets[-16:])
    expected.sum().backward()
    assert relative_error(values[-16:], expected) < 1e-4
    assert relative_error(hidden.grad[-16:], last.grad) < torch.finfo(torch.bfloat16).eps


@pytest.mark.slow
def test_every_block_shape_is_right(monkeypatch):
    """With more blocks than fit in one group of the launch order, and a ragged edge each way."""
    card = tuning.card_of(torch.device(DEVICE))
    cards = [card] if DEVICE == "cuda" else [tuning.Card(major, 0) for major in (8, 9, 10)]
    monkeypatch.setattr(tuning, "card_of", lambda device: card._replace(l2_bytes=4 * 2 * 256 * 128 * 2))
    inputs = *problem(130, 100, 600, dtype=torch.float16), torch.randn(600, device=DEVICE)
    for blocks in {blocks for each in cards for blocks in tuning.candidates(each, torch.float16)}:
        monkeypatch.setattr(tile_triton, "tuned_blocks", lambda *key, blocks=blocks: blocks)
        assert_matches_float64("triton", *inputs, softcap=20.0, scratch_bytes=2**30, tolerance=1e-3)


@pytest.mark.gpu
def test_the_tuned_block_shape_gives_the_bits_of_the_first(monkeypatch):
    inputs = problem(1000, 3584, 20_000, dtype=torch.bfloat16)
    tuned = outputs(token_logprobs, *inputs, scratch_bytes=2**25)
    first = tuning.candidates(tuning.card_of(inputs[0].device), torch.bfloat16)[0]
    monkeypatch.setattr(tile_triton, "tuned_blocks", lambda *key: first)
    assert all(map(torch.equal, tuned, outputs(token_logprobs, *inputs, scratch_bytes=2**25)))


def test_tuning_passes_over_a_faster_shape_that_changes_a_bit(monkeypatch):
    milliseconds, results = {"first": 3, "other bits": 1, "same bits": 2}, {"other bits": 1 + 2**-23}
    monkeypatch.setattr(tuning, "do_bench", lambda run, return_mode: milliseconds[run.args[0]])
    assert tuning.fastest(list(milliseconds), lambda blocks: [torch.tensor(results.get(blocks, 1.0))]) == "same bits"
