"""Measures `memfit forecast` and served forecasters. Each part prints its own table.

`accuracy` forecasts 96 steps from 512 points of ETTh1. `speed` has both engines read one long CSV of such
windows and write a CSV, with start-up included.
"""

import argparse
import json
import random
import sys
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from harness import MIB, MINILM, Bench, Measured, mib, row, table
from serve import RERANKER, SERVE, serving
from serve_load import Call, closed_loop, latency_ms, span_seconds

FORECAST = [sys.executable, "-m", "memfit", "forecast"]
PEER = [sys.executable, Path(__file__).with_name("forecast_peer.py")]
TINY, SMALL, SECOND = "amazon/chronos-bolt-tiny", "amazon/chronos-bolt-small", "amazon/chronos-2"
AINODE_MIB = {"sundial": 1243, "timer": 1027}
CONTEXT = 512


def ett(bench: Bench) -> np.ndarray:
    """[hour, series], each standardised by its first 8,640 hours."""
    values = np.loadtxt(bench.options.data / "ett/ETTh1.csv", delimiter=",", skiprows=1, usecols=range(1, 8))
    return (values - values[:8640].mean(0)) / values[:8640].std(0)


def windows(bench: Bench, number: int, points: int = CONTEXT) -> list[np.ndarray]:
    values = ett(bench).round(4)
    return [values[at // 7 % (len(values) - points) :][:points, at % 7] for at in range(number)]


def write_long(bench: Bench, histories: list[np.ndarray], interleaved: bool = False) -> Path:
    hours = np.datetime64("2024-01-01T00:00:00") + np.arange(len(histories[0])).astype("m8[h]")
    times, path = np.datetime_as_string(hours).tolist(), bench.folder / "long.csv"
    with path.open("w") as file:
        file.write("id,time,value\n")
        if interleaved:
            for time, values in zip(times, np.array(histories).T, strict=True):
                file.writelines(f"s{at},{time},{value}\n" for at, value in enumerate(values.tolist()))
        else:
            for at, history in enumerate(histories):
                pairs = zip(times, history.tolist(), strict=True)
                file.writelines(f"s{at},{time},{value}\n" for time, value in pairs)
    return path


def forecast(bench: Bench, model: object, source: Path, horizon: int, *flags: object) -> tuple[Measured, Any]:
    flags = ("--id-column", "id", "--horizon", horizon, *flags)
    return bench.predict(model, source, *flags, output="ours.csv", command=FORECAST)


def quantiles(path: Path) -> np.ndarray:
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=(-3, -2, -1))


def random_model(bench: Bench, family: str) -> Path:
    from support.forecasters import PUBLISHED, make_forecaster

    if not (bench.folder / family).exists():
        make_forecaster(bench.folder / family, family, PUBLISHED)
    return bench.folder / family


def accuracy(bench: Bench) -> None:
    values, horizon = ett(bench), 96
    cuts = [(start, column) for start in range(11_520, 14_400, horizon) for column in range(7)]
    histories = [values[start - CONTEXT : start, column] for start, column in cuts]
    truth = np.concatenate([values[start : start + horizon, column] for start, column in cuts])
    source = write_long(bench, histories)
    table("Model", "MSE", "Makers' MSE", "Largest difference", "Seconds", "Makers'", "Peak", "Makers'")
    for model in (TINY, SMALL, SECOND):
        run, _ = forecast(bench, model, source, horizon, "--budget", "700MiB")
        peer = bench.run(*PEER, model, source, bench.folder / "theirs.csv", horizon)
        ours, theirs = quantiles(bench.folder / "ours.csv"), quantiles(bench.folder / "theirs.csv")
        errors = [f"{np.mean((one[:, 1] - truth) ** 2):.4f}" for one in (ours, theirs)]
        costs = f"{run.seconds:.0f}", f"{peer.seconds:.0f}", mib(run.peak_bytes), mib(peer.peak_bytes)
        row(model, *errors, f"{np.abs(ours - theirs).max():.1e}", *costs)
    repeated = np.concatenate([np.tile(history[-24:], horizon // 24) for history in histories])
    row("repeat the last day", f"{np.mean((repeated - truth) ** 2):.4f}", *[""] * 6)


def speed(bench: Bench) -> None:
    number, horizon = bench.options.series, 64
    source = write_long(bench, windows(bench, number))
    table(
        f"{number:,} series, {mib(source.stat().st_size)} MiB", "Seconds", "Series/s", "In the model", "Peak"
    )
    for engine in bench.options.engines.split(","):
        if engine == "memfit":
            run, receipt = forecast(bench, SMALL, source, horizon, "--budget", "700MiB")
            seconds = receipt["stages"]["model"] + receipt["stages"]["write"]  # they overlap
        else:
            run = bench.run(*PEER, SMALL, source, bench.folder / "theirs.csv", horizon)
            seconds = float(run.stdout)
        row(
            engine, f"{run.seconds:.0f}", f"{number / run.seconds:.0f}", f"{seconds:.0f}", mib(run.peak_bytes)
        )


def budgets(bench: Bench) -> None:
    table("Model", "Series, context, horizon", "Budget", "Plan", "Planned", "Peak")
    jobs = [
        (SMALL, 100, 2048, 64, False),
        (SECOND, 4, 8192, 1024, False),
        ("sundial", 4, 2880, 1440, False),
        ("timer", 32, 2880, 2880, False),
        (TINY, 3000, 2048, 8, True),
    ]
    for name, number, points, horizon, is_large in jobs:
        source = write_long(bench, windows(bench, number, points), interleaved=is_large)
        model = random_model(bench, name) if name in AINODE_MIB else name
        flags = ("--context", 64) if is_large else ()
        smallest = forecast(bench, model, source, horizon, *flags, "--budget", "1MiB")[1][
            "smallest_budget_bytes"
        ]
        for budget in (smallest // MIB, 700)[: 2 - is_large]:
            run, receipt = forecast(bench, model, source, horizon, *flags, "--budget", f"{budget}MiB")
            plan, size = receipt["plan"], f", {mib(source.stat().st_size)} MiB of CSV" * is_large
            way = f"{plan['weights']}, {plan['threads']} × {plan['batch_tokens']}"
            shape = f"{number:,}, {points:,}, {horizon:,}{size}"
            row(name, shape, budget, way, mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes))


def ask(name: str, histories: list[np.ndarray], horizon: int) -> Call:
    body = {"inputs": [history.tolist() for history in histories], "parameters": {"horizon": horizon}}
    return Call(f"/models/{name}/predict", body, name)


def pools(bench: Bench) -> None:
    histories = windows(bench, 8, 2880)
    table("Model", "AINode reserves", "Budget", "Workers", "Weights", "Statuses", "p50 ms", "Peak")
    for family, reserved in AINODE_MIB.items():
        for budget in (800, 320):
            command = [*SERVE, f"m={random_model(bench, family)}", "--budget", f"{budget}MiB", "--preload"]
            with serving(bench, *command) as server:
                calls = (ask("m", [one], 96 if at % 4 else 2880) for at, one in enumerate(histories))
                done = closed_loop(server.port, calls, 4)
                pool = server.get("/pools")["models"]["m"]
            plan = budget, len(pool["workers"]), "resident" if "resident" in pool["why"] else "streamed"
            statuses = dict(Counter(call.status for call in done))
            row(family, f"{reserved:,}", *plan, statuses, latency_ms(done, 0.5), mib(server.peak_bytes))


def together(bench: Bench) -> None:
    paragraphs, queries, histories, rng = (
        bench.paragraphs(),
        bench.queries(),
        windows(bench, 700),
        random.Random(0),
    )
    makers = [
        lambda: Call("/embed", {"inputs": rng.sample(paragraphs, 2)}, "embedder"),
        lambda: Call("/rerank", {"query": rng.choice(queries), "texts": rng.sample(queries, 8)}, "reranker"),
        lambda: ask("forecaster", rng.sample(histories, 8), 64),
    ]
    with serving(
        bench, *SERVE, MINILM, RERANKER, f"forecaster={TINY}", "--budget", "900MiB", "--preload"
    ) as server:
        alone = closed_loop(server.port, iter([ask("forecaster", histories[:8], 64)]), 1)[0]
        done = closed_loop(server.port, (rng.choice(makers)() for _ in count()), 32, bench.options.seconds)
        again = closed_loop(server.port, (ask("forecaster", [one], 64) for one in histories[:8]), 8)
    table("Model", "Requests", "Statuses", "Requests/s", "p50 ms", "p99 ms")
    for name in ("embedder", "reranker", "forecaster"):
        own = [call for call in done if call.note == name]
        statuses, rate = dict(Counter(call.status for call in own)), f"{len(own) / span_seconds(done):.1f}"
        row(name, len(own), statuses, rate, latency_ms(own, 0.5), latency_ms(own, 0.99))
    again.sort(key=lambda call: call.started)
    first, second = (
        [one["forecast"] for call in calls for one in json.loads(call.answer)["results"]]
        for calls in ([alone], again)
    )
    difference = np.abs(np.subtract(first, second)).max()
    print(f"\npeak {mib(server.peak_bytes)} MiB; in other batches, forecasts differ by {difference:.0e}")


PARTS = {part.__name__: part for part in (accuracy, speed, budgets, pools, together)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--series", type=int, default=10_000, help="of `speed`")
    parser.add_argument("--engines", default="memfit,chronos-forecasting", help="of `speed`")
    parser.add_argument("--seconds", type=float, default=45, help="of `together`")
    bench = Bench(__doc__, parser)
    for name in bench.options.parts.split(","):
        PARTS[name](bench)
