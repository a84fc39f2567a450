"""The parameters that are trained in files: their values, their gradients and AdamW's moments."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw

from memfit.job.thread_pool import ThreadPool
from memfit.memory.sizes import MIB
from memfit.runtime.torch.runner import cpu_kernels
from memfit.runtime.torch.streaming.sources import FileTensor, PieceBuffer
from memfit.runtime.torch.streaming.spill import Spill
from memfit.runtime.torch.streaming.tensor import stored_parameter
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.finetune.gradients import marked_rows
from memfit.train.finetune.scratch import ScratchFile, ScratchTensor

# In an update, each thread holds a piece of the values, of the gradient and of each moment.
_UPDATE_PIECE_BYTES, _MOST_UPDATERS = MIB, 4
_KINDS = ("values", "gradient", "exp_avg", "exp_avg_sq")


def updating_bytes(threads: int) -> int:
    return min(threads, _MOST_UPDATERS) * len(_KINDS) * _UPDATE_PIECE_BYTES


class TrainedTensor:
    """A stored parameter's `GradientSink`. A GPU makes the terms of the gradient, and the host sums them."""

    def __init__(self, files: list[ScratchFile], shape: torch.Size, buffer: PieceBuffer) -> None:
        self.shape = shape
        self.parts = {
            kind: ScratchTensor(file, shape, buffer) for kind, file in zip(_KINDS, files, strict=True)
        }
        self.values, self.gradient = self.parts["values"], self.parts["gradient"]

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        for span, room in self.gradient.rooms():
            if has_sum := bool(self.gradient.written[span].any()):
                self.gradient.read(room, span.start)
            total = torch.from_numpy(room)
            if left.is_cpu:
                total.addmm_(left[:, span].T, right, beta=int(has_sum))
            elif has_sum:
                total += (left[:, span].T @ right).cpu()
            else:
                total.copy_(left[:, span].T @ right)
            self.gradient.write(room, span.start)

    def add_rows(self, numbers: torch.Tensor, rows: torch.Tensor) -> None:
        distinct, places = torch.unique(numbers, return_inverse=True)
        wanted = distinct.tolist()
        sums = rows.new_zeros(len(wanted), rows.shape[1]).index_add_(0, places, rows)
        for span, room in self.gradient.rooms(len(wanted)):
            self.gradient.read_rows(wanted[span], room)
            room += sums[span].cpu().numpy()
            self.gradient.write_rows(wanted[span], room)

    def add_whole(self, values: torch.Tensor) -> None:
        for span, piece in self.gradient.pieces():
            self.gradient.write(piece.add_(values[span].cpu()).numpy(), span.start)

    def sum_over(self, group: ProcessGroup) -> None:
        """Only the rows that some rank has used are sent."""
        used = self.gradient.written.astype(np.int32)
        group.all_reduce(used)
        for rows in marked_rows(used, self.shape):
            numbers, piece = rows.tolist(), np.empty((len(rows), *self.shape[1:]), np.float32)
            self.gradient.read_rows(numbers, piece)
            group.all_reduce(piece)
            self.gradient.write_rows(numbers, piece)

    def squared_norm(self) -> float:
        total = 0.0
        for span, room in self.gradient.rooms():
            if self.gradient.written[span].any():
                self.gradient.read(room, span.start)
                flat = torch.from_numpy(room).view(-1)
                total += float(torch.dot(flat, flat))
        return total

    def update(self, buffers: list[PieceBuffer], scale: float, step: Callable[..., None]) -> None:
        """Every row is updated. The moments of a row that no batch has used are zero, and stay unwritten."""
        moments = self.parts["exp_avg"], self.parts["exp_avg_sq"]
        for pieces in zip(*(buffer.cut(self.shape) for buffer in buffers), strict=True):
            span, rooms = pieces[0][0], [room for _, room in pieces]
            for part, room in zip(self.parts.values(), rooms, strict=True):
                part.read(room, span.start)
            values, gradient, first, second = map(torch.from_numpy, rooms)
            if self.gradient.written[span].any():
                gradient *= scale
            step(values, gradient, first, second)
            used = self.gradient.written[span] | moments[0].written[span] | moments[1].written[span]
            self.values.write(rooms[0], span.start)
            for moment, room in zip(moments, rooms[2:], strict=True):
                moment.write(room, span.start, used)


class StreamedParameters:
    """The files are not a checkpoint: an update changes them in place, and they go with the process."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._threads = min(threads, _MOST_UPDATERS)
        self._tensors: list[TrainedTensor] = []
        with ExitStack() as stack:
            # A file for each kind, since a file takes one write at a time.
            *self._files, self._activations = (
                stack.enter_context(closing(ScratchFile(folder))) for _ in range(len(_KINDS) + 1)
            )
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._tensors.clear()
        self._stack.close()

    def adopt(self, source: FileTensor, buffer: PieceBuffer) -> Any:
        """A parameter that starts from the values of `source`."""
        self._tensors.append(tensor := TrainedTensor(self._files, source.shape, buffer))
        for span, piece in source.pieces():
            tensor.values.write(piece.numpy(), span.start)
        return stored_parameter(source.shape, tensor.values, tensor)

    def spill(self, tidy: Callable[[], None]) -> Spill:
        return Spill(self._activations, tidy)

    def clear_gradients(self) -> None:
        for tensor in self._tensors:
            tensor.gradient.clear()

    def norm(self) -> float:
        return math.sqrt(sum(tensor.squared_norm() for tensor in self._tensors))

    def update(self, scale: float, step: int, settings: dict[str, Any]) -> None:
        """`settings` are those of a group of `torch.optim.AdamW`, and `step` counts from 0."""
        waiting = iter(sorted(self._tensors, key=lambda tensor: -tensor.shape.numel()))
        floats = max([_UPDATE_PIECE_BYTES // 4, *(tensor.shape[1:].numel() for tensor in self._tensors)])
        pool = ThreadPool(self._threads)
        # Most of the time goes into reading and writing, so the threads take a tensor each.
        with cpu_kernels(1):
            try:
                work = partial(_update, waiting, floats, scale, partial(_adamw, step, settings))
                pool.submit([work] * self._threads).wait()
            finally:
                for _ in waiting:  # after Ctrl-C, leave the threads nothing more to start
                    pass
                pool.dismiss()


def _update(waiting: Iterator[TrainedTensor], floats: int, scale: float, step: Callable[..., None]) -> None:
    buffers = [PieceBuffer(floats) for _ in _KINDS]
    for tensor in waiting:
        tensor.update(buffers, scale, step)


def _adamw(step: int, settings: dict[str, Any], *pieces: torch.Tensor) -> None:
    values, gradient, first, second = ([piece] for piece in pieces)
    named = {name: settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
    (beta1, beta2), steps = settings["betas"], [torch.tensor(step, dtype=torch.float32)]
    adamw(values, gradient, first, second, [], steps, beta1=beta1, beta2=beta2, **named)
