"""Runs uvicorn on a socket until a signal comes, and then until what was accepted is answered."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import FrameType
from typing import Final

import uvicorn

from memfit.errors import InputError
from memfit.memory.sizes import KIB
from memfit.serve.http.connections import HEADER_BYTES, KEEP_ALIVE_SECONDS, Connections
from memfit.serve.http.metrics import Metrics
from memfit.serve.http.routes import make_app
from memfit.serve.server.supervisor import Supervisor

# The kernel would keep 4 MiB for each client that does not read, and charge that to the container.
_UNSENT_BYTES: Final = 32 * KIB
# asyncio takes as many new connections at once as its backlog, and each has a cost before it is refused.
_ACCEPTED_AT_ONCE, _BACKLOG = 64, 2048


def bind(host: str, port: int) -> socket.socket:
    """Before any model is opened, so that a port in use is told at once. It does not listen yet."""
    listener = None
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(AttributeError, OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot listen on {host}:{port} ({reason}): give another --port or --host"
        ) from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    signals = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again once it has stopped, and so end with a failure."""
        self.signals, self.should_exit = self.signals + 1, True


async def serve_http(
    listener: socket.socket,
    supervisor: Supervisor,
    say: Callable[[str], None],
    once_started: Callable[[], Awaitable[None]],
) -> Metrics:
    """`once_started` runs beside the server, which stops if that ends."""
    plan, patience_seconds = supervisor.plan, supervisor.settings.client_timeout_seconds
    allowance = supervisor.allowance
    connections = Connections(plan.connections, patience_seconds, lambda: not supervisor.preloading)
    metrics = Metrics(supervisor, allowance, connections)
    config = uvicorn.Config(
        make_app(supervisor, allowance, metrics),
        http=connections,  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        interface="asgi3",
        backlog=_ACCEPTED_AT_ONCE,
        log_config=None,
        log_level="error",  # it warns of every request that offers HTTP/2
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        h11_max_incomplete_event_size=HEADER_BYTES,
    )
    server = _Server(config)

    async def start() -> None:
        try:
            await supervisor.preload()
            while not server.started:
                await asyncio.sleep(0.01)
            say(f"serving on {address_of(listener)}")
            await once_started()
        finally:
            server.should_exit = True

    async def tend() -> None:
        while not server.should_exit:
            connections.sweep(KEEP_ALIVE_SECONDS + 1)
            await asyncio.sleep(0.25)
        if server.signals:
            say("stopping, once the accepted requests are answered; a second signal stops at once")
        while True:
            connections.sweep(patience_seconds)  # these have left the end of an answer unread
            if server.signals > 1:
                connections.abort()
            await asyncio.sleep(0.1)

    starting, tending = asyncio.create_task(start()), asyncio.create_task(tend())
    try:
        await server.serve([listener])
    finally:
        starting.cancel()
        tending.cancel()
    if starting.done() and not starting.cancelled():
        starting.result()
    return metrics
