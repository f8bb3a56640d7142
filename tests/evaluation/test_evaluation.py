import json
import re
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from raft_fast.batch.example import Example, Turn
from raft_fast.errors import UserError
from raft_fast.evaluation.metrics import summarise
from raft_fast.evaluation.predictions import alternatives
from raft_fast.evaluation.trained_on import read_trained_on, record_of
from reference import tiny
from reference.trainer import INSTRUCTION, PlainRaft


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES + tiny.VISION_FAMILIES)
def test_batched_figures_are_those_of_the_stock_model_row_by_row(family, tiny_model, tmp_path, evaluate_here):
    images = [["a.png", "c.png"], [], ["b.png"], ["a.png"], []] if family in tiny.VISION_FAMILIES else [[]] * 5
    rows, (model, adapter) = tiny.rows(images), tiny_model(family)
    rows[0]["answer"] = "red"  # "a food court" is no alternative to "food court"
    plain = PlainRaft(model, adapter, tiny.write_rows(tmp_path, rows))
    plain.model.requires_grad_(False)
    scores = [
        {other["answer"]: plain.logprobs(row, row["question"], other["answer"]) for other in rows} for row in rows
    ]
    own = [each.pop(row["answer"]) for row, each in zip(rows, scores, strict=True)]
    margins = [
        (mine.sum() - max(other.sum() for other in each.values())).item()
        for mine, each in zip(own, scores, strict=True)
    ]
    expected = {
        "rda": plain.terms()[2],
        "answer_margin": fmean(margins),
        "answer_discrimination": fmean(margin > 0 for margin in margins),
        "log_likelihood": fmean(mine.mean().item() for mine in own),
    }

    for reasoning in (False, True):
        replies = [plain.generate(row, row["question"] + INSTRUCTION * reasoning, 8) for row in rows]
        judge = tmp_path / f"judge_{reasoning}.py"
        judge.write_text(f"def judge(prediction, answer):\n    return prediction in {replies[1][0], replies[3][0]}")
        settings = {"adapter": adapter, "data": tmp_path / "rows.jsonl", "output": tmp_path / f"out-{reasoning}"}
        settings |= {"max_new_tokens": 8, "generation_batch_size": 3, "matcher": f"{judge}:judge"}
        metrics, predictions = evaluate_here(*["--reasoning", "--no-startup-check"] * reasoning, **settings)

        assert [(row["output"], row["output_tokens"]) for row in predictions] == replies
        accepted = {replies[1][0], replies[3][0]} - {""}  # an empty reply never reaches a matcher
        assert [row["correct"] for row in predictions] == [text in accepted for text, _ in replies]
        expected["accuracy"] = fmean(row["correct"] for row in predictions)
        expected["output_tokens"] = fmean(count for _, count in replies)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
        assert (metrics["counts"]["rda"], metrics["counts"]["accuracy"]) == (4, 5)


def test_a_model_alone_can_be_scored_without_generating_and_no_result_is_replaced(tiny_model, tmp_path, evaluate_here):
    (model, adapter), data = tiny_model("qwen2"), tiny.write_rows(tmp_path, tiny.rows([[]] * 4))
    metrics, _ = evaluate_here("--no-generate", model=model, data=data, output=tmp_path / "out")
    plain = PlainRaft(model, adapter, data)
    with plain.model.disable_adapter():
        sft, _, rda = plain.terms()
    assert (metrics["accuracy"], metrics["sft_loss"], metrics["rda"]) == (
        None,
        pytest.approx(sft.item(), rel=1e-4),
        rda,
    )
    with pytest.raises(UserError, match="already holds an evaluation"):
        evaluate_here(model=model, data=data, output=tmp_path / "out")


def test_the_alternatives_to_an_answer():
    others = [str(number) for number in range(40)]
    assert alternatives(Example("", "", "B", ("x", "y", "z")), others) == ["A", "C"]
    wrong = "So <answer>5</answer>", "The answer is 5.0", "Hm", "<answer>6</answer>"
    assert alternatives(Example("", "", "4", negatives=wrong), others) == ["5.0", "6"]
    assert len(drawn := alternatives(Example("", "", "4"), others)) == 25 and "4" not in drawn
    assert alternatives(Example("", "", "4", other_answers=("6",), negatives=wrong), others) == ["5.0"]
    assert alternatives(Example("", "", "a class that the task lacks", ("x", "y")), others) == ["x", "y"]


def test_another_rows_answer_that_overflows_the_context_is_no_alternative(tiny_model, tmp_path, evaluate_here):
    rows = [{"question": "#" * 300, "answer": "So."}, {"question": "Why?", "answer": "#" * 300}]
    settings = {"model": tiny_model("gpt2")[0], "data": tiny.write_rows(tmp_path, rows), "output": tmp_path / "out"}
    _, predictions = evaluate_here("--no-generate", "--no-startup-check", **settings)
    assert [row.get("best_alternative") for row in predictions] == [None, "So."]


def test_training_rows_are_known_again_from_digests_alone(tmp_path):
    rows = [Example("1", "Which plant?", "moss", ("moss", "ivy")), Example("2", "Which tree?", "oak", ("oak", "elm"))]
    record_of(rows).save(tmp_path)
    assert not re.search("plant|moss", (tmp_path / "trained_on.json").read_text())
    again = Example("9", "which  plant?", "moss", ("ivy", "moss"))
    other = Example("1", "Which plant?", "fern", ("fern", "ivy"))
    overlap = read_trained_on(tmp_path).overlap([again, other])
    assert overlap == {"training_rows": 1, "unseen_classes": [], "unseen_class_rows": 0}


def test_a_system_prompt_tells_rows_apart_unless_an_earlier_release_wrote_the_digests(tmp_path):
    row = Example("1", "And now?", "moss", system="Be brief.", history=(Turn("user", "Hi"), Turn("assistant", "Hello")))
    others = [replace(row, system="Be kind."), replace(row, question="And then?")]
    record_of([row]).save(tmp_path)
    assert read_trained_on(tmp_path).has_seen([row, *others]) == [True, False, False]

    released = {"format_version": 1, "rows": 1, "has_images": False, "prompts": ["a3b7d938245e3202"], "classes": None}
    (tmp_path / "trained_on.json").write_text(json.dumps(released))
    assert read_trained_on(tmp_path).has_seen([row, *others]) == [True, True, False]
    (further := tmp_path / "further").mkdir()
    record_of(others[1:], earlier=tmp_path).save(further)
    assert read_trained_on(further).has_seen([row, others[1]]) == [True, True]


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_rate_has_wilsons_interval(right):
    """Its ends are the rates from which the one seen is 1.96 standard errors away: the roots of a quadratic."""
    rows = [{"correct": index < right} for index in range(20)]
    seen, spread = right / 20, 1.959964**2 / 20
    ends = sorted(np.roots([1 + spread, -2 * seen - spread, seen**2]))
    assert summarise(rows, 1.0)["intervals"]["accuracy"] == pytest.approx(ends, abs=1e-6)


def test_a_mean_has_the_normal_interval():
    rows = [{"output_tokens": count} for count in (1, 1, 1, 5)]  # a mean of 2, with a standard error of 1
    assert summarise(rows, 1.0)["intervals"]["output_tokens"] == pytest.approx([0.040036, 3.959964], abs=1e-6)


def test_a_tie_is_a_miss():
    pair = {"positive_logprob": -2.0, "positive_tokens": 1, "negative_logprob": -4.0, "negative_tokens": 2}
    answers = {"answer_logprob": -1.0, "answer_tokens": 1, "best_alternative": "x", "best_alternative_logprob": -1.0}
    metrics = summarise([pair | answers], None)
    assert (metrics["rda"], metrics["answer_discrimination"], metrics["shorter_is_right"]) == (0, 0, 1)
