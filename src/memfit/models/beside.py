"""Whether the model in an adapter's own folder is its base, or has the adapter merged into it already.

People save both in one folder, and no file says which model it is. Merged twice, its results would be wrong.
"""

import math
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from memfit.errors import InputError
from memfit.memory.sizes import KIB
from memfit.models.adapter import Merging, SavedAdapter
from memfit.models.checkpoints import modern_name, read_entries, shapes_of
from memfit.models.hub import HubRepository, is_hub_name
from memfit.models.settings import Settings
from memfit.models.stored import FLOAT_TYPES, Floats
from memfit.models.weights import Weights

_SAMPLE_FLOATS = 64 * KIB


def refuse_merged(paths: list[Path]) -> None:
    """`paths` are the folder's `weight_files`, which end with the adapter's two."""
    *model_paths, own_path, config = paths
    adapter = SavedAdapter(Settings(config))
    with own_path.open("rb") as file:
        own = shapes_of(read_entries(file.fileno(), file.name), own_path.name)
    with closing(Weights(model_paths)) as model, closing(Weights(paths)) as both:
        merging = adapter.merging(model.shapes, own)
        is_merged = None
        if named := _named_base(adapter):
            with suppress(InputError), closing(Weights(named)) as base:  # one that does not fit says nothing
                in_base = {pair.a: name for name, pair in adapter.merging(base.shapes, own).pairs.items()}
                names = {name: in_base.get(pair.a, "") for name, pair in merging.pairs.items()}
                is_merged = _has_the_change(model, both, names, base)
        if is_merged is None:
            # Alone, a matrix's own values blur the measure; and a head that was never trained is its base's.
            is_merged = _has_the_head(model, both, merging) and _has_the_change(
                model, both, dict.fromkeys(merging.pairs, "")
            )
    if is_merged:
        raise InputError(
            f"{model_paths[0]} has the adapter beside it merged in already, and is not its base: move "
            f"{config.name} and {own_path.name} to a folder of their own, and name either folder"
        )


def _named_base(adapter: SavedAdapter) -> list[Path]:
    """Its weights, if they are on this machine. The hub is not asked."""
    name = adapter.base_name
    if not name or not ((folder := Path(name).expanduser()).is_dir() or is_hub_name(name)):
        return []
    if not folder.is_dir():
        folder = HubRepository(name, adapter.base_revision or "main").root
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _sample(weights: Weights, name: str, like: tuple[int, ...]) -> Floats:
    """A tensor's first rows. Raises unless its rows are as wide as those of the shape `like`."""
    stored = weights.stored(name := modern_name(name))
    rows = stored.shape[0] if stored and stored.shape else 0
    weights.require(name, (rows, *like[1:]))
    most = max(1, _SAMPLE_FLOATS // max(1, math.prod(like[1:])))
    values = np.zeros((min(like[0], most), *like[1:]), np.float32)
    weights.read_into(name, values[:rows])
    return values


def _has_the_change(
    model: Weights, both: Weights, names: dict[str, str], base: Weights | None = None
) -> bool:
    """Whether the model lies over halfway from its base to the merged one. `names` gives the base's names."""
    along = whole = 0.0
    for name, in_base in names.items():
        shape = both.shapes[name].shape
        if name not in model.shapes or model.shapes[name].shape != shape:
            continue
        values = _sample(model, name, shape)
        change = _sample(both, name, shape) - values
        if base:
            values -= _sample(base, in_base, shape)
        along += float((values * change).sum())
        whole += float((change * change).sum())
    return along > whole / 2 > 0


def _has_the_head(model: Weights, both: Weights, merging: Merging) -> bool:
    """Whether the adapter has whole tensors, and the model has them too, to the rounding of bfloat16."""

    def is_same(name: str) -> bool:
        shape = merging.shapes[name].shape
        if name not in model.shapes or model.shapes[name].shape != shape:
            return False
        return np.allclose(_sample(model, name, shape), _sample(both, name, shape), rtol=2**-7, atol=1e-7)

    whole = [
        name
        for name in merging.replaced.keys() - merging.pairs.keys()
        if merging.shapes[name].shape and merging.shapes[name].dtype in FLOAT_TYPES
    ]
    return bool(whole) and all(map(is_same, whole))
