import copy
import json
import re
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from benchmarks import candidates, generation, gpu_check, step, wheels
from benchmarks.measuring import peak_bytes
from benchmarks.step_results import OURS


@pytest.mark.skipif(torch.cuda.is_available(), reason="this would be the real check")
@pytest.mark.slow
def test_the_rehearsal_runs_every_rival_that_a_cpu_can(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or pytest-benchmark would measure nothing
    # The other stages differ from these in a flag, or are tested below without a process of their own.
    stages = "commands-fp8", "step-rest", "loss-rest"
    command = [sys.executable, "-m", "benchmarks.gpu_check", tmp_path, "--only", *stages]
    result = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + (tmp_path / "check.log").read_text()[-6000:]

    results = json.loads((tmp_path / "loss.json").read_text())
    assert results["versions"]["torch"] in torch.__version__
    entries = [entry for case in results["cases"] for entry in case["entries"]]
    ran = [entry for entry in entries if not entry["skipped"]]
    assert {entry["kind"] for entry in ran} == {"ours", "floor", "naive", "per token", "scalar"}
    assert max(entry["difference"] for entry in ran if entry["kind"] != "floor") < 1e-4
    assert "| quack | scalar |  |  |  |  |  |  | skipped: needs a GPU |" in (tmp_path / "loss.md").read_text()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")

    steps = json.loads((tmp_path / "step.json").read_text())["shapes"]["cub"]
    assert len(steps) > 10 and all(entry.get("seconds") for entry in steps.values())
    for rival in ("Padded RAFT", "Padded RAFT with Liger", "Flat varlen RAFT"):
        assert steps[rival]["first_step"] == pytest.approx(steps["raft_fast"]["first_step"], rel=1e-4)
    assert steps["raft_fast --quantize fp8"]["first_step"][0] == pytest.approx(
        steps["raft_fast"]["first_step"][0], 0.05
    )

    commands = json.loads((tmp_path / "commands-tiny-fp8.json").read_text())
    assert 0 < commands["train"]["planned_gb"] < commands["train"]["peak_gb"] and commands["eval"]["rows"] == 2
    assert len(list(tmp_path.iterdir())) == 8


def run_stage_here(module, stage, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", gpu_check.commands(folder, rehearsal=True)[stage])
    assert not module.main()


def test_the_profile_lists_the_steps_operators(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(step, "join_ranks", lambda: nullcontext(ranks))
    run_stage_here(step, "profile", tmp_path, monkeypatch)
    assert "| `aten::mm` |" in (tmp_path / "profile.md").read_text()


def test_every_candidate_that_can_run_is_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "none")  # compiling would take half a minute
    run_stage_here(candidates, "candidates", tmp_path, monkeypatch)
    timed = re.findall(r"\| (\w+) \| (\w+) \| \d", (tmp_path / "candidates.md").read_text())
    assert {("attention", "sdpa"), ("loss", "torch"), ("layers", "torch"), ("layers", "stock")} <= set(timed)


def test_only_a_candidate_that_beats_the_first_by_more_than_noise_is_marked():
    times = {"first": [1.0, 1.0, 0.1], "level": [0.995], "faster": [0.9], "broken": [0.1]}
    rows = candidates.table_rows("loss", times, {"broken": "no PTX"})
    assert ["faster than" in row for row in rows] == [False, False, True, False] and "no PTX" in rows[-1]


def test_the_generation_benchmark_samples_every_reply(tmp_path, monkeypatch):
    run_stage_here(generation, "generation", tmp_path, monkeypatch)
    results = json.loads((tmp_path / "generation-tiny-none.json").read_text())
    assert (results["raft_fast"]["completions"], results["stock"]["completions"]) == (40, 32)


@pytest.mark.parametrize(
    ("body", "seconds", "outcome"), [("assert 0", 60, "failed"), ("time.sleep(60)", 1, "out of time")]
)
def test_a_stage_that_fails_or_overruns_says_so(tmp_path, body, seconds, outcome):
    (tmp_path / "test_it.py").write_text(f"import time\ndef test_it():\n    {body}\n")
    with (tmp_path / "log").open("w") as log:
        assert gpu_check.run_module(["pytest", str(tmp_path)], log, seconds) == outcome


def test_each_contender_fails_alone_and_each_result_is_there_as_it_comes():
    def contender(name, make):
        return step.Contender(name, [("", make)])

    def right():
        return lambda: (1.0, 2.0)

    broken, wrong = contender("broken", lambda: 1 / 0), contender("wrong", lambda: lambda: (1.0, 3.0))
    work = SimpleNamespace(useful_flops=lambda kinds: 1)
    seen = [
        copy.deepcopy(each)
        for each in step.measure(work, [contender(OURS, right), broken, wrong, contender("last", right)], 2)
    ]
    assert list(seen[1]) == [OURS] and len(seen[1][OURS]["seconds"]) == 1
    assert "the process ended" in seen[2]["broken"]["note"]
    assert "ZeroDivisionError" in seen[-1]["broken"]["note"] and "is not ours" in seen[-1]["wrong"]["note"]
    assert (len(seen[-1]["last"]["ratios"]), seen[-1]["last"]["note"]) == (2, "")

    *_, without_ours = step.measure(work, [broken._replace(name=OURS), contender("last", right)], 2)
    assert (len(without_ours["last"]["seconds"]), without_ours["last"]["ratios"]) == (2, [])


def test_a_missing_package_is_installed_from_its_wheel_and_one_without_a_wheel_is_named(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "made_up-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "")
        wheel.writestr("made_up-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made-up\nVersion: 1\n")
        wheel.writestr("made_up-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("made_up-1.dist-info/RECORD", "")
    monkeypatch.setattr(wheels, "PURE", ["made-up", "not-staged", "tyro"])
    with (tmp_path / "log").open("w") as log:
        assert wheels.install_missing(tmp_path, tmp_path / "site", log) == ["not-staged"]
    assert (tmp_path / "site/made_up.py").exists()


def test_peak_memory_counts_what_is_held_at_once():
    def run():
        held = torch.empty(1000, dtype=torch.uint8)
        for size in (300, 500, 200):
            torch.empty(size, dtype=torch.uint8)
        return held

    assert peak_bytes(run, torch.device("cpu")) == 1500
