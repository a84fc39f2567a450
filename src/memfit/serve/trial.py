"""Measures what a request costs, by sending some to a server of one model that only this process knows of.

It reads CPU time and not the clock, so other work on the machine hardly moves the figures.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from itertools import cycle, islice
from typing import Any, Final
from urllib.parse import quote

import orjson

from memfit.errors import InputError, MemfitError
from memfit.serve.http.server import bind, serve_http
from memfit.serve.options import ServeOptions
from memfit.serve.server.planner import ServerPlan
from memfit.serve.server.pool import Pool
from memfit.serve.server.processes import ForkServer
from memfit.serve.server.profile import Profile
from memfit.serve.server.sizing import RequestCost, cores_for, latencies, replicas_for
from memfit.serve.server.supervisor import Supervisor
from memfit.serve.survey import Survey

_MOST_WORKERS: Final = 4  # enough to feel the caches and the memory that they share
_WORDS: Final = ("we", "went", "down", "to", "the", "river", "and", "there", "was", "water", "in", "it")
_LONE_SECONDS, _LOADED_SECONDS = 0.7, 1.5  # of CPU, for each worker
_CLIENTS_A_WORKER: Final = 16


@dataclass(frozen=True)
class _Usage:
    requests: int
    batches: int
    tokens: int
    server_seconds: float
    worker_seconds: float


async def size_for_load(
    settings: ServeOptions,
    profiles: Mapping[str, Profile],
    plan: ServerPlan,
    survey: Survey,
    fork_server: ForkServer,
    limit_for: Callable[[int], int],
) -> dict[str, Any]:
    """The receipt's `sizing`. `limit_for` gives the container's limit for a budget."""
    ((name, profile),) = profiles.items()
    assert settings.rate and settings.length
    for missing in profile.required:
        raise InputError(
            f"a request's cost depends on its {missing}: give that in the model's --config table"
        )
    # Threads that help a worker spin while they wait, which is not work that a busy server would do.
    pool = replace(plan.pools[name], workers=min(plan.pools[name].workers, _MOST_WORKERS), helpers=0)
    trial_settings = replace(
        settings,
        api_key=os.urandom(16).hex(),
        batch_wait_ms=0,
        max_requests=None,
        max_queue_seconds=1e6,
        models={name: replace(settings.models[name], preload=True)},
    )
    cost, tokens = await _try_out(trial_settings, profiles, replace(plan, pools={name: pool}), fork_server)
    replicas = replicas_for(cost, settings.rate)
    cores = cores_for(cost, settings.rate / replicas)
    seconds = latencies(cost, settings.rate / replicas, cores)
    budget_bytes = survey.budget_for(settings, profile, pool.way, cores)
    return {
        "rate": settings.rate,
        "tokens": tokens,
        "replicas": replicas,
        "cores": cores,
        "budget_bytes": budget_bytes,
        "safe_limit_bytes": limit_for(budget_bytes),
        "requests_per_second": float(f"{replicas * cost.capacity(cores):.3g}"),
        "latency_ms": round(1000 * seconds[len(seconds) // 2], 1),
        "p99_latency_ms": round(1000 * seconds[len(seconds) * 99 // 100], 1),
    }


async def _try_out(
    settings: ServeOptions, profiles: Mapping[str, Profile], plan: ServerPlan, fork_server: ForkServer
) -> tuple[RequestCost, int]:
    log, found = logging.Logger("memfit", logging.ERROR), list[tuple[RequestCost, int]]()
    supervisor = Supervisor(settings, profiles, plan, fork_server, log)

    async def measure() -> None:
        with suppress(ConnectionError):  # a signal has stopped the server
            found.append(await _Trial(supervisor, listener.getsockname()[1]).run(settings.length or 1))

    try:
        with bind("127.0.0.1", 0) as listener:
            await serve_http(listener, supervisor, log.info, measure)
    finally:
        await supervisor.close()
    if not found:
        raise MemfitError("stopped before the measurement had ended")
    return found[0]


class _Trial:
    def __init__(self, supervisor: Supervisor, port: int) -> None:
        (self._pool,), self._port, self._key = supervisor.pools.values(), port, supervisor.settings.api_key
        self._is_stopped = False

    async def run(self, length: int) -> tuple[RequestCost, int]:
        """With the tokens that the model read of each request."""
        pool = self._pool
        while pool.ready < pool.plan.workers:
            if pool.error:
                raise pool.error
            pool.wanted = pool.plan.workers
            await asyncio.sleep(0.01)
        row = await self._row(length)
        lone = await self._measure(row, 1, _LONE_SECONDS)
        # Two full batches for each worker, so that none waits for a client.
        guess = pool.profile.tokens(len(orjson.dumps(row)), pool.profile.sizing({}))
        clients = pool.plan.workers * min(_CLIENTS_A_WORKER, 2 * max(1, pool.plan.way.batch_tokens // guess))
        await self._measure(row, clients, 0)  # the first large batch also fills its buffers
        loaded = await self._measure(row, clients, _LOADED_SECONDS * pool.plan.workers)
        cost = RequestCost(
            loaded.server_seconds / loaded.requests,
            lone.worker_seconds / lone.requests,
            loaded.worker_seconds / loaded.requests,
            loaded.requests / loaded.batches,
        )
        return cost, lone.tokens // lone.requests

    async def _row(self, length: int) -> Any:
        """One of about `length` tokens, or points. Two rows show how this tokenizer counts the words."""
        profile = self._pool.profile
        if profile.forecasting:
            return [float(at % 24) for at in range(length)]
        sequences = profile.sizing({}).sequences
        none, some = [
            (await self._measure(_text_row(self._pool, words), 1, 0)).tokens / sequences
            for words in (0, len(_WORDS))
        ]
        return _text_row(self._pool, max(0, round((length - none) * len(_WORDS) / max(1, some - none))))

    async def _measure(self, row: Any, clients: int, seconds: float) -> _Usage:
        """The clients have a thread of their own, so that this one's time is the server's alone."""
        counts, started = self._pool.counts.copy(), (time.thread_time(), self._worker_seconds())
        try:
            body, until = orjson.dumps({"inputs": [row]}), self._spent_seconds() + seconds
            requests = await asyncio.to_thread(self._send, body, clients, until)
        except asyncio.CancelledError:
            self._is_stopped = True
            raise
        counts = self._pool.counts - counts
        spent = time.thread_time() - started[0], self._worker_seconds() - started[1]
        return _Usage(requests, counts["batches"], counts["tokens"], *spent)

    def _worker_seconds(self) -> float:
        return sum(worker.child.cpu_seconds() for worker in list(self._pool.workers))

    def _spent_seconds(self) -> float:
        return time.process_time() + self._worker_seconds()

    def _send(self, body: bytes, clients: int, until_seconds: float) -> int:
        """Each client asks again when it has its answer, until so much CPU has been spent."""
        path, headers = f"/models/{quote(self._pool.name)}/predict", {"authorization": f"Bearer {self._key}"}
        answered, goes_on = 0, True
        with ExitStack() as stack:
            waiting = deque(
                stack.enter_context(closing(HTTPConnection("127.0.0.1", self._port))) for _ in range(clients)
            )
            for client in waiting:
                client.request("POST", path, body, headers)
            while waiting and not self._is_stopped:
                answer = (client := waiting.popleft()).getresponse()
                text, answered = answer.read(), answered + 1
                if answer.status != 200:
                    kind = InputError if answer.status in (413, 422) else MemfitError
                    raise kind(f"a request of this --length was refused: {orjson.loads(text)['error']}")
                if goes_on and (answered - 1) % clients == 0:
                    goes_on = self._spent_seconds() < until_seconds
                if goes_on:
                    client.request("POST", path, body, headers)
                    waiting.append(client)
        return answered


def _text_row(pool: Pool, words: int) -> dict[str, Any]:
    """The words go in the task's last column, and any other has a word."""
    *others, last = pool.profile.wanted[0]
    text = [pool.profile.example_text, *islice(cycle(_WORDS), words)]
    return {one.column: "what" for one in others} | {last.column: text if last.words else " ".join(text)}
