"""Writes the few ONNX messages that our graphs need.

Importing the `onnx` package for this would add 14 MiB and 0.7 s to every job; the tests check these
bytes with it. The numbers are the fields' in onnx.proto.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Attribute = int | float | str | list[int]

_IR_VERSION = 9
_OPSETS = {"": 20, "com.microsoft": 1}
FLOAT32, UINT8, INT8, INT64 = 1, 2, 3, 7
_STORED_ELSEWHERE = 1


@dataclass(frozen=True)
class Node:
    operator: str  # with its domain before a dot, if it is not a standard one
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    types: Mapping[str, int] = field(default_factory=dict)  # of those of its values that are not float32
    small: bool = False  # its result is a few numbers, which the runtime keeps to itself


def _value_types(nodes: Sequence[Node]) -> defaultdict[str, int]:
    return defaultdict(lambda: FLOAT32, (pair for node in nodes for pair in node.types.items()))


def encode_model(nodes: Sequence[Node], constants: Mapping[str, tuple[int, ...]]) -> bytes:
    """A graph in which all but small results are outputs. `constants` have shapes, and no data yet."""
    made, types = [node.output for node in nodes], _value_types(nodes)
    needed = dict.fromkeys(name for node in nodes for name in node.inputs)
    graph = (
        _each(1, map(_node, nodes))
        + _field(2, "memfit")
        + _each(5, (_constant(name, shape, types[name]) for name, shape in constants.items()))
        + _each(11, (_value(name, types[name]) for name in needed if name not in {*made, *constants}))
        + _each(12, (_value(node.output, types[node.output]) for node in nodes if not node.small))
    )
    opsets = (_field(1, domain) + _field(2, version) for domain, version in _OPSETS.items())
    return _field(1, _IR_VERSION) + _field(7, graph) + _each(8, opsets)


def _node(node: Node) -> bytes:
    domain, _, operator = node.operator.rpartition(".")
    return (
        _each(1, node.inputs)
        + _field(2, node.output)
        + _field(4, operator)
        + _each(5, (_field(1, name) + _attribute(value) for name, value in node.attributes.items()))
        + _field(7, domain)
    )


def _attribute(value: Attribute) -> bytes:
    if isinstance(value, list):
        return _each(8, value) + _field(20, 7)
    number, kind = {float: (2, 1), int: (3, 2), str: (4, 3)}[type(value)]
    return _field(number, value) + _field(20, kind)


def _value(name: str, kind: int) -> bytes:
    """A tensor of any shape."""
    return _field(1, name) + _field(2, _field(1, _field(1, kind)))


def _constant(name: str, shape: tuple[int, ...], kind: int) -> bytes:
    location = _field(1, "location") + _field(2, "given-at-load")
    return (_each(1, shape) + _field(2, kind) + _field(8, name) + _field(13, location)) + _field(
        14, _STORED_ELSEWHERE
    )


def _each(number: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join(_field(number, value) for value in values)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(encoded) + bytes([value])
