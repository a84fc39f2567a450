"""Sizes, container limits and the planner."""

import os
import pickle
import random
import re

import pytest

from memfit.errors import DoesNotFit, InputError
from memfit.memory.budget import Budget, resolve_budget
from memfit.memory.footprint import Footprint
from memfit.memory.limits import available_bytes, container_bytes, usable_cores
from memfit.memory.plan import make_plan
from memfit.memory.sizes import GIB, MIB, parse_size


@pytest.mark.parametrize(
    ("spellings", "wanted"),
    [
        (["512MiB", "512Mi", "512m", "512 mib", "0.5GiB", ".5g", 512 << 20], 512 << 20),
        (["512MB", "512M", "512mb", "0.512G", "512000kB", "512000000B"], 512_000_000),
        (["40%", " 40.0 % "], 400),
    ],
)
def test_sizes(spellings, wanted):
    assert {parse_size(size, "--budget", percent_of=1000) for size in spellings} == {wanted}


@pytest.mark.parametrize(
    "size", ["512", "", "MiB", "-1GiB", "0MiB", "1,5GiB", "1e3MB", "5 lots", "101%", "١٢MiB", 0, True, 1.5]
)
def test_bad_sizes_name_their_flag(size):
    with pytest.raises(InputError, match="--budget"):
        parse_size(size, "--budget", percent_of=1000)


def test_any_string_is_a_size_or_a_clear_error():
    rng, sizes = random.Random(0), []
    for _ in range(5000):
        try:
            sizes.append(parse_size("".join(rng.choices("0123..%kKmMgGiBb -e", k=rng.randint(0, 6))), "size"))
        except InputError as error:
            assert str(error).startswith("size ")
    assert sizes and all(type(size) is int and size > 0 for size in sizes)


def test_where_the_budget_comes_from(monkeypatch):
    monkeypatch.setattr("memfit.memory.budget.available_bytes", lambda: 990)
    assert resolve_budget(None, own_bytes=10).limit_bytes == 800
    monkeypatch.setenv("MEMFIT_BUDGET", "3MiB")
    assert resolve_budget(None).limit_bytes == 3 * MIB
    assert resolve_budget("50%").limit_bytes == 495
    monkeypatch.setenv("MEMFIT_BUDGET", "3")
    with pytest.raises(InputError, match="MEMFIT_BUDGET"):
        resolve_budget(None)


def machine(root, cgroup, mounts, files):
    mountinfo = "".join(
        f"30 20 0:26 {top} {at} rw shared:4 - {kind} cgroup {options}\n" for top, at, kind, options in mounts
    )
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/meminfo"] = f"MemTotal: {16 << 20} kB\nMemFree: 1000 kB\nMemAvailable: {8 << 20} kB\n"
    for name, text in (files | {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mountinfo}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V2 = [("/", "/sys/fs/cgroup", "cgroup2", "rw")]


def v1(top):
    return [
        (top, "/sys/fs/cgroup/memory", "cgroup", "rw,memory"),
        (top, "/sys/fs/cgroup/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        ("/", "/sys/fs/cgroup/unified", "cgroup2", "rw"),
    ]


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)))


def test_no_limit_leaves_the_hosts_memory_and_its_page_cache(tmp_path, many_cores):
    two = machine(tmp_path / "2", "0::/job", V2, {"job/memory.max": "max", "job/cpu.max": "max 100000"})
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu,cpuacct/cpu.cfs_quota_us": -1}
    files["cpu,cpuacct/cpu.cfs_period_us"] = 100000
    one = machine(tmp_path / "1", "4:memory:/\n3:cpu,cpuacct:/\n0::/", v1("/"), files)
    assert [(available_bytes(root), usable_cores(root)) for root in (one, two)] == [(8 * GIB, 12)] * 2


def test_the_tightest_limit_up_the_chain_wins(tmp_path, many_cores):
    files = {
        "pod/memory.max": 512 * MIB,
        "pod/memory.current": 500 * MIB,
        "pod/memory.stat": f"file {450 * MIB}\nactive_file {100 * MIB}\ninactive_file {300 * MIB}",
        "pod/cpu.max": "250000 100000",
        "pod/job/memory.max": GIB,
        "pod/job/memory.current": 10 * MIB,
        "pod/job/cpu.max": "800000 100000",
    }
    root = machine(tmp_path, "0::/pod/job", V2, files)
    assert (available_bytes(root), usable_cores(root)) == (412 * MIB, 3)


def test_a_container_that_sees_its_own_v1_group_as_the_top(tmp_path, many_cores):
    files = {
        "memory/memory.limit_in_bytes": 256 * MIB,
        "memory/memory.usage_in_bytes": 200 * MIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {150 * MIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    root = machine(tmp_path, "4:memory:/docker/c0\n3:cpu,cpuacct:/docker/c0\n0::/", v1("/docker/c0"), files)
    assert (available_bytes(root), usable_cores(root)) == (206 * MIB, 1)


def test_the_limit_of_a_v1_parent_that_cannot_be_seen(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/memory.usage_in_bytes": 12 * MIB,
        "memory/memory.stat": f"hierarchical_memory_limit {512 * MIB}",
    }
    assert available_bytes(machine(tmp_path, "4:memory:/task/c0", v1("/task/c0"), files)) == 500 * MIB


def test_a_system_with_no_proc(tmp_path, many_cores):
    assert (available_bytes(tmp_path), usable_cores(tmp_path)) == (None, 12)


def test_the_planner_takes_the_first_way_that_fits_and_names_a_budget_that_works():
    rng = random.Random(0)
    for _ in range(300):
        sizes = [[rng.randrange(200 * MIB) for _ in range(4)] for _ in range(rng.randint(1, 8))]
        peaks = [held + max(a + b, c) for held, a, b, c in sizes]

        def cost(way, sizes=sizes):
            held, a, b, c = sizes[way]
            return Footprint({"held": held}, {"one": {"a": a, "b": b}, "two": {"held": c}})

        ways, budget = range(len(sizes)), rng.randrange(1, 600 * MIB)
        plan = make_plan(ways, cost, Budget(budget))
        assert plan.fits == (min(peaks) <= budget)
        assert plan.footprint.peak_bytes == sum(plan.footprint.peak_parts.values()) == peaks[plan.way]
        assert make_plan(ways, cost, Budget(plan.smallest_budget_bytes)).fits
        assert min(peaks) <= plan.smallest_budget_bytes <= min(peaks) + 4 * MIB
        if plan.fits:
            assert peaks[plan.way] <= budget < min(peaks[: plan.way], default=budget + 1)


def test_a_budget_above_what_is_available_is_not_spent():
    plan = make_plan(
        [900, 400, 100], lambda size: Footprint({"all": size}), Budget(1000, available_bytes=500)
    )
    assert plan.way == 400


@pytest.mark.parametrize("budget", ["256MiB", None])
def test_a_container_that_is_too_small_is_named_whatever_the_budget(tmp_path, monkeypatch, budget):
    def plan_in(limit_mib, budget):
        files = {"pod/memory.max": limit_mib * MIB, "pod/memory.current": 30 * MIB}
        root = machine(tmp_path, "0::/pod", V2, files)
        monkeypatch.setattr("memfit.memory.budget.available_bytes", lambda: available_bytes(root))
        monkeypatch.setattr("memfit.memory.budget.container_bytes", lambda: container_bytes(root))
        return make_plan([140 * MIB], lambda size: Footprint({"all": size}), resolve_budget(budget, 20 * MIB))

    with pytest.raises(DoesNotFit, match="the container's memory limit of 48 MiB leaves 38 MiB") as refusal:
        plan_in(48, budget).require_fit("the job")
    assert "--budget" not in str(refusal.value)
    assert plan_in(int(re.search(r"raise that limit to (\d+)MiB", str(refusal.value))[1]), budget).fits


def test_under_its_safe_limit_a_plan_fits_with_no_budget(tmp_path, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr("memfit.memory.budget.available_bytes", lambda: available_bytes(root))
    monkeypatch.setattr("memfit.memory.budget.container_bytes", lambda: container_bytes(root))
    for number in range(100):
        ways = sorted(
            (rng.randint(60 * MIB, rng.choice([200 * MIB, 4 * GIB])) for _ in range(3)), reverse=True
        )
        named = make_plan(ways, lambda size: Footprint({"all": size}), Budget(rng.choice([MIB, *ways])))
        limit = Budget(MIB).safe_limit(named.footprint.peak_bytes, named.smallest_budget_bytes)
        # The container also holds a shell, and the kernel's tables.
        files = {"pod/memory.max": limit, "pod/memory.current": 30 * MIB}
        root = machine(tmp_path / str(number), "0::/pod", V2, files)
        budget = resolve_budget(None, 18 * MIB)
        there = make_plan(ways, lambda size: Footprint({"all": size}), budget)
        assert budget.safe_limit(budget.limit_bytes, there.smallest_budget_bytes) == limit
        assert there.fits and there.footprint.peak_bytes >= named.footprint.peak_bytes


def test_a_refusal_names_the_fix_and_crosses_processes():
    plan = make_plan([408 * MIB + 1], lambda size: Footprint({"weights": size}), Budget(300 * MIB))
    with pytest.raises(DoesNotFit, match="budget is 300 MiB: raise --budget to 412MiB") as refusal:
        plan.require_fit("the job")
    assert pickle.loads(pickle.dumps(refusal.value)).smallest_budget_bytes == 412 * MIB
