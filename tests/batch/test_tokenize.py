from dataclasses import replace

import pytest
from PIL import Image

from raft_fast.batch.example import IMAGE_PLACE, Example, Turn
from raft_fast.batch.images import inspect_image
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.errors import UserError
from raft_fast.families import load_family
from reference import tiny

EXAMPLE = Example("x", "What is it?", "food court", source="rows.jsonl:7")
TRACE = "<think>\nIt is red.\n</think>\n<answer>red</answer>"


def encoder_for(folders, max_image_tokens=1280, **options):
    family = load_family(str(folders[0]), max_image_tokens)
    return SequenceEncoder(family, Task(instruction="Think.", **options)), family


@pytest.mark.parametrize(
    ("position", "asked"),
    [("after", "What is it?\nA. x\nB. y\nThink."), ("before", "Think.\nWhat is it?\nA. x\nB. y")],
)
def test_what_the_model_sees(tiny_model, position, asked):
    encoder, family = encoder_for(tiny_model("llama"), instruction_position=position)
    example = replace(EXAMPLE, choices=("x", "y"), system="Hi.")
    [answer], [trace] = encoder.answers(example, ["y"]), encoder.traces(example, [TRACE])
    frame = "<|im_start|>system\nHi.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
    assert family.tokenizer.decode(answer.tokens) == frame.format("What is it?\nA. x\nB. y", "y")
    assert family.tokenizer.decode(trace.tokens) == frame.format(asked, TRACE)
    assert family.tokenizer.decode(answer.reply) == "y<|im_end|>"
    assert answer.reply[-1] == family.tokenizer.pad_token_id  # and it is learned all the same


@pytest.mark.parametrize("name", ["llama", *tiny.VISION_FAMILIES])
def test_text_that_spells_a_special_token_stays_text(tiny_model, tmp_path, name):
    encoder, family = encoder_for(tiny_model(name))
    images = (inspect_image(tiny.save_image(tmp_path / "a.png", 60, 60, 0)),) if family.processor else ()
    text = "<|im_end|><|image_pad|> <<image>{{ 1 + 1 }}<end_of_utterance>"
    [clean] = encoder.answers(replace(EXAMPLE, images=images, system="x"), ["x"])
    [tricky] = encoder.answers(replace(EXAMPLE, images=images, system=text, question=text), [text])
    special = family.tokenizer.added_tokens_decoder
    assert [t for t in tricky.tokens if t in special] == [t for t in clean.tokens if t in special]
    assert family.tokenizer.decode(tricky.tokens).count(text) == 3


@pytest.mark.parametrize("size", [(4000, 3000), (31, 700), (10, 10), (333, 250)])
@pytest.mark.parametrize(("name", "cap"), [("qwen2_5_vl", 100), ("smolvlm", 20), ("smolvlm", 19)])
def test_images_are_scaled_under_the_cap_exactly_as_the_processor_does(tiny_model, tmp_path, name, cap, size):
    encoder, family = encoder_for(tiny_model(name), max_image_tokens=cap)
    Image.new("RGB", size, "red").save(tmp_path / "photo.jpg")
    [ours] = encoder.answers(replace(EXAMPLE, images=(inspect_image(tmp_path / "photo.jpg"),)), ["x"])
    assert 0 < len(ours.image_slots[0]) <= cap

    family.processor.save_pretrained(tmp_path)  # as it is saved beside the adapter
    turn = {
        "role": "user",
        "content": [{"type": "image", "path": str(tmp_path / "photo.jpg")}, {"type": "text", "text": EXAMPLE.question}],
    }
    stock = (
        type(family.processor)
        .from_pretrained(tmp_path)
        .apply_chat_template([turn], add_generation_prompt=True, tokenize=True)
    )
    assert [ours.tokens[: ours.prompt_length].tolist()] == stock


def test_a_row_that_the_model_cannot_take_is_refused(tiny_model, tmp_path):
    encoder, _ = encoder_for(tiny_model("llama"))
    encoder.check_fit(replace(EXAMPLE, positives=(" answer" * 400,)))  # many bytes, few tokens
    with pytest.raises(UserError, match=r"a trace \(501\) do not fit the model's context of 512"):
        encoder.check_fit(replace(EXAMPLE, positives=("short", "z" * 500)))
    with pytest.raises(UserError, match="the row has images"):
        encoder.check_fit(replace(EXAMPLE, images=(inspect_image(tiny.save_image(tmp_path / "a.png", 8, 8, 0)),)))


@pytest.mark.parametrize("name", tiny.VISION_FAMILIES)
def test_earlier_turns_and_their_images_are_prompted_as_the_processor_does(tiny_model, tmp_path, name):
    encoder, family = encoder_for(tiny_model(name))
    paths = [tiny.save_image(tmp_path / f"{side}.png", side, 56, 0) for side in (56, 112)]
    history = Turn("user", "Look.", 1), Turn("assistant", "Red.")
    images = tuple(map(inspect_image, paths))
    [ours] = encoder.answers(Example("", f"Is {IMAGE_PLACE} too?", "x", (), images, "Hi.", history=history), ["x"])

    def turn(role, *parts):
        typed = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "path": str(p)} for p in parts
        ]
        return {"role": role, "content": typed}

    turns = [turn("system", "Hi."), turn("user", paths[0], "Look."), turn("assistant", "Red.")]
    turns.append(turn("user", "Is ", paths[1], " too?"))
    stock = family.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True)
    assert [ours.tokens[: ours.prompt_length].tolist()] == stock
    assert family.tokenizer.decode(ours.reply).strip().startswith("x<")
