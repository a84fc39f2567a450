"""A device for a machine with no GPU. Its tensors hide the CPU's, and obey CUDA's rules.

An operator refuses operands from both sides, and numpy cannot see the values. A process that has imported
this cannot be rid of it, so only scripts do.
"""

import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # checkpointing asks
DEVICE, _HOST, _aten = torch.device("standin:0"), torch.device("cpu"), torch.ops.aten
# As on CUDA, these take their positions from either side.
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}


class Memory:
    """Of the device's tensors."""

    def __init__(self):
        self.storages, self.bytes, self.peak_bytes = set(), 0, 0

    def take(self, storage):
        if storage._cdata not in self.storages:
            self.storages.add(storage._cdata)
            self.bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.bytes)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, key, size_bytes):
        self.storages.remove(key)
        self.bytes -= size_bytes


MEMORY = Memory()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, hidden):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, hidden.shape, hidden.stride(), hidden.storage_offset(), dtype=hidden.dtype, device=DEVICE
        )
        tensor.hidden = hidden
        MEMORY.take(hidden.untyped_storage())
        return tensor

    def __repr__(self):
        return f"OnDevice({self.hidden})"

    def tolist(self):
        return self.hidden.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {}) if set(types) <= {cls, torch.Tensor} else NotImplemented


def _run(func, *args, **kwargs):
    operands = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    on_host = [one for one in operands if not isinstance(one, OnDevice)]
    free = func is _aten.copy_.default or (func.overloadpacket in _INDEXING and isinstance(args[0], OnDevice))
    if not free and any(one.ndim for one in on_host):
        raise RuntimeError(f"{func} was given tensors of two devices")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    hidden, named = tree_map_only(OnDevice, lambda one: one.hidden, (args, kwargs))
    result = func(*hidden, **named | ({"device": _HOST} if "device" in named else {}))
    if func._schema.is_mutable and result is not None:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, OnDevice, result) if stays else result


def _copy(source, target, non_blocking=False):
    getattr(target, "hidden", target).copy_(getattr(source, "hidden", source))
    return target


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy, "PrivateUse1")
for _maker in (
    *(_aten.empty.memory_format, _aten.empty_strided.default),
    *(_aten.arange.default, _aten.arange.start, _aten.arange.start_step),
):
    _LIBRARY.impl(_maker, lambda *args, _maker=_maker, **kwargs: _run(_maker, *args, **kwargs), "PrivateUse1")
