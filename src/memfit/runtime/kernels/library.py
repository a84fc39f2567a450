"""Loads the compiled kernels, and mirrors `native/kernels.h`. No other module calls them."""

import ctypes
import os
from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from memfit.errors import InputError, MemfitError

PRODUCT, PACK, QUANTIZE, NORM, ACTIVATE, ROTATE, GATHER, ATTEND, UNFOLD, RECUR, RECUR_BACK, ADAM = range(12)
# The last has a scale for every 128 channels, not 384: a third of the squared error, for some speed.
DTYPES = ("float32", "int16", "int8", "fine_int16")
STORED = ("F32", "F16", "BF16")
ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu", "silu", "sigmoid", "tanh")
MERGES = ("store", "add", "multiply")
COLUMN_TYPES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "b1")
CUT_SHORT, OUT_OF_RANGE = -1, -2
PIECE_QUERIES = 256

_SETTING = "MEMFIT_KERNELS"


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CRows(Structure):
    _fields_ = (("at", c_void_p), ("stride", c_int64))


class CSource(Structure):
    _fields_ = (
        *_fields(c_int64, "file offset row_bytes rows stored step_bytes is_scattered rank"),
        ("scale", c_double),
        ("factors", c_void_p),
    )


class CStep(Structure):
    _fields_ = (
        *_fields(c_int64, "kind beside"),
        ("count", c_void_p),
        *_fields(CRows, "x out"),
        *_fields(c_int64, "width heads type activation merge"),
        *_fields(c_void_p, "bias index"),
        ("source", CSource),
        *_fields(c_void_p, "packed gain"),
        ("centred", c_int64),
        ("epsilon", c_double),
        *_fields(CRows, "key value"),
        ("pieces", c_void_p),
        *_fields(c_int64, "key_heads before after"),
        ("scale", c_double),
        *_fields(CRows, "distances position_keys position_queries"),
    )


class CRun(Structure):
    _fields_ = (
        ("steps", c_void_p),
        *_fields(c_int64, "count threads"),
        ("stop", c_void_p),
        ("progress", c_int64 * 28),
    )


class CColumn(Structure):
    _fields_ = (
        *_fields(c_void_p, "values edges nulls"),
        *_fields(c_int64, "type rows items item pad pads_left"),
    )


class Library:
    """One build of the kernels. Packed matrices are good only for the path that packed them."""

    def __init__(self, file: Path) -> None:
        try:
            # Only long calls give up the GIL: getting it back can take longer than the others do.
            quick, slow = ctypes.PyDLL(str(file)), ctypes.CDLL(str(file))
        except OSError as error:
            raise MemfitError(
                f"memfit's compiled kernels cannot be loaded ({error}): install memfit with pip on this "
                "kind of machine"
            ) from None

        def function(name: str, *arguments: Any, result: Any = c_int64, library: ctypes.CDLL = quick) -> Any:
            found = library[f"memfit_{name}"]
            found.argtypes, found.restype = arguments, result
            return found

        if function("step_bytes")() != ctypes.sizeof(CStep):
            raise MemfitError(f"{file} was built from another version of memfit: install memfit again")
        self.packed_floats = function("packed_floats", c_int64, c_int64, c_int64)
        self.quantized_floats = function("quantized_floats", c_int64, c_int64)
        self.product_room = function("product_room", c_int64, c_int64, c_int64)
        self.attention_room = function("attention_room", c_int64, c_int64)
        self.begin = function("begin", ctypes.POINTER(CRun), result=None)
        self.work = function("work", ctypes.POINTER(CRun), c_void_p, c_int64, library=slow)
        self.read_spans = function("read_spans", c_int64, c_void_p, c_void_p, c_int64, c_void_p, library=slow)
        collating = c_void_p, c_int64, c_void_p, c_int64
        self.collate = function("collate", *collating)
        self.collate_without_gil = function("collate", *collating, library=slow)
        self._use = function("use_path", c_int64, result=None)
        names = map(function("path_name", c_int64, result=c_char_p), count())
        self.paths: list[str] = [name.decode() for name in takewhile(bool, names)]  # fastest first
        self.use(self.paths[0])

    def use(self, path: str) -> None:
        if path not in self.paths:
            raise InputError(f"{_SETTING} is {path!r}, and this CPU can run only {', '.join(self.paths)}")
        self._use(self.paths.index(path))
        self.path = path


native = Library(Path(__file__).with_name("native") / "libkernels.so")
native.use(os.environ.get(_SETTING) or native.path)
