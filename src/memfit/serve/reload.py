"""SIGHUP: read the settings again, and add, replace or drop models while the server runs."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from logging import Logger
from typing import Final, TypeVar

from memfit.errors import InputError, MemfitError
from memfit.memory.allocator import trim
from memfit.memory.sizes import MIB, format_size
from memfit.serve.options import MODEL_KEYS, SERVER_KEYS, ServedModelOptions, ServeOptions
from memfit.serve.server.planner import HOST, describe_pool
from memfit.serve.server.processes import Outgrown
from memfit.serve.server.profile import Profile
from memfit.serve.server.supervisor import Supervisor
from memfit.serve.survey import Survey, fetching_bytes

_Found = TypeVar("_Found")

# Enough to size a model of memfit's own encoder. One that imports torch is tried again with all the room.
_USUAL_SURVEY_BYTES: Final = 48 * MIB
_OVERSHOOT_BYTES: Final = 8 * MIB  # that a process can gain between two looks at it


@contextmanager
def hearing_sighup() -> Iterator[asyncio.Event]:
    """The event is set by each signal, so several that come during one reload make one more."""
    heard, loop = asyncio.Event(), asyncio.get_running_loop()
    if threading.current_thread() is not threading.main_thread():  # which alone is given signals
        yield heard
        return
    before = signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(heard.set))
    try:
        yield heard
    finally:
        signal.signal(signal.SIGHUP, before)


class Reloader:
    def __init__(self, supervisor: Supervisor, survey: Survey, log: Logger) -> None:
        self._supervisor, self._survey, self._log = supervisor, survey, log

    async def run(self, heard: asyncio.Event) -> None:
        while True:
            await heard.wait()
            heard.clear()
            try:
                changes = await self._reload()
            except Exception as error:  # whatever is wrong with the file, the server goes on
                self._log.error(f"not reloaded, so nothing has changed: {error}")
                outcome = "refused"
            else:
                self._log.info(f"reloaded: {changes}")
                outcome = "applied"
            await self._supervisor.end_change()
            trim()
            self._supervisor.reloads[outcome] += 1

    async def _reload(self) -> str:
        supervisor, settings = self._supervisor, self._read()
        profiles, unchanged, before = dict[str, Profile](), set[str](), list(supervisor.pools)
        for name, options in settings.models.items():
            pool = supervisor.pools.get(name)
            if pool and _shaping(pool.options) == _shaping(options):
                compare = partial(self._survey.is_unchanged, settings, name, pool.profile)
                if await self._in_room(name, compare):
                    profiles[name] = pool.profile
                    unchanged.add(name)
                    continue
            profiles[name] = await self._in_room(name, partial(self._survey.describe, settings, name))
        plan = self._survey.plan(settings, profiles)
        plan.host.require_fit("the server")
        for device, one in plan.devices.items():
            one.require_fit(f"the server, on {device},", "--device-budget")
        for name, profile in profiles.items():
            if profile.download_bytes is not None:
                profiles[name] = await self._download(settings, name, profile)
        await supervisor.change(settings, profiles, plan, unchanged)
        groups = {
            "added": [name for name in profiles if name not in before],
            "replaced": [name for name in profiles if name in before and name not in unchanged],
            "dropped": [name for name in before if name not in profiles],
        }
        for name, pool_plan in plan.pools.items():
            self._log.info(describe_pool(name, profiles[name].task, pool_plan.workers, pool_plan.why))
        said = [f"{verb} {', '.join(names)}" for verb, names in groups.items() if names]
        return "; ".join(said) or "the models are the same"

    def _read(self) -> ServeOptions:
        running = self._supervisor.settings
        if running.config is not None and not os.path.isfile(running.config):  # a pipe would never answer
            raise InputError(f"--config {running.config} is not a file that can be read again")
        settings = ServeOptions.parse(running.given or {})
        fixed = [key for key in SERVER_KEYS if key not in MODEL_KEYS]
        if changed := [key for key in fixed if getattr(settings, key) != getattr(running, key)]:
            raise InputError(
                f"{running.config} changes {', '.join(changed)}, which the server reads only as it starts: "
                "undo that, or start the server again"
            )
        return settings

    async def _in_room(self, name: str, ask: Callable[[int], Awaitable[_Found]]) -> _Found:
        """What opening a model takes is not known before, so its process is ended if it passes its room."""
        supervisor, seconds = self._supervisor, self._supervisor.settings.ready_timeout_seconds

        async def attempt(size_bytes: int) -> _Found:
            """A disk or a hub that hangs must not keep the room from the running models for good."""
            try:
                async with supervisor.reserving(size_bytes), asyncio.timeout(seconds):
                    return await ask(size_bytes - _OVERSHOOT_BYTES)
            except TimeoutError:
                raise MemfitError(
                    f"{name} was not opened in {seconds:g} s, which is the server's ready_timeout_seconds"
                ) from None

        with suppress(Outgrown):
            supervisor.borrow(_USUAL_SURVEY_BYTES)
            return await attempt(min(supervisor.room[HOST], max(_USUAL_SURVEY_BYTES, supervisor.free_bytes)))
        supervisor.borrow(supervisor.plan.host.budget_bytes)
        size_bytes = supervisor.room[HOST]
        self._log.info(
            f"{name}: loading it takes more memory than is free, so the other models are paused meanwhile"
        )
        try:
            return await attempt(size_bytes)
        except Outgrown:
            raise MemfitError(
                f"{name} does not fit: opening it takes more than the {format_size(size_bytes)} that the "
                "budget leaves for models. Start the server again, with a larger budget"
            ) from None

    async def _download(self, settings: ServeOptions, name: str, profile: Profile) -> Profile:
        """It can take minutes, so every model must still be able to run meanwhile."""
        supervisor, size_bytes = self._supervisor, fetching_bytes(profile)
        if profile.in_memory_bytes:
            raise MemfitError(
                f"{name} is still to be downloaded, and HF_HOME is held in memory, as tmpfs: start the "
                "server again, so that its plan counts the files"
            )
        largest = max(pool.plan.memory(1, loading=True)[HOST] for pool in supervisor.pools.values())
        supervisor.borrow(size_bytes + largest)
        if size_bytes + largest > supervisor.room[HOST]:
            raise MemfitError(
                f"downloading {name} takes {format_size(size_bytes)}, which the budget does not have beside "
                f"the running models: run `hf download {settings.models[name].model}` first"
            )
        self._log.info(f"{name}: downloading the weights")
        async with supervisor.reserving(size_bytes):
            return await self._survey.fetch(settings, name, profile)


def _shaping(options: ServedModelOptions) -> ServedModelOptions:
    """Without those that a running pool can take up."""
    return replace(options, max_workers=None, preload=False)
