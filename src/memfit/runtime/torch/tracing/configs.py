"""What `transformers` makes of a model's config: its class, its task and its longest input."""

import copy
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from memfit.errors import InputError, spelled
from memfit.models.adapter_config import AMENDED_KEYS
from memfit.models.settings import Settings
from memfit.runtime.torch.tracing.job import MODEL_CLASSES
from memfit.runtime.torch.tracing.program import model_class


def read_config(source: Path | Settings) -> Any:
    """`source` is a config.json, or a model's `config`, which an adapter may have amended."""
    settings = Settings(source) if isinstance(source, Path) else source
    path = Path(str(settings.path))
    model_type = settings.optional("model_type", str)
    if model_type not in transformers.CONFIG_MAPPING:
        if settings.values.get("auto_map"):
            raise InputError(f"{path}: the model needs its own code (auto_map), which memfit never runs")
        raise InputError(
            f"{path}: transformers {transformers.__version__} does not know the model_type {model_type!r}; "
            "check the file, or upgrade transformers"
        )
    if settings.values.get("quantization_config"):
        raise InputError(f"{path}: quantized models are not supported; name the model that it was made from")
    if re.search(r'_implementation\w*": [^,]*/', json.dumps(settings.values)):
        raise InputError(f"{path}: the model asks for kernels from the hub, which memfit never runs")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        saved = Settings(path).values
        for key in AMENDED_KEYS:
            if (value := settings.values.get(key)) != saved.get(key):
                if key == "id2label":
                    value = dict(enumerate((value or {}).values()))
                    config.label2id = {label: number for number, label in value.items()}
                setattr(config, key, value)
        return config
    except Exception as error:  # each config class checks its fields in its own way
        raise InputError(f"{path}: transformers cannot use this config: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def tasks_of(config: Any) -> dict[str, str]:
    """The tasks that this kind of model can do, each with the name of its class."""
    mappings = {task: model_class(task)._model_mapping._model_mapping for task in MODEL_CLASSES}
    return {task: names[config.model_type] for task, names in mappings.items() if config.model_type in names}


def own_task(config: Any) -> str:
    """The task whose class the model was saved from."""
    saved = config.architectures or ()
    # From the end, since a class that is both a masked and a sequence-to-sequence model is the latter.
    return next((task for task, name in reversed(tasks_of(config).items()) if name in saved), "embed")


def build_empty(config: Any, task: str, dtype: str, untied: Iterable[str] = ()) -> Any:
    """The model with no storage behind its tensors. The `untied` ones are not shared as the config says."""
    if type(config) not in model_class(task)._model_mapping:
        raise InputError(
            f"transformers has no {task} model of the type {config.model_type}: "
            f"{spelled('task')} can be {', '.join(tasks_of(config)) or 'nothing for it'}"
        )
    try:
        with torch.device("meta"):
            model = model_class(task).from_config(
                config, dtype=getattr(torch, dtype), trust_remote_code=False
            )
    except Exception as error:
        raise InputError(
            f"transformers cannot build this {config.model_type} model: {first_line(error)}"
        ) from None
    if model.main_input_name != "input_ids":
        raise InputError(f"a {config.model_type} model reads {model.main_input_name}; only text is supported")
    # from_pretrained keeps some layers in float32, where half precision would overflow.
    exact = {*(model._keep_in_fp32_modules_strict or ())}
    exact |= {*(model._keep_in_fp32_modules or ())} if dtype == "float16" else set()
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in exact:
            module.float()
    for name in untied:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter_or_buffer(name)))
    return model


def longest_input(model: Any) -> int | None:
    """None where positions are relative, and nothing limits the length."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from the one after the padding id.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(positions - module.padding_idx - 1)
    return positions
