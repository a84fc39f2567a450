"""An Arrow array as its bare buffers, wherever those are: in memory, in a file, or compressed in one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types


class Damaged(Exception):
    """The input contradicts itself or its format."""


class Buffer(Protocol):
    def __getitem__(self, span: slice, /) -> bytes | memoryview:
        """Fewer bytes than asked for, past the end."""


@dataclass(slots=True)
class ArrayBuffers:
    type: Any  # never an extension type, but the type that stores it
    length: int
    offset: int
    validity: Buffer | None  # None if no value is null
    buffers: Sequence[Buffer]  # the rest, in Arrow's order
    children: Sequence[
        "ArrayBuffers"
    ]  # a struct's start at its offset; a dictionary's are its values, in parts


def layout_of(array: Any, wrap: Callable[[Any], Buffer] = memoryview) -> ArrayBuffers:
    """No byte of the array's data is touched."""
    type = array.type
    if types.is_extension(type):
        return layout_of(array.storage, wrap)
    if pa.types.is_dictionary(type):
        children = [array.dictionary]
    elif pa.types.is_struct(type):
        children = [array.field(index) for index in range(type.num_fields)]
    else:
        children = [array.values] if type.num_fields else []
    validity, *buffers = array.buffers()[: None if types.is_view(type) else type.num_buffers]
    return ArrayBuffers(
        type,
        len(array),
        array.offset,
        None if validity is None else wrap(validity),
        [b"" if buffer is None else wrap(buffer) for buffer in buffers],
        [layout_of(child, wrap) for child in children],
    )


def read(buffer: Buffer, start: int, stop: int) -> bytes | memoryview:
    data = buffer[start:stop] if 0 <= start < stop else b""
    if len(data) != stop - start:
        raise Damaged("an offset points outside its buffer")
    return data


def read_numbers(buffer: Buffer, dtype: np.dtype[Any], start: int, stop: int) -> np.ndarray:
    return np.frombuffer(read(buffer, start * dtype.itemsize, stop * dtype.itemsize), dtype)


def read_bits(buffer: Buffer, start: int, stop: int) -> np.ndarray:
    packed = np.frombuffer(read(buffer, start // 8, (stop + 7) // 8), np.uint8)
    return np.unpackbits(packed, bitorder="little")[start % 8 : start % 8 + stop - start].view(bool)
