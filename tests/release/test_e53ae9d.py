"""What release e53ae9d stored opens whole, and keeps its float32 on a CPU whose `--precision auto` is now bfloat16."""

import json
import socket

import pytest
import torch
import yaml

from raft_fast.evaluation import settings
from raft_fast.store import fingerprints, migration
from tests.launching import read_lines
from tests.release.commands_of_e53ae9d import COMPARE, EVAL, PREDICT, PREPARE, REPORT, SAMPLE, SERVED, TRAIN
from tests.release.stored import HERE, WRITTEN_IN, contents, copy_of, read

STORED = HERE / "e53ae9d"
UNBROKEN = read(STORED / "unbroken.json")  # what the release gave when nothing stopped it
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stored numbers are a CPU's")


@pytest.fixture
def root(tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(folder := copy_of("e53ae9d", tmp_path))
    monkeypatch.setattr("raft_fast.model.load.cpu_has_bfloat16", lambda: True)
    return folder


@pytest.fixture
def journals(root, monkeypatch):
    def as_where_it_was_written(value):  # the release's keys hold the model's path, which the copy has changed
        return fingerprints.digest(json.loads(json.dumps(value).replace(str(root), WRITTEN_IN)))

    monkeypatch.setattr(migration, "digest", as_where_it_was_written)


def losses(folder):
    return [line["loss"] for line in read_lines(folder / "metrics.jsonl")]


def assert_same_predictions(path, name):
    for then, now in zip(read_lines(STORED / name), read_lines(path), strict=True):
        for field, value in then.items():
            assert now[field] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), field


@pytest.mark.parametrize("name", TRAIN)
def test_a_checkpoint_resumes_in_float32(root, run, name):
    command = f"{TRAIN[name]} --output {name} --no-startup-check"
    assert "--precision was 'float32', and is now 'bfloat16'" in run(f"{command} --precision bfloat16", status=1)
    (root / "model").rename(root / "moved")
    assert "after step 2 of 4" in run(f"{command} --model moved --overwrite")
    assert losses(root / name) == pytest.approx(UNBROKEN[name], rel=1e-5)
    assert yaml.safe_load((root / name / "adapter/recipe.yaml").read_bytes())["precision"] == "float32"


def test_a_half_finished_comparison_resumes_in_float32_on_its_own_split(root, run):
    runs = root / "comparison/runs"
    trained = (runs / "raft-0.5/seed-0/metrics.jsonl").read_bytes()
    assert "after step 1 of 2" in run(f"{COMPARE} --output comparison --no-startup-check")
    assert (runs / "raft-0.5/seed-0/metrics.jsonl").read_bytes() == trained
    assert losses(runs / "sft/seed-0") == pytest.approx(UNBROKEN["sft"], rel=1e-5)
    record = read(root / "comparison/comparison.json")
    assert record["settings"]["precision"] == "float32"
    for method, figures in UNBROKEN["comparison"]["methods"].items():
        for name in ("accuracy_by_seed", "output_tokens", "final_sft_loss"):
            expected = figures[name] and pytest.approx(figures[name], rel=1e-5)
            assert record["results"]["methods"][method][name] == expected, (method, name)


@pytest.mark.parametrize(
    ("command", "output", "path", "stored"),
    [
        (EVAL, "half-evaluated", "half-evaluated/predictions.jsonl", "evaluation/predictions.jsonl"),
        (PREDICT, "half-predicted.jsonl", "half-predicted.jsonl", "predictions.jsonl"),
    ],
)
def test_an_unfinished_evaluation_resumes_in_float32(root, run, journals, command, output, path, stored):
    assert "the replies to 2 of 4 rows" in run(f"{command} --output {output} --no-startup-check")
    assert_same_predictions(root / path, stored)


def test_its_free_replies_are_not_taken_for_ranked_ones(root, run, journals):
    run(f"{EVAL} --output half-evaluated --no-startup-check --decode ranked")
    assert read(root / "half-evaluated/metrics.json")["decode"] == "ranked"


def test_an_unfinished_evaluation_of_a_server_keeps_its_replies(root, run, monkeypatch):
    monkeypatch.setattr(settings, "public_address", lambda url: UNBROKEN["base_url"])
    with socket.socket() as server:  # bound but not listening
        server.bind(("127.0.0.1", 0))
        printed = run(f"{SERVED} --base-url http://127.0.0.1:{server.getsockname()[1]}/v1 --retries 0", status=1)
    assert "the replies to 2 of 4 rows" in printed


def test_an_adapter_is_evaluated_in_float32_and_replaces_its_evaluation_only_when_asked(root, run):
    command = f"{EVAL} --output evaluation --no-startup-check"
    before = contents(root)
    assert "--overwrite" in run(command, status=1)
    assert contents(root) == before
    run(f"{command} --overwrite")
    assert_same_predictions(root / "evaluation/predictions.jsonl", "evaluation/predictions.jsonl")
    assert read(root / "evaluation/metrics.json")["settings"]["precision"] == "float32"


def test_a_local_teachers_journal_loads_no_teacher_again(root, run):
    (root / "model/model.safetensors").unlink()
    run(SAMPLE)
    name = "traces.jsonl.completions"
    assert (root / name).read_bytes() == (STORED / name).read_bytes()
    assert read(root / "traces.jsonl.summary.json")["completions"]["total"] == 8


def test_splits_and_a_report_are_written_again_over_the_stored_ones(root, run):
    run(f"{PREPARE} --overwrite --test 4")
    assert len(read_lines(root / "splits/test.jsonl")) == 4
    run(REPORT)
    stored = (STORED / "report/results.csv").read_bytes().replace(b"raft-fast-release", b"release")
    header, *lines = stored.splitlines()
    expected = [header + b",decode", *(line + b",free" for line in lines)]
    assert (root / "report/results.csv").read_bytes().splitlines() == expected
