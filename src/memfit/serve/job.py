"""`serve`: pools of workers behind HTTP, all inside one budget."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from memfit.errors import MemfitError
from memfit.job.job import Job
from memfit.job.report import counted, describe_download, describe_limit, describe_memory
from memfit.memory.allocator import trim
from memfit.memory.meter import process_bytes, shared_out_bytes
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import MIB, format_size
from memfit.serve.options import ServeOptions
from memfit.serve.reload import Reloader, hearing_sighup
from memfit.serve.server.planner import ServerPlan, describe_pool
from memfit.serve.server.processes import ForkServer
from memfit.serve.server.profile import Profile
from memfit.serve.server.supervisor import Supervisor
from memfit.serve.survey import Survey

_FORK_SERVER = "memfit.serve.worker.fork_server"


def run_serve(settings: ServeOptions, *, whole_process: bool) -> Receipt:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise MemfitError("serve runs an event loop, and this thread has one: call it from another thread")
    uncounted_bytes = 0 if whole_process else shared_out_bytes(os.getpid())
    from memfit.serve.http.server import bind

    _allow_more_files()
    if whole_process and os.getpid() == 1:
        # A container's first process inherits the workers of a model process that dies, and nothing else
        # would collect them.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    job = _Serving(settings, whole_process, uncounted_bytes)
    job.begin()
    try:
        if settings.dry_run:
            return asyncio.run(job.dry_run())
        with bind(settings.host, settings.port) as listener:
            return asyncio.run(job.run(listener))
    finally:
        job.close()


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

    def begin(self, *files: Path, inputs: Iterable[Path] = ()) -> None:
        super().begin(*files, inputs=inputs)
        self._survey = Survey(self.fork_server, self.budget, self.meter.baseline_bytes)

    def close(self) -> None:
        self.fork_server.kill()
        self._survey.remove_copies()

    async def dry_run(self) -> Receipt:
        profiles, plan, receipt = await self._plan()
        if self._settings.rate is not None:
            receipt = replace(receipt, sizing=await self._size(profiles, plan))
        (print if self.whole_process else self.report.say)(describe_plan(receipt))
        return self.save(receipt)

    async def run(self, listener: socket.socket) -> Receipt:
        with hearing_sighup() as heard:  # from now on, or an early one would end the process
            return await self._serve(listener, heard)

    async def _serve(self, listener: socket.socket, heard: asyncio.Event) -> Receipt:
        from memfit.serve.http.server import serve_http

        settings = self._settings
        log = logging.Logger("memfit", logging.ERROR if settings.quiet else logging.INFO)
        log.addHandler(logging.StreamHandler())  # which goes on if stderr is closed, or its disk is full
        profiles, plan, receipt = await self._plan()
        log.info(describe_plan(receipt))
        if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            self.report.note("anyone who can reach this address can use the server: set MEMFIT_API_KEY")
        self.save(receipt)
        await self._download(profiles)
        self.stopwatch.switch("serve")
        supervisor = Supervisor(
            settings, profiles, plan, self.fork_server, log, self._uncounted_bytes, self._is_over
        )
        reloading = partial(Reloader(supervisor, self._survey, log).run, heard)
        try:
            metrics = await serve_http(listener, supervisor, log.info, reloading)
        finally:
            await supervisor.close()
        self.tally = sum(supervisor.counts.values(), Counter(rejected=metrics.refused))
        self._tree_bytes = supervisor.peak_bytes + self._uncounted_bytes
        receipt = self.measured(receipt)
        log.info(
            f"served {counted(receipt.rows or 0, 'rows')}; the most memory seen was "
            f"{format_size(supervisor.peak_bytes)}"
        )
        return self.save(receipt)

    async def _size(self, profiles: dict[str, Profile], plan: ServerPlan) -> dict[str, Any]:
        from memfit.serve.trial import size_for_load  # a server that only serves needs no client

        await self._download(profiles)
        limit_for = partial(self.budget.safe_limit, 0, outside_bytes=self._callers_bytes)
        return await size_for_load(self._settings, profiles, plan, self._survey, self.fork_server, limit_for)

    def _is_over(self, size_bytes: int) -> bool:
        """From Python the process is also the caller's, and nothing tells its memory from ours."""
        if not self.whole_process or process_bytes() <= size_bytes:
            return False
        trim()
        return process_bytes() > size_bytes

    async def _download(self, profiles: dict[str, Profile]) -> None:
        for name, profile in profiles.items():
            if profile.download_bytes is not None:
                self.report.say(f"{name}: downloading the weights")
                profiles[name] = await self._survey.fetch(
                    self._settings, name, profile, self.report.on_terminal
                )

    async def _plan(self) -> tuple[dict[str, Profile], ServerPlan, Receipt]:
        settings = self._settings
        for note in settings.notes:
            self.report.note(note)
        profiles = {name: await self._survey.describe(settings, name) for name in settings.models}
        plan = self._survey.plan(settings, profiles)
        details = {
            "models": {
                name: {
                    "task": profile.task,
                    "workers": pool.workers,
                    "why": pool.why,
                    "peak_bytes": pool.peak["cpu"],
                    "download_bytes": profile.download_bytes,
                }
                for (name, pool), profile in zip(plan.pools.items(), profiles.values(), strict=True)
            },
            "together": plan.together,
            "connections": plan.connections,
        }
        receipt = self.accept(plan.host, details, "the server")
        for device, one in plan.devices.items():
            one.require_fit(f"the server, on {device},", "--device-budget")
        return profiles, plan, receipt


def describe_plan(receipt: Receipt) -> str:
    plan = receipt.plan
    lines = [
        f"memory  {describe_memory(receipt)}",
        *(f"        {format_size(size):>9}  {name}" for name, size in plan["parts_bytes"].items()),
    ]
    for name, model in plan["models"].items():
        lines.append(describe_pool(name, model["task"], model["workers"], model["why"]))
        if (size := model["download_bytes"]) is not None:
            lines.append(f"{name}: {describe_download(size)}")
    if not plan["together"]:
        lines.append("the models do not all fit at once, so busy ones take turns")
    if sizing := receipt.sizing:
        servers = f"{sizing['replicas']} servers, each with " if sizing["replicas"] > 1 else ""
        cores = counted(sizing["cores"], "cores")
        lines += [
            f"load    {sizing['rate']:,g} requests per second, of {sizing['tokens']:,} tokens each, need "
            f"{servers}{cores} and a limit of {sizing['safe_limit_bytes'] // MIB}MiB, or a budget of "
            f"{sizing['budget_bytes'] // MIB}MiB",
            f"        that can serve {sizing['requests_per_second']:,g} per second; at this load, half of "
            f"them take under {sizing['latency_ms']:,g} ms, and 99% under {sizing['p99_latency_ms']:,g} ms",
        ]
    else:  # the plan's limit is for this machine's cores, and would be a second number to choose from
        lines.append(describe_limit(receipt))
    return "\n".join(lines)
