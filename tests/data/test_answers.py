import pytest

from raft_fast.data.answers import is_right, load_matcher, split_answer
from raft_fast.data.example import Example
from raft_fast.errors import UserError

PLACES = ("chicago", "street", "little italy", "food court", "Food Court")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>Hm.</think><answer> 5 </answer>", "5"),
        ("<answer>4</answer> No, wait. <ANSWER>5</ANSWER>", "5"),
        ("<answer>5</answer> or <answer>6", "5"),
        ("I will put it in <answer> tags: <answer>5</answer>", "5"),
        ("The answer is 4. <answer>5</answer> The answer is 6.", "5"),
        ("Malls have them. Therefore, the answer is food court.\n", "food court."),
        ("The answer is not 4.\n**Final answer:** 5", "** 5"),
        ("<think>So the answer is 5</think>", "5"),
        ("The answer is 4, I thought.\nBut then I doubted it.", None),
        ("<answer></answer>", None),
        ("The answer isn't known", None),
        ("<answer>5", None),
    ],
)
def test_the_final_answer(reply, answer):
    assert split_answer(reply)[1] == answer


@pytest.mark.parametrize("label", ["food court", "D", "E"])
@pytest.mark.parametrize(
    "prediction",
    ["D", "(D)", "d.", "D)", "D: food court", "(d) Food Court.", "Food Court", "**food court**", "E", "option D"],
)
def test_a_letter_equals_its_choice(prediction, label):
    assert is_right(prediction, Example("", "", label, PLACES)) is True


@pytest.mark.parametrize(
    ("prediction", "verdict"),
    [("A", False), ("Chicago", False), ("D: chicago", None), ("F", None), ("D or E", None), ("court", None)],
)
def test_another_choice_is_wrong_and_no_choice_is_unreadable(prediction, verdict):
    assert is_right(prediction, Example("", "", "food court", PLACES)) is verdict


@pytest.mark.parametrize(
    ("choices", "label", "prediction", "verdict"),
    [
        (("B", "A"), "A", "A", True),
        (("B", "A"), "A", "B", False),
        (("a", "A"), "A", "A", True),
        (("$5", "5"), "$5", "5", False),
        (("yes.", "Yes", "no"), "Yes", "YES!", True),
    ],
)
def test_choices_that_look_like_letters_or_like_each_other(choices, label, prediction, verdict):
    assert is_right(prediction, Example("", "", label, choices)) is verdict


@pytest.mark.parametrize(
    "prediction", ["1,000", "$1000", "1000.0", "1000.", "** $1,000.00", "\\boxed{1000}", "$\\boxed{1000}$"]
)
def test_a_number_may_be_written_in_many_ways(prediction):
    assert is_right(prediction, Example("", "", "1000"))


@pytest.mark.parametrize(
    ("label", "prediction", "verdict"),
    [
        ("Yellow Warbler", "Warbler", False),
        ("Warbler", "Yellow Warbler", False),
        ("Black footed Albatross", "black-footed albatross.", True),
        ("1000", "100", False),
        ("1000", "-1000", False),
        ("0.5", ".50", True),
        ("15", "1,5", False),
        ("C", "C++", False),
        ("1" * 40, "1" * 39 + "2", False),
    ],
)
def test_answers_are_compared_whole(label, prediction, verdict):
    assert is_right(prediction, Example("", "", label)) is verdict


@pytest.mark.parametrize(
    ("label", "reply", "verdict"),
    [
        ("18", r"The final answer is \(\boxed{18}\).", True),
        ("18", r"So the answer is $\boxed{\$18}$.", True),
        ("18", r"<answer>\boxed{\text{18}}</answer>", True),
        ("18", "The final answer is $18$. I hope it is correct.", True),
        ("18", "<answer>Answer: 18</answer>", True),
        ("18", "<think>It goes between <answer> and </answer>.</think> The answer is 18.", True),
        ("18", "The answer is 18.5. I am sure.", False),
        ("18", "<answer>17 dollars</answer>", False),
        ("18", "<answer>18 dollars</answer>", None),
        ("18", "<answer>eighteen</answer>", None),
        ("2", "<answer>Two</answer>", True),
        ("no", "<answer>No, it would not.</answer>", True),
        ("Paris", "<answer>Paris, Texas</answer>", False),
        ("Yellow Warbler", "The answer is a Yellow Warbler. It has streaks.", True),
        ("Yellow Warbler", "<answer>This bird is a Yellow Warbler</answer>", None),
        ("Brewer Blackbird", "<answer>Brewer's Blackbird</answer>", True),
        ("St. Bernard", "<answer>St. Bernard</answer>", True),
        ("Sooty Tern", "Sorry, I cannot tell what the answer is from this image.", None),
    ],
)
def test_a_reply_that_may_be_right_is_never_called_wrong(label, reply, verdict):
    answer = split_answer(reply)[1]
    assert (answer and is_right(answer, Example("", "", label))) is verdict


@pytest.mark.parametrize(
    ("prediction", "verdict"),
    [
        ("D - food court", True),
        ("D. food court\n\nExplanation: malls.", True),
        ("A. chicago\nB. street", None),
        ("A mall", None),
    ],
)
def test_a_choice_with_more_words(prediction, verdict):
    assert is_right(prediction, Example("", "", "food court", PLACES)) is verdict


def test_the_users_own_matcher(tmp_path):
    (tmp_path / "mine.py").write_text("def within(prediction, answer):\n    return answer in prediction")
    assert load_matcher(f"{tmp_path}/mine.py:within")("Yellow Warbler", Example("", "", "Warbler")) is True
    with pytest.raises(UserError, match=r"expected FILE\.py:function.*without"):
        load_matcher(f"{tmp_path}/mine.py:without")
