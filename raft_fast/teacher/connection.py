"""Sends one request to an OpenAI-compatible server, and tries again after a passing error.

The retries are ours: openai's give up on a `Retry-After` over two minutes, and see no error under HTTP 200.
"""

import email.utils
import importlib
import json
import logging
import os
import random
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

import anyio
import openai
from tqdm import tqdm

from raft_fast.errors import UserError
from raft_fast.teacher.bodies import status_in_body
from raft_fast.teacher.prompts import ConnectionSettings

logger = logging.getLogger(__name__)

_LARGEST_REPLY_MB = 64
_REACH_SECONDS = 10
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 8
_NOTICEABLE_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 24 * 3600
_PASSING_STATUSES = 408, 409, 425, 429, 498, 499  # and all from 500 on
_PASSING_WITH_RETRY_AFTER = 402, 403, 413, 423, 424  # as when credit is held by the requests under way
_SHORTEST_KEY = 8  # shorter ones are placeholders


@dataclass(frozen=True)
class Response:
    status: int | None  # None if no whole response came
    text: str  # the body, or else the cause; never with the API key
    wait: float | None = None  # the seconds that the server asks to wait
    has_retry_after: bool = False


def extra_fields(extra_body: str | None) -> dict[str, Any]:
    """Returns the fields of --extra-body."""
    with suppress(ValueError):
        fields = json.loads(extra_body or "{}")
        if isinstance(fields, dict):
            return fields
    raise UserError("--extra-body must be a JSON object")


def _parse_url(base_url: str | None) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(base_url or "")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            # Azure's portal shows the whole endpoint.
            return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"), fragment="")
    raise UserError("--base-url must look like http://localhost:8000/v1")


def public_address(base_url: str | None) -> str:
    """Returns the URL without its password and query, for messages and files."""
    url = _parse_url(base_url)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _seconds_to_wait(headers: Any) -> float | None:
    """Reads `Retry-After`, as seconds or as a date, and Azure's and OpenAI's finer `Retry-After-Ms`."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) * unit
            if seconds >= 0:
                return seconds
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_tz(headers.get("retry-after", ""))
        if date:
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    return None


class _BoundedClient(openai.DefaultAsyncHttpxClient):
    """Bounds the time and size of a whole reply. httpx's time-out is for each read, so a trickle never meets it."""

    async def send(self, request: Any, **options: Any) -> Any:
        # openai catches the errors of the HTTP library that it is built on, which differs between its releases.
        http = importlib.import_module(type(request).__module__.partition(".")[0])
        options["stream"] = True
        seconds = request.extensions["timeout"]["read"]
        content = bytearray()
        try:
            with anyio.fail_after(seconds):
                response = await super().send(request, **options)
                async with aclosing(response):
                    async for chunk in response.aiter_bytes():
                        content += chunk
                        if len(content) > _LARGEST_REPLY_MB * 2**20:
                            raise http.ReadError(f"the reply is larger than {_LARGEST_REPLY_MB} MB", request=request)
        except TimeoutError:
            raise http.ReadTimeout(f"no whole reply within {seconds:g} s (--timeout)", request=request) from None
        response.headers.pop("content-encoding", None)  # it is decoded by now
        return http.Response(response.status_code, headers=response.headers, content=bytes(content), request=request)


class Connection:
    def __init__(self, config: ConnectionSettings) -> None:
        self._config = config
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("the API key holds characters that a key cannot have")
        self._url = _parse_url(config.base_url)
        self._announced_until = 0.0
        self.address = public_address(config.base_url)
        self.has_key = bool(self._key)

    def new_client(self) -> openai.AsyncOpenAI:
        """Returns a client for the other methods. It belongs to the event loop that first uses it."""
        query = dict(parse_qsl(self._url.query, keep_blank_values=True))
        headers = {}
        if "api-version" in query and self._key:
            headers["api-key"] = self._key  # Azure's name for it
        return openai.AsyncOpenAI(
            base_url=self._url._replace(query="").geturl(),
            api_key=self._key or "none",
            default_query=query,
            default_headers=headers,
            timeout=self._config.timeout,
            max_retries=0,
            # On a redirect to another host httpx removes the Authorization header, but would pass Azure's on.
            http_client=_BoundedClient(follow_redirects="api-key" not in headers),
        )

    def _without_key(self, text: str) -> str:
        if len(self._key) < _SHORTEST_KEY:
            return text
        return text.replace(self._key, "[key]")

    async def check_reachable(self, client: openai.AsyncOpenAI) -> None:
        try:
            await client.with_options(max_retries=1, timeout=_REACH_SECONDS).models.with_raw_response.list()
        except openai.APIConnectionError as error:
            raise UserError(self._without_key(f"cannot reach {self.address}: {error.__cause__ or error}")) from None
        except openai.APIStatusError:
            pass  # not every server lists its models

    async def post(self, client: openai.AsyncOpenAI, body: dict[str, Any], is_model_known: bool) -> Response:
        """Asks for a chat completion. Returns the first response that is no passing error, or else the last.

        `is_model_known` says that this model has answered before. Some servers answer an unknown one with 500.
        """
        backoff = _FIRST_WAIT_SECONDS
        response = await self._post_once(client, body)
        for _ in range(self._config.retries):
            if not _is_passing(response, is_model_known):
                break
            await self._wait(response, backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
            response = await self._post_once(client, body)
        return response

    async def _post_once(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Response:
        try:
            raw = await client.chat.completions.with_raw_response.create(
                model=body["model"], messages=body["messages"], extra_body=body
            )
            response = raw.http_response
            status = status_in_body(response.text)
        except openai.APIStatusError as error:
            response = error.response
            status = error.status_code
        except openai.APIConnectionError as error:
            cause = str(error.__cause__ or "") or error.message.rstrip(".")
            return Response(None, self._without_key(cause))
        if status == 500 and response.is_success:
            status = 502  # the gateway has taken the request, so it knows the model
        headers = response.headers
        return Response(status, self._without_key(response.text), _seconds_to_wait(headers), "retry-after" in headers)

    async def _wait(self, response: Response, backoff: float) -> None:
        # The jitter keeps concurrent requests from coming back all at once.
        seconds = response.wait or backoff * random.uniform(0.75, 1)
        if seconds > _LONGEST_WAIT_SECONDS:
            raise UserError(f"{self.address} asks to wait more than a day (HTTP {response.status}); try again then")
        now = time.monotonic()
        if seconds >= _NOTICEABLE_WAIT_SECONDS and now >= self._announced_until:
            self._announced_until = now + seconds
            with tqdm.external_write_mode():
                logger.info("%s answered HTTP %s; waiting %.0f s, as it asks", self.address, response.status, seconds)
        await anyio.sleep(seconds)


def _is_passing(response: Response, is_model_known: bool) -> bool:
    """Whether the same request may work later."""
    status = response.status
    if status is None:
        return True
    if status in _PASSING_WITH_RETRY_AFTER:
        return response.has_retry_after
    if status == 429 and "insufficient_quota" in response.text:  # OpenAI's answer to an empty account
        return response.has_retry_after
    if status == 500:
        return is_model_known or response.has_retry_after
    return status in _PASSING_STATUSES or status > 500
