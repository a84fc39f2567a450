"""A model's folder in a bucket, such as one that `memfit train` wrote there. It is used from a local copy."""

import re
from pathlib import Path
from typing import Final

from memfit.job.cloud.urls import parse_url
from memfit.tables.storage.folder_copy import FolderCopy
from memfit.tables.storage.snapshots import store_of

# Not a trainer's checkpoints and optimizer, nor the exports for other engines that often lie beside a model.
_READ: Final = re.compile(
    r"(?!(?:.*/)?(?:\.|checkpoint-[0-9]+/|onnx/|openvino/))"
    r".*(?:\.(?:json|safetensors|txt|model|md)|_model(?:-[0-9]+-of-[0-9]+)?\.bin)"
)


def copy_model(url: str | Path) -> FolderCopy:
    return FolderCopy(parse_url(url), lambda name: bool(_READ.fullmatch(name)), "a model's folder")


def is_one_object(name: str | Path) -> bool:
    """An empty one may only mark a folder."""
    url = parse_url(name)
    return bool(url.key and (found := store_of(url).head(url.key)) and found.size)


def copy_file(name: str | Path) -> FolderCopy:
    """The copy's folder has that object alone."""
    url = parse_url(name)
    return FolderCopy(url.parent, lambda other: other == url.name, f"a folder with {url.name}", url.name)
