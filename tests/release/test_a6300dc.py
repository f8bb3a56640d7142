"""What release a6300dc stored opens whole, and resumes with the command that began it."""

import re
import shutil
import socket

import pytest
import torch

from tests.launching import ROOT, read_lines
from tests.release.commands_of_a6300dc import COMPARE, EVAL, PREDICT, PREPARE, REPORT, SAMPLE, TRAIN
from tests.release.stored import HERE, contents, copy_of, read

STORED = HERE / "a6300dc"
UNBROKEN = read(STORED / "unbroken.json")  # what the release gave when nothing stopped it
as_on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the stored numbers are a CPU's")


@pytest.fixture
def root(tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(folder := copy_of("a6300dc", tmp_path))
    return folder


def losses(folder):
    return [line["loss"] for line in read_lines(folder / "metrics.jsonl")]


@as_on_a_cpu
@pytest.mark.parametrize(("name", "tolerance"), [("nf4", 1e-5), ("float16", 1e-3)])
def test_a_checkpoint_resumes_and_goes_on_leaving_out_its_unpaired_row(root, run, name, tolerance):
    if name == "nf4":
        pytest.importorskip("bitsandbytes")
    printed = run(f"{TRAIN[name]} --output {name}")
    assert "after step 2 of 4" in printed
    assert losses(root / name) == pytest.approx(UNBROKEN[name], rel=tolerance)
    steps = read_lines(root / name / "metrics.jsonl")
    assert steps[:2] == read_lines(STORED / name / "metrics.jsonl")  # with their timings, so not run again
    assert steps[2].get("loss_scale") == steps[1].get("loss_scale")


def test_a_run_whose_rows_now_read_differently_is_refused_with_a_command_that_goes_on_from_it(root, run):
    command = f"{TRAIN['float16']} --output float16"
    assert "--unpaired was" in run(f"{command} --unpaired keep", status=1)
    record = root / "float16/unfinished.json"
    record.write_text(record.read_text().replace("rows with checksum ", "rows with checksum 0"))
    refusal = run(command, status=1)
    assert "--data was" in refusal
    [advice] = re.findall("raft-fast (train .*)", refusal)
    run(f"{advice} --steps 1 --precision float32 --no-startup-check")
    assert "checkpoints/step-2" in (root / "float16-continued/adapter/recipe.yaml").read_text()


@as_on_a_cpu
def test_a_half_finished_comparison_resumes_with_the_papers_recipe_as_it_is_now(root, run):
    shutil.copy(ROOT / "launch/recipes/paper.yaml", root)
    runs = root / "comparison/runs"
    finished = {path: path.read_bytes() for path in runs.glob("*/seed-0/metrics.jsonl")}
    assert "after step 1 of 2" in run(f"{COMPARE} --output comparison")
    assert len(finished) == 2 and finished.items() <= contents(runs).items()
    for method, expected in UNBROKEN["runs"].items():
        assert losses(runs / method / "seed-1") == pytest.approx(expected, rel=1e-5)
    then, now = UNBROKEN["comparison"], read(root / "comparison/comparison.json")["results"]
    for name in ("verdict", "chosen", "seeds", "test_rows", "training_rows"):
        assert now[name] == then[name]
    for method, figures in then["methods"].items():
        for name in ("accuracy_by_seed", "output_tokens", "training_tokens", "final_sft_loss"):
            expected = figures[name] and pytest.approx(figures[name], rel=1e-5)
            assert now["methods"][method][name] == expected, (method, name)


def test_a_journal_with_filled_traces_asks_the_teacher_for_nothing_again(root, run):
    with socket.socket() as teacher:  # bound but not listening, so a request would fail the command
        teacher.bind(("127.0.0.1", 0))
        run(f"{SAMPLE} --base-url http://127.0.0.1:{teacher.getsockname()[1]}/v1")
    assert read_lines(root / "traces.jsonl")[0]["filled_traces"]
    for name in ("traces.jsonl", "traces.jsonl.completions"):
        assert read_lines(root / name) == read_lines(STORED / name)


@as_on_a_cpu
@pytest.mark.parametrize(("command", "name"), [(PREDICT, "predictions.jsonl"), (EVAL, "evaluation/predictions.jsonl")])
def test_predictions_are_replaced_only_when_asked_and_come_out_the_same(root, run, command, name):
    before = contents(root)
    # Nothing tells that release's file of `predict` from an edited copy.
    assert ("move that away" if command == PREDICT else "--overwrite") in run(command, status=1)
    assert contents(root) == before
    (root / "predictions.jsonl").unlink()
    run(f"{command} --overwrite")
    for then, now in zip(read_lines(STORED / name), read_lines(root / name), strict=True):
        for field, value in then.items():
            assert now[field] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), field


def test_splits_and_a_report_are_written_again_over_the_stored_ones(root, run):
    run(f"{PREPARE} --overwrite --examples 1")
    assert len(read_lines(root / "splits/train.jsonl")) == 1
    assert read_lines(root / "splits/test.jsonl") == read_lines(STORED / "splits/test.jsonl")
    run(REPORT)
    assert "| even | 2 | 0.0 |" in (root / "report/report.md").read_text()
