"""Schedules waves of sequences over threads, with the weights resident or streamed."""

import threading
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from memfit.backends.backend import Head, Layout, Runner, Wave
from memfit.backends.crew import Crew, Pending
from memfit.backends.encoder.costs import TILE_TOKENS, EncoderCosts
from memfit.backends.encoder.embeddings import Embeddings
from memfit.backends.encoder.layers import Attention, Layer, LayerBuffer, TileRun
from memfit.backends.encoder.runtime import allocate
from memfit.backends.tiles import Tile, pack
from memfit.memory.allocator import trim
from memfit.models.weights import Floats, Weights


class Encoder(Runner):
    """With resident weights, a thread takes a tile through every layer and never waits for another.

    With streamed weights, one layer is held at a time and the whole wave passes through it, so a layer
    is read from disk once a wave, however little of the file the page cache keeps.
    """

    def __init__(self, costs: EncoderCosts, weights: Weights, head: Head, layout: Layout) -> None:
        super().__init__(layout)
        self._costs, self._weights, self._head = costs, weights, head
        self._spec = spec = costs.spec
        self._planes = 1 + head.mean_of_layers  # the states, and perhaps their sum over the layers
        for number in range(spec.layers):
            for name, shape in spec.layer_tensors(number).values():
                weights.require(name, shape)
        self._embeddings = Embeddings(spec, weights, costs.max_length)
        self._attention = Attention(costs, weights)
        self._resident: list[Layer] = []
        self._streaming: tuple[LayerBuffer, Layer, Floats] | None = None
        self._workers, self._conductor = Crew(layout.threads), Crew(1)
        self._local = threading.local()
        if layout.resident:
            buffer = LayerBuffer(costs, weights)
            for number in range(spec.layers):
                self._resident.append(buffer.resident_layer(number))
                trim()

    def _start(self, wave: Wave) -> Pending:
        tiles = pack(wave.lengths, TILE_TOKENS, self.layout.threads)
        if self.layout.resident or not tiles:
            return self._workers.submit(partial(self._run_tile, wave, tile) for tile in tiles)
        return self._conductor.submit([partial(self._stream, wave, tiles)])

    def _rest(self, layout: Layout, closing: bool) -> None:
        self._conductor.dismiss()
        self._workers.dismiss()
        self._workers, self._local, self._streaming = Crew(layout.threads), threading.local(), None
        if closing or not layout.resident:
            self._resident = []
        if closing:
            self._weights.close()

    def _run_tile(self, wave: Wave, tile: Tile) -> None:
        planes = self._buffer("states", self._planes * self._costs.tile_tokens * self._spec.hidden)
        planes = planes.reshape(self._planes, -1, self._spec.hidden)
        self._pass(wave, tile, planes[:, : tile.tokens], 0, self._resident)

    def _stream(self, wave: Wave, tiles: list[Tile]) -> None:
        wave.check()
        spec, ends = self._spec, list(accumulate(tile.tokens for tile in tiles))
        if self._streaming is None or self._streaming[2].shape[1] < ends[-1]:
            self._streaming = None
            buffer, rows = LayerBuffer(self._costs, self._weights), max(self.layout.wave_tokens, ends[-1])
            planes = allocate(self._planes * rows * spec.hidden).reshape(self._planes, rows, -1)
            self._streaming = buffer, buffer.streamed_layer(), planes
        buffer, layer, planes = self._streaming
        for number in range(spec.layers):
            self._workers.submit(partial(buffer.load, number, role) for role in buffer.arrays).wait()
            passes = self._workers.submit(
                partial(self._pass, wave, tile, planes[:, end - tile.tokens : end], number, [layer])
                for tile, end in zip(tiles, ends, strict=True)
            )
            following = spec.layer_tensors((number + 1) % spec.layers)
            self._weights.prefetch(name for name, _ in following.values())
            passes.wait()

    def _pass(self, wave: Wave, tile: Tile, planes: Floats, first: int, layers: Sequence[Layer]) -> None:
        """Take a tile through `layers`, of which the first has the number `first`."""
        wave.check()
        scratch = self._buffer("scratch", self._costs.scratch_floats)
        states, sums = planes[0], planes[1:]
        if first == 0:
            self._embeddings.write(tile, wave.sequences, states, scratch)
            sums[:] = states
        ends = first + len(layers) == self._spec.layers
        shortened = ends and self._head.first_token_only
        prepare = partial(TileRun, self._attention, self._spec.inner, tile, states, scratch)
        if whole := layers[: len(layers) - shortened]:
            tile_run = prepare(first_only=False)
            for layer in whole:
                wave.check()
                tile_run.run(layer)
                sums += states
        if shortened:
            prepare(first_only=True).run(layers[-1])
            tile = tile.first_tokens()
        if ends:
            sums /= self._spec.layers + 1
            wave.finish(self._head, tile, planes[-1, : tile.tokens])

    def _buffer(self, name: str, floats: int) -> Floats:
        """The calling thread's own."""
        buffers: dict[str, Floats] = self._local.__dict__
        if name not in buffers:
            buffers[name] = allocate(floats)
        return buffers[name]
