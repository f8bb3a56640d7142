"""What release 0.1.0 promised still holds. `write_fixtures.py` wrote `v0.1.0/` with that release's code.

These tests use the public surface alone, so they must pass unchanged however the package is arranged.
Commands that load a model run in a process of their own, on a CPU.
"""

import csv
import json
import os
import shutil
import socket
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import raft_fast
from raft_fast.cli import COMMANDS, run_command
from reference import tiny
from reference.trainer import PlainRaft
from tests.launching import read_lines
from tests.release import surface
from tests.release.stored import HERE, WRITTEN_IN, copy_of, read
from tests.training.victims import in_warm_process

FIXTURES = HERE / "v0.1.0"
# (flag, its default in the releases): its default now. CHANGELOG.md has the step that brings each back.
CHANGED_DEFAULTS = {
    ("--lr", "0.0001"): "None",
    ("--api-key-env", "OPENAI_API_KEY"): "None",
    ("--unpaired", "drop"): "keep",
    ("--generation-batch-size", "32"): "None",
    ("--compile", "False"): "None",
}
CHANGED_IN_SAMPLE = {("--batch-size", "32"): "None"}


def _run_commands(folder, commands, package):
    os.chdir(folder)
    if package:
        sys.path.insert(0, str(package.parent))
        for name in [name for name in sys.modules if name.partition(".")[0] == "raft_fast"]:
            del sys.modules[name]
    for status, name, *flags in commands:
        assert import_module("raft_fast.cli").run_command(name, list(map(str, flags)), "mine.py") == status, name


def run_apart(folder, *commands, package=None):
    """Each command starts with the exit status that it must have. Returns all that they printed."""
    status, printed = in_warm_process(_run_commands, folder, commands, package)
    assert status == 0, printed
    return printed


@pytest.mark.parametrize("release", ["a6300dc", "e53ae9d"])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_keeps_its_choices_and_its_default(command, release):
    """The flags of a6300dc include those of 0.1.0."""
    released, now = read(HERE / release / "flags.json")[command], surface.flags(command)
    changed = CHANGED_DEFAULTS | (CHANGED_IN_SAMPLE if command == "sample" else {})
    assert released
    for flag, then in released.items():
        assert set(then["choices"]) <= set(now[flag]["choices"]), flag
        assert then["several"] <= now[flag]["several"], flag
        assert then["opposite"] == now[flag]["opposite"], flag
        assert changed.get((flag, then["default"]), then["default"]) in (None, now[flag]["default"]), flag
    assert [flag for flag in now.keys() - released.keys() if now[flag]["default"] is None] == []


def test_the_kernels_take_the_arguments_that_they_took():
    now = surface.kernel_signatures()
    for name, released in read(FIXTURES / "kernels.json").items():
        positional = [each for each in released if each["kind"] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert [each for each in released if each not in now[name]] == [], name
        assert [each for each in now[name] if each not in released and each["default"] is None] == [], name


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """The release's files, once its adapter has been evaluated and exported, and its unfinished run resumed."""
    root = copy_of("v0.1.0", tmp_path_factory.mktemp("used"))
    evaluation = ["--data", "rows.jsonl", "--max-new-tokens", "4", "--precision", "float32", "--output", "again"]
    printed = run_apart(
        root,
        [0, "export", "--adapter", "finished/adapter", "--output", "merged"],
        [0, "eval", "--adapter", "finished/adapter", *evaluation],
        [0, "train", "unfinished/config.yaml"],
    )
    return root, printed


def test_an_adapter_predicts_what_it_predicted(used):
    root, _ = used
    released, now = (read_lines(root / folder / "predictions.jsonl") for folder in ("evaluation", "again"))
    assert len(released) == 4
    for then, row in zip(released, now, strict=True):
        for name, value in then.items():
            assert row[name] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), name
    then, metrics = (read(root / folder / "metrics.json") for folder in ("evaluation", "again"))
    assert then.keys() <= metrics.keys()
    for name, interval in then["intervals"].items():
        assert [metrics[name], *metrics["intervals"][name]] == pytest.approx(
            [then[name], *interval], rel=1e-4, abs=1e-9
        )


def test_an_adapter_is_merged_into_its_model(used):
    root, _ = used
    base, merged = (load_file(root / folder / "model.safetensors") for folder in ("model", "merged"))
    adapter, layer = load_file(root / "finished/adapter/adapter_model.safetensors"), "model.layers.0.mlp.down_proj"
    down, up = (adapter[f"base_model.model.{layer}.lora_{name}.weight"] for name in "AB")
    torch.testing.assert_close(merged[f"{layer}.weight"] - base[f"{layer}.weight"], 4 * up @ down, atol=1e-7, rtol=0)


def test_a_checkpoint_resumes_to_the_adapter_of_the_uninterrupted_run(used):
    root, printed = used
    assert "after step 2 of 4" in printed
    released, now = (read_lines(root / run / "metrics.jsonl") for run in ("finished", "unfinished"))
    assert now[:2] == read_lines(FIXTURES / "unfinished/metrics.jsonl")  # with their timings, so not run again
    assert [step["loss"] for step in now] == pytest.approx([step["loss"] for step in released], rel=1e-5)
    assert released[-1].keys() <= now[-1].keys()
    weights = [load_file(root / run / "adapter/adapter_model.safetensors") for run in ("unfinished", "finished")]
    torch.testing.assert_close(*weights)


def test_a_recipe_is_read_whole(used):
    root, _ = used
    released = yaml.safe_load((FIXTURES / "unfinished/config.yaml").read_text().replace(WRITTEN_IN, str(root)))
    now = yaml.safe_load((root / "unfinished/adapter/recipe.yaml").read_bytes())
    assert {name: now[name] for name in released} == released


def test_a_run_and_an_evaluation_are_reported(tmp_path):
    root = copy_of("v0.1.0", tmp_path)
    assert run_command("report", [str(root / "finished"), str(root / "evaluation"), "--output", str(root / "r")]) == 0
    rows = csv.DictReader((root / "r/results.csv").read_text("utf-8-sig").splitlines())
    reported, released = {row["metric"]: float(row["mean"]) for row in rows}, read(root / "evaluation/metrics.json")
    for name in ("accuracy", "rda", "answer_margin", "log_likelihood", "output_tokens"):
        assert reported[name] == released[name]
    assert (root / "r/loss.png").is_file()


def test_a_journal_asks_the_teacher_for_nothing_again(tmp_path, monkeypatch):
    monkeypatch.chdir(root := copy_of("v0.1.0", tmp_path))
    (root / "traces.jsonl").unlink()
    with socket.socket() as teacher:  # bound but not listening, so a request would fail the command
        teacher.bind(("127.0.0.1", 0))
        flags = f"--teacher sage --k 4 --base-url http://127.0.0.1:{teacher.getsockname()[1]}/v1"
        assert run_command("sample", f"--data questions.jsonl --output traces.jsonl {flags}".split()) == 0
    assert [len(row["positives"] + row["negatives"]) for row in read_lines(root / "traces.jsonl")] == [4, 4]
    for name in ("traces.jsonl", "traces.jsonl.completions"):
        assert read_lines(root / name) == read_lines(FIXTURES / name)


@pytest.fixture(scope="module")
def extended(tmp_path_factory, tiny_model):
    """Runs a copy of the package that has a user's objective and families, added as docs/extending.md shows."""
    root = copy_of("v0.1.0", tmp_path_factory.mktemp("extended"))
    package = shutil.copytree(Path(raft_fast.__file__).parent, root / "checkout/raft_fast")
    with (package / "objectives.py").open("a") as file:
        file.write("\n" + (HERE / "extensions/objective.txt").read_text())
    shutil.copy(HERE / "extensions/text_family.txt", package / "families/olmo2.py")
    shutil.copy(HERE / "extensions/capped_family.txt", package / "families/gemma2.py")
    shutil.copy(HERE / "extensions/vision_family.txt", package / "families/smolvlm.py")

    vision = tiny_model("smolvlm")[0]
    odd = shutil.copytree(vision, root / "odd")
    (odd / "config.json").write_text(json.dumps(read(odd / "config.json") | {"is_odd": True}))
    data = ["--data", "traces.jsonl", "--max-image-tokens", "4"]
    (root / "one.jsonl").write_text(json.dumps(tiny.rows([[]])[0]))
    gemma = ["--model", tiny_model("gemma2")[0], "--data", root / "one.jsonl"]
    printed = run_apart(
        root,
        [0, "eval", *gemma, "--no-generate", "--no-startup-check", "--layer-kernels", "triton", "--output", "capped"],
        [0, "eval", "--model", odd, *data, "--no-generate", "--output", "unpacked"],
        [0, "eval", "--model", tiny_model("olmo2")[0], "--data", "rows.jsonl", "--no-generate", "--output", "olmo2"],
        [0, "train", "--model", vision, *data, "--objective", "hinge", "--steps", "1", "--batch-size", "2"],
        package=package,
    )
    return root, printed


def test_an_objective_is_one_function_and_one_line(extended):
    root, printed = extended
    assert "hinge saw 3 sequences an example, with beta 0.1" in printed
    assert read_lines(root / "runs/raft/metrics.jsonl")[0]["loss"] > 0
    assert yaml.safe_load((root / "runs/raft/adapter/recipe.yaml").read_bytes())["objective"] == "hinge"


def test_a_family_is_one_file_and_its_methods_are_called(extended):
    root, printed = extended
    assert read(root / "olmo2/metrics.json")["rows"] == 4
    for method in ("softcaps", "image_text", "_limit_image_size", "positions", "decoder_inputs"):
        assert f"called {method}" in printed
    assert "not packed, and shares rows in its own forward pass: this user's family refuses it" in printed


def test_a_familys_norm_offset_and_soft_caps_give_the_stock_models_scores(extended, tiny_model):
    """The fused norms run, with no check before them to fall back on."""
    root, _ = extended
    [row], [scored] = read_lines(root / "one.jsonl"), read_lines(root / "capped/predictions.jsonl")
    stock = PlainRaft(*tiny_model("gemma2"), root / "one.jsonl")
    with stock.model.disable_adapter():
        expected = stock.logprobs(row, row["question"], row["answer"]).sum().item()
    assert scored["answer_logprob"] == pytest.approx(expected, rel=1e-4)
