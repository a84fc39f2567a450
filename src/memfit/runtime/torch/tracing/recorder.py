"""Watches torch's operators run on fake tensors, and notes each storage that comes and goes."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from memfit.runtime.torch.streaming.tensor import StoredTensor
from memfit.runtime.torch.tracing.trace import Allocation, Trace, Weight
from memfit.runtime.torch.tracing.workspace import adds_in_place, fake_twin, workspace_bytes


def storage_key(tensor: torch.Tensor) -> int:
    key: int = tensor.untyped_storage()._cdata
    return key


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Recorder(TorchDispatchMode):
    """Small tensors that owe nothing to a weight are really computed: token ids, masks, positions.

    transformers looks into them to choose its path. Given a fake mask, it would build the square one that
    a real run does without.
    """

    def __init__(
        self, fakes: FakeTensorMode, weights: dict[int, Weight], real_elements: int, on_cuda: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace(list(weights.values()))
        self.part = "activations"  # of the blocks taken from now on
        self.operator = ""  # the latest one, for errors
        self._fakes, self._weights, self._real_elements, self._on_cuda = (
            fakes,
            weights,
            real_elements,
            on_cuda,
        )
        self._live: dict[int, tuple[Allocation, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **(kwargs or {}))
        if StoredTensor in types:  # it reads itself, and calls the operator again
            return NotImplemented
        kwargs, self.operator = kwargs or {}, str(func)
        inputs = _tensors((args, kwargs))
        result, seen = self._run(func, args, kwargs, inputs)
        if not func.is_view:
            self._note_reads(func, args, inputs)
        if counter := flop_registry.get(func.overloadpacket):
            self.trace.flops += counter(*args, **kwargs, out_val=result)
        outputs, known = _tensors(result), {storage_key(tensor) for tensor in seen}
        reused = self._live.pop(storage_key(args[0]), None) if adds_in_place(func, args) else None
        for tensor in outputs:
            if storage_key(tensor) not in known:
                known.add(storage_key(tensor))
                self._take(tensor, reused[0] if reused else None)
        if not self._on_cuda:
            hidden = [Allocation(size, self.part) for size in workspace_bytes(func, args, outputs) if size]
            self.trace.events += [(block, taken) for taken in (True, False) for block in hidden]
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> tuple[Any, list[Any]]:
        """The result, and the inputs as the operator got them."""
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if all_real and inputs and (func.is_view or _reads_values(func)):
            return func(*args, **kwargs), inputs
        faked = tree_map_only(torch.Tensor, self._fake, (_with_positions(func, args), kwargs))
        with self._fakes:
            result = fake_twin(func)(*faked[0], **faked[1])
        if all_real and all(tensor.numel() <= self._real_elements for tensor in _tensors(result)):
            return func(*args, **kwargs), inputs
        return result, _tensors(faked)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        with self._fakes:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def _note_reads(self, func: Any, args: Any, inputs: list[torch.Tensor]) -> None:
        for tensor in inputs:
            if weight := self._weights.get(storage_key(tensor)):
                if func is torch.ops.aten.embedding.default and tensor is args[0]:
                    weight.rows, weight.lookups = len(tensor), weight.lookups + args[1].numel()
                else:
                    weight.used_whole = True

    def _take(self, tensor: torch.Tensor, block: Allocation | None) -> None:
        storage = tensor.untyped_storage()
        if block is None:
            block = Allocation(storage.nbytes(), self.part)
            self.trace.events.append((block, True))
        key = storage_key(tensor)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))

    def _free(self, key: int) -> None:
        self.trace.events.append((self._live.pop(key)[0], False))

    def relabel(self, tensors: Iterable[torch.Tensor | None], part: str) -> None:
        for tensor in tensors:
            if tensor is not None and (live := self._live.get(storage_key(tensor))):
                live[0].part = part

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Keep only the net effect of what happens inside: first what it frees, then what it leaves."""
        start = len(self.trace.events)
        yield
        inside = self.trace.events[start:]
        taken, freed = ({block for block, kind in inside if kind is wanted} for wanted in (True, False))
        lasting = [event for event in inside if event[0] not in taken or event[0] not in freed]
        self.trace.events[start:] = sorted(lasting, key=lambda event: event[1])

    def finish(self) -> Trace:
        for block, _ in self._live.values():
            block.kept = True
        self._live.clear()
        return self.trace


def _with_positions(func: Any, args: Any) -> Any:
    """Indexing by a real mask becomes indexing by its positions, whose number a fake mask would hide."""
    if func is not torch.ops.aten.index.Tensor:
        return args
    indices: list[Any] = []
    for index in args[1]:
        real_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
        indices += index.nonzero(as_tuple=True) if real_mask else [index]
    return args[0], indices


def _reads_values(func: Any) -> bool:
    """Whether the result, or its shape, depends on values, so that fakes cannot give it."""
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
