"""`--precision auto` is stored as what it stood for, and what is resumed keeps that on any machine."""

import json

import pytest
import torch
import yaml

from raft_fast.cli import parse, run_command
from raft_fast.evaluation.predictions import Predictor
from raft_fast.training import loop
from reference import tiny

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for two kinds of CPU")


@pytest.fixture
def on_cpu(tmp_path, monkeypatch, tiny_model, ranks):
    """Runs a command on a CPU with bfloat16, or on one without."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows([[]] * 4)))

    def run(has_bfloat16, command):
        monkeypatch.setattr("raft_fast.model.load.cpu_has_bfloat16", lambda: has_bfloat16)
        name, *flags = f"{command} --model {tiny_model('llama')[0]} --data rows.jsonl --no-startup-check".split()
        return run_command(name, flags)

    return run


def precision_in(path):
    content = yaml.safe_load(path.read_bytes())
    return content.get("settings", content)["precision"]


def test_a_run_resumes_in_its_own_precision_and_its_adapter_is_evaluated_in_the_machines(on_cpu, tmp_path, monkeypatch):
    take_step, dtypes = loop.take_step, []

    def interrupted(engine, *arguments):
        dtypes.append(engine.dtype)
        if len(dtypes) == 2:
            raise KeyboardInterrupt
        return take_step(engine, *arguments)

    monkeypatch.setattr(loop, "take_step", interrupted)
    command = "train --output run --steps 2 --batch-size 2 --save-every 1"
    assert on_cpu(True, command) == 130
    assert precision_in(tmp_path / "run/config.yaml") == precision_in(tmp_path / "run/unfinished.json") == "bfloat16"
    assert on_cpu(False, f"{command} --overwrite") == 0
    assert dtypes == [torch.bfloat16] * 3
    assert precision_in(tmp_path / "run/adapter/recipe.yaml") == "bfloat16"
    assert on_cpu(False, "eval --adapter run/adapter --output e --no-generate") == 0
    assert precision_in(tmp_path / "e/metrics.json") == "float32"


def test_an_evaluation_resumes_in_its_own_precision(on_cpu, tmp_path, monkeypatch):
    ask, asked = Predictor.ask, []

    def interrupted(self, rows):
        asked.append((len(rows), self.engine.dtype))
        yield from ask(self, rows[:3])
        if len(rows) > 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Predictor, "ask", interrupted)
    assert on_cpu(True, "eval --output e --no-generate") == 130
    assert on_cpu(False, "eval --output e --no-generate") == 0
    assert asked == [(4, torch.bfloat16), (1, torch.bfloat16)]
    assert precision_in(tmp_path / "e/metrics.json") == "bfloat16"


@pytest.mark.parametrize(("flags", "value"), [([], None), (["--compile"], True), (["--no-compile"], False)])
def test_compile_is_a_switch_that_may_be_left_open(flags, value):
    assert parse("train", ["--data", "rows.jsonl", *flags]).compile is value
