"""Lends idle cores to batches as they start. A loan cannot be called in: it lasts until its batch ends."""

from collections.abc import Collection, Sequence
from typing import Final

from memfit.serve.server.planner import QUERY_THREADS
from memfit.serve.server.pool import Pool, Worker

# Clients that wait for their answers are soon back, so a crowd is remembered for this long.
_CROWD_SECONDS: Final = 0.1
# A batch that should take longer than this gets only cores that no other worker could use.
_SHORT_SECONDS: Final = 0.25
# After this, nobody waits for lent cores: the batch was misjudged, or its worker hangs.
_OVERDUE_SECONDS: Final = 1.0
_TOKENS_A_THREAD: Final = 32  # past `QUERY_THREADS`


class Lender:
    def __init__(self, pools: Collection[Pool], threads: int, together: bool) -> None:
        """`together` says whether all the models can be loaded at once."""
        self._pools, self._threads, self.together = pools, threads, together
        self._crowd = 0
        self._crowd_ended: dict[int, float] = {}  # when there last were so many

    def observe(self, now: float) -> None:
        """Call it after every change, before batches are cut."""
        self._crowd_ended[self._crowd] = now
        self._crowd = sum(map(_wanted_cores, self._pools))

    def must_wait(self, now: float) -> bool:
        """Whether another batch would pass the job's threads, until a loan comes back."""
        workers = self._workers()
        return sum(worker.cores for worker in workers) >= self._threads and any(
            worker.cores > 1 and now - worker.since < _OVERDUE_SECONDS for worker in workers
        )

    def lend(self, starting: Sequence[tuple[Pool, Worker]], now: float) -> None:
        """Sets each worker's `helpers`. Every batch that can start now has its own core already."""
        lately = [crowd for crowd, ended in self._crowd_ended.items() if now - ended < _CROWD_SECONDS]
        workers = self._workers()
        share = -(-self._threads // max(1, self._crowd, *lately, sum(one.cores > 0 for one in workers)))
        idle = self._threads - sum(worker.cores for worker in workers)
        for pool, worker in starting:
            assert worker.batch
            useful = max(QUERY_THREADS, worker.batch.tokens // _TOKENS_A_THREAD)
            helpers = max(0, min(pool.plan.helpers, idle, share - 1, useful - 1))
            if helpers and pool.core_seconds(worker.batch) > _SHORT_SECONDS * (1 + helpers):
                helpers = max(0, min(helpers, idle - self._could_start()))
            worker.helpers, idle = helpers, idle - helpers

    def _workers(self) -> list[Worker]:
        return [worker for pool in self._pools for worker in pool.workers]

    def _could_start(self) -> int:
        """How many more batches the plans allow. A model that must take turns waits for memory anyway."""
        pools = (pool for pool in self._pools if self.together or pool.process)
        return sum(pool.plan.workers - pool.running for pool in pools)


def _wanted_cores(pool: Pool) -> int:
    """One for each request that is open, as far as there are workers."""
    running = sum(len(worker.batch.pieces) for worker in pool.workers if worker.batch)
    return min(running + len(pool.batcher), pool.ready)
