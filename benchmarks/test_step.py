"""A step at the CUB lengths on SmolLM2-135M's architecture: `make bench-step`."""

import statistics
from functools import partial

import pytest

from benchmarks import steps
from benchmarks.measuring import DEVICE, DTYPE, interleaved_seconds, machine

ROUNDS = 7
CONTENDERS = {
    "raft_fast": partial(steps.fast, sharing="all"),
    "three separate passes": partial(steps.separate_passes, trim_logits=False),
    "one padded batch": partial(steps.padded_batch, trim_logits=False),
    "three separate passes, logits_to_keep": partial(steps.separate_passes, trim_logits=True),
    "one padded batch, logits_to_keep": partial(steps.padded_batch, trim_logits=True),
}


def test_step_at_the_cub_lengths(benchmark, capsys):
    on_gpu = DEVICE.type == "cuda"
    sequences = steps.cub_sequences(16 if on_gpu else 1)
    contenders = {}
    for name, make_loss in CONTENDERS.items():
        model = steps.random_model(DEVICE, DTYPE)
        contenders[name] = steps.training_step(model, make_loss(model), sequences)

    first_steps = [step() for step in contenders.values()]  # the warm-up, and proof that all do the same work
    assert first_steps[1:] == [pytest.approx(first_steps[0], rel=2e-2 if on_gpu else 1e-4)] * (len(contenders) - 1)

    seconds = interleaved_seconds(benchmark, contenders, ROUNDS)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    with capsys.disabled():
        print(f"\n{machine()['hardware']}, {DTYPE}, {len(sequences) // 3} example(s), median of {ROUNDS}")
        for name, median in medians.items():
            print(f"{name:40} {median:8.3f} s {median / medians['raft_fast']:6.2f}x")
