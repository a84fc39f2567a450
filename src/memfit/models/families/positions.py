"""Reads what configs say of rotary positions and of local attention, in transformers 4's keys and in 5's."""

import math

from memfit.errors import InputError
from memfit.models.families.spec import Rotary
from memfit.models.settings import Settings

GLOBAL, LOCAL = "full_attention", "sliding_attention"


def read_rotary(config: Settings, base: float, trained: int, layer_type: str = GLOBAL) -> Rotary | None:
    """`base` is what the older keys say. None for a kind of scaling that the encoder does not have."""
    stated, scaling = (
        each.section(layer_type) if each.values.keys() & {GLOBAL, LOCAL} else each
        for each in map(config.section, ("rope_parameters", "rope_scaling"))
    )
    if config.get("model_type", "") == "modernbert":  # the older key amends its layers' own settings
        stated.values = {"rope_type": "default"} | stated.values | scaling.values
    elif scaling.values:
        stated = scaling
    kind = stated.get("rope_type", stated.get("type", "default"))
    share = stated.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0))
    if kind not in ("default", "dynamic") or share != 1:
        return None
    stretch = stated.get("factor", 1.0) if kind == "dynamic" else 0.0
    return checked_rotary(config, stated.get("rope_theta", base), stretch, trained)


def checked_rotary(config: Settings, base: float, stretch: float, trained: int) -> Rotary:
    if not (0 < base < math.inf and 0 <= stretch < math.inf):
        raise InputError(f"{config.path}: the base and the factor of rotary positions should be above zero")
    return Rotary(base, stretch, trained)


def read_layer_types(config: Settings, layers: int) -> list[str] | None:
    """GLOBAL or LOCAL for each layer; None if the config does not list them."""
    listed = config.optional("layer_types", list)
    if listed is not None and (len(listed) != layers or any(kind not in (GLOBAL, LOCAL) for kind in listed)):
        raise InputError(f"{config.path}: layer_types should give {GLOBAL} or {LOCAL} for {layers} layers")
    return listed
