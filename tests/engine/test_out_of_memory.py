"""A step that runs out of memory is taken again with a smaller plan, and gives the same update."""

import re

import pytest
import torch
from safetensors.torch import load_file

from raft_fast.errors import UserError
from raft_fast.model.fast_path import layers_of
from raft_fast.training import loop
from reference import tiny
from tests.launching import read_lines


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([[]] * 4))
    given = {"model": str(tiny_model("qwen2")[0]), "data": data, "output": tmp_path / "out", "startup_check": False}
    return given | {"steps": 3, "batch_size": 4, "lr": 1e-3, "precision": "float32", "workers": 0}


def run_out_in_step_2(monkeypatch, where, times):
    """In its last micro-batch and between the two layers, so that some of its gradients have been added up."""
    attempts, take_step = [], loop.take_step

    def fail(*_):
        raise torch.OutOfMemoryError

    def failing(engine, inputs, *rest):
        if inputs.step != 2 or len(attempts) == times:
            return take_step(engine, inputs, *rest)
        attempts.append(engine.plan)
        left = list(inputs.micro_batches)

        def between_layers(layer, arguments, hidden):
            left.pop()
            if not left:
                fail() if where == "forward" else hidden.register_hook(fail)

        with layers_of(engine.model.stock)[0].register_forward_hook(between_layers):
            return take_step(engine, inputs, *rest)

    monkeypatch.setattr(loop, "take_step", failing)
    return attempts


def results(folder):
    [weights] = [*folder.glob("adapter/*.safetensors"), *folder.glob("model/*.safetensors")]
    steps = read_lines(folder / "metrics.jsonl")
    matrices = {name: value for name, value in load_file(weights).items() if "bias" not in name}
    return torch.tensor([[step["loss"], step["grad_norm"]] for step in steps]), matrices


MODES = {
    "an adapter": {},
    "sharded": {"shard_weights": "always"},
    "all weights": {"full_fine_tuning": True},
    "all weights, offloaded": {"full_fine_tuning": True, "offload": "optimizer"},
    "all weights in ZeRO-2": {"full_fine_tuning": True, "zero_stage": 2},
    "all weights in ZeRO-2, offloaded": {"full_fine_tuning": True, "zero_stage": 2, "offload": "optimizer"},
}


@pytest.mark.parametrize("mode", MODES)
def test_the_update_is_that_of_a_run_with_enough_memory(settings, train_here, monkeypatch, caplog, mode):
    train_here(**settings | MODES[mode])
    expected = results(settings["output"])
    for where in ("forward", "backward"):
        with monkeypatch.context() as patches:
            attempts = run_out_in_step_2(patches, where, times=3)
            train_here(**settings | MODES[mode], overwrite=True)
        assert len(attempts) == 3 and attempts[1].micro_batch_tokens < attempts[0].micro_batch_tokens
        torch.testing.assert_close(results(settings["output"]), expected, rtol=1e-4, atol=2e-5)
    assert "step 2 ran out of memory, and is taken again with 1 of 2 layers checkpointed" in caplog.text


def test_the_micro_batch_shrinks_first_and_layers_are_recomputed_last(settings, train_here, monkeypatch, caplog):
    run_out_in_step_2(monkeypatch, "forward", times=100)
    with pytest.raises(UserError, match=r"out of memory\. Try, in this order: (?!.*--checkpointed-layers)"):
        train_here(**settings, quantize="fp8")
    changes = "; ".join(re.findall("taken again with (.*)", caplog.text))
    assert re.fullmatch(r"(up to \d+ tokens at once; )+the FP8 [^;]*; 1 of 2 [^;]*; 2 of 2.*", changes)


def test_what_the_user_has_set_stays(settings, train_here, monkeypatch):
    attempts = run_out_in_step_2(monkeypatch, "forward", times=100)
    with pytest.raises(UserError, match="--micro-batch-tokens 300; --checkpointed-layers 2"):
        train_here(**settings, micro_batch_tokens=600, checkpointed_layers=0)
    assert len(attempts) == 1
