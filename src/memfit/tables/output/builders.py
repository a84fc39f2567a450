"""Cells to Arrow arrays, a value at a time, straight into Arrow's own buffers.

`pyarrow.array` would need every value kept until the end, and it imports pandas (40 MiB).
"""

import decimal
import itertools
import struct
import uuid
from array import array
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.cells import Level
from memfit.tables.output.spelling import text_pieces, utf8

_PIECE_ITEMS: Final = 1024
_SHORT_CHARS: Final = 4096
_EXACT: Final = decimal.Context(prec=100)


class Builder:
    """`append` gives the bytes that it added; `finish` gives the array and starts a new one.

    This class builds structs, and the type that is always null.
    """

    def __init__(self, type: Any) -> None:
        self.type, self._stored = type, types.stored(type)
        self._names = [self._stored.field(index).name for index in range(self._stored.num_fields)]
        self._children = list(map(builder_for, types.children(self._stored)))
        self._clear()

    def append(self, value: Any) -> int:
        self._valid.append(value is not None)
        size = 1
        for name, child in zip(self._names, self._children, strict=False):
            size += child.append(None if value is None else value.get(name))
        return size

    def extend(self, values: Any) -> int:
        # In slices, since a long result makes its records on demand.
        pieces = (values[start : start + _PIECE_ITEMS] for start in range(0, len(values), _PIECE_ITEMS))
        return sum(sum(map(self.append, piece)) for piece in pieces)

    def finish(self) -> Any:
        valid, buffers = self._valid, self._buffers()
        self._clear()
        wrapped = [pa.py_buffer(_bits(valid)) if 0 in valid else None, *map(pa.py_buffer, buffers)]
        children = [child.finish() for child in self._children]
        return _as(self.type, pa.Array.from_buffers(self._stored, len(valid), wrapped, children=children))

    def _clear(self) -> None:
        self._valid, self._data = bytearray(), bytearray()
        self._offsets = array(types.offset_dtype(self._stored), [0])

    def _buffers(self) -> list[Any]:
        return []


class _Fixed(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._pack, self._dtype = _packer(type), types.number_dtype(self._stored)
        self._null = bytes(max(1, self._stored.bit_width // 8))

    def append(self, value: Any) -> int:
        try:
            self._data += self._null if value is None else self._pack(value)
        except struct.error as error:
            raise OverflowError(value) from error
        self._valid.append(value is not None)
        return len(self._null) + 1

    def extend(self, values: Any) -> int:
        if self._dtype is None or not isinstance(values, np.ndarray):
            return super().extend(values)
        self._data += values.astype(self._dtype, copy=False).tobytes()
        self._valid += b"\1" * len(values)
        return (len(self._null) + 1) * len(values)

    def _buffers(self) -> list[Any]:
        return [_bits(self._data) if pa.types.is_boolean(self._stored) else self._data]


class _Text(Builder):
    """Strings and binary. A value of any other type is spelled as text."""

    def append(self, value: Any) -> int:
        data = self._data
        if isinstance(value, str) and len(value) <= _SHORT_CHARS:
            data += utf8(value)
        elif isinstance(value, bytes) and types.is_bytes(self._stored):
            data += value
        elif value is not None:
            for piece in text_pieces(value):
                data += piece
        self._valid.append(value is not None)
        self._offsets.append(len(data))
        return len(data) - self._offsets[-2] + 16

    def _buffers(self) -> list[Any]:
        if not types.is_view(self._stored):
            return [self._offsets, self._data]
        views = bytearray()
        for start, end in itertools.pairwise(self._offsets):
            view = struct.pack("<i12s", end - start, self._data[start : min(end, start + 12)])
            views += view if end - start <= 12 else view[:8] + struct.pack("<ii", 0, start)
        return [views, self._data]


class _List(Builder):
    def append(self, value: Any) -> int:
        self._valid.append(value is not None)
        if value is None:
            value = [None] * getattr(self._stored, "list_size", 0)
        self._offsets.append(self._offsets[-1] + len(value))
        return 8 + self._children[0].extend(value)

    def _buffers(self) -> list[Any]:
        if types.is_list_view(self._stored):
            return [self._offsets, np.diff(self._offsets)]
        return [] if pa.types.is_fixed_size_list(self._stored) else [self._offsets]


class _Map(_List):
    def append(self, value: Any) -> int:
        pairs, names = value.items() if isinstance(value, dict) else value, self._children[0]._names
        return super().append(
            None if pairs is None else [dict(zip(names, pair, strict=True)) for pair in pairs]
        )


class _Dictionary(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._indexes, self._values = _Fixed(self._stored.index_type), builder_for(self._stored.value_type)
        self._known: dict[str | bytes, int] = {}

    def append(self, value: Any) -> int:
        if isinstance(value, Level) and not self._known:
            # Every chunk then has the same dictionary, which Parquet keeps as it is.
            self._known = {level: index for index, level in enumerate(dict.fromkeys(value.levels))}
            self._values.extend(list(self._known))
        if value is None or value in self._known:
            return self._indexes.append(self._known.get(value))
        index = self._known[value] = len(self._known)
        return self._indexes.append(index) + 128 + 5 * self._values.append(value)  # `_known` keeps it too

    def finish(self) -> Any:
        self._known, indexes = {}, self._indexes.finish()
        values = self._values.finish()
        return _as(
            self.type, pa.DictionaryArray.from_buffers(self._stored, len(indexes), indexes.buffers(), values)
        )


_BUILDERS: Final = (
    (pa.types.is_null, Builder),
    (pa.types.is_struct, Builder),
    (pa.types.is_dictionary, _Dictionary),
    (pa.types.is_fixed_size_binary, _Fixed),
    (types.is_text, _Text),
    (types.is_bytes, _Text),
    (pa.types.is_map, _Map),
    (types.is_list, _List),
)


def builder_for(type: Any) -> Builder:
    """A dictionary must be of text or binary. Raises NotImplementedError for unions, runs and intervals."""
    return next((builder for matches, builder in _BUILDERS if matches(types.stored(type))), _Fixed)(type)


def _packer(declared: Any) -> Callable[[Any], bytes]:
    """From one cell to the bytes of a type of fixed width. A boolean takes a byte."""
    type = types.stored(declared)
    if (dtype := types.number_dtype(type)) or pa.types.is_boolean(type):
        return struct.Struct(dtype.char if dtype else "?").pack
    if pa.types.is_decimal(type):
        scale, width = type.scale, type.byte_width
        return lambda cell: int(decimal.Decimal(str(cell)).scaleb(scale, _EXACT)).to_bytes(
            width, "little", signed=True
        )
    if types.is_moment(type):
        unit, width = getattr(type, "unit", None), type.byte_width
        return lambda cell: cell.ticks_in(unit).to_bytes(width, "little", signed=True)
    if types.is_uuid(declared):
        return lambda cell: uuid.UUID(cell).bytes if isinstance(cell, str) else cell
    if pa.types.is_fixed_size_binary(type):
        return lambda cell: cell.encode() if isinstance(cell, str) else cell
    raise NotImplementedError(type)


def _as(type: Any, stored: Any) -> Any:
    return type.wrap_array(_as(type.storage_type, stored)) if types.is_extension(type) else stored


def _bits(flags: bytearray) -> np.ndarray:
    return np.packbits(np.frombuffer(flags, np.uint8), bitorder="little")
