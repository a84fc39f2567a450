"""Chunks through the tokenizer and the recipe, a few ahead of the one that is being written."""

from collections import deque
from collections.abc import Iterable, Iterator

from memfit.memory.receipt import Stopwatch
from memfit.preparing.chunks import CHUNK_BYTES, Chunk
from memfit.preparing.recipe import Recipe
from memfit.preparing.tokenizing import Batch
from memfit.text.runs import Runs


def tokenized(
    chunks: Iterable[Chunk], recipe: Recipe, ahead: int, stopwatch: Stopwatch
) -> Iterator[tuple[Chunk, Runs]]:
    tokenizer = recipe.tokenizer
    waiting: deque[tuple[Chunk, Batch]] = deque()

    def oldest() -> tuple[Chunk, Runs]:
        stopwatch.switch("tokenize")
        chunk, batch = waiting.popleft()
        return chunk, tokenizer.finish(batch)

    stopwatch.switch("read")
    for chunk in chunks:
        stopwatch.switch("tokenize")
        waiting.append((chunk, tokenizer.start(chunk.pieces, repeats=recipe.has_repeats)))
        # A chunk that keeps a large row must be gone before another such row is read.
        most = 0 if chunk.kept and chunk.size_bytes > 2 * CHUNK_BYTES else ahead
        del chunk
        while len(waiting) > most:
            yield oldest()
        stopwatch.switch("read")
    while waiting:
        yield oldest()
