import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from raft_fast import cli
from raft_fast.cli import COMMANDS, run_command
from raft_fast.commands import demo
from raft_fast.commands.settings import resolve
from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.store.recipes import portable_settings, read_recipe
from raft_fast.store.run_folder import RunFolder
from tests.launching import RAFT_FAST, ROOT, write_recipe
from tests.release import surface


def parse(*arguments):
    return cli.parse("train", [str(argument) for argument in arguments])


def test_the_defaults_are_the_papers_recipe():
    config = parse("--local_rank=0", "--data", "rows.jsonl")
    assert (config.peak_lr, config.warmup_ratio, config.batch_size, config.objective_beta) == (1e-4, 0.05, 32, 1e-3)
    assert (config.lora_rank, config.lora_alpha, config.max_grad_norm, config.overwrite) == (4, 8, 1.0, False)
    assert parse(ROOT / "launch/recipes/paper.yaml", "--data", "rows.jsonl") == parse(
        "--data", "rows.jsonl", "--unpaired", "drop", "--decode", "free", "--lr", "1e-4"
    )
    assert config.unpaired == "keep"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_recipe(tmp_path, encoding):
    (tmp_path / "r.yaml").write_text("data: rows.jsonl\r\nlr: 3e-4\r\nsteps: 7\r\n", encoding)
    config = parse("--local_rank=1", tmp_path / "r.yaml", "--steps", 9, "--no-startup-check")
    assert config == TrainConfig(data="rows.jsonl", lr=3e-4, steps=9, startup_check=False)


def test_a_recipe_knows_the_home_folder_and_no_octal(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "r.yaml").write_text("data: ~/a.jsonl\nmodel: ~/m\ninstruction: ~/x\nseed: 0123\nsteps: 0x10")
    config = parse(tmp_path / "r.yaml")
    assert (config.data, config.model, config.instruction) == ((Path("/home/me/a.jsonl"),), "/home/me/m", "~/x")
    assert (config.seed, config.steps) == (123, 16)


@pytest.mark.parametrize(
    "given", ["--data a b --steps 2", "--data a --steps 2 --data b", "--data=a --data=b --steps 2"]
)
def test_several_files_are_all_read_and_replace_the_recipes(tmp_path, given):
    write_recipe(TrainConfig(data=[tmp_path / "x", tmp_path / "y"]), tmp_path / "r.yaml")
    assert parse(tmp_path / "r.yaml").data == (tmp_path / "x", tmp_path / "y")
    config = parse(tmp_path / "r.yaml", *given.split())
    assert (config.data, config.steps) == ((Path("a"), Path("b")), 2)


def test_any_flag_of_several_values_may_be_repeated():
    config = parse("--data", "a", "--lora-targets", "q_proj", "--lora-targets", "v_proj")
    assert config.lora_targets == ("q_proj", "v_proj")


def test_a_saved_configuration_is_a_recipe(tmp_path):
    config = TrainConfig(data=tmp_path, output=tmp_path, instruction="é: no", lora_targets=["q_proj"], lr=1e-5)
    write_recipe(config, tmp_path / "config.yaml")
    assert read_recipe(tmp_path / "config.yaml") == config.model_copy(update={"beta": 1e-3})


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("batchsize: 4", "unknown setting 'batchsize'; did you mean 'batch_size'?"),
        ("learning_rate: 0.1", "did you mean 'lr'?"),
        ("steps: 0", "steps is 0"),
        ("lr: .nan", "lr is nan"),
        ("sharing: some", "'all', 'pair' or 'none'"),
        ("lr: 1\nlr: 2", "'lr' is given twice"),
        ("lr: [", "not a valid YAML"),
        ("model: !!python/name:os.getcwd", "not a valid YAML"),
        ("format_version: 2", "this release reads 1"),
        ("steps: 3", "no training data"),
    ],
)
def test_a_bad_recipe_is_one_message(tmp_path, capsys, recipe, message):
    (tmp_path / "r.yaml").write_text(recipe)
    assert run_command("train", [str(tmp_path / "r.yaml")]) == 1
    error = capsys.readouterr().err
    assert error.startswith(f"error: {tmp_path / 'r.yaml'}: ")
    assert message in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-sise", 4], "--batch-size"),
        (["--steps", 0], "greater than 0"),
        (["--epochs", 1e308], "less than or equal to 1000000"),
        (["--memory-gb", 1e300], "less than or equal to 1000000"),
        (["--encoding", "x"], "unknown encoding"),
    ],
)
def test_a_bad_flag_is_an_error_that_helps(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        parse("--data", "rows.jsonl", *flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [[*RAFT_FAST[1:], "train"], ["launch/train.py"]])
def test_help_lists_every_setting_without_importing_anything_slow(command):
    python = [sys.executable, "-X", "importtime"]
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    result = subprocess.run([*python, *command, "--help"], check=True, **options)
    shown, imported = result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported and not imported & {"torch", "transformers", "deepspeed", "datasets", "httpx2", "scipy"}
    assert all(f"--{name.replace('_', '-')}" in shown for name in TrainConfig.model_fields)
    assert "Optimizer steps" in shown


def test_a_reader_that_has_gone_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*RAFT_FAST, "train", "--help"], cwd=ROOT, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(name, ["--help"])
    assert f"usage: raft-fast {name}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["prepare", "check", "sample", "train", "eval"])
def test_every_command_that_reads_rows_takes_an_encoding(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(name, ["--help"])
    assert "--encoding" in capsys.readouterr().out


def test_an_adapter_brings_its_settings_unless_a_recipe_or_a_flag_gives_others(tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).touch()
    trained = TrainConfig(model="mine", instruction="Think.", max_image_tokens=64, objective="cot", steps=7)
    write_recipe(trained, tmp_path / "recipe.yaml")
    (tmp_path / "r.yaml").write_text("instruction: Ponder.")
    config = parse(tmp_path / "r.yaml", "--data", "d", "--adapter", tmp_path, "--max-image-tokens", 9)
    assert config == TrainConfig(data="d", adapter=tmp_path, model="mine", instruction="Ponder.", max_image_tokens=9)
    evaluation = ["--data", "d", "--output", "o", "--adapter", str(tmp_path)]
    config = cli.parse("eval", evaluation)
    assert (config.model, config.instruction, config.max_image_tokens, config.reasoning) == ("mine", "Think.", 64, True)
    assert not cli.parse("eval", [*evaluation, "--no-reasoning"]).reasoning


def test_no_arguments_mean_the_example_which_replaces_only_its_own_run():
    assert parse("--local_rank=0") == demo.RECIPE.model_copy(update={"overwrite": True})
    assert parse("--output", "mine", "--steps", 2) == demo.RECIPE.model_copy(
        update={"output": Path("mine"), "steps": 2}
    )


def test_the_examples_held_out_badges_are_unseen(tmp_path):
    config = demo.with_demo_data(demo.RECIPE.model_copy(update={"output": tmp_path}))
    training, held_out = read_examples(config.data), read_examples(config.eval_data)
    assert len({row.images for row in training + held_out}) == len(training + held_out)
    assert {row.answer for row in training} == {row.answer for row in held_out} == set(training[0].choices)
    assert all(row.answer in row.positives[0] and row.answer not in "".join(row.negatives) for row in training)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_the_main_flags_first_and_the_others_by_section(name):
    shown = surface.help_text(name)
    boxes = dict(re.findall(r"─ ([a-z -]+) options ─+╮\n(.*?)\n╰", shown, re.DOTALL))
    assert next(iter(boxes)) == "main"
    main = [f"--{flag.replace('_', '-')}" for flag in COMMANDS[name].main_flags.split() if flag != "runs"]
    assert re.findall(r"^│ (--[a-z-]+)", boxes["main"], re.MULTILINE) == main
    assert name != "train" or "--lr " in boxes["optimizer"]


def test_an_unfinished_run_keeps_its_unpaired_unless_another_is_asked_for(tmp_path):
    command = ["--data", "rows.jsonl", "--output", tmp_path, "--steps", 3]
    stored = portable_settings(parse(*command, "--unpaired", "drop"))
    RunFolder(tmp_path).begin(parse(*command), {name: stored[name] for name in ("model", "steps", "lr", "unpaired")})
    assert parse(*command).unpaired == parse(*command, "--overwrite").unpaired == "drop"
    assert parse(*command, "--unpaired", "keep").unpaired == "keep"
    assert parse(*command, "--overwrite", "--lr", 1).unpaired == "keep"
    assert resolve(TrainConfig, {"data": "rows.jsonl", "output": tmp_path}, recipe={"steps": 3}).unpaired == "drop"
    (tmp_path / "adapter").mkdir()  # it is finished
    assert parse(*command, "--overwrite").unpaired == "keep"
