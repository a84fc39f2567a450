"""The Arrow types in which columns and results are written to Parquet."""

from typing import Any, Final

import pyarrow as pa

from memfit.tables.formats.arrow.types import is_bytes, is_text, is_view, with_children
from memfit.tables.rows import ResultColumn

_FIELD_TYPES: Final = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    list[int]: pa.list_(pa.int32()),
    list[float]: pa.list_(pa.float32()),
}


def stored_type(type: Any, is_inner: bool = False) -> Any:
    """The type itself, but for two of pyarrow's limits."""
    # It cannot write string views inside a dictionary or a struct, which is how polars exports them.
    if is_view(type) and is_inner:
        return pa.string() if is_text(type) else pa.binary()
    if pa.types.is_dictionary(type):
        # It reads back only dictionaries of strings, and cannot write some of the others.
        if not (is_text(type.value_type) or is_bytes(type.value_type)):
            return stored_type(type.value_type, is_inner)
        return pa.dictionary(type.index_type, stored_type(type.value_type, True), type.ordered)
    return with_children(type, lambda child: stored_type(child, True))


def result_type(column: ResultColumn) -> Any:
    if column.shape == "vector":
        return pa.list_(pa.float32(), column.dimensions)
    if column.shape == "number":
        return pa.float64()
    record = pa.struct([(name, _FIELD_TYPES[kind]) for name, kind in column.fields])
    return record if column.shape == "record" else pa.list_(record)
