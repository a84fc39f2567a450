"""Clients for a server on loopback. They are bare sockets, so that they leave the cores to the server."""

import asyncio
import json
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Call:
    path: str
    body: dict[str, Any]
    note: Any = None
    status: int = 0  # stays 0 if the connection fails
    answer: bytes = b""
    started: float = 0
    ended: float = 0


class Clients:
    def __init__(self, port: int) -> None:
        self._port, self._free = port, list[Streams]()

    async def make(self, call: Call) -> Call:
        body, call.started = json.dumps(call.body).encode(), time.monotonic()
        head = f"POST {call.path} HTTP/1.1\r\nhost: here\r\ncontent-type: application/json\r\n"
        try:
            while self._free and self._free[-1][0].at_eof():
                self._free.pop()[1].close()
            reader, writer = (
                self._free.pop() if self._free else await asyncio.open_connection("127.0.0.1", self._port)
            )
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            lines = (await reader.readuntil(b"\r\n\r\n")).lower()
            call.answer = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", lines)[0]))
            call.status = int(lines[9:12])
            writer.close() if b"connection: close" in lines else self._free.append((reader, writer))
        except (OSError, asyncio.IncompleteReadError):
            pass
        call.ended = time.monotonic()
        return call

    def close(self) -> None:
        for _, writer in self._free:
            writer.close()


def closed_loop(port: int, calls: Iterator[Call], clients: int, seconds: float = 600) -> list[Call]:
    """Each client sends its next call when it has its answer."""

    async def run() -> list[Call]:
        pool, done, deadline = Clients(port), [], time.monotonic() + seconds

        async def client() -> None:
            while time.monotonic() < deadline and (call := next(calls, None)):
                done.append(await pool.make(call))

        await asyncio.gather(*(client() for _ in range(clients)))
        pool.close()
        return done

    return asyncio.run(run())


def paced(calls: Iterator[Call], pause_seconds: float) -> Iterator[Call]:
    """For a single client, since the pause stops them all."""
    for call in calls:
        time.sleep(pause_seconds)
        yield call


def open_loop(port: int, sources: list[tuple[float, Callable[[], Call]]], seconds: float) -> list[Call]:
    """Each source sends at random times, at its own rate a second, whatever comes back."""

    async def run() -> list[Call]:
        pool, made, rng, started = Clients(port), [], random.Random(0), time.monotonic()
        rates, makers = zip(*sources, strict=True)
        due = 0.0
        while (due := due + rng.expovariate(sum(rates))) < seconds:
            await asyncio.sleep(started + due - time.monotonic())
            made.append(asyncio.create_task(pool.make(rng.choices(makers, rates)[0]())))
        done = await asyncio.gather(*made)
        pool.close()
        return done

    return asyncio.run(run())


def span_seconds(calls: list[Call]) -> float:
    return max(call.ended for call in calls) - min(call.started for call in calls)


def latency_ms(calls: list[Call], share: float, decimals: int = 0) -> str:
    waits = sorted(call.ended - call.started for call in calls)
    return f"{1000 * waits[int(share * len(waits))]:,.{decimals}f}"
