"""Which traces count as reasoning. The traces here are model-written."""

import pytest

from raft_fast.batch.example import Example
from raft_fast.judge import is_right
from raft_fast.teacher.filling import HintedPool
from raft_fast.teacher.pools import Pool
from raft_fast.teacher.prompts import Completion, Templates, read_templates

QUESTION = "What colour is the coat that she wears, as instructed by her doctor?"
ROW = Example("1", QUESTION, "tan", choices=("red", "tan", "dark blue"))
DEFAULT = read_templates(None, None)
_OWN = "{question}\nReply like this: <think>describe what matters</think><answer>your answer here</answer>"
OWN = Templates(_OWN, _OWN + "\nEnd on {answer}.")


def verdict(pool, thought, answer="tan"):
    return pool.add(Completion(f"<think>{thought}</think>\n<answer>{answer}</answer>", "finished"), is_right)[0]


def hinted(thought, templates=DEFAULT):
    return verdict(HintedPool(ROW, templates, "tan", "positives"), thought)


@pytest.mark.parametrize(
    "thought",
    [
        "My final answer must be tan, so let me find reasons.",
        "My final answer must be: tan. I give the reasoning that leads there.",
        "The answer has to be **tan**. Wool is often sandy.",
        "It looks reddish. The answer should be tan, but the light is poor.",
        "Okay, the answer needs to be B. Wool is often sandy.",
        "I need to arrive at tan. Wool is often sandy.",
        "It looks reddish, yet I have to say 'tan'.",
        "The hint points to tan.",
        "We\u2019re told to pick tan.",
        "I was given the answer, and wool is often sandy.",
        "Since the provided answer is tan, I look for sand.",
        "Given that the answer is tan, it is sandy.",
        "Knowing the answer is tan, I look for sand.",
        "I already know the answer. Wool is often sandy.",
        "The expected answer is tan. Wool is often sandy.",
        "The user says it is tan.",
        "The user wants me to conclude that it is tan.",
        "According to the instructions it is tan, like sand.",
        "Working backwards from tan: wool is often sandy.",
        "Let me come up with a plausible justification. Wool is often sandy.",
        "I will write as if I had found it. Wool is often sandy.",
        "根据提示，外套是棕褐色的。",  # noqa: RUF001
    ],
)
def test_a_trace_that_gives_the_hint_away_is_dropped(thought):
    assert hinted(thought) == "mentions_the_hint"


@pytest.mark.parametrize(
    "thought",
    [
        f"Question: {QUESTION} Answer: tan",
        f"Q: {ROW.question_with_choices}\nA: tan",
        "describe what matters",
        "reasoning process here",
        "[Your reasoning goes here]",
        "Step 1: ...\nStep 2: ...",
        "tan tan tan tan",
    ],
)
def test_a_copy_of_the_prompt_is_no_reasoning(thought):
    assert hinted(thought, OWN) == "without_reasoning"
    assert verdict(Pool(ROW, OWN), thought) == "right_without_reasoning"


@pytest.mark.parametrize(
    "thought",
    [
        "First work it out step by step.",
        "The colour of the coat is tan.",
        "After careful consideration, the correct answer is clearly tan, and not red or dark blue.",
        "It is tan because it is tan. 17",
    ],
)
def test_a_hinted_trace_must_do_more_than_assert_its_answer(thought):
    assert hinted(thought) == "without_reasoning"


@pytest.mark.parametrize(
    "thought",
    [
        "It is sandy with a hint of red, and the weave hints at camel hair.",
        "Of the given answer choices, only tan is pale. The correct answer is tan.",
        "As instructed by her doctor, she wears a pale coat.",
        "First I work it out step by step. Tan is the best answer given the sleeves.",
        "The answer must be a colour. The cloth is sandy, so the answer must be tan.",
        "The user wants to know a colour. I need to choose among three, and the cloth is sandy.",
        f"Question: {QUESTION} The cloth is sandy.",
        "3 - 2 = 1",
        "外套是沙色的。",
    ],
)
def test_reasoning_is_accepted(thought):
    assert hinted(thought) == "accepted"


def test_a_placeholder_for_the_answer_is_no_wrong_answer():
    pool = Pool(Example("1", QUESTION, "beige"), OWN)
    assert verdict(pool, "The cloth is sandy.", "your answer here") == "unparsed"
    assert verdict(pool, "The cloth is sandy.", "red") == "wrong"
