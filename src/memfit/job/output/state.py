"""The hidden folder beside an output: its lock, its spools, and two small records.

.NAME.memfit/lock        held while a job runs
             rows        the spool; `rejected` is the one for bad rows
             progress    how much of the spools is committed, and for which job
             finished    which job made the output, and how the output looked then
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.atomic import replacing
from memfit.job.output.packaging import Json
from memfit.job.output.spool import Mark, reaches

_VERSION: Final = 2  # `changes.py` reads the identities of version 1
_MAX_NAME_BYTES: Final = 200


@dataclass(frozen=True)
class Progress:
    identity: Json
    rows: int
    tally: Json
    rows_mark: Mark
    rejected_mark: Mark
    layout: int  # a checksum of the format and columns that the spool was written with
    replaces: Any  # the stamp of the old output that this job was allowed to replace
    version: int = _VERSION


@dataclass(frozen=True)
class Finished:
    identity: Json
    tally: Json
    stamp: Any
    version: int = _VERSION
    origin: Json | None = None  # what made the rows, for a format that cannot say so itself


class State:
    def __init__(self, output: Path) -> None:
        name = os.fsencode(output.name)
        if len(name) > _MAX_NAME_BYTES:
            name = b"%08x" % zlib.crc32(name)
        self.folder = output.with_name(f".{os.fsdecode(name)}.memfit")
        self.rows = self.folder / "rows"
        self.rejected = self.folder / "rejected"
        self.staged = self.folder / "staged"
        self.retired = self.folder / "retired"
        self.scratch = self.folder / "scratch"
        self.token = self.folder / "token"  # of the run that holds the output's lease in a bucket
        self._lock: int | None = None

    def progress(self) -> Progress | None:
        """The last checkpoint, if its record is sound and its spools are long enough."""
        saved = self._load("progress")
        if saved is None:
            return None
        marks = {key: Mark(*saved[key]) for key in ("rows_mark", "rejected_mark")}
        progress = Progress(**{**saved, **marks})
        whole = reaches(self.rows, progress.rows_mark) and reaches(self.rejected, progress.rejected_mark)
        return progress if whole else None

    def finished(self) -> Finished | None:
        saved = self._load("finished")
        return None if saved is None else Finished(**saved)

    def files_of(self, progress: Progress) -> list[Path]:
        """Those in this folder that a checkpoint needs besides the spools. A bucket keeps them too."""
        return []

    def save(self, record: Progress | Finished) -> None:
        fields = {key: value for key, value in asdict(record).items() if (key, value) != ("origin", None)}
        body = json.dumps(fields).encode()
        with replacing(self.folder / type(record).__name__.lower(), self.scratch) as file:
            file.write(b"%s\n%08x\n" % (body, zlib.crc32(body)))

    def discard(self, *keep: str) -> None:
        """Remove all but the lock and `keep`; `progress` first, so that it never outlives a spool."""
        for name in sorted(os.listdir(self.folder), key=lambda name: name != "progress"):
            if name not in ("lock", self.token.name, *keep):
                remove(self.folder / name)

    def lock(self, name: str) -> None:
        path = self.folder / "lock"
        while self._lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The last holder removes the lock file, and perhaps the folder, as we open them.
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    _take(descriptor, name)
                    if os.path.samestat(os.fstat(descriptor), path.stat()):
                        self._lock = descriptor
                finally:
                    if self._lock is None:
                        os.close(descriptor)

    def refuse_if_locked(self, name: str) -> None:
        with contextlib.suppress(OSError), open(self.folder / "lock", "r+b") as file:
            _take(file.fileno(), name)

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def unlock(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                (self.folder / "lock").unlink()
                self.folder.rmdir()  # only if nothing is left to keep
            os.close(self._lock)
            self._lock = None

    def _load(self, name: str) -> Json | None:
        try:
            body, checksum = (self.folder / name).read_bytes().splitlines()
            saved: Json = json.loads(body)
            sound = int(checksum, 16) == zlib.crc32(body) and saved["version"] <= _VERSION
        except (OSError, ValueError):
            return None
        return saved if sound else None


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _take(descriptor: int, name: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"another memfit job is writing {name}: wait for it, or name another output"
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):  # a disk that has no locks
            raise
