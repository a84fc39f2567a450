"""What a child of the fork server does with a model: size it, fetch it, or load it and fork its workers."""

from dataclasses import asdict, replace
from functools import partial

from memfit.forecast.models.choice import is_forecaster
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB
from memfit.models.folder import ModelFolder
from memfit.serve.server.profile import PoolWay, Profile
from memfit.serve.server.wire import Channel, Header
from memfit.serve.worker.forecasts import ServedForecaster
from memfit.serve.worker.forking import Role, fork_on_request
from memfit.serve.worker.served import Holding, Served
from memfit.serve.worker.texts import ServedTask

# The inherited pages that a child writes to, mostly by counting references: a fixed part, and a share of
# what torch's imports add. `private_bytes` in /pools shows a worker's.
_FORK_BYTES, _FORK_SHARE = 6 * MIB, 0.2


def _planned_folder(request: Header) -> ModelFolder:
    """Checked before anything is imported or loaded for it: another model would not fit the plan."""
    folder = ModelFolder(request["options"]["model"], request["options"]["revision"])
    folder.require(request.get("checksums") or {})
    return folder


def _open(request: Header, folder: ModelFolder) -> Served:
    options = request["options"]
    if options["task"] == "forecast" or is_forecaster(folder):
        return ServedForecaster(folder, options)
    return ServedTask(options, request["max_row_bytes"])


def describe(channel: Channel, request: Header) -> None:
    served = _open(request, _planned_folder(request))
    folder, found = served.folder, served.profile()
    device_free_bytes = _device_free_bytes(request["options"]["device"])
    added = {field: max(0, process_bytes(field) - size) for field, size in request["inherited"].items()}
    found = replace(
        found,
        ways=tuple(_way(holding, found, request["max_row_bytes"], added) for holding in served.holdings()),
        commit=folder.hub.snapshot.name if folder.hub else None,
        download_bytes=folder.download_bytes(served.weight_files),
        device_free_bytes=device_free_bytes,
        checksums=None if request["dry_run"] else folder.checksums(),
    )
    sizes = {
        "fork_server_bytes": request["inherited"]["VmRSS"],
        "download_in_memory_bytes": sum(folder.download_in_memory(served.weight_files).values()),
    }
    channel.send({"profile": asdict(found), **sizes})


def _device_free_bytes(device: str) -> int | None:
    if device == "cpu":
        return None
    from memfit.runtime.torch.runner import check_device

    return check_device(device)


def _way(holding: Holding, found: Profile, max_row_bytes: int, added: dict[str, int]) -> PoolWay:
    shared, loading = (
        holding.shared_bytes + added["RssAnon"] + added["RssFile"] + _FORK_BYTES,
        holding.loading_bytes,
    )
    # A reply is held twice by its worker and three times by the server, and a batch twice by each.
    messages = 5 * found.largest_reply_bytes(max_row_bytes) + 4 * max_row_bytes
    worker = holding.worker_bytes + messages + _FORK_BYTES + int(_FORK_SHARE * added["RssAnon"])
    if holding.device_bytes:  # CUDA does not survive a fork, so each worker loads the model for itself
        shared, loading, worker = _FORK_BYTES, 0, shared + loading + worker
    return PoolWay(
        holding.weights, shared, loading, worker, holding.device_bytes, holding.batch_tokens, holding.speed
    )


def fetch(channel: Channel, request: Header) -> None:
    served = _open(request, _planned_folder(request))
    served.folder.fetch_weights(served.weight_files, show_progress=request["show_progress"])
    channel.send({"checksums": served.folder.checksums()})


def load(channel: Channel, request: Header) -> None:
    role = _loaded(request) if request["options"]["device"] == "cpu" else partial(_load_alone, request)
    channel.send({})
    fork_on_request(channel, role)


def _load_alone(request: Header, channel: Channel, header: Header) -> None:
    _loaded(request)(channel, header)


def _loaded(request: Header) -> Role:
    folder = _planned_folder(request)
    worker = _open(request, folder).load(request["way"])
    folder.check_unchanged()
    return partial(worker.work, folder)


ROLES: dict[str, Role] = {"describe": describe, "fetch": fetch, "load": load}
