"""How a budget is shared among the server, its queue and its pools. Pure arithmetic."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Final

from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import KIB, MIB, format_size
from memfit.serve.options import ServeOptions
from memfit.serve.server.profile import PoolWay, Profile

HOST: Final = "cpu"
Memory = Counter[str]  # bytes, by device

# `benchmarks/serve.py` shows how far plans are from measured peaks.
CONNECTION_BYTES: Final = 32 * KIB
REQUEST_BYTES: Final = 4 * KIB  # beside its rows and its connection
ROW_BYTES: Final = 320  # our records of a row and of its result
BODY_BYTES_A_VALUE: Final = 64  # a body may hold one JSON value for this many bytes of its limit
FLOOR_BYTES: Final = MIB  # of the queue, which other models cannot take from one
_PARSING_FACTOR: Final = 9  # the body, its text, and its values at four bytes a character
_SLACK_BYTES: Final = 4 * MIB
_FEWEST_CONNECTIONS: Final = 128
_CONNECTIONS_SHARE: Final = 0.03
_MOST_SPARE_QUEUE_BYTES: Final = 128 * MIB
QUERY_THREADS: Final = 8  # a short query gains little from more


@dataclass(frozen=True)
class PoolPlan:
    way: PoolWay
    device: str
    workers: int
    limits: str = ""  # on the number of workers
    helpers: int = 0  # threads of each worker, for cores that are idle

    @property
    def worker_bytes(self) -> int:
        return self.way.worker_bytes + self.helpers * self.way.helper_bytes

    @property
    def why(self) -> str:
        way, each = self.way, format_size(self.worker_bytes)
        if way.device_bytes:
            each += f" and {format_size(way.device_bytes)} of {self.device}"
        costs = f"weights {way.weights}, {format_size(way.shared_bytes)} shared, {each} per worker"
        cores = f", which can use {1 + self.helpers} cores" if self.helpers else ""
        room = "" if way.covariates is None else f"; max_covariates is {way.covariates}"
        return f"{self.limits}; {costs}{cores}{room}"

    def starts_as(self, other: "PoolPlan") -> bool:
        """Whether the processes of one can serve under the other."""
        return (self.way, self.helpers) == (other.way, other.helpers)

    def memory(self, workers: int, loading: bool = False) -> Memory:
        """A loaded model always has room for one worker, so that a dead one can be replaced."""
        way, count = self.way, max(1, workers)
        own = max(count * self.worker_bytes, way.loading_bytes if loading else 0)
        return Counter({HOST: way.shared_bytes + own}) + Counter({self.device: count * way.device_bytes})

    @property
    def peak(self) -> Memory:
        return self.memory(self.workers, loading=True)


@dataclass(frozen=True)
class ServerPlan:
    host: Plan[int]  # its footprint has the pools at their most
    devices: Mapping[str, Plan[int]]
    pools: Mapping[str, PoolPlan]
    room: Memory  # for the pools
    connections: int
    queue_bytes: int
    least_queue_bytes: int  # with which the stated limits still hold
    own_bytes: int  # the most that the server's own process takes
    together: bool  # whether all models fit at once, with a worker each


def describe_pool(name: str, task: str, workers: int, why: str) -> str:
    return f"{name}: {task}, {f'up to {workers} workers' if workers > 1 else '1 worker'}: {why}"


def plan_server(
    settings: ServeOptions,
    profiles: Mapping[str, Profile],
    budget: Budget,
    device_budgets: Mapping[str, Budget],
    baseline: Parts,
    start_up_bytes: int = 0,
    connections: int | None = None,
) -> ServerPlan:
    """`baseline` is the server's process, then the fork server. `start_up_bytes` is taken before any pool.

    A server that is running gives the `connections` that it has.
    """
    least_queue = _largest_request_bytes(settings, profiles.values()) + FLOOR_BYTES * len(profiles)
    leanest = {name: min(_pools(one), key=lambda pool: pool.peak[HOST]) for name, one in profiles.items()}

    def own(connections: int) -> dict[str, int]:
        parsing = _PARSING_FACTOR * settings.max_body_bytes + _SLACK_BYTES
        return {"connections": connections * CONNECTION_BYTES, "parsing a request": parsing}

    def least(connections: int) -> Footprint:
        phases = {name: {f"{name} with one worker": pool.peak[HOST]} for name, pool in leanest.items()}
        held = {**baseline, **own(connections), "queue": least_queue}
        return Footprint(held, phases | {"": {"download": start_up_bytes}})

    host = make_plan([connections] if connections else _connection_counts(settings, budget), least, budget)
    devices = {}
    for device, limit in device_budgets.items():
        needs = {name: {name: pool.peak[device]} for name, pool in leanest.items()}
        devices[device] = make_plan([1], {1: Footprint({}, needs)}.__getitem__, limit)
    room = Counter({device: limit.usable_bytes for device, limit in {HOST: budget, **device_budgets}.items()})
    room[HOST] -= sum(host.footprint.held.values())

    together = _fits(sum((pool.peak for pool in leanest.values()), Counter()), room)
    pools = _choose_ways(
        settings, profiles, _with_covariates(profiles, leanest, room, together), room, together
    )
    pools = _with_helpers(pools, room[HOST], settings.thread_count, together)
    most = min(room[HOST], max(start_up_bytes, sum(pool.peak[HOST] for pool in pools.values())))
    spare = min(room[HOST] - most, _MOST_SPARE_QUEUE_BYTES)
    room[HOST] -= spare
    if host.fits:
        footprint = Footprint({**host.footprint.held, "queue": least_queue + spare, "pools": most})
        # Where less is available than even the least, the least is still what will be tried.
        footprint = max(footprint, host.footprint, key=lambda one: one.peak_bytes)
        host = Plan(host.way, footprint, host.budget_bytes, host.smallest_budget_bytes)
    for pool in pools.values():
        room |= pool.peak
    own_bytes = next(iter(baseline.values())) + sum(own(host.way).values()) + least_queue + spare
    return ServerPlan(
        host, devices, pools, room, host.way, least_queue + spare, least_queue, own_bytes, together
    )


def _with_covariates(
    profiles: Mapping[str, Profile], leanest: Mapping[str, PoolPlan], room: Memory, together: bool
) -> dict[str, PoolPlan]:
    """Room for them costs no model its place. It comes before speed, lest a larger budget take it away."""
    chosen = dict(leanest)
    for name, profile in profiles.items():
        others = sum((pool.peak for other, pool in chosen.items() if together and other != name), Memory())
        if roomy := [
            pool for pool in _pools(profile) if pool.way.covariates and _fits(pool.peak + others, room)
        ]:
            chosen[name] = max(roomy, key=lambda pool: (pool.way.covariates, -pool.peak[HOST]))
    return chosen


def _choose_ways(
    settings: ServeOptions,
    profiles: Mapping[str, Profile],
    leanest: Mapping[str, PoolPlan],
    room: Memory,
    together: bool,
) -> dict[str, PoolPlan]:
    """Each model gets its fastest way that does not crowd out another, the smallest model first."""
    chosen = dict(leanest)
    for name, profile in sorted(
        profiles.items(), key=lambda pair: max(way.shared_bytes for way in pair[1].ways)
    ):
        others = [pool.memory(1, True) for other, pool in chosen.items() if other != name]
        left = room.copy()
        left.subtract(sum(others, Counter()))
        alike = [pool for pool in _pools(profile) if pool.way.covariates == leanest[name].way.covariates]
        roomy = [pool for pool in alike if together and _fits(pool.peak, left)]
        max_workers = settings.models[name].max_workers
        sized = [_sized(pool, room, max_workers, settings.thread_count) for pool in roomy or [leanest[name]]]
        chosen[name] = max(sized, key=lambda pool: pool.workers * pool.way.speed)
    return chosen


def _sized(pool: PoolPlan, room: Memory, max_workers: int | None, threads: int) -> PoolPlan:
    """As many workers as the model could use while the others are idle."""
    way = pool.way
    limits = {"the budget leaves room for {}": (room[HOST] - way.shared_bytes) // way.worker_bytes}
    if way.device_bytes:
        limits[f"{pool.device} has room for {{}}"] = room[pool.device] // way.device_bytes
    limits["the job has {} cores" if threads > 1 else "the job has {} core"] = threads
    if max_workers:
        limits["max_workers is {}"] = max_workers
    workers = max(1, min(limits.values()))
    reasons = ", ".join(
        text.format(max(0, count)) for text, count in sorted(limits.items(), key=lambda one: one[1])
    )
    return PoolPlan(way, pool.device, workers, reasons)


def _with_helpers(
    pools: Mapping[str, PoolPlan], room_bytes: int, threads: int, together: bool
) -> dict[str, PoolPlan]:
    """Helpers get only what is left: they cost no model a worker, or its place beside the others."""
    chosen = dict(pools)

    def fits(name: str, pool: PoolPlan) -> bool:
        plans = (chosen | {name: pool}).values()
        firsts = sum(one.memory(1, loading=True)[HOST] for one in plans) if together else 0
        peaks = sum(one.peak[HOST] for one in plans) if all_at_once else pool.peak[HOST]
        return max(firsts, peaks) <= room_bytes

    all_at_once = sum(pool.peak[HOST] for pool in pools.values()) <= room_bytes
    for count in range(1, threads):
        for name, pool in chosen.items():
            is_useful = pool.way.helper_bytes and (count < QUERY_THREADS or count * pool.workers < threads)
            if is_useful and fits(name, more := replace(pool, helpers=count)):
                chosen[name] = more
    return chosen


def _pools(profile: Profile) -> list[PoolPlan]:
    return [PoolPlan(way, profile.device, 1) for way in profile.ways]


def _largest_request_bytes(settings: ServeOptions, profiles: Collection[Profile]) -> int:
    """So that the stated limits hold at every budget."""
    row_bytes = settings.max_body_bytes // settings.max_inputs + 32  # a string gains the name of its column
    result_bytes = max(profile.result_bytes(row_bytes, profile.sizing({})) for profile in profiles)
    one_row = max(profile.largest_reply_bytes(settings.max_row_bytes) for profile in profiles)
    one_row = max(one_row, *(profile.assured_chunked_bytes for profile in profiles))
    return (
        REQUEST_BYTES
        + settings.max_inputs * (ROW_BYTES + row_bytes)
        + max(settings.max_inputs * result_bytes, one_row)
    )


def _connection_counts(settings: ServeOptions, budget: Budget) -> list[int]:
    affordable = int(_CONNECTIONS_SHARE * budget.usable_bytes / CONNECTION_BYTES)
    fewest = min(_FEWEST_CONNECTIONS, settings.max_connections)
    return [max(fewest, min(affordable, settings.max_connections)), fewest]


def _fits(need: Memory, room: Memory) -> bool:
    return all(size <= room[device] for device, size in need.items())
