"""Shares the cores and the pools' memory among the models, as their load changes."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from logging import Logger
from typing import Final

from memfit.memory.meter import shared_out_bytes
from memfit.serve.options import ServeOptions
from memfit.serve.server.allowance import QueueAllowance
from memfit.serve.server.lending import Lender
from memfit.serve.server.planner import FLOOR_BYTES, HOST, Memory, ServerPlan
from memfit.serve.server.pool import Pool
from memfit.serve.server.processes import ForkServer
from memfit.serve.server.profile import Profile

_WATCH_SECONDS: Final = 0.25
_IDLE_SECONDS: Final = 3.0
# Busy models that do not fit together take turns, each at least this long and this many times its loading.
_TURN_SECONDS, _TURN_LOADS = 2.0, 4
_FRESH_SECONDS, _SAMPLE_SECONDS = 0.5, 5.0


def _with_queue(plan: ServerPlan) -> Memory:
    """What the pools and the queue share."""
    return plan.room + Counter({HOST: plan.queue_bytes})


def _has_been_tried(pool: Pool) -> bool:
    return not pool.on_trial


class Supervisor:
    def __init__(
        self,
        settings: ServeOptions,
        profiles: Mapping[str, Profile],
        plan: ServerPlan,
        fork_server: ForkServer,
        log: Logger,
        uncounted_bytes: int = 0,
        is_over: Callable[[int], bool] = lambda _: False,
    ) -> None:
        """`uncounted_bytes` is the part of this process that is a caller's own.

        `is_over` says whether this process has really passed a size.
        """
        self.settings, self.plan, self._threads = settings, plan, settings.thread_count
        self._fork_server, self._log, self._uncounted_bytes = fork_server, log, uncounted_bytes
        self.counts, self.reloads = defaultdict[str, Counter[str]](Counter), Counter(applied=0, refused=0)
        self.pools = {name: self._make_pool(name, one, plan, settings) for name, one in profiles.items()}
        self.names = set(self.pools)  # with those that are served no longer
        # While models change there are more: those on trial, and those that finish their requests.
        self._everyone, self._retired = list(self.pools.values()), set[Pool]()
        self._shared, self._reserved = _with_queue(plan), Counter[str]()
        # Some connections are left for refusals, and for the routes that only watch.
        requests = min(plan.connections * 7 // 8, settings.max_requests or plan.connections)
        self.allowance = QueueAllowance(
            self.pools, plan.queue_bytes, FLOOR_BYTES, requests, lambda: is_over(self.plan.own_bytes)
        )
        self._lender = Lender(self._everyone, self._threads, plan.together)
        self.preloading: list[Pool] = []
        self.peak_bytes = self._used_bytes = 0
        self._measured_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._is_due = self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._watcher = asyncio.create_task(self._watch())

    async def preload(self) -> None:
        """Start a worker for each model that asks for it, as far as they fit together."""
        for pool in self.pools.values():
            if not pool.options.preload:
                continue
            if self._shortage(pool.plan.memory(1, loading=True)):
                self._log.info(f"{pool.name}: not preloaded, since it does not fit beside the others")
            else:
                self.preloading.append(pool)
                pool.load()
        while any(pool.wanted and not pool.ready for pool in self.preloading):
            await asyncio.sleep(0.01)
        started, self.preloading = self.preloading, []
        if error := next((pool.error for pool in started if pool.error), None):
            raise error

    async def change(
        self, settings: ServeOptions, profiles: Mapping[str, Profile], plan: ServerPlan, unchanged: set[str]
    ) -> None:
        """Start each new pool, and then give them all their names at once. Follow with `end_change`.

        A request stays with the pool that accepted it. If a pool does not start, its error is raised.
        """
        self._shared |= _with_queue(plan)
        self._lower_queue(plan.queue_bytes)  # now either plan's pools have their room
        pools = {}
        for name, profile in profiles.items():
            if name in unchanged and self.pools[name].plan.starts_as(plan.pools[name]):
                pools[name] = self.pools[name]
                continue
            pools[name] = pool = self._make_pool(name, profile, plan, settings)
            self.borrow(pool.plan.memory(1, loading=True)[HOST])
            pool.on_trial, pool.waiting_since = True, time.monotonic()
            self._everyone.append(pool)
            await self._until(partial(_has_been_tried, pool))
            if pool.error:
                raise pool.error
        self.settings, self.plan, self._lender.together = settings, plan, plan.together
        self.pools.clear()
        self.pools.update(pools)
        self.names.update(pools)
        for name, pool in pools.items():
            pool.options, pool.plan = settings.models[name], plan.pools[name]
            while len(pool.staying) > pool.plan.workers:
                pool.shrink()

    async def end_change(self) -> None:
        """Whether or not it was made: the pools with no name end, and the queue gets its memory back."""
        self._retired = set(self._everyone) - set(self.pools.values())
        await self._until(lambda: not self._retired)
        async with self.reserving(self.plan.queue_bytes - self.allowance.size.total):
            self.allowance.resize(self.pools, self.plan.queue_bytes, FLOOR_BYTES)
        for pool in self.pools.values():
            pool.wanted = max(pool.wanted, int(pool.options.preload))

    def borrow(self, size_bytes: int) -> None:
        """Until `end_change`, take what the pools lack of this from the part of the queue that is spare."""
        lacking = self._shortage(Counter({HOST: size_bytes}))[HOST]
        least = max(self.plan.least_queue_bytes, 2 * self.allowance.held_bytes)
        self._lower_queue(max(least, self.allowance.size.total - lacking))

    @asynccontextmanager
    async def reserving(self, size_bytes: int) -> AsyncIterator[None]:
        """Keep memory from the pools, which give it up as they would to a model with requests waiting."""
        self._reserved = Counter({HOST: size_bytes})
        try:
            await self._until(lambda: not self._shortage(Counter()))
            yield
        finally:
            self._reserved = Counter()
            self._changed()

    @property
    def room(self) -> Memory:
        """For the pools."""
        return self._shared - Counter({HOST: max(self.allowance.size.total, self.allowance.held_bytes)})

    @property
    def free_bytes(self) -> int:
        return self.room[HOST] - self.held()[HOST]

    async def close(self) -> None:
        self.used_bytes(fresh=True)
        self._closed = True
        self._watcher.cancel()
        for pool in self._everyone:
            pool.unload()
            for worker in pool.workers:
                worker.batch = None
                worker.child.kill()
        # In order, so that each parent is there to collect its children.
        if tasks := [task for pool in self._everyone for task in pool.tasks]:
            await asyncio.wait(tasks, timeout=2)

    def used_bytes(self, fresh: bool = False) -> int:
        """As the kernel counts the whole tree, with shared pages counted once."""
        if fresh or time.monotonic() - self._measured_at > _FRESH_SECONDS:
            pids = [os.getpid(), self._fork_server.pid]
            for pool in self._everyone:
                pids += [pool.process.pid if pool.process else None, *(one.child.pid for one in pool.workers)]
            self._used_bytes = max(0, sum(map(shared_out_bytes, filter(None, pids))) - self._uncounted_bytes)
            self._measured_at, self.peak_bytes = time.monotonic(), max(self.peak_bytes, self._used_bytes)
        return self._used_bytes

    def held(self, settled: bool = False) -> Memory:
        return sum((pool.memory(settled) for pool in self._everyone), Counter())

    def _make_pool(self, name: str, profile: Profile, plan: ServerPlan, settings: ServeOptions) -> Pool:
        parts = self._fork_server, self._changed, self._log, self.counts[name]
        return Pool(name, profile, plan.pools[name], settings, *parts)

    def _lower_queue(self, size_bytes: int) -> None:
        """With no floors, since it may be too small for one each of the old models and the new."""
        self.allowance.resize(self.pools, min(size_bytes, self.allowance.size.total), 0)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed()
            await asyncio.sleep(0.01)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for pool in self._everyone:
                pool.watch(_WATCH_SECONDS)
            is_busy = any(pool.is_busy for pool in self._everyone)
            if is_busy and time.monotonic() - self._measured_at > _SAMPLE_SECONDS:
                self.used_bytes()
            self._changed()

    def _changed(self) -> None:
        """Requests that arrive in one turn of the loop are looked at together."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._settle)

    def _settle(self) -> None:
        self._is_due = False
        if not self._closed:
            self._dispatch()
            self._staff()

    def _dispatch(self) -> None:
        now, starting = time.monotonic(), []
        self._lender.observe(now)
        while waiting := [pool for pool in self._everyone if self._can_dispatch(pool)]:
            if self._lender.must_wait(now):
                break
            pool = min(waiting, key=lambda pool: pool.running)
            sharers = min(self._cores_for(pool), sum(worker.is_free for worker in pool.workers))
            starting.append((pool, pool.assign(sharers)))
        if starting:
            self._lender.lend(starting, now)
        for _, worker in starting:
            worker.start()

    def _can_dispatch(self, pool: Pool) -> bool:
        if not (pool.batcher and any(worker.is_free for worker in pool.workers) and self._cores_for(pool)):
            return False
        due = pool.batcher.oldest_arrival + self.settings.batch_wait_ms / 1000 - time.monotonic()
        if due <= 0 or pool.batcher.tokens >= pool.plan.way.batch_tokens:
            return True
        if not self._timer or not self._loop.time() < self._timer.when() <= self._loop.time() + due + 1e-4:
            self._timer = self._loop.call_later(due, self._changed)
        return False

    def _cores_for(self, pool: Pool) -> int:
        """How many more batches it may run. A busy model has its even share, and one batch at the least."""
        pools = self._everyone
        share = max(1, self._threads // max(1, sum(other.is_busy for other in pools)))
        return max(0, share - pool.running, self._threads - sum(other.running for other in pools))

    def _staff(self) -> None:
        now = time.monotonic()
        for pool in [pool for pool in self._retired if not pool.is_busy]:
            if pool.process:
                pool.unload()
            else:
                self._retired.remove(pool)
                self._everyone.remove(pool)
        if self._reserved:
            self._claim(None, Counter(), is_first=True)
        pools = [pool for pool in self._everyone if now >= pool.paused_until]
        loaded = [one for one in pools if one.process and one.process.state == "ready" and not one.leaving]
        for pool in loaded:
            if not pool.workers:  # its room is kept
                pool.add_worker()
        unloaded = [pool for pool in pools if pool.process is None and (pool.is_needed or pool.wanted)]
        for pool in sorted(unloaded, key=lambda pool: pool.waiting_since):
            if self._claim(pool, pool.plan.memory(1, loading=True), is_first=pool.is_needed):
                pool.load()
            elif pool.is_needed:
                return  # nobody else may take what is being freed for it
        for pool in loaded:
            count, staying = len(pool.workers), len(pool.staying)
            is_short = pool.batcher and not any(worker.is_free for worker in pool.workers)
            wants = staying < pool.wanted or (is_short and pool.ready == staying and self._cores_for(pool))
            if not wants or count >= pool.plan.workers or pool.leaving:
                continue
            if self._claim(pool, pool.plan.memory(count + 1) - pool.plan.memory(count), is_first=False):
                pool.add_worker()

    def _shortage(self, need: Memory, settled: bool = False) -> Memory:
        return self.held(settled) + self._reserved + need - self.room

    def _claim(self, pool: Pool | None, need: Memory, is_first: bool) -> bool:
        """Whether `need` is free now. If not, others are asked to make room. A reload has no pool."""
        if not self._shortage(need):
            return True
        others = sorted(set(self._everyone) - {pool}, key=lambda other: other.active_at)
        idle = [other for other in others if self._is_idle(other)]
        if not is_first:
            offered = sum((other.memory(settled=True) for other in idle), Counter[str]())
            if not (pool and pool.batcher) or self._shortage(need, settled=True) - offered:
                return False
        for other, give_up in self._sacrifices(
            idle, others if is_first else [], pool.name if pool else "a reload"
        ):
            if not (shortage := self._shortage(need, settled=True)):
                break
            if shortage.keys() & other.memory(settled=True).keys():
                give_up()
        return False

    def _sacrifices(
        self, idle: list[Pool], busy: list[Pool], claimant: str
    ) -> Iterator[tuple[Pool, Callable[[], None]]]:
        """The cheapest first: spare workers before whole models, and idle models before busy ones."""
        for group in (idle, busy):
            for pool in group:
                for _ in pool.staying[1:]:
                    yield pool, pool.shrink
            for pool in group:
                if self._has_had_its_turn(pool):
                    yield pool, partial(self._evict, pool, claimant)

    def _evict(self, pool: Pool, claimant: str) -> None:
        self._log.info(f"{pool.name}: unloaded, to free memory for {claimant}")
        pool.counts["evictions"] += 1
        pool.unload()

    def _is_idle(self, pool: Pool) -> bool:
        since = max(pool.active_at, pool.ready_since or time.monotonic())
        return not pool.is_busy and time.monotonic() - since >= _IDLE_SECONDS

    def _has_had_its_turn(self, pool: Pool) -> bool:
        if pool.ready_since is None:
            return False
        turn_seconds = max(_TURN_SECONDS, _TURN_LOADS * pool.load_seconds)
        return not pool.is_busy or time.monotonic() - pool.ready_since >= turn_seconds
