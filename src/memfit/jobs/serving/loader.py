"""What a child of the nursery does with a model: size it, fetch it, or load it and fork its workers."""

from dataclasses import asdict, replace
from functools import partial

import orjson

from memfit.backends.backend import Backend
from memfit.jobs.options import check_flags, find_task
from memfit.jobs.pipeline import Pipeline
from memfit.jobs.serving.forking import Role, fork_on_request
from memfit.jobs.serving.worker import work
from memfit.jobs.ways import RUNNING, Way, Ways
from memfit.memory.meter import process_bytes
from memfit.memory.plan import Plan
from memfit.memory.sizes import MIB
from memfit.serving import profile
from memfit.serving.wire import Channel, Header
from memfit.tasks.embed import Embed
from memfit.text.tokenizer import TOKENIZING_BYTES

# Room for twice a batch, whose tokens are only guessed, so that it is seldom split.
_WAVE_TOKENS = 2048
# The inherited pages that a child writes to, mostly by counting references: a fixed part, and a share of
# what torch's imports add. `private_bytes` in /pools shows a worker's.
_FORK_BYTES, _FORK_SHARE = 6 * MIB, 0.2
_RECORD_BYTES = 400  # an entity, on its way to JSON


def _open(request: Header) -> tuple[Ways, dict[str, Way]]:
    """The ways that a server chooses among, by how each holds its weights."""
    task, backend = find_task(check_flags(request["options"]))
    ways = Ways(task, backend, 1, request["max_row_bytes"])
    offered = [way for way in ways.all if way.ordinary_row_bytes == request["max_row_bytes"]]
    if request["options"]["device"] == "cpu":
        offered.sort(key=lambda way: abs(way.layout.wave_tokens - _WAVE_TOKENS))
    chosen: dict[str, Way] = {}
    for way in offered:
        chosen.setdefault(backend.describe(way.layout)["weights"], way)
    return ways, chosen


def describe(channel: Channel, request: Header) -> None:
    ways, offered = _open(request)
    task, model, device = ways.task, ways.task.model, request["options"]["device"]
    labels = model.tagger.labels if model.tagger else [] if task.name in ("embed", "qa") else model.labels()
    found = profile.Profile(
        task=task.name,
        device="cuda:0" if device == "cuda" else device,
        wanted=task.wanted,
        max_length=task.max_length,
        has_windows="stride" in task.flags,
        labels=tuple(labels) if task.name != "ner" else (),
        longest_label_bytes=max((len(orjson.dumps(label)) for label in labels), default=0),
        top_k=task.options.top_k or 1,
        width=task.width if isinstance(task, Embed) else 0,
        pooling="+".join(task.pooling) if isinstance(task, Embed) else "",
        flops_a_token=(ways.backend.flops(64) + task.head_flops(64)) // 64,
        ways=(),
        commit=model.folder.hub.snapshot.name if model.folder.hub else None,
        download_bytes=model.folder.download_bytes(task.weight_files),
        device_free_bytes=_device_free_bytes(device),
    )
    added = {field: max(0, process_bytes(field) - size) for field, size in request["inherited"].items()}
    costs = tuple(_cost(ways, way, found, added) for way in offered.values())
    channel.send(
        {"profile": asdict(replace(found, ways=costs)), "nursery_bytes": request["inherited"]["VmRSS"]}
    )


def _device_free_bytes(device: str) -> int | None:
    if device == "cpu":
        return None
    from memfit.backends.transformers.runner import check_device

    return check_device(device)


def _cost(ways: Ways, way: Way, found: profile.Profile, added: dict[str, int]) -> profile.Way:
    backend: Backend = ways.backend
    footprint, details = ways.footprint(way), backend.describe(way.layout)
    phases = {name: sum(parts.values()) for name, parts in footprint.phases.items()}
    loading = max(size for name, size in phases.items() if name.startswith("loading"))
    shared = (
        sum(footprint.held.values()) - TOKENIZING_BYTES + added["RssAnon"] + added["RssFile"] + _FORK_BYTES
    )
    row_bytes = way.ordinary_row_bytes
    # A reply is held twice by its worker and three times by the server, and a batch twice by each.
    messages = 5 * found.largest_reply_bytes(row_bytes) + 4 * row_bytes
    messages += _RECORD_BYTES * ways.max_items * bool(ways.task.item_bytes)
    worker = phases[RUNNING] + TOKENIZING_BYTES + messages + _FORK_BYTES + int(_FORK_SHARE * added["RssAnon"])
    device_bytes = details.get("planned_device_bytes", 0)
    if device_bytes:  # CUDA does not survive a fork, so each worker loads the model for itself
        shared, loading, worker = _FORK_BYTES, 0, shared + loading + worker
    tokens, speed = way.layout.wave_tokens // 2, backend.speed(way.layout)
    return profile.Way(details["weights"], shared, loading, worker, device_bytes, tokens, speed)


def fetch(channel: Channel, request: Header) -> None:
    task, _ = find_task(check_flags(request["options"]))
    task.model.folder.fetch_weights(task.weight_files, show_progress=request["show_progress"])
    channel.send({})


def load(channel: Channel, request: Header) -> None:
    if request["options"]["device"] == "cpu":
        role: Role = partial(_share, _load(request))
    else:
        role = partial(_load_alone, request)
    channel.send({})
    fork_on_request(channel, role)


def _load(request: Header) -> Pipeline:
    ways, offered = _open(request)
    way = offered[request["way"]]
    footprint = ways.footprint(way)
    return Pipeline(ways, Plan(way, footprint, footprint.peak_bytes, footprint.peak_bytes))


def _share(pipeline: Pipeline, channel: Channel, _: Header) -> None:
    work(pipeline, channel)


def _load_alone(request: Header, channel: Channel, _: Header) -> None:
    work(_load(request), channel)


ROLES: dict[str, Role] = {"describe": describe, "fetch": fetch, "load": load}
