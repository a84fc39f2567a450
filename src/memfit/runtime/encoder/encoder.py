"""Schedules waves of sequences over threads, with the weights resident or streamed."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from memfit.job.thread_pool import Call, Pending, ThreadPool
from memfit.memory.buffers import allocate
from memfit.models.weights import Floats, Weights
from memfit.runtime.backend import Head, TextWave
from memfit.runtime.kernels import (
    TILE_TOKENS,
    BlockRun,
    Embeddings,
    EncoderCosts,
    Layer,
    Layers,
    LayerStream,
    TileRun,
)
from memfit.runtime.runner import Layout, Runner
from memfit.runtime.tiles import Tile, pack
from memfit.tokenize.tokenizer import TokenSequence

_Placed = tuple[Tile, Floats]  # with its states, and perhaps their sum over the layers: [plane, row, width]


@dataclass(frozen=True)
class _Block:
    """One thread's share of a long text."""

    planes: Floats
    positions: range
    memory: Floats  # the whole text's keys and values


def long_tokens(layout: Layout, max_length: int) -> int:
    """Texts longer than a tile are shared among the threads, this many tokens of them at a time."""
    if max_length <= TILE_TOKENS:
        return 0
    return max(max_length, min(layout.wave_tokens, 4 * layout.threads * TILE_TOKENS))


class Encoder(Runner[TokenSequence]):
    """With resident weights, a thread takes a tile through every layer and never waits for another.

    With streamed weights, one layer is held at a time and the whole wave passes through it, so a layer
    is read from disk once a wave, however little of the file the page cache keeps.

    Either way, a text that is longer than a tile is cut into blocks, which all the threads take through
    a layer together. Its keys and values are then held once, however many threads there are.
    """

    def __init__(
        self, costs: EncoderCosts, weights: Weights, head: Head, layout: Layout, by_mean: bool
    ) -> None:
        """With `by_mean`, the head gets the mean of the tokens of each sequence."""
        super().__init__(layout)
        self._costs, self._weights, self._head = costs, weights, head
        self._spec = spec = costs.spec
        self._planes, self._by_mean = 1 + head.mean_of_layers, by_mean
        self._layers = Layers(costs, weights)
        self._embeddings = Embeddings(spec, weights, costs.max_length)
        self._resident = self._layers.resident() if layout.resident else []
        self._streaming: LayerStream | None = None
        self._workers, self._conductor = ThreadPool(layout.threads), ThreadPool(1)
        self._local = threading.local()

    def _start(self, wave: TextWave) -> Pending:
        tiles = pack([len(sequence.ids) for sequence in wave.sequences], TILE_TOKENS, self.layout.threads)
        long = [tile for tile in tiles if tile.tokens > TILE_TOKENS]
        short = tiles[len(long) :]
        if self.layout.resident or not tiles:
            calls = [partial(self._run_tile, wave, tile) for tile in short]
            if not long:
                return self._workers.submit(calls)
            self._workers.hire(self.layout.threads)  # the next wave may come while the conductor submits
            return self._conductor.submit([partial(self._run_long, wave, long, calls)])
        return self._conductor.submit([partial(self._stream, wave, long, short)])

    def _rest(self, layout: Layout) -> None:
        self._conductor.dismiss()
        self._workers.dismiss()
        self._workers, self._local, self._streaming = ThreadPool(layout.threads), threading.local(), None
        if not layout.resident:
            self._resident = []

    def _unload(self) -> None:
        self._resident = []
        self._weights.close()

    def _run_tile(self, wave: TextWave, tile: Tile) -> None:
        self._pass(wave, *self._place([tile], TILE_TOKENS)[0], 0, self._resident)

    def _run_long(self, wave: TextWave, long: list[Tile], short: Iterable[Call]) -> None:
        with self._meanwhile(short):
            for batch in self._batches(long):
                texts = self._place(long[batch], self._long_tokens)
                memory = self._allocate_memory()
                for number, layer in enumerate(self._resident):
                    self._pass_long(wave, texts, memory, number, layer)
                del memory  # the head has its room
                self._finish_long(wave, texts)

    def _stream(self, wave: TextWave, long: list[Tile], short: list[Tile]) -> None:
        wave.check()
        stream = self._streaming = self._streaming or LayerStream(self._layers)
        placed = self._place(long + short, max(self.layout.wave_tokens, self._costs.max_length))
        texts, tiles = placed[: len(long)], placed[len(long) :]
        memory = self._allocate_memory()
        for number in range(self._spec.layers):
            self._workers.submit(stream.reads(number)).wait()
            layer = stream.layer(number)
            with self._meanwhile(partial(self._pass, wave, *tile, number, [layer]) for tile in tiles):
                stream.prefetch((number + 1) % self._spec.layers)
                for batch in self._batches(long):
                    self._pass_long(wave, texts[batch], memory, number, layer)
        del memory  # the head has its room
        self._finish_long(wave, texts)

    @contextmanager
    def _meanwhile(self, calls: Iterable[Call]) -> Iterator[None]:
        pending = self._workers.submit(calls)
        try:
            yield
        finally:
            pending.wait()

    def _pass(self, wave: TextWave, tile: Tile, planes: Floats, first: int, layers: Sequence[Layer]) -> None:
        """Take a tile through `layers`, of which the first has the number `first`."""
        if first == 0:
            self._embed(wave, tile, planes)
        tile_run = TileRun(self._layers, planes[0], self._scratch(), tile)
        for number, layer in enumerate(layers, first):
            wave.check()
            tile_run.run(layer, self._only(number))
            planes[1:] += planes[0]
        if first + len(layers) == self._spec.layers:
            self._finish(wave, tile, planes)

    def _pass_long(
        self, wave: TextWave, texts: list[_Placed], memory: Floats, number: int, layer: Layer
    ) -> None:
        """Take long texts through one layer, on all the threads."""
        if number == 0:
            self._workers.submit(partial(self._embed, wave, *text) for text in texts).wait()
        blocks, lone, only = [], [], self._only(number)
        for tile, planes in texts:
            floats, count = 2 * self._spec.key_width * tile.tokens, -(-tile.tokens // TILE_TOKENS)
            own, memory = memory[:floats], memory[floats:]
            edges = pairwise(tile.tokens * edge // count for edge in range(count + 1))
            blocks += [_Block(planes, range(*ends), own) for ends in edges]
            if only is not None:
                lone.append(_Block(planes, range(only % tile.tokens, only % tile.tokens + 1), own))
        self._workers.submit(partial(self._step, wave, block, layer, False) for block in blocks).wait()
        # Under a causal mask, later blocks take longer: they start first, so that the threads end together.
        blocks = lone or sorted(blocks, key=lambda block: -block.positions.stop)
        self._workers.submit(partial(self._step, wave, block, layer, True) for block in blocks).wait()
        for block in lone:
            block.planes[0, 0] = block.planes[0, block.positions.start]

    def _step(self, wave: TextWave, block: _Block, layer: Layer, finishing: bool) -> None:
        wave.check()
        planes = block.planes[:, block.positions.start : block.positions.stop]
        run = BlockRun(self._layers, planes[0], self._scratch(), block.positions, block.memory)
        if finishing:
            run.finish(layer)
            planes[1:] += planes[0]
        else:
            run.remember(layer)

    def _embed(self, wave: TextWave, tile: Tile, planes: Floats) -> None:
        wave.check()
        self._embeddings.write(tile, wave.sequences, planes[0], self._scratch())
        planes[1:] = planes[0]

    def _only(self, number: int) -> int | None:
        """The place of the one token of each text that this layer must finish; None if it is all of them."""
        if number < self._spec.layers - 1 or self._by_mean:
            return None
        if self._head.first_token_only:
            return 0
        return -1 if getattr(self._head, "last_token_only", False) else None

    def _finish(self, wave: TextWave, tile: Tile, planes: Floats) -> None:
        planes[1:] /= self._spec.layers + 1
        states = planes[-1]
        if self._by_mean:
            states = np.concatenate([group.mean(axis=0) for group in tile.views(states)])
        if self._by_mean or self._only(self._spec.layers - 1) is not None:
            tile = tile.first_tokens()
        wave.finish(tile.members, self._head.reduce(tile, states[: tile.tokens]))

    def _finish_long(self, wave: TextWave, texts: list[_Placed]) -> None:
        for text in texts:
            self._finish(wave, *text)

    @property
    def _long_tokens(self) -> int:
        return long_tokens(self.layout, self._costs.max_length)

    def _batches(self, long: list[Tile]) -> Iterator[slice]:
        """Of as many long texts as there is room to remember."""
        start = tokens = 0
        for at, tile in enumerate(long):
            if tokens + tile.tokens > self._long_tokens:
                yield slice(start, at)
                start, tokens = at, 0
            tokens += tile.tokens
        if long:
            yield slice(start, None)

    def _allocate_memory(self) -> Floats:
        return allocate(2 * self._spec.key_width * self._long_tokens)

    def _place(self, tiles: list[Tile], usual_rows: int) -> list[_Placed]:
        """In the calling thread's buffer of states."""
        rows = max(usual_rows, sum(tile.tokens for tile in tiles))
        planes = self._buffer("states", self._planes * rows * self._spec.hidden)
        planes, placed = planes.reshape(self._planes, -1, self._spec.hidden), []
        for tile in tiles:
            placed.append((tile, planes[:, : tile.tokens]))
            planes = planes[:, tile.tokens :]
        return placed

    def _scratch(self) -> Floats:
        return self._buffer("scratch", self._costs.scratch_floats)

    def _buffer(self, name: str, floats: int) -> Floats:
        """The calling thread's own."""
        buffers: dict[str, Floats] = self._local.__dict__
        if len(buffers.get(name, ())) < floats:
            buffers[name] = allocate(floats)
        return buffers[name]
