"""Arrow's many types in a few families, and the one type that holds the values of two."""

from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.kinds import Kind

# pyarrow's default pool keeps what it frees, by an amount that no plan can know.
POOL: Final = pa.system_memory_pool()

_SCALAR_KINDS: Final = {"null": pa.null(), "bool": pa.bool_(), "int64": pa.int64(), "float": pa.float64()}
_UNITS: Final = ("s", "ms", "us", "ns")
_LARGE: Final = frozenset(
    type.id
    for type in (
        pa.large_string(),
        pa.large_binary(),
        pa.large_list(pa.null()),
        pa.large_list_view(pa.null()),
    )
)
_types: Final = pa.types


def default_pool_hoards() -> bool:
    """Parquet's pages come from the default pool, whichever pool its reader or writer is given."""
    return bool(pa.default_memory_pool().backend_name != "system")


def is_text(type: Any) -> bool:
    return bool(_types.is_string(type) or _types.is_large_string(type) or _types.is_string_view(type))


def is_bytes(type: Any) -> bool:
    return bool(
        _types.is_binary(type)
        or _types.is_large_binary(type)
        or _types.is_binary_view(type)
        or _types.is_fixed_size_binary(type)
    )


def is_view(type: Any) -> bool:
    return bool(_types.is_string_view(type) or _types.is_binary_view(type))


def is_list_view(type: Any) -> bool:
    return bool(_types.is_list_view(type) or _types.is_large_list_view(type))


def is_list(type: Any) -> bool:
    return bool(
        _types.is_list(type)
        or _types.is_large_list(type)
        or _types.is_fixed_size_list(type)
        or is_list_view(type)
    )


def is_large(type: Any) -> bool:
    """Whether its offsets take eight bytes and not four."""
    return type.id in _LARGE


def is_moment(type: Any) -> bool:
    """A date, time, timestamp or duration: one integer that counts ticks."""
    return bool(_types.is_temporal(type) and not _types.is_interval(type))


def is_extension(type: Any) -> bool:
    return isinstance(type, pa.BaseExtensionType)


def number_dtype(type: Any) -> np.dtype[Any] | None:
    """`DataType.to_pandas_dtype`, for integers and floats, without pandas."""
    if _types.is_floating(type):
        return np.dtype(f"<f{type.bit_width // 8}")
    if _types.is_integer(type):
        return np.dtype(f"<{'i' if _types.is_signed_integer(type) else 'u'}{type.bit_width // 8}")
    return None


def plain(type: Any) -> Any:
    """The type of the values, without dictionaries, runs or extensions around them."""
    if is_extension(type):
        return plain(type.storage_type)
    if _types.is_dictionary(type) or _types.is_run_end_encoded(type):
        return plain(type.value_type)
    return type


def children(type: Any) -> list[Any]:
    return [type.field(index).type for index in range(type.num_fields)]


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
