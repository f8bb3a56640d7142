"""A teacher behind an OpenAI-compatible server, with the bodies that such servers really take and give.

The client does the retries, and waits as `Retry-After` asks.
"""

import asyncio
import base64
import copy
import importlib
import io
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai
from pydantic import BaseModel, ValidationError

from raft_fast.batch.example import Example, Turn
from raft_fast.errors import UserError
from raft_fast.images import ImageFile, load_image
from raft_fast.teacher.dialect import Dialect
from raft_fast.teacher.prompts import Completion, Receive, Reply, Request, ServerSettings

_PIXELS_A_TOKEN = 28 * 28
_LARGEST_REPLY_MB = 64
_REACH_SECONDS = 10
# A server that fails for so many different rows, with no success between, is taken to be broken.
_ROWS_FAILING_AT_FIRST, _ROWS_FAILING_LATER = 3, 20


def _data_url(file: ImageFile, max_image_tokens: int) -> str:
    image, content = load_image(file.path), io.BytesIO()
    scale = math.sqrt(max_image_tokens * _PIXELS_A_TOKEN / (image.width * image.height))
    image.thumbnail((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))
    kind = "jpeg" if file.path.suffix.lower() in (".jpg", ".jpeg") else "png"
    image.save(content, kind, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def messages_of(prompt: Example, max_image_tokens: int) -> list[Any]:
    urls = (_data_url(file, max_image_tokens) for file in prompt.images)

    def content(turn: Turn) -> Any:
        parts = (p if "text" in p else {"type": "image_url", "image_url": {"url": next(urls)}} for p in turn.parts())
        return list(parts) if turn.n_images else turn.text

    return [{"role": turn.role, "content": content(turn)} for turn in prompt.turns(prompt.question)]


class _Part(BaseModel):
    text: str = ""
    thinking: "str | list[_Part]" = ""


def _text_of(content: str | list[_Part] | None) -> str:
    return "".join(part.text for part in content) if isinstance(content, list) else content or ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


def _completion(choice: _Choice) -> Completion | None:
    """Returns None for what is the server's mishap, and no sample of the model: that is asked for again."""
    message = choice.message
    in_parts = "".join(_text_of(part.thinking) for part in message.content) if isinstance(message.content, list) else ""
    thought = (message.reasoning_content or message.reasoning or in_parts).strip()
    text = (f"<think>\n{thought}\n</think>\n" if thought else "") + _text_of(message.content).strip()
    if message.refusal or choice.finish_reason == "content_filter":
        return Completion(text, "refused")
    if choice.finish_reason == "length":  # even if empty: a hidden thought may have used up the tokens
        return Completion(text.strip(), "cut_off")
    is_aborted = choice.finish_reason in ("abort", "error", "insufficient_system_resource")
    return Completion(text.strip(), "finished") if text and not is_aborted else None


def read_reply(content: str) -> Reply:
    """Returns the well-formed choices of a response's body, or a failure if it has none."""
    try:
        # Half of a surrogate pair is valid JSON, but could not be saved as UTF-8.
        body = json.loads(json.dumps(json.loads(content), ensure_ascii=False).encode(errors="replace"))
        choices = list(body["choices"])
    except (ValueError, KeyError, TypeError):
        choices = []
    completions = []
    for choice in choices:
        with suppress(ValidationError):
            if completion := _completion(_Choice.model_validate(choice)):
                completions.append(completion)
    if not completions:
        return Reply(failure=f"the reply holds no completion: {' '.join(content.split())[:200]}")
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    asked, written = (usage.get(name) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(completions, asked if isinstance(asked, int) else 0, written if isinstance(written, int) else 0)


def _extra_body(text: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(fields := json.loads(text or "{}"), dict):
            return fields
    raise UserError("--extra-body must be a JSON object")


class _BoundedClient(openai.DefaultAsyncHttpxClient):
    """Bounds the time and size of a whole reply. httpx's time-out is for each read, so a trickle never meets it."""

    def __init__(self, is_retry_useless: Callable[[int, bytes], bool]) -> None:
        super().__init__()
        self._is_retry_useless = is_retry_useless

    async def send(self, request: Any, **options: Any) -> Any:
        # openai retries the errors of the HTTP library that it is built on, which differs between its releases.
        http = importlib.import_module(type(request).__module__.partition(".")[0])
        options["stream"] = True
        seconds, content = request.extensions["timeout"]["read"], bytearray()
        try:
            async with asyncio.timeout(seconds):
                response = await super().send(request, **options)
                async with aclosing(response):
                    async for chunk in response.aiter_bytes():
                        content += chunk
                        if len(content) > _LARGEST_REPLY_MB * 2**20:
                            raise http.ReadError(f"the reply is larger than {_LARGEST_REPLY_MB} MB", request=request)
        except TimeoutError:
            raise http.ReadTimeout(f"no whole reply within {seconds:g} s (--timeout)", request=request) from None
        if self._is_retry_useless(response.status_code, bytes(content)):
            response.headers["x-should-retry"] = "false"
        response.headers.pop("content-encoding", None)  # it is decoded by now
        return http.Response(response.status_code, headers=response.headers, content=bytes(content), request=request)


class ServerTeacher:
    def __init__(self, config: ServerSettings, has_answered_before: bool) -> None:
        """`has_answered_before` is about an earlier run: it shows that the model's name is right."""
        self._is_proven = has_answered_before
        self._config, self._dialect, self._extra_body = config, Dialect(config), _extra_body(config.extra_body)
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("the API key holds characters that a key cannot have")
        try:
            url = urlsplit(config.base_url or "")
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise UserError("--base-url must look like http://localhost:8000/v1") from None
        self._address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"  # with no password, for messages
        self._has_answered, self._failing_rows = False, set[str]()
        self._failed = set[str]()  # in this round

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text  # shorter ones are placeholders

    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        asyncio.run(self._answer(requests, receive))

    def _parts(self, requests: Sequence[Request]) -> Iterator[Request]:
        for request in requests:
            left = request.count
            self._failed.discard(request.key)
            while left and request.key not in self._failed:
                part = replace(request, count=min(left, self._dialect.most_choices))
                left -= part.count
                yield part

    async def _answer(self, requests: Sequence[Request], receive: Receive) -> None:
        config, parts = self._config, self._parts(requests)
        options: dict[str, Any] = {"timeout": config.timeout, "max_retries": config.retries}
        options["http_client"] = _BoundedClient(self._is_retry_useless)
        async with openai.AsyncOpenAI(base_url=config.base_url, api_key=self._key or "none", **options) as client:
            if not self._has_answered:
                await self._check_reachable(client)
            # One request at a time until one works: a bad key or name then costs one call, and the dialect is known.
            while not self._has_answered and (request := next(parts, None)):
                receive(request, await self._reply_to(client, request))

            async def work() -> None:
                for request in parts:
                    receive(request, await self._reply_to(client, request))

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(config.concurrency):
                        workers.create_task(work())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

    def _is_retry_useless(self, status: int, content: bytes) -> bool:
        """Some servers answer an unknown model with 500, and OpenAI answers an empty account with 429."""
        return (status == 429 and b"insufficient_quota" in content) or (status == 500 and not self._is_proven)

    async def _check_reachable(self, client: openai.AsyncOpenAI) -> None:
        try:
            await client.with_options(max_retries=1, timeout=_REACH_SECONDS).models.with_raw_response.list()
        except openai.APIConnectionError as error:
            raise UserError(self._without_key(f"cannot reach {self._address}: {error.__cause__ or error}")) from None
        except openai.APIStatusError:
            pass  # not every server lists its models

    async def _reply_to(self, client: openai.AsyncOpenAI, request: Request) -> Reply:
        reply, is_the_rows_fault = await self._ask(client, request)
        if reply.completions:
            if not self._has_answered and len(reply.completions) == 1 < request.count:
                self._dialect.most_choices = 1  # the server ignores n
            self._has_answered = self._is_proven = True
            self._failing_rows.clear()
            return reply
        self._failed.add(request.key)
        if is_the_rows_fault and self._is_proven:
            return reply
        self._failing_rows.add(request.key)
        if len(self._failing_rows) >= (_ROWS_FAILING_LATER if self._has_answered else _ROWS_FAILING_AT_FIRST):
            count = len(self._failing_rows)
            raise UserError(
                f"{self._address} failed for {count} rows in turn, last {request.prompt.source}: {reply.failure}"
                + ("" if self._is_proven else f"\nDoes it serve {self._config.teacher!r}? Its own log may say more.")
            )
        return reply

    async def _ask(self, client: openai.AsyncOpenAI, request: Request) -> tuple[Reply, bool]:
        """Returns the reply, and whether the server refused this row in particular, as for its length or content."""
        config = self._config
        messages = await asyncio.to_thread(messages_of, request.prompt, config.max_image_tokens)
        dialect, has_dropped = copy.copy(self._dialect), False
        while True:
            fields = dialect.fields(request.count)
            try:
                response = await client.chat.completions.with_raw_response.create(
                    model=config.teacher, messages=messages, extra_body=fields | self._extra_body
                )
            except openai.APIConnectionError as error:
                cause = str(error.__cause__ or "") or error.message.rstrip(".")
                return Reply(failure=self._without_key(f"{cause}; tried {config.retries + 1} times")), False
            except openai.APIStatusError as error:
                status, complaint = error.status_code, " ".join(self._without_key(error.response.text).split())
                if not (has_dropped := status in (400, 422) and dialect.drop_refused_field(fields, complaint)):
                    self._stop_if_hopeless(status, complaint)
                    return Reply(failure=f"HTTP {status}: {complaint[:300]}"), status in (400, 403, 413, 422)
            else:
                if has_dropped:  # only now, since an error may name a field merely by quoting the request
                    self._dialect = dialect
                return read_reply(self._without_key(response.text)), False

    def _stop_if_hopeless(self, status: int, complaint: str) -> None:
        config = self._config
        if status == 401:  # its text may quote part of the key
            problem = "was refused" if self._key else "is needed, and the variable is not set"
            raise UserError(f"{self._address}: the API key, from the variable that --api-key-env names, {problem}")
        is_suspect = not self._is_proven and (status == 403 or (status in (400, 422) and config.teacher in complaint))
        if status in (402, 404, 405) or is_suspect or "insufficient_quota" in complaint:
            raise UserError(
                f"{self._address} refused the model {config.teacher!r} with HTTP {status}: {complaint[:300]}\n"
                "Check --teacher, --base-url (it usually ends in /v1) and the key's account."
            )
