"""Schedules waves of sequences over threads, with the weights resident or streamed."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

from memfit.backends.encoder.costs import TILE_TOKENS, EncoderCosts
from memfit.backends.encoder.embeddings import Embeddings
from memfit.backends.encoder.layers import Attention, Layer, LayerBuffer, TileRun
from memfit.backends.encoder.runtime import allocate
from memfit.backends.encoder.tiles import Tile, pack
from memfit.memory.allocator import trim
from memfit.models.weights import Floats, Weights
from memfit.text.tokenizer import TokenSequence


class Head(Protocol):
    """Reduces the last layer's states to what a task keeps. It runs on the worker threads."""

    @property
    def first_token_only(self) -> bool:
        """If so, the last layer skips every other token, and the tile has one row a sequence."""

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        """One output for each of `tile.members`. None may be a view of `states`."""


@dataclass(frozen=True)
class Layout:
    """How the encoder spends memory."""

    resident: bool
    threads: int
    wave_tokens: int  # the most that one `submit` takes


class Wave:
    """Sequences on their way through the model."""

    def __init__(self, sequences: Sequence[TokenSequence], threads: int) -> None:
        self.sequences = sequences
        self.tiles = pack([len(sequence.ids) for sequence in sequences], TILE_TOKENS, threads)
        self.outputs: list[Any] = [None] * len(sequences)
        self.futures: list[Future[None]] = []
        self.cancelled = False

    def result(self) -> list[Any]:
        """The head's output for each sequence, in order."""
        for future in self.futures:
            future.result()
        return self.outputs

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError


class Encoder:
    """With resident weights, a thread takes a tile through every layer and never waits for another.

    With streamed weights, one layer is held at a time and the whole wave passes through it, so a layer
    is read from disk once a wave, however little of the file the page cache keeps.
    """

    def __init__(self, costs: EncoderCosts, weights: Weights, head: Head, layout: Layout) -> None:
        self._costs, self._weights, self._head = costs, weights, head
        self._spec = spec = costs.spec
        for number in range(spec.layers):
            for name, shape in spec.layer_tensors(number).values():
                weights.require(name, shape)
        self._embeddings = Embeddings(spec, weights, costs.max_length)
        self._attention = Attention(costs, weights)
        self._resident: list[Layer] = []
        self._streaming: tuple[LayerBuffer, Layer, Floats] | None = None
        self._pools: tuple[ThreadPoolExecutor, ThreadPoolExecutor] | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._local = threading.local()
        self.layout = layout
        if layout.resident:
            buffer = LayerBuffer(costs, weights)
            for number in range(spec.layers):
                self._resident.append(buffer.resident_layer(number))
                trim()

    def submit(self, sequences: Sequence[TokenSequence]) -> Wave:
        """Start on `sequences`, after the waves submitted before them."""
        wave = Wave(sequences, self.layout.threads)
        with self._lock:
            if self._pools is None or self._owner != os.getpid():  # threads do not survive a fork
                self._owner = os.getpid()
                self._pools = ThreadPoolExecutor(self.layout.threads, "memfit"), ThreadPoolExecutor(1)
            workers, conductor = self._pools
            if self.layout.resident:
                wave.futures = [workers.submit(self._run_tile, wave, tile) for tile in wave.tiles]
            elif wave.tiles:
                wave.futures = [conductor.submit(self._stream, wave, workers)]
        return wave

    def release(self, layout: Layout | None = None) -> None:
        """Finish the submitted waves, then give up threads and buffers until the next one.

        Later waves run with `layout`, which may give up resident weights but not bring them back.
        """
        with self._lock:
            if self._pools and self._owner == os.getpid():
                for pool in reversed(self._pools):
                    pool.shutdown()
            self._pools = self._streaming = None
            self._local = threading.local()
            self.layout = layout or self.layout
            if not self.layout.resident:
                self._resident = []
        trim()

    def close(self) -> None:
        self.release(Layout(resident=False, threads=1, wave_tokens=0))
        self._weights.close()

    def _run_tile(self, wave: Wave, tile: Tile) -> None:
        states = self._buffer("states", self._costs.tile_tokens * self._spec.hidden)
        states = states[: tile.tokens * self._spec.hidden].reshape(tile.tokens, -1)
        self._pass(wave, tile, states, 0, self._resident)

    def _stream(self, wave: Wave, workers: ThreadPoolExecutor) -> None:
        wave.check()
        spec, ends = self._spec, list(accumulate(tile.tokens for tile in wave.tiles))
        if self._streaming is None or len(self._streaming[2]) < ends[-1]:
            self._streaming = None
            buffer, rows = LayerBuffer(self._costs, self._weights), max(self.layout.wave_tokens, ends[-1])
            self._streaming = buffer, buffer.streamed_layer(), allocate(rows * spec.hidden).reshape(rows, -1)
        buffer, layer, states = self._streaming
        for number in range(spec.layers):
            _join([workers.submit(buffer.load, number, role) for role in buffer.arrays])
            steps = [
                workers.submit(self._pass, wave, tile, states[end - tile.tokens : end], number, [layer])
                for tile, end in zip(wave.tiles, ends, strict=True)
            ]
            self._weights.prefetch(
                name for name, _ in spec.layer_tensors((number + 1) % spec.layers).values()
            )
            _join(steps)

    def _pass(self, wave: Wave, tile: Tile, states: Floats, first: int, layers: Sequence[Layer]) -> None:
        """Take a tile through `layers`, of which the first has the number `first`."""
        wave.check()
        scratch = self._buffer("scratch", self._costs.scratch_floats)
        if first == 0:
            self._embeddings.write(tile, wave.sequences, states, scratch)
        ends = first + len(layers) == self._spec.layers
        shortened = ends and self._head.first_token_only
        prepare = partial(TileRun, self._attention, self._spec.inner, tile, states, scratch)
        if whole := layers[: len(layers) - shortened]:
            tile_run = prepare(first_only=False)
            for layer in whole:
                wave.check()
                tile_run.run(layer)
        if shortened:
            prepare(first_only=True).run(layers[-1])
            tile = tile.first_tokens()
        if ends:
            outputs = self._head.reduce(tile, states[: tile.tokens])
            for member, output in zip(tile.members, outputs, strict=True):
                wave.outputs[member] = output

    def _buffer(self, name: str, floats: int) -> Floats:
        """The calling thread's own."""
        buffers: dict[str, Floats] = self._local.__dict__
        if name not in buffers:
            buffers[name] = allocate(floats)
        return buffers[name]


def _join(futures: list[Future[None]]) -> None:
    """Wait for all, even after one has failed: the buffers that they write are about to be reused."""
    wait(futures)
    for future in futures:
        future.result()
