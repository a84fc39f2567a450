"""The model that fine-tuning starts from: the checkpoint's weights, and the head of a tagger."""

from contextlib import closing
from typing import Any

import torch

from memfit.errors import InputError, MemfitError
from memfit.models.model import Model
from memfit.models.weights import Weights
from memfit.predict.tasks.heads import has_head
from memfit.runtime.torch.streaming.loading import differing_ties, load_streamed
from memfit.runtime.torch.tracing.configs import first_line
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.program import load
from memfit.runtime.torch.unmap import unmap_weights
from memfit.tokenize.tags import iob2_sources
from memfit.train.finetune.streamed import StreamedParameters


def load_model(source: Model, config: Any, job: TorchJob, streamed: StreamedParameters | None) -> Any:
    folder = source.config_path.parent
    with closing(source.open_weights()) as weights:  # which checks the files, with clear errors
        try:
            if streamed:
                headers = source.tensor_shapes() or {}
                untied = differing_ties(config, job.task, headers, weights)
                model, fresh = load_streamed(config, job.task, headers, weights, untied, streamed.adopt)
            else:
                model, report = load(
                    folder, job, config=config, ignore_mismatched_sizes=True, output_loading_info=True
                )
                fresh = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        except MemfitError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot load {folder}: {first_line(error)}") from None
        if lacking := sorted(name for name in fresh if name.startswith(f"{model.base_model_prefix}.")):
            raise InputError(f"{folder} has no tensor {lacking[0]} of the size that its config.json gives")
        if isinstance(head := getattr(model, "classifier", None), torch.nn.Linear):
            _start_head(head, list(config.id2label.values()), source, weights)
    if not streamed:
        unmap_weights(model, folder)
    source.folder.check_unchanged()
    return model


def _start_head(head: Any, tags: list[str], source: Model, weights: Weights) -> None:
    """A model that was a tagger already keeps what it knew of each tag, wherever that tag stands now."""
    weight, bias = head.weight.detach(), head.bias.detach()
    weight.normal_(0, 0.02)
    bias.zero_()
    if not (rows := head_rows(source)):
        return
    for new, name in ((weight, "classifier.weight"), (bias, "classifier.bias")):
        if weights.stored(name):
            old = torch.from_numpy(weights.read(name, (len(source.labels()), *new.shape[1:])))
            for row, tag in enumerate(tags):
                if tag in rows:
                    new[row] = old[rows[tag]].mean(dim=0)


def head_rows(model: Model) -> dict[str, list[int]]:
    """If the model is a tagger of entities: by IOB2 tag, the rows of its head that stand for that tag."""
    rows = iob2_sources(model.labels())
    return rows if rows and has_head(model, "ner") else {}
