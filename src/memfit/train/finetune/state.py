"""A model in training, with its gradients and AdamW's state, in memory or in files. It knows no task."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from memfit.job.atomic import replacing
from memfit.models.saving import header
from memfit.models.weights import Weights
from memfit.runtime.torch.streaming.tensor import StoredTensor
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.finetune.gradients import Gradients, exchange, piece_spans
from memfit.train.finetune.scratch import ScratchTensor
from memfit.train.finetune.streamed import StreamedParameters, TrainedTensor

_WEIGHT_DECAY, _LARGEST_NORM = 0.01, 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainingState:
    """`streamed` has the model's stored parameters, if any. A checkpoint is the same with and without."""

    def __init__(self, model: Any, streamed: StreamedParameters | None) -> None:
        self._model, self._streamed = model, streamed
        self._parameters = [values for values in model.parameters() if values.requires_grad]
        self._held = [values for values in self._parameters if not isinstance(values, StoredTensor)]
        groups = [
            {
                "params": [values for values in self._held if (values.ndim > 1) == decays],
                "weight_decay": _WEIGHT_DECAY * decays,
            }
            for decays in (True, False)
        ]
        self._optimizer = torch.optim.AdamW(groups, fused=True)  # the other kinds copy the largest tensor
        self._gradients = Gradients(model, self._held)
        for values in self._held:
            moments = {name: torch.zeros_like(values) for name in _MOMENTS}
            self._optimizer.state[values] = {"step": values.new_zeros(()), **moments}

    def clear_gradients(self) -> None:
        self._gradients.clear()
        if self._streamed:
            self._streamed.clear_gradients()

    def sum_over(self, group: ProcessGroup) -> None:
        """Each rank has chosen its way for itself. If any streams, they go a parameter at a time."""
        if not group.totals(self._streamed is not None)[0]:
            self._gradients.sum_over(group)
            return
        for values in self._parameters:
            if isinstance(values, StoredTensor):
                cast(TrainedTensor, values.sink).sum_over(group)
            else:
                self._gradients.sum_one_over(values, group)

    def update(self, step: int, rate: float, count: int) -> None:
        """By the mean gradient, of `count` losses that were summed, clipped by its whole norm."""
        norm = math.hypot(self._gradients.norm(), self._streamed.norm() if self._streamed else 0) / count
        self._gradients.scale(scale := _LARGEST_NORM / max(norm, _LARGEST_NORM) / count)
        for values in self._held:
            self._optimizer.state[values]["step"].fill_(step)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        if self._streamed:
            self._streamed.update(scale, step, self._optimizer.param_groups[0])  # they are all matrices

    def save(self, path: Path, whole_state: bool) -> None:
        tensors = self._tensors(whole_state)
        with replacing(path) as file:
            file.write(header({name: ("F32", tuple(tensor.shape)) for name, tensor in tensors.items()}))
            for tensor in tensors.values():
                for _, piece in tensor.pieces() if isinstance(tensor, ScratchTensor) else [(None, tensor)]:
                    file.write(np.ascontiguousarray(piece.float().cpu().numpy(), "<f4").reshape(-1).data)

    def restore(self, path: Path, whole_state: bool) -> None:
        with closing(Weights([path])) as saved:
            for name, tensor in self._tensors(whole_state).items():
                saved.require(name, tuple(tensor.shape))
                if isinstance(tensor, ScratchTensor):
                    tensor.clear()
                    for span, room in tensor.rooms():
                        saved.read_into(name, room, span.start)
                        tensor.fill(room, span.start)
                elif tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32:
                    saved.read_into(name, tensor.numpy())
                else:
                    tensor.copy_(torch.from_numpy(saved.read(name, tuple(tensor.shape))))

    def follow_leader(self, group: ProcessGroup, whole_state: bool) -> None:
        for tensor in self._tensors(whole_state).values():
            if isinstance(tensor, ScratchTensor):
                _follow_leader(tensor, group)
            else:
                exchange(tensor, group.broadcast)

    def close(self) -> None:
        del self._gradients
        self._model, self._parameters, self._held = None, [], []
        self._optimizer.state.clear()
        self._optimizer.param_groups.clear()

    def _tensors(self, whole_state: bool) -> dict[str, torch.Tensor | ScratchTensor]:
        tensors = {
            name: values.source if hasattr(values, "source") else values
            for name, values in self._model.state_dict().items()
            if values.is_floating_point()
        }
        for number, values in enumerate(self._parameters if whole_state else ()):
            state = values.sink.parts if hasattr(values, "sink") else self._optimizer.state[values]
            tensors |= {f"{name}.{number}": state[name] for name in _MOMENTS}
        return tensors


def _follow_leader(tensor: ScratchTensor, group: ProcessGroup) -> None:
    """In the calls that `exchange` makes on a rank that holds this tensor in memory."""
    if not group.is_leader:
        tensor.clear()
    for span in piece_spans(tensor.shape):
        piece = np.empty((span.stop - span.start, *tensor.shape[1:]), np.float32)
        if group.is_leader:
            tensor.read(piece, span.start)
        group.broadcast(piece)
        if not group.is_leader:
            tensor.fill(piece, span.start)
