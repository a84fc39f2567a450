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
    if _is_arrays(column):  # all of one length. JSON would take twice the room, and far longer
        arrays = [np.asarray(result[name], _ARRAYS[kind]) for name, kind in column.fields]
        is_whole = all(array.shape == (arrays[0].size,) and np.isfinite(array).all() for array in arrays)
        return b"".join(array.tobytes() for array in arrays) if is_whole else None
    if column.shape == "records" and len(result) > _MOST_RECORDS:
        return None
    data = as_json(result)
    return None if b"null" in data else data  # it may stand for a NaN or an infinity


def unpack(data: bytes, column: ResultColumn) -> Any:
    if column.shape == "vector":
        return np.frombuffer(data, "<f4")
    if _is_arrays(column):
        rows = zip(column.fields, np.frombuffer(data, "<i4").reshape(len(column.fields), -1), strict=True)
        return {name: row.view(_ARRAYS[kind]) for (name, kind), row in rows}
    return orjson.loads(data)


def unpacked_bytes(size_bytes: int, column: ResultColumn) -> int:
    if _is_arrays(column):
        return 1024 + size_bytes
    return 256 + size_bytes * (1 if column.shape == "vector" else _PARSED_FACTOR)


def _is_arrays(column: ResultColumn) -> bool:
    return column.shape == "record" and all(kind in _ARRAYS for _, kind in column.fields)
