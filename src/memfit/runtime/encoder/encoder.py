"""Schedules waves of sequences over threads, with the weights resident or streamed."""

import threading
from functools import partial

import numpy as np

from memfit.job.thread_pool import CallingThread, Pending, ThreadPool
from memfit.models.weights import Floats, Weights
from memfit.runtime.backend import Head, TextWave
from memfit.runtime.encoder.arrays import BatchShape
from memfit.runtime.encoder.batch import EncoderBatch
from memfit.runtime.encoder.footprint import EncoderCosts
from memfit.runtime.encoder.weights import EncoderWeights
from memfit.runtime.kernels import Program
from memfit.runtime.runner import Layout, Runner
from memfit.runtime.tiles import Tile, pack
from memfit.tokenize.tokenizer import TokenSequence

TILE_TOKENS = 512
TILE_SHAPE = BatchShape(TILE_TOKENS, TILE_TOKENS)
# A wave is not cut into smaller tiles than this. Threads then share a tile, and each fetches only its part of
# the weights.
_FEWEST_TILE_TOKENS = 128
# Each step of a short query takes microseconds, so more threads than these would only wait for each other.
_QUERY_THREADS, _TOKENS_A_HELPER = 8, 8


def shared_shape(layout: Layout, max_length: int) -> BatchShape | None:
    """Of the batch that all the threads work on together, if there is one."""
    if not layout.resident:
        block_rows = max(layout.wave_tokens, TILE_TOKENS)
    elif max_length > TILE_TOKENS:
        block_rows = TILE_TOKENS * -(-layout.threads // 2)
    else:
        return None
    return BatchShape(max(block_rows, max_length), block_rows, streamed=not layout.resident)


class Encoder(Runner[TokenSequence]):
    """With resident weights, a thread takes a tile through every layer, and any idle ones join in.

    With streamed weights, the threads take the whole wave through each product together. Each reads a slab of
    the matrix, uses it on every row and drops it, so a weight is read once a wave, or once for each block of
    a text that is longer than a wave. Texts that are longer than a tile are always shared, so their keys and
    values are held once, however many threads there are.
    """

    def __init__(
        self, costs: EncoderCosts, weights: Weights, head: Head, layout: Layout, by_mean: bool
    ) -> None:
        """With `by_mean`, the head gets the mean of the tokens of each sequence."""
        super().__init__(layout)
        self._costs, self._files, self._head, self._by_mean = costs, weights, head, by_mean
        self._weights = EncoderWeights(costs.spec, weights, costs.max_length, costs.products)
        self._layers = self._weights.layers
        self._workers, self._conductor = ThreadPool(layout.threads), ThreadPool(1)
        self._local = threading.local()
        if layout.resident:
            self._load()

    def _load(self) -> None:
        layers = []
        self._workers.hire(self.layout.threads)
        try:
            for layer in self._layers:  # one at a time, so that a Ctrl-C does not wait for all
                layers.append(layer.packed(program := Program(), self._weights.relative))
                self._workers.submit([partial(program.run, self.layout.threads, self._workers.submit)]).wait()
        finally:
            self._workers.dismiss()  # their room for packing goes with them
        self._layers = layers

    def _start(self, wave: TextWave) -> Pending:
        lengths, threads = [len(sequence.ids) for sequence in wave.sequences], self.layout.threads
        self._workers.hire(threads)  # they will submit calls themselves
        if not lengths:
            return self._workers.submit([])
        if not self.layout.resident:
            return self._conductor.submit([partial(self._share, wave, pack(lengths, TILE_TOKENS, 1), [])])
        tiles = pack(lengths, TILE_TOKENS, max(1, min(threads, sum(lengths) // _FEWEST_TILE_TOKENS)))
        long = [tile for tile in tiles if tile.tokens > TILE_TOKENS]
        if long:
            return self._conductor.submit([partial(self._share, wave, long, tiles[len(long) :])])
        return self._submit_tiles(wave, tiles)

    def _rest(self, layout: Layout) -> None:
        self._conductor.dismiss()
        self._workers.dismiss()
        kind = CallingThread if self.inline and layout.threads == 1 else ThreadPool
        self._workers, self._conductor, self._local = kind(layout.threads), kind(1), threading.local()
        if not layout.resident:
            self._layers = self._weights.layers

    def _unload(self) -> None:
        self._layers = []
        self._files.close()

    def _submit_tiles(self, wave: TextWave, tiles: list[Tile]) -> Pending:
        """A tile's calls for help queue behind the other tiles, so they find work only for idle threads."""
        threads = self.layout.threads
        team = min(threads, max(2, -(-threads // max(1, len(tiles)))))
        return self._workers.submit(partial(self._run_tile, wave, tile, team) for tile in tiles)

    def _run_tile(self, wave: TextWave, tile: Tile, team: int) -> None:
        batch = self._batch(TILE_SHAPE)
        for program in batch.programs([tile], wave.sequences):
            self._run(wave, program, min(team, max(_QUERY_THREADS, tile.tokens // _TOKENS_A_HELPER)))
        self._finish(wave, *next(batch.results([tile])))

    def _share(self, wave: TextWave, shared: list[Tile], others: list[Tile]) -> None:
        shape, pending = shared_shape(self.layout, self._costs.max_length), self._submit_tiles(wave, others)
        try:
            assert shape
            batch = self._batch(shape)
            for tiles in batch.loads(shared):
                for program in batch.programs(tiles, wave.sequences):
                    self._workers.submit([partial(self._run, wave, program, self.layout.threads)]).wait()
                self._workers.submit(partial(self._finish, wave, *end) for end in batch.results(tiles)).wait()
        finally:
            pending.wait()

    def _run(self, wave: TextWave, program: Program, team: int) -> None:
        if helpers := self.helpers:
            program.run(1 + helpers.count, helpers.threads.submit, wave.stop)
        else:
            program.run(team, self._workers.submit, wave.stop)
        wave.check()

    def _finish(self, wave: TextWave, tile: Tile, states: Floats) -> None:
        if self._by_mean:
            states = np.concatenate([group.mean(axis=0) for group in tile.views(states)])
            tile = tile.first_tokens()
        wave.finish(tile.members, (wave.head or self._head).reduce(tile, states))

    def _only(self) -> int | None:
        """The place of the one token of each text that the head needs. It may change at a `release`."""
        head = self._head
        if self._by_mean or not (head.first_token_only or getattr(head, "last_token_only", False)):
            return None
        return 0 if head.first_token_only else -1

    def _batch(self, shape: BatchShape) -> EncoderBatch:
        """The calling thread's own."""
        batches: dict[BatchShape, EncoderBatch] = vars(self._local).setdefault("batches", {})
        if shape not in batches:
            parts = self._costs, self._weights, self._layers, shape
            batches[shape] = EncoderBatch(*parts, self._only(), self._head.mean_of_layers)
        return batches[shape]
