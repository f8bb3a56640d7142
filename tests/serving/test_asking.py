import base64
import io
import json
import shutil

import pytest
import transformers as hf
from PIL import Image

import raft_fast
from raft_fast.batch.images import inspect_image
from raft_fast.batch.task import Task
from raft_fast.cli import run_command
from raft_fast.errors import UserError
from raft_fast.families import load_family
from reference import tiny
from reference.trainer import stock_model
from tests.launching import flags, read_lines
from tests.serving.test_served import obeying


def completion(text, finish_reason="stop", n_tokens=1):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": n_tokens}}


def sent_image(part):
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def stock_server(folder):
    """Returns a behaviour that answers with plain transformers, from nothing but the folder and the request."""
    model = stock_model(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)

    def answer(body, number):
        (turn,) = body["messages"]
        image, text = turn["content"]
        turns = [{"role": "user", "content": [{"type": "image", "image": sent_image(image)}, text]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(turns, **options)
        reply = model.generate(**inputs, max_new_tokens=body["max_tokens"])[0, inputs["input_ids"].shape[1] :]
        ending = "stop" if reply[-1].item() in model.generation_config.eos_token_id else "length"
        return completion(processor.decode(reply, skip_special_tokens=True), ending, len(reply))

    return answer


def replies(path):
    """A random model writes broken UTF-8, which decoders mend in their own ways."""
    return [(row["output"].encode("ascii", "ignore"), row["output_tokens"], row["cut_off"]) for row in read_lines(path)]


def test_a_served_export_and_the_export_alone_answer_as_the_adapter(classifier, server, tmp_path):
    expected = replies(classifier / "run/test/predictions.jsonl")
    assert len(set(expected)) > 1
    adapter = shutil.copytree(classifier / "run/adapter", tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").unlink()
    server.behaviour = stock_server(classifier / "merged")
    served = {"base_url": server.url, "model": "mine", "adapter": adapter, "concurrency": 1, "decode": "free"}
    metrics = raft_fast.evaluate(**served, data=classifier / "test", output=tmp_path / "eval")
    assert replies(tmp_path / "eval/predictions.jsonl") == expected
    assert {(body["model"], body["temperature"]) for body in server.requests} == {("mine", 0)}
    assert metrics["overlap"] == {"training_rows": 1, "unseen_classes": ["blue"], "unseen_class_rows": 2}
    assert metrics["sft_loss"] is None and metrics["training"] is None

    alone = {"model": classifier / "merged", "decode": "free"}
    for name, source in {"served.jsonl": served, "merged.jsonl": alone}.items():
        assert run_command("predict", flags(source | {"data": classifier / "test", "output": tmp_path / name})) == 0
        # The longest answer is "blue", so `eval` allowed a token more.
        assert [own[0][:10] for own in replies(tmp_path / name)] == [own[0][:10] for own in expected]


@pytest.mark.parametrize(("field", "decode"), [("ebnf", "constrained"), (None, "free")])
def test_a_result_says_whether_the_server_was_held(classifier, server, tmp_path, field, decode):
    server.behaviour = obeying(field)
    settings = {"base_url": server.url, "model": classifier / "merged", "data": classifier / "test"}
    assert raft_fast.evaluate(**settings, output=tmp_path)["decode"] == decode
    lines = read_lines(tmp_path / "predictions.jsonl")
    assert {(line["decode"], line["outside_classes"]) for line in lines} == {(decode, field is None)}


def test_an_image_is_scaled_for_a_server_whose_processor_has_no_limit(tiny_model, server, tmp_path):
    model = shutil.copytree(tiny_model("internvl")[0], tmp_path / "model")
    Task(question="What?", max_image_tokens=4).save(model)
    image = inspect_image(tiny.save_image(tmp_path / "a.png", 480, 480, 0))
    server.behaviour = lambda body, number: completion("red")
    settings = {"base_url": server.url, "model": model, "data": image.path, "output": tmp_path / "p.jsonl"}
    assert run_command("predict", flags(settings)) == 0
    size = sent_image(server.requests[0]["messages"][0]["content"][0]).size
    assert size == load_family(str(model), 4).shown_size(image) != (480, 480)


def test_it_resumes_and_stores_no_key(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-in-the-variable")
    rows = [{"question": f"Say {word}", "answer": word} for word in ("one", "two", "three", "four")]
    settings = {"base_url": server.url + "?key=secret-in-the-url", "extra_body": '{"user": "secret-in-the-body"}'}
    settings |= {"model": "mine", "data": rows, "output": tmp_path, "concurrency": 1}

    def obey(body, number):
        return completion(body["messages"][0]["content"].removeprefix("Say "))

    def stored():
        return "".join(path.read_text() for path in tmp_path.iterdir() if path.suffix != ".png")

    server.behaviour = lambda body, number: obey(body, number) if number <= 2 else (404, "gone")
    with pytest.raises(UserError, match="gone"):
        raft_fast.evaluate(**settings)
    assert "secret" not in stored() and '"two"' in stored()
    server.requests.clear()
    server.behaviour = obey
    assert raft_fast.evaluate(**settings)["accuracy"] == 1
    assert [body["messages"][0]["content"] for body in server.requests] == ["Say three", "Say four"]
    assert server.keys == {"Bearer secret-in-the-variable"} and "secret" not in stored()
    assert json.loads((tmp_path / "metrics.json").read_text())["settings"]["base_url"] == server.url
    assert not list(tmp_path.glob("*.unfinished"))


def test_a_teacher_that_thinks_first_gets_room_for_it(classifier, server, tmp_path):
    def think(body, number):
        if body["max_tokens"] < 100:
            return completion("<think>Let me", "length")
        return completion("<think>Let me see.</think>red")

    server.behaviour = think
    settings = {"base_url": server.url, "model": "teacher", "adapter": classifier / "run/adapter"}
    settings |= {"data": classifier / "test"}
    metrics = raft_fast.evaluate(**settings, output=tmp_path / "default")
    assert (metrics["accuracy"], metrics["cut_off"]) == (0.25, 0)
    assert raft_fast.evaluate(**settings, output=tmp_path / "given", max_new_tokens=9)["cut_off"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "mine", "quantize": "nf4"}, "--quantize .* does not apply to --base-url"),
        ({"model": "mine", "generate": False}, "--no-generate"),
        ({"model": "mine", "adapter": "nowhere"}, "no such folder"),
        ({}, "needs --model"),
        ({"base_url": None, "concurrency": 2}, "--concurrency needs --base-url"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(settings, message, server, tmp_path):
    with pytest.raises(UserError, match=message):
        raft_fast.evaluate(**{"base_url": server.url} | settings, data=tiny.rows([[]]), output=tmp_path)


@pytest.mark.parametrize("is_about_the_rows", [True, False])
def test_a_run_of_refusals_is_skipped_only_if_the_server_still_answers(server, tmp_path, is_about_the_rows):
    def behaviour(body, number):
        if number <= 5 or (is_about_the_rows and "Row" not in str(body["messages"])):
            return completion("x")
        return 400, {"error": {"message": "no"}}

    server.behaviour = behaviour
    rows = [{"question": f"Row {number}?", "answer": "x"} for number in range(30)]
    settings = {"base_url": server.url, "model": "mine", "data": rows, "output": tmp_path, "skip_bad_rows": True}
    if is_about_the_rows:
        raft_fast.evaluate(**settings)
        assert len(read_lines(tmp_path / "predictions.jsonl")) == 5
        return
    with pytest.raises(UserError, match="refuses every prompt"):
        raft_fast.evaluate(**settings)
    server.requests.clear()
    server.behaviour = lambda body, number: completion("x")
    assert raft_fast.evaluate(**settings)["accuracy"] == 1 and len(server.requests) == 25
