import json
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import raft_fast
from raft_fast.batch.task import TemplateOptions
from raft_fast.cli import parse, run_command
from raft_fast.commands import compare
from raft_fast.commands.comparison import rows as comparison_rows
from raft_fast.commands.comparison.folder import OUTPUTS
from raft_fast.commands.comparison.jobs import Pace
from raft_fast.commands.comparison.rows import read_splits
from raft_fast.commands.comparison.settings import evaluation_config
from raft_fast.errors import UserError
from raft_fast.evaluation.trained_on import record_of
from raft_fast.model import load
from raft_fast.model.vision import ImageFeatures
from reference import tiny
from tests.launching import ROOT, flags, read_lines
from tests.release.commands_of_a6300dc import COMPARE
from tests.release.stored import copy_of

COLOURS = ["red", "tan"]


def rows(name, count, with_traces=True):
    made = [{"question": f"{name} {n}?", "choices": COLOURS, "answer": COLOURS[n % 2]} for n in range(count)]
    traces = [{"positives": [f"So {COLOURS[n % 2]}"], "negatives": [f"So {COLOURS[1 - n % 2]}"]} for n in range(count)]
    return [row | pair for row, pair in zip(made, traces, strict=True)] if with_traces else made


def photos(folder, count, questions_each=1):
    made = rows("Photo", count * questions_each)
    for index in range(count):
        tiny.save_image(folder / f"{index}.png", 56, 56, index)
    return [row | {"image": f"{index // questions_each}.png"} for index, row in enumerate(made)]


def write(path, made):
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def arguments(tiny_model, tmp_path):
    """Returns flags. A setting that is given as None is left out."""
    settings = {"model": tiny_model("llama")[0], "output": tmp_path / "out", "precision": "float32", "seeds": 2}
    settings |= {"epochs": 1, "batch_size": 4, "lr": 0.01, "max_new_tokens": 2}
    settings["data"] = write(tmp_path / "train.jsonl", rows("Train", 9) + rows("Bare", 1, with_traces=False))
    settings["test_data"] = write(tmp_path / "test.jsonl", rows("Test", 4, with_traces=False))

    def flags_with(*more, **changes):
        given = {name: value for name, value in (settings | changes).items() if value is not None}
        return [*flags(given), "--no-startup-check", *more]

    return flags_with


@pytest.fixture
def read(arguments):
    return lambda *more, **changes: compare.read_comparison(parse("compare", arguments(*more, **changes)))


@pytest.fixture
def calls(monkeypatch):
    """Counts the loads, the readings, how often each image is encoded, and each job by its folder."""
    counts = Counter()

    def count(owner, name, keys):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            result = function(*arguments, **keywords)
            counts.update(keys(*arguments))
            return result

        monkeypatch.setattr(owner, name, counted)

    count(load, "load_stock_model", lambda *_: ["loads"])
    count(comparison_rows, "read_data_set", lambda *_: ["readings"])
    count(ImageFeatures, "run_encoder", lambda _, model, pixels, device: [each.path.name for each in pixels.images])
    for name in ("train", "evaluate"):
        count(compare, name, lambda config, *_: [config.output.as_posix().partition("/runs")[2]])
    return counts


@pytest.fixture
def run(arguments, calls, ranks, monkeypatch, capsys):
    """Runs the command, and returns what it printed and the jobs that it did."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # it, and the plots, would take longer than the runs
    monkeypatch.setattr("raft_fast.reporting.plots.make_plots", lambda *results: {})
    monkeypatch.setattr("raft_fast.commands.eval._confusion_plot", lambda *arguments: {})

    def command(*more, status=0, **changes):
        calls.clear()
        found = run_command("compare", arguments(*more, **changes))
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed, [name[1:] for name in calls.elements() if name.startswith("/")]

    return command


def results_of(tmp_path):
    return json.loads((tmp_path / "out/comparison.json").read_text())["results"]


def assert_as_alone(run_folder, tmp_path, saved="adapter"):
    """`train` with the run's recipe gives its weights, and `eval` of those its predictions."""
    alone = raft_fast.train(run_folder / "config.yaml", output=tmp_path / "alone", overwrite=True).saved
    [weights] = alone.glob("*.safetensors")
    torch.testing.assert_close(load_file(run_folder / saved / weights.name), load_file(weights))
    trained = {saved: alone, "data": run_folder.parents[2] / "rows/test.jsonl"}
    raft_fast.evaluate(**trained, output=tmp_path / "test", overwrite=True, max_new_tokens=2, precision="float32")
    found, expected = (read_lines(folder / "test/predictions.jsonl") for folder in (run_folder, tmp_path))
    assert [row["output"] for row in found] == [row["output"] for row in expected]
    assert [row["confidence"] for row in found] == pytest.approx([row["confidence"] for row in expected], rel=1e-3)
    assert [row["answer_logprob"] for row in found] == pytest.approx([row["answer_logprob"] for row in expected])


def test_one_file_gives_a_verdict_and_an_adapter_on_one_load(run, calls, tiny_model, tmp_path):
    data = write(tmp_path / "photos.jsonl", photos(tmp_path, 10))
    printed, done = run("--betas", "0.001", "10", model=tiny_model("qwen2_5_vl")[0], data=data, test_data=None)
    assert len(done) == len(set(done)) == 1 + 2 * (2 + 2 * 3)
    assert calls["loads"] == calls["readings"] == 1
    assert [calls[f"{index}.png"] for index in range(10)] == [1] * 10
    results = results_of(tmp_path)
    assert (results["training_rows"], results["validation_rows"], results["test_rows"]) == (6, 2, 2)

    ways = {name: method["decode"] for name, method in results["methods"].items()}
    assert ways.pop("Untrained") == "free" and set(ways.values()) == {"ranked"}
    assert all(line["confidence"] for line in read_lines(tmp_path / "out/runs/sft/seed-0/test/predictions.jsonl"))

    order = ["plan: 6 runs", "2 steps of 4 examples, which are 1.33 epochs", "[2 of 17]", "expected time", "[3 of 17]"]
    assert sorted(order, key=printed.index) == order
    assert f"raft-fast export --adapter {results['trained']} " in printed.rpartition("What to use")[2]
    assert run_command("export", flags({"adapter": results["trained"], "output": tmp_path / "merged"})) == 0
    report = (tmp_path / "out/report.md").read_text()
    assert report.startswith("# Does RAFT help?\n\n**Can't tell") and "| RAFT, beta 10.0 | " in report

    runs = tmp_path / "out/runs"
    first_losses = {path: read_lines(path)[0]["sft_loss"] for path in runs.glob("*/*/metrics.jsonl")}
    for path, loss in first_losses.items():
        assert loss == pytest.approx(first_losses[runs / "sft" / path.parent.name / path.name])
    for path in first_losses:
        assert [line["step"] for line in read_lines(path.with_name("validation_metrics.jsonl"))] == [2]
    for name in ("sft/seed-0", "raft-10/seed-1"):
        assert_as_alone(runs / name, tmp_path)


@pytest.mark.parametrize("flag", ["--full-fine-tuning", "--train-vision", "--adapter", "--quantize"])
def test_other_ways_to_train_give_what_they_give_alone(run, calls, tiny_model, tmp_path, flag):
    model, adapter = tiny_model("qwen2_5_vl" if flag == "--train-vision" else "llama")
    more = {"--adapter": [str(adapter)], "--quantize": ["nf4"]}.get(flag, [])
    given = {"model": model, "seeds": 1, "beta": 1, "test_data": None}
    if flag == "--train-vision":
        given["data"] = write(tmp_path / "photos.jsonl", photos(tmp_path, 6))
    run(flag, *more, **given)
    assert calls["loads"] == 1 or flag == "--full-fine-tuning"
    saved = "model" if flag == "--full-fine-tuning" else "adapter"
    assert results_of(tmp_path)["trained"].endswith(f"seed-0/{saved}")
    assert_as_alone(tmp_path / "out/runs/sft/seed-0", tmp_path, saved)  # the last, which the others could have spoilt


def test_only_what_is_missing_or_stale_is_done(run, tmp_path, monkeypatch):
    runs = tmp_path / "out/runs"
    tests = ["untrained/test", "raft-1/seed-0/test", "sft/seed-0/test"]
    matcher = tmp_path / "matcher.py"
    matcher.write_text("def same(prediction, answer):\n    return False\n")
    given = {"seeds": 1, "beta": 1, "matcher": f"{matcher}:same", "save_every": 1}

    def interrupt(self, objective, metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Pace, "add_step", interrupt)
        assert run(status=130, **given)[1] == ["untrained/test"]
    printed, done = run(**given)
    assert "resuming" in printed and done == ["raft-1/seed-0", tests[1], "sft/seed-0", tests[2]]
    assert run(**given)[1] == []

    matcher.write_text("def same(prediction, answer):\n    return True\n")
    assert run(**given)[1] == tests
    assert {method["accuracy"] for method in results_of(tmp_path)["methods"].values()} == {1}

    other = {"adapter": runs / "sft/seed-0/adapter", "data": tmp_path / "test.jsonl", "max_new_tokens": 2}
    raft_fast.evaluate(**other, output=runs / tests[2], overwrite=True)
    assert run(**given)[1] == tests[2:]
    assert results_of(tmp_path)["methods"]["RAFT at beta 1"]["against_sft"]["mean"] == 0

    shutil.rmtree(runs / "sft/seed-0/adapter")
    assert run(**given)[1] == ["sft/seed-0", tests[2]]
    assert run(**given, test_data=write(tmp_path / "more.jsonl", rows("Test", 5)))[1] == tests

    assert "--lr was 0.01, and is now 0.5" in run(status=1, lr=0.5, **given)[0]
    assert run(**given, decode="free")[1] == tests
    (tmp_path / "out/rows/test.jsonl").write_text("mine")
    assert "test.jsonl has changed since" in run("--overwrite", status=1, **given)[0]


def test_betas_add_with_eval_data_a_dry_run_writes_nothing_and_a_changed_model_is_refused(run, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama")[0], tmp_path / "model")
    given = {"model": model, "seeds": 1, "eval_data": write(tmp_path / "held.jsonl", rows("Held", 2))}
    printed, done = run("--dry-run", **given)
    assert "plan: 4 runs" in printed and not done and not (tmp_path / "out").exists()
    run(beta=0.1, **given)
    before = contents(tmp_path / "out")
    assert "left to do: 1 runs and 3 evaluations" in run("--dry-run", "--betas", "0.1", "1", **given)[0]
    assert "left to do" not in run("--dry-run", "--overwrite", beta=0.1, lr=0.5, **given)[0]
    assert contents(tmp_path / "out") == before
    added = [f"raft-1/seed-0{part}" for part in ("", "/validation", "/test")]
    assert run("--betas", "0.1", "1", **given)[1] == ["raft-0.1/seed-0/validation", *added]

    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert re.search("--model .* has other content", run(status=1, beta=0.1, **given)[0])
    assert len(run("--overwrite", beta=0.1, **given)[1]) == 5


def test_each_method_takes_its_own_default_rate_and_the_report_names_it(run, tmp_path):
    printed, _ = run("--objectives", "dpo", lr=None, seeds=1, beta=0.001, unpaired="drop")
    assert "`raft-fast compare` shows" not in printed
    report = (tmp_path / "out/report.md").read_text()
    for name in ("SFT, lr 0.003", "DPO, beta 0.1, lr 0.0001", "RAFT, beta 0.001, lr 0.003"):
        assert f"| {name} |" in report


def test_a_comparison_that_moved_with_its_model_names_an_adapter_that_exports(run, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama")[0], tmp_path / "model")
    run(model=model, seeds=1, beta=1)
    moved = model.rename(tmp_path / "moved")
    (moved / "try_it.py").write_text("print()")
    assert run(model=moved, seeds=1, beta=1)[1] == []
    assert run_command("export", flags({"adapter": results_of(tmp_path)["trained"], "output": tmp_path / "m"})) == 0
    assert "test.jsonl`: accuracy" in (tmp_path / "m/README.md").read_text()


def test_a_comparison_keeps_the_date_that_its_template_first_had(run, read, tiny_model, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%Y %m %d') }}" + (tiny_model("llama")[0] / "chat_template.jinja").read_text())
    comparison = read(chat_template=template)
    comparison.rows.encoder.task.template.__dict__["date"] = "2020-02-02"
    comparison.folder.claim()
    assert read(chat_template=template).rows.encoder.task.template.date == "2020-02-02"
    assert read("--overwrite", chat_template=template, lr=0.5).rows.encoder.task.template.date != "2020-02-02"


def test_the_expected_time_counts_the_steps_and_the_rows_that_are_left(read):
    comparison = read(seeds=1, beta=1, epochs=None, steps=100)
    pace = Pace(comparison.config, comparison.rows)
    for seconds in (60, 2, 4):
        pace.add_step("raft", {"examples_per_second": 4 / seconds})
    assert pace.time_left(comparison.jobs[1:], steps_done=40) == "about 8 min more, and the evaluations"
    pace.add_evaluation("test", 60)
    pace.add_step("sft", {"examples_per_second": 4 / 0.6})
    assert pace.time_left(comparison.jobs[1:], steps_done=40) == "about 7 min more"


def test_rows_about_one_image_are_held_out_together_and_in_about_the_share(read, tiny_model, tmp_path):
    data = write(tmp_path / "photos.jsonl", photos(tmp_path, 10, questions_each=10))
    splits = read(model=tiny_model("qwen2_5_vl")[0], data=data, test_data=None, test_share=0.3).rows.splits
    assert [len(split) for split in splits.values()] == [50, 20, 30]
    assert [len({row.images for row in split}) for split in splits.values()] == [5, 2, 3]


def test_an_earlier_releases_split_is_kept(arguments):
    config = parse("compare", arguments())
    ids = [f"row-{number}" for number in range(1, 11)]
    stored = {"train": ids[3:], "validation": ids[:3], "test": []}
    found = read_splits(config, TemplateOptions(framing="prompt"), stored)
    assert [[row.id for row in found.splits[name]] for name in ("train", "validation")] == [ids[3:], ids[:3]]


def test_an_earlier_releases_test_rows_are_kept_at_every_resume(read, tmp_path, monkeypatch):
    """That release is stood in for by another seed, and a record without the newer field."""
    with monkeypatch.context() as patch:
        patch.setattr(comparison_rows, "split_rows", partial(comparison_rows.split_rows, seed=1))
        begun = read(test_data=None)
    begun.folder.claim()
    assert read(test_data=None).rows.splits != begun.rows.splits
    record = json.loads((tmp_path / "out/comparison.json").read_text())
    del record["is_from_earlier_release"]
    OUTPUTS.commit({tmp_path / "out/comparison.json": json.dumps(record).encode()})
    for _ in range(2):
        resumed = read(test_data=None)
        resumed.folder.claim()
        assert resumed.rows.splits == begun.rows.splits


def test_answers_stay_as_they_were_read(read, tmp_path):
    made = [row | {"choices": [], "answer": f"So {n}.\n#### {n}"} for n, row in enumerate(rows("Train", 6))]
    comparison = read(data=write(tmp_path / "worked.jsonl", made), answer_format="text", beta=1)
    run = comparison.jobs[1].run
    assert [row.answer for row in comparison.training_inputs(run).training] == [row["answer"] for row in made]
    assert run.answer_format == "text"


def test_other_objectives_join_on_the_same_rows_with_the_settings_that_they_have_a_use_for(read):
    more = "--objectives", "cot", "dpo", "--beta", "0.5", "--negatives", "2", "--reward", "mean_logprob"
    with pytest.raises(UserError, match="1 of 8 training rows lack a pair, which CoT-FT needs"):
        read(*more)
    comparison = read(*more, unpaired="drop", seeds=1)
    assert [len(split) for split in comparison.rows.splits.values()] == [7, 2, 4]
    runs = [(job.run.objective, job.run.objective_beta, job.run.negatives) for job in comparison.jobs if job.trains]
    assert runs == [("raft", 0.5, 2), ("sft", 0, 1), ("cot", 0, 1), ("dpo", 0.1, 2)]


def test_runs_that_will_be_ranked_get_validation_rows_if_any_can_be_spared(read, tmp_path):
    def validated(*more, **changes):
        comparison = read(*more, beta=1, seeds=1, unpaired="drop", **changes)
        return [job.method.objective for job in comparison.jobs if job.trains and job.run.eval_data]

    assert validated("--objectives", "cot", "dpo") == ["raft", "sft"]
    assert validated(decode="free") == []
    assert validated(data=write(tmp_path / "one-shot.jsonl", rows("Train", 2))) == []


def test_open_answers_hold_out_validation_rows_only_for_several_betas(read, tmp_path):
    made = [row | {"choices": [], "answer": str(n)} for n, row in enumerate(rows("Train", 6))]
    given = {"data": write(tmp_path / "open.jsonl", made), "test_data": None}
    begun = read(beta=1, **given)
    assert not begun.rows.splits["validation"]
    begun.folder.claim()
    begun.folder.mark_finished(begun.jobs[0])
    with pytest.raises(UserError, match="Only one of the two has validation rows"):
        read(**given)


def test_python_takes_rows_in_memory(tiny_model, tmp_path, caplog):
    given = {"data": rows("Train", 5), "test_data": rows("Test", 3), "model": tiny_model("llama")[0]}
    caplog.set_level("INFO", "raft_fast")
    assert raft_fast.compare({"steps": 2}, **given, output=tmp_path / "out", betas=[0.1, 1], dry_run=True) is None
    assert "4 for train, 1 for validation, 3 for test" in caplog.text and "each run: 2 steps" in caplog.text


def test_filling_is_not_advised_for_rows_that_were_filled(read, tmp_path):
    assert "--fill-pairs" in read(beta=1).rows.warnings[0]
    filled = [row | {"filled_traces": row["negatives"]} for row in rows("Filled", 4)]
    data = write(tmp_path / "filled.jsonl", filled + rows("Bare", 6, with_traces=False))
    assert read(beta=1, data=data).rows.warnings[0].endswith("a better teacher may give more pairs.")


def test_no_test_row_has_a_say_in_beta(read, tmp_path):
    with pytest.raises(UserError, match="every validation row is a test row"):
        read(eval_data=shutil.copy(tmp_path / "test.jsonl", tmp_path / "copy.jsonl"))
    found = read(eval_data=write(tmp_path / "some.jsonl", rows("Test", 6))).rows
    assert [row.question for row in found.splits["validation"]] == ["Test 4?", "Test 5?"]
    assert "4 of 6 validation rows are test rows too" in found.warnings[-1]


def test_training_rows_are_left_out_of_the_test(read, tmp_path):
    held_out = write(tmp_path / "held.jsonl", rows("Held", 2))
    found = read(eval_data=held_out, test_data=write(tmp_path / "leaky.jsonl", rows("TRAIN", 11))).rows
    assert [row.question for row in found.splits["test"]] == ["TRAIN 9?", "TRAIN 10?"]
    assert "9 of 11 test rows are training rows too" in found.warnings[-1]
    with pytest.raises(UserError, match="every test row is a training row"):
        read(beta=1, test_data=tmp_path / "train.jsonl")


def test_so_are_the_rows_that_the_starting_adapter_trained_on(read, tiny_model, tmp_path):
    adapter = shutil.copytree(tiny_model("llama")[1], tmp_path / "adapter")
    record_of(read().rows.splits["test"][:3]).save(adapter)
    assert [row.question for row in read(adapter=adapter).rows.splits["test"]] == ["Test 3?"]


def test_a_releases_comparison_takes_other_test_rows_and_its_adapter_is_asked_as_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of("a6300dc", tmp_path))
    paper = (ROOT / "launch/recipes/paper.yaml").read_text()
    Path("paper.yaml").write_text(paper.replace("decode: free", "decode: auto"))
    more = write(tmp_path / "more.jsonl", rows("Test", 7))
    given = COMPARE.replace("test.jsonl", str(more)).split()[1:]
    comparison = compare.read_comparison(parse("compare", [*given, "--output", "comparison"]))
    comparison.folder.claim()
    unfinished = comparison.folder.unfinished(comparison.jobs)
    assert len(read_lines(comparison.config.rows_file("test"))) == 7
    assert [job.run.seed for job in unfinished if job.trains] == [1, 1]
    assert {evaluation_config(comparison.config, job.run, "test").decode for job in comparison.jobs} == {"free"}

    anew = parse("compare", [*given, "--output", "new", "--adapter", "comparison/runs/sft/seed-0/adapter"])
    comparison = compare.read_comparison(anew)
    jobs = comparison.jobs[0], comparison.jobs[-1]
    inputs = [comparison.evaluation_inputs(job, evaluation_config(anew, job.run, "test")) for job in jobs]
    assert [each.encoder.task.template.framing for each in inputs] == ["prompt", "template"]


@pytest.mark.parametrize(
    ("made", "more", "message"),
    [
        (rows("Train", 2), [], "none to spare for validation.*give validation rows as --eval-data"),
        (rows("Train", 6, with_traces=False), [], "no training row has a right and a wrong trace"),
        (rows("Train", 6), ["--objective", "dpo"], "add others with --objectives"),
        (rows("Train", 6), ["--no-generate"], "the verdict is about accuracy"),
        (rows("Train", 6), ["--test-share", "0.5"], "--test-data or --test-share"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_anything_is_written(read, tmp_path, made, more, message):
    with pytest.raises(UserError, match=message):
        read(*more, data=write(tmp_path / "other.jsonl", made))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["report.md", "comparison.json", "runs"])
def test_the_users_files_are_refused(read, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        read("--overwrite", output=tmp_path)
