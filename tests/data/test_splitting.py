import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from raft_fast.batch.example import Example, Turn
from raft_fast.batch.images import ImageFile
from raft_fast.data.overlap import describe_overlap, group_numbers, prompt_key
from raft_fast.data.splitting import apart_from, draw, split_rows
from raft_fast.errors import UserError


def row(question, answer="x", images=(), **fields):
    files = tuple(ImageFile(Path(f"{name}.png"), f"digest {name}", 8, 8) for name in images)
    return Example(f"{question} {answer} {images}", question, answer, images=files, **fields)


def test_a_chain_of_images_or_a_question_without_images_makes_a_group():
    rows = [
        row("Which?", images="a"),
        row("Which?", images="c"),
        row("Which?", images="d"),
        row("Same?", images="ab"),
        row("Same?", images="bc"),
        row("Which?"),
        row(" WHICH? "),
        row("Which?", history=(Turn("user", "Hi"), Turn("assistant", "Hello"))),
    ]
    assert group_numbers(rows) == [0, 0, 1, 0, 0, 2, 2, 3]


def chat(*texts):
    return tuple(Turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts))


FIRST = {"question": "Odd one?", "choices": ("x", "y"), "system": "Be brief.", "history": chat("Hi", "Hello")}


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"question": " odd  ONE?", "answer": "y", "positives": ("So y.",)}, True),
        ({"choices": ("y", "x"), "system": "be brief.", "history": chat("hi", "hello ")}, True),
        ({"choices": ("x", "z")}, False),
        ({"system": "Be kind."}, False),
        ({"system": None}, False),
        ({"history": chat("Hi", "Go away")}, False),
        ({"images": "a"}, False),
    ],
)
def test_keys_groups_and_overlap_agree_on_what_is_the_same_row(change, is_same):
    first, second = row(**FIRST), row(**FIRST | change)
    assert (prompt_key(first) == prompt_key(second)) == is_same
    assert (group_numbers([first, second]) == [0, 0]) == is_same
    assert bool(describe_overlap([first], [second])) == is_same


def test_the_turns_of_one_conversation_make_a_group_but_shared_examples_in_a_history_do_not():
    rows = [
        row("Spell it.", history=chat("Your pet?", "Rex", "Again?", "Rex")),
        row("Your pet?", "Rex"),
        row("Your pet?", "Tom", system="You are Ann."),
        row("Why?", history=chat("Pick.\nA. x\nB. y", "x")),
        row("Pick.", choices=("x", "y")),
        row("2 + 2?", history=chat("1 + 1?", "2")),
        row("3 + 3?", history=chat("1 + 1?", "2")),
    ]
    assert group_numbers(rows) == [0, 0, 1, 2, 2, 3, 4]
    assert apart_from(rows[1:], rows[:1]) == rows[2:]


def test_rows_that_differ_only_in_their_system_prompt_are_split_evenly():
    rows = [row(question, str(n), system=f"Ticket {n}") for question in ("Who?", "When?") for n in range(50)]
    test = split_rows(rows, 0, 40).test
    assert set(split_rows(rows[::-1], 0, 40).test) == set(test)
    assert all(12 <= count <= 28 for count in Counter(each.question for each in test).values())


@pytest.mark.parametrize("per_class", [False, True])
def test_a_draw_follows_the_seed_and_the_content_and_a_smaller_one_is_part_of_a_larger(per_class):
    rows = four_lines_a_question(None)
    renumbered = [replace(each, id=str(number)) for number, each in enumerate(rows[::-1])]

    def drawn(rows, count, seed=0):
        return {(each.question, each.positives) for each in draw(rows, count, seed, per_class)}

    assert len(drawn(rows, 5)) == (75 if per_class else 5)
    assert drawn(rows, 2) < drawn(rows, 5) == drawn(renumbered, 5) != drawn(rows, 5, seed=1)


def ten_questions_an_image(rng):
    return [row(f"Is it {n}?", rng.choice(["yes", "no"]), [image]) for image in range(40) for n in range(10)]


def four_lines_a_question(rng):
    return [row(f"Text {n}", f"class {n % 15}", positives=(str(line),)) for n in range(40) for line in range(4)]


def uneven_groups_and_rare_classes(rng):
    names = ["rare", "scarce", "scarce", *rng.choices("abc", k=80)]
    return [row("Which?", name, [n, f"{n} {k}"]) for n, name in enumerate(names) for k in range(rng.randint(1, 6))]


@pytest.mark.parametrize("make", [ten_questions_an_image, four_lines_a_question, uneven_groups_and_rare_classes])
@pytest.mark.parametrize("seed", range(5))
def test_splits_share_nothing_keep_every_class_and_are_near_their_sizes(make, seed):
    rows = make(random.Random(seed))
    n_validation, n_test = len(rows) // 10, len(rows) // 5
    splits = split_rows(rows, n_validation, n_test, seed)
    parts = splits.train, splits.validation, splits.test
    assert Counter(each for part in parts for each in part) == Counter(rows)
    subjects = [{subject for each in part for subject in each.images or [each.question]} for part in parts]
    assert sum(map(len, subjects)) == len(set.union(*subjects))
    assert {each.answer for each in splits.train} == {each.answer for each in rows}
    assert abs(len(splits.validation) - n_validation) <= 3 and abs(len(splits.test) - n_test) <= 3
    assert set(split_rows(rows[::-1], 0, n_test, seed).test) == set(splits.test)
    assert split_rows(rows, 0, n_test, seed + 1).test != splits.test


def test_classes_are_held_out_by_their_shares():
    rows = [row("Which?", name, [n]) for n, name in enumerate("a" * 60 + "b" * 30 + "c" * 10)]
    assert Counter(each.answer for each in split_rows(rows, 0, 20).test) == {"a": 12, "b": 6, "c": 2}


@pytest.mark.parametrize(
    "rows",
    [
        [row("Read this.", f"word {n}", [n]) for n in range(40)],
        [row(f"{n} + 1?", str(n + 1), positives=(str(line),)) for n in range(10) for line in range(4)],
    ],
)
def test_open_answers_are_not_kept_back_as_classes(rows):
    splits = split_rows(rows, 4, 8)
    assert (len(splits.validation), len(splits.test)) == (4, 8)


def test_a_split_that_would_be_empty_is_refused():
    rows = [row(f"Is it {n}?", images="a") for n in range(9)]
    with pytest.raises(UserError, match=r"none to spare for testing.*1 group"):
        split_rows(rows, 0, 2)
    with pytest.raises(UserError, match="9 of 9 rows leaves none for training"):
        split_rows(rows, 4, 5)
