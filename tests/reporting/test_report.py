import csv
import json
from unittest import mock

import pytest

from raft_fast.cli import run_command
from raft_fast.config import TrainConfig
from raft_fast.evaluation.metrics import summarise
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.reporting.names import with_names
from raft_fast.reporting.plots import confusion, make_plots, png
from raft_fast.reporting.results import find_results
from raft_fast.reporting.tables import markdown_tables
from raft_fast.store.files import csv_file
from raft_fast.store.recipes import portable_settings
from raft_fast.store.run_folder import RunFolder

RAFT = "RAFT, beta 0.001"


def metrics(n_right):
    pair = {"positive_logprob": -1.0, "positive_tokens": 1, "negative_logprob": -2.0, "negative_tokens": 1}
    answers = {"answer_logprob": -1.0, "answer_tokens": 1, "best_alternative": "x", "best_alternative_logprob": -3.0}
    return summarise([{"correct": index < n_right, "output_tokens": 4} | pair | answers for index in range(10)], 1.0)


@pytest.fixture
def add_run(tmp_path):
    def add(
        n_right,
        task="birds",
        evaluated=True,
        data="traces",
        asked=(),
        test="test.jsonl",
        checksum="",
        rows="a",
        stored=(),
        **settings,
    ):
        output = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
        settings.setdefault("lr", 1e-4)  # a run stores the rate that it had
        recipe = TrainConfig(data=tmp_path / task / f"{data}.jsonl", output=output, steps=2, **settings)
        (folder := RunFolder(output)).begin(recipe, identity={})
        for step in (1, 2):
            folder.append_metrics({"step": step, "loss": 99, "sft_loss": n_right / step, "reasoning_loss": 0.5})
            folder.add_validation({"step": step} | metrics(n_right), [])
        if evaluated:
            asked = EvalConfig(
                data=tmp_path / task / test,
                output=output,
                model=recipe.model,
                **{"adapter": folder.adapter} | dict(asked),
            )
            origin = {"format_version": 1, "settings": portable_settings(asked), "training": portable_settings(recipe)}
            origin |= dict(stored)
            origin |= {"data_checksum": checksum} if checksum else {}
            (output / "metrics.json").write_text(json.dumps(metrics(n_right) | origin))
            if rows:
                (output / "predictions.jsonl").write_text(json.dumps({"id": "row-1", "answer": rows}) + "\n")

    return add


def report(tmp_path, plots=lambda *results: {}):
    """Without plots unless asked, since they take most of its time."""
    with mock.patch("raft_fast.reporting.plots.make_plots", plots):
        assert run_command("report", [str(tmp_path / "runs"), "--output", str(tmp_path / "report")]) == 0
    return (tmp_path / "report/report.md").read_text()


def accuracy_rows(tmp_path):
    """Leaves the usual beta out of the names."""
    table = report(tmp_path).split("## ")[1].strip().splitlines()[4:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    return [[name.replace(", beta 0.001", ""), *(cell.partition(" (")[0] for cell in cells)] for name, *cells in rows]


def test_seeds_are_averaged_and_so_are_data_sets(add_run, tmp_path):
    for seed, n_right in enumerate((6, 7, 8)):
        add_run(n_right, seed=seed, micro_batch_tokens=seed + 1)
    add_run(9, "dogs")
    add_run(5, objective="sft")
    assert accuracy_rows(tmp_path) == [["SFT", "50.0", "", ""], ["RAFT", "70.0 ± 10.0", "90.0", "80.0"]]
    assert "| RAFT, beta 0.001 | 70.0 ± 10.0 (n=3), free | 90.0 (59.6 to 98.2), free | 80.0 |" in report(tmp_path)


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"lr": 0.1}, ["RAFT, lr 0.0001", "RAFT, lr 0.1"]),
        ({"data": "other-teacher"}, ["RAFT, data traces", "RAFT, data other-teacher"]),
        ({"adapter": "earlier"}, ["RAFT", "RAFT (2-stage)"]),
        ({"asked": {"max_new_tokens": 1}}, ["RAFT", "RAFT, evaluation max new tokens 1"]),
        ({"task": "dogs", "model": "small"}, ["RAFT, model Qwen/Qwen2.5-VL-7B-Instruct", "RAFT, model small"]),
        ({"asked": {"adapter": None}}, ["RAFT", "RAFT, merged"]),
        ({"seed": 0}, ["RAFT \\[0\\]", "RAFT \\[1\\]"]),
    ],
)
def test_nothing_else_is_averaged(add_run, tmp_path, other, names):
    add_run(2)
    add_run(8, **{"seed": 1} | other)
    assert [row[0] for row in accuracy_rows(tmp_path)] == names


def test_a_setting_that_differs_is_named_for_every_method_that_has_a_use_for_it(add_run, tmp_path):
    add_run(2, objective="sft")
    add_run(4, objective="sft", lr=0.002)
    add_run(6, lr=0.002, negatives=2)
    add_run(8, objective="dpo", label="Mine")
    names = [result.method for result in with_names(find_results([tmp_path / "runs"])[0])]
    assert names == ["SFT, lr 0.0001", "SFT, lr 0.002", "Mine", "RAFT, beta 0.001, negatives 2, lr 0.002"]


def test_long_class_names_stay_distinct_in_the_confusion_plot():
    names = [f"{'x' * length}{middle}{'y' * length}" for length in (20, 40) for middle in "ab"]
    classes = {name: {"rows": 1, "accuracy": 1, "taken_for": {}} for name in names}
    labels = [text.get_text() for text in confusion({"": [classes]}).axes[0].get_yticklabels()]
    assert labels[:2] == names[:2] and len(set(labels)) == 4 and max(map(len, labels)) <= 50


def test_other_content_under_the_same_names_is_not_averaged_and_an_older_result_still_is(add_run, tmp_path):
    add_run(2, seed=0, stored={"fingerprint": {"model_checksum": "aa"}})
    add_run(4, seed=1)
    assert accuracy_rows(tmp_path) == [["RAFT", "30.0 ± 14.1"]]
    add_run(8, seed=2, stored={"fingerprint": {"model_checksum": "bb"}})
    names = [row[0] for row in accuracy_rows(tmp_path)]
    assert names == ["RAFT, model (aa)", "RAFT, model (not recorded)", "RAFT, model (bb)"]


@pytest.mark.parametrize(
    ("sft", "raft", "unpaired", "words"),
    [
        (
            {"training_rows": "9 rows"},
            {"training_rows": "7 rows"},
            "drop",
            "a difference (SFT: 9 rows; RAFT, beta 0.001: 7 rows)",
        ),
        ({"training_rows": "9 rows"}, {"training_rows": "9 rows"}, "drop", None),
        ({}, {}, "drop", "may have trained on different rows"),
        ({}, {}, "keep", None),
        ({"fingerprint": {}}, {"fingerprint": {"matcher_checksum": "aa"}}, "keep", "different matchers"),
        ({}, {"overlap": {"training_rows": 3}}, "keep", "that they trained on (RAFT, beta 0.001: 3 of 10)"),
    ],
)
def test_it_says_when_methods_are_not_like_for_like(add_run, tmp_path, capsys, sft, raft, unpaired, words):
    add_run(2, objective="sft", stored=sft)
    add_run(8, unpaired=unpaired, stored=raft)
    for text in (report(tmp_path), capsys.readouterr().out):
        assert words in text if words else "Not like for like" not in text


def test_two_judges_accuracies_are_not_averaged(add_run, tmp_path):
    add_run(2, seed=0, stored={"fingerprint": {"judge_checksum": "aa"}})
    add_run(4, seed=1, stored={"fingerprint": {"judge_checksum": "aa"}})
    add_run(8, seed=2)
    assert accuracy_rows(tmp_path) == [
        ["RAFT, judge (aa)", "30.0 ± 14.1"],
        ["RAFT, judge (an earlier release's)", "80.0"],
    ]
    assert "were judged by different releases" in report(tmp_path)


def test_ranked_and_free_answers_are_not_averaged_and_an_earlier_releases_are_free(add_run, tmp_path):
    add_run(2, seed=0)
    path = tmp_path / "runs/0/metrics.json"
    earlier = json.loads(path.read_text())
    del earlier["decode"], earlier["settings"]["decode"]
    path.write_text(json.dumps(earlier))
    add_run(4, seed=1, asked={"decode": "free"})
    add_run(8, seed=2, stored={"decode": "ranked"})
    assert accuracy_rows(tmp_path) == [["RAFT, decode (free)", "30.0 ± 14.1"], ["RAFT, decode (ranked)", "80.0"]]
    page = report(tmp_path)
    assert "answered in different ways" in page and "(n=2), free |" in page and "), ranked |" in page


def test_accuracy_against_coverage_pools_the_seeds(add_run, tmp_path):
    for seed, answers in enumerate(([(0.92, True), (0.55, False)], [(0.75, True), (0.05, True)])):
        lines = [{"confidence": confidence, "correct": is_right} for confidence, is_right in answers]
        add_run(5, seed=seed, stored={"by_confidence": summarise(lines, 1.0)["by_confidence"]})
    assert "| 0.5 | 75.0% answered, 66.7% of them right |" in report(tmp_path)
    [axes] = make_plots(with_names(find_results([tmp_path / "runs"])[0]), [])["coverage"].axes
    marked = {text.get_text(): [round(value) for value in text.xy] for text in axes.texts}
    assert marked == {"0": [100, 75], "0.1": [75, 67], "0.6": [50, 100], "0.8": [25, 100]}


def test_no_cell_is_a_formula_even_where_a_spreadsheet_splits_at_semicolons(add_run, tmp_path):
    add_run(2, label="=a;=1+1; -2;b")
    report(tmp_path)
    assert "'=a;'=1+1;' -2;b" in (tmp_path / "report/results.csv").read_text()


def test_a_number_is_no_formula():
    assert csv_file([["-1", "+0.5", "-1+2", "-1\n"]]).decode("utf-8-sig") == "-1,+0.5,'-1+2,\"'-1\n\"\r\n"


def test_the_plots_show_the_mean_over_seeds(add_run, tmp_path):
    for n_right, beta, seed in ((2, 0.1, 0), (4, 0.1, 1), (9, 0.001, 0)):
        add_run(n_right, beta=beta, seed=seed)
    figures = dict(make_plots(*map(with_names, find_results([tmp_path / "runs"]))))
    assert figures.keys() == {"loss", "accuracy", "rda", "margin", "beta", "output_length"}
    assert [line.get_xydata().tolist() for line in figures["loss"].axes[0].lines] == [
        [[1, 3], [2, 1.5]],
        [[1, 9], [2, 4.5]],
    ]
    assert figures["beta"].axes[0].lines[0].get_xydata().flatten() == pytest.approx([0.001, 90, 0.1, 30])


def test_the_plots_set_like_beside_like(add_run, tmp_path):
    for seed, n_right in enumerate((0, 0, 3)):
        add_run(n_right, beta=0.1, seed=seed)
    add_run(10, beta=1.0)
    add_run(4, objective="sft")
    add_run(2, objective="cot")
    figures = make_plots(*map(with_names, find_results([tmp_path / "runs"])))
    panels = {axes.get_title().replace("\n", " ").partition(", on ")[0]: axes.lines for axes in figures["loss"].axes}
    assert {term: [line.get_ydata()[0] for line in lines] for term, lines in panels.items()} == {
        "SFT term on the answer, nats an example": [4, 1, 10],
        "SFT term on the right trace, nats an example": [2],
        "RAFT's reasoning term": [0.5, 0.5],
    }
    [axes] = figures["beta"].axes
    assert [line.get_ydata()[0] for line in axes.lines if line.get_label() == "SFT"] == [40]
    assert axes.collections[0].get_segments()[0][:, 1] == pytest.approx([0, 10 + 300**0.5])
    assert axes.get_ylim() == (0, 100)


def test_a_label_stays_text_and_a_run_without_an_evaluation_shows_its_validation(add_run, tmp_path):
    add_run(5, evaluated=False, label="=1+1 | <b>$\\bad$")
    page = report(tmp_path, make_plots)
    assert "| birds/traces (in training) |\n| --- | --- |\n| =1+1 \\| \\<b\\>\\$\\\\bad\\$ | 50.0" in page
    with (tmp_path / "report/results.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["method"].startswith("'=1+1")
    assert (tmp_path / "report/loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_without_results_and_a_damaged_file_are_named(add_run, tmp_path, capsys):
    arguments = [str(tmp_path), "--output", str(tmp_path / "report")]
    assert run_command("report", arguments) == 1
    assert "holds no run" in capsys.readouterr().err
    add_run(5)
    (tmp_path / "runs/0/metrics.jsonl").write_text("{}\n{oops\n")
    assert run_command("report", arguments) == 1
    assert "metrics.jsonl:2: not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [
        ({"checksum": "1"}, {"checksum": "1", "test": "copy.csv"}, ["birds/copy"] * 2),
        ({"checksum": "1"}, {"checksum": "2", "test": "test.csv"}, ["test.jsonl", "test.csv"]),
        ({"checksum": "1"}, {"checksum": "2"}, ["birds/test (version 1)", "birds/test (version 2)"]),
        ({"checksum": "1"}, {}, ["birds/test"] * 2),
        ({}, {"rows": "b"}, ["birds/test (version 1)", "birds/test (version 2)"]),
        ({}, {"test": "test.csv"}, ["test.jsonl", "test.csv"]),
        ({"rows": None}, {"rows": None}, ["birds/test (version 1)", "birds/test (version 2)"]),
    ],
)
def test_test_sets_are_told_apart_by_content(add_run, tmp_path, first, second, columns):
    add_run(2, seed=0, **first)
    add_run(8, seed=1, **second)
    evaluations = with_names(find_results([tmp_path / "runs"])[0])
    assert [(result.method, result.data) for result in evaluations] == [(RAFT, column) for column in columns]


def test_checkpoints_are_passed_over_and_other_tools_files_are_named(add_run, tmp_path, capsys):
    add_run(5)
    others = {"x/metrics.json": '{"f1": 1}', "y/metrics.json": "f1 = 1", "z/metrics.jsonl": "{}\n"}
    for name, text in (others | {"0/checkpoints/step-1/metrics.jsonl": "{}\n", "z/config.yaml": "lr: 1"}).items():
        (tmp_path / "runs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "runs" / name).write_text(text)
    assert accuracy_rows(tmp_path) == [["RAFT", "50.0"]]
    skipped = [line.split(": ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("skipped")]
    assert skipped == [f"skipped {tmp_path / 'runs' / name}" for name in others]


def test_a_report_replaces_only_an_earlier_report(add_run, tmp_path, capsys):
    add_run(5)
    report(tmp_path)
    (tmp_path / "report/report.md").write_text("My notes")
    assert run_command("report", [str(tmp_path / "runs"), "--output", str(tmp_path / "report")]) == 1
    assert "report.md has changed since" in capsys.readouterr().err
    assert (tmp_path / "report/report.md").read_text() == "My notes"


def test_training_rda_is_a_moving_mean_and_says_so(tmp_path):
    (folder := RunFolder(tmp_path)).begin(TrainConfig(data=tmp_path / "d", output=tmp_path, steps=40), identity={})
    for step in range(1, 41):
        folder.append_metrics({"step": step, "rda": float(step % 2 or step > 20)})
    [axes] = make_plots(*map(with_names, find_results([tmp_path])))["training_rda"].axes
    curve = dict(axes.lines[0].get_xydata().tolist())
    assert list(curve) == list(range(4, 41)) and "moving mean of 4 steps" in axes.get_ylabel()
    assert ({curve[step] for step in range(4, 22)}, {curve[step] for step in range(24, 41)}) == ({50}, {100})


def test_classes_are_pooled_over_seeds_in_a_table_and_a_confusion_plot(add_run, tmp_path):
    labels = ["a|b"] * 4 + ["$\\x$"]
    for seed, said in enumerate((["a|b", "a|b", "$\\x$", None, "$\\x$"], ["a|b"] * 5)):
        add_run(5, seed=seed)
        rows = [{"class": a, "predicted_class": b, "correct": a == b} for a, b in zip(labels, said, strict=True)]
        path = tmp_path / f"runs/{seed}/metrics.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"classes": summarise(rows, 1.0)["classes"]}))
    evaluations = with_names(find_results([tmp_path / "runs"])[0])
    assert "| \\$\\\\x\\$ | 1 | 50.0 |\n| a\\|b | 4 | 75.0 |" in markdown_tables(evaluations)
    figure = make_plots(evaluations, [])["confusion_1"]
    assert figure.axes[0].images[0].get_array().tolist() == [[0.5, 0.5, 0], [0.125, 0.75, 0.125]]
    assert png(figure)
