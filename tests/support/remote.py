"""Runs programs in another process, so that the same cases judge a sanitized or emulated library.

Each array goes over in an allocation of exactly its size, and comes back after the run.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np
from numpy.lib.array_utils import byte_bounds

from memfit.runtime.kernels import Count, Matrix, Pieces, Program, RelativePositions, native
from memfit.runtime.kernels.library import CSource, Library

_CALL, _WRITE, _READ, _RUN = range(4)
_CTYPES = (ctypes.c_int, ctypes.c_int64, ctypes.Array, ctypes.Structure)


def _extents(thing):
    """The start and end of all the memory that it holds."""
    if isinstance(thing, np.ndarray):
        yield from _extents(thing.base) if isinstance(thing.base, np.ndarray) else [byte_bounds(thing)]
    elif isinstance(thing, _CTYPES) and not isinstance(thing, CSource):
        yield ctypes.addressof(thing), ctypes.addressof(thing) + ctypes.sizeof(thing)
    elif isinstance(thing, Count | Matrix | Pieces | RelativePositions):
        yield from _extents([*vars(thing).values()])
    elif isinstance(thing, list | tuple):
        for part in thing:
            yield from _extents(part)


def _merged(extents):
    blocks = {}
    for start, end in sorted(extents):
        last = next(reversed(blocks), None)
        start = last if last is not None and start < blocks[last] else start
        blocks[start] = max(end, blocks.get(start, 0))
    return blocks


def _translate(structure, address, files):
    """Changes its pointers and files to those of the other process."""
    if isinstance(structure, CSource):
        if structure.file < 0:
            structure.offset = address(structure.offset)
        else:
            structure.file = files.get(structure.file, structure.file)
    for name, kind in structure._fields_:
        if kind is ctypes.c_void_p and getattr(structure, name):
            setattr(structure, name, address(getattr(structure, name)))
        elif issubclass(kind, ctypes.Structure):
            _translate(getattr(structure, name), address, files)
    return bytes(structure)


class Remote:
    def __init__(self, command):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=8"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, env=environment, **pipes)
        with patch("ctypes.PyDLL", lambda _: self), patch("ctypes.CDLL", lambda _: self):
            self.library = Library(command[-1])

    @property
    def is_alive(self):
        return self._process.poll() is None

    def close(self):
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.communicate()
        self._errors.close()

    @contextmanager
    def in_use(self, path):
        """Meanwhile, every program runs over there."""
        run_here = Program.run

        def run(program, threads=1, share=None, stop=None):
            stop, helpers = ctypes.c_int() if stop is None else stop, threads - 1 if share else 0
            with patch.object(native, "work", lambda run, *_: self._run(program, run, stop, helpers)):
                run_here(program, threads, None, stop)

        self.library.use(path)
        with patch.dict(vars(native), vars(self.library), begin=id), patch.object(Program, "run", run):
            yield

    def __getitem__(self, name):
        """A function, as `ctypes.CDLL` gives it."""

        def function(*arguments):
            result = self._call(name, *arguments)
            if function.restype is ctypes.c_char_p:
                return result and self._read(result, self._call("strlen", result))
            return result

        return function

    def _run(self, program, run, stop, helpers):
        blocks, control = _merged(_extents([program._kept, stop])), dict(_extents([run, program._array]))
        files = {here: self._open(tensor.file.name) for here, tensor in program._files.items()}
        there = {start: self._call("memalign", 64, end - start) for start, end in (blocks | control).items()}

        def address(here):
            """Null for what the program does not keep alive, such as the source of a packed matrix."""
            found = (start for start, end in (blocks | control).items() if start <= here <= end)
            start = max(found, default=None)
            return 0 if start is None else there[start] + here - start

        steps = [_translate(type(step).from_buffer_copy(step), address, files) for step in program._array]
        self._write(address(ctypes.addressof(program._array)), b"".join(steps))
        self._write(address(ctypes.addressof(run)), _translate(run, address, files))
        for start, end in blocks.items():
            self._write(there[start], ctypes.string_at(start, end - start))
        kept = (part for parts in program._kept if isinstance(parts, tuple) for part in parts)
        factors = [part.factors for part in kept if isinstance(part, Matrix) and part.factors]
        for two in factors:
            copies = (_translate(CSource.from_buffer_copy(one), address, files) for one in two)
            self._write(address(ctypes.addressof(two)), b"".join(copies))
            blocks.pop(ctypes.addressof(two), None)  # they do not come back
        error = self._call("", address(ctypes.addressof(run)), program._room_bytes, helpers, kind=_RUN)
        for start, end in blocks.items():
            ctypes.memmove(start, self._read(there[start], end - start), end - start)
        for place in there.values():
            self._call("free", place)
        for file in files.values():
            self._call("close", file)
        return error

    def _open(self, path):
        self._write(name := self._call("calloc", 1, 4096), os.fsencode(path))
        file = self._call("open", name, os.O_RDONLY)
        self._call("free", name)
        return file

    def _send(self, kind, name, numbers, data=b""):
        with suppress(BrokenPipeError):  # the next reply says why
            self._process.stdin.write(
                struct.pack("4q64s", kind, *[*numbers, 0, 0, 0][:3], name.encode()) + data
            )
            self._process.stdin.flush()

    def _receive(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            status, _ = self._process.wait(), self._errors.seek(0)
            raise AssertionError(f"the kernels ended with the status {status}:\n{self._errors.read()}")
        return data

    def _call(self, name, *numbers, kind=_CALL):
        self._send(kind, name, numbers)
        return struct.unpack("q", self._receive(8))[0]

    def _write(self, address, data):
        self._send(_WRITE, "", (address, len(data)), data)

    def _read(self, address, size):
        self._send(_READ, "", (address, size))
        return self._receive(size)
