"""One request's life, whatever its protocol: admitted, read, queued, answered."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Final

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from memfit.errors import InputError, options_as_keys
from memfit.memory.sizes import KIB, format_size
from memfit.serve.http import bodies
from memfit.serve.http.catalog import Catalog, Endpoint, Submission
from memfit.serve.http.connections import Connection
from memfit.serve.http.metrics import Metrics
from memfit.serve.server.allowance import Hold, QueueAllowance
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import HungUp, Refusal, TooLarge, TooSlow

_SEND_BYTES: Final = 16 * KIB


@dataclass
class Exchange:
    """An ASGI application."""

    endpoint: Endpoint
    catalog: Catalog
    allowance: QueueAllowance
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500
        pool, hold = self.endpoint.find(self.catalog, scope["path_params"]), None
        try:
            declared = int(Headers(scope=scope).get("content-length", 0))
            self._check_length(declared)
            # Until the body says which model it is for, one full queue must not keep it from another.
            choices = self.catalog.doing(pool.profile.task) if self.endpoint.may_choose else [pool]
            hold = self.allowance.admit(self.allowance.emptiest(one.name for one in choices))
            body = await self._receive(receive, hold, declared)
            pool = self.endpoint.find(self.catalog, scope["path_params"])  # models may have changed meanwhile
            asked = self._read(pool, body)
            pool, render = asked.pool, asked.render
            hold.move(pool.name)
            hold.grow(asked.render_bytes)
            request = Request(pool.profile, asked.rows, asked.options, hold, asked.common)
            del body, asked
            if request.rows:
                await self._wait(pool, request, scope["state"]["connection"])
            await self._send(partial(render, request), scope, send)
            status = 200
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            if hold:
                hold.release()
            self.metrics.observe(pool.name, status, time.monotonic() - started)

    def _read(self, pool: Pool, body: bytearray) -> Submission:
        if self.endpoint.glance:
            self.endpoint.glance(body, self.catalog.settings)
        try:
            with options_as_keys():
                return self.endpoint.read(self.catalog, pool, bodies.parse(body, self.catalog.settings))
        except InputError as error:
            raise Refusal(str(error)) from None

    def _check_length(self, size_bytes: int) -> None:
        if size_bytes > (most := self.catalog.settings.max_body_bytes):
            raise TooLarge(f"the body is over the limit of {format_size(most)}: send less at a time")

    async def _receive(self, receive: Receive, hold: Hold, declared: int) -> bytearray:
        hold.grow(declared)
        body, seconds = bytearray(), self.catalog.settings.client_timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                while (message := await receive())["type"] == "http.request":
                    body += message["body"]
                    if len(body) > hold.size_bytes:  # it comes in chunks, with no length
                        self._check_length(len(body))
                        hold.grow(len(body) - hold.size_bytes)
                    if not message["more_body"]:
                        return body
        except TimeoutError:
            raise TooSlow(f"the body did not arrive in {seconds:g} s", {"connection": "close"}) from None
        raise HungUp

    async def _wait(self, pool: Pool, request: Request, connection: Connection) -> None:
        pool.submit(request)
        connection.on_hang_up(lambda: pool.batcher.drop(request, HungUp()))
        if refusal := await request.done:
            raise type(refusal)(str(refusal))

    async def _send(self, parts: Callable[[], Iterable[bytes]], scope: Scope, send: Send) -> None:
        """A large answer is never joined: it is walked for its length, and again to send it."""
        size_bytes, seconds = sum(map(len, parts())), self.catalog.settings.client_timeout_seconds
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size_bytes)]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        scope["state"]["connection"].join_head()
        if size_bytes < _SEND_BYTES:  # for a single write, the connection's own deadline is enough
            await send(start)
            await send({"type": "http.response.body", "body": b"".join(parts())})
            return
        try:
            async with asyncio.timeout(seconds):
                await send(start)
                chunk = bytearray()
                for part in parts():
                    for at in range(0, len(part), _SEND_BYTES):
                        chunk += part[at : at + _SEND_BYTES]
                        if len(chunk) >= _SEND_BYTES:
                            await send(
                                {"type": "http.response.body", "body": bytes(chunk), "more_body": True}
                            )
                            chunk.clear()
                await send({"type": "http.response.body", "body": bytes(chunk)})
        except TimeoutError:
            scope["state"]["connection"].abort()
            await asyncio.sleep(0)  # for uvicorn to hear of it
            raise HungUp from None
