"""Keeps in a file what the forward pass saves for the backward pass.

Writing a layer's activations and reading them back takes less time than computing them again. It also asks
nothing of the model, and dropout's masks come back with the rest.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from memfit.memory.sizes import KIB
from memfit.runtime.torch.streaming.tensor import StoredTensor

_KEPT_BYTES = 16 * KIB  # a tensor up to this size stays in memory


class SpillFile(Protocol):
    def put(self, flat: torch.Tensor, offset: int) -> None: ...

    def get(self, dtype: torch.dtype, device: torch.device, elements: int, offset: int) -> torch.Tensor: ...


class _Spilled(NamedTuple):
    offset: int
    elements: int
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]


class Spill(torch.autograd.graph.saved_tensors_hooks):
    """A context for one forward pass, which overwrites the one before. `tidy` is called between operators."""

    def __init__(self, file: SpillFile, tidy: Callable[[], None] = lambda: None) -> None:
        super().__init__(self._pack, self._unpack)
        self._file, self._tidy, self.size_bytes = file, tidy, 0
        self._written: dict[tuple[int, ...], tuple[weakref.ref[Any], int]] = {}

    def __enter__(self) -> None:
        self.size_bytes = 0
        self._written.clear()
        super().__enter__()

    def _pack(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, StoredTensor | torch.nn.Parameter):
            return tensor
        if tensor.layout != torch.strided or tensor.nbytes <= _KEPT_BYTES:
            return tensor.detach()  # an operator's own output would keep the graph alive
        self._tidy()
        storage, strides = tensor.untyped_storage(), tensor.stride()
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        # Several operators often save one tensor, as the three products of attention do.
        key = storage._cdata, int(tensor.storage_offset()), elements, tensor.element_size(), tensor._version
        if key not in self._written or self._written[key][0]() is not storage:
            self._file.put(tensor.detach().as_strided((elements,), (1,)), self.size_bytes)
            self._written[key] = weakref.ref(storage), self.size_bytes
            self.size_bytes += elements * tensor.element_size()
        return _Spilled(self._written[key][1], elements, tensor.dtype, tensor.device, tensor.shape, strides)

    def _unpack(self, saved: Any) -> Any:
        if not isinstance(saved, _Spilled):
            return saved
        self._tidy()
        flat = self._file.get(saved.dtype, saved.device, saved.elements, saved.offset)
        return flat.as_strided(saved.shape, saved.strides)
