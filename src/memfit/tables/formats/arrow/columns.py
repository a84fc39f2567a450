"""Ranges of an Arrow array as cells, and their size before they are made: the types with no children.

Only the bytes of the range are read, which is what keeps memory flat over one huge batch. It also keeps
pandas out, which `to_pylist` imports for nanoseconds.
"""

import itertools
import struct
import uuid
from abc import ABC, abstractmethod
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.cells import Clock, Moment
from memfit.tables.formats.arrow.layout import ArrayBuffers, Damaged, read, read_bits, read_numbers
from memfit.tables.kinds import SpelledNumber

_VIEW: Final = struct.Struct("<i4sii")
_INLINE_BYTES: Final = 12
_COPIED_BYTES: Final = 64 << 10
_INT32: Final = np.dtype("<i4")
_INT64: Final = np.dtype("<i8")


class Column(ABC):
    def __init__(self, layout: ArrayBuffers) -> None:
        self.layout = layout
        self.offset = layout.offset
        self._offset_dtype = _INT64 if types.is_large(layout.type) else _INT32

    @abstractmethod
    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        """Bytes of data, and Python objects. Past `most_values` of those, the counting may stop."""

    @abstractmethod
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        """Anything at all may stand where `valid` is false."""

    def cells(self, start: int, stop: int) -> list[Any]:
        if start == stop:
            return []
        valid = self.valid(start, stop)
        values = self.values(start, stop, valid)
        if valid is None:
            return values
        return [value if is_valid else None for value, is_valid in zip(values, valid, strict=True)]

    def valid(self, start: int, stop: int) -> list[bool] | None:
        """None if every value is."""
        if self.layout.validity is None:
            return None
        bits = read_bits(self.layout.validity, self.offset + start, self.offset + stop)
        return None if bits.all() else list(bits.tolist())

    def all_valid(self, start: int, stop: int) -> bool:
        validity = self.layout.validity
        return validity is None or bool(read_bits(validity, self.offset + start, self.offset + stop).all())

    def opening(self, index: int, most_bytes: int) -> str:
        """The start of a text, to show which row is meant."""
        return ""

    def offsets(self, start: int, stop: int, buffer: int = 0) -> list[int]:
        start, stop = self.offset + start, self.offset + stop
        return list(read_numbers(self.layout.buffers[buffer], self._offset_dtype, start, stop).tolist())

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Where a range starts and ends in the data or the child."""
        if start == stop:
            return 0, 0
        if stop - start <= 256:
            offsets = self.offsets(start, stop + 1)
        else:
            offsets = self.offsets(start, start + 1) + self.offsets(stop, stop + 1)
        if offsets[0] > offsets[-1]:
            raise Damaged("its offsets run backwards")
        return offsets[0], offsets[-1]

    def bounds(self, start: int, stop: int) -> tuple[int, int, list[tuple[int, int]]]:
        """The span, and where each value lies within it."""
        offsets = self.offsets(start, stop + 1)
        if offsets != sorted(offsets):
            raise Damaged("its offsets run backwards")
        first = offsets[0]
        return first, offsets[-1], list(itertools.pairwise([offset - first for offset in offsets]))


class Nulls(Column):
    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        return 0, stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return [None] * (stop - start)


class Fixed(Column):
    """Values of one width. As it stands, for fixed-size binary."""

    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        return (stop - start) * self.layout.type.bit_width // 8, stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        width = self.layout.type.bit_width // 8
        data = read(self.layout.buffers[0], (self.offset + start) * width, (self.offset + stop) * width)
        return [bytes(data[index * width : (index + 1) * width]) for index in range(stop - start)]


class FixedTexts(Fixed):
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        pairs = zip(super().values(start, stop, valid), valid or itertools.repeat(True), strict=False)
        return [data.decode() if is_valid else None for data, is_valid in pairs]


class Uuids(Fixed):
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return [uuid.UUID(bytes=data) for data in super().values(start, stop, valid)]


class Decimals(Fixed):
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return [
            self._spell(int.from_bytes(data, "little", signed=True))
            for data in super().values(start, stop, valid)
        ]

    def _spell(self, unscaled: int) -> SpelledNumber:
        scale = self.layout.type.scale
        if scale <= 0:
            return SpelledNumber(f"{unscaled}e{-scale}" if scale else str(unscaled))
        digits = str(abs(unscaled)).zfill(scale + 1)
        return SpelledNumber(f"{'-' if unscaled < 0 else ''}{digits[:-scale]}.{digits[-scale:]}")


class Booleans(Fixed):
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return list(read_bits(self.layout.buffers[0], self.offset + start, self.offset + stop).tolist())


class Numbers(Fixed):
    def __init__(self, layout: ArrayBuffers) -> None:
        super().__init__(layout)
        self._dtype = types.number_dtype(layout.type) or np.dtype(f"<i{layout.type.bit_width // 8}")

    def array(self, start: int, stop: int) -> np.ndarray:
        return read_numbers(self.layout.buffers[0], self._dtype, self.offset + start, self.offset + stop)

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        array = self.array(start, stop)
        # As a Python float, the float32 0.1 would be spelled 0.10000000149011612.
        return list(array if self._dtype.char in "ef" else array.tolist())


class Moments(Numbers):
    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        type = self.layout.type
        if pa.types.is_date(type):
            clock = Clock("date", "D" if pa.types.is_date32(type) else "ms")
        elif pa.types.is_timestamp(type):
            clock = Clock("timestamp", type.unit, type.tz)
        else:
            clock = Clock("time" if pa.types.is_time(type) else "duration", type.unit)
        return [Moment(ticks, clock) for ticks in super().values(start, stop, valid)]


class Texts(Column):
    """Strings, or with `decode` off, bytes. Raises UnicodeDecodeError."""

    def __init__(self, layout: ArrayBuffers, decode: bool) -> None:
        super().__init__(layout)
        self._decode = decode

    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        first, last = self.span(start, stop)
        return last - first, stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        first, last, bounds = self.bounds(start, stop)
        data = read(self.layout.buffers[1], first, last)
        if valid:
            bounds = [pair if is_valid else (0, 0) for pair, is_valid in zip(bounds, valid, strict=True)]
        if self._decode and len(data) <= _COPIED_BYTES:  # slices of bytes decode faster than those of a view
            data = bytes(data)
            return [data[left:right].decode() for left, right in bounds]
        if self._decode:
            return [str(data[left:right], "utf-8") for left, right in bounds]
        return [bytes(data[left:right]) for left, right in bounds]

    def opening(self, index: int, most_bytes: int) -> str:
        first, last = self.span(index, index + 1)
        return str(read(self.layout.buffers[1], first, min(last, first + most_bytes)), "utf-8", "replace")


class Views(Texts):
    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        words = read_numbers(
            self.layout.buffers[0], _INT32, 4 * (self.offset + start), 4 * (self.offset + stop)
        )
        valid = self.valid(start, stop)
        return int(
            words[::4].clip(0).sum(where=True if valid is None else valid, dtype=np.int64)
        ), stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        views = read(self.layout.buffers[0], 16 * (self.offset + start), 16 * (self.offset + stop))
        found = (
            self._follow(views[16 * index : 16 * index + 16]) if valid is None or valid[index] else b""
            for index in range(stop - start)
        )
        return [str(data, "utf-8") if self._decode else bytes(data) for data in found]

    def opening(self, index: int, most_bytes: int) -> str:
        if self.valid(index, index + 1):
            return ""
        view = read(self.layout.buffers[0], 16 * (self.offset + index), 16 * (self.offset + index + 1))
        return str(self._follow(view, most_bytes), "utf-8", "replace")

    def _follow(self, view: bytes | memoryview, most_bytes: int = 1 << 31) -> bytes | memoryview:
        length, _, buffer, start = _VIEW.unpack(view)
        if length <= _INLINE_BYTES:
            return read(view, 4, 4 + length)
        return read(self.layout.buffers[1 + buffer], start, start + min(length, most_bytes))
