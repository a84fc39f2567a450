"""Keeps connections few, small and short of patience, in front of uvicorn's HTTP/1.1.

h11 bounds a request's headers. httptools is faster, but loses the body when a client offers `Upgrade: h2c`.
Left alone, asyncio would read 256 KiB from every connection before any could be refused.
"""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, cast

import orjson
from uvicorn.protocols.http.h11_impl import H11Protocol

from memfit.memory.sizes import KIB

HEADER_BYTES: Final = 16 * KIB
KEEP_ALIVE_SECONDS: Final = 75  # longer than clients', so that they are the ones to close
_READ_BYTES: Final = 8 * KIB  # asyncio would read 256 KiB from every connection before any is refused
_SPARE_SECONDS: Final = 2.0  # unused for this long, a connection gives way to a new one
_LINGER_SECONDS: Final = 5.0
_MOST_LINGERING: Final = 512  # refused, but not yet closed; each takes 3 KiB

HEALTHY: Final = {"status": "ready"}
_TOO_MANY: Final = {"error": "too many connections: try again shortly", "error_type": "Overloaded"}
PROBES: Final = ("/health", "/ping")  # the second is SageMaker's
_PROBE: Final = re.compile(f"(GET|HEAD) ({'|'.join(PROBES)})[ ?]".encode())
_OPENING_BYTES: Final = len(b"HEAD /health ")  # no request is shorter


class Connections:
    """uvicorn's `http` setting: it is called to make each connection's protocol."""

    def __init__(self, most: int, patience_seconds: float, is_ready: Callable[[], bool]) -> None:
        self.most, self.patience_seconds, self.is_ready, self.refused = most, patience_seconds, is_ready, 0
        self.open: set[Connection] = set()
        self.lingering: dict[Connection, None] = {}  # the oldest first
        self.unused: dict[Connection, float] = {}  # since when; the oldest first
        self.buffer = memoryview(bytearray(_READ_BYTES))

    def __call__(self, **arguments: Any) -> "Connection":
        return Connection(self, arguments)

    def sweep(self, seconds: float) -> None:
        """Close those that have sent no whole request for this long."""
        while self._close_oldest(seconds):
            pass

    def abort(self) -> None:
        for connection in (*self.open, *self.lingering):
            connection.abort()

    def linger(self, connection: "Connection") -> None:
        self.lingering[connection] = None
        if len(self.lingering) > _MOST_LINGERING:
            del self.lingering[oldest := next(iter(self.lingering))]
            oldest.abort()

    def has_room(self) -> bool:
        return len(self.open) < self.most or self._close_oldest(_SPARE_SECONDS)

    def _close_oldest(self, seconds: float) -> bool:
        oldest = next(iter(self.unused), None)
        if oldest is None or time.monotonic() - self.unused[oldest] < seconds:
            return False
        del self.unused[oldest]
        oldest.abort()
        return True


class _JoiningTransport:
    """uvicorn writes an answer's head and its body apart: two packets, which wake a client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self.awaits_head = transport, b"", False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self.awaits_head:
            self._head, self.awaits_head = data, False
        elif data:
            data, self._head = self._head + data, b""
            self._transport.write(data)


class Connection(asyncio.BufferedProtocol):
    def __init__(self, everyone: Connections, arguments: dict[str, Any]) -> None:
        self._everyone, self._arguments = everyone, arguments
        self._http: H11Protocol | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._hang_up: Callable[[], None] | None = None
        self._opening = b""  # of a connection that has no room

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport, everyone = transport, self._everyone
        if not everyone.has_room():
            everyone.linger(self)
            self._abort_in(_LINGER_SECONDS)
            return
        everyone.open.add(self)
        transport.set_write_buffer_limits(_READ_BYTES)
        # Each request finds the state in its scope.
        self._http = H11Protocol(**{**self._arguments, "app_state": {"connection": self}})
        self._joining = _JoiningTransport(transport)
        self._http.connection_made(cast(asyncio.Transport, self._joining))
        self.end_request()

    def connection_lost(self, error: Exception | None) -> None:
        self._abort_in(None)
        self._everyone.lingering.pop(self, None)
        if http := self._http:
            self._everyone.open.remove(self)
            self._everyone.unused.pop(self, None)
            self._http = None
            http.connection_lost(None)  # told of a reset, it would live on in its keep-alive timer
        if self._hang_up:
            self._hang_up()

    def begin_request(self) -> None:
        self._everyone.unused.pop(self, None)

    def on_hang_up(self, call: Callable[[], None]) -> None:
        """Until the request ends. ASGI's way to hear of it would take a task for each request."""
        assert self._http
        self._hang_up = call
        self._http.flow.resume_reading()

    def join_head(self) -> None:
        """Call it just before an answer that has a body. Its head then goes out with the body's start."""
        self._joining.awaits_head = True

    def end_request(self) -> None:
        self._hang_up = None
        if self._http:
            self._everyone.unused[self] = time.monotonic()

    def abort(self) -> None:
        self._transport.abort()

    def _abort_in(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = (
            None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.abort)
        )

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._everyone.buffer

    def buffer_updated(self, count: int) -> None:
        if self._http:
            self._http.data_received(bytes(self._everyone.buffer[:count]))
        elif missing := _OPENING_BYTES - len(self._opening):
            self._opening += self._everyone.buffer[: min(count, missing)]
            if count >= missing:
                self._answer_without_room()

    def _answer_without_room(self) -> None:
        """An orchestrator would end a busy server whose /health got 429."""
        if _PROBE.match(self._opening) and self._everyone.is_ready():
            status, body = b"200 OK", orjson.dumps(HEALTHY)
        else:
            status, body = b"429 Too Many Requests\r\nretry-after: 1", orjson.dumps(_TOO_MANY)
            self._everyone.refused += 1
        self._transport.write(
            b"HTTP/1.1 %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b"
            % (status, len(body), b"" if self._opening[:4] == b"HEAD" else body)
        )
        # Closing with the request unread would reset the connection, and lose the answer.
        with suppress(OSError):
            self._transport.write_eof()

    def pause_writing(self) -> None:
        if self._http:
            self._abort_in(self._everyone.patience_seconds)
            self._http.pause_writing()

    def resume_writing(self) -> None:
        if self._http:
            self._abort_in(None)
            self._http.resume_writing()
