"""Where torch's real kernels take more or less memory than their fake twins show."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

_aten = torch.ops.aten
# These first copy any operand that is not contiguous.
_CONTIGUOUS = {
    _aten._log_softmax,
    _aten._log_softmax_backward_data,
    _aten._softmax,
    _aten._softmax_backward_data,
    _aten.embedding_dense_backward,
    _aten.native_layer_norm,
    _aten.native_layer_norm_backward,
}
# With AVX-512 but without its bfloat16 instructions, oneDNN sums a whole product in float32 first.
_EMULATES_BFLOAT16 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
)


def fake_twin(func: Any) -> Any:
    """What to run on fakes in an operator's place."""
    return _grouped_product if func.name() == "aten::_grouped_mm" else func


def _grouped_product(first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The product in a mixture of experts. torch's own twin refuses all but bfloat16; its kernel does not."""
    shaped = _aten._grouped_mm(first.bfloat16(), second.bfloat16(), *args, **kwargs)
    return first.new_empty(shaped.shape)


def workspace_bytes(func: Any, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    """The blocks that a CPU kernel holds only while it runs."""
    operator, tensors = func.overloadpacket, [arg for arg in args if isinstance(arg, torch.Tensor)]
    if operator in _CONTIGUOUS:
        yield from (_bytes(tensor) for tensor in tensors if not tensor.is_contiguous())
    elif operator is _aten._safe_softmax:
        yield outputs[0].numel()  # which entries are minus infinity
    elif operator in (_aten.mm, _aten.addmm):
        if _EMULATES_BFLOAT16 and outputs[0].dtype == torch.bfloat16:
            yield 4 * outputs[0].numel()
    elif torch.Tag.pointwise in func.tags and outputs and outputs[0].is_floating_point():
        # Operands of another type are converted whole, not as they are read.
        others = (tensor for tensor in tensors if tensor.dtype != outputs[0].dtype and tensor.ndim)
        if operator not in (_aten.where, _aten.masked_fill, _aten.masked_fill_, _aten.clone):
            yield from (tensor.numel() * outputs[0].element_size() for tensor in others)


def adds_in_place(func: Any, args: Sequence[Any]) -> bool:
    """Autograd sums two gradients into the first one's memory, except while it is being watched."""
    if func is not _aten.add.Tensor or torch._C._current_graph_task_id() < 0 or torch.is_grad_enabled():
        return False
    first, second = args[:2]
    return (
        isinstance(second, torch.Tensor)
        and (first.shape, first.dtype) == (second.shape, second.dtype)
        and first._base is None
        and first.untyped_storage().nbytes() == _bytes(first)
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
