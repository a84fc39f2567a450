"""Saves a model's weights again, in the ways in which published checkpoints differ from their configs."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def resave(source, folder, *changes, shards=1):
    """Each change takes the tensors by name, and gives those to add or replace. The config stays as it is."""
    folder.mkdir()
    for path in Path(source).iterdir():
        if path.is_file() and "safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    tensors = load_file(Path(source, "model.safetensors"))
    for change in changes:
        tensors |= change(tensors)
    files = [f"model-{at}.safetensors" for at in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[at * shards // len(tensors)] for at, name in enumerate(sorted(tensors))}
    for file in files:
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def untied(table, *names):
    return lambda tensors: {name: tensors[table].roll(at, 0) for at, name in enumerate(names, 1)}


def duplicated(table, *names):
    return lambda tensors: {name: tensors[table].clone() for name in names}


def stored_as(dtype, *, dimensions=(1, 2)):
    return lambda tensors: {
        name: values.to(getattr(torch, dtype))
        for name, values in tensors.items()
        if values.is_floating_point() and values.ndim in dimensions
    }


def unused(elements):
    """Beside every matrix, as old checkpoints of GPT-2 have a mask in every layer."""
    return lambda tensors: {
        f"{name}_mask": torch.ones(elements) for name in tensors if tensors[name].ndim == 2
    }
