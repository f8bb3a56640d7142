import base64
import io
import json
from dataclasses import replace

import pytest
from PIL import Image

from raft_fast.batch.example import Example
from raft_fast.batch.images import inspect_image, load_image
from raft_fast.errors import UserError
from raft_fast.teacher.prompts import ConnectionSettings
from raft_fast.teacher.served import ServedModel, ask_served

PROMPTS = [Example(str(n), f"Sum {n}?", "", source=f"rows:{n}") for n in range(4)]


def echo(body, number):
    return {"choices": [{"message": {"content": str(body["messages"][-1]["content"])}, "finish_reason": "stop"}]}


def model_on(server, image_size=ServedModel.image_size, **connection):
    return ServedModel(ConnectionSettings(base_url=server.url, **connection), "sage", 9, image_size)


def ask(model, prompts, arrived):
    return ask_served(model, prompts, lambda index, reply: arrived.update({index: reply.completions[0].text}))


def test_each_prompt_is_asked_once_and_greedily(server):
    server.behaviour = echo
    arrived = {}
    ask(model_on(server, extra_body='{"chat_template_kwargs": {"enable_thinking": false}}'), PROMPTS, arrived)
    assert arrived == {index: prompt.question for index, prompt in enumerate(PROMPTS)}
    assert len(server.requests) == 4
    expected = {"temperature": 0, "max_tokens": 9, "repetition_penalty": 1, "model": "sage"}
    assert server.requests[0].items() >= expected.items()
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_server_that_takes_a_generation_config_is_told_not_to_sample(server):
    server.behaviour = lambda body, number: (422, "Unexpected: top_k") if "top_k" in body else echo(body, number)
    ask(model_on(server), PROMPTS[:1], {})
    assert json.loads(server.requests[-1]["generation_config"]) == {"do_sample": False, "repetition_penalty": 1}


def test_template_options_are_left_out_for_a_server_that_refuses_them(server):
    field = "chat_template_kwargs"
    server.behaviour = lambda body, number: (400, f"Unknown: {field}") if field in body else echo(body, number)
    ask(replace(model_on(server), template_kwargs={"enable_thinking": False}), PROMPTS[:2], {})
    assert [request.get(field) for request in server.requests] == [{"enable_thinking": False}, None, None]


def test_silence_is_a_reply_and_a_row_that_fails_is_named_after_the_others(server):
    silence = {"choices": [{"message": {"content": ""}, "finish_reason": "stop"}]}
    server.behaviour = lambda body, number: (400, "Too long") if "Sum 2" in str(body) else silence
    arrived = {}
    assert ask(model_on(server), PROMPTS, arrived) == [("rows:2", "HTTP 400: Too long")]
    assert arrived == {0: "", 1: "", 3: ""}
    server.behaviour = lambda body, number: (503, "Busy") if "Sum 2" in str(body) else silence
    with pytest.raises(UserError, match="rows:2: HTTP 503: Busy"):
        ask(model_on(server, retries=0), PROMPTS, arrived)


def test_an_image_arrives_with_the_pixels_that_a_local_model_gets(server, tmp_path):
    server.behaviour = echo
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 50).convert("RGB").save(tmp_path / "a.jpg")
    prompt = Example("1", "What?", "", ("a", "b"), (inspect_image(tmp_path / "a.jpg"),), "Be brief.")
    ask(model_on(server), [prompt], {})
    ask(model_on(server, lambda image: (28, 14)), [prompt], {})
    sent = []
    for request in server.requests:
        system, user = request["messages"]
        image, text = user["content"]
        assert (system["content"], text["text"]) == ("Be brief.", "What?\nA. a\nB. b")
        sent.append(Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1]))))
    assert sent[0].tobytes() == load_image(tmp_path / "a.jpg").tobytes()
    assert sent[1].size == (28, 14)
