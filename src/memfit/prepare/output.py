"""Prepared data: a folder that `datasets.load_from_disk` opens. Its one Arrow stream is the spool itself."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.job.atomic import sync
from memfit.job.output.durable import DurableOutput
from memfit.job.output.packaging import Json, Packaging
from memfit.job.output.place import Place
from memfit.job.output.spool import Mark
from memfit.tables.formats.arrow import types
from memfit.tables.manifest import FORMAT_VERSION, MANIFEST_NAME
from memfit.tables.output.builders import Builder, builder_for
from memfit.tables.rows import Row

_END_OF_STREAM: Final = b"\xff\xff\xff\xff\0\0\0\0"
_DATA_NAME: Final = "data-00000-of-00001.arrow"
_TYPES: Final = {
    "int8": pa.int8(),
    "int32": pa.int32(),
    "int64": pa.int64(),
    "string": pa.string(),
    "list<int8>": pa.list_(pa.int8()),
    "list<int32>": pa.list_(pa.int32()),
    "list<pair>": pa.list_(pa.list_(pa.int32(), 2)),
}


@dataclass(frozen=True)
class Lists:
    values: NDArray[Any]
    bounds: NDArray[Any]  # row n is values[bounds[n] : bounds[n + 1]]


@dataclass(frozen=True)
class Choices:
    names: Sequence[str]  # in ASCII
    chosen: NDArray[Any]


Column = Lists | Choices | NDArray[Any]


class _Folder(Packaging):
    needs_columns = True
    is_folder = is_part = True
    buffer_bytes = 5 << 20  # mostly pages of libarrow, touched for the first time

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._made = self._schema = pa.schema([(name, _TYPES[kind]) for name, kind in columns.items()])
        self._kept: dict[str, Builder] = {}
        # What the job has to say of the data, and the spool's length and checksum, once it is all written.
        self.manifest: Json = {}
        self.mark = Mark(0, 0)

    def begin(self, columns: Mapping[str, Any]) -> None:
        for name, kind in columns.items():
            if name in self._made.names:
                raise InputError(f"--keep-columns names {name!r}, which prepare makes itself: leave it out")
            try:
                self._kept[name] = builder_for(_kept_type(types.arrow_type(kind)))
            except NotImplementedError:
                raise InputError(
                    f"datasets cannot hold the column {name!r} ({kind}): remove it from --keep-columns"
                ) from None
        self._schema = pa.schema([*self._made, *((name, each.type) for name, each in self._kept.items())])

    def header(self) -> bytes:
        return bytes(self._schema.serialize(types.POOL))

    def encode(self, columns: Mapping[str, Column], sources: Sequence[Row]) -> tuple[memoryview, int]:
        """One record batch, and its rows. `sources` has each one's input row, if any columns are kept."""
        arrays = [_array(columns[field.name], field.type) for field in self._made]
        for name, builder in self._kept.items():
            for row in sources:
                try:
                    builder.append(row.cells.get(name))
                except OverflowError:
                    raise InputError(
                        f"{row.place}: column {name!r} does not fit the type {builder.type} that the inputs "
                        "share: remove it from --keep-columns"
                    ) from None
            arrays.append(builder.finish())
        batch = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        return memoryview(batch.serialize(types.POOL)).cast("B"), batch.num_rows

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        mark = self.mark
        staged.mkdir()
        try:
            os.link(spool, staged / _DATA_NAME)  # the spool must stay until the folder is in place
        except OSError:
            shutil.copyfile(spool, staged / _DATA_NAME)
        fingerprint = f"{mark.checksum:08x}{mark.length & 0xFFFFFFFF:08x}"
        files = [{"name": _DATA_NAME, "bytes": mark.length, "rows": self.manifest["rows"]}]
        state: Json = {
            "_data_files": [{"filename": _DATA_NAME}],
            "_fingerprint": fingerprint,
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
        manifest = {
            "format_version": FORMAT_VERSION,
            "fingerprint": fingerprint,
            "files": files,
            **self.manifest,
        }
        for name, content in ("dataset_info.json", {}), ("state.json", state), (MANIFEST_NAME, manifest):
            (staged / name).write_text(json.dumps(content, indent=2) + "\n")
        for path in (*staged.iterdir(), staged):
            sync(path)
        return staged


class _Place(Place):
    def owns(self, entry: Path) -> bool:
        """`save_to_disk` gives its files the same names, but writes no manifest."""
        names = (_DATA_NAME, "dataset_info.json", "state.json", MANIFEST_NAME)
        return entry.name in names and entry.is_file() and (self.path / MANIFEST_NAME).is_file()

    def overlooks(self, entry: Path) -> bool:
        """What `map` and `shuffle` leave beside a dataset."""
        return bool(re.fullmatch(r"cache-\w+\.arrow", entry.name))


class PreparedOutput(DurableOutput):
    def __init__(self, target: str, columns: Mapping[str, str]) -> None:
        self.packaging = _Folder(columns)
        super().__init__(target, self.packaging, _Place)

    def append(self, batch: bytes | memoryview) -> None:
        with self._writing():
            self._spool.append(batch)
            self._spool.start_saving()

    def advance(self, rows: int) -> None:
        """Count input rows whose batches have all been appended."""
        self._rows += rows

    def publish(self, tally: Json, manifest: Json) -> None:
        with self._writing():
            if not tally.get("ended"):  # a job that was killed as it published has all its bytes
                self._spool.append(_END_OF_STREAM)
            self.packaging.manifest, self.packaging.mark = manifest, self._spool.commit()
        self.finish(tally | {"ended": 1})


def _array(column: Column, type: Any) -> Any:
    """`pyarrow.array` would import pandas, and copy."""
    if isinstance(column, Choices):
        padded = np.array(column.names, bytes)[column.chosen]
        letters = padded.view(np.uint8)
        bounds = np.concatenate(([0], np.cumsum(np.strings.str_len(padded))), dtype=np.int32)
        return pa.Array.from_buffers(
            type, len(padded), [None, *map(pa.py_buffer, (bounds, letters[letters > 0]))]
        )
    if isinstance(column, Lists):
        offsets, items = pa.py_buffer(column.bounds.astype(np.int32)), _array(column.values, type.value_type)
        return pa.Array.from_buffers(type, len(column.bounds) - 1, [None, offsets], children=[items])
    if column.ndim == 2:
        return pa.Array.from_buffers(
            type, len(column), [None], children=[_array(column.ravel(), type.value_type)]
        )
    values = np.ascontiguousarray(column, types.number_dtype(type))
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(values)])


def _kept_type(type: Any) -> Any:
    """A type for the same values that `datasets` knows, and that needs no dictionary in the stream."""
    if types.is_uuid(type):
        return pa.string()
    type = types.plain(type)
    if pa.types.is_map(type):
        raise NotImplementedError(type)
    if types.is_view(type) or pa.types.is_fixed_size_binary(type):
        return pa.string() if types.is_text(type) else pa.binary()
    if pa.types.is_decimal(type) and type.bit_width < 128:
        return pa.decimal128(type.precision, type.scale)
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _kept_type(field.type)) for field in type])
    if pa.types.is_fixed_size_list(type):
        return pa.list_(_kept_type(type.value_type), type.list_size)
    if types.is_list(type):
        return (pa.large_list if types.is_large(type) else pa.list_)(_kept_type(type.value_type))
    return type
