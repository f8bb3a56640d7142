import datetime

import pytest
import transformers

from raft_fast.batch.chat import ChatFormat, template_kwargs
from raft_fast.batch.example import Example, Turn
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.errors import UserError
from raft_fast.families import load_family
from reference import tiny

MARKS = ["<|channel|>", "<|message|>", "<|end|>"]
TRACE = "<think>\nIt is red.\n</think>\n<answer>red</answer>"
ASKED = "<|im_start|>user\nWhy?<|im_end|><|im_start|>assistant\n"


def template(in_prompt="", in_reply="", first=""):
    """ChatML, with more Jinja at the end of the generation prompt, at the start of a reply, and at the very start."""
    turns = "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}REPLY{% endif %}"
    turns += "{{ m.content }}<|im_end|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}PROMPT{% endif %}\n"
    return first + turns.replace("REPLY", in_reply) + prompt.replace("PROMPT", in_prompt)


ALWAYS_OPEN = template("{{ '<think>\\n' }}")
SWITCHED = template("{{ '<think></think>' if enable_thinking is false else '<think>' }}", "<think></think>")
CHANNELS = template(in_reply="<|channel|>final<|message|>")
DATED = template(first="{% set style = '%-d %B' %}{{ strftime_now(style) + strftime_now(' %Y (%a) %H:%M') }}")
NO_SYSTEM = template().replace("in messages", "in messages if m.role != 'system'")


def chat_for(source, specials=MARKS, **options):
    words = tiny.tokenizer(specials, source)
    return ChatFormat(words, options=TemplateOptions(**options)), words


def shown(source, reply, is_trace=False, specials=MARKS, **options):
    """The sequence from the assistant's turn on, with a bar before the scored tokens."""
    chat, words = chat_for(source, specials, **options)
    prompt = chat.prompt([Turn("user", "Why?")], is_trace)
    return prompt.removeprefix(ASKED) + "|" + words.decode(chat.reply_tokens(prompt, reply, is_trace))


@pytest.mark.parametrize(
    ("source", "answer", "trace"),
    [
        (template(), "|red", f"|{TRACE}"),
        (ALWAYS_OPEN, "<think>\n\n</think>\n\n|red", "<think>\n|It is red.\n</think>\n\n<answer>red</answer>"),
        (SWITCHED, "<think></think>|red", "<think>|It is red.</think><answer>red</answer>"),
        (template("[THINK]"), "[THINK][/THINK]|red", "[THINK]|It is red.[/THINK]<answer>red</answer>"),
        (
            template(in_reply="<think></think>"),
            "|<think></think>red",
            "|<think>It is red.</think><answer>red</answer>",
        ),
        (CHANNELS, "|<|channel|>final<|message|>red", f"|<|channel|>final<|message|>{TRACE}"),
        (
            "{% set enable_thinking = true %}" + SWITCHED,
            "<think></think>|red",
            "<think>|It is red.</think><answer>red</answer>",
        ),
    ],
)
def test_a_reply_stands_where_the_template_puts_it(source, answer, trace):
    assert shown(source, "red") == answer + "<|im_end|>"
    assert shown(source, TRACE, is_trace=True) == trace + "<|im_end|>"


@pytest.mark.parametrize(
    ("trace", "written"),
    [
        ("It is red. So red.", "\n</think>\n\nIt is red. So red."),
        ("It is red.</think>red", "It is red.\n</think>\n\nred"),
        ("Sure. <think>It is red.</think> red", "Sure. It is red.\n</think>\n\nred"),
        ("<think>It is red. <answer>red</answer>", "It is red.\n</think>\n\n<answer>red</answer>"),
        ("<Thinking>It is red.</Thinking>red", "It is red.\n</think>\n\nred"),
        ("<think>End with </think>, then say.</think>red", "End with </think>, then say.\n</think>\n\nred"),
    ],
)
def test_no_part_of_a_trace_is_lost(trace, written):
    assert shown(ALWAYS_OPEN, trace, is_trace=True) == f"<think>\n|{written}<|im_end|>"


def test_only_the_marks_around_a_thought_become_special_tokens():
    chat, words = chat_for(ALWAYS_OPEN, ["<think>", "</think>"])
    prompt = chat.prompt([Turn("user", "Why <think>?")], is_trace=True)
    tokens = chat.reply_tokens(prompt, "<think>Not </think> or <|im_end|>.</think>red<think>", is_trace=True)
    special = [token for token in chat.tokenize(prompt) + tokens if token in words.added_tokens_decoder]
    assert words.decode(special) == "<|im_start|><|im_end|><|im_start|><think></think><|im_end|>"
    assert chat.read(tokens[:-1], is_trace=True) == "<think>\nNot </think> or <|im_end|>.\n</think>\nred<think>"


ANALYSIS = "<|channel|>analysis<|message|>It is red."
FINAL = "<|end|><|im_start|>assistant<|channel|>final<|message|>red"


@pytest.mark.parametrize(
    ("source", "is_trace", "generated", "read"),
    [
        (ALWAYS_OPEN, False, "red", "red"),
        (ALWAYS_OPEN, True, "It is red.\n</think>\n\nred", "<think>\nIt is red.\n</think>\nred"),
        (ALWAYS_OPEN, True, "The answer is red, or", "<think>\nThe answer is red, or"),
        (CHANNELS, False, "<|channel|>final<|message|>red", "red"),
        (CHANNELS, False, ANALYSIS + FINAL, "<think>\nIt is red.\n</think>\nred"),
        (CHANNELS, False, ANALYSIS, "<think>\nIt is red."),
        (CHANNELS, False, "red", "red"),
        (template(), True, "<think>It is red.</think>red", "<think>\nIt is red.\n</think>\nred"),
        (template(), True, "<think>It is red.", "<think>\nIt is red."),
        (template(), False, "<|message|>red<|end|> door", "red door"),
    ],
)
def test_a_generated_reply_is_read_as_plain_text(source, is_trace, generated, read):
    chat, words = chat_for(source, [*MARKS, "<think>", "</think>"])
    assert chat.read(words.encode(generated), is_trace) == read


def test_a_format_says_whether_a_direct_answer_may_follow_a_thought():
    sources = template(), ALWAYS_OPEN, SWITCHED, CHANNELS
    assert [chat_for(source)[0].may_think for source in sources] == [False, False, False, True]


def test_the_date_is_fixed_once():
    assert shown(DATED, "red", date="2024-03-05").startswith("5 March 2024 (Tue) 00:00<|im_start|>")
    assert chat_for(DATED)[0].options.date == datetime.date.today().isoformat()
    assert chat_for(template())[0].options.date is None


# These are the texts that the releases before task.json gave.
@pytest.mark.parametrize(
    ("source", "prompt_end"),
    [(ALWAYS_OPEN, "<think>\n"), (SWITCHED, "<think>"), (CHANNELS, ""), (NO_SYSTEM, "")],
)
def test_an_older_adapter_keeps_its_replies_straight_after_the_prompt(source, prompt_end):
    assert shown(source, "red", framing="prompt") == f"{prompt_end}|red<|im_end|>"
    assert shown(source, TRACE, is_trace=True, framing="prompt") == f"{prompt_end}|{TRACE}<|im_end|>"
    chat, words = chat_for(source, framing="prompt")
    assert chat.template == source
    assert ("Be brief." in chat.prompt([Turn("system", "Be brief."), Turn("user", "Why?")])) == (source != NO_SYSTEM)
    assert chat.read(words.encode(ANALYSIS)) == "analysisIt is red."


def test_a_system_prompt_that_the_template_would_drop_is_refused():
    chat, _ = chat_for(NO_SYSTEM)
    assert chat.prompt([Turn("user", "Why?")]) == ASKED
    with pytest.raises(UserError, match="has no system role"):
        chat.prompt([Turn("system", "Be brief."), Turn("user", "Why?")])


def test_a_row_that_turns_thinking_on_by_itself_is_refused():
    chat, _ = chat_for(SWITCHED.replace("is false", "is false and '/think' not in messages[0].content"))
    with pytest.raises(UserError, match="remove any command such as /think"):
        chat.prompt([Turn("user", "Why? /think")])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (template("<|begin_of_thought|>"), "does not show how one is closed"),
        ("{{ 'Hello' }}", "leaves the question out"),
        ({"rag": template(), "tools": template()}, "rag, tools, but no default"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(source, cause):
    with pytest.raises(UserError, match=cause):
        chat_for(source)


def test_a_vision_template_may_want_strings_from_the_system_and_the_assistant(tiny_model):
    family = load_family(str(tiny_model("qwen2_5_vl")[0]), 64)
    family.use_chat_template(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content | map(attribute='text') | join }}"
        "{% else %}{{ '(' + m.content + ')' + eos_token }}{% endif %}{% endfor %}"
    )
    example = Example("x", "Why?", "red", system="Be brief.", history=(Turn("user", "Hi."), Turn("assistant", "Yes?")))
    [sequence] = SequenceEncoder(family, Task()).answers(example, ["red"])
    assert family.tokenizer.decode(sequence.tokens) == "(Be brief.)<|im_end|>Hi.(Yes?)<|im_end|>Why?(red)<|im_end|>"


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl"])
@pytest.mark.parametrize("source", [ALWAYS_OPEN, SWITCHED, DATED], ids=["always open", "switched", "dated"])
def test_what_is_saved_renders_the_trained_prompts(tiny_model, tmp_path, name, source):
    family = load_family(str(tiny_model(name)[0]), 64)
    family.use_chat_template(source.replace("m.content", "m.content if m.content is string else m.content[0].text"))
    encoder = SequenceEncoder(family, Task(template=TemplateOptions(date="2024-03-05")))
    encoder.save(tmp_path)
    encoder.task.save(tmp_path)

    saved = (transformers.AutoProcessor if family.processor else transformers.AutoTokenizer).from_pretrained(tmp_path)
    request = {"conversation": [{"role": "user", "content": "Why?"}], "add_generation_prompt": True, "tokenize": False}
    task = Task.load(tmp_path)
    for is_trace, options in [(False, {}), (False, template_kwargs(task)), (True, template_kwargs(task, True))]:
        trained = encoder.prompt(Example("x", "Why?", "red"), is_trace)
        assert saved.apply_chat_template(**request, **options) == family.tokenizer.decode(trained.tokens)


def test_qwen3s_own_tokenizer_gives_the_tokens_of_its_template(real_inputs):
    words = transformers.AutoTokenizer.from_pretrained(real_inputs / "qwen3_tokenizer")
    chat = ChatFormat(words)
    for reply, is_trace in [("red", False), (TRACE, True)]:
        messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": reply}]
        prompt = chat.prompt([Turn("user", "Why?")], is_trace)
        tokens = chat.tokenize(prompt) + chat.reply_tokens(prompt, reply, is_trace)
        assert tokens == words.apply_chat_template(messages)["input_ids"][:-1]  # a newline follows the stop token


def test_a_token_never_merges_across_the_end_of_the_prompt():
    turns = "{% for m in messages %}{{ 'Q: ' if m.role == 'user' else 'A: ' }}{{ m.content }}<|im_end|>{% endfor %}"
    chat, words = chat_for(turns + "{{ 'A: ' if add_generation_prompt }}")
    prompt = chat.prompt([Turn("user", "Where?")])
    assert words.tokenize(prompt + "food court")[-2:] == ["Ġfood", "Ġcourt"]
    assert words.decode(chat.tokenize(prompt)) == "Q: Where?<|im_end|>A: "
    assert words.decode(chat.reply_tokens(prompt, "food court")) == "food court<|im_end|>"


def test_a_model_without_a_template_gets_a_plain_one():
    chat, words = chat_for(None)
    prompt = chat.prompt([Turn("user", "Where?")])
    tokens = chat.tokenize(prompt) + chat.reply_tokens(prompt, "food court")
    assert tokens == words.encode("Question: Where?\nAnswer: food court<|im_end|>")
