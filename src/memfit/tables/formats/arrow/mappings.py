"""Reading a caller's memory-mapped table through its files, so that its pages never become resident."""

import bisect
import contextlib
import os
from typing import Any, NamedTuple

from memfit.tables.formats.arrow.layout import Buffer


class _Mapping(NamedTuple):
    start: int
    stop: int
    file_offset: int
    inode: int
    path: bytes


class Mappings:
    """The process's read-only file mappings, as they are now. None are found outside Linux."""

    def __init__(self) -> None:
        self._mappings: list[_Mapping] = []
        self._open: tuple[_Mapping, int] | None = None
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, access, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
                if access.startswith(b"r--") and path and int(inode) and b".so" not in path[0][-12:]:
                    start, stop = (int(address, 16) for address in span.split(b"-"))
                    self._mappings.append(_Mapping(start, stop, int(offset, 16), int(inode), path[0]))

    def wrap(self, buffer: Any) -> Buffer:
        index = bisect.bisect_right(self._mappings, buffer.address, key=lambda mapping: mapping.start) - 1
        if index < 0 or buffer.address + buffer.size > self._mappings[index].stop:
            return memoryview(buffer)
        return _MappedBuffer(self, self._mappings[index], buffer)

    def descriptor(self, mapping: _Mapping) -> int | None:
        """None if the file has been deleted or replaced. One is open at a time: there may be thousands."""
        if self._open is None or self._open[0].path != mapping.path:
            self.close()
            try:
                self._open = mapping, os.open(mapping.path, os.O_RDONLY)
            except OSError:
                return None
            if os.fstat(self._open[1]).st_ino != mapping.inode:
                self.close()
                return None
        return self._open[1]

    def close(self) -> None:
        if self._open is not None:
            os.close(self._open[1])
            self._open = None


class _MappedBuffer:
    def __init__(self, mappings: Mappings, mapping: _Mapping, buffer: Any) -> None:
        self._mappings = mappings
        self._mapping = mapping
        self._buffer = buffer
        self._start = buffer.address - mapping.start + mapping.file_offset

    def __getitem__(self, span: slice) -> bytes | memoryview:
        descriptor = self._mappings.descriptor(self._mapping)
        if descriptor is None:
            return memoryview(self._buffer)[span]
        size = max(0, min(span.stop, self._buffer.size) - span.start)
        return os.pread(descriptor, size, self._start + span.start)
