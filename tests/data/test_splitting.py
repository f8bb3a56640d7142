import random
from collections import Counter
from pathlib import Path

import pytest

from raft_fast.batch.example import Example, Turn
from raft_fast.batch.images import ImageFile
from raft_fast.data.splitting import group_numbers, split_rows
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
        row(" WHICH? ", choices=("x", "y")),
        row("Which?", history=(Turn("user", "Hi"), Turn("assistant", "Hello"))),
    ]
    assert group_numbers(rows) == [0, 0, 1, 0, 0, 2, 2, 3]


def test_where_all_rows_ask_one_question_their_choices_tell_them_apart():
    rows = [row("Odd one out?", "x", choices=choices) for choices in (("x", "y"), ("x", "z"), ("y", "x"))]
    assert group_numbers(rows) == [0, 1, 0]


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
