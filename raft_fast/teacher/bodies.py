"""The JSON bodies that OpenAI-compatible servers take and give: prompts into messages, and responses into replies."""

import base64
import io
import json
import math
from collections.abc import Callable
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from pydantic import BaseModel, ValidationError

from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile, load_image, open_image
from raft_fast.teacher.prompts import Completion, Reply

ImageUrl = Callable[[ImageFile], str]

_PIXELS_A_TOKEN = 28 * 28
_ABORTED = "abort", "error", "insufficient_system_resource"


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _encode(image: Image.Image, kind: str) -> str:
    image.info.clear()  # metadata may be private, and a colour profile would change the pixels on some servers
    content = io.BytesIO()
    image.save(content, kind, quality=95)
    return _data_url(content.getvalue(), kind)


def size_within(file: ImageFile, max_image_tokens: int) -> tuple[int, int]:
    """Returns the image's width and height, scaled down to so many squares of 28 x 28 pixels."""
    scale = min(1.0, math.sqrt(max_image_tokens * _PIXELS_A_TOKEN / (file.width * file.height)))
    return max(1, int(file.width * scale)), max(1, int(file.height * scale))


def compact_image_url(file: ImageFile, max_image_tokens: int) -> str:
    """Returns the image within that size. A JPEG is compressed again."""
    image = load_image(file.path)
    image.thumbnail(size_within(file, max_image_tokens))
    is_jpeg = file.path.suffix.lower() in (".jpg", ".jpeg")
    return _encode(image, "jpeg" if is_jpeg else "png")


def _is_bare_jpeg(file: ImageFile) -> bool:
    """Returns whether it is an RGB JPEG with no metadata, such as a GPS position, beside its JFIF header."""
    with open_image(file.path) as image:
        if not isinstance(image, JpegImageFile) or image.mode != "RGB":
            return False
        return all(marker == "APP0" for marker, _ in image.applist)


def exact_image_url(file: ImageFile, size: tuple[int, int]) -> str:
    """Returns the pixels that a local model would be given, at this width and height: the file itself, or a PNG."""
    image = load_image(file.path)
    if image.size == size and _is_bare_jpeg(file):
        return _data_url(file.path.read_bytes(), "jpeg")
    return _encode(image.resize(size, Image.Resampling.BICUBIC), "png")


def messages_of(prompt: Example, image_url: ImageUrl) -> list[dict[str, Any]]:
    """Returns the `messages` of a request: the system prompt, the earlier turns, and the question with its choices."""
    images = iter(prompt.images)
    messages: list[dict[str, Any]] = []
    for turn in prompt.turns(prompt.question_with_choices):
        if not turn.n_images:
            messages.append({"role": turn.role, "content": turn.text})
            continue
        parts: list[dict[str, Any]] = []
        for part in turn.parts():
            if "text" in part:
                parts.append(part)
            else:
                parts.append({"type": "image_url", "image_url": {"url": image_url(next(images))}})
        messages.append({"role": turn.role, "content": parts})
    return messages


class _Part(BaseModel):
    text: str = ""
    thinking: "str | list[_Part]" = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    error: Any = None


def _text_of(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text for part in content)
    return content or ""


def _whole_text(message: _Message, is_cut_off: bool) -> str:
    """Returns the content, after any thought that the server returned apart, which is put back in its tags."""
    thought = message.reasoning_content or message.reasoning or ""
    if not thought and isinstance(message.content, list):
        thought = "".join(_text_of(part.thinking) for part in message.content)
    text = _text_of(message.content).strip()
    if not thought.strip():
        return text
    if is_cut_off and not text:  # the thought never ended, so it holds no answer
        return f"<think>\n{thought.strip()}"
    return f"<think>\n{thought.strip()}\n</think>\n{text}".strip()


def _completion(fields: Any, keep_empty: bool) -> Completion | None:
    """Returns None for a choice that is the server's failure, and no output of the model."""
    try:
        choice = _Choice.model_validate(fields)
    except ValidationError:
        return None
    if choice.error or choice.finish_reason in _ABORTED:
        return None
    text = _whole_text(choice.message, choice.finish_reason == "length")
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return Completion(text, "refused")
    if choice.finish_reason == "length":  # even if empty: a hidden thought may have used up the tokens
        return Completion(text, "cut_off")
    if text or (keep_empty and choice.finish_reason):
        return Completion(text, "finished")
    return None


def _parse(content: str) -> dict[str, Any]:
    """Returns the JSON object, or an empty one for anything else."""
    try:
        body = json.loads(content)
        # Half of a surrogate pair is valid JSON, but could not be saved as UTF-8.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    if isinstance(body, list) and len(body) == 1:  # Gemini wraps its errors so
        body = body[0]
    return body if isinstance(body, dict) else {}


def _choices(body: dict[str, Any]) -> list[Any]:
    choices = body.get("choices")
    return choices if isinstance(choices, list) else []


def _token_count(body: dict[str, Any], name: str) -> int:
    usage = body.get("usage")
    if isinstance(usage, dict) and isinstance(usage.get(name), int):
        return usage[name]
    return 0


def read_reply(content: str, keep_empty: bool) -> Reply:
    """Returns the well-formed choices of a response's body, or a failure if it has none."""
    body = _parse(content)
    completions = []
    for fields in _choices(body):
        completion = _completion(fields, keep_empty)
        if completion is not None:
            completions.append(completion)
    if not completions:
        return Reply(failure=f"the reply holds no completion: {' '.join(content.split())[:200]}")
    return Reply(completions, _token_count(body, "prompt_tokens"), _token_count(body, "completion_tokens"))


def _error_in(body: dict[str, Any]) -> Any:
    """Returns the error that a body holds in place of completions, or None."""
    choices = _choices(body)
    if any(_completion(fields, keep_empty=False) for fields in choices):
        return None
    if body.get("object") == "error":  # vLLM and SGLang
        return body
    if body.get("error"):
        return body["error"]
    for fields in choices:
        if isinstance(fields, dict) and (fields.get("error") or fields.get("finish_reason") == "error"):
            return fields.get("error") or "error"
    return None


def status_in_body(content: str) -> int:
    """Returns the real status of a response that came as HTTP 200.

    A gateway sends its headers before the model has answered, and can then report an error only in the body.
    An error that names no status counts as 502, a failure behind the gateway.
    """
    error = _error_in(_parse(content))
    if error is None:
        return 200
    if isinstance(error, dict):
        for name in ("code", "status", "status_code"):
            code = str(error.get(name))
            if len(code) == 3 and code.isdecimal() and 400 <= int(code) < 600:
                return int(code)
    return 502
