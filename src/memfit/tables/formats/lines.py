"""Cuts chunks of UTF-8 into lines without ever holding one that is over the limit."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from memfit.tables.cost import excerpt, release, tidy
from memfit.tables.rows import LARGE_ROW_AHEAD, LargeRowAhead
from memfit.tables.streams import CHUNK_BYTES


@dataclass(frozen=True)
class TooLong:
    start: str


def pieces(chunks: Iterator[bytes], ends: bytes) -> Iterator[bytes]:
    """Lines with their endings. A long one comes in pieces; only its last ends in a byte of `ends`."""
    return chain.from_iterable(_pieces_by_chunk(chunks, ends))


def _pieces_by_chunk(chunks: Iterator[bytes], ends: bytes) -> Iterator[list[bytes]]:
    rest = b""
    unfinished = False
    for chunk in chunks:
        data = rest + chunk
        feeds_only = ends == b"\n" or 13 not in data  # these are found several times faster
        lines = io.BytesIO(data).readlines() if feeds_only else data.splitlines(keepends=True)
        rest = b""
        # A last CR waits for the next chunk, which may start with its LF.
        if data[-1] != 10 and (data[-1] == 13 or len(lines[-1]) < CHUNK_BYTES):
            rest = lines.pop()
            if len(rest) >= CHUNK_BYTES:
                lines.append(rest[:-1])
                rest = rest[-1:]
        if lines:
            unfinished = lines[-1][-1] not in ends
        yield lines
        del lines
    if rest or unfinished:
        yield [rest if rest and rest[-1] in ends else rest + b"\n"]


def whole_lines(
    chunks: Iterator[bytes], ends: bytes, ordinary_bytes: int, max_bytes: int
) -> Iterator[bytes | bytearray | TooLong | LargeRowAhead]:
    """Each line without its ending, or `TooLong`; one over `ordinary_bytes` is announced first.

    A long line is a bytearray, which the caller frees everywhere at once with `cost.release`.
    """
    short_bytes = min(ordinary_bytes, max_bytes)
    source = pieces(chunks, ends)
    for piece in source:
        if piece[-1] in ends and len(piece) <= short_bytes:
            yield piece.rstrip(b"\r\n")
            continue
        line = bytearray()
        announced = False
        while True:
            ended = piece[-1] in ends
            line += piece.rstrip(b"\r\n") if ended else piece
            if len(line) > max_bytes or ended:
                break
            if len(line) > ordinary_bytes and not announced:
                announced = True
                yield LARGE_ROW_AHEAD
            piece = next(source)
        if len(line) > max_bytes:
            refused = TooLong(excerpt(line))
            release(line)
            yield refused  # before the rest is passed over: the job may stop here
            while piece[-1] not in ends:
                piece = next(source)
            continue
        if len(line) > ordinary_bytes and not announced:
            yield LARGE_ROW_AHEAD
        tidy(len(line))
        yield line
        release(line)
