"""gzip and Zstandard, known by their first bytes."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from memfit.errors import InputError

_GZIP: Final = b"\x1f\x8b"
_ZSTD: Final = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE: Final = b"\x2a\x4d\x18"  # after a first byte of 0x50 to 0x5f; pzstd writes these

ZSTD_HEADER_BYTES: Final = 18
_ZSTD_USUAL_WINDOW_LOG: Final = 23  # enough for every level up to 19
_ZSTD_MAX_WINDOW_LOG: Final = 31
_ZSTD_BUFFER_BYTES: Final = 1 << 20  # tests/tables/test_read_memory.py measures it


class Compression:
    """How an input that begins with `start` is packed, if it is."""

    def __init__(self, start: bytes) -> None:
        self._is_gzip = start.startswith(_GZIP)
        self._window_log = self.buffer_bytes = 0
        while start[1:4] == _ZSTD_SKIPPABLE and start[0] >> 4 == 5:
            start = start[8 + int.from_bytes(start[4:8], "little") :]
        if start.startswith(_ZSTD):
            # Only the first frame can be seen in time for the plan, so the decoder holds the others to it.
            needed = (zstd_window(start) - 1).bit_length()
            self._window_log = min(max(needed, _ZSTD_USUAL_WINDOW_LOG), _ZSTD_MAX_WINDOW_LOG)
            self.buffer_bytes = (1 << self._window_log) + _ZSTD_BUFFER_BYTES
        self.is_packed = self._is_gzip or self._window_log > 0

    @contextmanager
    def unpacked(self, file: Any, name: str) -> Iterator[Any]:
        """`file` as a buffered file of its plain bytes. Damage found in the block becomes an InputError."""
        try:
            if not self._window_log:
                yield gzip.GzipFile(fileobj=file) if self._is_gzip else io.BufferedReader(file)
                return
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: self._window_log}
            try:
                yield zstd.ZstdFile(file, options=options)
            except zstd.ZstdError as error:
                raise InputError(
                    f"{name} is damaged, or a part of it needs a compression window larger than the "
                    f"{1 << self._window_log >> 20} MiB planned from its start ({error}): copy it again, or "
                    "unpack it with `zstd -d --long=31`"
                ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{name} is cut short or damaged ({error}): copy or compress it again") from None


def zstd_window(frame: bytes | memoryview) -> int:
    """The window that a frame declares (RFC 8878, section 3.1.1.1)."""
    header = bytes(frame[:ZSTD_HEADER_BYTES]).ljust(ZSTD_HEADER_BYTES, b"\0")
    flags = header[4]
    if not flags & 0x20:
        base = 1 << (10 + (header[5] >> 3))
        return base + base // 8 * (header[5] & 7)
    at = 5 + (0, 1, 2, 4)[flags & 3]  # one segment: the window is the whole content
    return int.from_bytes(header[at : at + (1, 2, 4, 8)[flags >> 6]], "little") + 256 * (flags >> 6 == 1)
