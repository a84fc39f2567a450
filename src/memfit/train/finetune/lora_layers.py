"""Which layers LoRA adapts: attention's queries and values, or those of the adapter that it goes on from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from memfit.errors import InputError, spelled
from memfit.models.model import Model
from memfit.models.weights import modern_name
from memfit.runtime.torch.tracing.loading import destinations
from memfit.train.options import LORA_RANK

# What models call attention's queries and values, and the layers that give those together with the keys.
_TARGETS = {"q", "v", "query", "value", "q_lin", "v_lin", "q_proj", "v_proj", "query_proj", "value_proj"}
_TARGETS |= {"Wqkv", "c_attn", "qkv_proj", "query_key_value", "in_proj"}


@dataclass(frozen=True)
class LoraLayers:
    """By the names that the task's model gives its layers and parameters."""

    sizes: Mapping[str, tuple[int, float]]  # each one's rank, and the scale of its product
    # Of an earlier adapter: what the checkpoint calls each layer's matrix, and the body's whole tensors.
    stored: Mapping[str, str] = field(default_factory=dict)
    whole: frozenset[str] = frozenset()


def choose_layers(source: Model, empty: Any, rank: int | None, note: Callable[[str], None]) -> LoraLayers:
    """`empty` is the task's model, with no values."""
    body = set(map(id, empty.base_model.modules()))
    layers = [
        name
        for name, layer in empty.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and id(layer) in body
    ]
    if source.folder.is_adapter:
        found = _of_adapter(source, empty, layers)
        ranks = sorted({own for own, _ in found.sizes.values()})
        spelt = " and ".join(map(str, ranks))
        if rank is not None and [rank] != ranks:
            raise InputError(f"{source.name} is an adapter of rank {spelt}: leave {spelled('lora_rank')} out")
        note(f"continuing from the adapter {source.name}, in its {len(found.sizes):,} layers of rank {spelt}")
        return found
    if not (targets := [name for name in layers if name.rpartition(".")[2] in _TARGETS]):
        raise InputError(
            f"a {empty.config.model_type} model has no query and value layers for LoRA to adapt: "
            f"give {spelled('method')} finetune"
        )
    return LoraLayers(dict.fromkeys(targets, (rank or LORA_RANK, 1.0)))


def _of_adapter(source: Model, empty: Any, layers: list[str]) -> LoraLayers:
    """What it changes in the head is simply part of the head, which is trained whole."""

    def refusal(problem: str) -> InputError:
        return InputError(
            f"{source.name} is an adapter {problem}, and LoRA cannot continue from that: give "
            f"{spelled('method')} finetune, or name the merged model"
        )

    source.tensor_names()  # which fetches the files if nothing else tells their shapes
    if not (source.folder.base and (merging := source.folder.merging())):
        raise refusal("with a model's own weights beside it")
    body = set(map(id, empty.base_model.parameters()))
    in_body = {name for name, values in empty.named_parameters() if id(values) in body}
    names = {stored: name for stored, name, _ in destinations(empty, merging.shapes) if name in in_body}
    whole = {names[stored] for stored in merging.replaced if stored in names}
    paired = {names[stored]: stored for stored in merging.pairs if stored in names}
    others = {name for name in whole if ".pooler" not in name} | (
        paired.keys() - {f"{layer}.weight" for layer in layers}
    )
    if others:
        raise refusal(f"that also changes {min(others)}")
    own = {
        layer: paired[name] for layer in layers if (name := f"{layer}.weight") in paired and name not in whole
    }
    if not own:
        raise refusal("that changes none of this model's layers")
    sizes = {
        layer: (merging.pairs[stored].rank, merging.pairs[stored].scale) for layer, stored in own.items()
    }
    return LoraLayers(sizes, {layer: modern_name(stored) for layer, stored in own.items()}, frozenset(whole))
