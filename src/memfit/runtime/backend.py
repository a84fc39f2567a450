"""What every backend is: it states what each way to run costs, and then runs waves of sequences."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from memfit.errors import MemfitError
from memfit.job.thread_pool import Pending
from memfit.memory.allocator import trim
from memfit.memory.footprint import Parts
from memfit.models.weights import Floats, Weights
from memfit.runtime.tiles import Tile
from memfit.tokenize.tokenizer import TokenSequence


class Head(Protocol):
    """Reduces the model's output to what a task keeps. It runs on the backend's threads.

    If it has a true `last_token_only`, a backend may cut each sequence down to its last token.
    If it has a true `takes_pooler`, a backend that runs the model's own pooler gives that layer's output.
    """

    @property
    def first_token_only(self) -> bool:
        """If so, the tile that `reduce` gets has one row for each sequence."""

    @property
    def mean_of_layers(self) -> bool:
        """If so, `reduce` gets the mean of the embeddings and of every layer's states."""

    def load_head(self, weights: Weights) -> None: ...

    def reducing_bytes(self, tile_tokens: int) -> int:
        """The most that `reduce` takes for a moment, on one thread."""

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        """One output for each of `tile.members`. None may be a view of `states`."""


@dataclass(frozen=True)
class Layout:
    """How a backend spends memory."""

    resident: bool
    threads: int
    wave_tokens: int  # the most that one `submit` takes


class Wave:
    """Sequences on their way through the model."""

    pending: Pending

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        self.sequences = sequences
        self.lengths = [len(sequence.ids) for sequence in sequences]
        self.outputs: list[Any] = [None] * len(sequences)
        self.cancelled = False

    def result(self) -> list[Any]:
        """The head's output for each sequence, in order."""
        self.pending.wait()
        return self.outputs

    def check(self) -> None:
        if self.cancelled:
            raise MemfitError("nobody is waiting for these rows any more")

    def finish(self, head: Head, tile: Tile, states: Floats) -> None:
        for member, output in zip(tile.members, head.reduce(tile, states), strict=True):
            self.outputs[member] = output


class Runner(ABC):
    """A loaded model. It may be used from many threads, and after a fork."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may have copied one that was held
        self._closed = False

    def submit(self, sequences: Sequence[TokenSequence]) -> Wave:
        """Start on `sequences`, after the waves submitted before them."""
        wave = Wave(sequences)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._closed:
                raise MemfitError("this model has been closed: call memfit.load again")
            wave.pending = self._start(wave)
        return wave

    def release(self, layout: Layout | None = None, *, closing: bool = False) -> None:
        """Finish the submitted waves, then give up threads and buffers until the next one.

        Later waves run with `layout`, which may give up resident weights but not bring them back.
        """
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._closed |= closing
            self._rest(layout or self.layout, closing)
            self.layout = layout or self.layout
        trim()

    @abstractmethod
    def _start(self, wave: Wave) -> Pending: ...

    @abstractmethod
    def _rest(self, layout: Layout, closing: bool) -> None: ...


class Backend(Protocol):
    """All but `open` is arithmetic."""

    @property
    def tile_tokens(self) -> int:
        """The most tokens that a thread works on at once, under the leanest layout."""

    def layouts(self, threads: int) -> list[Layout]: ...

    def speed(self, layout: Layout) -> float:
        """In cores."""

    def held(self, layout: Layout) -> Parts:
        """Memory from loading to the end."""

    def loading_bytes(self, layout: Layout) -> int: ...

    def running(self, layout: Layout, head: Head) -> Parts:
        """Memory that `Runner.release` gives up."""

    def describe(self, layout: Layout) -> dict[str, Any]:
        """For the receipt."""

    def flops(self, length: int) -> int:
        """Of the matrix products for one sequence."""

    def open(self, head: Head, layout: Layout) -> Runner: ...
