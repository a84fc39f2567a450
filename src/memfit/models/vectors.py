"""Word vectors on disk: a table of float16 rows, and a hash index of the words. Neither is ever loaded."""

import hashlib
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.memory.sizes import MIB
from memfit.models.families.spec import ModelShape
from memfit.models.settings import Settings
from memfit.models.weights import Floats, Weights

_MODEL_TYPE, _VERSION = "memfit-word-vectors", 1
WINDOW_WORDS = 512  # words have no context here, so this only sizes buffers
SLOT = struct.Struct("<QQ")  # a word's key, and its row; row 0 is for unknown words, and marks a free slot
_REMEMBERED_WORDS, _LONGEST_WORD = 8192, 100
LEXICON_BYTES = 4 * MIB


@dataclass(frozen=True)
class VectorsSpec(ModelShape):
    pass


def vectors_config(rows: int, width: int) -> dict[str, Any]:
    return {"model_type": _MODEL_TYPE, "version": _VERSION, "vocab_size": rows, "hidden_size": width}


def describe_vectors(config: Settings) -> VectorsSpec | None:
    if config.values.get("model_type") != _MODEL_TYPE:
        return None
    if (version := config.count("version")) != _VERSION:
        raise InputError(f"{config.path} has format {version}, and this memfit reads {_VERSION}: upgrade it")
    return VectorsSpec(config.count("hidden_size"), config.count("vocab_size"), WINDOW_WORDS)


def key_of(word: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(word, digest_size=8).digest(), "little")


def find_slot(descriptor: int, start: int, slots: int, key: int) -> tuple[int, int]:
    """Where the key is, and its row; or the free slot where it would go, and 0."""
    for probe in range(key, key + slots):
        offset = start + probe % slots * SLOT.size
        found, row = SLOT.unpack(os.pread(descriptor, SLOT.size, offset))
        if found == key or not row:
            return offset, row
    raise InputError("the index of the word vectors is damaged: copy the model's folder again")


class Lexicon:
    """A word that is not listed is tried in lower case, and failing that gets zeros."""

    def __init__(self, weights: Weights, spec: ModelShape) -> None:
        self._weights, self._rows = weights, spec.vocabulary
        weights.require("vectors", (spec.vocabulary, spec.hidden))
        index = weights.stored("index")
        if index is None or index.size_bytes < SLOT.size:
            raise InputError("the word vectors have no index: copy the model's folder again")
        self._index = index
        self._row = lru_cache(_REMEMBERED_WORDS)(self._look_up)

    def rows(self, words: Sequence[str]) -> NDArray[np.int32]:
        return np.array([self._row(word) if len(word) <= _LONGEST_WORD else 0 for word in words], np.int32)

    def read(self, rows: NDArray[np.int32], out: Floats) -> None:
        self._weights.read_rows("vectors", rows.tolist(), out)

    def close(self) -> None:
        self._weights.close()

    def _look_up(self, word: str) -> int:
        index = self._index
        for spelling in dict.fromkeys((word, word.lower())):
            key = key_of(spelling.encode())
            _, row = find_slot(index.file.fileno(), index.offset, index.size_bytes // SLOT.size, key)
            if 0 < row < self._rows:
                return row
        return 0
