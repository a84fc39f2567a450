"""The pickle of a state dict, read as data.

Python's unpickler is not used, not even with its names restricted: five bytes can make it ask for gigabytes.
`pickletools` splits the instructions, and the few that a state dict needs are followed here. A name is only
ever compared with the allow-list. Nothing is imported or called.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from typing import Any

# About 5,000 tensors. No plan counts the index, and these keep any that is accepted under 20 MiB.
MOST_INSTRUCTIONS = 250_000
_MOST_DIMENSIONS = 8

# By the class of a storage: its type as safetensors spells it, and the bytes of one value.
_STORAGES = {
    "torch.FloatStorage": ("F32", 4),
    "torch.HalfStorage": ("F16", 2),
    "torch.BFloat16Storage": ("BF16", 2),
    "torch.DoubleStorage": ("F64", 8),
    "torch.LongStorage": ("I64", 8),
    "torch.IntStorage": ("I32", 4),
    "torch.ShortStorage": ("I16", 2),
    "torch.CharStorage": ("I8", 1),
    "torch.ByteStorage": ("U8", 1),
    "torch.BoolStorage": ("BOOL", 1),
}
_VALUES = {"BININT", "BININT1", "BININT2", "INT", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_VALUES |= {"BINSTRING", "SHORT_BINSTRING"}  # Python 2's text
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class NotAllowed(Exception):
    """The pickle has a name or an instruction that no plain state dict has. The message says which."""


class IndexTooLong(Exception):
    """The index is past its limit."""


@dataclass(frozen=True, slots=True)
class PickledStorage:
    key: str
    dtype: str
    item_bytes: int
    items: int


@dataclass(frozen=True, slots=True)
class PickledTensor:
    """A view of a storage, which it lies inside. Its start and its strides count values."""

    storage: PickledStorage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Name:
    text: str


def read_pickle(stream: BytesIO, storages: dict[str, PickledStorage]) -> object:
    """The next pickle's value. It adds to `storages`, and raises ValueError if the pickle is damaged."""
    machine = _Machine(storages)
    try:
        for opcode, argument, _ in islice(pickletools.genops(stream), MOST_INSTRUCTIONS):
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.follow(opcode.name, argument)
    except (LookupError, TypeError, Warning) as error:  # a bad escape in a name is a warning
        raise ValueError from error
    raise IndexTooLong


class _Machine:
    def __init__(self, storages: dict[str, PickledStorage]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._storages = storages

    def follow(self, instruction: str, argument: Any) -> None:
        stack = self.stack
        match instruction:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if instruction in _VALUES:
                stack.append(argument)
            case _ if instruction in _CONSTANTS:
                stack.append(_CONSTANTS[instruction])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._marks.append(len(stack))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if instruction == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(instruction[5:] or 0))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if instruction == "APPEND" else 0)
                _of(list, stack[-1]).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if instruction == "SETITEM" else 0)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    # Only text: hashing tuples that share their parts could take years.
                    _of(dict, stack[-1])[_key(key)] = value
            case "GLOBAL":
                stack.append(_allowed(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(_allowed(".".join(_of(str, part) for part in self._take(2))))
            case "REDUCE":
                name, arguments = self._take(2)
                stack.append(_MAKERS[_of(_Name, name).text](*_of(tuple, arguments)))
            case "BINPERSID":
                stack.append(self._storage(*_of(tuple, stack.pop())))
            case "BUILD":  # a state dict's `_metadata`, which has its modules' versions
                stack.pop()
                _of(dict, stack[-1])
            case "PROTO" | "FRAME":
                pass
            case _:
                raise NotAllowed(f"has the pickle instruction {instruction}")

    def _take(self, count: int) -> list[Any]:
        """So many of the last values; with 0, all since the last mark."""
        start = len(self.stack) - count if count else self._marks.pop()
        if not 0 <= start <= len(self.stack):
            raise ValueError
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _storage(
        self, kind: object, name: object, key: object, device: object, items: object, view: object = None
    ) -> PickledStorage:
        if _of(str, kind) != "storage" or view is not None:  # torch 0.4 was the last with views of storages
            raise ValueError
        storage = PickledStorage(_of(str, key), *_STORAGES[_of(_Name, name).text], _count(items))
        if self._storages.setdefault(storage.key, storage) != storage:
            raise ValueError
        return storage


def _allowed(name: str) -> _Name:
    if name not in _MAKERS and name not in _STORAGES:
        raise NotAllowed(f"names {name!a:.100}")
    return _Name(name)


def _of(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError
    return value


def _key(key: object) -> str:
    if type(key) is not str:
        raise NotAllowed("has a key that is not text")
    return key


def _count(number: Any) -> int:
    if not 0 <= _of(int, number) < 1 << 56:
        raise ValueError
    return int(number)


def _ordered_dict(pairs: Any = ()) -> dict[str, Any]:
    """Python 2 gave the items here. They are used up, so one list cannot be made into many dicts."""
    if not pairs:
        return {}
    made = {_key(key): value for key, value in (_of(list, pair) for pair in _of(list, pairs))}
    pairs.clear()
    return made


def _tensor(
    storage: Any,
    start: Any,
    shape: Any,
    strides: Any,
    trains: Any = None,
    hooks: Any = None,
    flags: Any = None,
) -> PickledTensor:
    if flags:
        raise NotAllowed("has a tensor that is marked as negated or conjugated")
    if not len(_of(tuple, shape)) == len(_of(tuple, strides)) <= _MOST_DIMENSIONS:
        raise ValueError
    last = _count(start) + sum(
        (_count(size) - 1) * _count(step) for size, step in zip(shape, strides, strict=True)
    )
    if last >= _of(PickledStorage, storage).items and 0 not in shape:
        raise NotAllowed("has a tensor whose offset and strides point outside its storage")
    return PickledTensor(storage, start, shape, strides)


def _parameter(tensor: Any, trains: Any, hooks: Any) -> Any:
    return _of(PickledTensor, tensor)


_MAKERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": _ordered_dict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
}
