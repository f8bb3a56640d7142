import json
import subprocess
import sys

import pytest
import torch

from raft_fast.errors import UserError
from raft_fast.models.packed_model import PackedModel
from raft_fast.models.qwen2_5_vl import Qwen25VL
from tests import tiny
from tests.launching import ROOT, launch
from tests.plain import PlainRaft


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


def flags(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def read_metrics(settings):
    return [json.loads(line) for line in (settings["output"] / "metrics.jsonl").read_text().splitlines()]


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
        "attention: sdpa (a fallback",
        "loss: fused, on torch",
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


def test_raft_fast_train_runs_without_a_launcher_and_counts_what_it_leaves_out(settings):
    program = "import sys; sys.path.append('kernels'); from raft_fast.cli import main; sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", program, "train", *flags(settings)], cwd=ROOT, capture_output=True, text=True
    )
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


def test_a_run_is_replaced_only_when_asked(settings, train_here):
    train_here(**settings)
    with pytest.raises(UserError, match="already holds a run"):
        train_here(**settings)
    with pytest.raises(UserError, match="holds the adapter that this run starts from"):
        train_here(**settings, overwrite=True, adapter=settings["output"] / "adapter")
    train_here(**settings | {"steps": 1, "overwrite": True})
    assert len(read_metrics(settings)) == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["mask aligned top left", "positions without M-RoPE"])
def test_the_startup_check_stops_a_wrong_fast_path(settings, train_here, monkeypatch, fault, precision):
    if fault == "mask aligned top left":
        monkeypatch.setattr(torch.Tensor, "tril_", lambda mask, diagonal: mask.tril())
    else:
        monkeypatch.delattr(Qwen25VL, "positions")
    with pytest.raises(UserError, match=r"differs from the model's own forward pass.*rows\.jsonl:1.*--sharing none"):
        train_here(**settings | {"precision": precision, "attention": "sdpa"})
    assert not settings["output"].exists()


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_rows(settings, train_here, monkeypatch):
    forward = PackedModel.forward
    monkeypatch.setattr(PackedModel, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * torch.nan)
    with pytest.raises(UserError, match=r"step 1: .* not finite.*rows\.jsonl:4"):
        train_here(**settings, startup_check=False)
    assert not (settings["output"] / "adapter").exists()


@pytest.mark.gpu
def test_a_bf16_run_on_every_gpu_follows_the_plain_process(settings, tiny_model):
    adapter, recipe = tiny_model("qwen2_5_vl")[1], {"steps": 5, "lr": 1e-3, "beta": 1.0}
    settings |= recipe | {"precision": "auto", "adapter": adapter, "batch_size": 4, "unpaired": "keep"}
    settings |= {"zero_persistence_threshold": 0, "zero_reuse_distance": 0}
    status, log = launch(torch.cuda.device_count(), ROOT / "launch/train.py", *flags(settings), on_cpu=False)
    assert status == 0, log
    assert "bfloat16" in log and "on triton" in log and "attention: sdpa" not in log
    expected = PlainRaft(settings["model"], adapter, settings["data"]).train(**recipe)
    assert [step["loss"] for step in read_metrics(settings)] == pytest.approx([s["loss"] for s in expected], rel=0.02)
