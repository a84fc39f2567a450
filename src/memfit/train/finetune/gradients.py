"""Fine-tuning's gradients: summed in place over micro-batches, then over the ranks."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.memory.buffers import aligned
from memfit.memory.sizes import MIB
from memfit.runtime.torch.streaming.tensor import StoredTensor
from memfit.train.distributed.process_group import ProcessGroup

PIECE_BYTES = 4 * MIB  # of a tensor that must be copied to be sent to other ranks


def sparse_table(model: Any) -> Any:
    """The table of words, if its gradient can be just the rows that were used."""
    table = model.get_input_embeddings()
    uses = sum(
        values is getattr(table, "weight", None)
        for _, values in model.named_parameters(remove_duplicate=False)
    )
    return table if type(table) is torch.nn.Embedding and uses == 1 and _is_held(table.weight) else None


def _is_held(values: torch.Tensor) -> bool:
    return not isinstance(values, StoredTensor)


class Gradients:
    """Of the table of words, which may be most of the model, only the rows that were used are touched."""

    def __init__(self, model: Any, parameters: list[Any]) -> None:
        table = sparse_table(model)
        self._table: Any = None
        if table is not None and table.weight.requires_grad:
            table.sparse = True
            self._table = table.weight.grad = torch.zeros_like(table.weight)
            self._used = np.zeros(len(self._table), np.int32)
            table.weight.register_hook(partial(_mark, self._used))
        # The others lie in one array, so that the ranks sum them in one exchange.
        dense = [values for values in parameters if table is None or values is not table.weight]
        sizes = [aligned(values.numel()) for values in dense]
        self._dense = torch.zeros(sum(sizes), device=dense[0].device)
        for values, room in zip(dense, torch.split(self._dense, sizes), strict=True):
            values.grad = room[: values.numel()].view_as(values)
        for part in model.modules():
            if type(part) is torch.nn.Linear and part.weight.requires_grad and _is_held(part.weight):
                part.forward = partial(_Linear.apply, part.weight, part.bias)  # type: ignore[method-assign]

    def clear(self) -> None:
        self._dense.zero_()
        for rows in self._rows():
            self._table[rows] = 0
        if self._table is not None:
            self._used[:] = 0

    def sum_over(self, group: ProcessGroup) -> None:
        """For ranks that all hold their gradients in memory."""
        exchange(self._dense, group.all_reduce)
        if self._table is not None:
            _sum_rows(self._table, self._used, group)

    def sum_one_over(self, values: Any, group: ProcessGroup) -> None:
        """One parameter's, in the calls that `TrainedTensor.sum_over` makes on a rank that streams it."""
        if values.ndim < 2:
            exchange(values.grad, group.all_reduce)
        else:
            used = self._used if values.grad is self._table else np.ones(len(values), np.int32)
            _sum_rows(values.grad, used, group)

    def norm(self) -> float:
        parts = torch.split(self._dense, 1 << 20)  # a longer sum of floats loses digits
        return math.hypot(*map(_norm, parts), *(_norm(self._table[rows]) for rows in self._rows()))

    def scale(self, factor: float) -> None:
        self._dense *= factor
        for rows in self._rows():
            self._table[rows] *= factor

    def _rows(self) -> Iterator[torch.Tensor]:
        if self._table is not None:
            yield from map(torch.from_numpy, marked_rows(self._used, self._table.shape))


def piece_spans(shape: torch.Size) -> Iterator[slice]:
    """The runs of rows that the ranks send. They follow from the shape alone, so that all ranks agree."""
    rows = max(1, PIECE_BYTES // max(1, 4 * shape[1:].numel()))
    return (slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def marked_rows(marks: NDArray[np.int32], shape: torch.Size) -> Iterator[NDArray[np.intp]]:
    """Their numbers, a piece at a time."""
    numbers = np.flatnonzero(marks)
    return (numbers[span] for span in piece_spans(torch.Size((len(numbers), *shape[1:]))))


def _sum_rows(gradient: torch.Tensor, used: NDArray[np.int32], group: ProcessGroup) -> None:
    """Only the rows that some rank has used are sent. `used` then marks those."""
    group.all_reduce(used)
    for rows in map(torch.from_numpy, marked_rows(used, gradient.shape)):
        piece = gradient[rows]
        exchange(piece, group.all_reduce)
        gradient[rows] = piece


def _mark(used: NDArray[np.int32], gradient: torch.Tensor) -> None:
    used[gradient._indices().cpu().numpy() if gradient.is_sparse else slice(None)] = 1


def _norm(values: torch.Tensor) -> float:
    return math.sqrt(torch.dot(values.view(-1), values.view(-1)))


class _Linear(torch.autograd.Function):
    """Adds to the weight's gradient within the product. torch would make one in fresh pages, and add that."""

    @staticmethod
    def forward(context: Any, weight: Any, bias: Any, inputs: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs)
        context.weight = weight
        return torch.nn.functional.linear(inputs, weight, bias).detach()  # a view could not be changed

    @staticmethod
    def backward(context: Any, *slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs,), weight = context.saved_tensors, context.weight
        rows, (_, of_bias, of_inputs) = slopes[0].reshape(-1, len(weight)), context.needs_input_grad
        weight.grad.addmm_(rows.T, inputs.reshape(len(rows), -1))
        return (
            None,
            rows.sum(0) if of_bias else None,
            (rows @ weight).view(inputs.shape) if of_inputs else None,
        )


def exchange(tensor: torch.Tensor, call: Callable[[NDArray[Any]], None]) -> None:
    """Let `call` change the tensor in place, a piece at a time. A GPU's goes through the host."""
    tensor = tensor if tensor.ndim else tensor[None]
    for span in piece_spans(tensor.shape):
        piece = tensor[span]
        on_host = piece.to("cpu", torch.float32).contiguous()
        call(on_host.numpy())
        if on_host is not piece:
            piece.copy_(on_host)
