"""A step at the CUB lengths on SmolLM2-135M's architecture: `make bench`."""

import statistics
import time
from functools import partial

import pytest
import torch

from benchmarks import steps

ROUNDS = 7
CONTENDERS = {
    "raft_fast": partial(steps.fast, sharing="all"),
    "three separate passes": partial(steps.separate_passes, trim_logits=False),
    "one padded batch": partial(steps.padded_batch, trim_logits=False),
    "three separate passes, logits_to_keep": partial(steps.separate_passes, trim_logits=True),
    "one padded batch, logits_to_keep": partial(steps.padded_batch, trim_logits=True),
}


def test_step_at_the_cub_lengths(benchmark, capsys):
    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    sequences = steps.cub_sequences(16 if on_gpu else 1)
    contenders = {}
    for name, make_loss in CONTENDERS.items():
        model = steps.random_model(device, dtype)
        contenders[name] = steps.training_step(model, make_loss(model), sequences)

    first_steps = [step() for step in contenders.values()]  # the warm-up, and proof that all do the same work
    assert first_steps[1:] == [pytest.approx(first_steps[0], rel=2e-2 if on_gpu else 1e-4)] * (len(contenders) - 1)

    # A machine's speed drifts, so the rivals take a turn before each of our rounds.
    ours = contenders.pop("raft_fast")
    seconds = {name: [] for name in contenders}

    def time_rivals():
        for name, step in contenders.items():
            started = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - started)

    benchmark.pedantic(ours, setup=time_rivals, rounds=ROUNDS)
    medians = {"raft_fast": benchmark.stats["median"]} | {
        name: statistics.median(each) for name, each in seconds.items()
    }
    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    benchmark.extra_info.update(rival_seconds=seconds, hardware=hardware, torch=torch.__version__, dtype=str(dtype))
    with capsys.disabled():
        print(f"\n{hardware}, {dtype}, {len(sequences) // 3} example(s), median of {ROUNDS}")
        for name, median in medians.items():
            print(f"{name:40} {median:8.3f} s {median / medians['raft_fast']:6.2f}x")
