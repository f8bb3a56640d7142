"""From a file of labelled texts to ranked predictions with a confidence."""

import csv
import json
import shutil

import pytest
from PIL import Image

import raft_fast
from raft_fast import UserError
from raft_fast.batch.task import Task
from raft_fast.store.files import json_file
from raft_fast.store.migration import stored_precision
from raft_fast.store.run_folder import OUTPUTS
from raft_fast.training import loop
from reference import tiny
from tests.launching import read_lines

CLASSES = ["card", "card fee", "cash"]
TEXTS = ["Where is my card?", "=SUM(A1:A9)", "Why this fee,\nagain?"]
QUICK = {"startup_check": False, "max_new_tokens": 2}


def labelled(count, start=0):
    return [{"text": f"Ticket {index}", "label": CLASSES[index % 3]} for index in range(start, start + count)]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory, ranks):
    settings = {"objective": "sft", "steps": 2, "batch_size": 3, "save_every": 1} | QUICK
    output = tmp_path_factory.mktemp("classifier")
    model = tiny_model("qwen2")[0]
    return raft_fast.train(model=model, data=labelled(6), eval_data=labelled(6, 6), output=output, **settings)


def with_task(run, folder, **changes):
    shutil.copytree(run.saved, folder)
    Task.load(folder).model_copy(update=changes).save(folder)
    return folder


def test_only_the_validated_weights_get_a_temperature(run):
    before, after = run.validation_metrics
    assert before["temperature"] is None
    task = Task.load(run.saved)
    assert (task.ranks, task.temperature) == ("names", after["temperature"]) and task.temperature > 0
    assert [Task.load(path).temperature for path in run.folder.glob("checkpoints/step-*")] in ([None], [None, None])


def test_texts_get_one_of_the_classes_and_a_confidence_without_a_file(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lines = raft_fast.predict(TEXTS, adapter=run.saved, **QUICK)
    assert [line["source"] for line in lines] == ["data:1", "data:2", "data:3"]
    assert not list(tmp_path.rglob("*.jsonl"))
    for line in lines:
        assert sorted(entry["answer"] for entry in line["top"]) == CLASSES
        assert sum(entry["probability"] for entry in line["top"]) == pytest.approx(1)
        assert {"answer": line["prediction"], "probability": line["confidence"]} == line["top"][0]


def test_a_table_has_each_text_and_leaves_out_what_is_unsure(run, tmp_path):
    settings = {"adapter": run.saved, "output": tmp_path / "p.csv"} | QUICK
    confidences = [line["confidence"] for line in raft_fast.predict(TEXTS, **settings)]
    threshold = sorted(confidences)[1]
    lines = raft_fast.predict(TEXTS, min_confidence=threshold, overwrite=True, **settings)
    with (tmp_path / "p.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["input"] for row in table] == [TEXTS[0], "'=SUM(A1:A9)", TEXTS[2]]
    assert [row["prediction"] in CLASSES for row in table] == [each >= threshold for each in confidences]
    assert [line["prediction"] for line in lines].count(None) == 1


def test_a_confidence_needs_a_temperature_for_these_classes(run, tmp_path):
    unfitted = with_task(run, tmp_path / "adapter", temperature=None)
    for changed in {"adapter": unfitted}, {"classes": ["card", "loan"]}, {"choices": CLASSES}, {"question": "Why?"}:
        settings = {"adapter": run.saved} | changed
        [line] = raft_fast.predict(TEXTS[:1], **settings, **QUICK)
        assert line["top"] and line["confidence"] is None
        with pytest.raises(UserError, match=r"--min-confidence needs .*temperature"):
            raft_fast.predict(TEXTS, min_confidence=0.5, **settings)
    with pytest.raises(UserError, match="needs ranked answers"):
        raft_fast.predict(TEXTS, adapter=run.saved, min_confidence=0.5, decode="free")


@pytest.mark.parametrize(
    ("ranks_", "settings", "way"),
    [
        ("names", {}, "ranked"),
        ("names", {"decode": "free"}, "free"),
        ("names", {"reasoning": True}, "free"),
        (None, {}, "free"),
        (None, {"decode": "ranked"}, "ranked"),
    ],
)
def test_which_way_eval_takes(run, tmp_path, ranks_, settings, way):
    adapter = with_task(run, tmp_path / "adapter", ranks=ranks_)
    raft_fast.evaluate(adapter=adapter, data=labelled(3, 20), output=tmp_path / "eval", **settings, **QUICK)
    for line in read_lines(tmp_path / "eval/predictions.jsonl"):
        assert line["decode"] == way
        assert line["in_top" if way == "ranked" else "outside_classes"] is True
        if way == "ranked":
            assert line["correct"] == (line["answer_logprob"] > line["best_alternative_logprob"])


def test_a_ranking_gives_the_likelihoods_that_scoring_does(run, tmp_path):
    settings = {"adapter": run.saved, "data": labelled(3, 20)} | QUICK
    ranked = raft_fast.evaluate(output=tmp_path / "ranked", **settings)
    scored = raft_fast.evaluate(output=tmp_path / "scored", generate=False, **settings)
    for name in "sft_loss", "log_likelihood", "answer_margin":
        assert ranked[name] == pytest.approx(scored[name], abs=1e-4)


def test_letters_are_ranked_where_they_were_trained_and_open_rows_stay_free(tiny_model, tmp_path, ranks):
    rows = [{"question": f"Is {n} odd?", "choices": ["no", "yes", str(n)], "answer": "AB"[n % 2]} for n in (11, 12)]
    rows.append({"question": "Why?", "answer": "So."})
    settings = {"objective": "sft", "steps": 1, "batch_size": 3, "output": tmp_path / "run"}
    adapter = raft_fast.train(model=tiny_model("qwen2")[0], data=rows, **settings, **QUICK).saved
    *closed, other = raft_fast.predict(rows, adapter=adapter, **QUICK)
    for row, line in zip(rows, closed, strict=False):
        assert line["prediction"] == row["choices"]["ABC".index(line["output"])] == line["top"][0]["answer"]
    assert (other["decode"], other["top"]) == ("free", None)
    with pytest.raises(UserError, match="data:3: --decode ranked needs classes or choices"):
        raft_fast.predict(rows, adapter=adapter, decode="ranked")


def test_a_ranked_letter_is_not_taken_for_a_choice_that_is_spelled_so(run, tmp_path):
    adapter = with_task(run, tmp_path / "adapter", ranks="letters")
    rows = [{"question": "Which blood group?", "choices": ["B", "A"], "answer": answer} for answer in "AB"]
    raft_fast.evaluate(adapter=adapter, data=rows, answer_format="text", output=tmp_path / "eval", **QUICK)
    for line in read_lines(tmp_path / "eval/predictions.jsonl"):
        assert line["correct"] == (line["top"][0]["answer"] == line["answer"])


def test_an_earlier_releases_run_keeps_its_rate_and_its_free_validation(tiny_model, tmp_path, ranks, monkeypatch):
    take_step, steps = loop.take_step, []

    def interrupted(engine, inputs, *rest):
        steps.append(inputs.step)
        if steps in ([1, 2], [1, 2, 2, 3]):
            raise InterruptedError
        return take_step(engine, inputs, *rest)

    monkeypatch.setattr(loop, "take_step", interrupted)
    settings = {"model": tiny_model("qwen2")[0], "data": labelled(3), "eval_data": labelled(2, 3), "output": tmp_path}
    settings |= {"objective": "sft", "steps": 3, "batch_size": 1, "save_every": 1, "eval_every": 1} | QUICK
    with pytest.raises(InterruptedError):
        raft_fast.train(lr=1e-4, decode="free", precision=stored_precision("auto"), **settings)
    record = json.loads((tmp_path / "unfinished.json").read_bytes())
    record["settings"]["precision"] = "auto"
    del record["settings"]["decode"]
    OUTPUTS.commit({tmp_path / "unfinished.json": json_file(record)})
    with pytest.raises(InterruptedError):
        raft_fast.train(overwrite=True, **settings)
    result = raft_fast.train(overwrite=True, **settings)
    assert steps == [1, 2, 2, 3, 3]
    assert max(line["lr"] for line in result.metrics) == 1e-4
    assert {line["decode"] for line in result.validation_metrics} == {"free"}


def test_another_tools_adapter_on_our_export_answers_freely(run, tiny_model, tmp_path):
    model, adapter = tiny_model("qwen2")
    shutil.copytree(model, tmp_path / "model")
    shutil.copy(run.saved / "task.json", tmp_path / "model")
    [line] = raft_fast.predict(TEXTS[:1], model=tmp_path / "model", adapter=adapter, **QUICK)
    assert line["decode"] == "free"


def test_images_in_memory_are_answered_as_their_files_are(tiny_model, tmp_path, ranks):
    tiny.save_image(tmp_path / "a.png", 32, 32, 0)
    settings = {"model": tiny_model("smolvlm")[0], "question": "What?", "classes": CLASSES, "decode": "ranked"} | QUICK
    [of_file] = raft_fast.predict([tmp_path / "a.png"], **settings)
    [in_memory] = raft_fast.predict([Image.open(tmp_path / "a.png")], **settings)
    assert json.dumps(in_memory["top"]) == json.dumps(of_file["top"])
