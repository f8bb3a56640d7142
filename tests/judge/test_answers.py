import threading

import pytest

from raft_fast.batch.example import Example
from raft_fast.errors import UserError
from raft_fast.judge import Judgement, is_right, judge, load_matcher, split_answer, symbolic

PLACES = ("chicago", "street", "little italy", "food court", "food court")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>Hm.</think><answer> 5 </answer>", "5"),
        ("<answer>4</answer> No, wait. <ANSWER>5</ANSWER>", "5"),
        ("<answer>5</answer> or <answer>6", "5"),
        ("I will put it in <answer> tags: <answer>5</answer>", "5"),
        ("The answer is 4. <answer>5</answer> The answer is 6.", "5"),
        ("Malls have them. Therefore, the answer is food court.\n", "food court."),
        ("The answer is not 4.\n**Final answer:** 5", "5"),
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
        (("B", "A"), "A", "A", None),
        (("B", "A"), "A", "B", True),
        (("b", "a"), "a", "a", True),
        (("$5", "5"), "$5", "5", False),
        (("maybe", "Yes", "no"), "Yes", "YES!", True),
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
        ("Warbler", "Yellow Warbler", None),
        ("Black footed Albatross", "black-footed albatross.", True),
        ("1000", "100", False),
        ("1000", "-1000", False),
        ("0.5", ".50", True),
        ("15", "1,5", False),
        ("C++", "C", False),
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
        ("18", "<answer>18 dollars</answer>", True),
        ("18", "<answer>eighteen</answer>", True),
        ("2", "<answer>Two</answer>", True),
        ("no", "<answer>No, it would not.</answer>", True),
        ("Paris", "<answer>Paris, France</answer>", None),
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


def test_a_matcher_that_fails_is_named_with_its_row_and_prose_is_not_called_wrong(tmp_path):
    (tmp_path / "mine.py").write_text("def near(prediction, answer):\n    return abs(float(prediction) - 7) < 1")
    matcher, row = load_matcher(f"{tmp_path}/mine.py:near"), Example("", "", "7", source="rows.csv:3")
    assert judge("Roughly so. \\boxed{7.5}", row, matcher) == Judgement("right", "7.5", True)
    assert judge("I tried. It came to nothing.", row, matcher).verdict == "unreadable"
    with pytest.raises(UserError, match=r"rows\.csv:3: --matcher .* failed on 'seven': ValueError"):
        judge("<answer>seven</answer>", row, matcher)


def verdict(reply, label, choices=()):
    return judge(reply, Example("", "", label, choices)).verdict


@pytest.mark.parametrize(
    "ending",
    [
        "\nA: @",
        "\n#### @\n",
        "\n#### @\nThe answer is: @",
        " That gives \\(\\boxed{@}\\) crates.\n\nThe answer is plausible.",
        " First $\\boxed{3}$ rows.\n\nFinal answer: @",
        "\n### Final Answer:\n$$\n@\n$$",
        "\n## Answer\n**@**",
        "\n**Answer**: @ crates\n\nShall I go on?",
        " The answer to this problem would be @, since none is left.",
        " The correct answer is:\n\nThe answer is @.",
        '\n```json\n{"answer": "@", "sure": true}\n```',
        " <|begin_of_box|>@<|end_of_box|>",
        " <answer>The total is $\\boxed{@}$.</answer>",
        " <answer>They ship @ crates every day.</answer>",
        " 因此答案为@箱。",
        " 答えは@です。",
        " 정답은 @입니다.",
        " Por tanto, la respuesta es @.",
        " Die Antwort lautet: @",
        " La réponse finale est @.",
        " Ответ: @",
        "</think>\n@",
        " The answer is 9.</think>They ship **@** crates in 2 trucks.",
        " <answer>9</answer></thinking> \\boxed{@}",
        " <answer>9</answer> Wait, I left out a row. The answer is @.",
        " The answer is 9. No, that is too few.\nAnswer: @",
        " Therefore, they ship 2 * 3 = @ crates.",
        "\n\n@",
    ],
)
def test_the_forms_in_which_replies_end(ending):
    for number, wanted in (("42", "right"), ("57", "wrong")):
        judgement = judge("Count the rows." + ending.replace("@", number), Example("", "", "42"))
        assert (judgement.verdict, judgement.has_reasoning) == (wanted, True)


@pytest.mark.parametrize(
    "reply",
    [
        "#### 3. Counting\nThere are 6 rows of 7",
        "The answer is 40 or 42.",
        "The answer is not 40.",
        "The answer is 6, which makes 42 in all.",
        "The answer is more than 40.",
        "If the answer is 40, a crate is lost.",
        "\\boxed{40}. Hmm, that seems low.",
        "The answer is 40.\nTwo more make it 42 in all, give or take 1.",
        "<think>The answer is 40.</think>I am not able to say.",
        "Put it in \\boxed{}. \\boxed{4",
        "There are two trucks. They load 40 crates first.",
    ],
)
def test_a_reply_without_a_firm_answer_is_unreadable(reply):
    assert verdict(reply, "42") == "unreadable"


@pytest.mark.parametrize("reply", ["42", "The answer is $\\boxed{42}$.", "<think> </think>42", "**Answer:** 42"])
def test_an_answer_alone_holds_no_reasoning(reply):
    judgement = judge(reply, Example("", "", "42"))
    assert (judgement.verdict, judgement.has_reasoning) == ("right", False)


@pytest.mark.parametrize(
    ("reply", "has_reasoning"),
    [
        ("The answer is A, because wood is lighter than water.", True),
        ("The answer is A. Wood is lighter than water.", True),
        ("A. It floats because wood is lighter than water.", True),
        ("The answer is A. It floats because of its weight", False),  # the choice's own words
        ("The answer is A. Thanks!", False),
    ],
)
def test_reasoning_may_follow_the_answer_in_its_line(reply, has_reasoning):
    choices = "It floats because of its weight", "It sinks"
    judgement = judge(reply, Example("", "", choices[0], choices=choices))
    assert (judgement.verdict, judgement.has_reasoning) == ("right", has_reasoning)


@pytest.mark.parametrize(
    ("ending", "wanted"),
    [
        ("The most likely answer is D) a place to eat.", "right"),
        ("The correct choice is **(B)**.", "wrong"),
        ("The answer is D, food court.", "right"),
        ("The answer is probably option C.", "wrong"),
        ("The answer is D because a street has no tables.", "right"),
        ("Answer: D\n\nA. is a city.\nB. is outdoors.", "right"),
        ("\\boxed{\\text{(D) food court}}", "right"),
        ("故选B。", "wrong"),
        ("Option D, food court, is the correct answer.", "right"),
        ("So they would most likely eat in the street.", "wrong"),
        ("Therefore, they go to a food court. It has many stalls.", "right"),
        ("\n\n**B. street**", "wrong"),
        ("The answer is A) chicago and B) street.", "unreadable"),
        ("The answer is B, C, and D.", "wrong"),
        ("The answer is vitamin C.", "unreadable"),
        ("The answer is street food.", "unreadable"),
        ("So it is not the street.", "unreadable"),
        ("There is also the street.", "unreadable"),
        ("\nA. chicago\nB. street", "unreadable"),
    ],
)
def test_free_reasoning_on_choices(ending, wanted):
    assert verdict(f"Let us weigh them. {ending}", "food court", PLACES[:4]) == wanted


@pytest.mark.parametrize(
    ("label", "prediction", "wanted"),
    [
        # Numbers
        ("\\frac{5}{4}", "1.25", True),
        ("\\frac{7}{2}", "3½", True),
        ("2\\frac{1}{3}", "7/3", True),
        ("12,\\!500", "12 500", True),
        ("1500", "1.5e3", True),
        ("8", "y = 8", True),
        ("\\frac{2}{3}", "0.666667", True),
        ("\\frac{2}{3}", "0.67", None),
        ("\\frac{2}{3}", "0.7", False),
        ("2.5", "2,5", None),
        ("0.0000001", "0.0000002", False),
        # Formulas
        ("3\\sqrt{3}", "√27", True),
        ("\\frac{\\sqrt{2}}{2}", "1/sqrt(2)", True),
        ("\\frac{\\pi}{4}", "\\tfrac14 \\pi", True),
        ("(a+1)^2", "a^2 + 2a + 1", True),
        ("81", "3⁴", True),
        ("34", "3⁴", False),
        ("23", "2**3", False),
        ("24", "4!", True),
        ("4", "4!", None),
        ("2\\pi", "2", False),
        ("\\sqrt{3}", "1.73", None),
        ("10^{-8}", "10^{-9}", False),
        ("2 - 3i", "-3i + 2", True),
        ("y = 3x - 1", "y = -1 + 3x", True),
        ("(3, -4)", "\\left(3,-4\\right)", True),
        ("(3, 4)", "(4, 3)", False),
        ("(2, 5]", "[2, 5]", False),
        ("(-\\infty, 3]", "x \\le 3", True),
        ("-1, 6", "6 \\text{ and } -1", True),
        ("-1, 6", "6", False),
        ("1 \\pm \\sqrt{5}", "1 - \\sqrt5, 1 + \\sqrt5", True),
        ("\\begin{pmatrix} 1/2 \\\\ 3 \\end{pmatrix}", "\\begin{pmatrix}\n0.5 \\\\\n3\n\\end{pmatrix}", True),
        ("5", "\\frac{1}{", None),
        ("5", "$x$ stands for whatever number of shillings remains afterwards, say 5 or 6", None),
        # Units
        ("45^\\circ", "45 degrees", True),
        ("12 \\text{ cm}^2", "12", True),
        ("\\frac{3}{2}", "\\frac{3}{2} \\text{ square units}", True),
        ("6 (pears)", "6 pears", True),
        ("7", "7本", True),
        ("2 kg", "2000 grams", True),
        ("2 kg", "2 g", False),
        ("2 kg", "2 lb", None),
        ("$5", "£5", None),
        ("120", "2 hours", None),
        ("40\\%", "0.4", True),
        ("40", "40%", True),
        ("3000000", "3 million", True),
        ("3", "3 million", None),
        ("3", "3 and a half", None),
        ("3", "3 or more", None),
        # Yes and no
        ("no", "False", True),
        ("no", "Yes, it can.", False),
        ("no", "No idea", None),
        ("yes", "Yes and no", None),
        # Several answers
        ("B, D", "D and B", True),
        ("B, D", "BD", True),
        ("B, D", "B", False),
        ("\\text{(C)}", "C. the third", True),
        ("red, green", "green, red", None),
        # Names
        ("Oslo", "Oslo (Norway)", True),
        ("Oslo", "Bergen or Oslo", None),
        ("Oslo", "I don't know", None),
        ("Oslo", "Осло", None),
        ("Malmö", "Malmo", None),
        ("東京", "東京。", True),
        ("東京", "大阪", False),
        ("747-400", "757-410", False),
        ("A340-300", "A340-200", False),
        ("2021-03-04", "2021-04-03", False),
        ("2021-03-04", "March 4, 2021", None),
    ],
)
def test_values_units_and_names(label, prediction, wanted):
    assert is_right(prediction, Example("", "", label)) is wanted


def test_boxes_side_by_side_are_one_answer_and_a_choice_is_found_by_its_value():
    assert verdict("The roots are $x = \\boxed{2}$ and $x = \\boxed{-5}$.", "-5, 2") == "right"
    assert verdict("Halve it: \\boxed{\\frac{1}{4}}", "B", ("0.5", "0.25")) == "right"
    assert verdict("One root is \\boxed{2}. The other is \\boxed{-5}.", "-5, 2") == "unreadable"
    assert verdict("Halve it: \\boxed{4.5}", "B", ("4", "5")) == "unreadable"


@pytest.mark.parametrize("form", ["@", "0+\\text{@}", "x_{@}", "\\max(@,1)", "\\begin{pmatrix}\\text{@}\\end{pmatrix}"])
def test_a_formula_is_never_executed(form):
    """As Python, each would come to 5, or print a 1 where the verdict is read."""
    for code in ("ord(chr(5))", "print(1)"):
        assert not symbolic.equal_expressions(form.replace("@", code), "5")


def test_an_endless_formula_is_unreadable_on_any_thread_and_the_next_is_read(monkeypatch):
    verdicts = []
    thread = threading.Thread(target=lambda: verdicts.append(verdict("\\boxed{9^{9^{9^9}}}", "5")), daemon=True)
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "CPU_SECONDS", 0.3)
        thread.start()
        thread.join(60)
    assert verdicts == ["unreadable"]
    assert verdict("\\boxed{\\sqrt{25}}", "5") == "right"


@pytest.mark.parametrize("opening", ["Well. ", "Well.\nA: 5", "The answer is 5"])
@pytest.mark.parametrize(
    "piece", ["\\boxed{", "the answer is ", "<answer>", " ", "1", "A: 1\n", "\n", "*", "$\\boxed{1}$, "]
)
def test_a_reply_that_repeats_itself_is_judged_in_linear_time(opening, piece):
    """In quadratic time, these would not end within the suite's limit."""
    assert verdict(opening + piece * (50_000 // len(piece)) + "x", "42") != "right"


def test_a_name_with_another_word_is_never_wrong():
    assert verdict("Answer: Granny Smith apples", "Granny-Smith") == "unreadable"
    assert verdict("Answer: Sooty albatross", "albatross") == "unreadable"


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("It is cheap, so the answer is B. food court.", "unreadable"),
        ("B. food court. Because it is cheap, the answer is B.", "unreadable"),
        ("B. food court Because it is cheap.", "unreadable"),
        ("It is cheap, so the answer is (D) street.", "unreadable"),
        ("It is cheap, so the answer is D. food court.", "right"),
        ("It is cheap, so the answer is B. street.", "wrong"),
        ("It is cheap, so the answer is D. Street vendors cost more.", "right"),
    ],
)
def test_a_letter_with_another_choices_text_is_in_doubt(reply, verdict):
    assert judge(reply, Example("", "Where?", "food court", choices=PLACES)).verdict == verdict
