"""The model that fine-tuning starts from: the checkpoint's weights, and the task's head."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from memfit.errors import InputError, MemfitError
from memfit.models.model import Model
from memfit.models.weights import Weights
from memfit.runtime.torch.streaming.loading import differing_ties, load_streamed
from memfit.runtime.torch.streaming.sources import FileTensor, PieceBuffer
from memfit.runtime.torch.streaming.tensor import stored_parameter
from memfit.runtime.torch.tracing.configs import first_line
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.program import load
from memfit.runtime.torch.unmap import unmap_weights

_SPREAD = 0.02  # of a new matrix's values


def read_in_place(source: FileTensor, buffer: PieceBuffer) -> Any:
    """An `adopt` for weights that are not trained."""
    return stored_parameter(source.shape, source)


def load_model(
    source: Model, weights: Weights, config: Any, job: TorchJob, adopt: Callable[..., Any] | None
) -> tuple[Any, set[str]]:
    """The model, and the tensors that the checkpoint lacks. With `adopt` it is streamed."""
    folder = source.config_path.parent
    try:
        if adopt:
            headers = source.tensor_shapes() or {}
            untied = differing_ties(config, job.task, headers, weights)
            model, fresh = load_streamed(config, job.task, headers, weights, untied, adopt)
        else:
            model, report = load(
                folder, job, config=config, ignore_mismatched_sizes=True, output_loading_info=True
            )
            fresh = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    except MemfitError:
        raise
    except Exception as error:
        raise InputError(f"transformers cannot load {folder}: {first_line(error)}") from None
    body = f"{model.base_model_prefix}."  # its pooler belongs to a classifier's head
    if lacking := sorted(
        name for name in fresh if name.startswith(body) and not name.startswith(f"{body}pooler")
    ):
        raise InputError(f"{folder} has no tensor {lacking[0]} of the size that its config.json gives")
    if not adopt:
        unmap_weights(model, folder)
    source.folder.check_unchanged()
    return model, set(fresh)


def start_head(
    model: Any, fresh: set[str], old_rows: Mapping[str, list[int]], weights: Weights, chance: torch.Generator
) -> None:
    """From `chance` alone, since loading draws other numbers when the model is streamed.

    A model that had this task's head keeps what it knew of each output, wherever that output stands now.
    """
    outputs, body = list(model.config.id2label.values()), set(map(id, model.base_model.modules()))
    layers = [(name, one) for name, one in model.named_modules() if type(one) is torch.nn.Linear]
    last = [name for name, one in layers if id(one) not in body and one.out_features == len(outputs)][-1:]
    for name, layer in layers:
        if f"{name}.weight" in fresh or name in last:
            layer.weight.detach().normal_(0, _SPREAD, generator=chance)
            if layer.bias is not None:
                layer.bias.detach().zero_()
    for name in last if old_rows else ():
        for full_name, new in model.get_submodule(name).named_parameters(name):
            if stored := weights.stored(full_name):
                old = torch.from_numpy(weights.read(full_name, (stored.shape[0], *new.shape[1:])))
                _keep_rows(new.detach(), old, [old_rows.get(output) for output in outputs])


def _keep_rows(new: torch.Tensor, old: torch.Tensor, sources: list[list[int] | None]) -> None:
    for row, rows in enumerate(sources):
        if rows:
            new[row] = old[rows].mean(dim=0)
