"""Recomputing a long input's layers in the backward pass, and within a layer its attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

_SCORES_AT_ONCE = 1 << 19


def enable_checkpointing(model: Any, on_cuda: bool) -> None:
    """CUDA's fused kernels do attention's dropout themselves, and keep no scores."""
    contexts = {} if on_cuda else {"context_fn": lambda: (_ByHeads(), _ByHeads())}
    model.gradient_checkpointing_enable({"use_reentrant": False, **contexts})
    model.disable_input_require_grads()  # which only the reentrant kind needs


class _ByHeads(TorchFunctionMode):
    """With dropout the CPU holds all of a layer's scores five times over. This takes a few heads at once."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = func is functional.scaled_dot_product_attention and len(args) == 3
        if not (is_attention and kwargs.get("dropout_p") and args[0].ndim == 4) or kwargs.get("enable_gqa"):
            return func(*args, **kwargs)
        (rows, heads, queries, _), mask = args[0].shape, kwargs.get("attn_mask")
        count = max(1, _SCORES_AT_ONCE // (rows * queries * args[1].shape[2]))
        parts = []
        for own in (slice(first, first + count) for first in range(0, heads, count)):
            by_head = {"attn_mask": mask[..., own, :, :]} if _has_heads(mask) else {}
            tensors = (one[:, own] if _has_heads(one) else one for one in args)
            parts.append(checkpoint(func, *tensors, use_reentrant=False, **kwargs | by_head))
        return torch.cat(parts, dim=1)


def _has_heads(tensor: Any) -> bool:
    return tensor is not None and tensor.ndim > 2 and tensor.shape[-3] > 1
