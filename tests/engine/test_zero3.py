"""Two ZeRO ranks against one plain AdamW process."""

import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from raft_fast.evaluation.settings import EvalConfig
from reference import tiny
from reference.loss import relative_error
from reference.trainer import PlainRaft, save_random_adapter, stock_model
from tests.evaluation.test_ranking import NAMES
from tests.launching import read_lines
from tests.model.test_quantization import rounded_copy
from tests.warm_ranks import launch_warm

RECIPE = {"steps": 3, "lr": 1e-3, "beta": 5.0}
SHARDED, ONE_AT_A_TIME = {"shard_weights": "always"}, {"micro_batch_tokens": 1}
FULL = {"full_fine_tuning": True, "adapter": None}
NO_IMAGES, ONE_IMAGE = [[]] * 5, [["a.png"], [], [], [], []]
MANY_IMAGES = [["a.png", "c.png"], ["b.png"], [], ["a.png"], ["c.png"]]

# name: family, images, settings of the method, other settings. With "begun_with", a run resumes in another mode.
CASES = {
    "whole weights": ("qwen3_vl", MANY_IMAGES, {}, ONE_AT_A_TIME | {"workers": 2, "checkpointed_layers": 1}),
    "a rank without examples": ("qwen2", [[]], {}, {}),
    "a sharded rank without examples": ("qwen2", [[]], {}, SHARDED | {"loss_backend": "triton"}),
    "uneven micro-batches": ("gemma2", NO_IMAGES, {}, SHARDED | ONE_AT_A_TIME),
    "tied head, other options": (
        "llama",
        NO_IMAGES,
        {"sft_average": "token", "reward": "mean_logprob", "max_grad_norm": 0, "weight_decay": 0.5},
        SHARDED | {"sharing": "pair", "micro_batch_tokens": 300, "checkpointed_layers": 2},
    ),
    "one rank has an image": ("qwen2_5_vl", ONE_IMAGE, {}, SHARDED | {"image_cache_mb": 0}),
    "one rank has a cached image": ("smolvlm", ONE_IMAGE, {}, SHARDED | ONE_AT_A_TIME),
    "many images": ("qwen3_vl", MANY_IMAGES, {}, SHARDED | ONE_AT_A_TIME | {"checkpointed_layers": 1}),
    "our layers": ("qwen3", NO_IMAGES[:2], {}, SHARDED | {"layer_kernels": "triton", "checkpointed_layers": 1}),
    "another model": ("granite", NO_IMAGES, {}, SHARDED | {"micro_batch_tokens": 600, "checkpointed_layers": 1}),
    "shared rows with images": ("gemma3", MANY_IMAGES, {}, SHARDED | ONE_AT_A_TIME | {"image_cache_mb": 0}),
    "shared rows with cross-attention": ("mllama", [["a.png"], ["b.png"], ["a.png"]], {}, SHARDED | ONE_AT_A_TIME),
    "ZeRO-2": ("qwen2", NO_IMAGES, {}, {"zero_stage": 2, "begun_with": SHARDED | {"zero_stage": 3}}),
    "all offloaded": (
        "qwen2",
        NO_IMAGES,
        {},
        ONE_AT_A_TIME | {"offload": "all", "begun_with": {"offload": "optimizer"}},
    ),
    "the tower's adapter": ("qwen2_5_vl", ONE_IMAGE, {}, SHARDED | ONE_AT_A_TIME | {"train_vision": True}),
    "full": ("llama", NO_IMAGES, {}, FULL | ONE_AT_A_TIME | {"begun_with": {"zero_stage": 2}}),
    "full, frozen tower": ("smolvlm", ONE_IMAGE, {}, FULL | SHARDED | {"checkpointed_layers": 1}),
    "full, ZeRO-2": (
        "qwen2_5_vl",
        ONE_IMAGE,
        {},
        FULL | ONE_AT_A_TIME | {"zero_stage": 2, "train_vision": True, "begun_with": {"zero_stage": 3}},
    ),
}
RANKED = {"uneven searches": MANY_IMAGES[:3], "a rank without rows": ONE_IMAGE[:1]}
UNCOMPARED = {
    "bf16": {"precision": "bfloat16", "plan": {"kept_parameters": 120_000}},
    "bf16, whole weights": {"precision": "bfloat16", "shard_weights": "never"},
    "bf16, all offloaded": {"precision": "bfloat16", "offload": "all"},
    "float16": {"precision": "float16", "batch_size": 1},
    "float16, whole weights": {"precision": "float16", "batch_size": 1, "shard_weights": "never"},
    "one example a step": {"batch_size": 1, "shard_weights": "never"},
    **({"nf4": {"quantize": "nf4", "shard_weights": "auto"}} if find_spec("bitsandbytes") else {}),
    "fp8": {"quantize": "fp8", "shard_weights": "auto"},
    "new adapter": {"adapter": None},
    "dpo": {"objective": "dpo", "beta": 0.1, "unpaired": "drop", "batch_size": 3, "micro_batch_tokens": 1},
    "image cache": {"shard_weights": "never", "image_cache_mb": 1},
    "full, bf16": FULL | {"precision": "bfloat16", "shard_weights": "auto"},
    "full, bf16, ZeRO-2": FULL | {"precision": "bfloat16", "shard_weights": "auto", "zero_stage": 2},
}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    settings = {}
    for name, (family, images, method, execution) in CASES.items():
        folder = tmp_path_factory.mktemp("run")
        model, adapter = tiny_model(family)
        if execution.get("train_vision"):
            adapter = save_random_adapter(model, folder / "adapter", r".*(_proj|qkv|mlp\.0)")
        data = tiny.write_rows(folder, tiny.rows(images))
        paths = {"model": str(model), "adapter": adapter, "data": data, "eval_data": data, "output": folder / "out"}
        fixed = {"batch_size": len(images), "unpaired": "keep", "precision": "float32"}
        fixed |= {"max_new_tokens": 3, "generation_batch_size": 2}
        settings[name] = paths | fixed | RECIPE | method | execution
    for name, change in UNCOMPARED.items():
        brief = {"output": tmp_path_factory.mktemp("out"), "eval_data": None, "startup_check": False}
        settings[name] = settings["one rank has an image"] | change | brief
    deep = tiny.save_model("qwen2", tmp_path_factory.mktemp("deep"), num_hidden_layers=12)
    brief = {"output": tmp_path_factory.mktemp("out"), "eval_data": None, "startup_check": False}
    settings["deep"] = settings["uneven micro-batches"] | brief | {"model": str(deep), "adapter": None}
    # DeepSpeed keeps nothing gathered until it has recorded the order of the modules, so this one does not resume.
    settings["full, unbroken"] = {key: value for key, value in settings["full"].items() if key != "begun_with"}
    settings["full, unbroken"] |= brief | {"output": tmp_path_factory.mktemp("out")}
    for name in ("whole weights", "full, unbroken", "deep"):
        settings[name]["counts_gathers"] = True
    for name in ("whole weights", "one rank has an image", "another model", "all offloaded", "full, frozen tower"):
        settings[name]["validates_first"] = True
    for name, shard in (("replicated evaluation", False), ("sharded evaluation", True)):
        shared = {key: value for key, value in settings["many images"].items() if key in EvalConfig.model_fields}
        settings[name] = shared | {"shard": shard, "output": tmp_path_factory.mktemp("out")}
    for name, images in RANKED.items():
        folder = tmp_path_factory.mktemp("ranked")
        own = {"data": tiny.write_rows(folder, tiny.rows(images)), "output": folder / "out", "startup_check": False}
        settings[name] = settings["sharded evaluation"] | own | {"classes": NAMES, "decode": "ranked"}
    cases = tmp_path_factory.mktemp("cases") / "cases.json"
    cases.write_text(json.dumps(list(settings.values()), default=str))
    status, output = launch_warm(2, Path(__file__).with_name("several_runs.py"), cases)
    assert status == 0, output[-6000:]
    return settings


def read_metrics(run):
    return read_lines(run["output"] / "metrics.jsonl")


def seen(run, rank=0):
    return json.loads((run["output"] / f"seen-{rank}.json").read_text())


def saved_weights(run):
    if run.get("full_fine_tuning"):
        return dict(stock_model(run["output"] / "model").named_parameters())
    model = PeftModel.from_pretrained(stock_model(run["model"]), run["output"] / "adapter")
    return {name: value for name, value in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_follow_one_plain_process(runs, name):
    run, method = runs[name], CASES[name][2]
    plain = PlainRaft(run["model"], run["adapter"], run["data"])
    if not run.get("train_vision"):
        plain.trained = {name: value for name, value in plain.trained.items() if not re.search("vis|connector", name)}
    start = {name: value.detach().clone() for name, value in plain.trained.items()}
    history = plain.train(**RECIPE, **method)

    for step, (ours, theirs) in enumerate(zip(read_metrics(run), history, strict=True), 1):
        assert ours["step"] == step
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
    assert seen(run)["steps"] == ([3] if "begun_with" in run else [1, 2, 3])
    saved = saved_weights(run)
    moved = [torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (saved, plain.trained)]
    assert relative_error(*moved) < 1e-3  # of how far the weights moved, not of their size

    held_out = read_lines(run["output"] / "validation_metrics.jsonl")[-1]
    with torch.no_grad():
        sft, _, rda = plain.terms()
    assert (held_out["sft_loss"], held_out["rda"]) == pytest.approx((sft.item(), rda), rel=1e-4)
    generated = [row["output"] for row in read_lines(run["output"] / "predictions/step-3.jsonl")]
    assert generated == [plain.generate(row, row["question"], 3)[0] for row in plain.rows]


def test_the_model_is_sharded_as_it_loads(runs):
    for name in ("many images", "all offloaded", "full", "sharded evaluation"):
        assert seen(runs[name])["head"]["held"] == seen(runs[name])["head"]["whole"] // 2


def test_with_memory_to_spare_a_step_gathers_only_what_trains_and_that_once(runs):
    for name in ("whole weights", "full, unbroken"):
        assert seen(runs[name])["micro_batches"] > 1
        assert seen(runs[name])["gathered"] == sum(value.numel() for value in saved_weights(runs[name]).values())


def test_whole_weights_keep_the_stock_linear(runs):
    """DeepSpeed's holds on to every input. This is the launch's first run, before a sharded one installs it."""
    assert (seen(runs["whole weights"])["linear"], seen(runs["deep"])["linear"]) == ("linear", "zero3_linear_wrap")


def test_sharded_layers_are_released_and_so_gathered_twice_a_micro_batch(runs):
    deep = seen(runs["deep"])
    assert 1.5 < deep["gathered"] / deep["parameters"] / deep["micro_batches"] < 2.2


def test_an_image_is_encoded_once_for_all_ranks_and_steps(runs):
    assert sum((Counter(seen(runs["image cache"], rank).get("encoded")) for rank in (0, 1)), Counter()) == {"a.png": 1}


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("bf16", "one rank has an image"),
        ("bf16, all offloaded", "one rank has an image"),
        ("bf16, whole weights", "one rank has an image"),
        ("full, bf16", "full, bf16, ZeRO-2"),
    ],
)
def test_bf16_keeps_what_trains_in_float32_and_stays_near_another_run(runs, name, exact):
    losses = [[step["loss"] for step in read_metrics(runs[each])] for each in (name, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    trained = [value for key, value in saved_weights(runs[name]).items() if "language_model.layers" in key]
    assert trained and all(not torch.equal(value, value.bfloat16().float()) for value in trained)
    frequencies = {key: value.tolist() for key, value in stock_model(runs[name]["model"]).named_buffers()}
    assert seen(runs[name])["buffers"] == seen(runs[exact])["buffers"] == frequencies


@pytest.mark.parametrize("name", ["float16", "float16, whole weights"])
def test_float16_repeats_a_step_that_overflows_on_one_rank_and_follows_float32(runs, name):
    ours, exact = read_metrics(runs[name]), read_metrics(runs["one example a step"])
    assert 1 < ours[0]["loss_scale"] < 2**16
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in exact], rel=0.02)


def test_two_ranks_with_4_bit_weights_follow_one_plain_process(runs, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = runs["nf4"]
    history = PlainRaft(rounded_copy(run["model"], tmp_path), run["adapter"], run["data"]).train(**RECIPE)
    for ours, theirs in zip(read_metrics(run), history, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)


def test_two_ranks_with_fp8_weights_keep_one_adapter_and_start_as_one_rank(runs, tmp_path, train_here):
    """FP8's rounding depends on how the rows are packed, so the losses are only near."""
    two = runs["fp8"]
    train_here(**(one := two | {"output": tmp_path, "steps": 1}))
    assert read_metrics(two)[0]["loss"] == pytest.approx(read_metrics(one)[0]["loss"], rel=0.05)
    assert seen(two, 0)["trained"] == seen(two, 1)["trained"]
    assert read_metrics(two)[-1]["loss"] < read_metrics(two)[0]["loss"]


@pytest.mark.parametrize("name", ["replicated evaluation", "sharded evaluation"])
def test_two_ranks_evaluate_as_one_plain_process(runs, name):
    run = runs[name]
    plain, predictions = (
        PlainRaft(run["model"], run["adapter"], run["data"]),
        read_lines(run["output"] / "predictions.jsonl"),
    )
    for row, prediction in zip(plain.rows, predictions, strict=True):
        assert (prediction["id"], prediction["output"]) == (row["id"], plain.generate(row, row["question"], 3)[0])
        expected = plain.logprobs(row, row["question"], row["answer"]).sum().item()
        assert prediction["answer_logprob"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", RANKED)
def test_two_sharded_ranks_rank_as_one_plain_process(runs, name):
    run = runs[name]
    plain = PlainRaft(run["model"], run["adapter"], run["data"])
    for row, prediction in zip(plain.rows, read_lines(run["output"] / "predictions.jsonl"), strict=True):
        with torch.no_grad():
            scores = torch.stack([plain.logprobs(row, row["question"], answer).sum() for answer in NAMES])
        likeliest = scores.softmax(0).topk(5)
        assert [entry["answer"] for entry in prediction["top"]] == [NAMES[index] for index in likeliest.indices]
        probabilities = [entry["probability"] for entry in prediction["top"]]
        assert probabilities == pytest.approx(likeliest.values.tolist(), rel=0.0101)  # unscored ones hold up to 1%


@pytest.mark.parametrize(("name", "micro_batch_tokens"), [("new adapter", 1), ("dpo", 8192)])
def test_one_rank_trains_the_same_as_two(runs, tmp_path, train_here, name, micro_batch_tokens):
    two = runs[name]
    one = two | {"output": tmp_path / "out", "micro_batch_tokens": micro_batch_tokens}
    train_here(**one)
    for ours, theirs in zip(read_metrics(one), read_metrics(two), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
        assert ours.get("reasoning_share", -1) == pytest.approx(theirs.get("reasoning_share", -1), rel=1e-4)
    assert all("language_model" in name for name in saved_weights(two))
