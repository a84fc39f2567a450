"""A folder's Arrow files, indexed by their headers: where each record batch keeps each chosen column.

Here a record batch is called a chunk, to tell it from a batch for training.
"""

import contextlib
import itertools
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.errors import InputError
from memfit.loader.columns import ArrayLevel, LoaderColumn, Schema
from memfit.tables.formats.arrow.buffers import Damaged, FileBuffer, open_buffer
from memfit.tables.formats.arrow.ipc_messages import BATCH, messages, read_schema
from memfit.tables.manifest import read_manifest
from memfit.tables.storage.folders import saved_dataset

_CHUNKS_AT_ONCE: Final = 256
_FILE_BYTES: Final = 1024  # a path and a stamp, as Python objects
_TAKES: Final = "the loader takes a folder from `memfit prepare` or from `datasets`' save_to_disk"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Damaged, pa.ArrowException, OSError, struct.error, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        raise InputError(
            f"{path} is damaged, cut short or in another format ({error}): copy or make it again"
        ) from None


def is_data(name: str) -> bool:
    """Whether a loader may read the file of this name in its folder."""
    return "/" not in name and name.endswith((".json", ".arrow")) and not name.startswith("cache-")


def stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def advise(descriptor: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, getattr(os, advice))


class ArrowFolder:
    def __init__(self, folder: Path, asked: Sequence[str] | None) -> None:
        self.folder = folder
        self.manifest, self.paths, self.fingerprint = _describe_folder(folder)
        self._schema = _read_schema(self.paths[0])
        self.columns = self._schema.choose(folder, asked)
        self.stamps: list[tuple[int, int]] = []
        self.rows = 0
        self.number_bytes = 0  # of every column of numbers, chosen or not
        self._growing: dict[object, array[int]] = {}
        for number, path in enumerate(self.paths):
            if number and list(_read_schema(path).types.items()) != list(self._schema.types.items()):
                raise InputError(
                    f"{path} has different columns from {self.paths[0].name}: save the data again"
                )
            with reading(path), open(path, "rb", buffering=0) as file:
                self.stamps.append(stamp(file.fileno()))
                advise(file.fileno(), "POSIX_FADV_RANDOM")
                headers = self._headers(path, FileBuffer(file.fileno(), 0, self.stamps[-1][0]))
                while some := list(itertools.islice(headers, _CHUNKS_AT_ONCE)):
                    self._index(number, np.array(some, np.int64))
        if self.manifest and self.manifest["rows"] != self.rows:
            raise InputError(
                f"{folder} holds {self.rows:,} rows, and was written with {self.manifest['rows']:,}: "
                "make it again with `memfit prepare --overwrite`"
            )
        self._keep("first rows", np.array([self.rows]))
        self._kept = {key: np.frombuffer(values, np.int64) for key, values in self._growing.items()}
        self._growing = {}
        self.first_rows = self._kept["first rows"]  # of each chunk, and then the number of rows
        self.index_bytes = sum(kept.nbytes for kept in self._kept.values()) + _FILE_BYTES * len(self.paths)

    def files(self, chunks: np.ndarray) -> np.ndarray:
        return self._look_up("files", chunks)

    def data_positions(self, level: ArrayLevel, chunks: np.ndarray) -> np.ndarray:
        """Where in its file a level's offsets or values start."""
        return self._look_up(("data", level), chunks)

    def validity_positions(self, level: ArrayLevel, chunks: np.ndarray) -> np.ndarray:
        """-1 where a chunk has no null."""
        return self._look_up(("validity", level), chunks)

    def item_counts(self, level: ArrayLevel, chunks: np.ndarray) -> np.ndarray:
        """How many items the lists of a level can point at."""
        return self._look_up(("items", level), chunks)

    def _look_up(self, key: object, chunks: np.ndarray) -> np.ndarray:
        found: np.ndarray = self._kept[key][chunks]
        return found

    def _keep(self, key: object, values: np.ndarray) -> None:
        self._growing.setdefault(key, array("q")).frombytes(values.astype(np.int64).tobytes())

    def _headers(self, path: Path, file: FileBuffer) -> Iterator[list[int]]:
        """For each chunk: its rows, its body's start and length, its nodes and its buffers."""
        end = 0
        for kind, header, body in messages(file):
            end = max(end, body.start + body.length)
            if kind != BATCH or not (rows := header.number(0, "<q")):
                continue
            if header.table(3):
                raise InputError(f"{path} is compressed, so rows cannot be picked from it: {_TAKES}")
            nodes, buffers = list(header.structs(1, "<qq")), list(header.structs(2, "<qq"))
            if self._schema.views:
                for at, (count,) in zip(self._schema.views, header.structs(4, "<q"), strict=False):
                    del buffers[at : at + count]
            if (len(nodes), len(buffers)) != (self._schema.nodes, self._schema.buffers):
                raise Damaged("a record batch does not match its schema")
            yield [rows, body.start, body.length, *itertools.chain(*nodes, *buffers)]
        # Nothing else in a `datasets` folder shows that a file was cut between two record batches.
        if end == file.length and not self.manifest:
            raise Damaged("it has no end marker")

    def _index(self, file: int, headers: np.ndarray) -> None:
        rows, body_start, body_bytes = headers[:, :3].T
        nodes, buffers = np.split(headers[:, 3:].T, [2 * self._schema.nodes])
        lengths, nulls, starts, sizes = nodes[::2], nodes[1::2], buffers[::2], buffers[1::2]
        if (headers < 0).any() or (starts > body_bytes - sizes).any():
            raise Damaged("a buffer lies outside its record batch")
        first_rows = self.rows + np.cumsum(rows) - rows

        def require(holds: np.ndarray) -> None:
            if not holds.all():
                raise Damaged("a column is shorter than its record batch says")

        for column in dict.fromkeys(self.columns.values()):
            levels, bits = (*column.lists, column.leaf), 1 if column.dtype.kind == "b" else 8
            counts = [lengths[level.node] for level in levels]
            if column.is_text:
                counts[-1] = sizes[column.leaf.validity + 1]
            require(counts[0] == rows)
            for level, count, items in zip(column.lists, counts, counts[1:], strict=False):
                if level.offsets is None:
                    require(items >= count * level.size)
                    continue
                require((sizes[level.validity + 1] // level.offsets.itemsize > count) | (count == 0))
                self._keep(("data", level), body_start + starts[level.validity + 1])
                self._keep(("items", level), items)
            require(sizes[column.leaf.validity + 1] * 8 // (bits * column.dtype.itemsize) >= counts[-1])
            self._keep(("data", column.leaf), body_start + starts[column.leaf.validity + 1])
            for level in column.lists if column.is_text else levels:
                has_nulls = nulls[level.node] > 0
                if level == column.nullable:
                    require(~has_nulls | (sizes[level.validity] * 8 >= lengths[level.node]))
                    positions = np.where(has_nulls, body_start + starts[level.validity], -1)
                    self._keep(("validity", level), positions)
                elif has_nulls.any():
                    self._refuse_nulls(column, first_rows[has_nulls][0], rows[has_nulls][0])
        for column in self._schema.columns.values():
            if not column.is_text:
                self.number_bytes += int(lengths[column.leaf.node].sum()) * column.dtype.itemsize
        self._keep("files", np.full(len(rows), file))
        self._keep("first rows", first_rows)
        self.rows += int(rows.sum())

    def _refuse_nulls(self, column: LoaderColumn, first_row: int, rows: int) -> None:
        raise InputError(
            f"{self.folder}: the column {column.name!r} has a null among rows {first_row:,} to "
            f"{first_row + rows - 1:,}, which a batch cannot hold: fill or drop those rows, or leave it out "
            "of columns"
        )


def _describe_folder(folder: Path) -> tuple[dict[str, Any] | None, list[Path], str]:
    """The manifest, if `prepare` made it; its data files; and its maker's fingerprint."""
    with reading(folder):
        if not folder.is_dir():
            raise InputError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}: {_TAKES}")
        if manifest := read_manifest(folder):
            if not manifest["files"]:
                raise InputError(
                    f"{folder} has no data files: make it again with `memfit prepare --overwrite`"
                )
            return manifest, [folder / entry["name"] for entry in manifest["files"]], manifest["fingerprint"]
        if (paths := saved_dataset(folder)) is None:
            raise InputError(f"{folder} has no memfit.json, nor state.json with dataset_info.json: {_TAKES}")
        return None, paths, str(json.loads((folder / "state.json").read_bytes()).get("_fingerprint"))


def _read_schema(path: Path) -> Schema:
    with reading(path), open_buffer(path) as file:
        return Schema(read_schema(path, file))
