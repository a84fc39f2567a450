"""What a child of the nursery does with a model: size it, fetch it, or load it and fork its workers."""

from dataclasses import asdict, replace
from functools import partial

from memfit.backends.forecasters.choice import is_forecaster
from memfit.jobs.serving.forecasts import ServedForecaster
from memfit.jobs.serving.forking import Role, fork_on_request
from memfit.jobs.serving.served import Holding, Served
from memfit.jobs.serving.texts import ServedTask
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB
from memfit.models.folder import ModelFolder
from memfit.serving.profile import Profile, Way
from memfit.serving.wire import Channel, Header

# The inherited pages that a child writes to, mostly by counting references: a fixed part, and a share of
# what torch's imports add. `private_bytes` in /pools shows a worker's.
_FORK_BYTES, _FORK_SHARE = 6 * MIB, 0.2


def _open(request: Header) -> Served:
    options = request["options"]
    folder = ModelFolder(options["model"], options["revision"])
    if options["task"] == "forecast" or is_forecaster(folder):
        return ServedForecaster(folder, options)
    return ServedTask(options, request["max_row_bytes"])


def describe(channel: Channel, request: Header) -> None:
    served = _open(request)
    folder, found = served.folder, served.profile()
    device_free_bytes = _device_free_bytes(request["options"]["device"])
    added = {field: max(0, process_bytes(field) - size) for field, size in request["inherited"].items()}
    found = replace(
        found,
        ways=tuple(_way(holding, found, request["max_row_bytes"], added) for holding in served.holdings()),
        commit=folder.hub.snapshot.name if folder.hub else None,
        download_bytes=folder.download_bytes(served.weight_files),
        device_free_bytes=device_free_bytes,
    )
    channel.send({"profile": asdict(found), "nursery_bytes": request["inherited"]["VmRSS"]})


def _device_free_bytes(device: str) -> int | None:
    if device == "cpu":
        return None
    from memfit.backends.transformers.runner import check_device

    return check_device(device)


def _way(holding: Holding, found: Profile, max_row_bytes: int, added: dict[str, int]) -> Way:
    shared, loading = (
        holding.shared_bytes + added["RssAnon"] + added["RssFile"] + _FORK_BYTES,
        holding.loading_bytes,
    )
    # A reply is held twice by its worker and three times by the server, and a batch twice by each.
    messages = 5 * found.largest_reply_bytes(max_row_bytes) + 4 * max_row_bytes
    worker = holding.worker_bytes + messages + _FORK_BYTES + int(_FORK_SHARE * added["RssAnon"])
    if holding.device_bytes:  # CUDA does not survive a fork, so each worker loads the model for itself
        shared, loading, worker = _FORK_BYTES, 0, shared + loading + worker
    return Way(
        holding.weights, shared, loading, worker, holding.device_bytes, holding.batch_tokens, holding.speed
    )


def fetch(channel: Channel, request: Header) -> None:
    served = _open(request)
    served.folder.fetch_weights(served.weight_files, show_progress=request["show_progress"])
    channel.send({})


def load(channel: Channel, request: Header) -> None:
    if request["options"]["device"] == "cpu":
        role: Role = _open(request).load(request["way"]).work
    else:
        role = partial(_load_alone, request)
    channel.send({})
    fork_on_request(channel, role)


def _load_alone(request: Header, channel: Channel, header: Header) -> None:
    _open(request).load(request["way"]).work(channel, header)


ROLES: dict[str, Role] = {"describe": describe, "fetch": fetch, "load": load}
