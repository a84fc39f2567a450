"""What a streamed model costs, from a trace of the streaming code itself on fake tensors."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from memfit.errors import InputError
from memfit.memory.sizes import MIB
from memfit.runtime.torch.streaming.loading import Slot, find_slots, place
from memfit.runtime.torch.streaming.sources import PIECE_BYTES, piece_floats
from memfit.runtime.torch.streaming.spill import Spill
from memfit.runtime.torch.streaming.tensor import stored_parameter
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import Headers
from memfit.runtime.torch.tracing.trace import Trace
from memfit.runtime.torch.tracing.tracer import trace_job

_SEGMENT_BYTES = 20 * MIB  # what CUDA's allocator reserves for blocks of a piece's size


@dataclass(frozen=True)
class StreamedTrace:
    trace: Trace  # its activations include the tensors that are read whole
    held_bytes: int  # vectors, small matrices, buffers, and what the checkpoint lacks
    streamed_bytes: int
    piece_bytes: int
    whole_bytes: int  # the most that is read whole at one time
    multiplied_bytes: int  # of the tensors that are not only looked up
    spilled_bytes: int  # in training

    @property
    def device_pieces_bytes(self) -> int:
        """What the pieces take on a GPU: one as it replaces the last, and one of a gradient."""
        return max(_SEGMENT_BYTES, 3 * self.piece_bytes)

    @property
    def host_pieces_bytes(self) -> int:
        """And on its host: the buffer, and a piece that is being converted or has come back."""
        return self.piece_bytes + max(self.piece_bytes, PIECE_BYTES)


def trace_streamed(
    config: Any, job: TorchJob, headers: Headers | None, untied: Iterable[str]
) -> StreamedTrace | None:
    """None if the model cannot be streamed, or has nothing to stream."""
    slots = find_slots(build_empty(deepcopy(config), job.task, "float32", untied), headers, job.trains) or []
    if not (streamed := [slot for slot in slots if slot.is_streamed]):
        return None
    stand_ins = _StandIns(streamed, job.trains)
    try:
        trace = trace_job(config, job, untied, stand_ins.install)
    except InputError:  # the resident trace tells of any failure that is not streaming's
        return None
    return StreamedTrace(
        trace,
        held_bytes=sum(slot.empty.nbytes for slot in slots if not slot.is_streamed),
        streamed_bytes=sum(slot.empty.nbytes for slot in streamed),
        piece_bytes=4 * piece_floats([slot.empty.shape for slot in streamed]),
        whole_bytes=stand_ins.most_whole_bytes,
        multiplied_bytes=sum(one.fake.nbytes for one in stand_ins.tensors if one.is_read),
        spilled_bytes=stand_ins.spill.size_bytes,
    )


class _StandIns:
    """Takes the place of the files."""

    def __init__(self, slots: list[Slot], trains: bool) -> None:
        self._slots, self._trains, self.spill = slots, trains, Spill(self)
        self.tensors: list[_FakeFileTensor] = []
        self._whole_bytes = self.most_whole_bytes = 0

    def install(self, model: Any, fakes: FakeTensorMode) -> AbstractContextManager[Any]:
        with fakes:
            self._seed = torch.empty(0)
        for slot in self._slots:
            fake = model.get_parameter(slot.names[0])
            self.tensors.append(source := _FakeFileTensor(fake.detach(), self))
            sink = source if self._trains else None
            place(model, slot.names, stored_parameter(fake.shape, source, sink, dtype=fake.dtype))
        return self.spill if self._trains else nullcontext()

    def count(self, size_bytes: int) -> None:
        self._whole_bytes += size_bytes
        self.most_whole_bytes = max(self.most_whole_bytes, self._whole_bytes)

    def put(self, flat: torch.Tensor, offset: int) -> None:
        pass

    def get(self, dtype: torch.dtype, device: torch.device, elements: int, offset: int) -> torch.Tensor:
        return self._seed.new_empty(elements, dtype=dtype)


class _FakeFileTensor:
    """It takes the memory that a `FileTensor` does, beside the buffer of pieces."""

    def __init__(self, fake: torch.Tensor, stand_ins: _StandIns) -> None:
        self.fake, self._stand_ins, self.is_read = fake, stand_ins, False

    def pieces(self) -> Iterator[tuple[slice, torch.Tensor]]:
        self.is_read = True
        yield slice(0, len(self.fake)), self.fake

    def rows(self, numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        found = self.fake.new_empty(min(numbers.numel(), len(self.fake)), self.fake.shape[1])
        return functional.embedding(numbers, found)

    def whole(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        self.is_read, values = True, self.fake.clone()
        self._stand_ins.count(values.nbytes)
        weakref.finalize(values.untyped_storage(), self._stand_ins.count, -values.nbytes)
        return values

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        pass

    def add_rows(self, numbers: torch.Tensor, rows: torch.Tensor) -> None:
        rows.clone()  # the sums of the rows that repeat

    def add_whole(self, values: torch.Tensor) -> None:
        values.contiguous()
