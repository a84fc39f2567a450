"""LoRA: each of some matrices stays as it is, and the product of two thin ones is trained beside it.

PEFT loads what this saves. It is not imported, since it would count against the budget.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from memfit.errors import InputError
from memfit.job.atomic import replacing
from memfit.models.saving import header
from memfit.runtime.torch.streaming.tensor import StoredTensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# What models call attention's queries and values, and the layers that give those together with the keys.
_TARGETS = {"q", "v", "query", "value", "q_lin", "v_lin", "q_proj", "v_proj", "query_proj", "value_proj"}
_TARGETS |= {"Wqkv", "c_attn", "qkv_proj", "query_key_value", "in_proj"}
_PEFT_PREFIX = "base_model.model."
_PEFT_TASKS = {"ner": "TOKEN_CLS", "classify": "SEQ_CLS", "qa": "QUESTION_ANS"}
_PIECE_FLOATS = 1 << 20


class Adapter(torch.nn.Module):
    """Holds all of a model that is trained: the thin matrices, the head, and what the checkpoint lacked.

    Making one freezes the rest of the model, and has its layers add the products.
    """

    def __init__(self, model: Any, rank: int, fresh: Collection[str]) -> None:
        super().__init__()
        self._rank, self._pairs, self._layers = rank, dict[str, tuple[Any, Any]](), _targets(model)
        body = set(map(id, model.base_model.parameters()))
        self._whole = {
            name: one for name, one in model.named_parameters() if id(one) not in body or name in fresh
        }
        for name, values in model.named_parameters():
            if values.requires_grad != (name in self._whole):
                values.requires_grad_(name in self._whole)
        for name, layer in self._layers.items():
            outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
            pair = (
                torch.nn.Parameter(torch.zeros(rank, inputs)),
                torch.nn.Parameter(torch.zeros(outputs, rank)),
            )
            self._pairs[name] = pair
            layer.register_forward_hook(partial(_add_product, *pair))
        self.trained = torch.nn.ParameterList(self._by_peft_name().values())

    def start(self, chance: torch.Generator) -> None:
        """As PEFT does: the product starts at zero."""
        for down, _ in self._pairs.values():
            down.detach().copy_(
                torch.nn.init.kaiming_uniform_(torch.empty(down.shape), math.sqrt(5), generator=chance)
            )

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return {name: values.detach() for name, values in self._by_peft_name().items()}

    def get_input_embeddings(self) -> None:
        """No table of words is trained."""

    def peft_config(self, task: str, base: str, revision: str | None) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": _PEFT_TASKS[task],
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self._rank,
            "lora_alpha": self._rank,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in self._layers.values()),
            "target_modules": list(self._pairs),
            "modules_to_save": self._whole_modules(),
            "inference_mode": True,
        }

    def save_merged(self, model: Any, path: Path) -> None:
        """The model with the products added to its matrices, a piece at a time."""
        tensors = {name: one for name, one in model.state_dict().items() if one.is_floating_point()}
        pairs = {id(self._layers[name]): pair for name, pair in self._pairs.items()}
        with replacing(path) as file, torch.no_grad():
            file.write(header({name: ("F32", tuple(tensor.shape)) for name, tensor in tensors.items()}))
            for name, tensor in tensors.items():
                owner, _, part = name.rpartition(".")
                layer = model.get_submodule(owner)
                pair = pairs.get(id(layer)) if part == "weight" else None
                for span, piece in _pieces(tensor):
                    if pair:
                        left, right = (pair[0].T, pair[1].T) if isinstance(layer, Conv1D) else pair[::-1]
                        piece = torch.addmm(piece, left[span], right)
                    file.write(np.ascontiguousarray(piece.numpy(), "<f4").reshape(-1).data)

    def _whole_modules(self) -> list[str]:
        """PEFT takes a name to mean every module whose own name ends so, and so the outermost are given."""
        prefixes = {name.partition(".")[0] for name in self._pairs}
        parts = (name.split(".") for name in self._whole)
        return sorted({".".join(part[: 2 if part[0] in prefixes else 1]) for part in parts})

    def _by_peft_name(self) -> dict[str, Any]:
        named = {
            f"{name}.lora_{letter}.weight": values
            for name, pair in self._pairs.items()
            for letter, values in zip("AB", pair, strict=True)
        }
        return {_PEFT_PREFIX + name: values for name, values in (named | self._whole).items()}


def _targets(model: Any) -> dict[str, Any]:
    body = set(map(id, model.base_model.modules()))
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and id(layer) in body
        and name.rpartition(".")[2] in _TARGETS
    }
    if not layers:
        raise InputError(
            f"a {model.config.model_type} model has no layers of queries and values for LoRA to adapt: "
            "give --method finetune"
        )
    return layers


def _add_product(down: Any, up: Any, layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + functional.linear(functional.linear(inputs[0], down), up)


def _pieces(tensor: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    if isinstance(tensor, StoredTensor):
        yield from tensor.source.pieces()
    elif tensor.ndim != 2:
        yield slice(None), tensor
    else:
        rows = max(1, _PIECE_FLOATS // tensor.shape[1])
        for start in range(0, len(tensor), rows):
            yield slice(start, start + rows), tensor[start : start + rows]
