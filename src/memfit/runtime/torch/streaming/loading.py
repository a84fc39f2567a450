"""Builds a model whose large weights stay in its checkpoint, as `from_pretrained` would have loaded it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from memfit.errors import InputError
from memfit.memory.sizes import KIB
from memfit.models.weights import Weights, modern_name
from memfit.runtime.torch.streaming.sources import CheckpointTensor, PieceBuffer, ReadAhead, piece_floats
from memfit.runtime.torch.streaming.tensor import stored_parameter
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.loading import Headers, destinations
from memfit.runtime.torch.tracing.state import DTYPES, FLOATS, merge_with_torch, read_tensor

_HELD_BYTES = 32 * KIB  # a matrix up to this size is not worth a read, and neither is any vector


@dataclass(frozen=True)
class Slot:
    """One tensor of a model on the meta device."""

    empty: Any
    names: list[str]  # several if it is tied
    stored: str | None  # its name in the checkpoint; None if it is made afresh
    is_streamed: bool


def find_slots(model: Any, headers: Headers | None, holds_head: bool = False) -> list[Slot] | None:
    """Every parameter and buffer. None if transformers would convert some tensor as it loaded it.

    With no headers, every tensor is taken to be stored, unless this kind of model is ever converted.
    """
    if headers is None:
        if any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(model)):
            return None
        places = {name: name for name in model.state_dict()}
    else:
        found = destinations(model, headers)
        uses = Counter(stored for stored, _, _ in found)
        if any(rearranged or uses[stored] > 1 for stored, _, rearranged in found):
            return None
        places = {name: stored for stored, name, _ in found}
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    names: defaultdict[int, list[str]] = defaultdict(list)
    # Of tied tensors that are all stored, the one that the others are tied to counts.
    for name, tensor in sorted(named, key=lambda pair: pair[0] in model.all_tied_weights_keys):
        names[id(tensor)].append(name)
    slots, offered = [], set(map(id, (model.base_model if holds_head else model).parameters()))
    for key, tensor in {id(tensor): tensor for _, tensor in named}.items():
        stored = next((places[name] for name in names[key] if name in places), None)
        if headers and stored and tuple(headers[stored][1]) != tensor.shape:
            stored = None
        is_large = tensor.ndim > 1 and tensor.nbytes > _HELD_BYTES and tensor.dtype == torch.float32
        slots.append(slot := Slot(tensor, names[key], stored, bool(is_large and stored and key in offered)))
        if headers and stored and headers[stored][0] not in (FLOATS if slot.is_streamed else DTYPES):
            return None
    return slots


def place(model: Any, names: Iterable[str], tensor: torch.Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def load_streamed(
    config: Any,
    task: str,
    headers: Headers,
    weights: Weights,
    untied: Iterable[str],
    adopt: Callable[[CheckpointTensor, PieceBuffer], Any] | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the names of the tensors that the checkpoint lacks, or has in another shape.

    `weights` must stay open, unless `adopt` makes a parameter of its own from each streamed tensor. That is
    for training, where the head stays in memory for its task to set.
    """
    model = build_empty(deepcopy(config), task, "float32", untied)
    if (slots := find_slots(model, headers, holds_head=adopt is not None)) is None:
        raise InputError(
            "the model's files hold tensors that must be converted, so they cannot be streamed: raise the "
            "budget"
        )
    _start_afresh(model, slots)
    buffer = PieceBuffer(piece_floats([slot.empty.shape for slot in slots if slot.is_streamed]))
    ahead = ReadAhead(weights)
    merge_with_torch(weights)
    for slot in slots:
        if slot.stored is None:
            continue
        name, shape = modern_name(slot.stored), slot.empty.shape
        if slot.is_streamed:
            source = CheckpointTensor(weights, name, shape, buffer, ahead)
            made = adopt(source, buffer) if adopt else stored_parameter(shape, source)
        else:
            made = _like(slot.empty, read_tensor(weights, name, slot.empty.dtype))
        place(model, slot.names, made)
    saved, optional = model.state_dict().keys(), model._keys_to_ignore_on_load_missing or ()
    missing = (name for slot in slots if slot.stored is None for name in slot.names if name in saved)
    present = {name for _, name, _ in destinations(model, headers)}
    return model, [
        one for one in missing if one in present or not any(re.search(rule, one) for rule in optional)
    ]


def _start_afresh(model: Any, slots: list[Slot]) -> None:
    """The model's own code fills what no checkpoint holds, such as rotary frequencies, or a new head."""
    for slot in slots:
        if slot.stored is None:
            place(model, slot.names, _like(slot.empty, torch.empty_like(slot.empty, device="cpu")))
        else:
            slot.empty._is_hf_initialized = True
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


def _like(empty: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`from_pretrained` lets every parameter be trained, even one that the model had made constant."""
    is_parameter = isinstance(empty, torch.nn.Parameter)
    return torch.nn.Parameter(values, values.is_floating_point()) if is_parameter else values


def differing_ties(config: Any, task: str, headers: Headers, weights: Weights) -> list[str]:
    """Tensors that the config ties, and that transformers leaves apart because their stored values differ."""
    model = build_empty(deepcopy(config), task, "float32")
    places: Mapping[str, str] = {name: stored for stored, name, _ in destinations(model, headers)}
    return [
        target
        for target, origin in model.all_tied_weights_keys.items()
        if target in places and origin in places
        if not _are_equal(weights, modern_name(places[target]), modern_name(places[origin]))
    ]


def _are_equal(weights: Weights, *names: str) -> bool:
    one, other = map(weights.stored, names)
    if not one or not other or one.shape != other.shape:
        return False
    shape = torch.Size(one.shape)
    cuts = [PieceBuffer(piece_floats([shape])).cut(shape) for _ in names]
    for (span, first), (_, second) in zip(*cuts, strict=True):
        weights.read_into(names[0], first, span.start)
        weights.read_into(names[1], second, span.start)
        if not (first == second).all():
            return False
    return True
