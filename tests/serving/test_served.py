import base64
import io
import json

import pytest
from PIL import ExifTags, Image

from raft_fast.batch.example import Example
from raft_fast.batch.images import inspect_image, load_image
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.errors import UserError
from raft_fast.evaluation.metrics import summarise
from raft_fast.evaluation.replies import judged_predictions
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.judge import load_matcher
from raft_fast.serving.asking import ServedPredictor

PROMPTS = [Example(str(n), f"Sum {n}?", "", source=f"rows:{n}") for n in range(4)]


def echo(body, number):
    return {"choices": [{"message": {"content": str(body["messages"][-1]["content"])}, "finish_reason": "stop"}]}


def ask(server, rows, task=None, **settings):
    """Returns {a row's id: its reply}, and the refusals."""
    config = EvalConfig(base_url=server.url, model="sage", max_new_tokens=9, data="rows", output="out", **settings)
    arrived = {}
    predictor = ServedPredictor(config, task or Task(), rows, has_answered_before=False)
    return arrived, predictor.ask(rows, lambda row, reply: arrived.update({row.id: reply}))


def says(text, finish_reason="stop", **message):
    return lambda body, number: {"choices": [{"message": {"content": text, **message}, "finish_reason": finish_reason}]}


def test_each_prompt_is_asked_once_and_greedily(server):
    server.behaviour = echo
    arrived, _ = ask(server, PROMPTS, extra_body='{"chat_template_kwargs": {"enable_thinking": false}}')
    assert {name: reply.text for name, reply in arrived.items()} == {row.id: row.question for row in PROMPTS}
    assert len(server.requests) == 4
    expected = {"temperature": 0, "max_tokens": 9, "repetition_penalty": 1, "model": "sage"}
    assert server.requests[0].items() >= expected.items()
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_server_that_takes_a_generation_config_is_told_not_to_sample(server):
    server.behaviour = lambda body, number: (422, "Unexpected: top_k") if "top_k" in body else echo(body, number)
    ask(server, PROMPTS[:1])
    assert json.loads(server.requests[-1]["generation_config"]) == {"do_sample": False, "repetition_penalty": 1}


def test_template_options_are_left_out_for_a_server_that_refuses_them(server):
    field = "chat_template_kwargs"
    server.behaviour = lambda body, number: (400, f"Unknown: {field}") if field in body else echo(body, number)
    ask(server, PROMPTS[:2], Task(template=TemplateOptions(switch="enable_thinking")))
    assert [request.get(field) for request in server.requests] == [{"enable_thinking": False}, None, None]


def test_silence_is_a_reply_and_a_row_that_fails_is_named_after_the_others(server):
    silence = {"choices": [{"message": {"content": ""}, "finish_reason": "stop"}]}
    server.behaviour = lambda body, number: (400, "Too long") if "Sum 2" in str(body) else silence
    arrived, refusals = ask(server, PROMPTS)
    assert {name: reply.text for name, reply in arrived.items()} == {"0": "", "1": "", "3": ""}
    assert refusals == {PROMPTS[2]: "HTTP 400: Too long"}
    server.behaviour = lambda body, number: (503, "Busy") if "Sum 2" in str(body) else silence
    with pytest.raises(UserError, match="rows:2: HTTP 503: Busy"):
        ask(server, PROMPTS, retries=0)


def test_an_image_arrives_with_the_pixels_that_a_local_model_gets(server, tmp_path):
    server.behaviour = echo
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 50).convert("RGB").save(tmp_path / "a.jpg")
    prompt = Example("1", "What?", "", ("a", "b"), (inspect_image(tmp_path / "a.jpg"),), "Be brief.")
    ask(server, [prompt])
    ask(server, [prompt], max_image_tokens=1)
    sent = []
    for request in server.requests:
        system, user = request["messages"]
        image, text = user["content"]
        assert (system["content"], text["text"]) == ("Be brief.", "What?\nA. a\nB. b")
        sent.append(Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1]))))
    assert sent[0].tobytes() == load_image(tmp_path / "a.jpg").tobytes()
    assert sent[1].size == (32, 24)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_an_images_metadata_stays_here(server, tmp_path, name):
    server.behaviour = echo
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = "at the back door"
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 50).convert("RGB").save(tmp_path / name, exif=exif)
    ask(server, [Example("1", "What?", "", images=(inspect_image(tmp_path / name),))])
    sent = base64.b64decode(server.requests[0]["messages"][0]["content"][0]["image_url"]["url"].split(",")[1])
    assert b"back door" in (tmp_path / name).read_bytes() and b"back door" not in sent
    assert Image.open(io.BytesIO(sent)).tobytes() == load_image(tmp_path / name).tobytes()


@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [
        (
            says(None, "length", reasoning_content="Maybe the answer is password.\nBut"),
            {"correct": False, "cut_off": True},
        ),
        (says("pass", "content_filter"), {"output": "pass", "filtered": True}),
        (says("password"), {"output": "password", "correct": True}),
    ],
    ids=["a thought that was cut off", "filtered", "the key's own word"],
)
def test_a_reply_is_kept_as_what_it_is(server, monkeypatch, behaviour, expected):
    monkeypatch.setenv("OPENAI_API_KEY", "password")
    server.behaviour = behaviour
    row = Example("1", "What does a login form hide?", "password")
    [prediction] = judged_predictions([row], [ask(server, [row])[0]["1"]], load_matcher(None))
    assert expected.items() <= prediction.items()
    assert summarise([prediction], 1.0)["output_tokens"] is None  # the server did not say


CLASSES = ("late", 'say "no"', "ré\\fund")
GRAMMAR = 'root ::= " "? ("late" | "say \\"no\\"" | "ré\\\\fund")'
TICKETS = [Example(str(n), f"Ticket {n}", "late", classes=CLASSES) for n in range(2)]
FIELDS = "grammar", "ebnf", "structured_outputs"


def obeying(field, refuses_others=False):
    """Returns a behaviour that gives the last answer of that field's grammar, and without one an invented class."""

    def answer(body, number):
        if refuses_others and body.keys() & set(FIELDS) - {field}:
            return 422, "Unexpected fields"
        if field not in body:
            return says("tardy")(body, number)
        grammar = body[field]["grammar"] if field == "structured_outputs" else body[field]
        return says(json.loads(grammar.removesuffix(")").partition("(")[2].split(" | ")[-1]))(body, number)

    return answer


@pytest.mark.parametrize("refuses_others", [False, True])
@pytest.mark.parametrize("field", FIELDS)
def test_a_server_is_held_to_the_classes_by_the_field_that_it_obeys(server, field, refuses_others):
    server.behaviour = obeying(field, refuses_others)
    arrived, _ = ask(server, [*TICKETS, PROMPTS[3]], Task(ranks="names"), concurrency=1)
    replies = [(reply.text, reply.decode) for reply in arrived.values()]
    assert replies == [(CLASSES[-1], "constrained")] * 2 + [("tardy", "free")]
    sent = {name: value for name, value in server.requests[-2].items() if name in FIELDS}
    assert sent == {field: {"grammar": GRAMMAR} if field == "structured_outputs" else GRAMMAR}


@pytest.mark.parametrize(
    ("ranks", "decode", "expected"),
    [
        ("letters", "auto", "B"),
        ("names", "auto", "no"),
        (None, "ranked", "no"),
        (None, "auto", "tardy"),
        ("names", "free", "tardy"),
    ],
)
def test_the_task_and_the_flag_say_what_a_server_is_held_to(server, ranks, decode, expected):
    server.behaviour = obeying("grammar")
    arrived, _ = ask(server, [Example("1", "Is it?", "", ("yes", "no"))], Task(ranks=ranks), decode=decode)
    assert (arrived["1"].text, len(server.requests)) == (expected, 1 if expected == "tardy" else 2)


def crashing(body, number):
    return (500, "Crashed") if body.keys() & set(FIELDS) else says("late")(body, number)


@pytest.mark.parametrize("behaviour", [says("late"), obeying(None, refuses_others=True), crashing])
def test_a_server_without_grammars_does_not_pass_as_held(server, caplog, behaviour):
    server.behaviour = behaviour
    arrived, _ = ask(server, TICKETS, Task(ranks="names"), retries=0)
    assert [reply.decode for reply in arrived.values()] == ["free"] * 2 and "falling back to free" in caplog.text
    with pytest.raises(UserError, match=r"cannot be held.*--decode free"):
        ask(server, TICKETS, decode="ranked", retries=0)
    assert len(ask(server, TICKETS, Task(ranks="names"), decode="free")[0]) == 2


def test_a_reply_that_escapes_its_grammar_is_free(server):
    server.behaviour = lambda body, number: obeying("grammar" if number < 3 else None)(body, number)
    arrived, _ = ask(server, TICKETS, decode="ranked", concurrency=1)
    assert [reply.decode for reply in arrived.values()] == ["constrained", "free"]
