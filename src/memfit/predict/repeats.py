"""The results of a run's latest rows, for texts that come again.

They are kept in a scratch file that is written round and round, so that only a small table takes memory,
however many rows there are, and every budget has the same cache.
"""

import os
import struct
import tempfile
import zlib
from array import array
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from memfit.errors import InputError
from memfit.memory.sizes import KIB, MIB
from memfit.memory.tmpfs import scratch_folder

_SLOTS: Final = 1 << 15
_WAYS: Final = 8  # the slots that a key may take
_FILE_BYTES: Final = 64 * MIB
_HEAD: Final = struct.Struct("<II")  # the sizes of a key and of its value
_BUFFER_BYTES: Final = 64 * KIB  # a short job makes no file

REPEATS_BYTES: Final = 12 * _SLOTS + 2 * _BUFFER_BYTES


class Repeats:
    """A mapping of bytes that forgets its oldest entries. It never gives another key's value."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._checksums, self._places = array("I", [0]) * _SLOTS, array("q", [-_FILE_BYTES]) * _SLOTS
        # A place counts all the bytes ever written, so it also says how old an entry is.
        self._saved, self._buffer = 0, bytearray()
        self._file: IO[bytes] | None = None
        self._is_off = False

    def get(self, key: bytes) -> bytes | None:
        checksum = zlib.crc32(key)
        first = checksum % (_SLOTS // _WAYS) * _WAYS
        if self._is_off or checksum not in (ways := self._checksums[first : first + _WAYS]):
            return None
        place = self._places[first + ways.index(checksum)]
        if place < max(0, self._saved - _FILE_BYTES):
            return None
        key_bytes, value_bytes = _HEAD.unpack(self._read(place, _HEAD.size))
        entry = self._read(place + _HEAD.size, key_bytes + value_bytes)
        return entry[key_bytes:] if entry[:key_bytes] == key else None

    def put(self, key: bytes, value: bytes) -> None:
        entry = _HEAD.pack(len(key), len(value)) + key + value
        if self._is_off or len(entry) > _BUFFER_BYTES:
            return
        if len(self._buffer) + len(entry) > _BUFFER_BYTES:
            self._flush()
        checksum = zlib.crc32(key)
        first = checksum % (_SLOTS // _WAYS) * _WAYS
        ways, places = self._checksums[first : first + _WAYS], self._places[first : first + _WAYS]
        slot = first + (ways.index(checksum) if checksum in ways else places.index(min(places)))
        self._checksums[slot], self._places[slot] = checksum, self._saved + len(self._buffer)
        self._buffer += entry

    def close(self) -> None:
        self._is_off = True
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _read(self, place: int, size_bytes: int) -> bytes:
        if place >= self._saved:
            return bytes(self._buffer[place - self._saved : place - self._saved + size_bytes])
        assert self._file
        return os.pread(self._file.fileno(), size_bytes, place % _FILE_BYTES)

    def _flush(self) -> None:
        """Each buffer has a block of the file to itself, so no entry runs over the file's end."""
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=scratch_folder(self._folder))  # noqa: SIM115
            if os.pwrite(self._file.fileno(), self._buffer, self._saved % _FILE_BYTES) < len(self._buffer):
                self.close()
        except (OSError, InputError):  # a job needs no cache, and a full disk needs the room
            self.close()
        self._saved, self._buffer = self._saved + _BUFFER_BYTES, bytearray()
