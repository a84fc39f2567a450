"""Runs uvicorn on a socket until a signal comes, and then until what was accepted is answered."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from memfit.errors import InputError
from memfit.serving.allowance import Allowance
from memfit.serving.http.connections import HEADER_BYTES, KEEP_ALIVE_SECONDS, Connections
from memfit.serving.http.metrics import Metrics
from memfit.serving.http.routes import make_app
from memfit.serving.planner import FLOOR_BYTES
from memfit.serving.supervisor import Supervisor


def bind(host: str, port: int) -> socket.socket:
    """Before any model is opened, so that a port in use is told at once. It does not listen yet."""
    listener = None
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again once it has stopped, and so end with a failure."""
        self.force_exit, self.should_exit = self.should_exit, True


async def serve_http(
    listener: socket.socket,
    supervisor: Supervisor,
    is_swollen: Callable[[], bool],
    say: Callable[[str], None],
) -> Metrics:
    plan = supervisor.plan
    # Some connections are left for refusals and for /health.
    allowance = Allowance(
        supervisor.pools, plan.queue_bytes, FLOOR_BYTES, plan.connections * 7 // 8, is_swollen
    )
    connections = Connections(plan.connections)
    metrics = Metrics(supervisor, allowance, connections)
    config = uvicorn.Config(
        make_app(supervisor, allowance, metrics),
        http=connections,  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        h11_max_incomplete_event_size=HEADER_BYTES,
    )
    server = _Server(config)

    async def tend() -> None:
        try:
            await supervisor.preload()
            while not server.started:
                await asyncio.sleep(0.01)
            say(f"serving on {address_of(listener)}")
            while not server.should_exit:
                await asyncio.sleep(0.25)
                connections.sweep()
            say("stopping, once the accepted requests are answered; a second signal stops at once")
        finally:
            server.should_exit = True

    tending = asyncio.create_task(tend())
    try:
        await server.serve([listener])
    finally:
        tending.cancel()
    if tending.done() and not tending.cancelled():
        tending.result()
    return metrics
