"""Random jobs at random budgets, and jobs stopped at random moments. Exits with 1 if any promise breaks.

Each job runs on a small random model at the budget that its refusal names, at up to 40 MiB more, and at an
ample one. Others are stopped by SIGKILL, SIGTERM or a limit on the size of files, and are then run again.
"""

import argparse
import itertools
import json
import shutil
import sys
from collections import Counter, defaultdict

from harness import Bench, row, table

from support.command import MEMFIT, Run
from support.models import Zoo
from support.trials import JOBS, LARGE_JOBS, try_budgets, try_serving, try_stops


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=100)
    every = [*JOBS, *LARGE_JOBS, "serve"]
    parser.add_argument("--jobs", nargs="+", choices=every, default=["predict", *every])
    parser.add_argument("--seed", type=int, default=0, help="the first; each job takes the next")
    bench = Bench(__doc__, parser)
    zoo, folder, breaches = Zoo(bench.folder / "models"), bench.folder / "trial", Counter()

    def judged(verb, *arguments, **options):
        receipt = bench.folder / "receipt.json"
        done = bench.run(*MEMFIT, verb, *arguments, "--receipt", receipt, statuses=(0, 1, 2, 3), **options)
        fields = json.loads(receipt.read_text()) if done.status == 0 else None
        return Run(done.status, done.stdout, done.stderr, done.peak_bytes, fields)

    def budgets(job, *trial):
        if job == "serve":
            return try_serving(*trial, judge=bench.options.judge)
        return try_budgets(job, *trial, runner=judged)

    def trials(attempt, jobs, is_enough):
        found = defaultdict(list)
        for seed, job in enumerate(itertools.cycle(jobs), bench.options.seed):
            if is_enough([each for outcomes in found.values() for each in outcomes]) or breaches.total() > 20:
                break
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                found[job] += (outcomes := attempt(job, seed, zoo, folder))
                print(f"{attempt.__name__}({job!r}, {seed}): {outcomes}", file=sys.stderr, flush=True)
            except AssertionError as breach:
                breaches[job] += 1
                print(f"{attempt.__name__}({job!r}, {seed}): {str(breach)[:1500]}", flush=True)
        return found

    jobs = bench.options.jobs
    shares = trials(budgets, jobs, lambda runs: len(runs) >= bench.options.runs)
    writing = [job for job in jobs if job != "serve"]
    stops = trials(try_stops, writing, lambda ways: ways.count("SIGKILL") >= bench.options.kills)
    table("Job", "Runs", "Highest share of a budget", "SIGKILL", "SIGTERM", "Full disk", "Breaches")
    for job in dict.fromkeys(jobs):
        counts = [stops[job].count(way) for way in ("SIGKILL", "SIGTERM", "full disk")]
        row(f"`{job}`", len(shares[job]), f"{max(shares[job], default=0):.0%}", *counts, breaches[job])
    raise SystemExit(bool(breaches))


if __name__ == "__main__":
    main()
