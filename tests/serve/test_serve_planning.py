"""The server's settings, plans and batches, with no process started."""

import asyncio
import os
import random
from collections import Counter
from dataclasses import replace

import pytest

import memfit
from memfit.memory.budget import Budget
from memfit.models.folder import ModelFolder
from memfit.predict.traits import ResultTraits
from memfit.serve.options import ServeOptions
from memfit.serve.server.allowance import QueueAllowance
from memfit.serve.server.batcher import Batcher, Request
from memfit.serve.server.planner import HOST, plan_server
from memfit.serve.server.processes import Child
from memfit.serve.server.profile import PoolWay, Profile
from memfit.serve.server.refusals import Failed, Overloaded, TooLarge
from memfit.serve.worker.texts import ServedTask

MIB, GIB = 1 << 20, 1 << 30
BASELINE = {"the server": 40 * MIB, "libraries": 60 * MIB}
BERT = (
    PoolWay("resident", 370 * MIB, 56 * MIB, 45 * MIB, 0, 1024, 1.0),
    PoolWay("streamed", 35 * MIB, 0, 75 * MIB, 0, 1024, 0.85),
)


def profile(ways=BERT, device="cpu"):
    return Profile("embed", device, 512, 10**8, ways, results=ResultTraits(width=384))


def settings(count=1, **flags):
    return ServeOptions.parse(
        {"config": None, "models": [f"m{at}=owner/model" for at in range(count)], **flags}
    )


def plan(profiles, budget_bytes, threads=8, devices=None, **flags):
    limits = {device: Budget(size) for device, size in (devices or {}).items()}
    options = settings(len(profiles), threads=threads, **flags)
    named = dict(zip(options.models, profiles, strict=True))
    return plan_server(options, named, Budget(budget_bytes), limits, BASELINE)


def test_plans_stay_inside_any_budget():
    rng = random.Random(0)

    def ways():
        shared, worker, layer = (rng.randint(1, most) * MIB for most in (900, 60, 50))
        streamed = PoolWay("streamed", 30 * MIB, rng.randint(0, 200) * MIB, worker + layer, 0, 1024, 0.85)
        return (PoolWay("resident", 30 * MIB + shared, 2 * layer, worker, 0, 1024, 1.0), streamed)[
            : rng.randint(1, 2)
        ]

    for _ in range(300):
        profiles, threads = [profile(ways()) for _ in range(rng.randint(1, 5))], rng.randint(1, 16)
        smallest = plan(profiles, MIB).host.smallest_budget_bytes
        assert not plan(profiles, smallest - 5 * MIB).host.fits
        for budget in (smallest, smallest + rng.randint(1, 3000) * MIB):
            found = plan(profiles, budget, threads)
            assert found.host.fits and found.host.smallest_budget_bytes == smallest
            assert found.own_bytes + BASELINE["libraries"] + found.room[HOST] <= budget
            for pool in found.pools.values():
                assert 1 <= pool.workers <= threads and pool.peak[HOST] <= found.room[HOST]
                assert pool.workers == threads or pool.memory(pool.workers + 1)[HOST] > found.room[HOST]
            firsts = sum(pool.memory(1, loading=True)[HOST] for pool in found.pools.values())
            assert found.together == (firsts <= found.room[HOST])


def test_weights_stay_resident_when_that_is_faster_and_crowds_nobody_out():
    def chosen(count, budget_mib, **options):
        pools = plan([profile()] * count, budget_mib * MIB, **options).pools
        return [(pool.way.weights, pool.workers) for pool in pools.values()]

    assert chosen(1, 2000) == [("resident", 8)]
    assert chosen(1, 2000, max_workers=3) == [("resident", 3)]
    assert chosen(1, 640) == [("streamed", 5)]
    assert chosen(1, 660, threads=2) == [("resident", 2)]
    assert chosen(2, 660, threads=2) == [("streamed", 2)] * 2


@pytest.mark.parametrize("others", [0, 1])
def test_room_for_covariates_never_costs_a_model_its_place(others):
    ways = [
        replace(way, covariates=count, worker_bytes=way.worker_bytes + count * 8 * MIB)
        for count in range(9)
        for way in BERT
    ]
    counts = []
    for budget in range(100 * MIB, 1200 * MIB, 7 * MIB):
        plain, found = (plan([profile(one), *[profile()] * others], budget) for one in (BERT, ways))
        assert found.host.smallest_budget_bytes == plain.host.smallest_budget_bytes
        assert (found.host.fits, found.together) == (plain.host.fits, plain.together)
        if found.host.fits and found.together:
            assert found.own_bytes + BASELINE["libraries"] + found.room[HOST] <= budget
            assert sum(pool.memory(1, True)[HOST] for pool in found.pools.values()) <= found.room[HOST]
            counts.append(found.pools["m0"].way.covariates)
    assert counts == sorted(counts) and set(counts) == set(range(9))


def test_helpers_take_only_the_memory_that_is_left():
    def helped(ways):
        return [replace(way, helper_bytes=2 * MIB) for way in ways]

    rng, counts = random.Random(0), set()
    for _ in range(200):
        count, budget, threads = rng.randint(1, 3), rng.randint(200, 3000) * MIB, rng.choice([1, 2, 8, 64])
        plain, found = (plan([profile(ways)] * count, budget, threads) for ways in (BERT, helped(BERT)))
        assert found.host.smallest_budget_bytes == plain.host.smallest_budget_bytes
        assert (found.host.fits, found.together) == (plain.host.fits, plain.together)
        if not found.host.fits:
            continue
        assert found.own_bytes + BASELINE["libraries"] + found.room[HOST] <= budget
        firsts = sum(pool.memory(1, loading=True)[HOST] for pool in found.pools.values())
        assert found.together == (firsts <= found.room[HOST])
        for pool, other in zip(found.pools.values(), plain.pools.values(), strict=True):
            assert (pool.way.weights, pool.workers, other.helpers) == (other.way.weights, other.workers, 0)
            assert pool.worker_bytes == other.worker_bytes + 2 * MIB * pool.helpers and pool.helpers < threads
            counts.add(pool.helpers)
    assert counts >= set(range(8))
    roomy = [profile(helped(BERT))], 64 * GIB, 64
    assert [plan(*roomy, max_workers=most).pools["m0"].helpers for most in (64, 4, 1)] == [7, 15, 63]


def test_on_a_gpu_each_worker_counts_its_own_context_and_weights():
    def on(device):
        return profile((PoolWay("in transformers", 6 * MIB, 0, 1500 * MIB, 3 * GIB, 8192, 0.8),), device)

    assert plan([on("cuda:0")], 64 * GIB, devices={"cuda:0": 10 * GIB}).pools["m0"].workers == 3
    assert plan([on("cuda:0")], 4 * GIB, devices={"cuda:0": 10 * GIB}).pools["m0"].workers == 2
    devices = {"cuda:0": 4 * GIB, "cuda:1": 7 * GIB}
    apart = plan([on("cuda:0"), on("cuda:1"), profile()], 64 * GIB, devices=devices)
    assert apart.together and [pool.workers for pool in apart.pools.values()] == [1, 2, 8]
    assert apart.pools["m1"].memory(2) == Counter({HOST: 3006 * MIB, "cuda:1": 6 * GIB})
    assert not plan([on("cuda:0")] * 2, 64 * GIB, devices={"cuda:0": 4 * GIB}).together
    with pytest.raises(memfit.DoesNotFit, match="raise --device-budget to 3075MiB"):
        plan([on("cuda:0")], 64 * GIB, devices={"cuda:0": 2 * GIB}).devices["cuda:0"].require_fit(
            "m", "--device-budget"
        )


def test_each_worker_has_room_for_a_compact_tokenizers_scratch(zoo):
    def worker_bytes(family):
        (options,) = settings(models=[zoo(family)]).models.values()
        return ServedTask(ModelFolder(options.model, None), options, 1 << 16).profile().ways[0].worker_bytes

    assert worker_bytes("xlm-roberta") - worker_bytes("bert") > 5 * MIB


def test_a_process_that_can_run_is_not_stalled_though_its_clock_has_not_moved():
    child = Child(None, None)
    child.pid = os.getpid()
    assert not any(child.is_stalled() for _ in range(5))


def test_one_model_cannot_take_anothers_floor():
    allowance = QueueAllowance(["a", "b"], 100, 10, 8)
    first = allowance.admit("a")
    with pytest.raises(TooLarge):
        first.grow(91)
    first.grow(90)
    with pytest.raises(Overloaded):
        allowance.admit("a").grow(1)
    allowance.admit("b").grow(10)
    first.release()
    assert allowance.held_bytes == 10
    with pytest.raises(Overloaded):
        [allowance.admit("a") for _ in range(7)]
    allowance = QueueAllowance(["a", "b"], 100, 10, 8, is_swollen=lambda: True)
    allowance.admit("a").grow(1)
    with pytest.raises(Overloaded, match="memory is full"):
        allowance.admit("b")


def request(rows):
    return Request(profile(), rows, {}, QueueAllowance(["m"], GIB, 0, 9).admit("m"))


def queue(batcher, rows):
    made = request(rows)
    batcher.add(made, sum(map(made.row_tokens, rows)))
    return made


def rows_of(batch):
    return [row for *_, rows in batch.message()["parts"] for row in rows]


def echo(batcher, batch):
    batcher.deliver(batch, [{"results": rows, "tokens": 0} for *_, rows in batch.message()["parts"]])


def test_batches_are_capped_by_tokens_and_answer_each_row_once():
    async def check(rng):
        batcher, requests, flying = Batcher(1 << 16), [], []
        for _ in range(60):
            action = rng.random()
            if action < 0.3:
                sizes = rng.choices([9, 30, 300, 50_000], [9, 9, 3, 1], k=rng.choice([1, 3, 80]))
                rows = [rng.randbytes(size) for size in sizes]
                requests.append((queue(batcher, rows), rows))
            elif action < 0.35 and requests:
                batcher.drop(requests.pop(rng.randrange(len(requests)))[0])
            elif action < 0.7 and batcher:
                flying.append(batch := batcher.take(700))
                rows = rows_of(batch)
                assert len(rows) == 1 or sum(min(512, len(row) // 4) for row in rows) <= 700
                assert rows and sum(map(len, rows)) <= 1 << 16
            elif flying:
                batch = flying.pop(rng.randrange(len(flying)))
                is_lost = action > 0.9 and not any(piece.deaths > 1 for piece in batch.pieces)
                batcher.retry(batch) if is_lost else echo(batcher, batch)
        while flying or batcher:
            echo(batcher, flying.pop() if flying else batcher.take(700))
        assert batcher.tokens == 0
        assert all(one.done.result() is None and one.results == rows for one, rows in requests)

    for seed in range(60):
        asyncio.run(check(random.Random(seed)))


def test_only_the_request_that_kills_workers_fails():
    async def check():
        batcher = Batcher(1 << 16)
        before, poison, after = (queue(batcher, [row]) for row in (b"a", b"poison", b"b"))
        while batcher:
            batch = batcher.take(1000)
            batcher.retry(batch) if b"poison" in rows_of(batch) else echo(batcher, batch)
        assert (before.results, after.results) == ([b"a"], [b"b"])
        assert isinstance(poison.done.result(), Failed)

    asyncio.run(check())


def test_a_long_request_does_not_hold_up_a_short_one():
    async def check():
        batcher = Batcher(1 << 16)
        long, short = queue(batcher, [b"x" * 400] * 500), queue(batcher, [b"y"])
        for _ in range(2):
            echo(batcher, batcher.take(1000))
        assert short.done.done() and not long.done.done()

    asyncio.run(check())


def from_file(tmp_path, text, **flags):
    (tmp_path / "serve.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ServeOptions.parse({"config": tmp_path / "serve.toml", "models": [], **flags})


def test_flags_override_the_environment_and_the_file(tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    text = (
        'port = 1\r\napi-key = "filed"\r\nmax_workers = 3\r\npreload = true\r\nmax_body_bytes = "1MiB"\r\n'
        '[models.a]\r\nmodel = "local"\r\nmax_length = 64\r\nmax_workers = 1\r\npreload = false\r\n'
    )
    monkeypatch.setenv("MEMFIT_API_KEY", "inherited")
    found = from_file(
        tmp_path, text.encode("utf-8-sig"), port=0, preload=False, models=["owner/b", "c=owner/b"]
    )
    assert (found.port, found.api_key, found.max_body_bytes, found.host) == (0, "inherited", MIB, "127.0.0.1")
    named = [(name, one.model, one.max_workers, one.preload) for name, one in found.models.items()]
    assert named == [
        ("a", str(tmp_path / "local"), 1, False),
        ("owner/b", "owner/b", 3, True),
        ("c", "owner/b", 3, True),
    ]
    assert from_file(tmp_path, text.encode("utf-16"), api_key="given").api_key == "given"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nbugdet = '1GiB'", "line 2: 'bugdet' is not a setting here: did you mean budget"),
        ("[model.a]\nmodel = 'x'", "line 1: 'model' is not a setting"),
        ("[models.a]\nmodel = 'x'\n[models.b]\nmodel = 'x'\nport = 1", "line 5: .* move it above"),
        ("[models.a]\ntask = 'ner'", "needs a line such as model"),
        ("models = ['x']", "write each model as a table"),
        ("budget = 1GiB", "line 1.*go in quotes"),
        ("budget = '512'", "line 1: budget 512 has no unit"),
        ("budget = 512", "line 1: budget 512 has no unit"),
        ("port = '80'", "line 1: port takes a whole number"),
        ("stall_seconds = nan", "takes a number"),
        ("preload = 'yes'", "true or false"),
        ("api_key = ''", "API key is empty"),
        (b"# a\n# \xe9", "line 2: this is not UTF-8"),
        ("[models.bge-v1.5]\nmodel = 'x'", 'in quotes, as in .models."bge-v1.5"'),
        ("max_row_bytes = 5", "line 1: max_row_bytes must be from 1KiB"),
        ("[models.a]\nmodel = 'x'\ntop_k = 1.5", "line 3: top_k takes a whole number"),
        ("[models.a]\nmodel = 'x'\ndtype = 'float16'", "a: dtype float16 is not available"),
        ("device_budget = '1GiB'\n[models.a]\nmodel = 'x'", "every model is on the CPU"),
        ("", "nothing to serve"),
        ("[models.'a?b']\nmodel = 'x'", "a name starts with"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    with pytest.raises(memfit.InputError, match=words):
        from_file(tmp_path, text)
