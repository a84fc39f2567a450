"""Finds what some models need, in processes that then end, and plans a server for them."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from memfit.errors import InputError, spelled
from memfit.job.cloud.urls import is_url
from memfit.job.options import advise_shorter
from memfit.memory.budget import Budget
from memfit.memory.sizes import MIB, parse_size
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.serve.options import ServeOptions
from memfit.serve.server.planner import ServerPlan, plan_server
from memfit.serve.server.processes import ForkServer
from memfit.serve.server.profile import PoolWay, Profile

_NOISE_MEBIBYTES = 4


def fetching_bytes(profile: Profile) -> int:
    """A download is started by a process that has sized the model, and is smaller than once it is loaded."""
    if profile.download_bytes is None:
        return 0
    return DOWNLOAD_BYTES + min(way.shared_bytes for way in profile.ways)


class Survey:
    """What it learns of the machine holds for later plans too, which are made while the models run.

    Each `most_bytes` is a limit on the process that is asked; see `ForkServer.ask`.
    """

    def __init__(self, fork_server: ForkServer, budget: Budget, server_bytes: int) -> None:
        self._fork_server, self._budget = fork_server, budget
        self._baseline = {"the server": server_bytes}
        self._devices: dict[str, Budget] = {}
        self._connections: int | None = None
        self._has_copies = False

    async def describe(self, settings: ServeOptions, name: str, most_bytes: int | None = None) -> Profile:
        self._has_copies |= is_url(settings.models[name].model)
        answer = await self._ask(settings, name, "describe", most_bytes, dry_run=settings.dry_run)
        self._baseline.setdefault("libraries", answer["fork_server_bytes"])
        return msgspec.convert(answer["profile"], Profile)

    async def is_unchanged(
        self, settings: ServeOptions, name: str, profile: Profile, most_bytes: int | None = None
    ) -> bool:
        """Whether the model's files are still those of `profile`."""
        planned = {"checksums": profile.checksums, "planned": [profile.commit, profile.folder]}
        return bool((await self._ask(settings, name, "compare", most_bytes, **planned))["same"])

    async def fetch(
        self, settings: ServeOptions, name: str, profile: Profile, show_progress: bool = False
    ) -> Profile:
        pinned = replace(settings.models[name], revision=profile.commit)
        answer = await self._ask(settings, name, "fetch", None, options=pinned, show_progress=show_progress)
        return replace(profile, checksums=answer["checksums"], download_bytes=None, in_memory_bytes=0)

    def remove_copies(self) -> None:
        """Those of models in buckets. The processes that made them were killed, and could not."""
        if self._has_copies:
            from memfit.tables.storage.folder_copy import remove_unused_copies

            remove_unused_copies()

    def plan(self, settings: ServeOptions, profiles: Mapping[str, Profile]) -> ServerPlan:
        every, is_first = list(profiles.values()), self._connections is None
        for key in every[0].declined:
            if all(key in profile.declined for profile in every):
                raise InputError(f"{spelled(key)} does not apply to any of the models: leave it out")
        if is_first and (held_bytes := sum(profile.in_memory_bytes for profile in every)):
            self._baseline["downloads (HF_HOME is held in memory, as tmpfs)"] = held_bytes
        for profile in every:
            if (free := profile.device_free_bytes) is not None and profile.device not in self._devices:
                limit = parse_size(settings.device_budget or "80%", "--device-budget", percent_of=free)
                self._devices[profile.device] = Budget(limit, free)
        start_up_bytes = max(map(fetching_bytes, every)) if is_first else 0
        plan = plan_server(
            settings, profiles, self._budget, self._devices, self._baseline, start_up_bytes, self._connections
        )
        self._connections = plan.connections
        longest = max((one.max_length for one in every if one.task != "forecast"), default=0)
        return replace(plan, host=replace(plan.host, advice=advise_shorter(longest)))

    def budget_for(self, settings: ServeOptions, profile: Profile, way: PoolWay, cores: int) -> int:
        """The smallest that gives one model a worker for each of so many cores, at least as fast as `way`."""
        ((name, options),) = settings.models.items()
        settings = replace(settings, threads=cores, models={name: replace(options, max_workers=None)})

        def is_enough(mebibytes: int) -> bool:
            plan = plan_server(settings, {name: profile}, Budget(mebibytes * MIB), {}, self._baseline)
            pool = plan.pools[name]
            is_as_good = pool.way.speed >= way.speed and (pool.way.covariates or 0) >= (way.covariates or 0)
            return plan.host.fits and pool.workers == cores and is_as_good

        # Another start of the server measures its own libraries a little differently.
        return (bisect_left(range(1 << 24), True, 1, key=is_enough) + _NOISE_MEBIBYTES) * MIB

    async def _ask(
        self, settings: ServeOptions, name: str, role: str, most_bytes: int | None, **more: Any
    ) -> dict[str, Any]:
        request = {"role": role, "options": settings.models[name], "max_row_bytes": settings.max_row_bytes}
        try:
            return await self._fork_server.ask(request | more, most_bytes)
        except InputError as error:
            raise InputError(f"{name}: {error}") if len(settings.models) > 1 else error from None
