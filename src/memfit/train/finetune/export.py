"""The files of a fine-tuned model, which `transformers` loads too."""

import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from memfit.models.adapter import PACKED_BASE
from memfit.models.folder import TOKENIZER_FILES
from memfit.models.model import Model
from memfit.models.weights import Weights
from memfit.predict.tasks.task import Task
from memfit.runtime.torch.runner import cpu_kernels, quiet_transformers
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train.finetune import lora
from memfit.train.finetune.loading import load_model, read_in_place
from memfit.train.finetune.lora_layers import LoraLayers
from memfit.train.method import copy_files, link_file
from memfit.train.options import ADAPTER

_NO_PREFIX_SPACE = re.compile(rb'("pre_tokenizer"\s*:\s*\{[^{}]*"add_prefix_space"\s*:\s*)false')


def export_settings(task: Task, config: Any, folder: Path) -> None:
    copy_files(map(task.model.find, TOKENIZER_FILES), folder)
    config.dtype = "float32"
    config.save_pretrained(folder)  # over the encoder's config.json, which came with the tokenizer
    settings = task.tokenizer_files.config.values | {"model_max_length": task.max_length}
    if task.name == "ner" and task.tokenizer.takes_prefix_space:  # a text's first word must get its space too
        settings["add_prefix_space"] = True
        # A tokenizer with no class of its own, such as ModernBERT's, follows only its file.
        if (whole := folder / "tokenizer.json").exists():
            whole.write_bytes(_NO_PREFIX_SPACE.sub(rb"\1true", whole.read_bytes(), count=1))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def export_adapter(
    task: Task,
    config: Any,
    job: TorchJob,
    layers: LoraLayers,
    streams: bool,
    trained: Path,
    folder: Path,
    original: str | None,
) -> None:
    """The merged model, and in a subfolder the adapter alone, with the labels and the tokenizer.

    `original` is where the task's model was copied from.
    """
    source, job = task.model, replace(job, device="cpu")
    with closing(source.open_weights()) as weights, quiet_transformers(), cpu_kernels(1):
        model, fresh = load_model(source, weights, config, job, read_in_place if streams else None)
        lora.hold_whole(model, layers.whole)
        adapter = lora.Adapter(model, layers, fresh)
        adapter.start(torch.Generator(), weights)
        with closing(Weights([trained])) as saved:
            for name, values in adapter.state_dict().items():
                saved.require(name, tuple(values.shape))
                saved.read_into(name, values.numpy())
        adapter.save_merged(model, folder / "model.safetensors")
    export_settings(task, config, place := folder / ADAPTER)
    link_file(trained, place / lora.WEIGHTS)
    settings = adapter.peft_config(job.task, *_base_of(source, original))
    if job.task == "qa":  # with that task_type, PEFT would drop the token types that this was trained with
        named = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
        settings |= {"task_type": None, "auto_mapping": named}
    (place / lora.CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _base_of(source: Model, original: str | None) -> tuple[str, str | None]:
    """The name and the revision of the model that an adapter trained from `source` belongs on."""
    holder = source.folder.base or source.folder
    folder = holder.root if source.folder.base else source.config_path.parent
    # PEFT has no key for a base's subfolder, so such a base is named by its place in the cache.
    if holder.hub and folder == holder.hub.snapshot:
        return holder.name, holder.hub.snapshot.name
    if folder == source.folder.root / PACKED_BASE:  # a copy, which came along with the adapter
        return source.folder.settings(lora.CONFIG).get("base_model_name_or_path", ""), None
    if original and holder is source.folder:
        return "/".join([original, *folder.absolute().relative_to(holder.path).parts]), None
    return str(folder.absolute()), None
