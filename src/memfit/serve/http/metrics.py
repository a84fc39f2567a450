"""What the server says about itself: `/pools`, and the same for Prometheus."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from memfit.serve.http.connections import Connections
from memfit.serve.server.allowance import QueueAllowance
from memfit.serve.server.planner import HOST
from memfit.serve.server.pool import Pool
from memfit.serve.server.supervisor import Supervisor

_BUCKETS: Final = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_RECENT_REQUESTS, _RECENT_SECONDS = 1000, 60
_COUNTS: Final = {
    "rows": "Rows that the model has run",
    "tokens": "Tokens that the model has run",
    "truncated": "Rows that were cut at max_length",
    "batches": "Batches that workers have finished",
    "helped_batches": "Finished batches that were lent idle cores",
    "retried_batches": "Batches that were run again after their worker was lost",
    "loads": "Times that the model was loaded",
    "evictions": "Times that the model gave its memory up to another",
    "deaths": "Processes that died, hung or failed to start",
}


class Metrics:
    def __init__(self, supervisor: Supervisor, allowance: QueueAllowance, connections: Connections) -> None:
        self._supervisor, self._allowance, self._connections = supervisor, allowance, connections
        self._statuses = defaultdict[str, Counter[int]](Counter)
        self._recent = defaultdict[str, deque[tuple[float, float]]](partial(deque, maxlen=_RECENT_REQUESTS))
        self._registry = prometheus_client.CollectorRegistry()
        self._latency = prometheus_client.Histogram(
            "memfit_request_seconds",
            "From a request's first byte to its answer's last",
            ["model"],
            registry=self._registry,
            buckets=_BUCKETS,
        )
        self._registry.register(self)

    def observe(self, name: str, status: int, seconds: float) -> None:
        for dropped in self._recent.keys() - self._supervisor.pools.keys():  # or these would pile up
            del self._recent[dropped]
            self._latency.remove(dropped)
        self._statuses[name][status] += 1
        if status == 200:
            self._latency.labels(name).observe(seconds)
            self._recent[name].append((time.monotonic(), seconds))

    @property
    def refused(self) -> int:
        return sum(counts.total() - counts[200] for counts in self._statuses.values())

    def pools(self) -> dict[str, Any]:
        supervisor, plan = self._supervisor, self._supervisor.plan
        found: dict[str, Any] = {
            "budget_bytes": plan.host.budget_bytes,
            "used_bytes": supervisor.used_bytes(),
            "server_bytes": sum(plan.host.footprint.held.values())
            - plan.host.footprint.held.get("pools", 0)
            - plan.queue_bytes,
            "queue_bytes": plan.queue_bytes,
            "queued_bytes": self._allowance.held_bytes,
            "reloads": supervisor.reloads,
            "models": {name: self._pool(pool) for name, pool in supervisor.pools.items()},
        }
        if plan.devices:
            held = supervisor.held()
            found["device_budget_bytes"] = sum(one.budget_bytes for one in plan.devices.values())
            found["device_used_bytes"] = sum(held[device] for device in plan.devices)
        return found

    def _pool(self, pool: Pool) -> dict[str, Any]:
        way, statuses, since = pool.plan.way, self._statuses[pool.name], time.monotonic() - _RECENT_SECONDS
        recent = sorted(seconds for ended, seconds in self._recent.get(pool.name, ()) if ended >= since)
        return {
            "task": pool.profile.task,
            "device": pool.profile.device,
            "weights": way.weights,
            "planned_workers": pool.plan.workers,
            "why": pool.plan.why,
            "queued": pool.batcher.requests,
            "loader": pool.process and {"pid": pool.process.pid, "state": pool.process.state},
            "workers": [
                {
                    "pid": worker.child.pid,
                    "state": "stopping" if worker.leaving else worker.child.state,
                    "busy": worker.batch is not None,
                    "cores": worker.cores,
                    "private_bytes": worker.private_bytes,
                }
                for worker in pool.workers
                if worker.child.pid is not None
            ],
            "reserved_bytes": pool.memory()[HOST],
            "worker_bytes": pool.plan.worker_bytes,
            "answered": statuses[200],
            "overloaded": statuses[429],
            **{
                f"p{share}_ms": round(1000 * recent[len(recent) * share // 100], 1) if recent else None
                for share in (50, 99)
            },
        }

    def prometheus(self) -> bytes:
        for name in self._supervisor.pools:  # so that one with no answer yet is listed too
            self._latency.labels(name)
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        supervisor, pools = self._supervisor, self._supervisor.pools
        for name, text, value in (
            ("budget_bytes", "The budget", supervisor.plan.host.budget_bytes),
            ("used_bytes", "Resident memory of the whole process tree", supervisor.used_bytes()),
            ("queued_bytes", "Memory held for requests and their answers", self._allowance.held_bytes),
            ("connections", "Open connections", len(self._connections.open)),
        ):
            yield GaugeMetricFamily(f"memfit_{name}", text, value)
        yield CounterMetricFamily(
            "memfit_refused_connections", "Those over the limit", self._connections.refused
        )
        reloads = CounterMetricFamily("memfit_reloads", "Reloads that have ended", labels=["outcome"])
        for outcome, count in supervisor.reloads.items():
            reloads.add_metric([outcome], count)
        requests = CounterMetricFamily("memfit_requests", "Requests, by status", labels=["model", "status"])
        workers = GaugeMetricFamily("memfit_workers", "Workers, by state", labels=["model", "state"])
        queued = GaugeMetricFamily(
            "memfit_queued_requests", "Requests that wait for a worker", labels=["model"]
        )
        for name, pool in pools.items():
            for status, count in sorted(({200: 0} | self._statuses[name]).items()):
                requests.add_metric([name, str(status)], count)
            for state in ("starting", "ready", "stopping"):
                workers.add_metric([name, state], sum(one.child.state == state for one in pool.workers))
            queued.add_metric([name], pool.batcher.requests)
        yield from (reloads, requests, workers, queued)
        for key, text in _COUNTS.items():
            family = CounterMetricFamily(f"memfit_{key}", text, labels=["model"])
            for name, pool in pools.items():
                family.add_metric([name], pool.counts[key])
            yield family
