"""Cells to Arrow arrays, a value at a time, straight into Arrow's own buffers.

`pyarrow.array` would need every value kept until the end, and it imports pandas (50 MiB).
"""

import struct
from array import array
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.cells import Level
from memfit.tables.output.packing import packer_for
from memfit.tables.output.spelling import text_pieces, utf8

_PIECE_ITEMS: Final = 1024
_SHORT_CHARS: Final = 4096


class Builder:
    """`append` gives the bytes that it added; `finish` gives the array and starts a new one."""

    def __init__(self, type: Any) -> None:
        self.type = type
        self._valid = bytearray()

    def append(self, value: Any) -> int:
        self._valid.append(0)
        return 1

    def extend(self, values: Any) -> int:
        # In slices, since a long result makes its records on demand.
        pieces = (values[start : start + _PIECE_ITEMS] for start in range(0, len(values), _PIECE_ITEMS))
        return sum(sum(map(self.append, piece)) for piece in pieces)

    def finish(self) -> Any:
        length, self._valid = len(self._valid), bytearray()
        return pa.nulls(length, memory_pool=types.POOL)

    def _array(self, buffers: list[Any], children: list[Any] | None = None) -> Any:
        valid, self._valid = self._valid, bytearray()
        wrapped = [_bits(valid) if 0 in valid else None, *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(self.type, len(valid), wrapped, children=children)


class _Fixed(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._pack, self._dtype = packer_for(type)
        self._null = bytes(max(1, type.bit_width // 8))
        self._data = bytearray()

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

    def finish(self) -> Any:
        data, self._data = self._data, bytearray()
        return self._array([_bits(data) if pa.types.is_boolean(self.type) else data])


class _Text(Builder):
    """Strings and binary. A value of any other type is spelled as text."""

    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._is_binary = types.is_bytes(type)
        self._data = bytearray()
        self._offsets = _offsets(type)

    def append(self, value: Any) -> int:
        data = self._data
        if isinstance(value, str) and len(value) <= _SHORT_CHARS:
            data += utf8(value)
        elif self._is_binary and isinstance(value, bytes):
            data += value
        elif value is not None:
            for piece in text_pieces(value):
                data += piece
        self._valid.append(value is not None)
        self._offsets.append(len(data))
        return len(data) - self._offsets[-2] + 16

    def finish(self) -> Any:
        data, offsets = self._data, self._offsets
        self._data, self._offsets = bytearray(), _offsets(self.type)
        if not types.is_view(self.type):
            return self._array([offsets, data])
        views = bytearray()
        for start, end in zip(offsets, offsets[1:], strict=False):  # noqa: RUF007
            if end - start <= 12:
                views += struct.pack("<i12s", end - start, data[start:end])
            else:
                views += struct.pack("<i4sii", end - start, data[start : start + 4], 0, start)
        return self._array([views, data])


class _List(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._items = builder_for(type.field(0).type)
        self._offsets = _offsets(type)

    def append(self, value: Any) -> int:
        self._valid.append(value is not None)
        if value is None:
            value = ()
        self._offsets.append(self._offsets[-1] + len(value))
        return 8 + self._items.extend(value)

    def finish(self) -> Any:
        offsets, self._offsets = self._offsets, _offsets(self.type)
        buffers = [offsets, np.diff(offsets)] if types.is_list_view(self.type) else [offsets]
        return self._array(buffers, [self._items.finish()])


class _Map(_List):
    def append(self, value: Any) -> int:
        if value is not None:
            key, item = (field.name for field in self.type.field(0).type)
            pairs = value.items() if isinstance(value, dict) else value
            value = [{key: pair[0], item: pair[1]} for pair in pairs]
        return super().append(value)


class _FixedList(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._items = builder_for(type.value_type)

    def append(self, value: Any) -> int:
        self._valid.append(value is not None)
        return 1 + self._items.extend([None] * self.type.list_size if value is None else value)

    def finish(self) -> Any:
        return self._array([], [self._items.finish()])


class _Struct(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._fields = [(field.name, builder_for(field.type)) for field in type]

    def append(self, value: Any) -> int:
        self._valid.append(value is not None)
        size = 1
        for name, builder in self._fields:
            size += builder.append(None if value is None else value.get(name))
        return size

    def finish(self) -> Any:
        return self._array([], [builder.finish() for _, builder in self._fields])


class _Dictionary(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._indices = builder_for(type.index_type)
        self._values = builder_for(type.value_type)
        self._known: dict[Any, int] = {}
        self._count = 0

    def append(self, value: Any) -> int:
        if value is None:
            return self._indices.append(None)
        if isinstance(value, Level) and not self._count:
            # Every chunk then has the same dictionary, which Parquet keeps as it is.
            for level in value.levels:
                self._add(level)
        index = self._known.get(value) if isinstance(value, str | bytes | int) else None
        if index is not None:
            return self._indices.append(index)
        return self._indices.append(self._count) + self._add(value)

    def _add(self, value: Any) -> int:
        if isinstance(value, str | bytes | int):
            self._known[value] = self._count
        self._count += 1
        return 128 + 5 * self._values.append(value)  # `_known` keeps the value too

    def finish(self) -> Any:
        self._known, self._count = {}, 0
        indices = self._indices.finish()
        return pa.DictionaryArray.from_buffers(
            self.type, len(indices), indices.buffers(), self._values.finish()
        )


class _Extension(Builder):
    def __init__(self, type: Any) -> None:
        super().__init__(type)
        self._storage = builder_for(type.storage_type)

    def append(self, value: Any) -> int:
        return self._storage.append(value)

    def finish(self) -> Any:
        return pa.ExtensionArray.from_storage(self.type, self._storage.finish())


_BUILDERS: Final = (
    (pa.types.is_null, Builder),
    (types.is_extension, _Extension),
    (pa.types.is_dictionary, _Dictionary),
    (pa.types.is_fixed_size_binary, _Fixed),
    (types.is_text, _Text),
    (types.is_bytes, _Text),
    (pa.types.is_map, _Map),
    (pa.types.is_fixed_size_list, _FixedList),
    (types.is_list, _List),
    (pa.types.is_struct, _Struct),
)


def builder_for(type: Any) -> Builder:
    """Raises NotImplementedError for unions, runs and intervals, which Parquet lacks too."""
    return next((builder for matches, builder in _BUILDERS if matches(type)), _Fixed)(type)


def _offsets(type: Any) -> "array[int]":
    return array("q" if types.is_large(type) else "i", [0])


def _bits(flags: bytearray) -> Any:
    return pa.py_buffer(np.packbits(np.frombuffer(flags, np.uint8), bitorder="little"))
