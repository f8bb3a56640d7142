import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from raft_fast.batch.task import Task
from raft_fast.cli import parse
from raft_fast.commands.predict import predict, read_questions
from raft_fast.config import DataConfig, TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.data.task import task_of
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError
from reference import tiny
from tests.launching import flags, read_lines, write_recipe


@pytest.fixture
def trained_on(tiny_model, tmp_path):
    """Returns an adapter with the task of that data."""

    def adapter(family, data, **settings):
        model, random_adapter = tiny_model(family)
        folder = shutil.copytree(random_adapter, tmp_path / "adapter")
        write_recipe(TrainConfig(model=str(model), data=data, **settings), folder / "recipe.yaml")
        task_of(read_examples(data, DataConfig(**settings)), Task()).save(folder)
        return folder

    return adapter


def test_loose_images_get_the_prompt_of_training_and_so_evals_answers(trained_on, evaluate_here, ranks, tmp_path):
    for seed, name in enumerate(["set/red/a.png", "set/tan/b.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        tiny.save_image(tmp_path / name, 32, 32, seed)
    (tmp_path / "new/deeper").mkdir(parents=True)
    shutil.copy(tmp_path / "set/red/a.png", tmp_path / "new/a.png")
    shutil.copy(tmp_path / "set/tan/b.png", tmp_path / "new/deeper/b.png")
    settings = {"adapter": trained_on("smolvlm", tmp_path / "set", question="Colour?"), "max_new_tokens": 4}
    metrics, evaluated = evaluate_here(**settings, data=tmp_path / "set", question="Colour?", output=tmp_path / "eval")
    assert {name: figures["rows"] for name, figures in metrics["classes"].items()} == {"red": 1, "tan": 1}
    assert (tmp_path / "eval/confusion.png").read_bytes().startswith(b"\x89PNG")

    arguments = flags(settings | {"data": tmp_path / "new", "output": tmp_path / "p.jsonl", "precision": "float32"})
    config = parse("predict", arguments)
    inputs = read_questions(config)
    assert {row.question_with_choices for row in inputs.held_out} == {"Colour?\nA. red\nB. tan"}
    assert predict(config, inputs, ranks) == (written := read_lines(tmp_path / "p.jsonl"))
    assert [row["id"] for row in written] == ["a.png", "deeper/b.png"]
    assert [row["output"] for row in written] == [row["output"] for row in evaluated]

    with pytest.raises(UserError, match="already holds predictions"):
        read_questions(config)
    again = parse("predict", [*arguments, "--overwrite", "--question", "Which?", "--choices"])
    assert read_questions(again).held_out[0].question_with_choices == "Which?"
    (tmp_path / "p.jsonl").write_text('{"id": "mine"}\n')
    with pytest.raises(UserError, match="has changed since"):
        read_questions(again)


@pytest.mark.parametrize(
    "labelled",
    [
        [{"text": "Dull.<br />Long.", "label": "neg"}, {"text": "Fine.", "label": "pos"}],
        [{"text": "Goal!", "label": "sport"}, {"text": "Vote!", "label": "politics"}],
        [{"question": f"{n}?", "choices": [f"A) {n}", "B) none"], "answer": "A"} for n in ("one", "two")],
        [{"messages": [{"role": "user", "content": "Hi?"}], "answer": "Hello"}],
    ],
)
def test_a_row_without_its_answer_is_asked_as_it_was_with_it(trained_on, tmp_path, labelled):
    bare = [{name: value for name, value in row.items() if name not in ("label", "answer")} for row in labelled]
    for name, rows in (("labelled.json", labelled), ("bare.json", bare)):
        (tmp_path / name).write_text(json.dumps(rows))
    settings = {"adapter": trained_on("llama", tmp_path / "labelled.json"), "output": tmp_path / "p.jsonl"}
    expected = [row.question_with_choices for row in read_examples(tmp_path / "labelled.json")]
    for name in ("bare.json", "labelled.json"):
        rows = read_questions(parse("predict", flags(settings | {"data": tmp_path / name}))).held_out
        assert [(row.question_with_choices, row.answer) for row in rows] == [(question, "") for question in expected]


def test_an_image_with_no_question_and_a_damaged_one_are_named(tiny_model, tmp_path):
    tiny.save_image(tmp_path / "a.png", 32, 32, 0)
    (tmp_path / "b.png").write_text("not a picture")
    settings = {"model": tiny_model("smolvlm")[0], "data": tmp_path, "output": tmp_path / "p.jsonl"}
    with pytest.raises(UserError, match=r"a\.png: .* give --question"):
        read_questions(parse("predict", flags(settings)))
    with pytest.raises(UserError, match=r"b\.png: "):
        read_questions(parse("predict", flags(settings | {"question": "What?"})))


def test_it_resumes_with_the_replies_of_the_same_weights_alone(tiny_model, tmp_path, ranks, monkeypatch):
    adapter = shutil.copytree(tiny_model("llama")[1], tmp_path / "adapter")
    settings = {"adapter": adapter, "data": tiny.write_rows(tmp_path, tiny.rows([[]] * 3)), "max_new_tokens": 3}
    asked = []
    generate = Engine.generate

    def run(name, fails_at=None):
        def generate_until_killed(engine, prompts, *arguments):
            if len(asked) == fails_at:
                raise KeyboardInterrupt
            asked.extend(prompts)
            return generate(engine, prompts, *arguments)

        asked.clear()
        monkeypatch.setattr(Engine, "generate", generate_until_killed)
        config = parse("predict", [*flags(settings | {"output": tmp_path / name}), "--no-startup-check"])
        return predict(config, read_questions(config), ranks)

    monkeypatch.setattr(Engine, "rows_at_once", lambda engine, size: 1)
    expected = run("whole.jsonl")
    for name in ("p.jsonl", "q.jsonl"):
        with pytest.raises(KeyboardInterrupt):
            run(name, fails_at=2)
    with (tmp_path / "p.jsonl.unfinished").open("ab") as journal:
        journal.write(b'{"key": "cut sh')
    assert run("p.jsonl") == expected and len(asked) == 1
    assert not (tmp_path / "p.jsonl.unfinished").exists()

    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({name: -value for name, value in weights.items()}, adapter / "adapter_model.safetensors")
    run("q.jsonl")
    assert len(asked) == 3
