"""A verdict accounts for the whole answer. The cases are model-written, and separated by " | "."""

import random
from dataclasses import replace

import pytest

from raft_fast.batch.example import Example
from raft_fast.judge import answer_of, judge, load_matcher

PLANTS = ("fern", "moss", "oak")
FILM = ("normal", "pneumonia")
GENES = ("TT", "Tt", "tt")
POINTS = ("C", "A", "D", "B")


def misjudged(form, label, choices=(), question="", **texts_by_verdict):
    """Returns the texts that, put in the place of the form's @, do not get their verdict."""
    row = Example("", question, label, choices)
    faults = []
    for wanted, texts in texts_by_verdict.items():
        for text in texts.split(" | "):
            verdict = judge(form.replace("@", text), row).verdict
            if verdict != wanted:
                faults.append((text, wanted, verdict))
    return faults


@pytest.mark.parametrize(
    "form", ["<think>I count.</think><answer>@</answer>", "I count.\nAnswer: @", "<think>Hm.</think>@"]
)
def test_words_around_a_number(form):
    assert not misjudged(
        form,
        "5",
        right="5 apples | five apples | 5 red apples | 5 children | $5 per day | 5 apples in total | about 5 | ≈ 5"
        " | 5 bags of apples | 5 eggs left | It is 5 | The total cost is $5. | There are 5 boxes. | Ann has 5 pens."
        " | 5 km/h | 5 square meters | 5 (apples) | 5, because 2 + 3 = 5 | 5. Two and three make five. | x = 5"
        " | 2 + 3 = 5 | **5** apples | 5 dollars each | 5 years old | 5 ✅ | 5 more apples | 5个苹果 | Total: 5"
        " | 5 cups of flour | 5 fresh duck eggs | $5/day | 5 eggs. I hope it is correct. | 5 eggs because 2 broke",
        wrong="6 apples | twenty five | fifty-five | six hundred | It is 6 | -5 | Ann has six pens. | 2 dozen eggs",
        unreadable="It is under 5 | over 5 | at most 5 | at least 5 | up to 5 | almost 5 | nearly 5 | just shy of 5"
        " | It exceeds 5 | It is below 5 | less than 5 | not 5 | anything but 5 | twice 5 | half of 5 | minus 5"
        " | negative five | the square root of 5 | It is close to 5 | It falls short of 5 | She lost 5 | 5 short"
        " | 5 below zero | 5 degrees below zero | 5 squared | 5 thousandths | five sixths | five and a half | 5 tops"
        " | 5 max | 5 or so | 5 or 6 | 5 to 6 | 5-6 | 5+ | 5? | > 5 | <5 | x > 5 | 5 at most | $5 loss | 5 in debt"
        " | 5 lakh rupees | five point two | five fifty | 5 hours 30 minutes | 5 out of 10 | 5 (in thousands)"
        " | 5 (or 6) | 5, maybe 6 | 5. Or 6. | 5, which is wrong | 5 is too many | 5 is impossible | 5 times 3"
        " | 5以上 | Nobody has 5 | I doubt it is 5 | It could be 5 | Half is 5 | 5 million | 5k | 2x = 5 | 5 plus tax",
    )


@pytest.mark.parametrize(
    ("label", "verdicts"),
    [
        ("21", {"right": "twenty one | Twenty-one | twenty-one days", "wrong": "twenty | one"}),
        ("105", {"unreadable": "one hundred five | one hundred and five"}),
        ("1", {"right": "1 apple | one apple", "unreadable": "one third | one half | no one | 1 in 5 | one short"}),
        ("$5 profit", {"right": "$5 profit | 5 dollars profit", "wrong": "$6 profit", "unreadable": "$5 loss"}),
        ("$5 loss", {"right": "a $5 loss", "unreadable": "$5 | $5 profit | -$5"}),
        ("3 km north", {"right": "3000 m north", "unreadable": "3 km south | 3 km | 3"}),
        ("12 red balls", {"right": "12 | 12 Red Balls", "unreadable": "12 blue balls"}),
        ("20°C", {"right": "20 degrees Celsius | 20 °C | 20", "unreadable": "20°F | 20 K"}),
        ("5 m/s", {"right": "5 meters per second | 5", "wrong": "5 km/s", "unreadable": "5 m | 5 m/s^2"}),
        ("4 mW", {"right": "4mW | 0.004 W | 4\\,\\mathrm{mW}", "wrong": "4 MW | 4 W", "unreadable": "4 mw"}),
        ("8 mmol", {"unreadable": "8 Mmol"}),
        ("20", {"unreadable": "twenty second | twenty-first", "right": "twenty seconds"}),
        ("R", {"unreadable": "r"}),
        ("2 Mb", {"unreadable": "2 MB | 2 mb"}),
        ("3 pm", {"right": "3 PM | 3 p.m.", "unreadable": "3 am"}),
        ("x = 5", {"right": "5", "unreadable": "y = 5"}),
        ("r/R", {"right": "\\frac{r}{R}", "wrong": "1", "unreadable": "R/r"}),
        ("R-r", {"right": "-r+R", "wrong": "0", "unreadable": "r-R"}),
        ("\\frac{GM}{R^2}", {"right": "GMR^{-2}", "wrong": "\\frac{Gm}{R}", "unreadable": "\\frac{Gm}{R^2}"}),
        ("Co", {"unreadable": "CO"}),
        ("AaBb", {"unreadable": "AABB | aabb"}),
        ("Paris", {"right": "PARIS | paris | It is Paris. | The capital is Paris", "wrong": "Rome | It is Rome."}),
        ("iPhone", {"right": "iphone"}),
        ("tan", {"right": "Tan", "wrong": "red | log"}),
        ("6.63 \\times 10^{-34}", {"right": "6.63e-34 | 66.3 x 10^-35", "wrong": "0 | 1e-34", "unreadable": "6.6e-34"}),
        ("\\frac{1}{80000}", {"right": "0.0000125", "wrong": "0.00002", "unreadable": "0.000012"}),
        ("2^{-2000}", {"right": "\\frac{1}{2^{2000}}", "wrong": "0 | 2^{-2001}"}),
        ("(10^{-20}, 1)", {"unreadable": "(10^{-21}, 1)"}),
        ("\\cos(60^\\circ)", {"right": "0.5 | \\sin 30° | \\sin(10° + 20°)", "wrong": "1"}),
        ("] )", {"right": "]) | `] )`", "wrong": ") ] | ]", "unreadable": "two brackets"}),
        ("\\geq", {"right": ">= | ≥ | $\\ge$", "wrong": "> | ≤", "unreadable": "at least"}),
        ("*", {"right": "*", "wrong": "+ | /"}),
        ("yes", {"right": "Yes, it can. | It is true", "unreadable": "Yes, if it rains | yes, or no | yes?"}),
        ("pneumonia", {"unreadable": "negative for pneumonia | viral pneumonia | pneumonia (ruled out)"}),
        ("normal", {"wrong": "pneumonia", "unreadable": "The film is negative for pneumonia"}),
    ],
)
def test_words_symbols_units_and_small_values(label, verdicts):
    assert not misjudged("<think>I work it out.</think><answer>@</answer>", label, **verdicts)


@pytest.mark.parametrize("form", ["<think>I look.</think><answer>@</answer>", "I look. Therefore, @", "</think>@"])
def test_words_around_a_choice(form):
    assert not misjudged(
        form,
        "pneumonia",
        FILM,
        right="The film shows pneumonia | It is most likely pneumonia. | The patient has pneumonia | (B) pneumonia"
        " | Pneumonia is the correct answer | pneumonia, because the lobe is not clear | **Pneumonia** (B) | option B"
        " | the diagnosis is pneumonia. | it looks like pneumonia | B is correct",
        wrong="The film is normal | it is **A**",
        unreadable="The film is negative for pneumonia | The lungs are free of pneumonia | no sign of pneumonia"
        " | The film rules out pneumonia | The film lacks pneumonia | Pneumonia is absent | pneumonia-free"
        " | Pneumonia has resolved | Pneumonia can be discarded | anything other than pneumonia | non-pneumonia"
        " | The least likely one is pneumonia | The missing sign is pneumonia | It mimics pneumonia | far from normal"
        " | pneumonia, which is absent | Nothing suggests pneumonia | It argues against pneumonia | B is wrong"
        " | (B) is a trap | (B) fails | normal or pneumonia | It is hardly normal | abnormal | pneumonia: negative"
        " | The patient denies pneumonia | He is at risk of pneumonia | pneumonia? | (A) or (B) | B, not really"
        " | (B) contradicts the film | B: refuted",
    )


def test_words_of_the_question_are_harmless_but_for_those_that_deny():
    assert not misjudged(
        "She has some. Therefore, @.",
        "18",
        question="How much does Janet make every day at the farmers' market, if she pays under 3 for the stall?",
        right="Janet makes **$18** every day at the farmers' market | at the market Janet will make $18",
        unreadable="Janet makes under $18 | Janet makes $18 before rent",
    )


def test_case_tells_choices_apart():
    assert not misjudged(
        "I cross them. The answer is @", "Tt", GENES, right="B | Tt | B. Tt", wrong="A | (C) | tt | TT"
    )
    assert not misjudged("<answer>@</answer>", "Tt", GENES, unreadable="tT | B. tt | A) Tt", right="It is Tt")
    assert not misjudged("<answer>@</answer>", "4 mW", ("5 W", "4 mW"), right="0.004 W", unreadable="4 MW")


def test_a_letter_means_its_position_first():
    form = "It is flat there.\nAnswer: @"
    assert not misjudged(form, "C", POINTS, right="A | (A) | A. C | option A", wrong="B | D", unreadable="C")
    assert not misjudged(form, "O", ("A", "B", "AB", "O"), right="O | D", wrong="A | AB")
    assert not misjudged("@", "C", POINTS, right="C | <think>\n</think>\nC", wrong="A")  # a direct answer, as trained


def test_letters_that_are_no_single_choice():
    form = "I weigh them. So the answer is @."
    assert not misjudged(form, "moss", PLANTS, wrong="(A) and (B) | A, C | (D)", unreadable="(A) or (B) | Z")
    assert not misjudged(form, "both", ("fern", "moss", "both"), unreadable="A and B")
    assert not misjudged(form, "moss", ("fern", "moss", "moss"), right="C")


@pytest.mark.parametrize(
    "ending",
    [
        "\n\\[\n\\text{Answer: @}\n\\]",
        "\n\\[ \\text{Answer: } @ \\]",
        "\n$$\\textbf{Answer:}\\ \\text{@}$$",
        "\n$\\text{Answer}: @$",
        "\n\\( \\text{Therefore, the answer is } \\mathbf{@}. \\)",
        "\n\\[ \\boxed{\\text{Answer: @}} \\]",
        "\n\\[\n\\text{Final Answer:} \\quad @\n\\]",
        "\n\\textbf{Answer:} @",
        " The answer is:\n```\n@\n```",
        " Therefore, it is **@**.\n\nI hope that helps! Ask me if anything is unclear.",
        " So it is @. Let me know if you have any other questions!",
        " Thus, the result is @.\n\nWould you like the most detailed version? 😊",
        " Hence it is @. Happy to help, and best of luck!",
        " The answer is @. Don't hesitate to ask if something is not clear.",
        " The answer is @.\n\nQ: And 9 + 12?\nA: The answer is 21.",
        " The answer is @. Question: And 9 + 12? The answer is (C).",
        "\n\\boxed{@}\n\n### Problem 2\nAdd them. \\boxed{21}",
        " <answer>@</answer>\nUser: And now?\nAssistant: <think>Add.</think><answer>21</answer>",
        " The answer is @.<|im_end|>\n<|im_start|>user\nAnd now? The answer is 21.",
        "\nA: @\n\nQ: And 9 + 12?\nA: 21",
    ],
)
def test_latex_courtesies_and_questions_that_follow(ending):
    assert not misjudged("I go through it." + ending, "18", right="18", wrong="17")
    assert not misjudged("I go through it." + ending, "moss", PLANTS, right="B", wrong="A")


def test_a_question_without_a_mark_leaves_two_answers_in_doubt():
    assert not misjudged(
        "The answer is 18.\n\nA shelf has 9 jars. How many now?\nThe answer is @.", "18", unreadable="21"
    )
    assert not misjudged(
        "Question: How many a row?\nAnswer: 6\nQuestion: And in all?\nAnswer: @", "18", unreadable="18"
    )


def test_only_a_closed_thought_has_an_answer():
    assert not misjudged(
        "@",
        "18",
        right="It is 9 twice.</think>18 | <think>So the answer is 18</think>",
        unreadable="<think>The answer is 18 | <think>18 | <think>a</think>18<think>or <answer>18</answer>",
    )
    assert answer_of("<think>The answer is 18", Example("", "", "")) is None


def test_each_accepted_answer_is_right(tmp_path):
    row = Example("", "", "sofa", other_answers=("couch", "settee"))
    (tmp_path / "mine.py").write_text("def same(prediction, answer):\n    return prediction == answer")
    assert [judge(reply, row).verdict for reply in ("Couch", "a settee", "big couch")] == [
        "right",
        "right",
        "unreadable",
    ]
    assert judge("bed", row).verdict == "wrong"
    assert judge("couch", row, load_matcher(f"{tmp_path}/mine.py:same")).verdict == "right"
    assert judge("C", replace(row, answer="fern", other_answers=("oak",), choices=PLANTS)).verdict == "right"


def test_a_label_that_is_no_choice_makes_every_choice_wrong():
    assert not misjudged("@", "peat moss", PLANTS, wrong="moss | B", right="peat moss")


def test_no_reply_is_right_for_two_choices_and_answer_of_names_the_one():
    rng = random.Random(0)
    texts = [*GENES, *POINTS, *PLANTS, "(A)", "a", "Moss", "peat moss", "4 mW", "4 MW", "0.004 W", "5", "$5", "5.0"]
    texts += ["yes", "True", "no", "25%", "0.25", ">", "A and B", "The answer is B", "B. fern", "<answer>C</answer>"]
    forms = ["@", "<answer>@</answer>", "Well. The answer is @.", "@. @", "(@) @", "@ or @", "So it is @.", "</think>@"]
    forms += ["@, because it is not @ at all", "The answer is @.\nTherefore, it is @.", "\\boxed{@}\nAnswer: @"]
    n_right = 0
    for _ in range(300):
        choices = tuple(rng.sample(texts, 4))
        reply = rng.choice(forms)
        while "@" in reply:
            reply = reply.replace("@", rng.choice([*choices, *"ABCDb"]), 1)
        right = [choice for choice in choices if judge(reply, Example("", "", choice, choices)).verdict == "right"]
        assert len(right) <= 1, (reply, choices)
        assert answer_of(reply, Example("", "", "", choices)) == next(iter(right), None)
        n_right += len(right)
    assert n_right > 100


def test_a_value_that_goes_on_outside_its_box():
    assert not misjudged(
        "I count. So it is @.",
        "3",
        right=r"$\boxed{3}$ | \boxed{3} eggs | 5 - 2 = \boxed{3}",
        wrong=r"$-\boxed{3}$ | $\boxed{3}\sqrt{2}$",
        unreadable=r"$\boxed{3}$ million | \boxed{3} or 4",
    )
