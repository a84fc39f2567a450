"""A loader's place in its data, as plain JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Final

from memfit.errors import InputError
from memfit.loader.options import whole_number
from memfit.loader.source import LoaderData

FORMAT_VERSION: Final = 1


def make_state(source: LoaderData, epoch: int, step: int) -> dict[str, Any]:
    settings = asdict(source.settings)
    del settings["rank"]  # ranks take equal steps, so one rank's state serves them all
    return {
        "format_version": FORMAT_VERSION,
        "epoch": epoch,
        "step": step,
        **settings,
        "columns": sorted(source.store.columns),
        "rows": source.store.rows,
        "checksum": source.checksum,
    }


def read_state(source: LoaderData, state: object) -> tuple[int, int]:
    """The epoch and the step, if they mean the same here as where the state was taken."""
    own = make_state(source, 0, 0)
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if type(version) is int and version != FORMAT_VERSION:
        raise InputError(
            f"the loader state has format version {version}, and this memfit reads {FORMAT_VERSION}: "
            "resume with the memfit that saved it, or start the epoch again with set_epoch"
        )
    if not isinstance(state, Mapping) or own.keys() - state.keys():
        raise InputError("this is not the state of a memfit.Loader: pass what its state_dict() returned")
    differing = [key for key in own if key not in ("epoch", "step") and state[key] != own[key]]
    # The checksum reads the chosen columns, so other columns explain another checksum.
    if "rows" in differing or ("checksum" in differing and "columns" not in differing):
        raise InputError(
            f"the loader state is from other data ({state['rows']} rows) than {source.store.folder} "
            f"({own['rows']} rows): open the folder that it was saved with, or start again with set_epoch"
        )
    if differing := [key for key in differing if key != "checksum"]:
        then, now = (", ".join(f"{key}={each[key]!r}" for key in differing) for each in (state, own))
        raise InputError(
            f"the loader state was saved with {then}, and this loader has {now}: use the same settings, "
            "or start the epoch again with set_epoch"
        )
    epoch = whole_number("the loader state's epoch", state["epoch"], 0)
    return epoch, whole_number("the loader state's step", state["step"], 0, 2**63 - 1)
