"""A process group over torch.distributed's gloo.

A rank may rightly wait hours for another that has more to embed, so the work itself has no timeout. Instead a
thread of each rank keeps a pulse with the others, on connections of its own. The pulse notices a rank that
has died or fallen silent, and carries one rank's error to all.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.errors import MemfitError
from memfit.job.children import error_as_json, error_from_json
from memfit.memory.sizes import MIB
from memfit.train.distributed.exchange import BOX_BYTES
from memfit.train.distributed.process_group import ProcessGroup, Ranks
from memfit.train.distributed.rendezvous import connect

SILENT_SECONDS = 60.0
_BEAT_SECONDS, _FOREVER = 0.5, timedelta(days=20)
_GLANCE = timedelta(seconds=0.2)  # Python handles signals only between two waits
_WORKING, _FINISHED, _FAILED = range(3)
_LARGE_BYTES, _INBOX_BYTES = MIB, 4 * MIB
_RESUMES = "run the job again, and it goes on from its last checkpoint"


class LostRank(MemfitError):
    """Another rank has gone without saying why."""

    _remoteness = 2


@contextmanager
def joined(ranks: Ranks) -> Iterator[ProcessGroup]:
    """The block ends well on every rank, or on none."""
    store, groups = connect(ranks, {"pulse": SILENT_SECONDS, "work": _FOREVER.total_seconds()})
    group = _Working(ranks, *groups)
    try:
        yield group
    except BaseException as error:
        group.leave(error)
        raise
    else:
        group.leave(None)
        group.check()
    finally:
        group.close()
        del store, groups


class _Gloo(ProcessGroup):
    def __init__(self, ranks: Ranks, backend: Any) -> None:
        super().__init__(ranks)
        self._backend = backend

    def all_reduce(self, values: NDArray[Any]) -> None:
        if values.size:
            self._run(self._backend.allreduce, [torch.from_numpy(values)])

    def broadcast(self, values: NDArray[Any], source: int = 0) -> None:
        if values.size:
            self._run(self._backend.broadcast, torch.from_numpy(values), source)

    def hang_up(self) -> None:
        """End whatever is waiting. gloo has no call for it, but a timeout closes all its connections."""
        for other in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                self._backend.recv([torch.zeros(1)], other, 1).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._backend = None

    def _run(self, start: Callable[..., Any], *arguments: object) -> None:
        start(*arguments).wait()


class _Working(_Gloo):
    buffer_bytes = 12 * MIB  # gloo's code, its threads, and the pieces of a sum

    def __init__(self, ranks: Ranks, pulse: Any, backend: Any) -> None:
        super().__init__(ranks, backend)
        self._pulse = _Gloo(ranks, pulse)
        self._ending: SimpleQueue[MemfitError | None] = SimpleQueue()
        self._verdict: MemfitError | None = None
        self._inbox, self._coming = np.empty(_INBOX_BYTES, np.uint8), list[Any]()
        self._thread = threading.Thread(target=self._beat, name="memfit pulse", daemon=True)
        self._thread.start()

    def expect(self, values: NDArray[Any]) -> None:
        if self._swaps(values) and not self.ranks.exchange:
            self._coming.append(self._receive(values.reshape(-1)[: _INBOX_BYTES // values.itemsize]))

    def all_reduce(self, values: NDArray[Any]) -> None:
        if not self._swaps(values):
            super().all_reduce(values)
            return
        # Two ranks just swap their numbers: as many bytes as gloo's ring sends, in 60% of its time.
        exchange = self.ranks.exchange
        flat, count = values.reshape(-1), (BOX_BYTES if exchange else _INBOX_BYTES) // values.itemsize
        for own in (flat[start : start + count] for start in range(0, len(flat), count)):
            own += exchange.swap(self.rank, own, self.check) if exchange else self._swap(own)

    def _swap(self, own: NDArray[Any]) -> NDArray[Any]:
        """No signal ends these waits, but only gradients are so large, and the ranks are then in step."""
        coming = self._coming.pop() if self._coming else self._receive(own)
        with self._failures():
            self._backend.send([torch.from_numpy(own)], 1 - self.rank, 0).wait(_FOREVER)
            coming.wait(_FOREVER)
        return self._inbox[: own.nbytes].view(own.dtype)

    def _swaps(self, values: NDArray[Any]) -> bool:
        return self.size == 2 and values.nbytes >= _LARGE_BYTES

    def _receive(self, like: NDArray[Any]) -> Any:
        room = torch.from_numpy(self._inbox[: like.nbytes].view(like.dtype))
        with self._failures():
            return self._backend.recv([room], 1 - self.rank, 0)

    def check(self) -> None:
        if self._verdict:
            raise self._verdict

    def leave(self, error: BaseException | None) -> None:
        """Waits until every rank has finished, or all know of a failure."""
        if error is not None and not isinstance(error, MemfitError):
            why = f"failed with {error!r}" if isinstance(error, Exception) else "was stopped"
            error = MemfitError(f"it {why}: {_RESUMES}")
        self._ending.put(error)
        self._thread.join()

    def close(self) -> None:
        if not self._thread.is_alive():
            self._coming.clear()
            self._pulse.close()
            super().close()

    def _run(self, start: Callable[..., Any], *arguments: object) -> None:
        with self._failures():
            work = start(*arguments)
            while not work.is_completed():
                with suppress(RuntimeError):
                    work.wait(_GLANCE)
            work.wait()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.leave(self._lost())  # the pulse may know more
            raise self._verdict or self._lost() from None

    def _beat(self) -> None:
        own, error = _WORKING, None
        try:
            while True:
                with suppress(Empty):
                    error = self._ending.get(timeout=_BEAT_SECONDS if own == _WORKING else 0)
                    own = _FAILED if error else _FINISHED
                states = np.zeros(self.size, np.int32)
                states[self.rank] = own
                self._pulse.all_reduce(states)
                if (states == _FINISHED).all():
                    return
                if (states == _FAILED).any():
                    source = int(states.argmax())
                    told = self._pulse.broadcast_object(error and error_as_json(error), source)
                    self._verdict = error_from_json(told, source)
                    break
        except RuntimeError:
            self._verdict = self._lost()
            self._pulse.hang_up()
        self.hang_up()

    def _lost(self) -> LostRank:
        other = f"rank {1 - self.rank}" if self.size == 2 else f"one of the other {self.size - 1} ranks"
        return LostRank(f"rank {self.rank} lost {other}, which was killed or cannot be reached: {_RESUMES}")
