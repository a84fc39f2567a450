"""--reuse: the results of an earlier output, found by their texts in an index on disk."""

import hashlib
import os
import sqlite3  # noqa: F401 - the index imports it late, and the plan must count it
import tempfile
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Final

import orjson

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.urls import refuse_credentials
from memfit.job.output.changes import what_changed
from memfit.job.output.durable import finished_record, is_half_replaced, is_vacant
from memfit.job.output.packaging import Json
from memfit.memory.allocator import trim
from memfit.memory.sizes import KIB, MIB
from memfit.memory.tmpfs import scratch_folder
from memfit.predict.packing import pack, unpacked_bytes
from memfit.predict.tasks.task import Task
from memfit.tables.formats.detect import open_bytes
from memfit.tables.identity import stamp
from memfit.tables.open import Source, open_source
from memfit.tables.origin import CHECKING_BYTES, VERSION, read_sealed, size_and_checksum
from memfit.tables.output.spelling import json_pieces
from memfit.tables.rows import PEAK_FACTOR, ReadOptions, Row, RowOverLimit
from memfit.tables.storage.find import FileFinder
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import absolute
from memfit.tables.streams import ByteInput
from memfit.tables.table import arrow_format

_LARGEST_RESULT_BYTES: Final = 256 * KIB  # packed; a larger one is computed again
_RESULT_ROOM_BYTES: Final = MIB  # in a row that is read, where its numbers count for more
_INDEX_BYTES: Final = MIB  # the listing's caches, and SQLite's own pages
_PARQUET_BYTES: Final = 5 * MIB  # pages of the library that reading leaves resident
_AFRESH: Final = "leave --reuse out, to compute every row"


def open_earlier(name: str, target: str, task: Task, scratch: Path | None) -> "EarlierOutput | None":
    """None if a job is to reuse its own output, and no whole one is there: one command serves every day."""
    refuse_credentials(name)
    is_own = target != "-" and absolute(name) == absolute(target)
    if is_own and is_vacant(target):
        return None
    try:
        return EarlierOutput(name, target, task, scratch)
    except InputError:
        if is_own and is_half_replaced(target):
            return None
        raise


class EarlierOutput:
    """Making one checks that memfit wrote it, and that nothing has changed it since."""

    def __init__(self, name: str, replaced: str, task: Task, scratch: Path | None) -> None:
        self.name, self._task, self._scratch = name, task, scratch
        self._places = Listing(scratch)  # by a text's digest: where its result is in `_results`
        self._results: IO[bytes] | None = None
        if name == "-" or name.lower().endswith(".npy"):
            raise InputError(
                f"--reuse takes an output that has each text beside its result, and {name} does not: "
                "write .parquet, a FOLDER/, .jsonl or .csv"
            )
        self._format, self._stamp = "", self._stamp_now()
        self._origin = self._checked_origin(replaced)
        self._source = self._open(0)

    def require_recipe(self, recipe: Json) -> None:
        if changes := what_changed(self._origin["recipe"], recipe):
            raise InputError(
                f"{self.name} cannot be reused, since {changes} changed after it was written: run the job as "
                f"it was run then, or {_AFRESH}"
            )

    def plan(self, largest_row_bytes: int) -> tuple[int, int]:
        """What it holds all through the job, and what `index` takes besides."""
        self._source.close()
        self._source = self._open(largest_row_bytes)
        column = self._task.column
        held_bytes = _INDEX_BYTES + _PARQUET_BYTES * (self._format == "parquet")
        if column.shape != "vector":  # each of two waves may be over its allowance by its last row
            held_bytes += 2 * unpacked_bytes(_LARGEST_RESULT_BYTES, column)
        row_bytes = PEAK_FACTOR * (largest_row_bytes + _RESULT_ROOM_BYTES)
        return held_bytes, max(CHECKING_BYTES, self._source.buffer_bytes + row_bytes)

    def index(self) -> None:
        folder, size_bytes = scratch_folder(self._scratch), 0
        try:
            self._results = results = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - until close()
            with closing(self._source), suppress(RowOverLimit):  # the rows after it are computed again
                for entry in map(self._entry, self._source.read(is_checked=True)):
                    if entry:
                        self._places[entry[0]] = f"{size_bytes} {len(entry[1])}"
                        size_bytes += results.write(entry[1])
            results.flush()
        except OSError as error:
            raise MemfitError(
                f"cannot keep the index of {self.name} in {folder} ({error.strerror}): free some space"
            ) from error
        if self._stamp_now() != self._stamp:
            raise InputError(f"{self.name} changed while it was being read: run again once it is complete")
        trim()

    def find(self, fields: Mapping[str, Any]) -> bytes | None:
        if (place := self._places.get(_digest(fields))) is None:
            return None
        assert self._results
        start, size_bytes = map(int, place.split())
        return os.pread(self._results.fileno(), size_bytes, start)

    def close(self) -> None:
        self._source.close()
        if self._results:
            with suppress(OSError):
                self._results.close()

    def _entry(self, row: object) -> tuple[str, bytes] | None:
        if not isinstance(row, Row) or None in row.fields.values():
            return None
        result = row.cells.get(self._origin["result"])
        if self._format == "csv":
            # An apostrophe may be the text's own, or the guard against formulas.
            if not result or any(one[:1] == "'" for one in row.fields.values()):
                return None
            if len(result) > _LARGEST_RESULT_BYTES or result in ("nan", "inf", "-inf"):
                return None
            result = orjson.loads(result)
        data = pack(result, self._task.column)
        return None if data is None or len(data) > _LARGEST_RESULT_BYTES else (_digest(row.fields), data)

    def _open(self, largest_row_bytes: int) -> Source:
        options = ReadOptions(
            self._task.wanted,
            None if self._format == "jsonl" else (self._origin["result"],),  # a line is parsed whole anyway
            input_format=self._format,
            max_row_bytes=largest_row_bytes + _RESULT_ROOM_BYTES,
            skip_bad_rows=True,  # only a large row can be bad, and it is computed again
        )
        if self._format == "csv":
            options = replace(options, delimiter=",", escape_char="")
        return open_source([self.name], options, self._scratch)

    def _parts(self) -> Generator[str, None, None]:
        with closing(FileFinder(self._scratch, one_split=False)) as finder:
            yield from (file.path for file in finder.files(self.name))

    def _stamp_now(self) -> int | None:
        return stamp(filter(None, (open_bytes(part).path for part in self._parts())))

    def _checked_origin(self, replaced: str) -> Json:
        with closing(self._parts()) as parts:
            origins = (self._usable(self._origin_of(open_bytes(part), part, replaced)) for part in parts)
            first = next(origins)
            if any(origin != first for origin in origins):
                raise InputError(f"{self.name} holds the outputs of different jobs: name one, or {_AFRESH}")
        return first

    def _origin_of(self, data: ByteInput, part: str, replaced: str) -> Json:
        if not data.rereadable:
            raise InputError(f"--reuse takes a file or a folder, and {data.name} is a stream")
        is_parquet = arrow_format(data.start(8, patient=True)[0]) == "parquet"
        with data.open() as opened:
            if is_parquet:
                origin, is_intact = read_sealed(opened)
            else:
                origin, is_intact = _from_state(part, replaced, size_and_checksum(opened))
        if origin is None:
            place = "in it" if is_parquet else "in the hidden folder beside it, which must move with it"
            raise InputError(
                f"{data.name} cannot be reused, since nothing says which model and options made it. "
                f"memfit predict keeps that record {place}; an earlier release kept none. Name an output "
                f"as memfit wrote it, or {_AFRESH}"
            )
        if not is_intact:
            raise InputError(
                f"{data.name} cannot be reused, since it was changed after memfit wrote it: name an "
                f"untouched copy, or {_AFRESH}"
            )
        self._format = "parquet" if is_parquet else origin.get("format", "")
        return origin

    def _usable(self, origin: Json) -> Json:
        if origin.get("version") != VERSION:
            raise InputError(f"{self.name} was written by a later memfit: upgrade, or {_AFRESH}")
        if "recipe" not in origin:
            columns = ", ".join(column.column for column in self._task.wanted[0])
            raise InputError(
                f"{self.name} cannot be reused, since it does not have each row's text beside its result: "
                f"include {columns} in --keep-columns from now on, and {_AFRESH}"
            )
        return origin


def _from_state(name: str, replaced: str, found: list[int]) -> tuple[Json | None, bool]:
    """The record of the file itself, or else that of the output being replaced, if this is a copy of it."""
    own = _saved_origin(name)
    if own and own["file"] == found:
        return own, True
    other = None if replaced.endswith("/") else _saved_origin(replaced)
    return (other, True) if other and other["file"] == found else (own, False)


def _saved_origin(target: str) -> Json | None:
    record = finished_record(target, even_if_touched=True)  # a copy has another date, and the same checksum
    return record.origin if record else None


def _digest(fields: Mapping[str, Any]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for piece in json_pieces(fields):
        digest.update(piece)
    return digest.hexdigest()
