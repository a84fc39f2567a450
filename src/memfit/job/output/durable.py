"""An output: rows go to a spool, a checkpoint commits them, and a rename publishes them.

For a bucket the spool is on a local disk all the same, and `bucket_state.py` saves and publishes.
"""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from memfit.errors import InputError, MemfitError
from memfit.job.atomic import move_into_place, replacing
from memfit.job.cloud.urls import is_url
from memfit.job.output.changes import from_version_1, what_changed
from memfit.job.output.packaging import Json, Packaging, explain
from memfit.job.output.place import Place
from memfit.job.output.spool import Spool, is_intact
from memfit.job.output.state import Finished, Progress, State, remove
from memfit.memory.sizes import format_size

if TYPE_CHECKING:
    from memfit.job.output.bucket_state import BucketState


class Rejected(Protocol):
    """A row that a job sets aside."""

    file: str
    line: int
    reason: str
    raw: str


def finished_record(
    target: str, is_folder: bool = False, *, even_if_touched: bool = False
) -> Finished | None:
    """Of the job that made an output, unless that has been changed since."""
    place, bucket = _open_place(target, is_folder, Place)
    if bucket:
        bucket.read()
    finished = (bucket or State(place.path)).finished()
    return finished if finished and (even_if_touched or finished.stamp == place.stamp()) else None


def is_vacant(target: str) -> bool:
    """Whether nothing stands in an output's place, or only an empty folder."""
    return _open_place(target, target.endswith("/"), Place)[0].stamp() is None


def is_half_replaced(target: str) -> bool:
    """Whether a job was stopped as it replaced an output, so that this no longer matches its record."""
    place, bucket = _open_place(target, target.endswith("/"), Place)
    if bucket:
        bucket.read()
        return bucket.is_half_published
    state = State(place.path)
    progress, finished = state.progress(), state.finished()
    return bool(progress and finished and finished.stamp != progress.replaces == place.stamp())


def _open_place(target: str, is_folder: bool, local: type[Place]) -> tuple[Place, "BucketState | None"]:
    if not is_url(target):
        return local(target, is_folder), None
    from memfit.job.output.bucket_place import BucketPlace
    from memfit.job.output.bucket_state import BucketState

    place = BucketPlace(target, is_folder)
    return place, BucketState(place)


class DurableOutput:
    is_stream = False
    _spool: Spool
    _rejected: Spool

    def __init__(self, target: str, format: Packaging, place: type[Place] = Place) -> None:
        self._format = format
        self._place, self._bucket = _open_place(target, format.is_folder, place)
        self._state = State(self._place.path)
        self._open_spools = contextlib.ExitStack()
        self._identity: Json | None = None
        self._replaces: Any = None
        self._layout = self.peak_bytes = 0
        self._limit_bytes: int | None = None
        self._rows = self._saved_rows = 0
        self._started = self._is_finishing = self._published = self._abandoned = False
        self._torn = False  # a write was cut short, so the spool ends in part of a row
        self.say: Callable[[str], None] = lambda note: None
        self.needs_columns, self.is_parquet = format.needs_columns, format.is_parquet
        self.writes_columns = format.writes_columns
        self.rejected_path = self._place.rejected

    @property
    def folder(self) -> Path:
        return self._place.nearest_folder

    @property
    def buffer_bytes(self) -> int:
        return self._bucket.buffer_bytes(self._format) if self._bucket else self._format.buffer_bytes

    @property
    def finish_bytes(self) -> int:
        return self._bucket.finish_bytes(self._format) if self._bucket else self._format.finish_bytes

    def limit_to(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes

    def check(self, identity: Json | None, overwrite: bool, inputs: Iterable[Path]) -> Json | None:
        try:
            self._place.refuse_inputs(inputs, self._format.is_part)
            self._state.refuse_if_locked(self._place.name)
            if self._bucket:
                self._bucket.read()
            progress, finished = self._judge(_as_saved(identity), overwrite)
            if finished and not progress and not overwrite:
                return finished.tally
            self._place.refuse_unusable()
        except OSError as error:
            raise InputError(f"cannot write {self._place.name}: {error.strerror}") from error
        return None

    def start(self, identity: Json | None, columns: Mapping[str, Any], overwrite: bool) -> tuple[int, Json]:
        format, state, bucket = self._format, self._state, self._bucket
        format.begin(columns)
        self._identity = _as_saved(identity)
        typed = columns if format.needs_columns else None
        self._layout = zlib.crc32(ascii((type(format).__name__, format.layout, typed)).encode())
        with self._writing():
            self._place.refuse_unusable()
            state.lock(self._place.name)
            if bucket:
                bucket.lock(state, self.say)
            progress, _ = self._judge(self._identity, overwrite)
            self._replaces = self._place.stamp()
            if bucket:
                progress = bucket.restore(state, progress)
            if progress and not (
                progress.layout == self._layout
                and is_intact(state.rows, progress.rows_mark, format.reserved_bytes)
                and is_intact(state.rejected, progress.rejected_mark)
            ):
                progress = None
            if bucket:
                bucket.begin(progress)
            self._started = True
            state.discard("finished", *(("progress", "rows", "rejected") if progress else ()))
            rows_mark, rejected_mark = (
                (progress.rows_mark, progress.rejected_mark) if progress else (None, None)
            )
            self._spool = Spool(
                state.rows, rows_mark, partial(self._grow, format.copies), format.reserved_bytes
            )
            self._open_spools.callback(self._spool.close)
            self._rejected = Spool(state.rejected, rejected_mark, partial(self._grow, 2))
            self._open_spools.callback(self._rejected.close)
            if progress is None:
                self._spool.append(format.header())
                return 0, {}
            self._rows = self._saved_rows = progress.rows
            return progress.rows, progress.tally

    def reject(self, bad: Rejected) -> None:
        with self._writing():
            record = {"file": bad.file, "line": bad.line, "reason": bad.reason, "raw": bad.raw}
            line = json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n"
            self._rejected.append(line.encode(errors="backslashreplace"))  # JSON's escape for a surrogate
            self._format.skip(self._spool.append)
            self._rows += 1

    def checkpoint(self, tally: Json) -> None:
        can_save = self._identity is not None or (self._bucket and self._format.is_in_parts)
        if can_save and self._rows > self._saved_rows and not self._torn:
            with self._writing():
                self._commit(tally)

    def finish(self, tally: Json) -> None:
        if self._torn:
            raise RuntimeError("an output cannot be finished after a failed write")
        place, state = self._place, self._state
        if not self._rows:
            self.refuse_to_empty("the input has no rows", "check what made the input")
        with self._writing():
            self._is_finishing = True
            self._commit(tally)
            origin = self._format.origin(self._spool.commit())
            self._open_spools.close()
            in_bucket = self._bucket and self._format.is_in_parts  # its last part has just gone there
            staged = state.staged if in_bucket else self._format.stage(state.rows, state.staged, self._rows)
            if place.stamp() not in (None, self._replaces):
                raise InputError(
                    f"something else wrote {place.name} while this job ran: move it away, or add "
                    "--overwrite, and run the command again"
                )
            place.refuse_unusable()
            finished = (
                None if self._identity is None else Finished(self._identity, tally, None, origin=origin)
            )
            if self._bucket:
                self._bucket.publish(state, None if in_bucket else staged, finished)
                self._published = True
                return
            # The record counts only once the output matches its stamp, so the rename below is the
            # one step that finishes the job; a crash before it resumes with every row done.
            if finished is None:
                remove(state.folder / "finished")
            else:
                state.save(replace(finished, stamp=place.stamp(staged)))
            self._publish_rejected()
            if place.is_folder and place.path.exists():
                os.rename(place.path, state.retired)  # a folder can be renamed only over an empty one
            move_into_place(staged, place.path)
            self._published = True

    def refuse_to_empty(self, cause: str, fix: str) -> None:
        """For a job that has made no rows, which must not replace an output that has some."""
        if self._replaces and self._holds_rows():
            raise InputError(
                f"{cause}, so {self._place.name} is left as it was: {fix}, or delete the output if an empty "
                "one is meant"
            )

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        self._open_spools.close()
        if self._bucket:
            self._bucket.unlock(self._state, self._abandoned)
        elif self._started and self._state.is_locked:
            # What cannot be tidied now is tidied by the next run.
            with contextlib.suppress(OSError):
                if self._state.retired.exists() and not self._place.path.exists():
                    os.rename(self._state.retired, self._place.path)
                resumable = not (self._published or self._abandoned) and self._state.progress() is not None
                self._state.discard("finished", *(("progress", "rows", "rejected") if resumable else ()))
        self._state.unlock()

    def _judge(self, identity: Json | None, overwrite: bool) -> tuple[Progress | None, Finished | None]:
        """This job's checkpoint and this job's untouched output. Another job's are refused."""
        name, standing = self._place.name, self._place.stamp()
        records = self._bucket or self._state
        progress, finished = records.progress(), records.finished()
        if progress and (identity is None or _changes(progress, identity)):
            if progress.rows and not overwrite:
                why = f"{_changes(progress, identity)} changed since" if identity else None
                raise InputError(
                    f"{name} has an unfinished job with {progress.rows:,} rows saved, but "
                    f"{why or 'this input cannot resume it'}: run that job again to finish it, or add "
                    "--overwrite, which starts again"
                )
            progress = None
        untouched = finished is not None and finished.stamp == standing
        if finished and untouched and identity and not _changes(finished, identity):
            return progress, finished
        if standing is None or overwrite or (progress and progress.replaces == standing):
            return progress, None
        if self._bucket and self._bucket.was_publishing(identity):
            return progress, None
        why = ""
        if finished and not untouched:
            why = ", and was changed after memfit wrote it"
        elif finished and identity:
            why = f", and {_changes(finished, identity)} changed since it was written"
        raise InputError(f"{name} already exists{why}: add --overwrite to replace it, or name another output")

    def _holds_rows(self) -> bool:
        """Whether what stands in the output's place may be more than an earlier empty result."""
        standing, finished = self._place.stamp(), (self._bucket or self._state).finished()
        if finished and finished.stamp == standing:
            return bool(finished.tally.get("rows") or finished.tally.get("rejected"))
        return standing is not None and standing[0] != 0

    def _grow(self, copies: int, size_bytes: int) -> None:
        self.peak_bytes += copies * size_bytes
        if self._limit_bytes is not None and self.peak_bytes > self._limit_bytes:
            again = "; the job then resumes where it stopped" * (self._identity is not None)
            raise MemfitError(
                f"{self._place.name} is held in memory (tmpfs), and has outgrown the "
                f"{format_size(self._limit_bytes)} that the budget leaves for it: "
                f"name an output on a disk, or raise --budget{again}"
            )

    def _commit(self, tally: Json) -> None:
        self._format.flush(self._spool.append)
        marks = self._spool.commit(), self._rejected.commit()
        progress = None
        if self._identity is not None and self._rows:
            progress = Progress(self._identity, self._rows, tally, *marks, self._layout, self._replaces)
        if self._bucket:
            self._bucket.commit(self._state, self._format, self._spool, progress, self._is_finishing)
        elif progress:
            self._state.save(progress)
        self._saved_rows = self._rows

    def _publish_rejected(self) -> None:
        if not self._state.rejected.stat().st_size:
            if os.path.lexists(self._place.rejected):
                self._place.rejected.unlink()
            return
        # A copy, since the spool is needed if the job is killed before the output is in place.
        with (
            open(self._state.rejected, "rb") as spool,
            replacing(self._place.rejected, self._state.scratch) as file,
        ):
            shutil.copyfileobj(spool, file)

    def _explain(self, error: OSError) -> MemfitError:
        name = self._place.name + f", which is staged in {self.folder} (TMPDIR)" * bool(self._bucket)
        return explain(error, name, self._identity is not None)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        torn, self._torn = self._torn, True
        try:
            yield
        except OSError as error:
            raise self._explain(error) from error
        self._torn = torn


def _changes(saved: Progress | Finished, identity: Json) -> str:
    old = from_version_1(saved.identity, identity) if saved.version == 1 else saved.identity
    return what_changed(old, identity)


def _as_saved(identity: Json | None) -> Json | None:
    """Tuples come back from JSON as lists, and must still compare equal."""
    saved: Json | None = json.loads(json.dumps(identity))
    return saved
