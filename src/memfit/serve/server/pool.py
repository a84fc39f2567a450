"""One model's processes, from their start to their end, and the batches that they hold."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from logging import Logger
from typing import Any, Final

from memfit.errors import MemfitError
from memfit.memory.sizes import format_size
from memfit.serve.options import ServeOptions
from memfit.serve.server.batcher import Batch, Batcher, Request
from memfit.serve.server.planner import Memory, PoolPlan
from memfit.serve.server.processes import Child, ForkServer, Gone
from memfit.serve.server.profile import Profile
from memfit.serve.server.refusals import Failed, Overloaded
from memfit.serve.server.wire import Message

_STARTS_TO_GIVE_UP: Final = 3
_PAUSE_SECONDS: Final = 2.0  # after giving up, before the next request makes it try again
_FIRST_GUESS_FLOPS: Final = 60e9
_EFFICIENT_TOKENS: Final = 128  # a round figure: products over few rows are slow
_MEMORY_OF_RATE: Final = 0.9


@dataclass(eq=False)
class Worker:
    child: Child
    batch: Batch | None = None
    helpers: int = 0  # the idle cores that its batch was lent
    leaving: bool = False  # it stops after this batch
    tokens: int = 0
    private_bytes: int = 0
    since: float = field(default_factory=time.monotonic)  # when its batch began
    # Counted by the watch and not read from a clock, so that a paused container is not taken for a hang.
    stalled_seconds: float = 0
    silent_seconds: float = 0

    @property
    def cores(self) -> int:
        return 1 + self.helpers if self.batch else 0

    @property
    def is_staying(self) -> bool:
        return not self.leaving and self.child.state != "stopping"

    @property
    def is_free(self) -> bool:
        return self.child.state == "ready" and self.batch is None and not self.leaving

    def start(self) -> None:
        assert self.batch
        self.child.send(self.batch.message() | {"helpers": self.helpers})


class Pool:
    def __init__(
        self,
        name: str,
        profile: Profile,
        plan: PoolPlan,
        settings: ServeOptions,
        fork_server: ForkServer,
        changed: Callable[[], None],
        log: Logger,
        counts: Counter[str],
    ) -> None:
        self.name, self.options, self.profile, self.plan = name, settings.models[name], profile, plan
        self._settings, self._fork_server, self._changed, self._log = settings, fork_server, changed, log
        self.batcher = Batcher(settings.max_row_bytes)
        self.process: Child | None = None  # the model process
        self.workers: list[Worker] = []
        self.wanted = 0  # workers; those that die are replaced up to this
        self.leaving = False
        self.on_trial = False  # it must show that it starts, before it is given requests
        self.error: MemfitError | None = None  # why the last start failed
        self.counts = counts  # a model that is replaced hands them on
        self.active_at = self.waiting_since = self.paused_until = 0.0
        self.ready_since: float | None = None
        self.load_seconds = 0.0
        self._failed_starts = 0
        tokens = plan.way.batch_tokens
        self._timing = tokens * profile.flops_a_token / _FIRST_GUESS_FLOPS, float(tokens)
        self._core_seconds = self._timing[0]  # that the same tokens took
        self.tasks: set[asyncio.Task[None]] = set()

    @property
    def staying(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.is_staying]

    @property
    def ready(self) -> int:
        return sum(worker.child.state == "ready" for worker in self.staying)

    @property
    def running(self) -> int:
        return sum(worker.batch is not None for worker in self.workers)

    @property
    def is_busy(self) -> bool:
        return bool(self.batcher or self.running)

    @property
    def is_needed(self) -> bool:
        return bool(self.batcher) or self.on_trial

    def memory(self, settled: bool = False) -> Memory:
        """What it holds; or, `settled`, what it will once the processes that are stopping have gone."""
        if self.process is None or (settled and self.leaving):
            return Counter()
        workers = self.staying if settled else self.workers
        return self.plan.memory(len(workers), self.process.state == "starting")

    def submit(self, request: Request) -> None:
        tokens, (seconds, timed_tokens) = sum(map(request.row_tokens, request.rows)), self._timing
        wait = self.batcher.tokens_ahead(tokens) * seconds / timed_tokens / max(1, self.ready)
        if wait > (limit := self._settings.max_queue_seconds):
            message = (
                f"{self.name} has about {wait:.0f} s of work waiting, and max_queue_seconds is {limit:g}"
            )
            raise Overloaded(message, wait - 0.9 * limit)
        if not self.batcher:
            self.waiting_since = time.monotonic()
        self.batcher.add(request, tokens)
        self.active_at = time.monotonic()
        self._changed()

    def core_seconds(self, batch: Batch) -> float:
        """A guess at its time on one core."""
        return batch.tokens * self._core_seconds / self._timing[1]

    def assign(self, sharers: int) -> Worker:
        """Cut a batch for the least loaded free worker, leaving as much for each of the other `sharers`."""
        worker = min((worker for worker in self.workers if worker.is_free), key=lambda worker: worker.tokens)
        share = -(-self.batcher.tokens // sharers)
        if self.running and self.plan.way.weights == "resident":
            # Clients that wait for their answers go round in a group for each worker, and one that is on its
            # way back. A larger batch would leave the next worker idle; any batch reads all the weights.
            running = sum(other.batch.tokens for other in self.workers if other.batch)
            share = min(share, max(_EFFICIENT_TOKENS, (self.batcher.tokens + running) // self.ready))
        worker.batch, worker.helpers = self.batcher.take(min(self.plan.way.batch_tokens, share)), 0
        worker.since, worker.stalled_seconds, worker.silent_seconds = time.monotonic(), 0, 0
        return worker

    def load(self) -> None:
        device_budget = self.plan.way.device_bytes or None
        options = replace(self.options, revision=self.profile.commit, device_budget=device_budget)
        options = replace(options, max_covariates=self.plan.way.covariates)
        # A link may point to the next model by now, and this one must serve until that is reloaded.
        if self.profile.folder and os.path.isdir(self.profile.folder):
            options = replace(options, model=self.profile.folder)
        request: Message = {"options": options, "max_row_bytes": self._settings.max_row_bytes}
        request |= {"role": "load", "way": self.plan.way.weights, "checksums": self.profile.checksums}
        self.process = self._fork_server.fork(request)
        self.wanted = max(1, self.wanted)
        self._spawn(self._tend_process(self.process))

    def add_worker(self) -> None:
        assert self.process
        worker = Worker(self.process.fork({"helpers": self.plan.helpers}))
        self.workers.append(worker)
        self.wanted = max(self.wanted, len(self.staying))
        self._spawn(self._tend_worker(worker))

    def retire(self, worker: Worker) -> None:
        worker.leaving = True
        if worker.batch is None:
            worker.child.kill()

    def shrink(self) -> None:
        """Give up one worker, a free one if there is any."""
        self.retire(min(self.staying, key=lambda worker: worker.batch is not None))
        self.wanted = len(self.staying)

    def unload(self) -> None:
        self.leaving, self.wanted = True, 0
        for worker in self.workers:
            self.retire(worker)
        if self.process and not self.workers:
            self.process.kill()

    def watch(self, seconds: float) -> None:
        """Called every `seconds`, to end the workers that hang, or that work on for nobody."""
        for worker in self.workers:
            if worker.batch is None or worker.child.state != "ready":
                continue
            is_long = time.monotonic() - worker.since >= self._settings.stall_seconds
            if is_long and all(piece.request.done.done() for piece in worker.batch.pieces):
                self._log.info(
                    f"{self.name}: the clients of worker {worker.child.pid} have all disconnected, so it is "
                    "replaced"
                )
                worker.batch = None
                self.retire(worker)
                continue
            worker.stalled_seconds = worker.stalled_seconds + seconds if worker.child.is_stalled() else 0
            worker.silent_seconds += seconds
            if (
                worker.stalled_seconds >= self._settings.stall_seconds
                or worker.silent_seconds >= self._settings.batch_timeout_seconds
            ):
                self._log.error(f"{self.name}: worker {worker.child.pid} hangs")
                worker.child.kill()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _tend_process(self, process: Child) -> None:
        started, was_ready = time.monotonic(), False
        try:
            await process.ready(self._settings.ready_timeout_seconds)
            self.load_seconds, was_ready = time.monotonic() - started, True
            self.counts["loads"] += 1
            self._log.info(f"{self.name}: loaded in {self.load_seconds:.1f} s")
            self._changed()
            await process.receive()
        except MemfitError as error:
            if not self.leaving:
                self._lost("its model process", error, was_ready)
        finally:
            await process.end()
            # The weights stay in memory for as long as any worker does.
            for worker in self.workers:
                worker.child.kill()
            if others := self.tasks - {asyncio.current_task()}:
                await asyncio.wait(others)
            self.process, self.leaving, self.ready_since = None, False, None
            self.waiting_since = time.monotonic()
            self._changed()

    async def _tend_worker(self, worker: Worker) -> None:
        child, was_ready = worker.child, False
        try:
            await child.ready(self._settings.ready_timeout_seconds)
            self.ready_since = self.ready_since or time.monotonic()
            self._failed_starts, self.error, was_ready = 0, None, True
            self.on_trial = False
            self._log.info(f"{self.name}: worker {child.pid} is ready ({self.ready} of {self.plan.workers})")
            while True:
                self._changed()
                self._hear(worker, await child.receive())
        except MemfitError as error:
            if not worker.leaving or worker.batch:
                self._lost(f"worker {child.pid}", error, was_ready)
        finally:
            child.kill()
            if worker.batch:
                self.batcher.retry(worker.batch)
                self.counts["retried_batches"] += 1
                worker.batch = None
                self._changed()
            await child.end()
            self.workers.remove(worker)
            if self.leaving:
                self.unload()
            self._changed()

    def _hear(self, worker: Worker, reply: Message) -> None:
        worker.silent_seconds = 0
        if "raised" in reply:
            raise Gone(f"failed: {reply['raised']}")
        if "chunk" in reply:
            if worker.batch:
                self.batcher.extend(worker.batch, *reply["chunk"])
            return
        if "outcomes" in reply and worker.batch:
            self._deliver(worker, worker.batch, reply)
        worker.private_bytes = reply.get("private_bytes", worker.private_bytes)
        if worker.private_bytes > self.plan.worker_bytes and not worker.leaving:
            size = format_size(worker.private_bytes)
            self._log.info(f"{self.name}: worker {worker.child.pid} has grown to {size}, so it is replaced")
            worker.leaving = True
        if worker.leaving:
            self.retire(worker)

    def _deliver(self, worker: Worker, batch: Batch, reply: Message) -> None:
        worker.batch, self.active_at = None, time.monotonic()
        worker.tokens += batch.tokens
        spent = self.active_at - worker.since
        seconds, tokens = (_MEMORY_OF_RATE * part for part in self._timing)
        self._timing = seconds + spent, tokens + batch.tokens
        self._core_seconds = _MEMORY_OF_RATE * self._core_seconds + spent * (1 + worker.helpers)
        self.counts.update(reply["counts"], batches=1, helped_batches=int(worker.helpers > 0))
        for outcome in reply["outcomes"]:
            if "raised" in outcome and not outcome["bad_input"]:
                self._log.error(f"{self.name}: {outcome['raised']}")
        self._changed()  # first, so that the worker has its next batch before these answers are written
        self.batcher.deliver(batch, reply["outcomes"])

    def _lost(self, who: str, error: MemfitError, was_ready: bool) -> None:
        self.counts["deaths"] += 1
        is_silent = isinstance(error, Gone)
        self._log.error(f"{self.name}: {who} {error}" if is_silent else f"{self.name}: {error}")
        self._failed_starts += not was_ready
        if is_silent and self._failed_starts < _STARTS_TO_GIVE_UP:
            return
        self._failed_starts, self.paused_until = 0, time.monotonic() + _PAUSE_SECONDS
        self.wanted = self.ready
        if not self.ready:
            self.error = MemfitError(f"{self.name}: {who} {error}") if is_silent else error
            self.on_trial = False
            self.batcher.refuse_all(Failed(f"{self.name} cannot be started: the server's log says why"))
            self.unload()
