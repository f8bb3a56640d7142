"""A reply is kept under its own request, and a row that a server refuses is a bad row."""

import json
import shutil

import pytest

import raft_fast
from raft_fast.cli import run_command
from raft_fast.errors import UserError
from raft_fast.store.journal import Journal
from tests.launching import flags, read_lines

ROWS = [{"question": f"Say {n}", "answer": str(n)} for n in range(6)]


def obey(body, number):
    prompt = body["messages"][-1]["content"]
    if "Say 1" in prompt:
        return 400, "Too long"
    return {"choices": [{"message": {"content": prompt.rpartition("Say ")[2]}, "finish_reason": "stop"}]}


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    """Runs a command on these rows. Returns its status, and the prompts that the server got."""
    monkeypatch.chdir(tmp_path)
    server.behaviour = obey

    def command(words, rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        server.requests.clear()
        name, *given = words.split()
        status = run_command(name, [*given, *flags({"data": "rows.jsonl", "base_url": server.url})])
        return status, [body["messages"][-1]["content"] for body in server.requests]

    return command


@pytest.mark.parametrize(
    ("command", "path"), [("eval --output e", "e/predictions.jsonl"), ("predict --output p.jsonl", "p.jsonl")]
)
def test_a_refused_row_is_a_bad_row_and_costs_no_other_reply(run, tmp_path, capsys, command, path):
    command += " --model sage"
    assert run(command, [*ROWS, ROWS[1] | {"id": "again"}])[0] == 1
    error = capsys.readouterr().err
    assert "rows.jsonl:2: HTTP 400: Too long" in error and "2 of the 7 rows of rows.jsonl are bad" in error
    shutil.copy(tmp_path / f"{path}.unfinished", tmp_path / "journal")

    others = [ROWS[0], *ROWS[2:]][::-1]
    assert run(command, [*others, {"question": "Say 9", "answer": "9"}]) == (0, ["Say 9"])
    assert [row["output"] for row in read_lines(tmp_path / path)] == list("543209")

    shutil.copy(tmp_path / "journal", tmp_path / f"{path}.unfinished")
    status, asked = run(f"{command} --overwrite --skip-bad-rows", ROWS)
    assert (status, set(asked)) == (0, {"Say 1"})
    assert [row["output"] for row in read_lines(tmp_path / path)] == list("02345")
    assert "left out 1 of the 6 rows" in capsys.readouterr().out


def test_sample_goes_on_without_a_refused_rows_traces_only_when_asked(run, capsys):
    command = "sample --teacher sage --k 1 --output traces.jsonl"
    assert run(command, ROWS)[0] == 1
    assert "rows.jsonl:2: HTTP 400: Too long (--skip-bad-rows" in capsys.readouterr().err
    status, asked = run(f"{command} --skip-bad-rows", ROWS)
    assert status == 0 and all("Say 1" in prompt for prompt in asked)
    assert "skipped rows.jsonl:2" in capsys.readouterr().out


def test_two_evaluations_cannot_share_a_folder(run, server, tmp_path):
    refusals = []

    def meanwhile(body, number):
        with pytest.raises(UserError) as refusal:
            raft_fast.evaluate(data="rows.jsonl", output="e", model="other", base_url=server.url)
        refusals.append(str(refusal.value))
        return obey(body, number)

    server.behaviour = lambda body, number: (meanwhile if body["model"] == "sage" else obey)(body, number)
    assert run("eval --output e --model sage", ROWS[:1])[0] == 0
    assert "in use by another run" in refusals[0]
    assert json.loads((tmp_path / "e/metrics.json").read_text())["settings"]["model"] == "sage"


@pytest.mark.parametrize(
    ("command", "path"), [("eval --output {}", "predictions.jsonl"), ("predict --output {}/p.jsonl", "p.jsonl")]
)
def test_an_edited_copy_of_predictions_is_not_replaced(run, tmp_path, command, path):
    run(f"{command.format('a')} --model sage", ROWS[2:])
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    edited = (tmp_path / "a" / path).read_text().replace('"prediction": "2"', '"prediction": "checked"')
    (tmp_path / "b" / path).write_text(edited)
    assert run(f"{command.format('b')} --model sage --overwrite", ROWS[2:]) == (1, [])
    assert "checked" in (tmp_path / "b" / path).read_text()


def test_a_damaged_line_is_named_a_torn_one_is_dropped_and_another_file_is_refused(tmp_path, caplog):
    Journal(path := tmp_path / "journal").add([{"key": "a"}, {"key": "b"}])
    path.write_bytes(path.read_bytes() + b'\0\0\n{"format_version": 1, "ke')
    Journal(path).add([{"key": "a", "n": 2}])
    assert {key: len(records) for key, records in Journal(path).records.items()} == {"a": 2, "b": 1}
    assert {record.message for record in caplog.records} == {
        f"warning: {path}:3 is damaged, so that reply is asked for again"
    }
    path.write_text('{"key": "mine"}\n')
    with pytest.raises(UserError, match="is not a raft-fast journal"):
        Journal(path)
