"""An output's state in its bucket, from which a job with an empty disk goes on.

.NAME.memfit/state              a `Lease`, with the last checkpoint or the finished job
             RUN/rows-N         the spool, in pieces; `rejected-N` likewise
             RUN/parts-N        the finished parts of a folder, whose rows have left the spool
             RUN/files-N        other files that the checkpoint names, such as weights

No piece is written twice, and each run writes under its own name. So a run that has lost the lease, and does
not know it yet, cannot touch what the record names.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Final

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.bucket import CLIENT_BYTES, LARGEST_UPLOAD_BYTES, UPLOAD_BYTES
from memfit.job.cloud.urls import Url
from memfit.job.output.bucket_place import BucketPlace, batches
from memfit.job.output.lease import Lease
from memfit.job.output.packaging import Json, Packaging
from memfit.job.output.place import PART_NAME
from memfit.job.output.spool import Mark, Spool
from memfit.job.output.state import Finished, Progress, State, remove
from memfit.memory.allocator import trim
from memfit.memory.sizes import MIB, format_size

SAVE_SECONDS = 15.0
PART_BYTES = 128 * MIB  # of the spool
_PIECE_BYTES: Final = 2 * MIB
_MOST_TIME_SAVING: Final = 0.2

# For each kind of piece, in order: the run that wrote some, the number of its first, and how many.
_Pieces = dict[str, list[tuple[str, int, int]]]


class BucketState:
    def __init__(self, place: BucketPlace) -> None:
        self._place, self._bucket = place, place.bucket
        self._folder = place.url.parent / f".{place.url.name}.memfit"
        self._lease = Lease(self._folder / "state", place.name)
        self._pieces: _Pieces = {}  # those that the record names
        self._sent = {"rows": 0, "rejected": 0}  # the bytes of each spool in them
        self._written: Counter[str] = Counter()  # by this run
        self._due = 0.0
        self._unsaved: Progress | None = None  # committed on this disk only
        place.own_names = lambda: self._lease.content.get("names") or ()

    @property
    def is_locked(self) -> bool:
        return self._lease.is_held

    def buffer_bytes(self, format: Packaging) -> int:
        """A folder's parts, and a checkpoint's files, are sent while the job runs."""
        sending = UPLOAD_BYTES if format.is_folder else 2 * _PIECE_BYTES
        return format.buffer_bytes + CLIENT_BYTES + max(sending, format.finish_bytes * format.is_in_parts)

    def finish_bytes(self, format: Packaging) -> int:
        """On top of `buffer_bytes`. Staging and sending take turns."""
        return 0 if format.is_in_parts else max(format.finish_bytes, UPLOAD_BYTES)

    def read(self) -> None:
        if not self.is_locked:
            self._lease.read()

    def progress(self) -> Progress | None:
        if not (saved := self._lease.content.get("progress")):
            return None
        return Progress(**saved | {key: Mark(*saved[key]) for key in ("rows_mark", "rejected_mark")})

    def finished(self) -> Finished | None:
        return Finished(**saved) if (saved := self._lease.content.get("finished")) else None

    def was_publishing(self, identity: Json | None) -> bool:
        """Whether this job was stopped half way through that, so that what stands there is its own."""
        return identity is not None and self._lease.content.get("publishing") == identity

    @property
    def is_half_published(self) -> bool:
        """By any job."""
        return bool(self._lease.content.get("publishing"))

    def lock(self, local: State, say: Callable[[str], None]) -> None:
        """The local lock is held, so a run that left its token on this disk has ended."""
        token = local.token
        self._lease.take(token.read_text() if token.exists() else None, say)
        token.write_text(self._lease.token)
        self._due = time.monotonic() + SAVE_SECONDS

    def restore(self, local: State, progress: Progress | None) -> Progress | None:
        """Brings the checkpoint to this disk. None unless it is all there."""
        local.discard()
        if progress is None:
            return None
        content = self._lease.content
        pieces: _Pieces = content["pieces"]
        present = {one.key: one for one in self._bucket.objects(f"{self._folder.key}/")}
        if not all(key in present for kind in pieces for key in self._keys(pieces, kind)):
            return None
        keys = {kind: list(self._keys(pieces, kind)) for kind in self._sent}
        keys |= {name: [key] for name, key in zip(content["files"], self._keys(pieces, "files"), strict=True)}
        for name, own in keys.items():
            if local.folder not in (path := Path(os.path.normpath(local.folder / name))).parents:
                return None
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for key in own:
                    self._bucket.read(present[key], 0, present[key].size, file.write)
        local.save(progress)
        return local.progress()

    def begin(self, progress: Progress | None) -> None:
        """Goes on from that checkpoint, or drops the one that there is."""
        if progress:
            self._pieces = self._lease.content["pieces"]
            self._sent = {"rows": progress.rows_mark.length, "rejected": progress.rejected_mark.length}
        elif self._lease.content.get("progress"):
            self._lease.update(progress=None, pieces=None, files=None)
        self._sweep()

    def commit(
        self, local: State, format: Packaging, spool: Spool, progress: Progress | None, is_last: bool
    ) -> None:
        """Called at each local checkpoint. Some are saved, and some end a part."""
        self._unsaved, length = progress, spool.commit().length
        if format.is_in_parts and (
            length >= PART_BYTES or (is_last and (length or not self._pieces.get("parts")))
        ):
            remove(local.staged)
            parts = sorted(format.stage(local.rows, local.staged, 0).iterdir())
            trim()
            self._save(local, progress and replace(progress, rows_mark=Mark(0, 0)), parts)
            spool.clear()
            remove(local.staged)
        elif length > LARGEST_UPLOAD_BYTES and not format.is_parquet:  # which is smaller than its spool
            raise InputError(
                f"{self._place.name} has passed {format_size(LARGEST_UPLOAD_BYTES)}, the most that memfit "
                "uploads as one object: write a FOLDER/ of parts, or divide the job with --shard"
            )
        elif progress and not is_last and time.monotonic() >= self._due:
            self._save(local, progress)

    def _save(self, local: State, progress: Progress | None, parts: Sequence[Path] = ()) -> None:
        """With `parts`, which hold all the spool's rows. With no `progress`, the job cannot resume."""
        started, pieces = time.monotonic(), dict(self._pieces)
        sent, names = dict(self._sent), []
        if parts:
            pieces["rows"], sent["rows"] = [], 0
        for path in parts:
            self._bucket.upload(self._add(pieces, "parts"), path)
        if progress:
            for kind, mark in ("rows", progress.rows_mark), ("rejected", progress.rejected_mark):
                with open(local.folder / kind, "rb", buffering=0) as spool:
                    for at in range(sent[kind], mark.length, _PIECE_BYTES):
                        size = min(_PIECE_BYTES, mark.length - at)
                        self._bucket.put(self._add(pieces, kind), os.pread(spool.fileno(), size, at))
                sent[kind] = mark.length
            pieces["files"] = []
            for path in local.files_of(progress):
                self._bucket.upload(self._add(pieces, "files"), path)
                names.append(str(path.relative_to(local.folder)))
        self._lease.update(
            **{"progress": asdict(progress), "pieces": pieces, "files": names} if progress else {}
        )
        self._pieces, self._sent, self._unsaved = pieces, sent, None
        if parts or names:
            self._sweep()
        spent = 0 if parts else time.monotonic() - started
        self._due = time.monotonic() + max(SAVE_SECONDS, spent / _MOST_TIME_SAVING)

    def publish(self, local: State, staged: Path | None, finished: Finished | None) -> None:
        """`staged` is a file or a folder on this disk; with none, the output is the parts that were saved."""
        place, confirm = self._place, self._lease.confirm
        files: dict[str, Path | Url] = {}
        if staged and place.is_folder:
            files = {str(path.relative_to(staged)): path for path in staged.rglob("*") if path.is_file()}
        names = sorted(files)
        for number, key in enumerate(self._keys(self._pieces, "parts")):
            files[PART_NAME.format(number)] = self._folder._replace(key=key)
        self._lease.update(
            publishing=finished.identity if finished else True, names=sorted({*place.own_names(), *names})
        )
        place.publish_rejected(local.rejected, confirm)
        if staged and not place.is_folder:
            self._bucket.upload(place.url.key, staged, confirm)
        else:
            place.publish_folder(files, confirm)
        record = finished and asdict(replace(finished, stamp=place.stamp()))
        self._lease.update(
            finished=record, names=names, publishing=None, progress=None, pieces=None, files=None
        )
        self._pieces, self._unsaved = {}, None

    def unlock(self, local: State, is_abandoned: bool) -> None:
        """A job that was stopped saves its last checkpoint. What fails here is tidied by the next run."""
        if not local.is_locked:
            return
        try:
            if self.is_locked and is_abandoned:
                self._lease.update(progress=None, pieces=None, files=None)
            elif self.is_locked and self._unsaved:
                self._save(local, self._unsaved)
            if self.is_locked:
                self._pieces = self._lease.content.get("pieces") or {}
                self._sweep()
            self._lease.release()
            local.token.unlink(missing_ok=True)  # or else it spares the next run on this disk a wait
        except (MemfitError, OSError):
            pass
        finally:
            self._lease.let_lapse()
            with suppress(OSError):
                local.discard()

    def _add(self, pieces: _Pieces, kind: str) -> str:
        """The key of a new piece. `pieces` names it; lists that it shares with another are left alone."""
        token, number, runs = self._lease.token, self._written[kind], list(pieces.get(kind, ()))
        self._written[kind] += 1
        if runs and runs[-1][0] == token and runs[-1][1] + runs[-1][2] == number:
            runs[-1] = token, runs[-1][1], runs[-1][2] + 1
        else:
            runs.append((token, number, 1))
        pieces[kind] = runs
        return (self._folder / f"{token}/{kind}-{number}").key

    def _keys(self, pieces: _Pieces, kind: str) -> Iterator[str]:
        for token, first, count in pieces.get(kind, ()):
            yield from (
                (self._folder / f"{token}/{kind}-{number}").key for number in range(first, first + count)
            )

    def _sweep(self) -> None:
        """Deletes pieces that the record does not name. Any listed before a renewal are no successor's."""
        start = f"{self._folder.key}/"
        named = {key for kind in self._pieces for key in self._keys(self._pieces, kind)}
        listed = (one for one in self._bucket.objects(start) if "/" in one.key.removeprefix(start))
        for batch in batches([one.key for one in listed if one.key not in named]):
            self._lease.update()
            self._bucket.delete(batch)
