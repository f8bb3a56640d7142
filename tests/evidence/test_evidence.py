"""Rehearses each experiment for a few steps, on tiny models and made-up data."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from evidence import plots, tasks
from evidence.__main__ import main
from evidence.comparison import Comparison
from evidence.parity import Parity
from evidence.recording import record
from evidence.rounding import Rounding
from evidence.summaries import over_seeds, read_lines
from evidence.traces import Published
from raft_fast.errors import UserError
from raft_fast.store.files import write_json_lines
from raft_fast.teacher.prompts import Completion, Reply
from reference import tiny


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # it would take longer than the runs

    def run(experiment, plot):
        record(experiment, plot, tmp_path / "trial", tmp_path / "results")
        with Image.open(tmp_path / "results/trial.png") as image:
            assert image.width > image.height
        return json.loads((tmp_path / "results/trial.json").read_text())["results"]

    return run


def test_a_comparison_goes_from_photos_to_a_verdict(rehearse, tiny_model, tmp_path, monkeypatch):
    class Obliging:
        def answer(self, requests, receive):
            for request in requests:
                hint = request.prompt.question.partition("Say ")[2] or "red"
                receive(request, Reply([Completion(f"Hm.<answer>{hint}</answer>", "finished")] * request.count))

    monkeypatch.setattr("raft_fast.commands.sample._teacher", lambda *arguments: Obliging())
    monkeypatch.setattr("raft_fast.reporting.plots.make_plots", lambda *results: {})
    monkeypatch.setattr("raft_fast.commands.eval._confusion_plot", lambda *arguments: {})
    names = "train/red/1", "train/red/2", "train/blue/1", "test/red/1", "test/blue/1"
    for seed, path in enumerate(tmp_path / "photos" / f"{name}.png" for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.save_image(path, 32, 32, seed)
    model, real = str(tiny_model("smolvlm")[0]), tasks.grocery(tmp_path / "photos")
    rows = replace(
        real,
        prepare=real.prepare | {"shots": 1, "validation": 1},
        sample=real.sample | {"teacher": model},
        fill_template="{question} Say {answer}",
    )
    short = {"model": model, "seeds": 1, "epochs": 1, "betas": (1.0,), "max_new_tokens": 2}
    results = rehearse(Comparison(rows, tasks.gsm8k(None).compare | short), plots.comparison)
    assert (results["teacher"]["rows"]["both_kinds"], results["teacher"]["paired_rows"]) == (0, 2)
    assert list(results["training_rda"]) == ["raft-1", "sft", "untrained"]
    assert results["sft_term"]["raft-1"] == results["sft_term"]["sft"]  # of the first step
    assert "held_out_rda" not in results


def test_published_solutions_are_split_into_rows_that_share_no_question(tmp_path):
    rows = [
        {"question": "Q" * size, "answer": "1", "positives": ["A: 1", "So 1"], "negatives": ["A: 2"] * (size % 2)}
        for size in range(1, 21)
    ]
    write_json_lines(tmp_path / "all.jsonl", rows)
    Published(tmp_path / "all.jsonl", training=2, held_out_pairs=3, validation=4, test=11).run(tmp_path)
    names = "traces", "rows/pairs", "rows/validation", "rows/test"
    splits = [read_lines(tmp_path / f"{name}.jsonl") for name in names]
    assert [len(split) for split in splits] == [2, 3, 4, 11]
    assert len({row["question"] for split in splits for row in split}) == 20
    pairs = splits[0] + splits[1]
    assert sorted(len(row["question"]) for row in pairs) == [1, 3, 5, 7, 9]
    assert all(len(row["positives"]) == len(row["negatives"]) == 1 for row in pairs)


@pytest.mark.parametrize(
    ("name", "plot"),
    [
        ("commonsenseqa", plots.comparison),
        ("gsm8k", plots.comparison),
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
