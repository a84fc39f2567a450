"""The files that hold weights: their names, and the tensors in one of either format."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from memfit.models.safetensors import Entry, TensorShape, read_header

# In the order that `transformers` looks for them. Each may be in shards, which NAME.index.json lists.
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHTS_INDEX, PICKLED_INDEX = (f"{name}.index.json" for name in WEIGHTS_FILES)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def is_weights(name: object) -> bool:
    return str(name).endswith((".safetensors", ".bin"))


def is_pickled(name: object) -> bool:
    return str(name).endswith(".bin")


def is_needed_pickle(path: Path) -> bool:
    """Whether it is a model's or an adapter's weights, with no safetensors to take their place."""
    if path.name == ADAPTER_FILES[1]:
        return not path.with_name(ADAPTER_FILES[0]).is_file()
    return path.match("pytorch_model*.bin") and not _has_safetensors(path.parent)


def _has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS_FILES[0]).is_file() or (folder / WEIGHTS_INDEX).is_file()


def is_plain_folder(folder: Path) -> bool:
    """Whether it has safetensors, and no adapter to merge with them."""
    return _has_safetensors(folder) and not (folder / ADAPTER_CONFIG).exists()


def modern_name(name: str) -> str:
    """Checkpoints that came from TensorFlow call a layer norm's tensors gamma and beta."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def read_entries(descriptor: int, name: str) -> dict[str, Entry]:
    """The tensors of an open file, whose `name` tells its format."""
    if not is_pickled(name):
        return read_header(descriptor, name)
    from memfit.models.torch_file import read_index  # only these models pay for its imports

    return read_index(descriptor, name)


def shapes_of(entries: Mapping[str, Entry], file: str) -> dict[str, TensorShape]:
    uses = Counter(entries.values())
    first = {entry: name for name, entry in reversed(list(entries.items())) if uses[entry] > 1}
    return {
        name: TensorShape(one.dtype, one.shape, file, first.get(one, "")) for name, one in entries.items()
    }
