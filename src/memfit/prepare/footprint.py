"""The ways to run a recipe, and the footprint of each."""

from dataclasses import dataclass

from memfit.memory.footprint import Footprint, Parts
from memfit.memory.sizes import KIB, MIB
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.prepare.chunks import CHUNK_BYTES
from memfit.prepare.options import PrepareOptions
from memfit.prepare.recipe import Recipe
from memfit.prepare.tokenizing import MOST_CALL_BYTES, SEGMENT_CHARACTERS, THREAD_BYTES
from memfit.tables.rows import HELD_FACTOR, PEAK_FACTOR, row_room_name
from memfit.tokenize.word_cache import cache_bytes

_CACHED_WORDS = (512 * KIB, 256 * KIB, 128 * KIB, 64 * KIB, 32 * KIB)
# Beyond these, the thread that reads and writes cannot keep more busy.
_MOST_WORKERS = 16
# For each byte of a chunk that waits its turn: its texts, their words or tokens, and a Python object or two
# for each short row. `tests/prepare/test_prepare_budget.py` fills them with the worst text.
_WAITING_FACTOR = 20
# Python's own allocator, and library code that is paged in as it first runs.
_SLACK_BYTES = 6 * MIB


@dataclass(frozen=True)
class PrepareWay:
    workers: int
    cached_words: int
    compact: bool  # the tokenizer's smaller and slower form, where it has one

    @property
    def chunks_ahead(self) -> int:
        return 1 + min(self.workers, 3)


class PrepareWays:
    def __init__(self, recipe: Recipe, options: PrepareOptions, held: Parts) -> None:
        self._recipe, self._held, self._keeps = recipe, held, bool(options.keep_columns)
        self.row_bytes = self._max_row_bytes = options.max_row_bytes  # until the largest row is known
        self._tokenizers = {compact: recipe.files.cost(compact=compact) for compact in (False, True)}
        threads = min(options.thread_count, _MOST_WORKERS)
        counts = sorted({max(1, threads >> halvings) for halvings in range(5)}, reverse=True)
        # The cache saves more time than threads do, until it holds a language's common words.
        sizes = [(workers, words) for words in _CACHED_WORDS for workers in counts]
        sizes.sort(key=lambda size: (-min(size[1], 128 * KIB), -size[0]))
        forms = (False, True) if self._tokenizers[False] != self._tokenizers[True] else (False,)
        self.all = [PrepareWay(*size, form) for form in forms for size in sizes]

    def footprint(self, way: PrepareWay) -> Footprint:
        recipe, tokenizer = self._recipe, self._tokenizers[way.compact]
        chunk_bytes = CHUNK_BYTES + HELD_FACTOR * SEGMENT_CHARACTERS
        waiting = (_WAITING_FACTOR + 12 * recipe.needs_offsets + 16 * self._keeps) * chunk_bytes
        running = {
            "word cache": cache_bytes(way.cached_words, recipe.needs_offsets),
            "tokenizing": way.workers * (THREAD_BYTES + tokenizer.call_factor * MOST_CALL_BYTES),
            "rows in flight": way.chunks_ahead * waiting
            + recipe.token_bytes * (chunk_bytes + 2 * recipe.max_length),
            row_room_name(self.row_bytes, self._max_row_bytes): PEAK_FACTOR * self.row_bytes,
        }
        phases = {"running": running, "loading the tokenizer": {"tokenizer": tokenizer.loading_bytes}}
        if recipe.folder.folder.peak_with_download_bytes:
            phases["downloading"] = {"download": max(0, DOWNLOAD_BYTES - tokenizer.held_bytes)}
        return Footprint({**self._held, "runtime": _SLACK_BYTES, "tokenizer": tokenizer.held_bytes}, phases)
