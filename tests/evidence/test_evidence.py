"""Rehearses each experiment for a few steps, on tiny models and made-up data."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from evidence import plots, tasks
from evidence.__main__ import main
from evidence.parity import Parity
from evidence.recording import record
from evidence.rounding import Rounding
from evidence.rows import Banking77, Published
from evidence.summaries import over_seeds, read_lines
from raft_fast.batch.task import Task
from raft_fast.data.reading import read_examples
from raft_fast.data.task import task_of
from raft_fast.errors import UserError
from raft_fast.judge import split_answer
from raft_fast.store.files import write_json_lines

TRACES = Path(tasks.__file__).with_name("written_traces")


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # it would take longer than the runs

    def run(experiment, plot):
        record(experiment, plot, tmp_path / "trial", tmp_path / "results")
        with Image.open(tmp_path / "results/trial.png") as image:
            assert image.width > image.height
        return json.loads((tmp_path / "results/trial.json").read_text())["results"]

    return run


@pytest.fixture
def banking(tmp_path):
    """Made-up messages in BANKING77's form, with the label that each committed trace ends in."""
    traced = {row["row"]: split_answer(row["positives"][0])[1] for row in read_lines(TRACES / "banking77.jsonl")}
    intents = sorted(set(traced.values()))
    for name, count in ("train", max(traced)), ("test", 77):
        lines = [
            f"{name} {row},{traced.get(row) if row in traced and name == 'train' else intents[row % 77]}"
            for row in range(1, count + 1)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,category", *lines]))
    return tmp_path


def test_the_traces_join_their_rows_and_no_split_shares_one(banking, tmp_path):
    Banking77(banking, shots=2, validation=3, test=1).write(tmp_path / "rows")
    splits = [read_lines(tmp_path / f"rows/{name}.jsonl") for name in ("train", "validation", "test")]
    assert [set(Counter(row["label"] for row in split).values()) for split in splits] == [{2}, {3}, {1}]
    assert len({row["text"] for split in splits for row in split}) == 6 * 77
    assert all(row["positives"][0].endswith(f"<answer>{row['label']}</answer>") for row in splits[0])


def test_the_listed_intents_stand_before_or_after_the_message(banking, tmp_path):
    for listed in "first", "last":
        Banking77(banking, shots=1, validation=1, intents=2, listed=listed).write(tmp_path / listed)
        rows = read_examples(tmp_path / listed / "train.jsonl")
        assert task_of(rows, Task.new()).user_text(rows[0], False).startswith("train") == (listed == "last")


@pytest.mark.slow
def test_the_experiments_on_messages_run_on_a_tiny_model(banking, tiny_model, tmp_path):
    short = {"model": str(tiny_model("qwen2")[0]), "epochs": 1, "max_new_tokens": 2, "startup_check": False}
    rows = Banking77(banking, shots=1, validation=1, test=1, intents=3)
    designs = tasks.banking77(banking)
    experiments = {
        "sweep": replace(designs["rates-135M"], rows=rows, training=short, rates=(1e-4, 1e-2)),
        "classifier": replace(designs["classifier"], rows=rows, training=designs["classifier"].training | short),
        "compared": replace(
            designs["banking77"], rows=rows, compare=designs["banking77"].compare | short | {"seeds": 1}
        ),
    }
    results = {}
    for name, experiment in experiments.items():
        record(experiment, None, tmp_path / name, tmp_path / "results")
        results[name] = json.loads((tmp_path / f"results/{name}.json").read_text())["results"]
    assert len({run["sft_loss"] for run in results["sweep"]["runs"]}) == 2
    assert (results["classifier"]["rows"], results["classifier"]["decode"]) == (3, "ranked")
    assert list(results["compared"]["last_steps"]) == ["raft-0.001", "sft"]


def test_published_solutions_are_split_into_rows_that_share_no_question(tmp_path):
    rows = [
        {"question": "Q" * size, "answer": "1", "positives": ["A: 1", "So 1"], "negatives": ["A: 2"] * (size % 2)}
        for size in range(1, 21)
    ]
    write_json_lines(tmp_path / "all.jsonl", rows)
    Published(tmp_path / "all.jsonl", training=2, held_out_pairs=3).run(tmp_path)
    names = "traces", "rows/pairs"
    splits = [read_lines(tmp_path / f"{name}.jsonl") for name in names]
    assert [len(split) for split in splits] == [2, 3]
    assert len({row["question"] for split in splits for row in split}) == 5
    pairs = splits[0] + splits[1]
    assert sorted(len(row["question"]) for row in pairs) == [1, 3, 5, 7, 9]
    assert all(len(row["positives"]) == len(row["negatives"]) == 1 for row in pairs)


@pytest.mark.parametrize(
    ("name", "plot"),
    [
        ("parity", plots.parity),
        ("rounding", plots.rounding),
    ],
)
def test_the_recorded_results_can_still_be_plotted(name, plot):
    recorded = json.loads(Path(plots.__file__).with_name("results").joinpath(f"{name}.json").read_text())
    assert [bool(axes.lines) for axes in plot(recorded["results"]).axes] == [True] * 3


def test_parity_gives_both_paths_one_recipe(rehearse):
    [terms] = rehearse(Parity(steps=4, betas=(1.0,)), plots.parity).values()
    assert terms["loss"]["plain"][-1] < 0.99 * terms["loss"]["plain"][0]
    assert all(term["largest_relative_difference"] < 1e-4 for term in terms.values())
    with pytest.raises(UserError, match="made with other settings"):
        rehearse(Parity(steps=5, betas=(1.0,)), plots.parity)


def test_rounding_compares_the_methods_seed_by_seed(rehearse):
    results = rehearse(Rounding(seeds=2, steps=1, batch_size=2, distractors="g"), plots.rounding)
    low, full = (results["methods"][name]["sft_loss"]["seeds"] for name in ("bfloat16-all", "float32-all"))
    assert low != full
    assert low[0] != low[1]
    differences = results["differences"]["bfloat16-all less float32-all"]["sft_loss"]["seeds"]
    assert differences == [low[0] - full[0], low[1] - full[1]]


def test_the_interval_over_seeds_matches_a_worked_example():
    assert over_seeds([1, 2, 3])["interval"] == pytest.approx([-0.484, 4.484], abs=1e-3)  # t is 4.303


def test_missing_data_is_reported_before_anything_runs(tmp_path):
    with pytest.raises(UserError, match="--grocery"):
        main(only=("parity", "grocery"), output=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
