"""The files that our commands write read back as they were written."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.cli import run_command
from raft_fast.config import DataConfig
from raft_fast.data.reading import TEST, Part, read_data_set, read_examples, read_without_answers
from raft_fast.data.task import task_of
from raft_fast.errors import UserError
from raft_fast.store.outputs import Outputs
from tests.data.published import write_examples

WORKED, PLAIN = "We add two and three, so the answer is 5.", "This long reply states no final value at all."
ANSWERS = st.sampled_from([WORKED, PLAIN, "['12']", "Answer: B", "<answer>4</answer>", "moss"])
CHOICES = st.sampled_from([("A. Lincoln", "B. Franklin"), ("A) x", "B) y"), ("1", "2"), ("moss", "ivy")])
OPEN_ROWS = st.builds(lambda answer, other: (answer, (), (other,) if other != answer else ()), ANSWERS, ANSWERS)
CHOICE_ROWS = st.builds(lambda choices, index: (choices[index], choices, ()), CHOICES, st.integers(0, 1))


def without_sources(rows):
    return [replace(row, source="") for row in rows]


def prepare(tmp_path, rows, *flags):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = ["--data", str(tmp_path / "rows.jsonl"), "--output", str(tmp_path / "splits")]
    assert run_command("prepare", [*paths, "--test", "2", *flags]) == 0
    return tmp_path / "splits/train.jsonl"


def as_released(path, rows):
    """Writes the rows without `verbatim` or `task_question`, and records the file as `sample`'s."""
    Outputs("sample").commit({path: "".join(json.dumps(row) + "\n" for row in rows).encode()})
    return path


def question_of(paths, **settings):
    return task_of(read_examples(paths, DataConfig(**settings)), Task()).question


@given(st.lists(OPEN_ROWS | CHOICE_ROWS, min_size=1, max_size=4))
def test_written_rows_and_any_part_of_them_read_back_the_same_in_any_folder(tmp_path_factory, made):
    rows = []
    for number, (answer, choices, others) in enumerate(made):
        rows.append(Example(str(number), f"Which {number}?", answer, choices, other_answers=others))
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    write_examples(path, rows)
    assert without_sources(read_examples(path)) == rows
    path.write_text(path.read_text().splitlines()[-1])
    assert without_sources(read_examples(path)) == rows[-1:]


def test_plain_rows_get_no_further_field(tmp_path):
    write_examples(tmp_path / "rows.jsonl", [Example("1", "Which?", "moss")])
    assert json.loads((tmp_path / "rows.jsonl").read_text()) == {"id": "1", "question": "Which?", "answer": "moss"}


def test_splits_read_back_whatever_share_of_their_answers_looks_like_a_solution(tmp_path):
    rows = [{"question": f"Q{n}?", "answer": WORKED if n % 2 else PLAIN} for n in range(6)]
    folder = prepare(tmp_path, rows).parent
    found = read_examples([folder / "train.jsonl", folder / "test.jsonl"])
    assert sorted((row.question, row.answer) for row in found) == [tuple(row.values()) for row in rows]


def test_an_earlier_releases_file_is_read_as_written_and_a_users_file_like_it_is_interpreted(tmp_path, caplog):
    rows = [
        {"id": "1", "question": "Who?", "answer": "B. Franklin", "choices": ["A. Lincoln", "B. Franklin"]},
        {"id": "2", "question": "Sum?", "answer": WORKED},
    ]
    ours = as_released(tmp_path / "ours.jsonl", rows)
    caplog.set_level("INFO", "raft_fast")
    for config in (DataConfig(), DataConfig(answer_format="solution")):
        assert [row.answer for row in read_examples(ours, config)] == ["B. Franklin", WORKED]
    assert "--answer-format does not apply" in caplog.text
    assert [row.answer for row in read_examples(shutil.copy(ours, tmp_path / "mine.jsonl"))] == ["Franklin", "5"]


PRIVATE = [{"question": f"Note {n}.\n\nSigned by Dr Roe, ward 7", "answer": "xy"[n % 2]} for n in range(8)]


def test_the_rows_common_last_paragraph_is_the_question_only_if_the_user_says_so(tmp_path):
    split = prepare(tmp_path, PRIVATE)
    assert question_of(tmp_path / "rows.jsonl") is None and question_of(split) is None
    signed = "Signed by Dr Roe, ward 7"
    assert question_of(tmp_path / "rows.jsonl", question=signed) == signed


def test_texts_are_never_asked_another_question_than_the_one_that_the_training_rows_end_in(tmp_path):
    training, texts = tmp_path / "copy.jsonl", tmp_path / "texts.csv"
    training.write_text(
        "".join(json.dumps({"question": f"Note {n}.\n\nKind?", "answer": "x"}) + "\n" for n in range(2))
    )
    texts.write_text("text,label\nNote 7.,x\n")
    parts, task = [Part(training), Part(texts, TEST)], task_of(read_examples(training), Task())
    for read in (
        lambda config: read_data_set(parts, config)[1].good,
        lambda config: read_examples(texts, config, TEST, task=task),
        lambda config: read_without_answers(texts, config, task),
    ):
        with pytest.raises(UserError, match="--question"):
            read(DataConfig())
        assert read(DataConfig(question="Kind?"))[0].question == "Note 7.\n\nKind?"


def test_a_given_question_is_stored_apart_and_survives_a_copy(tmp_path):
    split = prepare(tmp_path, [{"text": f"Note {n}.", "label": "xy"[n % 2]} for n in range(6)], "--question", "Kind?")
    assert {json.loads(line)["task_question"] for line in split.read_text().splitlines()} == {"Kind?"}
    assert question_of(shutil.copy(split, tmp_path / "copy.jsonl")) == "Kind?"


def test_an_earlier_releases_file_keeps_its_question_and_passes_it_on(tmp_path):
    ours = as_released(tmp_path / "ours.jsonl", [{"question": f"Note {n}.\n\nKind?", "answer": "x"} for n in range(2)])
    write_examples(tmp_path / "next.jsonl", read_examples(ours))
    assert question_of(ours) == question_of(tmp_path / "next.jsonl") == "Kind?"


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("n_copies", [1, 2])
def test_a_training_row_never_becomes_the_question(tmp_path, is_ours, n_copies):
    path = as_released(tmp_path / "ours.jsonl", [{"question": "Is patient 4417 diabetic?", "answer": "yes"}] * n_copies)
    path = path if is_ours else shutil.copy(path, tmp_path / "mine.jsonl")
    sums = as_released(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(2)])
    assert question_of(path) is None and question_of([sums, path]) is None


def test_the_whole_question_of_every_row_is_the_tasks(read):
    rows = [{"question": "Which bird?", "answer": name, "image": f"pics/{name}.png"} for name in "ab"]
    assert task_of(read(rows), Task()).question == "Which bird?"
    assert task_of(read([*rows, {"question": "1 + 1?", "answer": "2"}]), Task()).question is None
