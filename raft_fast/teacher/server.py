"""Sends many requests at once to an OpenAI-compatible server, and decides when to give up on a row or the server."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

import anyio.to_thread
import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal

from raft_fast.batch.example import Example
from raft_fast.errors import UserError
from raft_fast.teacher.bodies import ImageUrl, messages_of, read_reply
from raft_fast.teacher.connection import Connection, extra_fields
from raft_fast.teacher.dialect import Dialect, Generation
from raft_fast.teacher.prompts import ConnectionSettings, Receive, Reply, Request

# A server that fails for so many different rows, with no success between, is taken to be broken.
_ROWS_FAILING_AT_FIRST = 3
_ROWS_FAILING_LATER = 20
_ABOUT_THE_ROW = 400, 403, 413, 422  # statuses that refuse a row for its length or content


class ServerTeacher:
    def __init__(
        self, config: ConnectionSettings, generation: Generation, image_url: ImageUrl, has_answered_before: bool
    ) -> None:
        """`has_answered_before` is about an earlier run: it shows that the model's name is right."""
        self._config = config
        self._generation = generation
        self._image_url = image_url
        self._connection = Connection(config)
        self._dialect = Dialect(generation)
        self._extra_fields = extra_fields(config.extra_body)
        self._is_model_known = has_answered_before
        self._has_answered = False  # in this run
        self._failing_rows: set[str] = set()  # since the last success
        self._n_refusals = 0  # likewise
        self._failed: set[str] = set()  # in this call of `answer`

    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        """Calls `receive` in this thread. The event loop has its own, since a notebook already runs one here."""
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(self._connection.new_client()) as client,
        ):
            if not self._has_answered:
                portal.call(self._connection.check_reachable, client)
            self._answer(portal, client, self._parts(requests), receive)

    def _parts(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Splits each request into as many choices as the server gives at once, until a part of it fails."""
        for request in requests:
            left = request.count
            self._failed.discard(request.key)
            while left and request.key not in self._failed:
                part = replace(request, count=min(left, self._dialect.most_choices))
                left -= part.count
                yield part

    def _answer(
        self, portal: BlockingPortal, client: httpx2.AsyncClient, parts: Iterator[Request], receive: Receive
    ) -> None:
        running: dict[Future[Reply], Request] = {}
        try:
            while True:
                # One request at a time until one works: a bad key or name then costs one call.
                limit = self._config.concurrency if self._has_answered else 1
                part = next(parts, None) if len(running) < limit else None
                if part is not None:
                    running[portal.start_task_soon(self._ask, client, part)] = part
                    continue
                if not running:
                    return
                done = wait(running, return_when=FIRST_COMPLETED).done
                # Errors go last, so that the replies which came with them are kept.
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    request = running.pop(future)
                    reply = future.result()
                    self._count(request, reply)
                    receive(request, reply)
                if self._n_refusals >= _ROWS_FAILING_LATER:
                    portal.call(self._check_answers_anything, client, request)
        finally:
            for future in running:
                future.cancel()

    def _count(self, request: Request, reply: Reply) -> None:
        """Notes a success or a failure, and raises once the server seems broken."""
        if reply.completions:
            if not self._has_answered and len(reply.completions) == 1 < request.count:
                self._dialect.most_choices = 1  # the server ignores n
            self._has_answered = True
            self._is_model_known = True
            self._failing_rows.clear()
            self._n_refusals = 0
            return
        self._failed.add(request.key)
        if reply.is_refusal and self._is_model_known:
            self._n_refusals += 1
            return
        self._failing_rows.add(request.key)
        limit = _ROWS_FAILING_LATER if self._has_answered else _ROWS_FAILING_AT_FIRST
        if len(self._failing_rows) < limit:
            return
        message = f"{self._connection.address} failed for {limit} rows in turn, "
        message += f"last {request.prompt.source}: {reply.failure}"
        if not self._is_model_known:
            message += f"\nDoes it serve {self._generation.model!r}? Its own log may say more."
        raise UserError(message)

    async def _check_answers_anything(self, client: httpx2.AsyncClient, refused: Request) -> None:
        """Some servers refuse an empty account with the status of a bad row. A harmless prompt tells the two apart."""
        greeting = Example("greeting", "Say hello.", "")
        reply = await self._ask(client, replace(refused, prompt=greeting, count=1))
        if reply.is_refusal:
            raise UserError(f"{self._connection.address} refuses every prompt; check the account. {reply.failure}")
        self._n_refusals = 0

    async def _ask(self, client: httpx2.AsyncClient, request: Request) -> Reply:
        messages = await anyio.to_thread.run_sync(messages_of, request.prompt, self._image_url)
        dialect = copy.copy(self._dialect)
        has_dropped_a_field = False
        while True:
            fields = dialect.fields(request.count)
            body = {"model": self._generation.model, "messages": messages} | fields
            body |= request.fields | self._extra_fields
            response = await self._connection.post(client, body, self._is_model_known, "n" in fields)
            if response.has_timed_out and "n" in fields:
                dialect.ask_for_fewer_than(fields["n"])
                self._dialect.ask_for_fewer_than(fields["n"])
                continue
            if response.status is None:
                return Reply(failure=f"{response.text}; tried {self._config.retries + 1} times")
            if response.status == 200:
                break
            complaint = " ".join(response.text.split())
            if response.status in (400, 422) and dialect.drop_refused_field(fields, complaint):
                has_dropped_a_field = True
                continue
            self._stop_if_hopeless(response.status, complaint)
            return Reply(
                failure=f"HTTP {response.status}: {complaint[:300]}", is_refusal=response.status in _ABOUT_THE_ROW
            )
        if has_dropped_a_field:  # only now, since an error may name a field merely by quoting the request
            self._dialect = dialect
        # Asking again mends an empty sample, but a greedy model would stay silent.
        return read_reply(response.text, keep_empty=self._generation.is_greedy)

    def _stop_if_hopeless(self, status: int, complaint: str) -> None:
        address = self._connection.address
        model = self._generation.model
        if status == 401:  # its text may quote part of the key
            raise UserError(f"{address}: {self._connection.key_problem()}")
        is_about_the_model = status == 403 or (status in (400, 422) and model in complaint)
        is_hopeless = status in (402, 404, 405) or "insufficient_quota" in complaint
        if is_hopeless or (is_about_the_model and not self._is_model_known):
            raise UserError(
                f"{address} refused the model {model!r} with HTTP {status}: {complaint[:300]}\n"
                f"Check {self._generation.model_flag}, --base-url (it usually ends in /v1) and the key's account."
            )
