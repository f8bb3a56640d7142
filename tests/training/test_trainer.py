import gzip
import json
import signal
from collections import Counter

import pytest
import torch
from transformers import AutoProcessor, GenerationConfig

from raft_fast.engine import start
from raft_fast.engine.ranks import Ranks
from raft_fast.errors import Stopped, UserError
from raft_fast.model import attention
from raft_fast.model.generate import Generator
from raft_fast.model.packed import PackedModel
from raft_fast.model.vision import ImageFeatures
from raft_fast.training import loop
from raft_kernels import lora
from reference import tiny
from reference.trainer import PlainRaft
from tests.launching import read_lines


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([["a.png"], ["a.png", "c.png"], [], ["b.png"]]))
    paths = {"model": str(tiny_model("qwen2_5_vl")[0]), "data": data, "output": tmp_path / "out"}
    return paths | {"steps": 3, "batch_size": 4, "unpaired": "keep", "precision": "float32"}


@pytest.mark.parametrize(
    ("change", "cache_bytes", "expected"),
    [
        ({}, None, {"a.png": 1, "b.png": 1, "c.png": 1}),
        ({}, 2 * 8 * 64 * 4, {"a.png": 1, "b.png": 1, "c.png": 3}),  # c is larger, and does not fit
        ({"train_vision": True}, None, {"a.png": 3, "b.png": 3, "c.png": 3}),
    ],
)
def test_the_image_cache_is_bounded_and_off_when_the_tower_trains(
    settings, train_here, monkeypatch, change, cache_bytes, expected
):
    encoded, run_encoder = Counter(), ImageFeatures.run_encoder

    def counting(features, model, pixels, device):
        encoded.update(image.path.name for image in pixels.images)
        return run_encoder(features, model, pixels, device)

    monkeypatch.setattr(ImageFeatures, "run_encoder", counting)
    if cache_bytes:
        monkeypatch.setattr(start, "host_bytes", lambda: 4 * cache_bytes)
    train_here(**settings | change, startup_check=False)
    assert encoded == expected


def test_our_part_of_a_step_has_one_reduction_however_many_micro_batches(settings, train_here, monkeypatch):
    events, take_step = [], loop.take_step

    def record(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(name) or stock(*arguments))

    def recording(*arguments):
        events.clear()
        metrics = take_step(*arguments)
        assert events == ["forward"] * 4 + ["_reduce"] * (2 if "reasoning_share" in metrics[0] else 1)
        return metrics

    record(Ranks, "_reduce")
    record(PackedModel, "forward")
    monkeypatch.setattr(loop, "take_step", recording)
    train_here(**settings, micro_batch_tokens=1, startup_check=False)
    assert len(read_lines(settings["output"] / "metrics.jsonl")) == 3


def test_running_out_of_memory_names_the_settings_to_change(settings, train_here, monkeypatch):
    monkeypatch.setattr(PackedModel, "forward", lambda model, batch: batch.tokens.new_empty(2**50))
    with pytest.raises(UserError, match=r"out of memory.*--micro-batch-tokens 300; --quantize nf4"):
        train_here(**settings, micro_batch_tokens=600, startup_check=False)


def test_out_of_memory_in_validation_names_the_generation_batch_size_which_a_resume_may_change(
    settings, train_here, monkeypatch
):
    metrics, generate = settings["output"] / "metrics.jsonl", Generator._generate_batch

    def greedy_after_training(*arguments):
        return torch.empty(2**50) if metrics.exists() and read_lines(metrics) else generate(*arguments)

    monkeypatch.setattr(Generator, "_generate_batch", greedy_after_training)
    settings |= {"eval_data": settings["data"], "max_new_tokens": 1, "startup_check": False}
    with pytest.raises(UserError, match=r"out of memory. Try, in this order: a lower --generation-batch-size"):
        train_here(**settings)
    trained = read_lines(metrics)
    monkeypatch.undo()
    train_here(**settings, generation_batch_size=2)
    assert read_lines(metrics) == trained and len(trained) == 3
    assert (settings["output"] / "predictions/step-3.jsonl").exists()


def test_full_fine_tuning_saves_greedy_generation_settings(tmp_path, train_here):
    model, data = tiny.save_model("llama", tmp_path / "model"), tiny.write_rows(tmp_path, tiny.rows([[]]))
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=2).save_pretrained(model)
    recipe = {"steps": 1, "batch_size": 1, "max_new_tokens": 1, "full_fine_tuning": True}
    train_here(model=str(model), data=data, eval_data=data, output=tmp_path / "out", **recipe)
    saved = GenerationConfig.from_pretrained(tmp_path / "out/model")
    assert not saved.do_sample and saved.temperature != 0.3 and saved.eos_token_id == [2]


def test_a_stopped_run_has_loaded_one_tokenizer_and_leaves_no_signal_handler(
    settings, train_here, evaluate_here, monkeypatch
):
    loads, load, take_step = [], AutoProcessor.from_pretrained, loop.take_step
    monkeypatch.setattr(
        AutoProcessor, "from_pretrained", lambda *given, **named: loads.append(1) or load(*given, **named)
    )
    monkeypatch.setattr(loop, "take_step", lambda *given: signal.raise_signal(signal.SIGTERM) or take_step(*given))
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(Stopped):
        train_here(**settings, startup_check=False)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    evaluate_here("--no-generate", model=settings["model"], data=settings["data"], output=settings["output"] / "test")
    assert len(loads) == 2


def test_profile_writes_a_trace_with_the_fused_loss_in_it(settings, train_here):
    train_here(**settings, profile=True, startup_check=False)
    trace = json.loads(gzip.decompress((settings["output"] / "profile/rank-0.json.gz").read_bytes()))
    assert "raft_kernels::logprobs" in {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["LoRA's gradient", "a shared key's gradient"])
def test_the_startup_check_stops_a_wrong_backward_pass(settings, train_here, monkeypatch, fault, precision):
    if fault == "LoRA's gradient":
        monkeypatch.setattr(lora, "float32_product", lambda left, right: 1.3 * left.float() @ right.float())
    else:
        overwriting = lambda ctx, rows: (rows.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], rows), None)  # noqa: E731
        monkeypatch.setattr(attention._GatherRows, "backward", overwriting)
    with pytest.raises(UserError, match=r"gradients differ.*--sharing none"):
        train_here(**settings | {"precision": precision})


@pytest.mark.parametrize("family", ["gemma2", "mistral", "qwen3", "qwen2_vl", "gpt2", "qwen3_moe"])
def test_a_family_trains_and_then_answers_as_the_plain_model_does(tiny_model, tmp_path, train_here, caplog, family):
    caplog.set_level("INFO", "raft_fast")
    model = tmp_path / "model"
    tiny.save_model(family, model)
    data, output = tiny.write_rows(tmp_path, tiny.rows([["a.png"] * ("vl" in family), []])), tmp_path / "out"
    recipe = {"steps": 2, "batch_size": 2, "lr": 0.01, "max_new_tokens": 4, "precision": "float32"}
    train_here(model=str(model), data=data, eval_data=data, output=output, **recipe)
    plain = PlainRaft(model, output / "adapter", data)
    before, after = (line["sft_loss"] for line in read_lines(output / "validation_metrics.jsonl"))
    assert before > after == pytest.approx(plain.terms()[0].item(), rel=1e-4)
    generated = [row["output"] for row in read_lines(output / "predictions/step-2.jsonl")]
    assert generated == [plain.generate(row, row["question"], 4)[0] for row in plain.rows]
    assert ("it is not packed" in caplog.text) == (family in tiny.OTHER_MODELS)


@pytest.mark.gpu
def test_on_a_gpu_no_micro_batch_waits_for_the_device(settings, train_here, monkeypatch):
    take_step, reduce = loop.take_step, Ranks.sum

    def strict(engine, inputs, *rest):
        torch.cuda.set_sync_debug_mode("error" if inputs.step > 1 else "default")  # the first step tunes
        return take_step(engine, inputs, *rest)

    monkeypatch.setattr(loop, "take_step", strict)
    monkeypatch.setattr(
        Ranks, "sum", lambda *arguments: torch.cuda.set_sync_debug_mode("default") or reduce(*arguments)
    )
    try:
        train_here(**settings | {"precision": "bfloat16"})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(read_lines(settings["output"] / "metrics.jsonl")) == 3
