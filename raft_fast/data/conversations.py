"""Conversations, as TRL, ShareGPT, ms-swift, XTuner and OpenAI write them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raft_fast.batch.example import IMAGE_PLACE, Turn
from raft_fast.data.records import Cell, as_list, as_text, is_blank
from raft_fast.errors import UserError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}
_SPEAKERS = _ROLES | {"input": "user", "output": "assistant"}  # the keys of {"human": ..., "assistant": ...}
_IMAGE_PARTS = "image", "image_url", "input_image"
_TEXT_PARTS = "text", "input_text", "output_text"
_THOUGHTS = "reasoning_content", "reasoning", "thinking"  # as a turn's key, or as a part's type
_WEIGHTS = "weight", "loss_weight", "loss", "train"
_MARKER = "<image>"


class Reply(NamedTuple):
    text: str
    thought: str = ""  # if the file keeps it apart

    @property
    def whole(self) -> str:
        return f"<think>\n{self.thought}\n</think>\n\n{self.text}" if self.thought else self.text


@dataclass(frozen=True)
class Message:
    role: str
    texts: tuple[str, ...]  # an image stands between each two
    images: tuple[Any, ...] = ()  # those of them that the message holds itself, and does not leave to the row
    thought: str = field(default="", compare=False)
    is_learned: bool = field(default=True, compare=False)

    def turn(self) -> Turn:
        """Images at either end of the text stand before it; among its words, they keep their places."""
        worded = [text for text in self.texts if text.strip()]
        text = IMAGE_PLACE.join(self.texts) if len(worded) > 1 else "".join(worded)
        text = text.strip() if len(self.texts) > 1 else text
        is_image_alone = len(self.texts) > 1 and not text
        return Turn(self.role, "" if is_image_alone else as_text(f"the {self.role}'s turn", text), len(self.texts) - 1)


def without_image_markers(question: str) -> str:
    """Returns a question for images, in which `<image>` says where they go, as the text of a turn."""
    return Message("user", tuple(question.split(_MARKER))).turn().text


def _first(item: dict[str, Any], *keys: str) -> Any:
    """Parquet gives every object all the keys that any has, as nulls."""
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise UserError("a turn must be an object with 'role' and 'content', or with 'from' and 'value'")
    role = as_text("a turn's role", item.get("role", item.get("from"))).lower()
    if role not in _ROLES or item.get("tool_calls"):
        raise UserError(f"only system, user and assistant turns without tool calls are read, not this {role!r} turn")
    texts = [""]
    images: list[Any] = []
    thought = _first(item, *_THOUGHTS)
    for part in as_list("a turn's content", _first(item, "content", "value", "parts", "text")):
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind in _IMAGE_PARTS:
            texts.append("")
            images += filter(None, (part.get(key) for key in ("image", "image_url", "url", "path", "value")))
        elif kind in _THOUGHTS:
            thought = _first(part, kind, "text", "value")
        elif kind in _TEXT_PARTS:
            text = _first(part, "text", "value") if isinstance(part, dict) else part
            texts[-1] += text if isinstance(text, str) else as_text("a turn's text", text)
        else:
            raise UserError(f"a turn has a part of type {kind!r}; only text and images are read")
    is_learned = str(_first(item, *_WEIGHTS)).lower() not in ("0", "0.0", "false")
    thought = "" if is_blank(thought) else as_text("a turn's thought", thought).strip()
    return Message(_ROLES[role], tuple(texts), tuple(images), thought, is_learned)


def is_conversation(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and ("role" in items[0] or "from" in items[0])


def messages_of(name: str, value: Any) -> list[Message]:
    """Returns the turns of a conversation, or of Alpaca's history, which is pairs of a question and its answer."""
    messages = []
    for item in as_list(name, value):
        if isinstance(item, list) and len(item) == 2:
            messages += [_message({"role": "user", "content": item[0]}), _message({"role": "gpt", "content": item[1]})]
        elif isinstance(item, dict) and not is_conversation([item]) and item.keys() & _SPEAKERS.keys():
            spoken = {_SPEAKERS[key]: text for key, text in item.items() if key in _SPEAKERS and not is_blank(text)}
            roles = (role for role in ("system", "user", "assistant") if role in spoken)
            messages += [_message({"role": role, "content": spoken[role]}) for role in roles]
        else:
            messages.append(_message(item))
    return messages


def up_to_last_learned(messages: list[Message]) -> list[Message]:
    """Leaves off the closing turns of a conversation whose last reply has a weight of 0."""
    if messages[-1].role != "assistant" or messages[-1].is_learned:
        return messages
    learned = [index for index, turn in enumerate(messages) if turn.role == "assistant" and turn.is_learned]
    if not learned:
        raise UserError("every reply is marked as one not to learn")
    return messages[: learned[-1] + 1]


def split_reply(name: str, messages: list[Message]) -> tuple[list[Message], Reply | None]:
    """Returns the turns before the assistant's closing one, and that one if there is one."""
    if not messages or messages[-1].role != "assistant":
        return messages, None
    if len(messages[-1].texts) > 1:
        raise UserError("only the user's turns may hold images")
    return messages[:-1], Reply(as_text(name, messages[-1].texts[0]), messages[-1].thought)


def prompt_turns(messages: list[Message], row_images: list[Any], has_markers: bool) -> tuple[list[Turn], list[Any]]:
    """Returns the turns, and all images in their order.

    In a layout that `has_markers`, a row's images go where `<image>` stands, or else before the first question.
    In a canonical row, `<image>` is text, and images go before the last question.
    """
    images = [image for message in messages for image in message.images]
    if images and row_images:
        raise UserError("images are given both in the turns and beside them")
    images = images or [image for image in row_images if not is_blank(image)]
    if images and has_markers and all(len(message.texts) == 1 for message in messages):
        messages = [replace(m, texts=tuple(m.texts[0].split(_MARKER))) if m.role == "user" else m for m in messages]
    turns = [message.turn() for message in messages]
    if turns[-1].role != "user":
        raise UserError("the conversation must end with the user's question, or with that and one answer")
    if any(turn.role == "system" for turn in turns[1:]):
        raise UserError("there may be one system prompt, and it must come first")
    if any(turn.n_images and turn.role != "user" for turn in turns):
        raise UserError("only the user's turns may hold images")
    n_places = sum(turn.n_images for turn in turns)
    if n_places > len(images) or (has_markers and 0 < n_places < len(images)):
        raise UserError(f"the turns have places for {n_places} images, and the row has {len(images)}")
    taker = [turn.role for turn in turns].index("user") if has_markers else -1
    turns[taker] = turns[taker]._replace(n_images=turns[taker].n_images + len(images) - n_places)
    return turns, images


def turns_in(name: str, value: Any) -> list[Message] | None:
    """None if the value is no conversation. A cell is one only if it plainly spells one."""
    if isinstance(value, Cell) and not value.startswith(('[{"', "[{'", '{"role"', '{"from"', "{'role'", "{'from'")):
        return None
    try:
        items = as_list(name, value)
    except UserError:
        return None
    return messages_of(name, items) if is_conversation(items) else None
