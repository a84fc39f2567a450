"""From what a request was measured to cost, the cores for a rate and its latency there. Pure arithmetic."""

import heapq
import math
import random
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Final

# Requests come at random times, so near its capacity a server's queue grows long.
_MOST_LOAD: Final = 0.75
_SIMULATED_REQUESTS: Final = 20_000


@dataclass(frozen=True)
class RequestCost:
    """In seconds of a core."""

    server_seconds: float  # HTTP and JSON
    lone_seconds: float  # of a worker, for a batch of one
    shared_seconds: float  # of a worker, for each of a batch under load
    batch_requests: float  # in such a batch

    def batch_seconds(self, requests: int) -> float:
        """On the line through the two measurements: any batch reads all the weights once."""
        if self.batch_requests <= 1 or self.shared_seconds >= self.lone_seconds:
            return requests * self.shared_seconds
        each = (self.batch_requests * self.shared_seconds - self.lone_seconds) / (self.batch_requests - 1)
        return self.lone_seconds + (requests - 1) * max(0, each)

    def capacity(self, cores: int) -> float:
        """Requests a second. The server is one thread, however many cores its workers have."""
        busiest = max(self.server_seconds, (self.server_seconds + self.shared_seconds) / cores)
        return 1 / busiest


def replicas_for(cost: RequestCost, rate: float) -> int:
    return max(1, math.ceil(rate * cost.server_seconds / _MOST_LOAD))


def cores_for(cost: RequestCost, rate: float) -> int:
    return max(1, math.ceil(rate * (cost.server_seconds + cost.shared_seconds) / _MOST_LOAD))


def latencies(cost: RequestCost, rate: float, cores: int) -> list[float]:
    """In seconds and in order, of simulated requests. A free worker takes what waits, as the server's do."""
    rng, most = random.Random(0), math.ceil(cost.batch_requests)
    arrivals = list(accumulate(rng.expovariate(rate) for _ in range(_SIMULATED_REQUESTS)))
    free_at, found = [0.0] * cores, list[float]()
    while (first := len(found)) < len(arrivals):
        start = max(free_at[0], arrivals[first])
        batch = arrivals[first : min(first + most, bisect_right(arrivals, start))]
        end = start + cost.batch_seconds(len(batch)) + len(batch) * cost.server_seconds
        heapq.heapreplace(free_at, end)
        found += (end - arrival for arrival in batch)
    return sorted(found)
