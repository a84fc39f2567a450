"""The bytes of objects, fetched ahead of their reader into a ring on disk.

A job goes over its input more than once, and Parquet's reader in many places at a time. On disk, neither
costs memory or requests, and the ring's size bounds the disk that an input of any size takes.
"""

import io
import os
import queue
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Protocol, TypeAlias

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.bucket import StoredObject
from memfit.memory.sizes import GIB, MIB, parse_size
from memfit.memory.tmpfs import scratch_folder
from memfit.tables.storage.listing import Listing

CONNECTIONS: Final = 8
BLOCK_BYTES = 1 * MIB
_LONGEST_RUN_BLOCKS: Final = 64
_GAP_BLOCKS: Final = 4  # a reader that steps over so many, as from one page's header to the next, reads on
_MOST_STREAKS: Final = 2048
_SETTING: Final = "MEMFIT_INPUT_CACHE"
_USUAL_BYTES: Final = 2 * GIB


_Requests: TypeAlias = queue.SimpleQueue[Callable[[], None] | None]


class ObjectReader(Protocol):
    def read(self, found: StoredObject, start: int, stop: int, write: Callable[[bytes], object]) -> None: ...


@dataclass
class _Run:
    """Consecutive blocks that one request is fetching."""

    position: int  # of its start; positions only rise, and wrap around in the file
    end: int  # of what has come so far
    error: BaseException | None = None


class BlockCache:
    def __init__(self, scratch: Path | None) -> None:
        self._folder = scratch_folder(scratch)
        named = os.environ.get(_SETTING)
        usual = min(_USUAL_BYTES, shutil.disk_usage(self._folder).free // 4)
        self._capacity = max(16 * BLOCK_BYTES, parse_size(named, _SETTING) if named else usual)
        self._longest_run = min(_LONGEST_RUN_BLOCKS, self._capacity // BLOCK_BYTES // 16)
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._blocks = Listing(self._folder)  # each one's position, its run's, and the block after its run
        self._head = self._threads = 0
        self._unfinished: dict[int, _Run] = {}  # by position; one that has failed stays
        self._reading, self._arrived = threading.Lock(), threading.Condition()
        self._requests: _Requests = queue.SimpleQueue()
        weakref.finalize(self, self._requests.put, None)
        weakref.finalize(self, self._file.close).atexit = False  # a thread may still be writing

    def prefetch(self, file: "ObjectFile") -> None:
        with self._reading:
            if file.found.size and not self._place(file, 0):
                self._fetch(file, 0, 1)

    def read(self, file: "ObjectFile", start: int, size: int) -> bytes:
        """Inside one block."""
        block, within = divmod(start, BLOCK_BYTES)
        with self._reading:
            if block != file.block or not self._is_kept(file.place[1]):
                self._enter(file, block)
            position = file.place[0] + within
            if run := self._unfinished.get(file.place[1]):
                with self._arrived:
                    self._arrived.wait_for(lambda: run.error or run.end >= position + size)
                if run.end < position + size and run.error:
                    raise run.error
            return os.pread(self._file.fileno(), size, position % self._capacity)

    def _enter(self, file: "ObjectFile", block: int) -> None:
        """As a kernel reads ahead: the longer that a reader has gone straight on, the longer its requests."""
        streaks = file.streaks
        if block not in streaks:
            before = max(streaks.pop(block - gap, 0) for gap in range(1, _GAP_BLOCKS + 1))
            streaks[block] = min(before + 1, self._longest_run)
            if len(streaks) > _MOST_STREAKS:
                del streaks[next(iter(streaks))]
        length = streaks[block]
        after = (self._place(file, block) or self._fetch(file, block, length))[2]
        if length > 1 and after - block <= length and after < file.blocks and not self._place(file, after):
            self._fetch(file, after, length)
        # Fetching ahead may have overwritten it, if it was the oldest.
        file.place, file.block = self._place(file, block) or self._fetch(file, block, 1), block

    def _is_kept(self, run_position: int) -> bool:
        return self._head - run_position <= self._capacity

    def _place(self, file: "ObjectFile", block: int) -> list[int] | None:
        place = list(map(int, (self._blocks.get(f"{file.key} {block}") or "").split()))
        return place if place and self._is_kept(place[1]) else None

    def _fetch(self, file: "ObjectFile", first: int, length: int) -> list[int]:
        last = min(first + length, file.blocks)
        after = next((block for block in range(first + 1, last) if self._place(file, block)), last)
        start, stop = first * BLOCK_BYTES, min(after * BLOCK_BYTES, file.found.size)
        position = self._head
        if position % self._capacity + stop - start > self._capacity:
            position += -position % self._capacity
        self._head = position + stop - start
        with self._arrived:  # no request may still be writing where this one will
            runs = self._unfinished
            self._arrived.wait_for(lambda: all(run.error or self._is_kept(at) for at, run in runs.items()))
            run = runs[position] = _Run(position, position)
        for block in range(first, after):
            self._blocks[f"{file.key} {block}"] = (
                f"{position + (block - first) * BLOCK_BYTES} {position} {after}"
            )
        self._requests.put(lambda: self._fill(run, file, start, stop))
        if self._threads < min(CONNECTIONS, len(runs)):
            self._threads += 1
            # Daemons, so that a job which is stopped does not wait for a server that has stalled.
            threading.Thread(target=_serve, args=[self._requests], name="memfit-fetch", daemon=True).start()
        return [position, position, after]

    def _fill(self, run: _Run, file: "ObjectFile", start: int, stop: int) -> None:
        def write(piece: bytes) -> None:
            rest = memoryview(piece)
            if run.end + len(rest) > run.position + stop - start:
                raise MemfitError(f"the server sent more of {file.name} than was asked for")
            while rest:
                written = os.pwrite(self._file.fileno(), rest, run.end % self._capacity)
                rest, run.end = rest[written:], run.end + written
            with self._arrived:
                self._arrived.notify_all()

        try:
            file.reader.read(file.found, start, stop, write)
        except OSError as error:
            run.error = MemfitError(
                f"cannot keep a piece of {file.name} in {self._folder} ({error.strerror}): free some space, "
                f"or set {_SETTING} to a smaller size"
            )
        except BaseException as error:  # its reader raises it
            run.error = error
        with self._arrived:
            if not run.error:
                del self._unfinished[run.position]
            self._arrived.notify_all()


def _serve(requests: _Requests) -> None:
    while request := requests.get():
        request()
        del request  # it holds the cache
    requests.put(None)  # for the next thread


class ObjectFile(io.RawIOBase):
    """One version of an object, as a file to read."""

    def __init__(self, name: str, found: StoredObject, reader: ObjectReader, cache: BlockCache) -> None:
        self.name, self.found, self.reader, self._cache = name, found, reader, cache
        self.key, self.blocks = f"{name} {found.tag} {found.size}", -(-found.size // BLOCK_BYTES)
        self.block, self.place = -1, [0, 0, 0]  # the one read last, and where the cache has it
        self.streaks: dict[int, int] = {}  # for each place that is being read, how many blocks led up to it
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self.found.size)[whence]) < 0:
            raise InputError(f"{self.name} is cut short: copy it again")
        self._at = at
        return at

    def pread(self, size: int, start: int) -> bytes:
        stop = min(start + size, self.found.size)
        if stop <= start:
            return b""
        if start // BLOCK_BYTES == (stop - 1) // BLOCK_BYTES:
            return self._cache.read(self, start, stop - start)
        whole = io.BytesIO()  # it gives its buffer away without a copy, where joining would hold two
        whole.seek(stop - start - 1)
        whole.write(b"\0")
        whole.seek(0)
        while start < stop:
            start += whole.write(
                self._cache.read(self, start, min(stop - start, BLOCK_BYTES - start % BLOCK_BYTES))
            )
        return whole.getvalue()

    def read(self, size: int = -1) -> bytes:
        data = self.pread(self.found.size if size is None or size < 0 else size, self._at)
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
