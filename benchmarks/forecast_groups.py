"""Measures covariates, joint forecasts and backtests with Chronos-2. Each part prints its own table."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from forecast import FORECAST, SECOND, ett, quantiles
from harness import MIB, Bench, mib, row, table

PEER = [sys.executable, Path(__file__).with_name("forecast_groups_peer.py")]
HORIZON = 96


def load(bench: Bench, points: int, start: int = 0) -> pd.DataFrame:
    """ETTh1's own numbers, for `points` hours and a horizon more."""
    whole = pd.read_csv(bench.options.data / "ett/ETTh1.csv", parse_dates=["date"])
    return whole.rename(columns={"date": "time"})[start : start + points + HORIZON].reset_index(drop=True)


def with_future(frame: pd.DataFrame, *unknown: str) -> pd.DataFrame:
    frame = frame.copy()
    frame.loc[len(frame) - HORIZON :, list(unknown)] = np.nan
    return frame


def many_covariates(bench: Bench, points: int) -> tuple[pd.DataFrame, list[str]]:
    """100 of them: the six loads, each at several lags. Half are known ahead."""
    loads = load(bench, points + 17).iloc[:, 1:7].to_numpy()
    lagged = {f"c{at}": loads[at // 6 :, at % 6][: points + HORIZON] for at in range(100)}
    frame = pd.concat([load(bench, points)[["time", "OT"]], pd.DataFrame(lagged)], axis=1)
    return with_future(frame, "OT", *list(lagged)[50:]), ["--covariates", ",".join(lagged)]


def makers(bench: Bench) -> None:
    frame = load(bench, 2048)
    mixed = with_future(frame.assign(day=frame["time"].dt.day_name()), "OT", "MUFL", "LUFL", "LULL")
    shops = [load(bench, 512 - 9 * at, 700 * at)[["time", "OT", "HUFL"]].assign(id=at) for at in range(16)]
    long = pd.concat(with_future(one.assign(day=one["time"].dt.day_name()), "OT") for one in shops)
    by_id = ["--id-column", "id", "--covariates", "HUFL,day"]
    jobs = [
        ("1 series, 7 covariates, 2,048", mixed, "OT", ["--covariates", "HUFL,HULL,MUFL,MULL,LUFL,LULL,day"]),
        ("7 columns jointly, 2,048", frame[:2048], ",".join(frame.columns[1:]), ["--joint"]),
        ("16 series, 2 covariates each, jointly, to 512", long, "OT", [*by_id, "--joint"]),
        (
            "1 series, 100 covariates, 512",
            many_covariates(bench, 512)[0],
            "OT",
            many_covariates(bench, 512)[1],
        ),
    ]
    table("Job, and its past steps", "Difference", "Peak", "With 256 MiB", "Makers'", "Seconds", "Makers'")
    source, theirs = bench.folder / "in.csv", bench.folder / "theirs.csv"
    for name, given, targets, flags in (jobs[int(at)] for at in bench.options.jobs):
        given.to_csv(source, index=False)
        peer = bench.run(*PEER, SECOND, source, theirs, HORIZON, targets, "--joint" in flags)
        spreads = (given.groupby("id") if "id" in given else given)[targets.split(",")].std().to_numpy()
        runs, difference = [], 0
        for budget in ((), ("--budget", "256MiB")):
            asked = ["--horizon", HORIZON, *flags, *budget]
            runs.append(bench.predict(SECOND, source, *asked, output="ours.csv", command=FORECAST)[0])
            apart = np.abs(quantiles(bench.folder / "ours.csv") - quantiles(theirs)).reshape(spreads.size, -1)
            difference = max(difference, (apart.max(axis=1) / spreads.ravel()).max())
        peaks = [mib(run.peak_bytes) for run in (*runs, peer)]
        row(name, f"{difference:.0e}", *peaks, f"{runs[0].seconds:.1f}", f"{peer.seconds:.1f}")


def smallest(bench: Bench) -> None:
    table("Past steps of 100 covariates", "Budget named", "Planned", "Peak", "Seconds")
    for points in map(int, bench.options.points.split(",")):
        given, flags = many_covariates(bench, points)
        given.to_csv(source := bench.folder / "in.csv", index=False)
        flags += ["--horizon", HORIZON, "--budget"]
        named = bench.predict(SECOND, source, *flags, "1MiB", command=FORECAST)[1]["smallest_budget_bytes"]
        run, receipt = bench.predict(SECOND, source, *flags, f"{named // MIB}MiB", command=FORECAST)
        row(
            f"{points:,}",
            mib(named),
            mib(receipt["planned_peak_bytes"]),
            mib(run.peak_bytes),
            f"{run.seconds:.0f}",
        )


def backtest(bench: Bench) -> None:
    frame = load(bench, 14_400 - HORIZON)
    frame.iloc[:, 1:] = ett(bench)[:14_400]
    frame.to_csv(source := bench.folder / "in.csv", index=False)
    table("Forecast", "MSE", "MAE", "MASE", "Under q0.1", "Under q0.9", "Seconds")
    for name, flags in (("Each series alone", ()), ("--joint", ("--joint",))):
        flags = ("--horizon", HORIZON, "--context", 512, "--backtest", 30, *flags)
        run, receipt = bench.predict(SECOND, source, *flags, command=FORECAST)
        scores = receipt["scores"]
        for own in (scores, scores["seasonal_naive"])[: 1 + ("--joint" in flags)]:
            errors = (f"{own[key]:.4f}" for key in ("mse", "mae", "mase"))
            shares = (f"{own['coverage'][level]:.1%}" for level in ("0.1", "0.9"))
            called, seconds = (name, f"{run.seconds:.0f}") if own is scores else ("Seasonal naive", "")
            row(called, *errors, *shares, seconds)


PARTS = {part.__name__: part for part in (makers, smallest, backtest)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--jobs", default="0123", help="of `makers`, by their numbers")
    parser.add_argument("--points", default="512,2048", help="of `smallest`")
    bench = Bench(__doc__, parser)
    for name in bench.options.parts.split(","):
        PARTS[name](bench)
