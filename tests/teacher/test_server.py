import asyncio
import base64
import email.utils
import io
import itertools
import json
import os
import socket
import subprocess
import threading
import time

import anyio
import pytest
from PIL import Image

import raft_fast
from raft_fast.batch.task import Task
from raft_fast.cli import run_command
from raft_fast.data.reading import read_examples
from raft_fast.data.task import task_of
from raft_fast.teacher import connection
from raft_fast.teacher.prompts import ConnectionSettings
from reference import tiny
from tests.launching import RAFT_FAST, ROOT, flags

KEY = "sk-test-0123456789"
serial = itertools.count()


def choice(content, finish_reason="stop", **message):
    return {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}


def replies(count):
    """Right and wrong in turn, and all different."""
    choices = [choice(f"<think>Try {next(serial)}.</think><answer>{4 + index % 2}</answer>") for index in range(count)]
    return {"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 7 * count}}


def willing(body, number):
    return replies(body.get("n", 1))


def refusal(status, message):
    return status, {"error": {"message": message}}, {"Retry-After-Ms": 1}


@pytest.fixture
def settings(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.behaviour = willing
    data = tiny.write_rows(tmp_path, [{"question": f"Sum {index}?", "answer": 4} for index in range(5)])
    return {"data": data, "teacher": "sage", "base_url": server.url, "k": 6, "output": tmp_path / "out/traces.jsonl"}


def sample(settings, *switches):
    return run_command("sample", [*flags(settings), *switches])


def pool_sizes(settings):
    return [len({*row.positives, *row.negatives}) for row in read_examples(settings["output"])]


def summary(settings):
    return json.loads(settings["output"].with_name("traces.jsonl.summary.json").read_text())


def test_traces_are_sorted_and_a_second_run_asks_only_for_more(server, settings):
    assert sample(settings) == 0
    rows = read_examples(settings["output"])
    assert [(len(row.positives), len(row.negatives)) for row in rows] == [(3, 3)] * 5
    assert all(trace.endswith("<answer>4</answer>") for trace in rows[0].positives)
    assert {(r["n"], r["temperature"], r["top_p"], r["top_k"], r["repetition_penalty"]) for r in server.requests} == {
        (6, 1, 1, -1, 1)
    }
    assert (summary(settings)["tokens"], summary(settings)["teacher_accuracy"]) == (
        {"prompt": 50, "completion": 210},
        0.5,
    )
    assert server.keys == {f"Bearer {KEY}"}

    assert sample(settings) == sample(settings | {"k": 8}) == 0
    assert [request["n"] for request in server.requests[5:]] == [2] * 5
    assert read_examples(settings["output"])[0].positives[:3] == rows[0].positives
    assert sample(settings | {"temperature": 0.5}) == 0
    assert len(server.requests) == 15


def test_images_choices_and_the_system_prompt_reach_the_teacher_and_the_output(server, settings, tmp_path):
    row = {"question": "Is {question} or {0} here?", "choices": ["4", "5"], "answer": "A", "system": "Be kind."}
    tiny.write_rows(tmp_path, [row | {"images": ["a.png"], "positives": ["Mine."]}])
    (tmp_path / "template.txt").write_text("Think {hard}.\r\n{question}", "utf-16")
    assert sample(settings | {"template": tmp_path / "template.txt", "max_image_tokens": 2}) == 0
    system, user = server.requests[0]["messages"]
    image, text = user["content"]
    assert (system["content"], text["text"]) == ("Be kind.", "Think {hard}.\nIs {question} or {0} here?\nA. 4\nB. 5")
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1]))).size == (56, 28)
    [before], [after] = read_examples(settings["data"]), read_examples(settings["output"])
    assert (after.images, after.choices, after.system) == (before.images, before.choices, before.system)
    assert (after.positives[0], len(after.positives), len(after.negatives)) == ("Mine.", 4, 3)


def test_the_output_has_the_task_of_the_input(settings, tmp_path):
    labels = ["positive", "negative", "neutral"]
    (tmp_path / "films.csv").write_text("text,label\n" + "".join(f"Film {n}.,{x}\n" for n, x in enumerate(labels)))
    assert sample(settings | {"data": tmp_path / "films.csv", "question": "Mood?"}) == 0
    task = task_of(read_examples(settings["output"]), Task())
    assert (task.question, task.choices) == ("Mood?", tuple(sorted(labels)))


def test_earlier_turns_reach_the_teacher_and_tell_two_rows_apart(server, settings, tmp_path):
    rows = [{"instruction": "And now?", "output": "4", "history": [[f"<image>{n}?", "Yes."]]} for n in ("One", "Two")]
    tiny.write_rows(tmp_path, [row | {"image": "a.png"} for row in rows])
    assert sample(settings) == 0
    assert {request["messages"][0]["content"][1]["text"] for request in server.requests} == {"One?", "Two?"}
    assert [turn["role"] for turn in server.requests[0]["messages"]] == ["user", "assistant", "user"]
    before, after = read_examples(settings["data"]), read_examples(settings["output"])
    assert [row.history for row in after] == [row.history for row in before]


def test_only_finished_parsed_and_reasoned_completions_are_traces(server, settings, capsys):
    choices = [
        choice("<answer>4</answer>", reasoning_content="Two and two."),
        choice([{"type": "thinking", "thinking": [{"text": "Six?"}]}, {"type": "text", "text": "<answer>6</answer>"}]),
        choice(None, reasoning="So the answer is 5"),
        choice("Hm \ud83d. <answer>5</answer> No: <answer>4.0</answer>"),
        choice("Surely <answer>4</answer>", "length"),
        choice(None, refusal="No."),
        choice("I wonder."),
        choice("4."),
        choice("<think> </think><answer>5</answer>"),
    ]
    server.behaviour = lambda body, number: {"choices": choices}
    assert sample(settings | {"k": 9}) == 0
    row = read_examples(settings["output"])[0]
    assert row.positives == (
        "<think>\nTwo and two.\n</think>\n<answer>4</answer>",
        "Hm ?. <answer>5</answer> No: <answer>4.0</answer>",
    )
    assert row.negatives == ("<think>\nSix?\n</think>\n<answer>6</answer>", "<think>\nSo the answer is 5\n</think>")
    counts = {name: count // 5 for name, count in summary(settings)["completions"].items() if count}
    assert counts == {
        "total": 9,
        "right_without_reasoning": 1,
        "right": 2,
        "wrong": 2,
        "wrong_without_reasoning": 1,
        "cut_off": 1,
        "refused": 1,
        "unparsed": 1,
    }

    server.behaviour = willing
    assert sample(settings | {"k": 9, "max_tokens": 2000}) == 0
    assert (len(server.requests), summary(settings)["completions"]["cut_off"]) == (10, 0)


def strict_about(*fields):
    def behaviour(body, number):
        unknown = [name for name in fields if name in body]
        if unknown == ["max_tokens"]:
            return refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        return refusal(422, f"Unknown parameter: '{unknown[0]}'.") if unknown else willing(body, number)

    return behaviour


FAULTS = {
    "ignores n": lambda body, number: replies(1),
    "returns fewer": lambda body, number: replies(min(body.get("n", 1), 4)),
    "limits n": lambda body, number: (
        refusal(400, "n must be at most 2") if body.get("n", 1) > 2 else willing(body, number)
    ),
    "like transformers serve": strict_about("top_k", "repetition_penalty"),
    "like OpenAI": strict_about("top_k", "repetition_penalty", "generation_config", "max_tokens"),
    "limits candidates": lambda body, number: (
        refusal(400, "candidate_count must be in [1, 2]") if body.get("n", 1) > 2 else willing(body, number)
    ),
    "like llama.cpp": lambda body, number: (
        refusal(400, "n_cmpl is more than the slots") if body.get("n", 1) > 4 else willing(body, number)
    ),
    "aborts": lambda body, number: (
        {"choices": [choice("So <answer>4", "abort"), choice(" "), choice(None)]}
        if number in (2, 3)
        else willing(body, number)
    ),
    "server errors": lambda body, number: refusal(503, "busy") if number % 3 else willing(body, number),
    "not JSON": lambda body, number: "<html>Oops</html>" if number in (1, 4) else willing(body, number),
    "no choices": lambda body, number: {"choices": None} if number in (2, 3) else willing(body, number),
    "a broken choice": lambda body, number: {"choices": [*replies(1)["choices"], {"message": None}, 7], "usage": 3},
    "too slow once": lambda body, number: time.sleep(2 * (number == 2)) or willing(body, number),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_every_row_gets_its_k_completions_in_spite_of(server, settings, fault):
    server.behaviour = FAULTS[fault]
    assert sample(settings | {"timeout": 0.5 if fault == "too slow once" else 60, "retries": 30}) == 0
    assert pool_sizes(settings) == [6] * 5
    if fault == "like transformers serve":
        assert json.loads(server.requests[-1]["generation_config"])["do_sample"]


def test_a_rate_limit_is_waited_out_and_concurrency_is_bounded(server, settings):
    def behaviour(body, number):
        time.sleep(0.05)
        return (429, {}, {"Retry-After": 0.3}) if number == 1 else replies(1)

    server.behaviour = behaviour
    assert sample(settings | {"concurrency": 3}) == 0
    assert server.times[1] - server.times[0] >= 0.3
    assert (server.most_active, len(server.requests)) == (3, 31)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have waited between tries."""
    asked, sleep = [], anyio.sleep
    monkeypatch.setattr(anyio, "sleep", lambda seconds: sleep(0) if not seconds else asked.append(seconds) or sleep(0))
    return asked


PASSING = {
    "credit is held": ((402, {"error": {"message": "In-flight budget"}}, {"Retry-After": 7}), 7),
    "a long limit": ((429, {}, {"Retry-After": 900}), 900),
    "a limit until a date": ((503, {}, {"Retry-After": email.utils.formatdate(time.time() + 80_000)}), 80_000),
    "a limit under 200": ((200, {"error": {"code": 429, "message": "Slow down"}}, {"Retry-After": 3}), 3),
    "a failure under 200": ({"error": {"code": 500, "message": "Provider down"}}, 0.5),
    "a nameless failure under 200": ({"error": "Overloaded"}, 0.5),
    "a failure in the choice": ({"choices": [choice("So <answer>5</answer>") | {"error": {"code": 502}}]}, 0.5),
    "a wait that is no number": ((429, {}, {"Retry-After": "nan"}), 0.5),
}


@pytest.mark.parametrize("error", PASSING)
def test_a_passing_error_is_waited_out(server, settings, waits, error):
    response, seconds = PASSING[error]
    server.behaviour = lambda body, number: response if number <= 4 else willing(body, number)
    assert sample(settings) == 0
    assert pool_sizes(settings) == [6] * 5
    assert len(waits) == 4 and waits[0] == pytest.approx(seconds, rel=0.3)


def test_a_base_url_may_have_a_query_and_the_whole_endpoint(server, settings):
    for ending in ("?api-version=2024-10-21", "/chat/completions?api-version=2024-10-21"):
        assert sample(settings | {"base_url": server.url + ending, "k": len(ending)}) == 0
    assert server.paths == {"/v1/chat/completions?api-version=2024-10-21"}
    assert len(server.requests) == 10


@pytest.mark.parametrize(("query", "is_followed"), [("", True), ("?api-version=1", False)])
def test_a_redirect_is_followed_unless_azures_key_would_go_along(server, settings, query, is_followed):
    moved = 307, {}, {"Location": "/moved"}
    server.behaviour = lambda body, number: willing(body, number) if "/moved" in server.paths else moved
    assert (sample(settings | {"base_url": server.url + query}) == 0) == is_followed
    assert ("/moved" in server.paths) == is_followed
    assert server.last_headers["api-key"] == (None if is_followed else KEY)


def test_openais_project_is_named_to_the_server(server, settings, monkeypatch):
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    assert sample(settings) == 0
    assert server.last_headers["OpenAI-Project"] == "proj-1"


def test_it_samples_inside_a_running_event_loop(settings):
    async def notebook_cell():
        return raft_fast.sample(**settings)

    assert asyncio.run(notebook_cell())["paired_rows"] == 5


def test_what_the_reader_would_refuse_as_too_long_is_cut_off(server, settings, monkeypatch):
    for module in ("teacher.pools", "data.records"):
        monkeypatch.setattr(f"raft_fast.{module}.MAX_TEXT_CHARACTERS", 50_000)
        monkeypatch.setattr(f"raft_fast.{module}.MAX_ROW_CHARACTERS", 200_000)
    tiny.write_rows(settings["data"].parent, [{"question": "Sum?", "answer": 4}])
    lengths = [60_000, *range(45_000, 45_005)]
    server.behaviour = lambda body, number: {"choices": [choice(f"{'x' * n} <answer>4</answer>") for n in lengths]}
    assert sample(settings) == 0
    assert (pool_sizes(settings), summary(settings)["completions"]["cut_off"]) == ([2], 4)


def test_traces_are_not_replaced_once_their_journal_is_gone(settings, capsys):
    assert sample(settings) == 0
    settings["output"].with_name("traces.jsonl.completions").unlink()
    assert sample(settings) == 1
    assert "would be lost" in capsys.readouterr().err


def test_stopping_early(server, settings):
    right = {"choices": [choice(f"Take {index}: <answer>4</answer>") for index in range(4)]}
    server.behaviour = lambda body, number: right if "Sum 0" in str(body) else willing(body, number)
    assert sample(settings | {"k": 12}, "--stop-early") == 0
    assert [len(row.positives + row.negatives) for row in read_examples(settings["output"])] == [12, 4, 4, 4, 4]
    assert [summary(settings)["rows"][kind] for kind in ("both_kinds", "all_right", "all_wrong")] == [4, 1, 0]


def test_samples_that_do_not_vary_get_a_warning(server, settings, capsys):
    server.behaviour = lambda body, number: {"choices": [choice("So: <answer>4</answer>")] * 6}
    assert sample(settings) == 0
    assert "the same completion every time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reply", "message", "n_requests"),
    [
        (refusal(401, f"Incorrect key {KEY[:9]}***"), "the API key", 1),
        ({"error": {"code": 401, "message": "No such user"}}, "the API key", 1),
        (refusal(402, "Insufficient credits"), "HTTP 402", 1),
        ((429, {}, {"Retry-After": 10**9}), "more than a day", 1),
        (refusal(403, f"{KEY} may not"), "HTTP 403", 1),
        (refusal(404, "No such model"), "refused the model 'sage'", 1),
        (refusal(400, "sage is not a valid model"), "refused the model 'sage'", 1),
        (refusal(429, "insufficient_quota"), "insufficient_quota", 1),
        (refusal(500, f"Broken for {KEY}"), "failed for 3 rows in turn", 3),
        (refusal(502, "No upstream"), "failed for 3 rows in turn", 6),
        (f"<html>{KEY}</html>", "holds no completion", 3),
    ],
)
def test_a_hopeless_server_stops_the_run_at_once_and_the_key_stays_secret(
    server, settings, capsys, reply, message, n_requests
):
    server.behaviour = lambda body, number: reply
    assert sample(settings | {"retries": 1}) == 1
    shown = "".join(capsys.readouterr())
    assert message in shown
    assert len(server.requests) == n_requests
    assert KEY[:9] not in shown + "".join(path.read_text() for path in settings["output"].parent.iterdir())


def test_a_server_that_is_not_there(settings, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert sample(settings | {"base_url": f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}/v1"}) == 1
    error = capsys.readouterr().err
    assert "cannot reach http://127.0.0.1" in error and "secret" not in error


@pytest.mark.parametrize("status", [400, 403])
def test_rows_that_keep_failing_are_named_and_change_nothing_for_the_others(
    server, settings, capsys, monkeypatch, status
):
    """The error quotes the request, and so names every field. More rows fail than a broken server is allowed."""
    monkeypatch.setattr("raft_fast.teacher.server._ROWS_FAILING_LATER", 3)
    tiny.write_rows(settings["data"].parent, [{"question": f"Row {i}" + "!" * (i % 2), "answer": 4} for i in range(8)])
    server.behaviour = lambda body, number: (
        refusal(status, f"Too long: {body}") if "!" in str(body) else willing(body, number)
    )
    for k in (2, 4):
        assert sample(settings | {"k": k}) == 1
        assert f"rows.jsonl:4: HTTP {status}" in capsys.readouterr().err
        assert pool_sizes(settings) == [k, 0] * 4
    of_other_rows = [body for body in server.requests if "Row" in str(body) and "!" not in str(body)]
    assert {(body["top_k"], body["n"]) for body in of_other_rows} == {(-1, 2)}


def test_when_the_server_breaks_what_there_is_is_written(server, settings, capsys):
    server.behaviour = lambda body, number: refusal(404, "Gone") if number > 2 else willing(body, number)
    assert sample(settings | {"concurrency": 1}) == 1
    assert "3 rows are short" in capsys.readouterr().err
    assert pool_sizes(settings) == [6, 6, 0, 0, 0]


def test_after_a_kill_only_what_is_missing_is_asked_for(server, settings, capsys):
    reached, released = threading.Event(), threading.Event()

    def behaviour(body, number):
        if number == 4:
            reached.set()
            released.wait(60)
        return willing(body, number)

    server.behaviour = behaviour
    with subprocess.Popen([*RAFT_FAST, "sample", *flags(settings | {"concurrency": 1})], cwd=ROOT) as process:
        assert reached.wait(60)
        assert sample(settings) == 1
        assert "in use by another" in capsys.readouterr().err
        process.kill()
    released.set()
    with settings["output"].with_name("traces.jsonl.completions").open("a") as journal:
        journal.write('{"format_version": 1, "key": "cut sh')
    assert sample(settings) == sample(settings) == 0
    assert sorted(request["messages"][0]["content"][-6:] for request in server.requests[4:]) == ["Sum 3?", "Sum 4?"]
    assert pool_sizes(settings) == [6] * 5


def test_a_file_of_the_users_is_never_replaced(settings, capsys):
    assert sample(settings | {"output": settings["data"]}) == 1
    assert "choose another --output" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "sent"), [({"temperature": 0.7}, {"temperature": 0.7}), ({"top_p": 0.9}, {"top_p": 0.9})]
)
def test_only_a_neutral_setting_is_left_out_where_it_is_refused(server, settings, capsys, asked, sent):
    def behaviour(body, number):
        is_both = "top_p" in body and "temperature" in body
        return refusal(400, "Give `temperature` or `top_p`, not both") if is_both else willing(body, number)

    server.behaviour = behaviour
    assert sample(settings | asked) == 0
    last = server.requests[-1]
    assert {name: last[name] for name in ("temperature", "top_p", "min_p") if name in last} == sent | {"min_p": 0}
    assert sample(settings | {"temperature": 0.7, "top_p": 0.9}) == 1
    assert "not both" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("chunk", "pause", "timeout", "message"),
    [(b" ", 0.02, 0.1, "within 0.1 s"), (b" " * 2**20, 0, 60, "than 64 MB")],
    ids=["trickle", "flood"],
)
def test_a_reply_that_never_ends_is_given_up_and_asked_for_again(
    server, settings, capsys, chunk, pause, timeout, message
):
    server.behaviour = lambda body, number: (time.sleep(pause) or chunk for _ in itertools.count())
    assert sample(settings | {"timeout": timeout, "retries": 0}) == 1
    assert message in capsys.readouterr().err
    endless = server.behaviour
    server.behaviour = lambda body, number: (endless if number == 4 else willing)(body, number)
    assert sample(settings | {"timeout": max(timeout, 0.5), "retries": 1}) == 0
    assert pool_sizes(settings) == [6] * 5


@pytest.mark.parametrize(
    ("reply", "flag", "example"),
    [
        (choice("Let me see. It is hard."), "--template", "It is hard."),
        (choice("Let me see. \\boxed{9}"), "--matcher", "the answer '9'; the label is '4'"),
        (choice("Let me", "length"), "--max-tokens", "Let me"),
    ],
)
def test_useless_completions_are_shown_before_the_rest_are_asked_for(server, settings, capsys, reply, flag, example):
    printed = []
    server.behaviour = lambda body, number: printed.append(capsys.readouterr().out) or {"choices": [reply] * 8}
    assert sample(settings | {"k": 8, "concurrency": 1}) == 0
    assert (printed[3].count(flag), printed[3].count(example)) == (1, 3)
    assert all(f"rows.jsonl:{line}" in printed[3] for line in (1, 2, 3))
    assert flag not in printed[4] + capsys.readouterr().out


def test_stored_completions_are_judged_again_without_a_request(server, settings, tmp_path):
    assert sample(settings) == 0
    (tmp_path / "mine.py").write_text("def any_digit(prediction, answer):\n    return prediction.isdigit()")
    assert sample(settings | {"matcher": f"{tmp_path}/mine.py:any_digit"}) == 0
    assert (len(server.requests), summary(settings)["completions"]["right"]) == (5, 30)


@pytest.mark.parametrize("suffix", ["", ".completions", ".summary.json"])
@pytest.mark.parametrize("has_run", [False, True])
def test_what_the_user_put_under_an_outputs_name_stays(server, settings, capsys, suffix, has_run):
    assert not has_run or sample(settings) == 0
    mine = settings["output"].with_name(f"traces.jsonl{suffix}")
    mine.parent.mkdir(exist_ok=True)
    mine.write_text('{"mine": 1}')
    assert sample(settings | {"k": 7}) == 1
    assert str(mine) in capsys.readouterr().err
    assert (mine.read_text(), len(server.requests)) == ('{"mine": 1}', 5 * has_run)


def test_an_earlier_output_is_not_replaced_while_it_is_the_input(settings, tmp_path, capsys):
    assert sample(settings) == 0
    os.link(settings["output"], tmp_path / "same.jsonl")
    assert sample(settings | {"data": tmp_path / "same.jsonl"}) == 1
    assert "is an input of this command" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "message"), [("o.csv", "JSON Lines"), (".", "is a folder"), ("o" * 250, "name too long")]
)
def test_an_output_that_cannot_be_is_refused_in_one_line(server, settings, monkeypatch, capsys, output, message):
    monkeypatch.chdir(settings["data"].parent)
    assert sample(settings | {"output": output}) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not server.requests


def test_a_full_disk_is_named_and_the_journal_stays_good(settings, monkeypatch, capsys):
    def full(descriptor):
        os.ftruncate(descriptor, 30)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert sample(settings) == 1
    assert capsys.readouterr().err.endswith("traces.jsonl.completions: No space left on device\n")
    assert sample(settings) == sample(settings) == 0
    assert pool_sizes(settings) == [6] * 5


def test_completions_that_pass_the_time_out_are_asked_for_fewer_at_once(server, settings):
    released = threading.Event()

    def behaviour(body, number):
        if body.get("n", 1) > 3:
            released.wait()
        return willing(body, number)

    server.behaviour = behaviour
    status = sample(settings | {"timeout": 1, "retries": 0})
    released.set()
    assert status == 0 and pool_sizes(settings) == [6] * 5
    assert [request.get("n", 1) > 3 for request in server.requests].count(True) == 1


@pytest.mark.parametrize(
    ("address", "is_sent"),
    [
        *((f"http://{host}:8000/v1", True) for host in ("localhost", "127.0.0.1", "[::1]", "0.0.0.0")),
        *((f"http://{host}/v1", False) for host in ("gpu.invalid", "192.0.2.7", "localhost.invalid")),
        ("https://gpu.invalid/v1", True),
    ],
)
def test_a_key_that_was_not_named_never_crosses_the_network_unencrypted(monkeypatch, address, is_sent):
    """Nothing is sent here: the client's headers show what would be."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for variable, expected in ((None, is_sent), ("OPENAI_API_KEY", True)):
        client = connection.Connection(ConnectionSettings(base_url=address, api_key_env=variable)).new_client()
        assert (KEY in client.headers["Authorization"]) == expected


def test_a_server_that_wants_the_withheld_key_gets_it_with_the_flag_that_is_advised(
    server, settings, monkeypatch, capsys
):
    monkeypatch.setattr(connection, "_is_this_machine", lambda host: False)
    server.behaviour = lambda body, number: willing(body, number) if KEY in str(server.keys) else refusal(401, "Who?")
    assert sample(settings) == 1 and server.keys == {"Bearer none"}
    advice = capsys.readouterr().err.split()[-2:]
    assert sample(settings, *advice) == 0


def test_a_server_on_this_machine_is_not_asked_through_a_proxy(server, settings, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    assert sample(settings) == 0
    assert server.paths == {"/v1/chat/completions"}  # a proxy is given the whole URL
