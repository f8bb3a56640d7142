"""Two ZeRO-3 ranks against one plain AdamW process."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from raft_fast.config import EvalConfig
from tests import tiny
from tests.launching import launch, read_lines
from tests.naive import relative_error
from tests.plain import PlainRaft, stock_model

RECIPE = {"steps": 5, "lr": 1e-3, "beta": 5.0}
SHARDED = {"zero_persistence_threshold": 0, "zero_reuse_distance": 0, "zero_prefetch": 0}
NO_IMAGES, ONE_IMAGE = [[]] * 5, [["a.png"], [], [], [], []]
MANY_IMAGES = [["a.png", "c.png"], ["b.png"], [], ["a.png"], ["c.png"]]

# name: family, images, settings of the method, settings that must not change the result
CASES = {
    "text": ("qwen2", NO_IMAGES, {}, {}),
    "uneven micro-batches": ("qwen2", NO_IMAGES, {}, {"micro_batch_tokens": 1, "activation_checkpointing": False}),
    "a rank without examples": ("qwen2", [[]], {}, {}),
    "tied head, other options": (
        "llama",
        NO_IMAGES,
        {"sft_average": "token", "reward": "mean_logprob", "max_grad_norm": 0, "weight_decay": 0.5},
        {"sharing": "pair", "micro_batch_tokens": 200},
    ),
    "one rank has an image": ("qwen2_5_vl", ONE_IMAGE, {}, {"image_cache_mb": 0}),
    "one rank has a cached image": ("smolvlm", ONE_IMAGE, {}, {"micro_batch_tokens": 1}),
    "prefetching": (
        "qwen2_5_vl",
        MANY_IMAGES,
        {},
        {"zero_prefetch": 20_000, "zero_reuse_distance": 30_000, "micro_batch_tokens": 1},
    ),
    "triton": ("qwen2", NO_IMAGES[:2], {}, {"loss_backend": "triton"}),
}
UNCOMPARED = {
    "bf16": {"precision": "bfloat16"},
    "new adapter": {"adapter": None},
    "dpo": {"objective": "dpo", "beta": 0.1, "unpaired": "drop", "batch_size": 3, "micro_batch_tokens": 1},
}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    settings = {}
    for name, (family, images, method, execution) in CASES.items():
        folder = tmp_path_factory.mktemp("run")
        model, adapter = tiny_model(family)
        data = tiny.write_rows(folder, tiny.rows(images))
        paths = {"model": str(model), "adapter": adapter, "data": data, "eval_data": data, "output": folder / "out"}
        fixed = {"batch_size": len(images), "unpaired": "keep", "precision": "float32"}
        fixed |= {"max_new_tokens": 4, "generation_batch_size": 2}
        settings[name] = paths | fixed | RECIPE | SHARDED | method | execution
    for name, change in UNCOMPARED.items():
        settings[name] = settings["one rank has an image"] | change | {"output": tmp_path_factory.mktemp("out")}
    for name, shard in (("replicated evaluation", False), ("sharded evaluation", True)):
        shared = {key: value for key, value in settings["prefetching"].items() if key in EvalConfig.model_fields}
        settings[name] = shared | {"shard": shard, "output": tmp_path_factory.mktemp("out")}
    cases = tmp_path_factory.mktemp("cases") / "cases.json"
    cases.write_text(json.dumps(list(settings.values()), default=str))
    status, output = launch(2, Path(__file__).with_name("several_runs.py"), cases)
    assert status == 0, output[-6000:]
    return settings


def read_metrics(run):
    return read_lines(run["output"] / "metrics.jsonl")


def saved_weights(run):
    model = PeftModel.from_pretrained(stock_model(run["model"]), run["output"] / "adapter")
    return {name: value for name, value in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_follow_one_plain_process(runs, name):
    run, method = runs[name], CASES[name][2]
    plain = PlainRaft(run["model"], run["adapter"], run["data"])
    start = {name: value.detach().clone() for name, value in plain.trained.items()}
    history = plain.train(**RECIPE, **method)

    for step, (ours, theirs) in enumerate(zip(read_metrics(run), history, strict=True), 1):
        assert ours["step"] == step
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
    saved = saved_weights(run)
    moved = [torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (saved, plain.trained)]
    assert relative_error(*moved) < 1e-3  # of how far the weights moved, not of their size

    held_out = read_lines(run["output"] / "validation_metrics.jsonl")[-1]
    sft, _, rda = plain.terms()
    assert (held_out["sft_loss"], held_out["rda"]) == pytest.approx((sft.item(), rda), rel=1e-4)
    generated = [row["output"] for row in read_lines(run["output"] / "predictions/step-5.jsonl")]
    assert generated == [plain.generate(row, row["question"], 4)[0] for row in plain.rows]


def test_the_model_is_sharded_as_it_loads(runs):
    for run in (run for run in runs.values() if run.get("shard", True)):
        head = json.loads((run["output"] / "head_as_loaded.json").read_text())
        assert (head["own"], head["gathered"]) == (head["whole"] // 2, 0)


def test_bf16_keeps_the_adapter_in_float32_and_stays_near_the_float32_run(runs):
    losses = [[step["loss"] for step in read_metrics(runs[name])] for name in ("bf16", "one rank has an image")]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert all(not torch.equal(value, value.bfloat16().float()) for value in saved_weights(runs["bf16"]).values())


@pytest.mark.parametrize("name", ["replicated evaluation", "sharded evaluation"])
def test_two_ranks_evaluate_as_one_plain_process(runs, name):
    run = runs[name]
    plain, predictions = (
        PlainRaft(run["model"], run["adapter"], run["data"]),
        read_lines(run["output"] / "predictions.jsonl"),
    )
    for row, prediction in zip(plain.rows, predictions, strict=True):
        assert (prediction["id"], prediction["output"]) == (row["id"], plain.generate(row, row["question"], 4)[0])
        expected = plain.logprobs(row, row["question"], row["answer"]).sum().item()
        assert prediction["answer_logprob"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "micro_batch_tokens"), [("new adapter", 1), ("dpo", 8192)])
def test_one_rank_trains_the_same_as_two(runs, tmp_path, train_here, name, micro_batch_tokens):
    two = runs[name]
    one = two | {"output": tmp_path / "out", "micro_batch_tokens": micro_batch_tokens}
    train_here(**one)
    for ours, theirs in zip(read_metrics(one), read_metrics(two), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    assert all("language_model" in name for name in saved_weights(two))
