"""Runs each of the paper's scripts with stand-ins that only record their arguments, and parses every command."""

import os
import subprocess
from pathlib import Path

import pytest

from raft_fast import cli
from raft_fast.config import check_settings
from tests.launching import ROOT, write_recipe

VL, TEXT = "Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
# script: its splits, its trainings, their model, and a setting with the values that it takes
SCRIPTS = {
    "table1": (3, 9, VL, "objective", {"sft", "cot", "raft"}),
    "table2": (15, 45, VL, "steps", {400, 800, 1600}),
    "table3": (8, 48, VL, "objective_beta", {0, 0.1, 2, 0.001}),
    "table4": (2, 8, TEXT, "objective", {"sft", "cot", "dpo", "raft"}),
    "table6": (1, 6, VL, "without", {"neither", "positive", "negative"}),
    "beta_sweep": (1, 5, VL, "objective_beta", {1e-4, 1e-3, 1e-2, 0.1, 1}),
    "teacher_sweep": (8, 32, VL, "objective", {"raft"}),
}


@pytest.mark.parametrize("script", sorted((ROOT / "launch/paper").glob("[!c]*.sh")), ids=lambda path: path.stem)
def test_every_command_parses_and_reads_what_an_earlier_one_wrote(script, tmp_path):
    for name in ("raft-fast", "deepspeed"):
        (tmp_path / name).write_text("#!/bin/sh\nprintf '%s\\t' \"$@\"; echo\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "OUT": str(tmp_path / "my runs"),
        "SEEDS": "1",
    }
    written, configs = set(), {name: [] for name in cli.COMMANDS}
    for line in subprocess.check_output([script], env=environment, text=True).splitlines():
        program, *arguments = line.split("\t")[:-1]
        name = Path(program).stem
        configs[name].append(config := cli.parse(name, arguments))
        if name == "report":
            assert all(any(path.is_relative_to(folder) for path in written) for folder in config.runs)
        elif name != "prepare":
            assert config.data[0] in written
        assert config.output not in written
        written |= {
            config.output,
            *([config.output / "train.jsonl", config.output / "test.jsonl"] * (name == "prepare")),
        }
        if name == "train":
            check_settings(config)
            assert config.unpaired == "drop"
            (adapter := config.output / "adapter").mkdir(parents=True)
            for file in ("adapter_config.json", "adapter_model.safetensors"):
                (adapter / file).touch()
            write_recipe(config, adapter / "recipe.yaml")

    n_splits, n_trainings, model, setting, values = SCRIPTS[script.stem]
    assert (len(configs["prepare"]), len(configs["train"]), len(configs["report"])) == (n_splits, n_trainings, 1)
    assert {config.model for config in configs["train"] + [each for each in configs["eval"] if each.adapter]} == {model}
    assert {config.decode for config in configs["train"] + configs["eval"]} == {"free"}
    assert {(config.lr, config.lora_rank, config.lora_alpha) for config in configs["train"]} == {(1e-4, 4, 8)}
    assert {getattr(config, setting) for config in configs["train"]} == values
