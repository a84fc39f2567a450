"""Where each tensor lies in a file that `torch.save` wrote, such as pytorch_model.bin.

Since torch 1.6 it is a zip archive, with the pickle and one member for each storage, none of them compressed.
Before, it was five pickles in a row and then the storages, each after its length.
"""

import math
import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, FileIO

from memfit.errors import InputError
from memfit.memory.sizes import KIB, MIB, format_size
from memfit.models.safetensors import FETCH_AGAIN, Entry, refuse_pointer
from memfit.models.state_dict import IndexTooLong, NotAllowed, PickledStorage, PickledTensor, read_pickle

MAX_INDEX_BYTES = MIB
# The index is read in the smaller of these that holds it.
_LEADS = (128 * KIB, MAX_INDEX_BYTES)

_MEMBER = b"PK\x03\x04"
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of its name and its padding
_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_CONVERT = "If you trust it, load it with torch, save its state dict as safetensors, and name that folder"

_Storages = dict[str, PickledStorage]
_Tensors = dict[str, PickledTensor]


def read_index(descriptor: int, name: str) -> dict[str, Entry]:
    """The tensors of an open file. Each lies inside it."""
    file_bytes, lead = os.fstat(descriptor).st_size, os.pread(descriptor, 9, 0)
    refuse_pointer(lead, name)
    with _explained(name):
        tensors, places = (_zipped if lead.startswith(_MEMBER) else _older)(descriptor, file_bytes)
        entries = {key: _entry(tensor, places[tensor.storage.key]) for key, tensor in tensors.items()}
        # With strides of zero, a few bytes could stand for a tensor of any size.
        if any(entry.size_bytes > file_bytes for entry in entries.values()):
            raise NotAllowed("has a tensor that is larger than the file")
    return entries


def parse_start(start: bytes, name: str) -> dict[str, Entry]:
    """From a file's first bytes, which say all but where each storage lies: the offsets are made up."""
    stream, storages = BytesIO(start), _Storages()
    with _explained(name):
        if start.startswith(_MEMBER):  # torch writes the pickle first
            stream.seek(_MEMBER_HEADER.size + sum(_MEMBER_HEADER.unpack_from(start)[1:]))
        else:
            _read_preamble(stream)
        tensors = _tensors(read_pickle(stream, storages))
    places = {key: number << 64 for number, key in enumerate(storages)}
    return {key: _entry(tensor, places[tensor.storage.key]) for key, tensor in tensors.items()}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NotAllowed as error:
        raise InputError(
            f"{name} {error}. memfit reads only a plain state dict, and never runs code from a file. "
            f"{_CONVERT}"
        ) from None
    except IndexTooLong:
        raise InputError(
            f"{name} has an index of more than {format_size(MAX_INDEX_BYTES)} or about 5,000 tensors, which "
            "is the most that memfit reads: save it again in more shards, or as safetensors"
        ) from None
    except (ValueError, KeyError, OverflowError, NotImplementedError, struct.error, zipfile.BadZipFile):
        raise InputError(f"{name} is not a whole PyTorch checkpoint: {FETCH_AGAIN}") from None


class _BoundedFile(FileIO):
    """`zipfile` reads as much as an archive says that its directory takes."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise IndexTooLong
        return super().read(MAX_INDEX_BYTES if size is None or size < 0 else size)


def _zipped(descriptor: int, file_bytes: int) -> tuple[_Tensors, dict[str, int]]:
    try:
        with _BoundedFile(descriptor, closefd=False) as file, zipfile.ZipFile(file) as archive:
            # All the members are in one folder, whose name is the file's when it was saved.
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except OSError as error:
        raise ValueError from error

    def place(name: str) -> int:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise NotAllowed("was compressed after torch wrote it, so its tensors cannot be read in place")
        if not 0 <= member.header_offset < file_bytes:
            raise ValueError
        signature, *lengths = _MEMBER_HEADER.unpack(
            os.pread(descriptor, _MEMBER_HEADER.size, member.header_offset)
        )
        start: int = member.header_offset + _MEMBER_HEADER.size + sum(lengths)
        if signature != _MEMBER or start + member.file_size > file_bytes:
            raise ValueError
        return start

    def contents(name: str) -> bytes:
        if members[name].file_size > MAX_INDEX_BYTES:
            raise IndexTooLong
        return os.pread(descriptor, members[name].file_size, place(name))

    if "byteorder" in members and contents("byteorder") != b"little":
        raise NotAllowed("is not little-endian")
    storages = _Storages()
    tensors = _tensors(read_pickle(BytesIO(contents("data.pkl")), storages))
    if any(members[f"data/{key}"].file_size != one.items * one.item_bytes for key, one in storages.items()):
        raise ValueError
    return tensors, {key: place(f"data/{key}") for key in storages}


def _older(descriptor: int, file_bytes: int) -> tuple[_Tensors, dict[str, int]]:
    for lead_bytes in _LEADS:
        stream, storages = BytesIO(os.pread(descriptor, lead_bytes, 0)), _Storages()
        try:
            _read_preamble(stream)
            tensors, keys = _tensors(read_pickle(stream, storages)), read_pickle(stream, {})
            break
        except ValueError:
            if stream.tell() < lead_bytes:
                raise
    else:
        raise IndexTooLong
    if type(keys) is not list or not all(type(key) is str for key in keys):
        raise ValueError
    places, end = {}, stream.tell()
    for key in keys:
        storage = storages.pop(key)
        if end > file_bytes or os.pread(descriptor, 8, end) != storage.items.to_bytes(8, "little"):
            raise ValueError
        places[key] = end + 8
        end += 8 + storage.items * storage.item_bytes
    if storages or end != file_bytes:
        raise ValueError
    return tensors, places


def _read_preamble(stream: BytesIO) -> None:
    if stream.read(1) != b"\x80":  # as a pickle of any protocol since 2 starts
        raise ValueError
    stream.seek(0)
    if read_pickle(stream, {}) != _MAGIC or read_pickle(stream, {}) != _VERSION:
        raise ValueError
    read_pickle(stream, {})  # about the machine; this form is little-endian on all


def _tensors(state: object) -> _Tensors:
    values = state if type(state) is dict else {}
    if not (tensors := {name: value for name, value in values.items() if type(value) is PickledTensor}):
        keys = f" (its keys are {', '.join(ascii(key[:40]) for key in list(values)[:4])})" if values else ""
        raise NotAllowed(f"has no named tensors at its top level{keys}")
    return tensors


def _entry(tensor: PickledTensor, storage_offset: int) -> Entry:
    storage, shape = tensor.storage, tensor.shape
    items = math.prod(shape)
    is_dense = not items or all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, tensor.strides, strict=True))
    )
    strides = tuple(
        storage.item_bytes * step * (size > 1) for size, step in zip(shape, tensor.strides, strict=True)
    )
    offset = storage_offset + tensor.start * storage.item_bytes * bool(items)
    return Entry(storage.dtype, shape, offset, items * storage.item_bytes, None if is_dense else strides)
