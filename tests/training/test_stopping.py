"""Signals, dead ranks, numbers that are not finite, and runs in each other's way."""

import os
import shutil
import signal
import socket
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from raft_fast.batch.sampling import global_batch
from raft_fast.commands.inputs import read_inputs
from raft_fast.config import TrainConfig
from reference import tiny
from tests.launching import read_lines
from tests.training import faults
from tests.training.faults import Fault
from tests.training.victims import Victim, messages, outcome, recipe, run, wait_until

CTRL_C = partial(faults.signal_all, signal.SIGINT)


@pytest.fixture
def settings(tiny_model, tmp_path):
    """No checkpoint is due."""
    settings = recipe(tiny_model, tmp_path) | {"save_every": 0}
    return {name: value for name, value in settings.items() if not name.startswith("eval")}


def steps_done(settings):
    return [line["step"] for line in read_lines(settings["output"] / "metrics.jsonl")]


def saved_message(settings):
    return (
        f"stopped, and saved {settings['output']}/checkpoints/step-{steps_done(settings)[-1]}; the same command resumes"
    )


@pytest.mark.slow
def test_signals_save_and_exit_and_the_run_ends_as_an_unbroken_one(tiny_model, tmp_path):
    settings = recipe(tiny_model, tmp_path) | {"save_every": 0, "eval_every": 4, "workers": 1}
    terminate = partial(faults.signal_all, signal.SIGTERM)
    stops = [
        (130, 1, [Fault("write metrics", CTRL_C)]),
        (143, 2, [Fault("write metrics", terminate), Fault(r"write .*checkpoint\.json", CTRL_C)]),
        (143, 4, [Fault(r"write .*checkpoint\.json", terminate)]),  # noticed in the validation that follows
    ]
    for expected, step, signals in stops:
        status, output = run(settings, *signals)
        assert (status, steps_done(settings)[-1], messages(output)) == (expected, step, [saved_message(settings)])
    run(settings, Fault("write metrics", CTRL_C), Fault("write metrics", faults.close_the_output))
    assert "after step 5 of 8" in run(settings)[1]

    run(settings | {"output": tmp_path / "unbroken", "workers": 0})
    ours, theirs = (
        {name: value for name, value in outcome(folder).items() if not name.startswith("checkpoints")}
        for folder in (settings["output"], tmp_path / "unbroken")
    )
    assert ours == theirs and "adapter" in ours


def test_ctrl_c_before_the_first_step_is_one_word(settings):
    status, output = run(settings, Fault(r"rename \..*partial", CTRL_C))
    assert (status, messages(output)) == (130, ["interrupted"])


def test_two_ranks_save_together_whoever_gets_the_signal(settings):
    settings |= {"steps": 1000}
    for send in (
        CTRL_C,
        partial(faults.signal_deepspeed_command, signal.SIGTERM),
        partial(faults.signal_launcher, signal.SIGTERM),
        partial(faults.signal_other_rank, signal.SIGTERM),
    ):
        status, output = run(settings, Fault("write metrics", send, nth=2), n_ranks=2)
        assert status != 0 and messages(output) == [saved_message(settings)], output
    assert steps_done(settings) == list(range(1, len(steps_done(settings)) + 1))


@pytest.mark.parametrize("action", [partial(faults.signal_other_rank, signal.SIGKILL), faults.kill_other_rank_and_hang])
def test_a_dead_rank_ends_the_job(settings, action):
    """A rank that the launcher had to kill, after its 30 seconds, would not have said why."""
    status, output = run(settings, Fault("write metrics", action), n_ranks=2)
    assert status != 0 and messages(output) == ["error: another rank has died"], output


def test_two_ranks_that_cannot_write_end_with_one_message_and_resume_bit_for_bit(settings, tmp_path):
    settings |= {"save_every": 2, "steps": 5}
    folder, fault = settings["output"], Fault(r"make checkpoints/\.step-4", partial(faults.limit_file_size, 20_000))
    status, output = run(settings, fault, n_ranks=2)
    assert (status, messages(output)) == (1, [f"error: cannot write {folder}/checkpoints/step-4: File too large"])
    assert f"{folder}/checkpoints/step-2 is intact" in output
    assert run(settings, n_ranks=2)[0] == run(settings | {"output": tmp_path / "unbroken"}, n_ranks=2)[0] == 0
    assert outcome(folder) == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"data": "missing.jsonl"}, "missing.jsonl"),
        ({"steps": 0}, "greater than 0"),
        ({"lora_targets": "x"}, "adapt x"),
    ],
)
def test_a_mistake_is_reported_by_one_rank(settings, mistake, message):
    status, output = run(settings | mistake, n_ranks=2)
    said = [
        line for line in output.splitlines() if message in line and "launch.py" not in line
    ]  # that quotes the command
    assert status != 0 and len(said) == 1 and "Traceback" not in output, output


def test_a_port_that_is_taken_is_named(settings):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output = run(settings, around=partial(faults.launched_on, port))
    assert status == 1 and f"port {port} is in use" in messages(output)[0]


def test_two_runs_cannot_share_a_folder(settings):
    first = Victim(settings, Fault("write metrics", faults.pause, nth=2))
    try:
        wait_until(lambda: psutil.Process(first.process.pid).status() == psutil.STATUS_STOPPED)
        status, output = run(settings | {"seed": 1}, n_ranks=2, switches=["--overwrite"])
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
        first_status, _ = first.wait()
    assert status == 1 and len(messages(output)) == 1 and "in use by another run" in output
    assert first_status == 0 and steps_done(settings) == list(range(1, 9))


def test_a_loss_that_is_not_finite_names_its_row_and_spares_the_weights(settings, tmp_path):
    """The model has a broken embedding, of a token that one row uses."""
    model = shutil.copytree(settings["model"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("~")] = torch.inf
    save_file(weights, model / "model.safetensors")
    rows = tiny.rows([[]] * 12)
    settings |= {"model": model, "data": tiny.write_rows(tmp_path, rows), "batch_size": 2, "save_every": 1}
    config = TrainConfig(**settings | {"model": str(model)})
    guilty = global_batch(read_inputs(config).training, 3, config)[1].example  # the second rank's
    tiny.write_rows(tmp_path, [row | {"question": "~"} if row["id"] == guilty.id else row for row in rows])
    status, output = run(settings, n_ranks=2)
    [message] = messages(output)
    assert status == 1 and "step 3" in message and "not finite" in message
    assert message.endswith(f"Rows: {guilty.source}")
    assert "step-2 is intact" in output and not (settings["output"] / "adapter").exists()
    saved = [load_file(path) for path in settings["output"].rglob("*.safetensors")]
    assert saved and all(value.isfinite().all() for tensors in saved for value in tensors.values())


@pytest.mark.parametrize("mode", [{}, {"zero_stage": 2}, {"shard_weights": "always"}])
def test_a_gradient_that_overflows_under_a_finite_loss_stops_the_run(settings, tiny_model, tmp_path, mode):
    """With A at 0 the forward pass ignores B, however large it is, but the gradient of A does not."""
    adapter = shutil.copytree(tiny_model("qwen2")[1], tmp_path / "start")
    weights = load_file(adapter / "adapter_model.safetensors")
    weights = {name: torch.full_like(value, 1e38 if "lora_B" in name else 0.0) for name, value in weights.items()}
    save_file(weights, adapter / "adapter_model.safetensors")
    status, output = run(settings | mode | {"adapter": adapter, "save_every": 1}, check=True)
    [message] = messages(output)
    assert status == 1 and "check passed" in output
    assert "step 1" in message and "not finite" in message and "rows.jsonl:" in message
    assert not list(settings["output"].rglob("*.safetensors"))


def test_one_example_trains_on_two_ranks_in_batches_of_three(settings, tmp_path):
    settings |= {"data": tiny.write_rows(tmp_path, tiny.rows([[]])), "steps": 3, "lora_dropout": 0}
    assert run(settings, n_ranks=2)[0] == run(settings | {"batch_size": 1, "output": tmp_path / "one"})[0] == 0
    ours, theirs = (read_lines(folder / "metrics.jsonl") for folder in (settings["output"], tmp_path / "one"))
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], rel=1e-4)
