"""How ranks find each other: a store that all of them reach, and an address for each to listen on."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

from memfit.errors import MemfitError, OtherRankError
from memfit.train.distributed.process_group import Ranks

RENDEZVOUS_SECONDS = 300.0
_POLL_SECONDS = 0.01
dist: Any = torch.distributed  # its names depend on how torch was built
_GLOO: Any = getattr(dist, "ProcessGroupGloo", None)


def connect(ranks: Ranks, timeouts: dict[str, float]) -> tuple[Any, list[Any]]:
    """The store, and a group of all the ranks for each name. torch's own default group is left alone."""
    if _GLOO is None:
        raise MemfitError("this build of torch has no gloo, which several ranks need: install the usual one")
    try:
        store, groups = _open_store(ranks), []
        session = _roll_call(dist.PrefixStore("memfit", store), ranks)
        for name, seconds in timeouts.items():
            # Private, but the only way to listen on a given address. `init_process_group` and the public
            # constructor take the host's name or GLOO_SOCKET_IFNAME, which the caller's groups read too.
            options = _GLOO._Options()
            options._devices, options._threads = [_device(ranks)], 1
            # Connecting has the group's timeout too, and a rank that dies just now must not be waited for.
            can_change = hasattr(_GLOO, "set_timeout")  # not in older versions of torch
            options._timeout = timedelta(seconds=min(timeouts.values()) if can_change else seconds)
            groups.append(
                _GLOO(dist.PrefixStore(f"{session}/{name}", store), ranks.rank, ranks.size, options)
            )
            if can_change:
                groups[-1].set_timeout(timedelta(seconds=seconds))
    except (RuntimeError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OtherRankError(
            f"rank {ranks.rank} cannot reach the other ranks ({reason}): the hosts must reach each other on "
            "any TCP port, and GLOO_SOCKET_IFNAME names the interface to use"
        ) from None
    return store, groups


def _open_store(ranks: Ranks) -> Any:
    timeout = timedelta(seconds=RENDEZVOUS_SECONDS)
    if ranks.file:
        store = dist.FileStore(ranks.file, -1)
        store.set_timeout(timeout)
        return store
    if ranks.meet is None:
        return next(dist.rendezvous("env://", ranks.rank, ranks.size, timeout=timeout))[0]
    assert ranks.address
    descriptor, port = None, 0
    if ranks.rank == 0:  # left to itself, the store would listen on every interface
        family, _, _, _, place = socket.getaddrinfo(ranks.address, 0, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(place, family=family, backlog=ranks.size + 128)
        port, descriptor = listener.getsockname()[1], listener.detach()
    host, _, number = ranks.meet(f"{ranks.address} {port}")[0].partition(" ")
    return dist.TCPStore(
        host, int(number), None, ranks.rank == 0, timeout, wait_for_workers=False, master_listen_fd=descriptor
    )


def _device(ranks: Ranks) -> Any:
    if ranks.address:
        return _GLOO.create_device(hostname=ranks.address)
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _GLOO.create_device(interface=named.partition(",")[0])
    # The address that leads to the master. The host's own name, which gloo would take, is often loopback's.
    master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    family, kind, _, _, place = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)  # which sends nothing
        return _GLOO.create_device(hostname=probe.getsockname()[0])


def _roll_call(store: Any, ranks: Ranks) -> str:
    """A name for this rendezvous alone: a launcher's store keeps the keys of earlier jobs and attempts."""
    name, deadline = secrets.token_hex(8), time.monotonic() + RENDEZVOUS_SECONDS

    def wait(absent: Callable[[], list[int]]) -> None:
        while missing := absent():
            if time.monotonic() > deadline:
                raise OtherRankError(
                    f"rank {missing[0]} of {ranks.size} did not join within {RENDEZVOUS_SECONDS:g} s: every "
                    "rank must run the same training job (--workers 1 trains in one process alone)"
                )
            time.sleep(_POLL_SECONDS)

    if ranks.rank:
        store.set(f"asks/{ranks.rank}", name)
        wait(lambda: [] if store.check([f"answer/{name}"]) else [0])
        name = str(store.get(f"answer/{name}"), "ascii")
        store.set(f"{name}/heard/{ranks.rank}", "yes")
        return name

    answered: set[str] = set()

    def call() -> list[int]:
        missing = [rank for rank in range(1, ranks.size) if not store.check([f"{name}/heard/{rank}"])]
        for rank in missing:
            if (
                store.check([f"asks/{rank}"])
                and (asker := store.get(f"asks/{rank}").decode()) not in answered
            ):
                store.set(f"answer/{asker}", name)
                answered.add(asker)
        return missing

    wait(call)
    return name
