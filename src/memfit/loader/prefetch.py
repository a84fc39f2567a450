"""Runs a generator in a thread, a bounded way ahead of whoever takes its items.

Items are handed over in bundles, since waking a thread costs as much as a small batch.
"""

import atexit
import contextlib
import threading
import time
from collections import deque
from collections.abc import Generator
from queue import SimpleQueue
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """The threads share only `SimpleQueue`s and a deque, which a Ctrl-C cannot leave locked."""

    def __init__(self, items: Generator[Item, None, None], bundle: int, bundles: int) -> None:
        self.busy_seconds = 0.0
        self.closed = False
        self._made: SimpleQueue[deque[Item] | BaseException | None] = SimpleQueue()
        self._orders: SimpleQueue[int] = SimpleQueue()
        # For the thread to drop. Freeing a tensor gives up the GIL, and winning it back would cost the
        # taker more than all else that it does here.
        self._used: deque[Item] = deque()
        self._bundle = bundle
        self._taken: deque[Item] = deque()
        for size in (1, *[bundle] * (bundles - 1)):  # the first item goes alone, to arrive soonest
            self._orders.put(size)
        self._thread = threading.Thread(target=self._run, args=(items,), name="memfit-loader", daemon=True)
        # A daemon thread that is inside torch when Python ends aborts the process.
        atexit.register(self.close)
        self._thread.start()

    def take(self) -> Item | None:
        """None at the end. What the generator raised is raised here, after the items before it."""
        while not self._taken:
            made = self._made.get()
            if made is None:
                return None
            if isinstance(made, BaseException):
                raise made
            self._taken = made
        self._used.append(item := self._taken.popleft())
        if not self._taken:
            self._orders.put(self._bundle)
        return item

    def close(self) -> None:
        if self.closed:  # as at exit, when the modules used below may be gone
            return
        self.closed = True
        self._orders.put(0)
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:  # the garbage collector can run in any thread
            self._thread.join()
        self._taken.clear()
        self._used.clear()
        self._made = SimpleQueue()

    def _run(self, items: Generator[Item, None, None]) -> None:
        ending: BaseException | None = None
        try:
            with contextlib.closing(items):
                while (size := self._orders.get()) and not self.closed and self._make(items, size):
                    pass
        except BaseException as error:
            ending = error
        self._made.put(ending)

    def _make(self, items: Generator[Item, None, None], size: int) -> bool:
        """Whether there may be more."""
        started, made = time.perf_counter(), deque[Item]()
        try:
            for _ in range(size):
                while len(self._used) > 1:  # the taker still holds the last
                    self._used.popleft()
                if (item := next(items, None)) is None:
                    return False
                made.append(item)
            return True
        finally:
            self.busy_seconds += time.perf_counter() - started
            self._made.put(made)
