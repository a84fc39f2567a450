"""The Arrow types in which columns and results are written to Parquet."""

from typing import Any, Final

import pyarrow as pa

from memfit.tables.formats.arrow.types import is_bytes, is_large, is_list, is_list_view, is_text, is_view
from memfit.tables.rows import ResultColumn

_FIELD_TYPES: Final = {str: pa.string(), int: pa.int64(), float: pa.float64()}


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
    fields = [type.field(index) for index in range(type.num_fields)]
    fields = [field.with_type(stored_type(field.type, True)) for field in fields]
    if pa.types.is_struct(type):
        return pa.struct(fields)
    if pa.types.is_map(type):
        return pa.map_(*fields[0].type, keys_sorted=type.keys_sorted)
    if pa.types.is_fixed_size_list(type):
        return pa.list_(fields[0], type.list_size)
    if is_list_view(type):
        return (pa.large_list_view if is_large(type) else pa.list_view)(fields[0])
    return (pa.large_list if is_large(type) else pa.list_)(fields[0]) if is_list(type) else type


def result_type(column: ResultColumn) -> Any:
    if column.shape == "vector":
        return pa.list_(pa.float32(), column.dimensions)
    if column.shape == "number":
        return pa.float64()
    record = pa.struct([(name, _FIELD_TYPES[kind]) for name, kind in column.fields])
    return record if column.shape == "record" else pa.list_(record)
