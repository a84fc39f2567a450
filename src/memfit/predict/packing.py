"""A row's fields and its result as bytes, to be kept on disk and found again."""

from typing import Any, Final

import numpy as np
import orjson

from memfit.tables.output.spelling import as_json
from memfit.tables.rows import ResultColumn

_ARRAYS: Final[dict[object, str]] = {list[int]: "<i4", list[float]: "<f4"}
_MOST_RECORDS: Final = 2048
_PARSED_FACTOR: Final = 6  # the objects that JSON becomes, and the JSON itself


def pack(result: Any, column: ResultColumn) -> bytes | None:
    """None for a result that would not come back as it is, or is too long to spell at once."""
    if result is None:
        return None
    if column.shape == "vector":
        vector = np.asarray(result, "<f4")  # JSON's null for a NaN is a NaN again
        return (
            vector.tobytes() if vector.shape == (column.dimensions,) and np.isfinite(vector).all() else None
        )
    if column.shape == "records" and len(result) > _MOST_RECORDS:
        return None
    data = as_json(result)
    return None if b"null" in data else data  # it may stand for a NaN or an infinity


def unpack(data: bytes, column: ResultColumn) -> Any:
    if column.shape == "vector":
        return np.frombuffer(data, "<f4")
    result = orjson.loads(data)
    for name, kind in column.fields if column.shape == "record" else ():
        if kind in _ARRAYS:
            result[name] = np.array(result[name], _ARRAYS[kind])
    return result


def unpacked_bytes(size_bytes: int, column: ResultColumn) -> int:
    return 256 + size_bytes * (1 if column.shape == "vector" else _PARSED_FACTOR)
