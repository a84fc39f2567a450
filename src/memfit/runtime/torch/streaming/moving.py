"""Puts a model on its device, though some of its weights are in files."""

from typing import Any

import torch

from memfit.runtime.torch.streaming.tensor import StoredTensor, stored_parameter


def move_model(model: Any, device: str, like: Any = None) -> Any:
    """As `model.to(device)`, which would read the stored weights whole and keep them.

    `like` is the same model on the meta device, if each tensor is to take the type that it has there.
    """
    target = torch.empty(0, device=device).device  # with the GPU's number, as its tensors give it
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    moved: dict[int, torch.Tensor] = {}  # tied tensors stay tied
    for name, tensor in named:
        if id(tensor) not in moved:
            dtype = (tensor if like is None else like.get_parameter_or_buffer(name)).dtype
            moved[id(tensor)] = _moved(tensor, target, dtype)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, moved[id(tensor)])
    return model


def _moved(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    if isinstance(tensor, StoredTensor):
        return stored_parameter(tensor.shape, tensor.source, tensor.sink, device, dtype)
    values = tensor.detach().to(device, dtype)
    return (
        torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values
    )
