"""One cell as the bytes of a fixed-width Arrow type."""

import decimal
import struct
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.cells import DIGITS, Moment

_EXACT: Final = decimal.Context(prec=100)


def packer_for(type: Any) -> tuple[Callable[[Any], bytes], np.dtype[Any] | None]:
    """A function for one value, and the dtype in which numpy holds many. A boolean takes a byte."""
    dtype = types.number_dtype(type)
    if dtype is not None:
        return struct.Struct(dtype.char).pack, dtype
    if pa.types.is_boolean(type):
        return struct.Struct("?").pack, None
    if pa.types.is_decimal(type):
        return lambda value: _decimal(value, type), None
    if pa.types.is_fixed_size_binary(type):
        return _fixed_bytes, None
    if types.is_moment(type):
        unit, width = getattr(type, "unit", None), type.bit_width // 8
        return lambda value: _ticks(value, unit).to_bytes(width, "little", signed=True), None
    raise NotImplementedError(type)


def _decimal(value: Any, type: Any) -> bytes:
    unscaled = int(decimal.Decimal(str(value)).scaleb(type.scale, _EXACT))
    return unscaled.to_bytes(type.bit_width // 8, "little", signed=True)


def _fixed_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, bytes) else bytes(value.bytes)  # a UUID


def _ticks(value: Moment, unit: str | None) -> int:
    if unit is None or unit == value.clock.unit:
        return value.ticks
    scale: int = 10 ** (DIGITS[unit] - DIGITS[value.clock.unit])  # merging keeps the finer unit
    return value.ticks * scale
