"""Sends one request to an OpenAI-compatible server, and retries it after a temporary error.

The openai package is not used: it gives up on a `Retry-After` of over two minutes, misses errors that come under
HTTP 200, and limits neither the duration nor the size of a reply.
"""

import email.utils
import ipaddress
import json
import logging
import os
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, parse_qs, urlsplit

import anyio
import httpx2
from tqdm import tqdm

from raft_fast.errors import UserError
from raft_fast.teacher.bodies import read_reply, status_in_body
from raft_fast.teacher.prompts import ConnectionSettings

logger = logging.getLogger(__name__)

_LARGEST_REPLY_MB = 64
_REACH_SECONDS = 10
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 8
_NOTICEABLE_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 24 * 3600
_RETRYABLE_STATUSES = 408, 409, 425, 429, 498, 499  # and all from 500 on
_RETRYABLE_WITH_RETRY_AFTER = 402, 403, 413, 423, 424  # as when credit is held by the requests under way
_USUAL_VARIABLE = "OPENAI_API_KEY"
_SHORTEST_KEY = 8  # shorter ones are placeholders
_ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


@dataclass(frozen=True)
class Response:
    status: int | None  # None if no whole response came
    text: str  # the body, or else the cause; never with the API key
    wait: float | None = None  # the seconds that the server asks to wait
    has_retry_after: bool = False
    has_timed_out: bool = False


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


def _is_this_machine(host: str | None) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host or "")
        return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address
    return host == "localhost"


def _seconds_to_wait(headers: httpx2.Headers) -> float | None:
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


async def _read_body(response: httpx2.Response) -> str:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _LARGEST_REPLY_MB * 2**20:
            raise httpx2.ReadError(f"the reply is larger than {_LARGEST_REPLY_MB} MB")
    return content.decode(response.encoding or "utf-8", errors="replace")


class Connection:
    def __init__(self, config: ConnectionSettings) -> None:
        self._config = config
        self._url = _parse_url(config.base_url)
        self._is_local_http = self._url.scheme == "http" and _is_this_machine(self._url.hostname)
        self._variable = config.api_key_env or _USUAL_VARIABLE
        # A key that merely stands in the environment must not cross the network unencrypted.
        self._may_send_key = bool(config.api_key_env) or self._url.scheme == "https" or self._is_local_http
        self._key = os.environ.get(self._variable, "").strip() if self._may_send_key else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("the API key holds characters that a key cannot have")
        self._announced_until = 0.0
        self.address = public_address(config.base_url)

    def key_problem(self) -> str:
        """Returns what to say when the server answers 401."""
        if not self._may_send_key:
            return (
                "an API key is needed, and over plain HTTP to another machine it is sent only if you name its "
                f"variable: --api-key-env {self._variable}"
            )
        source = "the variable that --api-key-env names"  # not quoted, since some give the key itself there
        if not self._config.api_key_env:
            source = self._variable
        problem = "was refused" if self._key else "is needed, and the variable is not set"
        return f"the API key, from {source}, {problem}"

    def new_client(self) -> httpx2.AsyncClient:
        """Returns a client for the other methods. It belongs to the event loop that first uses it."""
        headers = {"Authorization": f"Bearer {self._key or 'none'}", "Accept": "application/json"}
        for variable, header in _ACCOUNT_HEADERS.items():
            if self._may_send_key and os.environ.get(variable):
                headers[header] = os.environ[variable]
        if self._key and "api-version" in parse_qs(self._url.query):
            headers["api-key"] = self._key  # Azure's name for it
        return httpx2.AsyncClient(
            base_url=self._url._replace(query="").geturl(),
            params=self._url.query,
            headers=headers,
            timeout=None,  # it would apply to each read, so a trickle would never reach it; see `_send`
            limits=httpx2.Limits(max_connections=None),
            # On a redirect to another host httpx removes the Authorization header, but would pass Azure's on.
            follow_redirects="api-key" not in headers,
            trust_env=not self._is_local_http,  # HTTP_PROXY would take the request, and the key, to another machine
        )

    def _without_key(self, text: str) -> str:
        if len(self._key) < _SHORTEST_KEY:
            return text
        return text.replace(self._key, "[key]")

    async def _send(self, client: httpx2.AsyncClient, path: str, body: Any, seconds: float) -> Response:
        """Makes one request: a POST, or without a body a GET. The whole reply must arrive within `seconds`."""
        try:
            with anyio.fail_after(seconds):
                async with client.stream("POST" if body else "GET", path, json=body) as response:
                    text = await _read_body(response)
        except TimeoutError:
            flag = " (--timeout)" if body else ""
            return Response(None, f"no whole reply within {seconds:g} s{flag}", has_timed_out=True)
        except (httpx2.HTTPError, OSError) as error:
            return Response(None, self._without_key(str(error) or type(error).__name__))
        status = status_in_body(text) if response.is_success else response.status_code
        if status == 500 and response.is_success:
            status = 502  # the gateway has taken the request, so it knows the model
        if status != 200 or not read_reply(text, keep_empty=True).completions:
            text = self._without_key(text)  # an error may quote the key; a model's own words stay as they are
        headers = response.headers
        return Response(status, text, _seconds_to_wait(headers), "retry-after" in headers)

    async def check_reachable(self, client: httpx2.AsyncClient) -> None:
        """Raises a UserError unless the server responds in two tries. Any status will do: not all list their models."""
        for _ in range(2):
            response = await self._send(client, "models", None, _REACH_SECONDS)
            if response.status is not None:
                return
        raise UserError(f"cannot reach {self.address}: {response.text}")

    async def post(
        self, client: httpx2.AsyncClient, body: dict[str, Any], is_model_known: bool, can_ask_for_fewer: bool
    ) -> Response:
        """Asks for a chat completion. Returns the first response that is not retryable, or else the last.

        `is_model_known` says that this model has answered before. Some servers answer an unknown one with 500.
        If the caller `can_ask_for_fewer` completions, a time-out is returned at once: it would only recur.
        """
        backoff = _FIRST_WAIT_SECONDS
        n_retries = 0
        while True:
            response = await self._send(client, "chat/completions", body, self._config.timeout)
            if response.has_timed_out and can_ask_for_fewer:
                return response
            if n_retries == self._config.retries or not _is_retryable(response, is_model_known):
                return response
            await self._wait(response, backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
            n_retries += 1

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


def _is_retryable(response: Response, is_model_known: bool) -> bool:
    status = response.status
    if status is None:
        return True
    if status in _RETRYABLE_WITH_RETRY_AFTER:
        return response.has_retry_after
    if status == 429 and "insufficient_quota" in response.text:  # OpenAI's answer to an empty account
        return response.has_retry_after
    if status == 500:
        return is_model_known or response.has_retry_after
    return status in _RETRYABLE_STATUSES or status > 500
