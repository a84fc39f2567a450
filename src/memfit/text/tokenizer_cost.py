"""What a tokenizer will take in memory, judged from its files in a few MiB, without loading it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memfit.memory.sizes import KIB, MIB

# Resident bytes for each string in the files: once loaded, and at the peak of loading. They are the
# worst seen, with hash tables just past a doubling; `tests/support/tokenizer_memory.py` measures them again.
_WORDPIECE = (265, 400)
_BPE = (130, 285)
_UNIGRAM = (440, 530)
# Unigram also keeps a trie of its pieces' bytes, with a hash table in every node that has children.
_TRIE_NODE_BYTES = 360
_LIBRARY_BYTES = 3 * MIB
_PYTHON_STRING_BYTES = 200
# Hash tables are seeded afresh in each process, so what the heap can give back differs by 1% between runs.
_NOISE_SHARE, _NOISE_BYTES = 0.04, 1 * MIB

_BLOCK_BYTES = 64 * KIB
_UNIGRAM_PIECE = re.compile(rb'\[\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")\s*,\s*-?\d')
_UNIGRAM_VOCABULARY = re.compile(rb'"vocab"\s*:\s*\[')
_MERGES = re.compile(rb'"merges"\s*:\s*\[')


@dataclass(frozen=True)
class TokenizerCost:
    held_bytes: int
    loading_bytes: int  # on top of that, while it loads


def tokenizer_cost(paths: Sequence[Path], *, rebuilt: bool = False) -> TokenizerCost:
    """`rebuilt`: transformers loads it, parses the files again in Python, and builds a second one."""
    strings, rates, trie = 0, _WORDPIECE, None
    for path in paths:
        for tail, block in _blocks(path):
            if path.suffix == ".txt":
                strings += block.count(b"\n")
            else:
                strings += block.count(b'"') // 2
            if path.name == "merges.txt" or _MERGES.search(tail + block):
                rates = _BPE
            if trie is None and _UNIGRAM_VOCABULARY.search(tail + block):
                rates, trie = _UNIGRAM, _PrefixCounter()
            if trie is not None:
                pieces = json.loads(
                    (b"[%b]" % b",".join(_UNIGRAM_PIECE.findall(block))).decode(errors="replace")
                )
                trie.add([piece.encode(errors="replace") for piece in pieces])
    held = _LIBRARY_BYTES + strings * rates[0] + (trie.count() * _TRIE_NODE_BYTES if trie else 0)
    held += int(held * _NOISE_SHARE) + _NOISE_BYTES
    loading = strings * (rates[1] - rates[0])
    if rebuilt:  # what Python has used in passing does not all come back
        return TokenizerCost(held + held // 2 + strings * _PYTHON_STRING_BYTES, held + 2 * loading)
    return TokenizerCost(held, loading)


def _blocks(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each block, after the end of the one before, so that a key on the boundary is still found."""
    with path.open("rb") as file:
        tail = b""
        while block := file.read(_BLOCK_BYTES):
            yield tail, block
            tail = block[-64:]


class _PrefixCounter:
    """Counts distinct proper prefixes to within 1%, by the share of a table that their hashes hit."""

    _BITS = 20
    _LONGEST = 128  # prefixes past this length are taken to be all distinct

    def __init__(self) -> None:
        self._hit = np.zeros(1 << self._BITS, bool)
        self._unhashed = 0

    def add(self, pieces: list[bytes]) -> None:
        data = np.frombuffer(b"".join(pieces), np.uint8)
        left = np.fromiter(map(len, pieces), np.int64, len(pieces))
        at, hashes = np.cumsum(left) - left, np.zeros(len(pieces), np.uint64)
        for _ in range(self._LONGEST):
            alive = left > 1
            if not alive.any():
                return
            at, left, hashes = at[alive], left[alive], hashes[alive]
            hashes = (hashes + data[at] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            self._hit[hashes >> np.uint64(64 - self._BITS)] = True
            at, left = at + 1, left - 1
        self._unhashed += int(left.sum())

    def count(self) -> int:
        slots = len(self._hit)
        empty = max(1, slots - int(np.count_nonzero(self._hit)))
        return math.ceil(slots * math.log(slots / empty)) + self._unhashed
