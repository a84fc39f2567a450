"""Moves a loaded model's tensors out of the files that `transformers` maps.

A mapped tensor follows its file. `cp` over that file first empties it, which kills the process with SIGBUS.
"""

import ctypes
import mmap
from pathlib import Path
from typing import Any

import torch

from memfit.memory.sizes import MIB

_PIECE_BYTES = MIB


def unmap_weights(model: Any, folder: Path) -> None:
    """A piece at a time, giving up each piece of the mapping, so that the weights are never held twice."""
    tensors = sorted([*model.parameters(), *model.buffers()], key=torch.Tensor.data_ptr)
    found = [
        (span, [one for one in tensors if one.is_cpu and one.data_ptr() in span])
        for span in _mappings(folder)
    ]
    for span, mapped in found:
        madvise = ctypes.CDLL(None).madvise
        held = [tensor.data for tensor in mapped]  # the mapping must last for as long as it is advised on
        for tensor, source in zip(mapped, held, strict=True):
            if not source.is_contiguous():
                tensor.data = source.clone()
                continue
            tensor.data = torch.empty_like(source)
            for offset in range(0, source.nbytes, _PIECE_BYTES):
                start, size_bytes = source.data_ptr() + offset, min(_PIECE_BYTES, source.nbytes - offset)
                ctypes.memmove(tensor.data_ptr() + offset, start, size_bytes)
                # From the first page on: touching one page also maps some before it.
                done_bytes = (start + size_bytes - span.start) // mmap.PAGESIZE * mmap.PAGESIZE
                madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(done_bytes), mmap.MADV_DONTNEED)


def _mappings(folder: Path) -> list[range]:
    """The addresses of the folder's weights. Only Linux tells them."""
    maps, files = Path("/proc/self/maps"), {bytes(path.resolve()) for path in folder.glob("*.safetensors")}
    lines = [line.split(maxsplit=5) for line in maps.read_bytes().splitlines()] if maps.exists() else []
    return [range(*(int(end, 16) for end in line[0].split(b"-"))) for line in lines if line[-1] in files]
