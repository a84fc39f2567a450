"""Threads that run calls in the order given.

Not `concurrent.futures`: it takes locks in Python code, and a Ctrl-C that lands while one is held leaves
the pool hung for good. These threads share nothing but `SimpleQueue`s, whose methods are atomic.
"""

import _thread
import os
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from memfit.errors import MemfitError

Call = Callable[[], object]
_THREAD_NAME = "memfit"
_Ends = SimpleQueue[BaseException | None]


class Pending:
    """Calls that have been handed to a thread pool."""

    def __init__(self, ends: _Ends, count: int) -> None:
        self._ends, self._count, self._process = ends, count, os.getpid()

    def wait(self) -> None:
        """For all of them, even after one has failed: the buffers that they write may be reused next."""
        if self._process != os.getpid():
            raise MemfitError("these rows were started before the process forked: call predict again here")
        errors = [self._ends.get() for _ in range(self._count)]
        self._count = 0
        if error := next(filter(None, errors), None):
            raise error


class ThreadPool:
    """Its threads start with the first calls, and again after `dismiss` or a fork."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []
        self._calls: SimpleQueue[tuple[Call, _Ends] | None] = SimpleQueue()

    def hire(self, count: int) -> None:
        """Start up to `count` more threads. Once all have started, two threads may `submit` at once."""
        if self._process != os.getpid():
            self._reset()
        for _ in range(min(self._size - len(self._threads), count)):
            thread = threading.Thread(target=_serve, args=(self._calls,), name=_THREAD_NAME, daemon=True)
            thread.start()
            self._threads.append(thread)

    def submit(self, calls: Iterable[Call]) -> Pending:
        ends: _Ends = SimpleQueue()
        work = [(call, ends) for call in calls]
        self.hire(len(work))
        for item in work:
            self._calls.put(item)
        return Pending(ends, len(work))

    def dismiss(self) -> None:
        """Finish the calls given so far, and end the threads."""
        if self._process == os.getpid():
            self._calls.put(None)
            for thread in self._threads:
                if thread is not threading.current_thread():  # the garbage collector runs on any thread
                    thread.join()
        self._reset()


class CallingThread(ThreadPool):
    """In place of a pool of one thread, where the caller would only wait: `submit` runs the calls itself."""

    def hire(self, count: int) -> None:
        pass

    def submit(self, calls: Iterable[Call]) -> Pending:
        for call in calls:
            call()
        return Pending(SimpleQueue(), 0)


def off_pool(call: Call) -> None:
    """For a finalizer that waits for a pool. The garbage collector may run it on that pool's own thread."""
    if threading.current_thread().name == _THREAD_NAME:
        _thread.start_new_thread(call, ())  # `threading` would take a lock that this thread may hold
    else:
        call()


def _serve(calls: SimpleQueue[tuple[Call, _Ends] | None]) -> None:
    while item := calls.get():
        call, ends = item
        try:
            call()
        except BaseException as error:
            ends.put(error)
        else:
            ends.put(None)
        del item, call
    calls.put(None)  # for the next thread
