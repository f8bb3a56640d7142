import signal
from contextlib import closing
from dataclasses import replace
from statistics import mean

import pytest
import torch

from benchmarks.reasoning_term import float16_survival
from raft_fast.batch.loader import Loader
from raft_fast.commands.inputs import read_inputs
from raft_fast.config import TrainConfig
from raft_fast.engine.engine import FIRST_SCALE, Engine
from raft_fast.engine.start import start
from raft_fast.errors import Stopped, UserError
from raft_fast.training import loop
from raft_fast.training.step import take_step
from reference import tiny
from reference.loss import relative_error
from reference.trainer import PlainRaft
from tests.launching import read_lines
from tests.training.victims import outcome


@pytest.fixture
def settings(tiny_model, tmp_path):
    model, adapter = tiny_model("qwen2")
    paths = {"model": str(model), "adapter": adapter, "data": tiny.write_rows(tmp_path, tiny.rows([[], []]))}
    return paths | {"output": tmp_path / "run", "precision": "float16", "batch_size": 2, "startup_check": False}


def test_no_step_is_lost_to_an_overflow_and_a_resumed_run_keeps_its_scale(settings, train_here, monkeypatch):
    recipe = {"steps": 4, "lr": 1e-3, "beta": 1.0}
    monkeypatch.setattr("raft_fast.engine.engine._GROWTH_INTERVAL", 3)
    train_here(**settings | recipe)
    ours = read_lines(settings["output"] / "metrics.jsonl")
    assert 1 < ours[0]["loss_scale"] < FIRST_SCALE
    plain = PlainRaft(settings["model"], settings["adapter"], settings["data"]).train(**recipe)
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in plain], rel=0.01)

    broken, scales = settings | {"output": settings["output"].with_name("broken")}, []

    def stopping(engine, inputs, *rest):
        scales.append(engine.loss_scale.value)
        if inputs.step == 3:
            signal.raise_signal(signal.SIGTERM)
        return take_step(engine, inputs, *rest)

    monkeypatch.setattr(loop, "take_step", stopping)
    with pytest.raises(Stopped):
        train_here(**broken | recipe)
    train_here(**broken | recipe)
    assert scales[3] == 2 * ours[2]["loss_scale"] != FIRST_SCALE
    resumed = outcome(broken["output"])
    assert all(resumed[name] == value for name, value in outcome(settings["output"]).items())


def test_a_gradient_that_overflows_at_every_scale_names_float32(settings, train_here, monkeypatch):
    backward = Engine.backward
    monkeypatch.setattr("raft_fast.engine.engine.FIRST_SCALE", 4.0)
    monkeypatch.setattr(Engine, "backward", lambda engine, loss: backward(engine, 1e9 * loss))
    with pytest.raises(UserError, match=r"step 1: .*not finite.*--precision float32"):
        train_here(**settings)


@pytest.fixture
def long_traces(settings, tmp_path):
    """The paper's batch size, and traces of its length, set how small each token's gradient is."""
    row = tiny.rows([[]])[0]
    data = tiny.write_rows(tmp_path, [row | {key: [row[key][0] * 6] for key in ("positives", "negatives")}])
    return settings | {"data": data, "batch_size": 32, "micro_batch_tokens": 1}


# In a row that both terms share, rounding the SFT term's gradient moves one reading by 0.1, and the mean of 24 by 0.02.
@pytest.mark.parametrize(("sharing", "repeats", "margin"), [("all", 24, 0.12), ("pair", 4, 0.005)])
def test_the_term_weighted_a_thousandth_survives_with_the_scale_and_not_without(
    long_traces, ranks, sharing, repeats, margin
):
    config = TrainConfig(**long_traces, sharing=sharing)
    unscaled, scaled = float16_survival(config, read_inputs(config), ranks, repeats).values()
    error, arrived = scaled
    assert error < 0.01 and mean(arrived) == pytest.approx(1, abs=margin)
    error, arrived = unscaled
    assert error > 0.1 and mean(arrived) < 1 - margin


def term_as_adamw_gets_it(settings, ranks):
    """What the term adds to AdamW's first moment, in a real step on one micro-batch."""
    moments = []
    for beta in (1e-3, 1e-30):  # with 0 the traces would be left out, and the SFT term would round otherwise
        config = TrainConfig(**settings, beta=beta, sharing="pair", max_grad_norm=0)
        inputs = read_inputs(config)
        with closing(start(config, inputs.encoder, inputs.training, ranks)) as engine:
            step = Loader(inputs.encoder, inputs.training, config, engine.model.packer, 1).load(1)
            take_step(engine, replace(step, micro_batches=step.micro_batches[:1]), config, lr=0.0)
            moments.append(torch.cat([value.flatten() for value in engine.weights(moment="exp_avg").values()]))
    return moments[0].double() - moments[1].double()


def test_a_step_hands_the_term_to_the_optimizer_with_the_scale_and_not_without(long_traces, ranks, monkeypatch):
    exact = term_as_adamw_gets_it(long_traces | {"precision": "float32"}, ranks)
    scaled = term_as_adamw_gets_it(long_traces, ranks)
    monkeypatch.setattr("raft_fast.engine.engine.FIRST_SCALE", 1.0)
    unscaled = term_as_adamw_gets_it(long_traces, ranks)
    assert relative_error(scaled, exact) < 0.015
    assert relative_error(unscaled, exact) > 0.5
