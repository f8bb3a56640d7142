import itertools
import json
import logging
import re
from difflib import SequenceMatcher

import pytest

from raft_fast.batch.example import Example
from raft_fast.cli import parse, run_command
from raft_fast.commands.sample import sample
from raft_fast.config import DataConfig
from raft_fast.data.reading import read_examples
from raft_fast.errors import UserError
from raft_fast.judge import is_right
from raft_fast.teacher.filling import hinted_pools
from raft_fast.teacher.pools import Pool
from raft_fast.teacher.prompts import Completion, prompt_key, read_templates, teacher_prompt
from tests.launching import flags, read_lines

FRUIT = ["apple", "melon", "pear"]
serial = itertools.count()


def reasoned(answer, thought="Its skin shows it."):
    return f"<think>{thought} {next(serial)}</think><answer>{answer}</answer>"


def teacher(plain, hinted=reasoned):
    """`plain()` and `hinted(the hint)` return a completion."""

    def behaviour(body, number):
        hint = re.search("must be: (.*)", body["messages"][-1]["content"])
        texts = [hinted(hint[1]) if hint else plain() for _ in range(body.get("n", 1))]
        return {"choices": [{"message": {"content": text}, "finish_reason": "stop"} for text in texts]}

    return behaviour


@pytest.fixture
def run(server, tmp_path):
    """The teacher takes every fruit for an apple."""
    server.behaviour = teacher(lambda: reasoned("apple"))

    def run(*switches, rows=None, **settings):
        rows = rows or [{"question": f"Fruit {n}?", "choices": FRUIT, "answer": name} for n, name in enumerate(FRUIT)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings |= {"data": tmp_path / "rows.jsonl", "teacher": "sage", "base_url": server.url, "k": 2}
        return sample(parse("sample", [*flags(settings), "--output", str(tmp_path / "out.jsonl"), *switches]))

    return run


def answers(traces):
    return {re.search("<answer>(.*)</answer>", trace)[1] for trace in traces}


def test_every_row_gets_a_marked_pair_and_a_second_run_asks_nothing(run, server, tmp_path):
    assert run()["paired_rows"] == 0
    summary = run("--fill-pairs")
    assert len(server.requests) == 3 + 3
    assert (summary["rows"]["both_kinds"], summary["paired_rows"], summary["lost_classes"]) == (0, 3, [])
    rows = read_examples(tmp_path / "out.jsonl")
    assert [answers(row.positives) for row in rows] == [{name} for name in FRUIT]
    assert all(len(answers(row.negatives) & set(FRUIT) - {row.answer}) == 1 for row in rows)
    assert [row.filled_traces for row in rows] == [rows[0].negatives, rows[1].positives, rows[2].positives]
    assert "must be" not in (written := (tmp_path / "out.jsonl").read_text())

    assert run("--fill-pairs") == summary
    assert (len(server.requests), (tmp_path / "out.jsonl").read_text()) == (6, written)
    unfilled = read_examples(tmp_path / "out.jsonl", DataConfig(filled_traces="drop"))
    assert [(len(row.positives), len(row.negatives)) for row in unfilled] == [(2, 0), (0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("hinted", "verdict"),
    [
        (lambda hint: reasoned(hint, "I was told what it is."), "mentions_the_hint"),
        (lambda hint: reasoned(*set(FRUIT) - {hint, "melon" if hint != "melon" else "pear"}), "other_answer"),
        (lambda hint: f"<answer>{hint}</answer>", "without_reasoning"),
        (lambda hint: reasoned(hint, f"Question: Fruit? Answer: {hint}."), "without_reasoning"),
        (lambda hint: "It is hard to say.", "unparsed"),
    ],
)
def test_a_trace_that_will_not_do_is_dropped_and_counted(run, server, tmp_path, hinted, verdict):
    server.behaviour = teacher(lambda: reasoned("apple"), hinted)
    completions = run("--fill-pairs", fill_k=3)["filling"]["completions"]
    assert completions["total"] == completions[verdict] == 9
    assert not any(row.has_pair or row.filled_traces for row in read_examples(tmp_path / "out.jsonl"))


def test_a_wrong_trace_must_end_on_the_wrong_answer_that_was_asked_for(run, server):
    server.behaviour = teacher(lambda: reasoned("apple"), lambda hint: reasoned(*{"melon", "pear"} - {hint}))
    summary = run("--fill-pairs", rows=[{"question": "Fruit?", "choices": FRUIT, "answer": "A"}])
    assert summary["filling"]["completions"]["other_answer"] == 8


def test_an_open_question_takes_its_wrong_answer_from_elsewhere_and_never_its_own_in_another_form(
    run, server, tmp_path
):
    server.behaviour = teacher(lambda: reasoned("1000"))
    rows = [{"question": f"Sum {n}?", "answer": answer} for n, answer in enumerate(["1000", "1,000", "1200", "7"])]
    run("--fill-pairs", rows=rows)
    assert [answers(row.negatives) for row in read_examples(tmp_path / "out.jsonl")[:2]] == [{"1200"}] * 2
    assert run("--fill-pairs", rows=rows[:2])["filling"]["rows"]["with_no_wrong_answer_to_ask_for"] == 2


def test_the_wrong_answer_is_what_the_teacher_took_that_class_for(run, server, tmp_path):
    names, said = list("cdefghijklmn"), iter(["cc", "cc", "kk", "kk"])
    server.behaviour = teacher(lambda: reasoned(next(said)))
    rows = [{"question": f"Fruit {n}?", "choices": [2 * name for name in names], "answer": "cc"} for n in range(2)]
    run("--fill-pairs", rows=rows, concurrency=1)
    assert answers(read_examples(tmp_path / "out.jsonl")[0].negatives) == {"kk"}


def test_lost_classes_are_named_with_the_remedy(run, server, caplog):
    logging.getLogger("raft_fast").addHandler(caplog.handler)
    said = itertools.cycle(["apple", "melon"])
    server.behaviour = teacher(lambda: reasoned(next(said)))
    assert run(concurrency=1)["lost_classes"] == ["pear"]
    assert "no row has a pair: 'pear'; add --fill-pairs" in caplog.text


def test_a_server_that_fails_while_filling_loses_nothing(run, server, tmp_path):
    plain = server.behaviour
    server.behaviour = lambda body, number: (404, {}) if number > 3 else plain(body, number)
    with pytest.raises(UserError, match="3 rows are short"):
        run("--fill-pairs")
    assert len(read_lines(tmp_path / "out.jsonl")) == 3
    server.behaviour = plain
    assert run("--fill-pairs")["paired_rows"] == 3


def test_the_answer_is_filled_in_only_for_filling_and_only_in_the_template(run, server, tmp_path):
    (template := tmp_path / "t.txt").write_text("{question}\nIt must be: {answer}")
    with pytest.raises(UserError, match=r"t\.txt: \{answer\} .* --fill-template"):
        run("--fill-pairs", template=template)
    with pytest.raises(UserError, match="--fill-template needs --fill-pairs"):
        run(fill_template=template)
    assert not server.requests
    run("--fill-pairs", fill_template=template, rows=[{"question": "Is {answer} a {question}?", "answer": "pear"}])
    assert server.requests[-1]["messages"][-1]["content"] == "Is {answer} a {question}?\nIt must be: pear"


def test_the_work_of_choosing_wrong_answers_grows_with_the_rows(monkeypatch):
    """Every row has the same label, and a mistake of its own."""
    compared = []
    monkeypatch.setattr(SequenceMatcher, "ratio", lambda self: compared.append(self.a) or 0.0)
    pools = [Pool(Example(str(n), f"Sum {n}?", "7"), read_templates(None, None)) for n in range(200)]
    for n, pool in enumerate(pools):
        pool.add(Completion(reasoned(7 if n % 2 else 100 + n), "finished"), is_right)
    assert len(hinted_pools(pools, is_right)) == 200
    assert len(compared) == 100


def test_a_quantised_teacher_has_keys_of_its_own_and_is_local(server, tmp_path, capsys):
    arguments = ["--data", "d", "--output", str(tmp_path / "o.jsonl"), "--teacher", "sage"]
    prompt = teacher_prompt(Example("1", "Why?", "So"), "{question}")
    keys = [prompt_key(prompt, parse("sample", [*arguments, "--quantize", kind])) for kind in ("none", "nf4")]
    assert keys[0] != keys[1]
    assert run_command("sample", [*arguments, "--quantize", "nf4", "--base-url", server.url]) == 1
    assert "--quantize is for a local teacher" in capsys.readouterr().err


def test_the_teacher_is_shown_every_class_and_is_hinted_only_those(run, server, tmp_path):
    server.behaviour = teacher(lambda: reasoned("quince"))
    rows = [{"text": f"Fruit {number}.", "label": name} for number, name in enumerate(FRUIT)]
    run(rows=rows)
    assert all("one of these:\napple\nmelon\npear" in body["messages"][-1]["content"] for body in server.requests)
    n_asked = len(server.requests)
    run(rows=[*rows[:2], rows[2] | {"label": "plum"}])
    assert len(server.requests) == n_asked  # a corrected label costs no completion

    apple = read_examples(tmp_path / "rows.jsonl")[0]
    pools = [Pool(apple, read_templates(None, None)) for _ in range(2)]
    for answer in ("quince", "quince", "Melon"):
        pools[0].add(Completion(reasoned(answer), "finished"), is_right)
    assert [pool.hint for pool in hinted_pools(pools, is_right) if pool.kind == "negatives"] == ["melon"]
