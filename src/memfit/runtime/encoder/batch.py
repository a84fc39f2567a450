"""Room for some tiles, and the programs that take them through the whole encoder."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from memfit.memory.buffers import Scratch, allocate
from memfit.models.families.spec import Rotary
from memfit.models.weights import Floats
from memfit.runtime.encoder.arrays import BatchArrays, BatchShape
from memfit.runtime.encoder.footprint import EncoderCosts
from memfit.runtime.encoder.layers import LayerBlock, LayerSteps
from memfit.runtime.encoder.weights import EncoderWeights, Layer
from memfit.runtime.kernels import Attending, Count, Indices, Pieces, Program
from memfit.runtime.tiles import Tile
from memfit.tokenize.tokenizer import TokenSequence

_Text = tuple[int, int, int]  # its first row, how far apart its rows lie, and its length


class EncoderBatch:
    """Tiles that fit one block run a program that is made once. Longer texts pass each layer in blocks."""

    def __init__(
        self,
        costs: EncoderCosts,
        weights: EncoderWeights,
        layers: Sequence[Layer],
        shape: BatchShape,
        only: int | None,
        sums: bool,
    ) -> None:
        """With `only`, 0 or -1, just that token of each text is finished. With `sums`, see `results`."""
        self._costs, self._spec, self._weights, self._layers = costs, costs.spec, weights, layers
        self.shape, self._only = shape, only
        room = Scratch(allocate(costs.batch_floats(shape, sums)))
        self._arrays = BatchArrays(costs.spec, costs.products, shape, costs.max_length, sums, room)
        self._distances = Count(len(weights.relative.vectors) if weights.relative else 0)
        self._whole = self._block(0, shape.block_rows)
        self._chosen = None
        if only is not None:
            self._chosen = LayerBlock(
                0, Count(shape.block_rows), self._pieces(shape.block_rows), self._arrays.chosen
            )
        self._program: Program | None = None

    def loads(self, tiles: Sequence[Tile]) -> Iterator[Sequence[Tile]]:
        """As many of the tiles at a time as there is room for."""
        start = tokens = texts = 0
        for at, tile in enumerate(tiles):
            tokens, texts = tokens + tile.tokens, texts + len(tile.members)
            # The edge of a block may cut a text, but not a tile of several.
            if tokens > (self.shape.rows if texts == at + 1 - start else self.shape.block_rows):
                yield tiles[start:at]
                start, tokens, texts = at, tile.tokens, len(tile.members)
        yield tiles[start:]

    def programs(self, tiles: Sequence[Tile], sequences: Sequence[TokenSequence]) -> Iterator[Program]:
        """Each must have run before the next is asked for."""
        texts, rows = self._fill(tiles, sequences), sum(tile.tokens for tile in tiles)
        if relative := self._weights.relative:
            self._distances.set(relative.needed(max(length for _, _, length in texts)))
        if self._chosen and self._only is not None:
            places = [range(length)[self._only :][:1] for _, _, length in texts]
            self._arrays.chosen[: len(texts)] = [
                row + step * place.start for (row, step, _), place in zip(texts, places, strict=True)
            ]
            self._chosen.count.set(len(texts))
            self._chosen.pieces.set((*text, number, places[number]) for number, text in enumerate(texts))
        if rows <= self.shape.block_rows:
            self._whole.count.set(rows)
            self._whole.pieces.set((row, step, length, row, range(length)) for row, step, length in texts)
            self._program = self._program or self._write([self._whole], range(len(self._layers)))
            yield self._program
            return
        count = -(-rows // self.shape.block_rows)
        blocks = [self._block(*ends) for ends in pairwise(rows * edge // count for edge in range(count + 1))]
        for block in blocks:
            block.pieces.set(_inside(texts, block.rows))
        for number in range(len(self._layers)):
            yield self._write(blocks, range(number, number + 1))

    def results(self, tiles: Sequence[Tile]) -> Iterator[tuple[Tile, Floats]]:
        """Each tile as it is at the end, with its states, or else with their mean over the layers."""
        arrays = self._arrays
        rest = arrays.states if arrays.sums is None else arrays.sums
        for tile in tiles if self._only is None else map(Tile.first_tokens, tiles):
            states, rest = rest[: tile.tokens], rest[tile.tokens :]
            if arrays.sums is not None:
                states /= len(self._layers) + 1
            yield tile, states

    def _block(self, start: int, end: int) -> LayerBlock:
        return LayerBlock(start, Count(end - start), self._pieces(end - start))

    def _pieces(self, queries: int) -> Pieces:
        return Pieces(self.shape.rows, queries, self._costs.max_length)

    def _write(self, blocks: list[LayerBlock], numbers: range) -> Program:
        steps = LayerSteps(self._spec, self._costs.products, self._weights, self._arrays, self._distances)
        if numbers.start == 0:
            steps.embed(self._layers[0], blocks)
        for number in numbers:
            is_last = number == len(self._layers) - 1
            steps.layer(self._layers[number], blocks, self._chosen if is_last else None, is_last)
        return steps.program

    def _fill(self, tiles: Sequence[Tile], sequences: Sequence[TokenSequence]) -> list[_Text]:
        """Writes each row's token, type and position."""
        spec, arrays, start, texts = self._spec, self._arrays, 0, []
        for tile in tiles:
            for group in tile.groups:
                ids, positions, types = (
                    group.view(rows[start:]) for rows in (arrays.ids, arrays.positions, arrays.types)
                )
                types[:] = 0
                for column, member in enumerate(group.members):
                    sequence = sequences[member]
                    ids[:, column] = sequence.ids
                    if spec.token_types > 1 and sequence.second_start < group.length:
                        types[sequence.second_start :, column] = 1
                    texts.append((start + group.start + column, len(group.members), group.length))
                if spec.padding_id is None:
                    positions[:] = np.arange(group.length)[:, None]
                else:
                    counted = ids != spec.padding_id
                    positions[:] = np.cumsum(counted, axis=0) * counted + spec.padding_id
                for rotary, angles in arrays.angles.items():
                    _write_angles(rotary, group.view(angles[start:]))
                if spec.convolution:
                    _write_neighbours(start + group.start, group.view(arrays.neighbours[start:]))
            start += tile.tokens
        return texts


def _inside(texts: list[_Text], rows: slice) -> Iterator[Attending]:
    """The queries that lie in these rows, of texts whose own rows are consecutive."""
    for row, _, length in texts:
        if positions := range(max(0, rows.start - row), min(length, rows.stop - row)):
            yield row, 1, length, row + positions.start - rows.start, positions


def _write_neighbours(first_row: int, out: Indices) -> None:
    """The rows around each token, as [position, text, tap]; -1 past either end of its text."""
    length, texts, taps = out.shape
    places = np.arange(length)[:, None, None] + np.arange(taps) - taps // 2
    rows = first_row + places * texts + np.arange(texts)[:, None]
    out[:] = np.where((places >= 0) & (places < length), rows, -1)


def _write_angles(rotary: Rotary, out: Floats) -> None:
    """Cosines and sines, as [position, text, head's width]. They can depend on the text's length."""
    (length, _, width), base = out.shape, rotary.base
    if rotary.stretch and length > rotary.trained:
        base *= (rotary.stretch * (length / rotary.trained - 1) + 1) ** (width / (width - 2))
    # In float32, as the models were trained.
    rates = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    for start in range(0, length, 256):
        angles = np.arange(start, min(length, start + 256), dtype=np.float32)[:, None] * rates
        out[start : start + 256] = np.hstack((np.cos(angles), np.sin(angles)))[:, None]
