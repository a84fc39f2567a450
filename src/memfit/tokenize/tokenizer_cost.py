"""What a tokenizer will take in memory, judged from its files in a few MiB, without loading it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from memfit.memory.sizes import KIB, MIB
from memfit.tokenize.prefixes import PrefixCounter
from memfit.tokenize.unigram_file import UnigramFile

# Resident bytes for each string in the files: once loaded, and at the peak of loading. They are the
# worst seen, with hash tables just past a doubling; `tests/support/tokenizer_memory.py` measures them again.
_WORDPIECE = (265, 400)
_BPE = (180, 285)
_PAIRED_BPE = (130, 300)  # where a merge is stored as two strings
_UNIGRAM = (440, 530)
# Unigram also keeps a trie of its pieces' bytes, with a hash table in every node that has children.
_TRIE_NODE_BYTES = 360
_LIBRARY_BYTES = 3 * MIB
_PYTHON_STRING_BYTES = 200
_STRINGS_AN_ADDED_TOKEN = 8
_CHARACTER_BYTES, _ADDED_TOKEN_BYTES = 300, 1024
# The compact Unigram has a token for each character of a call, of which normalizing can make six for each
# byte. A run of one character has instead an edge for each place and each length that a piece has.
_PIECE_BYTES, _NORMALIZED_BYTES, _EDGE_BYTES = 6 * MIB, 6 * 300, 64
# Hash tables are seeded afresh in each process, so what the heap can give back differs by 1% between runs.
_NOISE_SHARE, _NOISE_BYTES = 0.04, 1 * MIB

_BLOCK_BYTES = 64 * KIB
_UNIGRAM_PIECE = re.compile(rb'\[\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")\s*,\s*-?\d')
_UNIGRAM_VOCABULARY = re.compile(rb'"vocab"\s*:\s*\[')
_MERGES = re.compile(rb'"merges"\s*:\s*\[\s*(\[)?')


@dataclass(frozen=True)
class TokenizerCost:
    held_bytes: int
    loading_bytes: int  # on top of that, while it loads
    # Beyond what `tokenizers` itself would take: for one of `TextTokenizer`'s pieces, and for each byte of
    # any other call.
    piece_bytes: int = 0
    call_factor: int = 0


def tokenizer_cost(paths: Sequence[Path], *, rebuilt: bool = False) -> TokenizerCost:
    """`rebuilt`: transformers loads it, parses the files again in Python, and builds a second one."""
    strings, rates, trie = 0, _WORDPIECE, None
    for path in paths:
        for tail, block in _blocks(path):
            if path.suffix == ".txt":
                strings += block.count(b"\n")
            else:
                strings += block.count(b'"') // 2
            if path.name == "merges.txt":
                rates = _BPE
            elif merges := _MERGES.search(tail + block):
                rates = _PAIRED_BPE if merges[1] else _BPE
            if trie is None and _UNIGRAM_VOCABULARY.search(tail + block):
                rates, trie = _UNIGRAM, PrefixCounter()
            if trie is not None:
                pieces = json.loads(
                    (b"[%b]" % b",".join(_UNIGRAM_PIECE.findall(block))).decode(errors="replace")
                )
                spelled = [piece.encode(errors="replace") for piece in pieces]
                lengths = np.fromiter(map(len, spelled), np.int64, len(spelled))
                trie.add(np.frombuffer(b"".join(spelled), np.uint8), lengths, whole=False)
    return _library_cost(strings, rates, trie.count() if trie else 0, rebuilt)


def unigram_cost(file: UnigramFile) -> TokenizerCost:
    """At least what `tokenizer_cost` gives, without another pass over the file."""
    strings = file.pieces + _STRINGS_AN_ADDED_TOKEN * len(file.settings.get("added_tokens", ()))
    return _library_cost(strings, _UNIGRAM, file.byte_prefixes, rebuilt=False)


def listed_cost(file: UnigramFile) -> TokenizerCost:
    """Where `tokenizers` gets the pieces as a list in Python, which does not all come back."""
    cost, listed = unigram_cost(file), file.pieces * _PYTHON_STRING_BYTES
    return TokenizerCost(cost.held_bytes + listed, cost.loading_bytes)


def _library_cost(strings: int, rates: tuple[int, int], trie_nodes: int, rebuilt: bool) -> TokenizerCost:
    held = _with_margin(_LIBRARY_BYTES + strings * rates[0] + trie_nodes * _TRIE_NODE_BYTES)
    loading = strings * (rates[1] - rates[0])
    if rebuilt:  # what Python has used in passing does not all come back
        return TokenizerCost(held + held // 2 + strings * _PYTHON_STRING_BYTES, held + 2 * loading)
    return TokenizerCost(held, loading)


def compact_cost(file: UnigramFile) -> TokenizerCost:
    """Of a `CompactTokenizer`, which is mostly arrays of known sizes."""
    held = _LIBRARY_BYTES + 12 * (file.prefixes + file.pieces) + len(file.alphabet) * _CHARACTER_BYTES
    held += len(file.settings.get("added_tokens") or ()) * _ADDED_TOKEN_BYTES + 3 * file.settings_bytes
    loading = 2 * MIB + 4 * file.characters + 32 * file.pieces
    edges = _EDGE_BYTES * file.longest
    return TokenizerCost(
        _with_margin(held), loading, max(_PIECE_BYTES, 3 * KIB * edges), max(_NORMALIZED_BYTES, edges)
    )


def _with_margin(size_bytes: int) -> int:
    return size_bytes + int(size_bytes * _NOISE_SHARE) + _NOISE_BYTES


def _blocks(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each block, after the end of the one before, so that a key on the boundary is still found."""
    with path.open("rb") as file:
        tail = b""
        while block := file.read(_BLOCK_BYTES):
            yield tail, block
            tail = block[-64:]
