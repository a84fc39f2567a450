"""What a child of the fork server does with a model: size it, fetch it, or load it and fork its workers."""

from dataclasses import replace
from pathlib import Path

from memfit.errors import InputError
from memfit.forecast.models.choice import is_forecaster
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB
from memfit.models.folder import ModelFolder
from memfit.serve.options import ServedModelOptions
from memfit.serve.server.profile import PoolWay, Profile
from memfit.serve.server.wire import Channel, Message
from memfit.serve.worker.forecasts import ServedForecaster
from memfit.serve.worker.forking import fork_on_request
from memfit.serve.worker.texts import ServedTask
from memfit.serve.worker.worker import Served

# The inherited pages that a child writes to, mostly by counting references: a fixed part, and a share of
# what torch's imports add. `private_bytes` in /pools shows a worker's.
_FORK_BYTES, _FORK_SHARE = 6 * MIB, 0.2


def play(inherited: dict[str, int], channel: Channel, request: Message) -> None:
    """`inherited` has the fork server's sizes."""
    options = ServedModelOptions.parse(request["options"])
    if request["role"] == "describe":
        channel.send(_describe(options, request, inherited))
    elif request["role"] == "compare":
        channel.send({"same": _is_as_planned(options, request)})
    elif request["role"] == "fetch":
        served = _open(options, request)
        served.folder.fetch_weights(served.weight_files, show_progress=request["show_progress"])
        channel.send({"checksums": served.folder.checksums()})
    else:
        # CUDA does not survive a fork, so there each worker loads the model for itself.
        shared = _open(options, request) if options.device == "cpu" else None
        channel.send({})
        fork_on_request(
            channel, lambda own, worker: (shared or _open(options, request)).work(own, worker["helpers"])
        )


def _folder(options: ServedModelOptions) -> ModelFolder:
    return ModelFolder(options.model, options.revision, subfolder=options.subfolder)


def _commit(folder: ModelFolder) -> str | None:
    return folder.hub.snapshot.name if folder.hub else None


def _real_folder(options: ServedModelOptions) -> str | None:
    given = Path(options.model).expanduser()
    return str(given.resolve()) if given.is_dir() else None


def _is_as_planned(options: ServedModelOptions, request: Message) -> bool:
    folder = _folder(options)
    if [_commit(folder), _real_folder(options)] != request["planned"]:
        return False
    try:
        folder.require(request["checksums"])
    except InputError:
        return False
    return True


def _open(options: ServedModelOptions, request: Message) -> Served:
    """It is loaded too, if the request names a way to hold it."""
    folder = _folder(options)
    # Before anything is imported or loaded for it: another model would not fit the plan.
    folder.require(request.get("checksums") or {})
    is_text = options.task != "forecast" and not is_forecaster(folder)
    served = (
        ServedTask(folder, options, request["max_row_bytes"])
        if is_text
        else ServedForecaster(folder, options, request["max_row_bytes"])
    )
    if "way" in request:
        served.load(request["way"])
        folder.check_unchanged()
    return served


def _describe(options: ServedModelOptions, request: Message, inherited: dict[str, int]) -> Message:
    real_folder, served = _real_folder(options), _open(options, request)
    folder, found, device_free_bytes = served.folder, served.profile(), None
    if found.device != "cpu":
        from memfit.runtime.torch.runner import check_device

        device_free_bytes = check_device(found.device)
    added = {field: max(0, process_bytes(field) - size) for field, size in inherited.items()}
    profile = replace(
        found,
        ways=tuple(_with_processes(way, found, request["max_row_bytes"], added) for way in found.ways),
        commit=_commit(folder),
        folder=real_folder,
        download_bytes=folder.download_bytes(served.weight_files),
        in_memory_bytes=sum(folder.download_in_memory(served.weight_files).values()),
        device_free_bytes=device_free_bytes,
        checksums=None if request["dry_run"] else folder.checksums(),
    )
    return {"profile": profile, "fork_server_bytes": inherited["VmRSS"]}


def _with_processes(way: PoolWay, found: Profile, max_row_bytes: int, added: dict[str, int]) -> PoolWay:
    shared = way.shared_bytes + added["RssAnon"] + added["RssFile"] + _FORK_BYTES
    # A reply is held twice by its worker and three times by the server, and a batch twice by each.
    messages = 5 * found.largest_reply_bytes(max_row_bytes) + 4 * max_row_bytes
    worker = way.worker_bytes + messages + _FORK_BYTES + int(_FORK_SHARE * added["RssAnon"])
    if way.device_bytes:  # each worker loads the model for itself
        worker += shared + way.loading_bytes
        return replace(way, shared_bytes=_FORK_BYTES, loading_bytes=0, worker_bytes=worker)
    return replace(way, shared_bytes=shared, worker_bytes=worker)
