"""A teacher behind an OpenAI-compatible server. The client does the retries, and waits as `Retry-After` asks."""

import asyncio
import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from raft_fast.errors import UserError
from raft_fast.teacher.chat_api import Dialect, messages_of, read_reply
from raft_fast.teacher.completions import Receive, Reply, Request
from raft_fast.teacher.config import SampleConfig

# A server that fails for so many different rows, with no success between, is taken to be broken.
_ROWS_FAILING_AT_FIRST, _ROWS_FAILING_LATER = 3, 20


def _extra_body(text: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(fields := json.loads(text or "{}"), dict):
            return fields
    raise UserError("--extra-body must be a JSON object")


class ServerTeacher:
    def __init__(self, config: SampleConfig, has_answered_before: bool) -> None:
        """`has_answered_before` is about an earlier run: it shows that the model's name is right."""
        self._is_proven = has_answered_before
        self._config, self._dialect, self._extra_body = config, Dialect(), _extra_body(config.extra_body)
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
        options["http_client"] = openai.DefaultAsyncHttpxClient(event_hooks={"response": [self._forbid_vain_retries]})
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

    async def _forbid_vain_retries(self, response: Any) -> None:
        """Some servers answer an unknown model with 500, and OpenAI answers an empty account with 429."""
        is_broke = response.status_code == 429 and b"insufficient_quota" in await response.aread()
        if is_broke or (response.status_code == 500 and not self._is_proven):
            response.headers["x-should-retry"] = "false"

    async def _check_reachable(self, client: openai.AsyncOpenAI) -> None:
        try:
            await client.with_options(max_retries=1, timeout=10).models.with_raw_response.list()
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
        """Also says whether the server refused this row in particular, as it may for its length or content."""
        config = self._config
        messages = await asyncio.to_thread(messages_of, request.prompt, config.max_image_tokens)
        dialect, has_given_way = copy.copy(self._dialect), False
        while True:
            fields = dialect.fields(request.count, config.max_tokens)
            try:
                response = await client.chat.completions.with_raw_response.create(
                    model=config.teacher,
                    messages=messages,
                    temperature=config.temperature,
                    top_p=config.top_p,
                    extra_body=fields | self._extra_body,
                )
            except openai.APIConnectionError as error:
                return Reply(failure=self._without_key(f"{error} Tried {config.retries + 1} times.")), False
            except openai.APIStatusError as error:
                status, complaint = error.status_code, " ".join(self._without_key(error.response.text).split())
                if not (has_given_way := status in (400, 422) and dialect.give_way(fields, complaint)):
                    self._stop_if_hopeless(status, complaint)
                    return Reply(failure=f"HTTP {status}: {complaint[:300]}"), status in (400, 403, 413, 422)
            else:
                if has_given_way:  # only now, since an error may name a field merely by quoting the request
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
