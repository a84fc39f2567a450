"""The header of a safetensors file: which tensors it has, and where."""

import json
import math
import os
from typing import Any, NamedTuple

from memfit.errors import InputError
from memfit.memory.sizes import MIB, format_size

MAX_HEADER_BYTES = 2 * MIB  # some 15,000 tensors; it is parsed whole, and no plan counts it
FETCH_AGAIN = "copy or download it again"

_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


class TensorShape(NamedTuple):
    dtype: str  # as safetensors spells it: F32, BF16, I64
    shape: tuple[int, ...]
    file: str
    shared: str = ""  # the same for tensors that are stored once under several names, as a pickle's can be


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file
    size_bytes: int  # of its values
    strides: tuple[int, ...] | None = None  # in bytes; None if the values lie in order, with no gaps


def refuse_pointer(lead: bytes, name: str) -> None:
    if lead.startswith(b"version "):
        raise InputError(f"{name} is a Git LFS pointer, not the weights: run `git lfs pull` there")


def read_header(descriptor: int, name: str) -> dict[str, Entry]:
    """The tensors of an open file, which must hold just what its header says."""
    file_bytes, lead = os.fstat(descriptor).st_size, os.pread(descriptor, 9, 0)
    refuse_pointer(lead, name)
    header_bytes = int.from_bytes(lead[:8], "little")
    if header_bytes > MAX_HEADER_BYTES:
        if 8 + header_bytes > file_bytes or lead[8:] != b"{":
            raise _not_whole(name)
        raise InputError(
            f"{name} has a header of {format_size(header_bytes)}, and memfit reads at most "
            f"{format_size(MAX_HEADER_BYTES)}: save it again with less metadata, or in more shards"
        )
    entries = parse_header(os.pread(descriptor, header_bytes, 8), name)
    if any(entry.offset + entry.size_bytes > file_bytes for entry in entries.values()):
        raise InputError(f"{name} is cut short, at {file_bytes:,} bytes: {FETCH_AGAIN}")
    # A byte that was added or lost on the way would shift every value after it.
    end = 8 + header_bytes
    for start, size_bytes in sorted((entry.offset, entry.size_bytes) for entry in entries.values()):
        end = start + size_bytes if start == end else -1
    if end != file_bytes:
        raise InputError(f"{name} has bytes that its header does not account for: {FETCH_AGAIN}")
    return entries


def parse_header(text: bytes, name: str) -> dict[str, Entry]:
    """`text` is the JSON that follows the file's first eight bytes."""
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        return {tensor: _entry(facts, 8 + len(text)) for tensor, facts in header.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _not_whole(name) from None


def _entry(facts: Any, data_offset: int) -> Entry:
    (start, end), shape, dtype = facts["data_offsets"], tuple(facts["shape"]), str(facts["dtype"])
    if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
        raise ValueError
    if dtype in _FLOAT_BYTES and end - start != math.prod(shape) * _FLOAT_BYTES[dtype]:
        raise ValueError
    return Entry(dtype, shape, data_offset + start, end - start)


def _not_whole(name: str) -> InputError:
    return InputError(f"{name} is not a whole safetensors file: {FETCH_AGAIN}")
