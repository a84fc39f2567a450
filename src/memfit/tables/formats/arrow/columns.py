"""A range of an Arrow array as cells.

Only the bytes of the range are read, which keeps memory flat over one huge batch. `to_pylist` needs the
whole array in memory, and imports pandas for nanoseconds.
"""

import bisect
import contextlib
import functools
import itertools
import struct
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.buffers import Buffer, Damaged, read
from memfit.tables.formats.arrow.cells import Level, Moment, clock_of, shared_levels
from memfit.tables.kinds import SpelledNumber
from memfit.tables.rows import BYTES_PER_VALUE

_VIEW: Final = struct.Struct("<i4sii")
_INLINE_BYTES: Final = 12
_COPIED_BYTES: Final = 64 << 10
_OPENING_BYTES: Final = 1000
# A dictionary this small is a set of categories: it is decoded once, and keeps its order in the output.
_MOST_LEVEL_BYTES: Final = 32 << 10


class OverAllowance(Exception):
    """The cells would take more than they were allowed."""


@dataclass(slots=True)
class Allowance:
    """What making some cells may take. Each thing is charged before it is read."""

    limit_bytes: int = sys.maxsize
    stored_bytes: int = 0
    value_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return max(self.stored_bytes, self.value_bytes)

    def charge(self, stored_bytes: int, values: int = 0) -> None:
        self.stored_bytes += stored_bytes
        self.value_bytes += BYTES_PER_VALUE * values
        if self.stored_bytes > self.limit_bytes or self.value_bytes > self.limit_bytes:
            raise OverAllowance


@dataclass
class Column:
    """An array as its bare buffers, wherever those are. This class reads the types of a fixed width."""

    type: Any  # never an extension type, but the type that stores it
    length: int
    offset: int
    validity: Buffer | None  # None if no value is null
    buffers: Sequence[Buffer]  # the rest, in Arrow's order
    children: Sequence["Column"]  # a struct's start at its offset; a dictionary's are its values, in parts

    def cells(self, start: int, stop: int, allowance: Allowance | None = None) -> list[Any]:
        """Raises OverAllowance and UnicodeDecodeError."""
        allowance = allowance or Allowance()
        allowance.charge(0, stop - start)
        if start == stop or pa.types.is_null(self.type):
            return [None] * (stop - start)
        valid = self._valid(start, stop)
        values = self._values(start, stop, valid, allowance)
        return [value if ok else None for value, ok in zip(values, valid, strict=True)] if valid else values

    def opening(self, index: int) -> str:
        """The start of a text, to show which row is meant."""
        return ""

    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        """Anything at all may stand where `valid` is false."""
        type = self.type
        if pa.types.is_boolean(type):
            return list(self._bits(self.buffers[0], start, stop).tolist())
        allowance.charge((stop - start) * type.byte_width)
        if dtype := types.number_dtype(type):
            numbers = self._numbers(dtype, start, stop)
            # As a Python float, the float32 0.1 would be spelled 0.10000000149011612.
            return list(numbers if dtype.char in "ef" else numbers.tolist())
        if types.is_moment(type):
            ticks = self._numbers(f"i{type.byte_width}", start, stop).tolist()
            return list(map(Moment, ticks, itertools.repeat(clock_of(type))))
        data = pa.py_buffer(self._numbers(f"V{type.byte_width}", start, stop))
        found: list[Any] = pa.Array.from_buffers(type, stop - start, [None, data]).to_pylist()
        return [SpelledNumber(f"{value:f}") for value in found] if pa.types.is_decimal(type) else found

    def _valid(self, start: int, stop: int) -> list[bool]:
        """Empty if every value is."""
        bits = None if self.validity is None else self._bits(self.validity, start, stop)
        return [] if bits is None or bits.all() else list(bits.tolist())

    def _bits(self, buffer: Buffer, start: int, stop: int) -> np.ndarray:
        start, stop = self.offset + start, self.offset + stop
        packed = np.frombuffer(read(buffer, start // 8, (stop + 7) // 8), np.uint8)
        return np.unpackbits(packed, bitorder="little")[start % 8 : start % 8 + stop - start].view(bool)

    def _numbers(self, dtype: Any, start: int, stop: int, buffer: int = 0) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        data = read(self.buffers[buffer], (self.offset + start) * width, (self.offset + stop) * width)
        return np.frombuffer(data, dtype)

    def _spans(self, start: int, stop: int) -> tuple[int, int, Iterable[tuple[int, int]]]:
        """Where a range starts and ends in the data or the child, and where each value lies within that."""
        if pa.types.is_fixed_size_list(self.type):
            offsets = [(self.offset + index) * self.type.list_size for index in range(start, stop + 1)]
        else:
            offsets = self._numbers(types.offset_dtype(self.type), start, stop + 1).tolist()
        if offsets != sorted(offsets):
            raise Damaged("its offsets run backwards")
        first = offsets[0]
        return first, offsets[-1], itertools.pairwise([offset - first for offset in offsets])


class _Uuids(Column):
    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        return [str(uuid.UUID(bytes=data)) for data in super()._values(start, stop, valid, allowance)]


class _Texts(Column):
    """Strings and binary."""

    def opening(self, index: int) -> str:
        first, last, _ = self._spans(index, index + 1)
        return str(read(self.buffers[1], first, min(last, first + _OPENING_BYTES)), "utf-8", "replace")

    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        first, last, spans = self._spans(start, stop)
        allowance.charge(last - first)
        data = read(self.buffers[1], first, last)
        if valid:
            spans = [span if ok else (0, 0) for span, ok in zip(spans, valid, strict=True)]
        if not types.is_text(self.type):
            return [bytes(data[left:right]) for left, right in spans]
        if len(data) > _COPIED_BYTES:
            return [str(data[left:right], "utf-8") for left, right in spans]
        data = bytes(data)  # its slices decode faster than those of a view
        return [data[left:right].decode() for left, right in spans]


class _Views(Column):
    def opening(self, index: int) -> str:
        ((data, at, length),) = self._places(index, index + 1, self._valid(index, index + 1))
        return str(read(data, at, at + min(length, _OPENING_BYTES)), "utf-8", "replace")

    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        places = self._places(start, stop, valid)
        allowance.charge(sum(abs(length) for _, _, length in places))
        found = (read(data, at, at + length) for data, at, length in places)
        return [str(data, "utf-8") for data in found] if types.is_text(self.type) else list(map(bytes, found))

    def _places(self, start: int, stop: int, valid: list[bool]) -> list[tuple[Buffer, int, int]]:
        places: list[tuple[Buffer, int, int]] = []
        for index, view in enumerate(self._numbers("V16", start, stop).tolist()):
            length, _, buffer, at = _VIEW.unpack(view if not valid or valid[index] else bytes(16))
            places.append(
                (view, 4, length) if length <= _INLINE_BYTES else (self.buffers[1 + buffer], at, length)
            )
        return places


class _Lists(Column):
    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        if not types.is_list_view(self.type):
            return self._cut(*self._spans(start, stop), allowance)
        firsts, sizes = (
            self._numbers(types.offset_dtype(self.type), start, stop, n).tolist() for n in (0, 1)
        )
        pairs = zip(firsts, sizes, strict=True)
        return [self._cut(first, first + size, [(0, size)], allowance)[0] for first, size in pairs]

    def _cut(
        self, first: int, last: int, spans: Iterable[tuple[int, int]], allowance: Allowance
    ) -> list[Any]:
        """A list of numbers with no null among them is a numpy array, at a tenth of a list's memory."""
        child = self.children[0]
        if (dtype := types.number_dtype(child.type)) and child.validity is None:
            allowance.charge((last - first) * dtype.itemsize)
            numbers = child._numbers(dtype, first, last)
            return [numbers[left:right].copy() for left, right in spans]  # a view would keep the batch
        items = child.cells(first, last, allowance)
        return [items[left:right] for left, right in spans]


class _Maps(_Lists):
    """An object, if the keys are distinct strings; else a list of [key, value]."""

    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        keys_are_text = types.is_text(types.plain(self.type.key_type))
        maps: list[Any] = []
        for entries in super()._values(start, stop, valid, allowance):
            pairs = [list(entry.values()) for entry in entries if entry]
            members = {str(key): value for key, value in pairs} if keys_are_text else None
            maps.append(members if members is not None and len(members) == len(pairs) else pairs)
        return maps


class _Structs(Column):
    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        fields = [child.cells(start, stop, allowance) for child in self.children]
        return dicts([field.name for field in self.type], fields, stop - start)


class _Dictionary(Column):
    def opening(self, index: int) -> str:
        (used,) = self._indexes(index, index + 1)
        part, at = self._find(used or 0)
        return "" if used is None else part.opening(at)

    def _values(self, start: int, stop: int, valid: list[bool], allowance: Allowance) -> list[Any]:
        indexes = self._indexes(start, stop)
        if levels := self._levels:
            allowance.charge(sum(len(levels[index]) for index in indexes if index is not None))
            return [levels[index or 0] for index in indexes]
        places = (None if index is None else self._find(index) for index in indexes)
        return [place and place[0].cells(place[1], place[1] + 1, allowance)[0] for place in places]

    @functools.cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((part.length for part in self.children), initial=0))

    @functools.cached_property
    def _levels(self) -> tuple[Level, ...]:
        if types.is_text(self.type.value_type):
            # Of text that is not UTF-8, only the rows that use it are bad.
            with contextlib.suppress(OverAllowance, UnicodeDecodeError):
                allowance = Allowance(_MOST_LEVEL_BYTES)
                values = tuple(v for part in self.children for v in part.cells(0, part.length, allowance))
                return () if None in values else shared_levels(values)
        return ()

    def _indexes(self, start: int, stop: int) -> list[int | None]:
        indexes = Column(self.type.index_type, 0, self.offset, self.validity, self.buffers, ()).cells(
            start, stop
        )
        if not all(index is None or 0 <= index < self._starts[-1] for index in indexes):
            raise Damaged("an index points outside its dictionary")
        return indexes

    def _find(self, index: int) -> tuple[Column, int]:
        number = bisect.bisect(self._starts, index, hi=len(self.children)) - 1
        return self.children[number], index - self._starts[number]


_CLASSES: Final = (
    (types.is_view, _Views),
    (pa.types.is_fixed_size_binary, Column),
    (types.is_text, _Texts),
    (types.is_bytes, _Texts),
    (types.is_list, _Lists),
    (pa.types.is_map, _Maps),
    (pa.types.is_struct, _Structs),
    (pa.types.is_dictionary, _Dictionary),
)


def column_class(declared: Any) -> type[Column]:
    type = types.stored(declared)
    return (
        _Uuids if types.is_uuid(declared) else next((c for matches, c in _CLASSES if matches(type)), Column)
    )


def column_of(array: Any, wrap: Callable[[Any], Buffer] = memoryview) -> Column:
    """No byte of the array's data is touched."""
    found = column_class(array.type)
    while types.is_extension(array.type):
        array = array.storage
    type = array.type
    if pa.types.is_struct(type):
        children = [column_of(array.field(index), wrap) for index in range(type.num_fields)]
    elif pa.types.is_dictionary(type):
        children = [column_of(array.dictionary, wrap)]
    else:
        children = [column_of(array.values, wrap)] if type.num_fields else []
        if children and not array.values.null_count:
            children[0].validity = None
    first, *rest = array.buffers()[: None if types.is_view(type) else type.num_buffers]
    buffers = [b"" if buffer is None else wrap(buffer) for buffer in rest]
    return found(type, len(array), array.offset, None if first is None else wrap(first), buffers, children)


def dicts(names: Sequence[str], columns: Sequence[list[Any]], count: int) -> list[dict[str, Any]]:
    if len(names) == 1:  # the usual case, at twice the speed
        return [{names[0]: value} for value in columns[0]]
    rows = zip(*columns, strict=True) if names else [()] * count
    return list(map(dict, map(zip, itertools.repeat(names), rows)))
