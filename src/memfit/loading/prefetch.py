"""Runs a generator in a thread, a bounded way ahead of whoever takes its items."""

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
    """The threads share only `SimpleQueue`s, which a Ctrl-C cannot leave locked."""

    def __init__(self, items: Generator[Item, None, None], bundle: int, bundles: int) -> None:
        self.busy_seconds = 0.0
        self.closed = False
        self._made: SimpleQueue[deque[Item] | BaseException | None] = SimpleQueue()
        # How many items to make, and used ones to drop. Freeing a tensor gives up the GIL, and winning it
        # back would cost the taker more than all else that it does here.
        self._orders: SimpleQueue[tuple[int, list[Item]]] = SimpleQueue()
        self._used: list[Item] = []
        self._bundle = bundle
        self._taken: deque[Item] = deque()
        for size in (1, *[bundle] * (bundles - 1)):  # the first item goes alone, to arrive soonest
            self._orders.put((size, []))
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
        item = self._taken.popleft()
        if not self._taken:
            self._orders.put((self._bundle, self._used))
            self._used = []
        self._used.append(item)
        return item

    def close(self) -> None:
        self.closed = True
        self._orders.put((0, []))
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:  # the garbage collector can run in any thread
            self._thread.join()
        self._taken.clear()
        self._used.clear()
        self._made, self._orders = SimpleQueue(), SimpleQueue()

    def _run(self, items: Generator[Item, None, None]) -> None:
        ending: BaseException | None = None
        orders = self._orders
        try:
            with contextlib.closing(items):
                while not self.closed:
                    size, used = orders.get()
                    used.clear()
                    if self.closed or not self._make(items, size):
                        break
        except BaseException as error:
            ending = error
        self._made.put(ending)

    def _make(self, items: Generator[Item, None, None], size: int) -> bool:
        """Whether there may be more."""
        started, made = time.perf_counter(), deque[Item]()
        try:
            for item in items:
                made.append(item)
                if len(made) == size:
                    return True
            return False
        finally:
            self.busy_seconds += time.perf_counter() - started
            self._made.put(made)
