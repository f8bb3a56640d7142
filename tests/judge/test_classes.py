"""A reply is looked up among the task's classes, or its labels, before anything is guessed."""

import itertools

import pytest

from raft_fast.batch.example import Example
from raft_fast.judge import answer_of, judge

FORMS = (
    "@",
    "<think>I weigh it.</think><answer>@</answer>",
    "<think>I weigh it.</think>@",
    "I weigh it.\nAnswer: **@**.",
)
TAGS = "cost", "delivery", "look and feel"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "classes",
    [
        ("where_is_my_card", "card is not working", "lost_or_stolen_card", "card_reverted?", "yes"),
        ("safe", "not safe", "very safe"),
        ("má", "mà", "ma", "有效", "无效"),
        ("2.1", "2.10", "02.1", "C", "C-", "C+", "c"),
    ],
)
def test_a_class_is_right_for_itself_and_wrong_for_every_other(classes, form):
    for label, named in itertools.product(classes, repeat=2):
        row = Example("", "Which?", label, classes=classes)
        reply = form.replace("@", named)
        assert judge(reply, row).verdict == ("right" if named == label else "wrong"), (reply, label)
        assert answer_of(reply, row) == named


@pytest.mark.parametrize(
    ("label", "answer", "verdict"),
    [
        ("not_safe", "Not safe", "right"),
        ("safe", "It is not safe, because it burns.", "wrong"),
        ("safe", "safe or not safe", "unreadable"),
        ("safe", "risky", "wrong"),
        ("2.1", "$2.10", "unreadable"),
        ("unlisted", "unlisted", "right"),
        ("unlisted", "safe", "wrong"),
    ],
)
def test_other_spellings_and_other_replies(label, answer, verdict):
    row = Example("", "Which?", label, classes=("safe", "not_safe", "2.1", "2.10"))
    assert judge(f"<answer>{answer}</answer>", row).verdict == verdict


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("Delivery; cost", "right"),
        ("cost and delivery", "right"),
        ('["cost", "delivery"]', "right"),
        ("cost", "wrong"),
        ("cost, look and feel, and delivery", "wrong"),
        ("cost, delivery, maybe more", "unreadable"),
    ],
)
def test_several_labels_are_right_only_as_the_same_set(answer, verdict):
    row = Example("", "Which?", "cost, delivery", labels=TAGS)
    assert judge(f"<answer>{answer}</answer>", row).verdict == verdict


def test_a_further_item_is_not_right_even_if_the_question_names_it():
    row = Example("", "Is it about cost, delivery or both?", "cost")
    assert judge("<answer>cost, delivery</answer>", row).verdict == "unreadable"
