"""Checkpoints as `torch.save` writes them, and LoRA adapters as PEFT does."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load

import memfit
from memfit.runtime.runner import Layout
from support.models import TASKS

FORMS = ("zipped", "older", "sharded", "transposed", "one storage")


def save_pickle(state, path, form="zipped"):
    torch.save(state, path, _use_new_zipfile_serialization=form in ("zipped", "transposed"))


def pickled(source, target, form="zipped"):
    """A copy of a folder in which each model.safetensors, whatever its module, has become a pickle."""
    shutil.copytree(source, target)
    for path in list(Path(target).rglob("model.safetensors")):
        state = load(path.read_bytes())
        path.unlink()
        if form == "transposed":  # as in checkpoints that were converted from TensorFlow
            state = {name: one.T.contiguous().T if one.ndim == 2 else one for name, one in state.items()}
        if form == "one storage":  # as DeepSpeed flattens them; with a gap after each value's row too
            whole, start = torch.zeros(2 * sum(one.numel() for one in state.values()) + 1), 1
            for name, one in state.items():
                room = whole[start : start + 2 * one.numel()].view(*one.shape[:-1], -1)
                state[name], start = room[..., : one.shape[-1]].copy_(one), start + 2 * one.numel()
        if form != "sharded":
            save_pickle(state, path.with_name("pytorch_model.bin"), form)
            continue
        files = {name: f"pytorch_model-{1 + at % 2:05}-of-00002.bin" for at, name in enumerate(state)}
        for file, kind in zip(sorted(set(files.values())), ("zipped", "older"), strict=True):
            save_pickle(
                {name: state[name] for name in state if files[name] == file}, path.with_name(file), kind
            )
        path.with_name("pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    return Path(target)


def adapted(base, target, task, loading=None, saving=None, spread=0.1, **lora):
    """Saves an adapter with random values, and gives PEFT's model with it, unmerged."""
    import peft

    kind = {"classify": "SEQ_CLS", "ner": "TOKEN_CLS", "qa": "QUESTION_ANS", "embed": "FEATURE_EXTRACTION"}
    auto_class = getattr(transformers, (TASKS | {"fill-mask": ("AutoModelForMaskedLM",)})[task][0])
    torch.manual_seed(1)
    model = auto_class.from_pretrained(base, dtype=torch.float32, **loading or {})
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": kind.get(task), "r": 3} | lora))
    with torch.no_grad():
        for values in model.parameters():
            if values.requires_grad:
                values.add_(torch.randn_like(values) * spread)
    model.save_pretrained(target, **saving or {})
    return model.eval()


def results(model, rows, resident, **flags):
    """In that layout, on either backend."""
    with (
        patch(
            "memfit.runtime.encoder.backend.EncoderBackend.layouts", lambda *_: [Layout(resident, 2, 1536)]
        ),
        patch(
            "memfit.runtime.torch.backend.TransformersBackend.layouts", lambda *_: [Layout(resident, 1, 1024)]
        ),
        patch("torch.load", side_effect=AssertionError("torch.load was called")),
        memfit.load(model, budget="4GiB", max_length=128, **flags) as predictor,
    ):
        return list(predictor.predict(rows))
