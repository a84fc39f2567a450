"""LoRA: each of some matrices stays as it is, and the product of two thin ones is trained beside it.

PEFT loads what this saves. It is not imported, since it would count against the budget.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from memfit.job.atomic import replacing
from memfit.models.saving import header
from memfit.models.weights import Weights
from memfit.runtime.torch.streaming.loading import place
from memfit.runtime.torch.streaming.tensor import StoredTensor
from memfit.train.finetune.lora_layers import LoraLayers

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PEFT_PREFIX = "base_model.model."
_PEFT_TASKS = {"ner": "TOKEN_CLS", "classify": "SEQ_CLS", "qa": "QUESTION_ANS"}
_PIECE_FLOATS = 1 << 20
_SLOPE = math.sqrt(5)  # with which torch starts a linear layer


class _Factors:
    """Of one layer, whose weights are read with an earlier adapter's product in them if `goes_on`."""

    def __init__(self, layer: Any, rank: int, scale: float, goes_on: bool) -> None:
        outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        self.scale, shapes = scale, ((rank, inputs), (outputs, rank))
        self.down, self.up = (torch.nn.Parameter(torch.zeros(shape)) for shape in shapes)
        self.first = [torch.zeros(shape) for shape in shapes if goes_on]

    def change(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product the weights lack."""
        if not self.first:
            return self.down, self.up
        return torch.cat((self.down, self.first[0])), self.scale * torch.cat((self.up, -self.first[1]), dim=1)


class Adapter(torch.nn.Module):
    """Holds all of a model that is trained: the thin matrices, the head, and what the checkpoint lacked.

    Making one freezes the rest of the model, and has its layers add the products.
    """

    def __init__(self, model: Any, layers: LoraLayers, fresh: Collection[str]) -> None:
        super().__init__()
        self._pairs, self._stored = dict[str, _Factors](), layers.stored
        self._layers = {name: model.get_submodule(name) for name in layers.sizes}
        body, fresh = set(map(id, model.base_model.parameters())), {*fresh, *layers.whole}
        self._whole = {
            name: one for name, one in model.named_parameters() if id(one) not in body or name in fresh
        }
        for name, values in model.named_parameters():
            if values.requires_grad != (name in self._whole):
                values.requires_grad_(name in self._whole)
        for name, layer in self._layers.items():
            self._pairs[name] = pair = _Factors(layer, *layers.sizes[name], name in layers.stored)
            layer.register_forward_hook(partial(_add_product, pair))
        self.trained = torch.nn.ParameterList(self._by_peft_name().values())

    def start(self, chance: torch.Generator, weights: Weights) -> None:
        """From the earlier adapter's factors; or as PEFT does, with a product of zero."""
        for name, pair in self._pairs.items():
            if name not in self._stored:
                drawn = torch.nn.init.kaiming_uniform_(torch.empty(pair.down.shape), _SLOPE, generator=chance)
                pair.down.detach().copy_(drawn)
                continue
            stored = weights.stored(self._stored[name])
            assert stored and stored.change
            saved = stored.change.right, stored.change.left
            if isinstance(self._layers[name], Conv1D):
                saved = stored.change.left.transposed(), stored.change.right.transposed()
            for factor, trained, first in zip(saved, (pair.down, pair.up), pair.first, strict=True):
                factor.read_floats(values := np.empty(factor.shape, np.float32))
                trained.detach().copy_(first.copy_(torch.from_numpy(values)))

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return {name: values.detach() for name, values in self._by_peft_name().items()}

    def get_input_embeddings(self) -> None:
        """No table of words is trained."""

    def peft_config(self, task: str, base: str, revision: str | None) -> dict[str, Any]:
        ranks = {name: len(pair.down) for name, pair in self._pairs.items()}
        alphas = {name: round(pair.scale * ranks[name], 9) for name, pair in self._pairs.items()}
        alphas = {name: alpha if alpha % 1 else int(alpha) for name, alpha in alphas.items()}
        rank, alpha = mode(ranks.values()), mode(alphas.values())
        return {
            "peft_type": "LORA",
            "task_type": _PEFT_TASKS[task],
            "base_model_name_or_path": base,
            "revision": revision,
            "r": rank,
            "lora_alpha": alpha,
            "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
            "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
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
                pair = pairs[id(layer)].change() if part == "weight" and id(layer) in pairs else None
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
            for letter, values in zip("AB", (pair.down, pair.up), strict=True)
        }
        return {_PEFT_PREFIX + name: values for name, values in (named | self._whole).items()}


def hold_whole(model: Any, names: Collection[str]) -> None:
    """Bring these parameters into memory, where they can be trained."""
    for name in names:
        if isinstance(stored := model.get_parameter(name), StoredTensor):
            values = torch.empty(stored.shape)
            for span, piece in stored.source.pieces():
                values[span] = piece
            place(model, [name], torch.nn.Parameter(values))


def _add_product(factors: _Factors, layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    down, up = factors.change()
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
