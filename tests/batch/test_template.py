"""Every real chat template that TRL ships, against transformers' own rendering of it."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import UndefinedError

from raft_fast.batch.chat import ChatFormat
from raft_fast.batch.example import Turn
from raft_fast.errors import UserError
from reference import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem}
SPECIAL_TOKEN = r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK)\]|</s>"

QUESTION, ANSWER, THOUGHT, EOS = "Which bird sings at night?", "nightingale", "Owls only hoot.", "<eos>"
OFF = {"enable_thinking": False, "thinking": False}
ON = {"enable_thinking": True, "thinking": True}


def rendered(words, template, reply=None, **options):
    """The prompt, or with a reply the conversation. Some templates take only a list of parts as content."""
    messages = [{"role": "user", "content": QUESTION}]
    if reply:
        messages.append({"role": "assistant"} | reply)
    options |= {"chat_template": template, "tokenize": False, "add_generation_prompt": not reply}
    with suppress(UndefinedError):
        text = words.apply_chat_template(messages, **options)
        if QUESTION in text:
            return text
    for message in messages:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return words.apply_chat_template(messages, **options)


def trained(words, chat, reply, is_trace):
    """Returns the prompt, the whole text up to an added end-of-sequence token, and the reply as it is read back."""
    prompt = chat.prompt([Turn("user", QUESTION)], is_trace)
    tokens = chat.reply_tokens(prompt, reply, is_trace)
    assert tokens.index(chat.stop_token) == len(tokens) - 1
    return prompt, (prompt + words.decode(tokens)).removesuffix(EOS), chat.read(tokens[:-1], is_trace)


def test_there_are_templates_to_try():
    assert len(TEMPLATES) >= 100


@pytest.mark.parametrize("name", TEMPLATES)
def test_training_follows_the_template(name):
    template = TEMPLATES[name]
    specials = sorted(set(re.findall(SPECIAL_TOKEN, template)))
    words = tiny.tokenizer([*specials, "<bos>", EOS], template, bos_token="<bos>")
    words.eos_token = EOS
    chat = ChatFormat(words)

    prompt, text, read = trained(words, chat, ANSWER, is_trace=False)
    conversation = rendered(words, template, {"content": ANSWER}, **OFF)
    stock_prompt = rendered(words, template, **OFF)
    assert read == ANSWER
    assert rendered(words, chat.template) == prompt  # as a server renders the saved template
    if conversation.startswith(stock_prompt):
        assert conversation.startswith(text)
    else:  # its prompt holds a thought that its conversations lack
        added, _, end = text.removeprefix(stock_prompt).partition(ANSWER)
        assert added.strip() == ("</think>" if stock_prompt.rstrip().endswith("<think>") else "")
        assert conversation.partition(ANSWER)[2].startswith(end)

    prompt, text, read = trained(words, chat, f"<think>\n{THOUGHT}\n</think>\n{ANSWER}", is_trace=True)
    conversation = rendered(
        words, template, {"content": ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT}, **ON
    )
    assert read == f"<think>\n{THOUGHT}\n</think>\n{ANSWER}"
    assert prompt == rendered(words, template, **ON)
    if THOUGHT in conversation:
        assert conversation.startswith(text)
    else:
        opening, thought, closing = text.partition(QUESTION)[2].partition(THOUGHT)
        assert thought and ANSWER in closing
        assert len(re.findall("think|thought", opening)) == opening.count("<think>") + opening.count(">thought") == 1
        assert closing.count("</think>") + closing.count("<channel|>") == 1

    earlier = [Turn("user", "Which bird hoots?"), Turn("assistant", "owl")]
    assert "owl" in chat.prompt([*earlier, Turn("user", QUESTION)])
    with_system = [Turn("system", "Be brief."), *earlier, Turn("user", QUESTION)]
    try:
        assert "Be brief." in chat.prompt(with_system, is_trace=True)
    except UserError as error:
        assert "no system role" in str(error) and "raise_exception" in template

    words.chat_template = chat.template
    again = ChatFormat(words, options=chat.options)
    assert (again.template, again.options) == (chat.template, chat.options)
    assert trained(words, again, read, is_trace=True) == (prompt, text, read)
