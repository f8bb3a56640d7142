"""What is decided once for a whole file: how its answers are written, and which traces it brings."""

import pytest

from raft_fast.config import DataConfig
from raft_fast.data.reading import TEST, Part, read_data_set, read_examples
from raft_fast.errors import UserError
from tests.data.published import write_examples

BIRDS, COUNTS, GRADES = ["owl", "wren", "kite"], ["2", "0", "1"], ["C", "A", "B"]


def quiz(*rows):
    return [{"question": "Which?", "choices": choices, "answer": answer} for choices, answer in rows]


def sums(*answers):
    return [{"question": "How many?", "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    ("rows", "form", "answers"),
    [
        (quiz((BIRDS, 0), (COUNTS, 2)), "auto", ["owl", "1"]),
        (quiz((BIRDS, "3"), (COUNTS, "1")), "auto", ["kite", "2"]),
        (quiz((BIRDS, 1), (BIRDS, 2)), "index0", ["wren", "kite"]),
        (quiz((BIRDS, 1), (BIRDS, 2)), "index1", ["owl", "wren"]),
        (quiz((["5", "9"], 9), (COUNTS, 0)), "auto", ["9", "0"]),
        (quiz((COUNTS, "0")), "auto", ["0"]),
        (quiz((COUNTS, 0)), "text", ["0"]),
        (quiz((BIRDS, "B"), (BIRDS, "c")), "auto", ["B", "c"]),
        (quiz((BIRDS, "B"), (BIRDS, "owl")), "auto", ["B", "owl"]),
        (quiz((BIRDS, "B"), (GRADES, "B")), "auto", ["wren", "A"]),
        (quiz((BIRDS, "owl"), (GRADES, "B")), "auto", ["owl", "B"]),
        (quiz((BIRDS, "(B)"), (BIRDS, "C. kite")), "auto", ["wren", "kite"]),
        (quiz((["A) owl", "B) wren"], "B")), "auto", ["wren"]),
        (quiz((["A. alba", "B. bubo"], "B. bubo"), (BIRDS, "owl")), "auto", ["B. bubo", "owl"]),
        (quiz(({"label": ["1", "2"], "text": ["2", "7"]}, "1"), ({"A": "x", "B": "y"}, "B")), "auto", ["2", "y"]),
    ],
)
def test_a_files_answers_are_all_read_one_way_and_read_back_the_same(read, tmp_path, rows, form, answers):
    examples = read(rows, answer_format=form)
    assert [row.answer for row in examples] == answers
    write_examples(tmp_path / "rows.jsonl", examples)
    assert read_examples(tmp_path / "rows.jsonl") == examples


@pytest.mark.parametrize(
    ("rows", "forms"),
    [
        (quiz((BIRDS, 1), (BIRDS, 2)), ("index0", "index1")),
        (quiz((BIRDS, 0), (BIRDS, 0), (BIRDS, 3)), ("index0", "index1")),
        (quiz((COUNTS, 0)), ("text", "index0")),
        (quiz((BIRDS, "A"), (BIRDS, "B"), (BIRDS, "owl"), (GRADES, "A")), ("text", "letter")),
        ([{"question": "Which?", "A": "B", "B": "A", "answer": "A"}], ("text", "letter")),
    ],
)
def test_a_file_with_two_readings_is_refused_with_the_flag_that_settles_it(read, rows, forms):
    with pytest.raises(UserError, match=r"^[^\n]*jsonl:\d: .*--answer-format {} or --answer-format {}$".format(*forms)):
        read(rows, skip_bad_rows=True)


@pytest.mark.parametrize("form", ["letter", "index0"])
def test_an_answer_format_that_no_file_takes_is_refused(read, form):
    with pytest.raises(UserError, match=rf"--answer-format {form} does not apply: .*'owl' does at .*jsonl:1"):
        read(quiz((BIRDS, "owl"), (COUNTS, "0")), answer_format=form, skip_bad_rows=True)
    with pytest.raises(UserError, match=rf"--answer-format {form} does not apply: no row has choices"):
        read(sums("1", "0"), answer_format=form)


def test_an_answer_format_is_obeyed_where_numbers_could_be_the_choices_texts(read):
    rows = quiz((["1", "2", "3"], 1), (["1", "2", "3"], 3))
    assert [row.answer for row in read(rows, answer_format="index0", skip_bad_rows=True)] == ["2"]


def test_a_file_that_we_wrote_is_exempt_from_the_answer_format_of_another(read, tmp_path):
    write_examples(tmp_path / "ours.jsonl", read(quiz((BIRDS, 0), (COUNTS, 1)), answer_format="index0"))
    parts = [Part(tmp_path / "ours.jsonl"), Part(tmp_path / "rows.jsonl", TEST)]
    for reading in read_data_set(parts, DataConfig(answer_format="index0")):
        assert [row.answer for row in reading.good] == ["owl", "0"]


def test_a_row_that_breaks_the_files_form_is_a_bad_row(read):
    with pytest.raises(UserError, match=r"jsonl:3: the answer 'owl' is not a position counted from 0.*\n1 of the 3"):
        read(quiz((BIRDS, 0), (BIRDS, 1), (BIRDS, "owl")))


@pytest.mark.parametrize("column", ["answer", "solution", "response"])
@pytest.mark.parametrize(
    "ending", ["\n#### 8", r" So $\boxed{8}$.", " The answer is **8**.", " The answer is 8. Easy!", "</think> 8"]
)
def test_the_working_in_an_answer_becomes_a_right_trace(read, column, ending):
    [row] = read([{"problem": "How many?", column: f"Two spiders' worth, halved.{ending}"}])
    assert (row.answer, row.positives) == ("8", (f"Two spiders' worth, halved.{ending}",))


def test_among_solutions_one_without_a_final_answer_is_a_bad_row(read):
    rows = sums(*["Two and two. <answer>4</answer>"] * 2, "It follows from the lemma above.")
    with pytest.raises(UserError, match=r"jsonl:3: .*no final answer.*--answer-format text"):
        read(rows)
    assert [row.answer for row in read(rows, answer_format="text")] == [row["answer"] for row in rows]


def test_among_essays_one_that_states_an_answer_is_kept_whole(read, caplog):
    rows = sums("Two and two. The answer is 4.", *["It depends on whom you ask."] * 2)
    assert [row.answer for row in read(rows)] == [row["answer"] for row in rows]
    assert "--answer-format solution" in caplog.text
    assert [row.answer for row in read(rows, answer_format="solution", skip_bad_rows=True)] == ["4"]


def test_a_solution_beside_the_answer_is_a_right_trace_unless_it_disagrees(read, caplog):
    solutions = "Add them. The answer is 4.", "Add the two pairs.", "Add them. The answer is 5.", "4"
    rows = read([{"question": "How many?", "answer": 4, "rationale": solution} for solution in solutions])
    assert [row.positives for row in rows] == [solutions[:1], ("Add the two pairs.\nThe answer is 4",), (), ()]
    assert "1 solutions end in another answer" in caplog.text


def test_generations_are_sorted_and_no_right_or_doubtful_one_is_called_wrong(read, caplog):
    right, wrong, vague = "Hm. <answer>4</answer>", "Oh. <answer>5</answer>", "Let me see"
    row = {"problem": "How many?", "answer": "4", "generations": [right, wrong, vague]}
    marks = [
        {},
        {"correctness_math_verify": [False] * 3, "is_reasoning_complete": [True, True, False]},
        {"correctness_math_verify": [True, False, False], "correctness_llama": [False, False, True]},
    ]
    rows = read([row | marked for marked in marks])
    assert [row.positives for row in rows] == [(right,), (), (right, vague)]
    assert {row.negatives for row in rows} == {(wrong,)}
    assert all(note in caplog.text for note in ("no readable answer", "marked wrong but", "cut short"))
