"""A loaded model, of text or of series: it takes waves of sequences, and runs them on threads of its own."""

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from memfit.errors import MemfitError
from memfit.job.thread_pool import Pending, ThreadPool
from memfit.memory.allocator import trim

Input = TypeVar("Input")


@dataclass(frozen=True)
class Layout:
    """How a runner spends memory."""

    resident: bool
    threads: int
    wave_tokens: int  # the most that one `submit` takes

    @property
    def weights(self) -> str:
        return "resident" if self.resident else "streamed"

    def describe(self) -> dict[str, Any]:
        """For the receipt."""
        return {"weights": self.weights, "threads": self.threads, "batch_tokens": self.wave_tokens}


@dataclass
class Helpers:
    """Threads that join in the work of a runner with one thread. They hold no tile, so they cost little."""

    threads: ThreadPool
    count: int = 0  # of those that may join now


class Wave(Generic[Input]):
    """Sequences on their way through the model."""

    pending: Pending

    def __init__(self, sequences: Sequence[Input], head: Any = None) -> None:
        self.sequences, self.head = sequences, head
        self.outputs: list[Any] = [None] * len(sequences)
        self.stop = ctypes.c_int()  # the kernels watch it too

    def cancel(self) -> None:
        self.stop.value = 1

    def result(self) -> list[Any]:
        """The output for each sequence, in order."""
        self.pending.wait()
        return self.outputs

    def check(self) -> None:
        if self.stop.value:
            raise MemfitError("nobody is waiting for these rows any more")

    def finish(self, members: Iterable[int], outputs: Iterable[Any]) -> None:
        for member, output in zip(members, outputs, strict=True):
            self.outputs[member] = output


class Runner(ABC, Generic[Input]):
    """It may be used from many threads, and after a fork."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.helpers: Helpers | None = None  # only the encoder has a use for them
        self.inline = False  # set it, and `release`: then an encoder of one thread runs a wave in `submit`
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may have copied one that was held
        self._closed = False

    def submit(self, sequences: Sequence[Input], head: Any = None) -> Wave[Input]:
        """Start on `sequences`, after the waves submitted before them.

        A `head` reduces them in place of the runner's own, of which it is a copy with other options.
        """
        wave = Wave(sequences, head)
        with self._lock():
            if self._closed:
                raise MemfitError("this model has been closed: call memfit.load again")
            wave.pending = self._start(wave)
        return wave

    def release(self, layout: Layout | None = None) -> None:
        """Wait for the submitted waves, even cancelled ones, and give up threads and buffers until the next.

        A job that sheds memory gives a leaner `layout`. It may give up resident weights, but not take them.
        """
        with self._lock():
            self._rest(layout or self.layout)
            self.layout = layout or self.layout
        trim()

    def close(self) -> None:
        with self._lock():
            self._closed = True
            self._rest(self.layout)
            self._unload()
        trim()

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @abstractmethod
    def _start(self, wave: Wave[Input]) -> Pending: ...

    @abstractmethod
    def _rest(self, layout: Layout) -> None: ...

    @abstractmethod
    def _unload(self) -> None: ...
