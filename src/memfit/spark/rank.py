"""The child process in which a barrier task trains. Its receipt and its refusal are for the whole task."""

import importlib
import json
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from memfit.errors import DoesNotFit, MemfitError
from memfit.job.atomic import write_atomically
from memfit.job.children import Json, answer_parent, die_with, error_as_json
from memfit.job.extras import require_extra
from memfit.memory.allocator import settle_process
from memfit.memory.footprint import Footprint
from memfit.memory.plan import Plan
from memfit.spark.room import OUT_OF_ADDRESSES, Room, address_limit
from memfit.spark.shares import Executors

_SIZES = (
    "safe_limit_bytes",
    "budget_bytes",
    "smallest_budget_bytes",
    "planned_peak_bytes",
    "measured_peak_bytes",
)
_POLL_SECONDS = 0.01


def _train(flags: Json, place: Json, executors: Json, folder: str, worker: int, worker_bytes: int) -> Json:
    die_with(worker)
    from memfit.train.distributed.process_group import Ranks
    from memfit.train.job import run_train
    from memfit.train.options import TrainOptions

    # They are imported first since the room depends on the address space that they take.
    if flags["method"] != "frozen" or place["size"] > 1:
        require_extra(
            "torch", "training in several tasks" if place["size"] > 1 else f"--method {flags['method']}"
        )
        part = "distributed.gloo" if flags["method"] == "frozen" else "finetune.method"
        importlib.import_module(f"memfit.train.{part}")
    threads = flags["threads"] + (place["size"] > 1)  # one more stands for the stacks of gloo's
    room = Room(flags["budget"], Executors(**executors), threads, worker_bytes)
    saved = Path(folder, "receipt.json")
    own = {"budget": max(1, room.budget.limit_bytes - worker_bytes), "receipt": saved}
    ranks = Ranks(**place, meet=partial(_meet, Path(folder)), own_inputs=True)
    outcome: Json = {}
    try:
        run_train(TrainOptions.parse(flags | own), whole_process=True, ranks=ranks)
    except MemfitError as error:
        outcome = error_as_json(error)
    with suppress(FileNotFoundError):  # only the first rank writes one
        receipt = outcome["receipt"] = _with_worker(json.loads(saved.read_bytes()), worker_bytes)
        receipt["budget_bytes"] = min(receipt["budget_bytes"], room.budget.limit_bytes)
        if "smallest_budget_bytes" in outcome:
            outcome |= _refusal(receipt, room)
    return {"outcome": outcome}


def _with_worker(receipt: Json, worker_bytes: int) -> Json:
    plan = receipt["plan"]
    for sizes in (receipt, *plan.get("shares", ())):
        sizes |= {name: sizes[name] + worker_bytes for name in _SIZES if name in sizes}
    plan["parts_bytes"] = plan.get("parts_bytes", {}) | {"Spark's Python worker": worker_bytes}
    return receipt


def _refusal(receipt: Json, room: Room) -> Json:
    footprint = Footprint(receipt["plan"]["parts_bytes"])
    try:
        Plan(None, footprint, receipt["budget_bytes"], receipt["smallest_budget_bytes"]).require_fit(
            "each task"
        )
    except DoesNotFit as error:
        return error_as_json(room.advised(error))
    return {}  # it is a GPU's memory that is short


def _meet(folder: Path, message: str) -> list[str]:
    """The task passes it on, and ends this process if the others fail."""
    write_atomically(folder / "asked", message.encode())
    while not (folder / "answered").exists():
        time.sleep(_POLL_SECONDS)
    said: list[str] = json.loads((folder / "answered").read_bytes())
    return said


def _explained(**request: object) -> Json:
    try:
        return _train(**request)  # type: ignore[arg-type]
    except (ImportError, MemoryError, OSError) as error:
        if address_limit() and (isinstance(error, MemoryError) or "map" in str(error)):
            raise MemfitError(OUT_OF_ADDRESSES) from None
        raise


if __name__ == "__main__":
    settle_process()
    answer_parent(_explained)
