"""Sizing a server for a load: the arithmetic against queueing theory, and the dry run against its plan."""

import random
from statistics import fmean

import pytest

import memfit
from memfit.serve.server.sizing import RequestCost, cores_for, latencies, replicas_for
from support.command import MIB, run


@pytest.mark.parametrize("load", [0.1, 0.4, 0.7])
def test_one_core_with_no_batches_waits_as_pollaczek_and_khinchine_say(load):
    seconds = 0.02
    found = latencies(RequestCost(0.002, 0.018, 0.018, 1), load / seconds, 1)
    assert fmean(found) == pytest.approx(seconds * (1 + load / (2 * (1 - load))), rel=0.05)


def test_the_cores_are_the_fewest_that_leave_a_quarter_spare():
    rng = random.Random(0)
    for _ in range(500):
        shared, rate = 10 ** rng.uniform(-4, 0), 10 ** rng.uniform(-1, 4)
        cost = RequestCost(10 ** rng.uniform(-4, -3), shared * rng.uniform(1, 4), shared, rng.uniform(1, 30))
        cores = cores_for(cost, each := rate / replicas_for(cost, rate))
        assert each <= 0.75001 * cost.capacity(cores)
        assert cores == 1 or each > 0.75 * cost.capacity(cores - 1)
        assert 0 < cost.batch_seconds(1) <= cost.batch_seconds(2)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embed", "rerank", "qa", "ner", "fill-mask"])
def test_the_named_budget_gives_each_named_core_a_worker(zoo, task):
    def receipt(*flags):
        done = run("serve", f"m={zoo('bert', task)}", "--dry-run", *flags)
        assert done.status == 0, done.stderr
        return done.receipt, done.stdout

    found, printed = receipt("--rate", 20_000, "--length", 100, "--threads", 1)
    sizing, budget = found["sizing"], f"{found['sizing']['budget_bytes'] // MIB}MiB"
    assert abs(sizing["tokens"] - 100) <= 2 and f"a budget of {budget}" in printed
    assert sizing["requests_per_second"] > 20_000 and 0 < sizing["latency_ms"] <= sizing["p99_latency_ms"]
    assert f"a limit of {sizing['safe_limit_bytes'] // MIB}MiB" in printed
    assert 0.8 * sizing["safe_limit_bytes"] > sizing["budget_bytes"]  # the default budget
    planned, printed = receipt("--budget", budget, "--threads", sizing["cores"])
    assert f"limit   {planned['safe_limit_bytes'] // MIB}MiB" in printed
    assert planned["plan"]["models"]["m"]["workers"] == sizing["cores"] and "sizing" not in planned


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"rate": 5, "length": 16}, "give all of --dry-run"),
        ({"rate": 5, "dry_run": True}, "give all of --dry-run"),
        ({"rate": 0, "length": 16, "dry_run": True}, "--rate takes a number"),
        ({"rate": 5, "length": 16, "dry_run": True, "models": ["o/a", "o/b"]}, "sizes one model"),
    ],
)
def test_what_cannot_be_sized_is_refused(keywords, words):
    with pytest.raises(memfit.InputError, match=words):
        memfit.serve(**{"models": "o/a"} | keywords)
