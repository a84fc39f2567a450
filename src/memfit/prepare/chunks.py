"""Gathering rows into chunks, the unit of all later work.

Where a chunk ends depends on the rows alone, so the prepared data is the same at every budget and after
every resume. A long row is spread over several chunks.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memfit.memory.sizes import KIB
from memfit.prepare.tokenizing import Piece
from memfit.tables.rows import HELD_FACTOR, BadRow, Row

CHUNK_BYTES = 128 * KIB
_PART_BYTES = 8  # what a part counts for, besides its text

# A row, or a stretch of a long one: its texts, their size in UTF-8, and a note for the recipe.
Part = tuple[Iterable[Piece], int, Any]


@dataclass(slots=True)
class Chunk:
    pieces: list[Piece] = field(default_factory=list)
    notes: list[Any] = field(default_factory=list)  # one for each part
    numbers: list[int] = field(default_factory=list)  # of each part's row in the whole input
    kept: dict[int, Row] = field(default_factory=dict)  # by number, if any columns are kept
    rejected: list[BadRow] = field(default_factory=list)
    rows: int = 0  # good ones that end in this chunk
    replaced: int = 0
    size_bytes: int = 0
    serial: int = 0  # how many earlier chunks its first row is in
    is_open: bool = False  # its last row goes on in the next chunk


def chunks(
    rows: Iterable[Row | BadRow],
    parts_of: Callable[[Row], Iterable[Part]],
    number: int,
    step: int,
    keeps_columns: bool,
    short: int = -1,
) -> Iterator[Chunk]:
    """The rows are numbered from `number`, in steps of `step`.

    A text of up to `short` characters is one part with no note. That is most rows, and they need no call.
    """
    chunk, short = Chunk(), -1 if keeps_columns else short
    for row in rows:
        if type(row) is Row and short >= 0 and len(text := row.fields["text"] or "") <= short:
            chunk.pieces.append(text)
            chunk.notes.append(None)
            chunk.numbers.append(number)
            chunk.size_bytes += (len(text) if text.isascii() else len(text.encode())) + _PART_BYTES
            chunk.rows += 1
            chunk.replaced += row.replaced
        elif type(row) is Row:
            serial, text = -1, ""
            for pieces, size_bytes, note in parts_of(row):
                if serial < 0 or chunk.size_bytes >= CHUNK_BYTES:
                    if (serial := serial + 1) > 0:
                        chunk.is_open = True
                        yield chunk
                        chunk = Chunk(serial=serial)
                    if keeps_columns:
                        chunk.kept[number] = row
                chunk.pieces += pieces
                chunk.notes.append(note)
                chunk.numbers.append(number)
                chunk.size_bytes += size_bytes + _PART_BYTES
            chunk.rows += 1
            chunk.replaced += row.replaced
            if keeps_columns:
                chunk.size_bytes += row.held_bytes // HELD_FACTOR // 4
        else:
            assert isinstance(row, BadRow)
            chunk.rejected.append(row)
            chunk.size_bytes += len(row.raw) + 8 * _PART_BYTES
        number += step
        del row  # a large one must be gone before the next is read
        # Ending where a long row does gives the job a place to resume from.
        if chunk.size_bytes >= CHUNK_BYTES or chunk.serial:
            yield chunk
            chunk = Chunk()
    if chunk.rows or chunk.rejected:
        yield chunk


def size_of(piece: Piece) -> int:
    if isinstance(piece, str):
        return len(piece) if piece.isascii() else len(piece.encode())
    return len(piece.ids)
