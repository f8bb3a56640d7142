from dataclasses import replace

import pytest

from raft_fast.batch.example import IMAGE_PLACE, Example, Turn
from raft_fast.data.reading import read_examples
from raft_fast.errors import UserError
from tests.data.published import write_examples


def says(role, *parts):
    typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": parts[0] if len(parts) == 1 else typed}


IMAGE, A, B = {"type": "image", "text": None}, "pics/a.png", "pics/b.png"
ASKS, ANSWERS = says("user", "Why?"), says("assistant", "So.")
RIGHT, WRONG = "Hm. <answer>So.</answer>", "Oh. <answer>No.</answer>"
PAIR = {"positives": (RIGHT,), "negatives": (WRONG,)}
HISTORY = Turn("user", "Hi."), Turn("assistant", "Yes?")
CHOICES = {"choices": ("No.", "So.")}
LABELLED = [{"label": "A", "text": "No."}, {"label": "B", "text": "So."}]

# name: the row, and how its example differs from "Why?" answered by "So." Images are given by their widths.
LAYOUTS = {
    "messages": ({"messages": [says("system", "Be."), ASKS, ANSWERS]}, {"system": "Be."}),
    "typed parts": (
        {"messages": [says("user", IMAGE, IMAGE, "Why?"), ANSWERS], "images": [B, A]},
        {"images": [20, 40]},
    ),
    "an image in its turn": (
        {"messages": [says("user", "Why?", {"type": "image_url", "image_url": {"url": A}}), ANSWERS]},
        {"images": [40]},
    ),
    "completion": ({"prompt": "Why?", "completion": " So.", "image": A}, {"images": [40]}),
    "completion in turns": ({"prompt": [ASKS], "completion": [ANSWERS]}, {}),
    "chosen messages": (
        {"chosen_messages": [ASKS, says("assistant", RIGHT)], "rejected_messages": [ASKS, says("assistant", WRONG)]},
        PAIR,
    ),
    "preference": ({"prompt": "Why?", "chosen": RIGHT, "rejected": WRONG}, PAIR),
    "preference without a stated answer": (
        {"prompt": [ASKS], "chosen": [ANSWERS], "rejected": [says("assistant", "No.")]},
        {"positives": ("So.",), "negatives": ("No.",)},
    ),
    "implicit prompt": (
        {"chosen": [ASKS, says("assistant", RIGHT)], "rejected": [ASKS, says("assistant", WRONG)]},
        PAIR,
    ),
    "ms-swift": (
        {"messages": [says("user", "<image>Why?"), says("assistant", RIGHT)], "rejected_response": WRONG, "images": A},
        PAIR | {"images": [40]},
    ),
    "query": ({"query": "Why?", "response": RIGHT, "rejected_response": WRONG}, PAIR),
    "ShareGPT": (
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in zip(
                    ["human", "gpt"] * 2, ["Hi.\n<image>", "Yes?", "<image>\nWhy?", "So."], strict=True
                )
            ],
            "images": [A, B],
            "system": "Be.",
        },
        {"history": (Turn("user", "Hi.", 1), HISTORY[1]), "images": [40, 20], "system": "Be."},
    ),
    "images among words": (
        {"messages": [says("user", "Is <image> like <image>?"), ANSWERS], "images": [A, B]},
        {"question": f"Is {IMAGE_PLACE} like {IMAGE_PLACE}?", "images": [40, 20]},
    ),
    "a marker without images": ({"prompt": "<image>?", "completion": "So."}, {"question": "<image>?"}),
    "a marker in a canonical row": (
        {"question": "<image>?", "answer": "So.", "images": [A]},
        {"question": "<image>?", "images": [40]},
    ),
    "Alpaca": (
        {"instruction": "Why?", "input": "Say.", "output": "So.", "system": "Be.", "history": [["Hi.", "Yes?"]]},
        {"question": "Why?\nSay.", "system": "Be.", "history": HISTORY},
    ),
    "Alpaca without input": ({"instruction": "Why?", "input": "", "output": "So."}, {}),
    "CommonsenseQA": ({"question": {"stem": "Why?", "choices": LABELLED}, "answerKey": "B"}, CHOICES),
    "CommonsenseQA on the Hub": (
        {"question": "Why?", "choices": {"label": ["A", "B"], "text": ["No.", "So."]}, "answerKey": "B"},
        CHOICES,
    ),
    "a missing option": ({"question": "Why?", "A": "No.", "B": None, "C": "So.", "answer": "C"}, CHOICES),
    "an option that is a letter": (
        {"question": "Why?", "option_A": "B", "option_B": "A", "gt_answer": "A"},
        {"choices": ("B", "A"), "answer": "A"},
    ),
    "review": (
        {"review": "Dull.<br />Long.", "sentiment": "Negative"},
        {
            "question": "Dull.\nLong.\n\nIs this review negative or positive?",
            "choices": ("negative", "positive"),
            "answer": "negative",
        },
    ),
    "text": ({"text": "Dull.", "label": 0}, {"question": "Dull.\n\nWhat is the label of this text?", "answer": "0"}),
    "a text that is the question": ({"text": "Why?", "answer": "So."}, {}),
    "input and output": ({"input": "Why?", "output": "So."}, {}),
    "a passage and a hint": (
        {"passage": "It rained.", "question": "Why?", "hint": "Look up.", "answer": "So."},
        {"question": "It rained.\n\nWhy?\n\nLook up."},
    ),
    "several passages": (
        {"context": {"contexts": ["One.", "Two."]}, "instruction": "Why?", "response": "So."},
        {"question": "One.\n\nTwo.\n\nWhy?"},
    ),
    "a passage that the question quotes": ({"context": "Why", "question": "Why?", "answer": "So."}, {}),
    "an answer in a list": ({"question": "Why?", "answer": ["So."]}, {}),
    "SQuAD on the Hub": ({"question": "Why?", "answers": {"text": ["So.", "So."], "answer_start": [3, 3]}}, {}),
    "SQuAD": (
        {"paragraphs": [{"context": "Rain.", "qas": [{"id": "q", "question": "Why?", "answers": [{"text": "So."}]}]}]},
        {"id": "q", "question": "Rain.\n\nWhy?"},
    ),
    "a user's turn with a label": ({"messages": [ASKS], "label": "So."}, {}),
    "lettered answers": ({"question": "Why?", "answer_a": "No.", "answer_b": "So.", "correct_answer": "B"}, CHOICES),
    "numbered options": ({"sentence": "Why?", "option1": "No.", "option2": "So.", "answer": "2"}, CHOICES),
    "choices printed as text": ({"question": "Why?", "options": "['No.', 'So.']", "answer": "(B)"}, CHOICES),
    "turns named by their speaker": (
        {"conversation": [{"system": "Be.", "input": "Hi.", "output": "Yes?"}, {"human": "Why?", "assistant": "So."}]},
        {"system": "Be.", "history": HISTORY},
    ),
    "parts with a value": (
        {"messages": [{"role": "user", "content": [{"type": "text", "value": "Why?"}]}, ANSWERS]},
        {},
    ),
    "a thought kept apart": (
        {"messages": [ASKS, ANSWERS | {"reasoning_content": "Hm."}]},
        {"positives": ("<think>\nHm.\n</think>\n\nSo.",)},
    ),
    "a reply beside the answer that it states": (
        {"messages": [ASKS, says("assistant", RIGHT)], "answer": "So."},
        {"positives": (RIGHT,)},
    ),
    "rejected messages": (
        {"messages": [ASKS, says("assistant", RIGHT)], "rejected_messages": [ASKS, says("assistant", WRONG)]},
        PAIR,
    ),
    "OpenAI's preferences": (
        {
            "input": {"messages": [ASKS]},
            "preferred_output": [says("assistant", RIGHT)],
            "non_preferred_output": [says("assistant", WRONG)],
        },
        PAIR,
    ),
    "transcripts": (
        {"chosen": f"\n\nHuman: Why?\n\nAssistant: {RIGHT}", "rejected": f"\n\nHuman: Why?\n\nAssistant: {WRONG}"},
        PAIR,
    ),
    "indented code": ({"question": "Why?", "answer": "  a\n  b\n"}, {"answer": "  a\n  b"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_recognised_and_its_canonical_row_reads_back_the_same(read, tmp_path, caplog, name):
    fields, expected = LAYOUTS[name]
    [row] = read([fields])
    seen = replace(row, images=[image.width for image in row.images], source="")
    assert seen == replace(Example("row-1", "Why?", "So.", images=[]), **expected)
    assert "warning" not in caplog.text
    write_examples(tmp_path / "rows.jsonl", [row])
    assert read_examples(tmp_path / "rows.jsonl") == [replace(row, source=f"{tmp_path}/rows.jsonl:1")]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [ASKS]}, "'answer' is missing"),
        ({"messages": [ASKS, ANSWERS, ANSWERS]}, "must end with the user's question"),
        ({"messages": [ASKS, says("tool", "3"), ANSWERS]}, "not this 'tool' turn"),
        ({"messages": [says("user", {"type": "audio"}, "?"), ANSWERS]}, "type 'audio'"),
        ({"messages": [says("system", "a"), ASKS, ANSWERS], "system": "b"}, "one system prompt"),
        (
            {"messages": [says("user", "<image><image>?"), ANSWERS], "image": A},
            "places for 2 images, and the row has 1",
        ),
        ({"messages": [says("user", IMAGE, "?"), ANSWERS]}, "places for 1 images, and the row has 0"),
        ({"chosen": [ASKS, ANSWERS], "rejected": [says("user", "How?"), ANSWERS]}, "differ before their last turn"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "'question' is missing.*--columns"),
        ({"prompt": "Why?", "completion": "So.", "label": False}, "marks the reply as a bad one"),
        ({"question": "Why?", "choices": ["x", "y"], "answer": 7}, "neither one of the choices"),
        ({"messages": [ASKS, ANSWERS], "answer": "No."}, "both the assistant's last turn and 'answer'"),
        ({"question": "Why?", "answer": ["So.", "No."]}, "several answers.*answer=answer.0"),
        ({"messages": [ASKS, ANSWERS | {"weight": 0}]}, "not to learn"),
        ({"question": "Why?", "response": "No.", "correct": False}, "marks the reply as a bad one"),
        ({"question": "Why?", "answer": "So.", "generations": [RIGHT], "correctness": [1, 0]}, "2 marks for 1"),
        ({"image": A, "answer": "So."}, "'question' is missing"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_trained_on_is_refused(read, fields, message):
    with pytest.raises(UserError, match=f"jsonl:1: .*{message}"):
        read([fields])


def test_a_label_beside_a_reply_is_not_the_answer_unless_it_is_mapped(read):
    rows = [{"messages": [ASKS, ANSWERS], "label": "logic"}]
    assert [read(rows, columns=columns)[0].answer for columns in ([], ["answer=label"])] == ["So.", "logic"]


def test_a_column_mapping_covers_the_rest(read, caplog):
    fields = {"id": 1, "Die Frage": "Why?", "answer": "wrong", "gold": {"texts": ["So."]}}
    columns = ("question=die frage", "answer=gold.texts.0", "id=")
    rows = read([fields] * 2, columns=columns)
    assert [(row.id, row.question, row.answer) for row in rows] == [("row-1", "Why?", "So."), ("row-2", "Why?", "So.")]
    assert "not used: 'answer', 'id'" in caplog.text
    assert read([{"question": "How?", "answer": "x"}], columns=columns)[0].answer == "x"
    [row] = read("Text;Klasse\nDull.;0", "a.csv", columns=["answer=Klasse"], question="Good?")
    assert (row.question, row.answer) == ("Dull.\n\nGood?", "0")
    with pytest.raises(UserError, match=r"images=foto: .* has no such column"):
        read([fields], columns=(*columns, "images=foto"))
    with pytest.raises(UserError, match="expected FIELD=COLUMN"):
        read([fields], columns=["Frage=question"])


def test_turns_that_are_not_to_be_learned_are_left_off_and_counted(read, caplog):
    [row] = read([{"messages": [ASKS, ANSWERS, says("user", "Bye."), says("assistant", "Bye.") | {"weight": 0}]}])
    assert (row.question, row.answer, row.history) == ("Why?", "So.", ())
    assert "1 rows end in turns" in caplog.text


def test_the_commonest_of_several_annotators_answers_is_the_label(read, caplog):
    assert read([{"question": "Why?", "answers": [{"answer": text} for text in "xyy"]}])[0].answer == "y"
    assert "differing answers" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"answers": ["red", "pink", "red"]},
        {"answers": {"text": ["red", "pink"], "answer_start": [0, 9]}},
        {"multiple_choice_answer": "red", "answers": [{"answer": "pink"}, {"answer": "red"}]},
        {"answer": {"value": "red", "aliases": ["red", "pink"]}},
        {"answer": "red", "other_answers": "pink"},
        {"answers": [0, 2, 0], "options": ["red", "blue", "pink"]},
    ],
)
def test_each_accepted_answer_is_kept_and_written(read, tmp_path, row):
    [example] = read([{"question": "Colour?"} | row])
    assert example.accepted_answers == ("red", "pink")
    assert example.wrong_answers() == (("blue",) if example.choices else None)
    write_examples(tmp_path / "rows.jsonl", [example])
    assert read_examples(tmp_path / "rows.jsonl") == [example]


def test_every_column_that_is_not_read_is_named(read, caplog):
    notes = {f"note {number}": "" for number in range(60)}
    [row] = read([{"messages": [ASKS, ANSWERS], "context": "Rain.", "target": "No.", "responses": [{}]} | notes])
    assert (row.question, row.answer) == ("Why?", "So.")
    assert all(repr(name.replace(" ", "_")) in caplog.text for name in ["context", "target", "responses", *notes])
