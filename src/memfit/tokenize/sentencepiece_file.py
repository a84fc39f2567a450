"""Reads a SentencePiece model a piece at a time, as the Unigram vocabulary that transformers makes of it.

The file is a protocol buffer. The numbers of its fields are those of `sentencepiece_model.proto`.

`protobuf` would parse the file whole, and its schema would need `sentencepiece` too, for eight fields.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from memfit.memory.sizes import MIB
from memfit.tokenize.unigram_file import PieceBlock, UnigramFile, count_pieces

Piece = tuple[str, float]

# A field's tag is its number, and then three bits for the way that its value is stored.
_NUMBER, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5
_PIECE, _TRAINER, _NORMALIZER = (number << 3 | _SIZED for number in (1, 2, 3))
_TEXT, _SCORE, _KIND = 1 << 3 | _SIZED, 2 << 3 | _FOUR_BYTES, 3 << 3 | _NUMBER  # of a piece
_UNKNOWN_ID, _CHARACTER_TABLE = 40 << 3 | _NUMBER, 2 << 3 | _SIZED  # of the trainer, and of the normalizer
_CONTROL = 3  # the kind of a piece such as </s>
_MOST_FIELD_BYTES = 2 * MIB  # the usual table of characters takes an eighth of it
_MOST_PIECE_BYTES = 8000
_MOST_CONTROLS, _BLOCK_PIECES = 4096, 1024
_FLOAT = struct.Struct("<f")
_NOT_A_MODEL = "it is cut short, or is not a SentencePiece model"


@dataclass(frozen=True)
class PieceOrder:
    """How a class of transformers numbers its tokens."""

    before: tuple[Piece, ...] = ()
    skipped: int = 0  # of the file's first pieces
    after: tuple[Piece, ...] = ()
    unknown_id: int | None = None  # if it is not the file's
    specials: tuple[str, ...] = ()  # besides the file's control pieces

    def applied(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        return chain(self.before, islice(pieces, self.skipped, None), self.after)


@dataclass(frozen=True)
class SentencePieceFile(UnigramFile):
    order: PieceOrder
    specials: tuple[str, ...]
    character_table: bytes

    @property
    def settings_bytes(self) -> int:
        return 2 * len(self.character_table)

    def whole_settings(self) -> dict[str, Any]:
        return self.settings

    def entries(self) -> Iterator[Piece]:
        return self.order.applied(_Reading(self.path))

    def blocks(self) -> Iterator[PieceBlock]:
        return _blocks(self.entries())


def scan_sentencepiece(path: Path, order: PieceOrder) -> SentencePieceFile:
    """Raises `ValueError` for a file that is not one."""
    reading = _Reading(path)
    counts = count_pieces(_blocks(order.applied(reading)))
    if reading.parts.keys() != {_TRAINER, _NORMALIZER}:  # they follow the pieces
        raise ValueError(_NOT_A_MODEL)
    trainer, normalizer = (dict(_fields(BytesIO(reading.parts[tag]))) for tag in (_TRAINER, _NORMALIZER))
    unknown = trainer.get(_UNKNOWN_ID, 0) if order.unknown_id is None else order.unknown_id
    specials, table = (*reading.controls, *order.specials), normalizer.get(_CHARACTER_TABLE, b"")
    settings = {"model": {"unk_id": unknown}}
    found = SentencePieceFile(path, 0, b"", settings, *counts, order, specials, table)
    if unknown >= found.pieces:
        raise ValueError("it has no unknown token")
    return found


class _Reading:
    """One pass over the file. It gives the pieces, and keeps what else it meets."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.controls: list[str] = []
        self.parts: dict[int, bytes] = {}

    def __iter__(self) -> Iterator[Piece]:
        with self._path.open("rb") as file:
            for tag, value in _fields(file):
                if tag == _PIECE:
                    yield self._piece(value)
                elif tag in (_TRAINER, _NORMALIZER):
                    self.parts[tag] = value

    def _piece(self, data: bytes) -> Piece:
        size = len(data) - 7
        if 0 < size < 128 and data[0] == _TEXT and data[1] == size and data[-5] == _SCORE:
            # Nearly every piece is a short text and a score. This takes a third of the time.
            text, score = data[2:-5].decode(), _FLOAT.unpack(data[-4:])[0]
        else:
            fields = dict(_fields(BytesIO(data)))
            text, score = fields.get(_TEXT, b"").decode(), _FLOAT.unpack(fields.get(_SCORE, bytes(4)))[0]
            if fields.get(_KIND) == _CONTROL:
                self.controls.append(text)
                if len(self.controls) > _MOST_CONTROLS:
                    raise ValueError(f"it has over {_MOST_CONTROLS} control pieces")
        if not text or size > _MOST_PIECE_BYTES or not math.isfinite(score):
            raise ValueError(_NOT_A_MODEL)
        return text, score


def _fields(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each tag, with a number or with bytes."""
    while first := file.read(1):
        if not 8 <= (tag := _number(first, file)) < 1 << 32:
            raise ValueError(_NOT_A_MODEL)
        if (storage := tag & 7) == _NUMBER:
            yield tag, _number(file.read(1), file)
            continue
        size = (
            _number(file.read(1), file)
            if storage == _SIZED
            else {_EIGHT_BYTES: 8, _FOUR_BYTES: 4}.get(storage)
        )
        if size is None or size > _MOST_FIELD_BYTES or len(value := file.read(size)) < size:
            raise ValueError(_NOT_A_MODEL)
        yield tag, value


def _number(byte: bytes, file: BinaryIO) -> int:
    """Seven bits to a byte, the lowest first. The eighth says that more follow."""
    number = shift = 0
    while byte and shift < 64:
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
        byte, shift = file.read(1), shift + 7
    raise ValueError(_NOT_A_MODEL)


def _blocks(pieces: Iterator[Piece]) -> Iterator[PieceBlock]:
    while block := list(islice(pieces, _BLOCK_PIECES)):
        texts, scores = zip(*block, strict=True)
        yield PieceBlock.of(texts, np.array(scores, np.float64).view)
