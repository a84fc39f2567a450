"""From a source's rows to record batches, with a few chunks tokenizing ahead of the one being written."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from memfit.memory.receipt import Stopwatch
from memfit.prepare.chunks import CHUNK_BYTES, Chunk, chunks
from memfit.prepare.footprint import PrepareWay
from memfit.prepare.output import PreparedOutput
from memfit.prepare.recipe import Recipe
from memfit.prepare.spelled_labels import with_numbers
from memfit.prepare.tokenizing import PendingTokens
from memfit.tables.open import Source
from memfit.tables.rows import ReadOptions
from memfit.tokenize.runs import Runs


@dataclass(frozen=True)
class ChunkStream:
    recipe: Recipe
    output: PreparedOutput
    reading: ReadOptions
    way: PrepareWay
    stopwatch: Stopwatch
    number_columns: tuple[str, ...] = ()  # kept ones that the input spells as text

    def chunks(self, source: Source, done: int) -> Iterator[tuple[Chunk, Runs]]:
        """Those after the first `done` rows, each with its tokens."""
        recipe, (shard, shards), switch = self.recipe, self.reading.shard, self.stopwatch.switch
        rows = recipe.checked(source.read(skip=done))
        if self.number_columns:
            rows = with_numbers(rows, self.number_columns)
        first, keeps = shard + done * shards, bool(self.reading.keep_columns)
        waiting: deque[tuple[Chunk, PendingTokens]] = deque()

        def oldest() -> tuple[Chunk, Runs]:
            switch("tokenize")
            chunk, batch = waiting.popleft()
            return chunk, recipe.tokenizer.finish(batch)

        switch("read")
        for chunk in chunks(rows, recipe.parts, first, shards, keeps, recipe.short_characters):
            switch("tokenize")
            waiting.append((chunk, recipe.tokenizer.start(chunk.pieces, repeats=recipe.has_repeats)))
            # A chunk that keeps a large row must be gone before another such row is read.
            most = 0 if chunk.kept and chunk.size_bytes > 2 * CHUNK_BYTES else self.way.chunks_ahead
            del chunk
            while len(waiting) > most:
                yield oldest()
            switch("read")
        while waiting:
            yield oldest()

    def batches(self, chunk: Chunk, tokens: Runs) -> Iterator[memoryview]:
        """A chunk's record batches, as they are stored. They are added to the recipe's tally."""
        tally, switch = self.recipe.tally, self.stopwatch.switch
        switch("assemble")
        for columns, numbers in self.recipe.make(chunk, tokens) if chunk.notes else ():
            switch("write")
            data, count = self.output.packaging.encode(
                columns, [chunk.kept[number] for number in numbers.tolist()] if chunk.kept else ()
            )
            tally.update(rows=count, tokens=len(columns["input_ids"].values))
            yield data
            del data, columns
            switch("assemble")
        tally.update(input_rows=chunk.rows, replaced=chunk.replaced, rejected=len(chunk.rejected))
        chunk.kept.clear()
        switch("write")
