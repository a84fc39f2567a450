"""Arrow's many types in a few families, and the one type that holds the values of two."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.kinds import Kind

# pyarrow's default pool keeps what it frees, by an amount that no plan can know.
POOL: Final = pa.system_memory_pool()

_SCALAR_KINDS: Final = {"null": pa.null(), "bool": pa.bool_(), "int64": pa.int64(), "float": pa.float64()}
_UNITS: Final = ("s", "ms", "us", "ns")
_DTYPES: Final = {pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code) for code in "bhilBHILefd"}
_ANY: Final = pa.null()
_types: Final = pa.types


def _family(*members: Any) -> Callable[[Any], bool]:
    ids = {member.id for member in members}
    return lambda type: type.id in ids


is_text = _family(pa.string(), pa.large_string(), pa.string_view())
is_bytes = _family(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))
is_view = _family(pa.string_view(), pa.binary_view())
is_list_view = _family(pa.list_view(_ANY), pa.large_list_view(_ANY))
is_list = _family(
    pa.list_(_ANY), pa.large_list(_ANY), pa.list_(_ANY, 1), pa.list_view(_ANY), pa.large_list_view(_ANY)
)
# Its offsets take eight bytes and not four.
is_large = _family(pa.large_string(), pa.large_binary(), pa.large_list(_ANY), pa.large_list_view(_ANY))
# One integer that counts ticks.
is_moment = _family(
    pa.date32(), pa.date64(), pa.time32("s"), pa.time64("us"), pa.timestamp("s"), pa.duration("s")
)


def default_pool_hoards() -> bool:
    """Parquet's pages come from the default pool, whichever pool its reader or writer is given."""
    return bool(pa.default_memory_pool().backend_name != "system")


def is_extension(type: Any) -> bool:
    return isinstance(type, pa.BaseExtensionType)


def is_uuid(type: Any) -> bool:
    return isinstance(type, pa.UuidType)


def number_dtype(type: Any) -> np.dtype[Any] | None:
    """`DataType.to_pandas_dtype`, for integers and floats, without pandas."""
    return _DTYPES.get(type.id)


def offset_dtype(type: Any) -> str:
    return "q" if is_large(type) else "i"


def stored(type: Any) -> Any:
    return stored(type.storage_type) if is_extension(type) else type


def plain(type: Any) -> Any:
    """The type of the values, without dictionaries or extensions around them."""
    type = stored(type)
    return plain(type.value_type) if _types.is_dictionary(type) else type


def children(type: Any) -> list[Any]:
    return [type.field(index).type for index in range(type.num_fields)]


def leaves(type: Any) -> list[Any]:
    """Depth first. A dictionary is one, whatever its values are."""
    type = stored(type)
    return [leaf for child in children(type) for leaf in leaves(child)] if type.num_fields else [type]


def with_children(type: Any, change: Callable[[Any], Any]) -> Any:
    """The same kind of list, map or struct, of changed types. Any other type comes back as it is."""
    fields = [type.field(index).with_type(change(child)) for index, child in enumerate(children(type))]
    if _types.is_struct(type):
        return pa.struct(fields)
    if _types.is_map(type):
        return pa.map_(*fields[0].type, keys_sorted=type.keys_sorted)
    if _types.is_fixed_size_list(type):
        return pa.list_(fields[0], type.list_size)
    if is_list_view(type):
        return (pa.large_list_view if is_large(type) else pa.list_view)(fields[0])
    return (pa.large_list if is_large(type) else pa.list_)(fields[0]) if is_list(type) else type


def is_readable(type: Any) -> bool:
    """All are but unions, run-end encoding and calendar intervals."""
    type = plain(type)
    is_odd = _types.is_union(type) or _types.is_run_end_encoded(type) or _types.is_interval(type)
    return not is_odd and all(map(is_readable, children(type)))


def count_nodes(type: Any) -> int:
    return 1 + sum(map(count_nodes, children(plain(type))))


def arrow_type(kind: Any) -> Any:
    """The Arrow type of a scanned column."""
    if not isinstance(kind, Kind):
        return kind
    if kind.item:
        return pa.list_(arrow_type(kind.item))
    if kind.fields:
        return pa.struct([(name, arrow_type(field)) for name, field in kind.fields])
    return _SCALAR_KINDS.get(kind.name, pa.string())


def merge_types(a: Any, b: Any) -> Any:
    """The type of a column that is `a` in one input and `b` in another; text, if no other holds both."""
    small = any(isinstance(kind, Kind) and kind.name == "int64" and not kind.past_float for kind in (a, b))
    a, b = arrow_type(a), arrow_type(b)
    if a == b or _types.is_null(b):
        return a
    if _types.is_null(a):
        return b
    a, b = plain(a), plain(b)
    if a == b:
        return a
    if all(_types.is_integer(each) for each in (a, b)):
        if _types.is_signed_integer(a) == _types.is_signed_integer(b):
            return max(a, b, key=lambda each: each.bit_width)
        return pa.decimal128(20, 0) if pa.uint64() in (a, b) else pa.int64()
    if all(
        _types.is_floating(each) or (_types.is_integer(each) and (small or each.bit_width < 64))
        for each in (a, b)
    ):
        return pa.float64()
    if all(_types.is_decimal(each) for each in (a, b)):
        scale = max(a.scale, b.scale)
        precision = scale + max(a.precision - a.scale, b.precision - b.scale)
        if precision <= 76:
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    if _types.is_timestamp(a) and _types.is_timestamp(b) and (a.tz is None) == (b.tz is None):
        return pa.timestamp(max(a.unit, b.unit, key=_UNITS.index), a.tz if a.tz == b.tz else "UTC")
    if _types.is_duration(a) and _types.is_duration(b):
        return pa.duration(max(a.unit, b.unit, key=_UNITS.index))
    if is_list(a) and is_list(b):
        return pa.list_(merge_types(a.value_type, b.value_type))
    if _types.is_struct(a) and _types.is_struct(b):
        fields = {field.name: field.type for field in a}
        for field in b:
            fields[field.name] = merge_types(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields)
    return pa.binary() if is_bytes(a) or is_bytes(b) else pa.string()
