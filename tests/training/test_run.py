import gzip
import json
import subprocess

import pytest
import torch

from raft_fast.errors import UserError
from raft_fast.families.base import Family
from raft_fast.families.qwen_vl import QwenVL
from raft_fast.reporting.results import find_results
from reference import tiny
from reference.trainer import PlainRaft
from tests.launching import RAFT_FAST, ROOT, flags, launch, read_lines


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([["a.png"], [], [], ["c.png"]]))
    model = str(tiny_model("qwen2_5_vl")[0])
    return {
        "model": model,
        "data": data,
        "output": tmp_path / "out",
        "steps": 2,
        "batch_size": 3,
        "precision": "float32",
    }


def read_metrics(settings):
    return read_lines(settings["output"] / "metrics.jsonl")


def test_the_launcher_trains_an_adapter_that_plain_peft_generates_the_answers_with(tiny_model, tmp_path):
    rows = [
        {"question": "What is it?", "choices": ["red", "food"], "answer": answer, "images": [image]}
        | {"positives": [f"It is {answer}."], "negatives": [f"It is {wrong}."]}
        for image, answer, wrong in (("a.png", "red", "food"), ("b.png", "food", "red"))
    ]
    data, model, output = tiny.write_rows(tmp_path, rows), tiny_model("qwen2_5_vl")[0], tmp_path / "out"
    settings = {"model": model, "data": data, "eval_data": data, "output": output, "save_every": 20}
    recipe = {"steps": 40, "batch_size": 2, "lr": 0.01, "beta": 1}
    status, log = launch(1, ROOT / "launch/train.py", *flags(settings | recipe))
    assert status == 0, log
    for expected in (
        "attention: falling back from flash_attn_3, flash_attn_4, flash_attn, torch_varlen: FlashAttention needs a GPU",
        "attention: sdpa",
        "loss: torch",
        "check passed",
        "40/40 [",
        "accuracy 100.0%",
    ):
        assert expected in log

    metrics = read_metrics(settings)
    assert [step["step"] for step in metrics] == list(range(1, 41))
    assert {"loss", "sft_loss", "reasoning_loss", "rda", "lr", "grad_norm", "tokens_per_second"} < metrics[0].keys()
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == ["step-20", "step-40"]
    assert "format_version: 1" in (output / "config.yaml").read_text()
    plain = PlainRaft(model, output / "adapter", data)
    for row in rows:
        inputs = plain.inputs(row, "What is it?\nA. red\nB. food")
        reply = plain.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert plain.processor.decode(reply) == row["answer"] + "<|im_end|>"


@pytest.mark.slow
def test_raft_fast_train_runs_without_a_launcher_and_counts_what_it_leaves_out(settings):
    settings |= {"unpaired": "drop"}
    result = subprocess.run([*RAFT_FAST, "train", *flags(settings)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warning: 1 of 4 rows lack a right or a wrong trace, and are left out" in result.stdout
    assert len(read_metrics(settings)) == 2


def test_sft_trains_on_every_answer_and_no_trace(settings, train_here, tiny_model):
    adapter = tiny_model("qwen2_5_vl")[1]
    train_here(**settings | {"objective": "sft", "batch_size": 4, "adapter": adapter})
    first = read_metrics(settings)[0]
    assert first["loss"] == pytest.approx(
        PlainRaft(settings["model"], adapter, settings["data"]).terms()[0].item(), rel=1e-4
    )
    assert (first["reasoning_loss"], first["rda"]) == (0, None)


def test_validation_keeps_the_best_adapter_and_leaves_the_training_as_it_was(settings, train_here, evaluate_here):
    """The run starts from an adapter that knows the validation rows' other answer, and forgets it as it trains."""
    rows = [row | {"answer": "So?"} for row in read_lines(settings["data"])]
    held_out = tiny.write_rows(settings["data"].parent, rows, "held-out.jsonl")
    start = settings["output"].with_name("start")
    train_here(**settings | {"data": held_out, "output": start, "steps": 10, "lr": 0.02, "lora_dropout": 0.1})
    settings |= {"adapter": start / "adapter", "steps": 7, "lr": 0.005, "max_new_tokens": 3}
    unwatched = settings | {"output": settings["output"].with_name("unwatched")}
    train_here(**unwatched)
    train_here(**settings, eval_data=held_out, eval_every=2, best_by="log_likelihood")
    assert [step["loss"] for step in read_metrics(settings)] == [step["loss"] for step in read_metrics(unwatched)]

    history = read_lines(settings["output"] / "validation_metrics.jsonl")
    assert [line["step"] for line in history] == [0, 2, 4, 6, 7]
    best = max(history[1:], key=lambda line: line["log_likelihood"])
    assert best["step"] < 7
    folder = settings["output"] / "best"
    metrics, predictions = evaluate_here(adapter=folder, data=held_out, output=folder / "test", max_new_tokens=3)
    assert metrics["sft_loss"] == pytest.approx(best["sft_loss"], rel=1e-5)
    saved = read_lines(settings["output"] / f"predictions/step-{best['step']}.jsonl")
    assert [row["output"] for row in saved] == [row["output"] for row in predictions]


def test_metrics_reach_tensorboard_and_weights_and_biases(settings, train_here, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_here(**settings, eval_data=settings["data"], generate=False, log_to=("tensorboard", "wandb"))
    board = events.EventAccumulator(str(settings["output"] / "tensorboard")).Reload()
    losses = [step["loss"] for step in read_metrics(settings)]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses)
    assert [event.step for event in board.Scalars("validation/rda")] == [0, 2]
    [record] = settings["output"].glob("wandb/offline-run-*/*.wandb")
    assert b"validation/rda" in record.read_bytes() and repr(losses[-1]).encode() in record.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objective": "dpo", "without": "positive"}, "--without does not apply to --objective dpo"),
        ({"objective": "cot", "negatives": 2}, "--negatives does not apply"),
        ({"eval_every": 2}, "needs --eval-data"),
        ({"full_fine_tuning": True, "lora_rank": 8}, "--lora-rank does not apply to --full-fine-tuning"),
    ],
)
def test_a_setting_without_effect_is_refused(settings, train_here, change, message):
    with pytest.raises(UserError, match=message):
        train_here(**settings | change)


def test_a_fully_tuned_model_is_evaluated_and_reported_as_it_was_trained(settings, train_here, evaluate_here):
    train_here(**settings, full_fine_tuning=True, objective="cot", instruction="Think.", max_image_tokens=4)
    folder = settings["output"]
    metrics, _ = evaluate_here("--no-generate", model=folder / "model", data=settings["data"], output=folder / "test")
    as_trained = {"instruction": "Think.", "max_image_tokens": 4, "reasoning": True, "model": str(folder / "model")}
    assert as_trained.items() <= metrics["settings"].items()
    [result], _ = find_results([folder])
    assert (result.method, result.settings["full_fine_tuning"]) == ("CoT-FT", True)


def test_a_profile_traces_two_steps(settings, train_here):
    train_here(**settings | {"steps": 4}, profile=True, startup_check=False)
    trace = json.loads(gzip.decompress((settings["output"] / "profile/rank-0.json.gz").read_bytes()))
    steps = {event["name"] for event in trace["traceEvents"] if event["name"].startswith("ProfilerStep")}
    assert steps == {"ProfilerStep#2", "ProfilerStep#3"}


def test_a_run_is_replaced_only_when_asked(settings, train_here, evaluate_here):
    train_here(**settings)
    folder = settings["output"]
    evaluate_here("--no-generate", adapter=folder / "adapter", data=settings["data"], output=folder / "test")
    evaluate_here("--no-generate", model=settings["model"], data=settings["data"], output=folder / "zero-shot")
    with pytest.raises(UserError, match="already holds a run"):
        train_here(**settings)
    with pytest.raises(UserError, match="adapter is an input of this command"):
        train_here(**settings, overwrite=True, adapter=settings["output"] / "adapter")
    train_here(**settings | {"steps": 1, "overwrite": True})
    assert len(read_metrics(settings)) == 1
    assert [path.parent.name for path in folder.glob("*/metrics.json")] == ["zero-shot"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["mask aligned top left", "positions without M-RoPE"])
def test_the_startup_check_stops_a_wrong_fast_path(settings, train_here, monkeypatch, fault, precision):
    monkeypatch.setattr("raft_fast.engine.selection.Trial", lambda *_: None)  # it would come first
    if fault == "mask aligned top left":
        monkeypatch.setattr(torch.Tensor, "tril_", lambda mask, diagonal: mask.tril())
    else:
        monkeypatch.setattr(QwenVL, "positions", Family.positions)
    with pytest.raises(UserError, match=r"differs from the model's own forward pass.*rows\.jsonl:1.*--sharing none"):
        train_here(**settings | {"precision": precision, "attention": "sdpa"})
    assert not any(settings["output"].iterdir())


@pytest.mark.gpu
def test_a_bf16_run_on_every_gpu_follows_the_plain_process(settings, tiny_model):
    adapter, recipe = tiny_model("qwen2_5_vl")[1], {"steps": 5, "lr": 1e-3, "beta": 1.0}
    settings |= recipe | {"precision": "auto", "adapter": adapter, "batch_size": 4, "unpaired": "keep"}
    settings |= {"shard_weights": "always"}
    status, log = launch(torch.cuda.device_count(), ROOT / "launch/train.py", *flags(settings), on_cpu=False)
    assert status == 0, log
    assert (
        "bfloat16" in log and "check passed: on two random layers and an image" in log and "attention: sdpa" not in log
    )
    expected = PlainRaft(settings["model"], adapter, settings["data"]).train(**recipe)
    assert [step["loss"] for step in read_metrics(settings)] == pytest.approx([s["loss"] for s in expected], rel=0.02)
