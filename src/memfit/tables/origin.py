"""The record of what made an output, with a checksum that shows whether it was changed since.

A Parquet file holds its own, under a key of its footer. Programs that rewrite a table often keep such keys,
so the checksum is of the whole file. JSON Lines and CSV have no place for one, and theirs is kept with the
job's state.
"""

import json
import zlib
from collections import deque
from io import RawIOBase
from typing import IO, Any, Final

from memfit.job.output.packaging import Json

VERSION: Final = 1
FOOTER_KEY: Final = "memfit.origin"

_START: Final = b'{"memfit_crc32":"'
_BLANK: Final = b"0" * 8
_BLOCK_BYTES: Final = 128 << 10
_TAIL_BYTES: Final = 1 << 20  # after the record come only Arrow's schema and a few bytes for each column

CHECKING_BYTES: Final = 3 * _TAIL_BYTES


def footer_entry(origin: Json) -> dict[str, bytes]:
    """For a Parquet writer. Its checksum is blank until `seal`."""
    return {FOOTER_KEY: b'%s%s","origin":%s}' % (_START, _BLANK, json.dumps(origin).encode())}


def seal(file: IO[bytes]) -> None:
    """Fills in the checksum of a finished Parquet file."""
    file.seek(0)
    checksum, record = _unsealed(file)
    if record:
        file.seek(len(_START) - len(record), 2)
        file.write(b"%08x" % checksum)


def read_sealed(file: IO[bytes] | RawIOBase) -> tuple[Json | None, bool]:
    """A Parquet file's record, and whether the file is as it was sealed."""
    checksum, record = _unsealed(file)
    try:
        found, _ = json.JSONDecoder().raw_decode(record.decode("latin-1"))
    except (ValueError, RecursionError):
        return None, False
    origin: Any = found.get("origin")
    return origin if isinstance(origin, dict) else None, found["memfit_crc32"] == f"{checksum:08x}"


def size_and_checksum(file: IO[bytes] | RawIOBase) -> list[int]:
    size_bytes = checksum = 0
    while block := file.read(_BLOCK_BYTES):
        size_bytes, checksum = size_bytes + len(block), zlib.crc32(block, checksum)
    return [size_bytes, checksum]


def _unsealed(file: IO[bytes] | RawIOBase) -> tuple[int, bytes]:
    """The checksum of the file with its own left blank, and its bytes from the record on."""
    checksum, held_bytes, blocks = 0, 0, deque[bytes]()
    while block := file.read(_BLOCK_BYTES):
        blocks.append(block)
        held_bytes += len(block)
        while held_bytes > _TAIL_BYTES:
            held_bytes -= len(blocks[0])
            checksum = zlib.crc32(blocks.popleft(), checksum)
    tail = b"".join(blocks)
    blocks.clear()
    if (at := tail.rfind(_START)) < 0:
        return checksum, b""
    view, digits = memoryview(tail), at + len(_START)
    for part in (view[:digits], _BLANK, view[digits + len(_BLANK) :]):
        checksum = zlib.crc32(part, checksum)
    return checksum, tail[at:]
