"""`serve`: pools of workers behind HTTP, all inside one budget."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from memfit.errors import InputError, MemfitError, spelled
from memfit.job.extras import require_extra
from memfit.job.job import Job
from memfit.job.options import advise_shorter
from memfit.job.report import describe_download, describe_memory
from memfit.memory.allocator import trim
from memfit.memory.budget import Budget
from memfit.memory.meter import process_bytes, shared_out_bytes
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import format_size, parse_size
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.serve.options import ServeOptions
from memfit.serve.server.planner import ServerPlan, plan_server
from memfit.serve.server.processes import ForkServer
from memfit.serve.server.profile import Profile
from memfit.serve.server.supervisor import Supervisor

_FORK_SERVER = "memfit.serve.worker.fork_server"


def run_serve(settings: ServeOptions, *, whole_process: bool) -> Receipt:
    require_extra("serve", "serving")
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise MemfitError("serve runs an event loop, and this thread has one: call it from another thread")
    uncounted_bytes = 0 if whole_process else shared_out_bytes(os.getpid())
    from memfit.serve.http.server import bind

    _allow_more_files()
    job = _Serving(settings, whole_process, uncounted_bytes)
    job.begin()
    try:
        if settings.dry_run:
            return asyncio.run(job.dry_run())
        with bind(settings.host, settings.port) as listener:
            return asyncio.run(job.run(listener))
    finally:
        job.fork_server.kill()


def _allow_more_files() -> None:
    """The usual 1,024 open files are too few for the connections."""
    import resource

    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


class _Serving(Job):
    counts = ("truncated", "rejected")
    is_one_process = False

    def __init__(self, settings: ServeOptions, whole_process: bool, uncounted_bytes: int) -> None:
        super().__init__(settings, whole_process)
        self._settings, self._uncounted_bytes = settings, uncounted_bytes
        self.fork_server = ForkServer(_FORK_SERVER, dict(settings.hub_variables))

    @property
    def peak_with_children_bytes(self) -> int:
        return self._tree_bytes

    async def dry_run(self) -> Receipt:
        receipt = (await self._plan())[2]
        (print if self.whole_process else self.report.say)(describe_plan(receipt))
        return self.save(receipt)

    async def run(self, listener: socket.socket) -> Receipt:
        from memfit.serve.http.server import serve_http

        settings = self._settings
        log = logging.Logger("memfit", logging.ERROR if settings.quiet else logging.INFO)
        log.addHandler(logging.StreamHandler())  # which goes on if stderr is closed, or its disk is full
        profiles, plan, receipt = await self._plan()
        log.info(describe_plan(receipt))
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            self.report.note("anyone who can reach this address can use the server: set MEMFIT_API_KEY")
        self.save(receipt)
        for name, profile in profiles.items():
            if profile.download_bytes is not None:
                log.info(f"{name}: downloading the weights")
                answer = await self._ask(name, "fetch", profile.commit, show_progress=self.report.on_terminal)
                profiles[name] = replace(profile, checksums=answer["checksums"])

        def is_swollen() -> bool:
            """From Python the process is also the caller's, and nothing tells its memory from ours."""
            if not self.whole_process or process_bytes() <= plan.own_bytes:
                return False
            trim()
            return process_bytes() > plan.own_bytes

        self.stopwatch.switch("serve")
        supervisor = Supervisor(settings, profiles, plan, self.fork_server, log, self._uncounted_bytes)
        try:
            metrics = await serve_http(listener, supervisor, is_swollen, log.info)
        finally:
            await supervisor.close()
        self.tally = sum(
            (pool.counts for pool in supervisor.pools.values()), Counter(rejected=metrics.refused)
        )
        self._tree_bytes = supervisor.peak_bytes + self._uncounted_bytes
        receipt = self.measured(receipt)
        log.info(
            f"served {receipt.rows:,} rows; the most memory seen was {format_size(supervisor.peak_bytes)}"
        )
        return self.save(receipt)

    async def _plan(self) -> tuple[dict[str, Profile], ServerPlan, Receipt]:
        settings = self._settings
        for note in settings.notes:
            self.report.note(note)
        answers = [await self._ask(name, "describe", dry_run=settings.dry_run) for name in settings.models]
        profiles = [msgspec.convert(answer["profile"], Profile) for answer in answers]
        named = dict(zip(settings.models, profiles, strict=True))
        for key in profiles[0].declined:
            if all(key in profile.declined for profile in profiles):
                raise InputError(f"{spelled(key)} does not apply to any of the models: leave it out")
        baseline = {"the server": self.meter.baseline_bytes, "libraries": answers[0]["fork_server_bytes"]}
        if held_bytes := sum(answer["download_in_memory_bytes"] for answer in answers):
            baseline["downloads (HF_HOME is held in memory, as tmpfs)"] = held_bytes
        # A download is started by a process that has sized the model, and is smaller than once it is loaded.
        fetching = [
            min(way.shared_bytes for way in one.ways) for one in profiles if one.download_bytes is not None
        ]
        devices = {
            profile.device: Budget(
                parse_size(settings.device_budget or "80%", "--device-budget", percent_of=free), free
            )
            for profile in profiles
            if (free := profile.device_free_bytes) is not None
        }
        start_up_bytes = DOWNLOAD_BYTES + max(fetching) if fetching else 0
        plan = plan_server(settings, named, self.budget, devices, baseline, start_up_bytes)
        details = {
            "models": {
                name: {
                    "task": profile.task,
                    "workers": pool.workers,
                    "why": pool.why,
                    "peak_bytes": pool.peak["cpu"],
                    "download_bytes": profile.download_bytes,
                }
                for (name, pool), profile in zip(plan.pools.items(), profiles, strict=True)
            },
            "together": plan.together,
            "connections": plan.connections,
        }
        longest = max((one.max_length for one in profiles if one.task != "forecast"), default=0)
        advice = advise_shorter(longest)
        receipt = self.accept(replace(plan.host, advice=advice), details, "the server")
        for device, one in plan.devices.items():
            one.require_fit(f"the server, on {device},", "--device-budget")
        return named, plan, receipt

    async def _ask(self, name: str, role: str, commit: str | None = None, **more: Any) -> dict[str, Any]:
        options = self._settings.models[name]
        options = replace(options, revision=commit or options.revision)
        request = {"role": role, "options": options, "max_row_bytes": self._settings.max_row_bytes}
        try:
            return await self.fork_server.ask(request | more)
        except InputError as error:
            raise InputError(f"{name}: {error}") if len(self._settings.models) > 1 else error from None


def describe_plan(receipt: Receipt) -> str:
    plan = receipt.plan
    lines = [
        f"memory  {describe_memory(receipt)}",
        *(f"        {format_size(size):>9}  {name}" for name, size in plan["parts_bytes"].items()),
    ]
    for name, model in plan["models"].items():
        workers = f"up to {model['workers']} workers" if model["workers"] > 1 else "1 worker"
        lines.append(f"{name}: {model['task']}, {workers}: {model['why']}")
        if (size := model["download_bytes"]) is not None:
            lines.append(f"{name}: {describe_download(size)}")
    if not plan["together"]:
        lines.append("the models do not all fit at once, so busy ones take turns")
    return "\n".join(lines)
