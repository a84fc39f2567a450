"""What a row takes in memory, and how a reader says that it is over the limit."""

from sys import getsizeof
from typing import Any, Final

from memfit.memory.allocator import trim
from memfit.memory.sizes import format_size
from memfit.tables.kinds import MAX_NESTING, SpelledNumber
from memfit.tables.rows import BYTES_PER_VALUE, HELD_FACTOR

ROW_BYTES: Final = 384  # a Row, its numbers and its `fields` dict
VALUE_BYTES: Final = HELD_FACTOR * BYTES_PER_VALUE  # the most that a value costs, apart from its text
BLOCK_BYTES: Final = 16  # what the allocator may add to an object's size

# A row at the limit still has a few values; `buffer_bytes` covers these.
_SPARE_BYTES: Final = 16 << 10
_TIDY_BYTES: Final = 256 << 10
_RAW_BYTES: Final = 16 << 10


class Unusable(Exception):
    """A row cannot be used. The message says why, and the fix; the catcher knows where."""


def row_size(stored_bytes: int, held_bytes: int) -> int:
    """For `Row.size_bytes`: a row that grows much when it is parsed counts as larger than it is stored."""
    grown_bytes = (held_bytes - _SPARE_BYTES) // HELD_FACTOR
    return grown_bytes if grown_bytes > stored_bytes else stored_bytes


def too_large(limit_bytes: int, size_bytes: int = 0) -> str:
    """Why a row is refused. Give `size_bytes` where it is the row's values, not its length, that are over."""
    limit = format_size(limit_bytes)
    if not size_bytes:
        return f"the row is over the limit of {limit}: raise --max-row-bytes"
    return (
        f"its values need more memory than the row limit of {limit} allows: "
        f"raise --max-row-bytes to {-(-size_bytes >> 20)}MiB"
    )


def weigh(value: Any, depth: int = 0) -> int:
    """The memory that a parsed value keeps alive."""
    if type(value) is str:
        return value.__sizeof__() + BLOCK_BYTES
    kind, size = type(value), getsizeof(value) + BLOCK_BYTES
    if kind is SpelledNumber:
        return size + getsizeof(value.spelling) + BLOCK_BYTES
    if kind is dict:
        size += sum(map(getsizeof, value)) + BLOCK_BYTES * (len(value) + 1)
        value = value.values()
    elif kind is not list:
        return size
    if depth >= MAX_NESTING:
        raise Unusable(f"it is nested more than {MAX_NESTING} deep: flatten it")
    for item in value:
        if type(item) is str:
            size += item.__sizeof__() + BLOCK_BYTES
        elif item is not None:
            size += weigh(item, depth + 1)
    return size


def tidy(size_bytes: int) -> None:
    """Call between the steps of reading a row of this size.

    Unless a command has fixed its threshold, glibc keeps large freed blocks: each step's copies
    would stay resident under the next step's.
    """
    if size_bytes >= _TIDY_BYTES:
        trim()


def release(raw: bytes | bytearray) -> None:
    """Frees a long row's bytes, whoever else still refers to them."""
    if isinstance(raw, bytearray):
        size_bytes = len(raw)
        raw.clear()
        tidy(size_bytes)


def excerpt(raw: bytes | bytearray) -> str:
    """A row, or the start of it, for `BadRow.raw`."""
    return raw[:_RAW_BYTES].decode(errors="replace").rstrip("\r\n")
