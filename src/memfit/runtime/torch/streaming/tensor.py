"""A parameter with no memory behind it. Operators read it from its source as they need it.

A product takes a matrix a piece at a time, and a lookup takes only its rows. Any other operator gets the
whole tensor for as long as it keeps it, so a model may use a weight wherever and however it likes.

Autograd keeps the parameter and not its values, unless the model has reshaped it first, as XLNet does.

On a GPU, the parameter says that it is there, and each piece is copied there as it is read.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from memfit.errors import MemfitError
from memfit.runtime.torch.streaming.sources import HOST


class TensorSource(Protocol):
    def pieces(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of rows, in order, on the host. Each is overwritten by the next."""

    def rows(self, numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """As `embedding` gives them, on the device of `numbers`."""

    def whole(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor: ...


class GradientSink(Protocol):
    """Sums a stored parameter's gradient, which never appears as its `grad`."""

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """Add `left.T @ right`."""

    def add_rows(self, numbers: torch.Tensor, rows: torch.Tensor) -> None:
        """`numbers` is flat, and may repeat."""

    def add_whole(self, values: torch.Tensor) -> None: ...


class StoredTensor(torch.Tensor):
    source: TensorSource
    sink: GradientSink | None

    @staticmethod
    def __new__(
        cls, shape: torch.Size, source: TensorSource, device: torch.device, dtype: torch.dtype
    ) -> "StoredTensor":
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.source, tensor.sink = source, None
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StoredTensor{tuple(self.shape)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _IN_PIECES[func](*args, **kwargs or {}) if func in _IN_PIECES else None
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return StoredTensor(args[0].shape, args[0].source, args[0].device, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], StoredTensor):
            raise MemfitError("the model changes its own weights as it runs, so they cannot be streamed")
        args, kwargs = tree_map_only(StoredTensor, _read_whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _read_whole(tensor: StoredTensor) -> torch.Tensor:
    return tensor.source.whole(tensor.device, tensor.dtype)


def stored_parameter(
    shape: torch.Size,
    source: TensorSource,
    sink: GradientSink | None = None,
    device: torch.device = HOST,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """With a `sink` it is trained."""
    tensor = StoredTensor(shape, source, device, dtype)
    parameter: Any = torch.nn.Parameter(tensor, requires_grad=sink is not None)
    parameter.sink = sink
    if sink is not None:
        parameter.register_post_accumulate_grad_hook(_drain)
    return parameter


def _drain(parameter: Any) -> None:
    """For the gradient of an operator that took the whole tensor."""
    if parameter.grad is not None:
        parameter.sink.add_whole(parameter.grad)
        parameter.grad = None


def _is_matrix(weight: Any, *others: Any) -> bool:
    """Whether `weight` is a stored matrix, and the only stored operand."""
    lone = not any(isinstance(other, StoredTensor) for other in others)
    return lone and isinstance(weight, StoredTensor) and weight.ndim == 2


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if _is_matrix(weight, input, bias) and (bias is None or bias.shape == weight.shape[:1]):
        return _Product.apply(input, weight, bias, True)  # type: ignore[no-untyped-call]
    return None


def _addmm(input: Any, mat1: Any, mat2: Any, **scaling: Any) -> Any:
    if _is_matrix(mat2, input, mat1) and input.shape == mat2.shape[1:] and not scaling:
        return _Product.apply(mat1, mat2, input, False)  # type: ignore[no-untyped-call]
    return None


def _embedding(input: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> Any:
    if _is_matrix(weight, input) and not options.get("max_norm") and not options.get("scale_grad_by_freq"):
        return _Lookup.apply(input, weight, padding_idx)  # type: ignore[no-untyped-call]
    return None


# Each gives None for a call that it cannot take.
_IN_PIECES: dict[Any, Any] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
}


def _multiply(inputs: torch.Tensor, weight: Any, bias: Any, transposed: bool) -> torch.Tensor:
    result = inputs.new_empty((*inputs.shape[:-1], weight.shape[0 if transposed else 1]))
    rows, out = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None], result.view(-1, result.shape[-1])
    if bias is not None:
        out.copy_(bias)
    for span, on_host in weight.source.pieces():
        piece = on_host.to(
            weight.device, weight.dtype
        )  # this waits for the copy, so the buffer is free again
        # With a beta of 0, what `out` held is ignored, even if it is not a number.
        if transposed:
            out[:, span].addmm_(rows, piece.T, beta=int(bias is not None))
        else:
            out.addmm_(rows[:, span], piece, beta=int(bias is not None or span.start > 0))
    return result


class _Product(torch.autograd.Function):
    """`inputs @ weight + bias`, or with the weight transposed."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: Any, bias: Any, transposed: bool) -> torch.Tensor:
        context.weight, context.transposed = weight, transposed
        if weight.sink is not None:
            context.save_for_backward(inputs)
        return _multiply(inputs, weight, bias, transposed)

    @staticmethod
    def backward(context: Any, *slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, (of_inputs, _, of_bias, _) = context.weight, context.needs_input_grad
        slope = slopes[0].contiguous()
        rows = slope.view(-1, slope.shape[-1])
        if weight.sink is not None:
            (inputs,) = context.saved_tensors
            inputs = inputs.reshape(-1, inputs.shape[-1])
            weight.sink.add_product(*((rows, inputs) if context.transposed else (inputs, rows)))
            del inputs
        return (
            _multiply(slope, weight, None, not context.transposed) if of_inputs else None,
            None,
            rows.sum(0) if of_bias else None,
            None,
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, numbers: torch.Tensor, weight: Any, padding: int | None) -> torch.Tensor:
        context.numbers, context.weight, context.padding = numbers, weight, padding
        rows: torch.Tensor = weight.source.rows(numbers, weight.dtype)
        return rows

    @staticmethod
    def backward(context: Any, *slopes: torch.Tensor) -> tuple[None, ...]:
        numbers, weight = context.numbers.reshape(-1), context.weight
        rows = slopes[0].reshape(-1, weight.shape[1])
        if context.padding is not None:  # that row is not trained
            rows = rows.masked_fill((numbers == context.padding % len(weight))[:, None], 0)
        weight.sink.add_rows(numbers, rows)
        return None, None, None
