"""Vectors kept on disk between runs: float16 rows, in the order of a corpus's units.

CACHE/KEY/rows        appended to by one job at a time, and never rewritten
          progress    how many sentences of it are known to be on disk
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from memfit.errors import InputError, MemfitError
from memfit.job.atomic import refuse_url, replacing
from memfit.models.weights import Floats
from memfit.train.corpus import Corpus

# Fills an array with the vectors of some units, given the first one's place in its corpus, and any words.
Vectors = Callable[[int, list[str], Floats], None]

_VERSION = 1
_LARGEST = np.finfo(np.float16).max


def cache_root(named: str | os.PathLike[str] | None) -> Path:
    refuse_url(named or "", "--cache-dir")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "memfit")
    root = Path(usual if named is None else named).expanduser().absolute()
    above = existing_above(root)
    if not above.is_dir():
        raise InputError(
            f"the cache {root} cannot be made, since {above} is a file: give another --cache-dir"
        )
    if not os.access(above, os.W_OK | os.X_OK):
        raise InputError(f"there is no permission to write the cache in {above}: give another --cache-dir")
    return root


def existing_above(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def entry_folder(root: Path, kind: str, source: object) -> Path:
    """`source` is JSON that names everything that the entry depends on."""
    text = json.dumps([_VERSION, source], sort_keys=True)
    return root / f"{kind}-{hashlib.blake2b(text.encode(), digest_size=12).hexdigest()}"


@contextmanager
def filling(folder: Path, waiting: Callable[[str], None]) -> Iterator[None]:
    """Jobs that need the same entry take turns, so the second finds it done."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "wb") as lock:
        with suppress(OSError):  # a disk that has no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting(f"waiting for another job, which is filling {folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class VectorCache:
    def __init__(self, root: Path, encoders: Sequence[object], corpus: Corpus[Any], width: int) -> None:
        """`encoders` are the names that these vectors may be stored under. New ones get the first."""
        folders = [entry_folder(root, "sentences", [encoder, corpus.digest]) for encoder in encoders]
        self.folder = next(filter(os.path.exists, folders), folders[0])
        self.corpus, self._row_bytes = corpus, 2 * width
        self._descriptor: int | None = None

    def done(self) -> int:
        """How many sentences are there. A record that is damaged, or ahead of its rows, is void."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads((self.folder / "progress").read_bytes())
            count = saved["sentences"]
            sound = saved["version"] == _VERSION and type(count) is int and 0 <= count <= self.corpus.rows
            if sound and (self.folder / "rows").stat().st_size >= self._bytes_before(count):
                return int(count)
        return 0

    @property
    def size_bytes(self) -> int:
        return self.corpus.units * self._row_bytes

    def missing_bytes(self) -> int:
        return self.size_bytes - self._bytes_before(self.done())

    @contextmanager
    def appending(self, done: int) -> Iterator[tuple[Callable[[Floats], None], Callable[[int], None]]]:
        """Gives calls that write vectors, and that make so many sentences survive a crash."""
        with open(self.folder / "rows", "ab") as file:

            def write(vectors: Floats) -> None:
                file.write(np.clip(vectors, -_LARGEST, _LARGEST, out=vectors).astype("<f2").data)

            def commit(sentences: int) -> None:
                file.flush()
                os.fsync(file.fileno())
                with replacing(self.folder / "progress", self.folder / "scratch") as record:
                    record.write(json.dumps({"version": _VERSION, "sentences": sentences}).encode())

            file.truncate(self._bytes_before(done))
            yield write, commit

    def open(self) -> None:
        """From here on the job does not mind if the cache is deleted."""
        if self.corpus.rows:  # a rank may have none
            self._descriptor = os.open(self.folder / "rows", os.O_RDONLY)

    def read(self, first_unit: int, words: list[str], out: Floats) -> None:
        assert self._descriptor is not None
        stored = os.pread(self._descriptor, len(out) * self._row_bytes, first_unit * self._row_bytes)
        if len(stored) != 2 * out.size:
            raise MemfitError(f"{self.folder} was cut short while the job ran: run the command again")
        # numpy converts float16 one number at a time. Moving the bits and then scaling is 5 times as fast.
        bits = out.view(np.int32)
        np.left_shift(np.frombuffer(stored, "<i2").reshape(out.shape), 13, out=bits, dtype=np.int32)
        bits &= np.int32(~0x70000000)
        out *= np.float32(2.0**112)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _bytes_before(self, row: int) -> int:
        return self.size_bytes if row == self.corpus.rows else self.corpus.first_unit(row) * self._row_bytes
