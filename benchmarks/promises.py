"""Random jobs at random budgets, and jobs stopped at random moments. Exits with 1 if any promise breaks."""

import argparse
import itertools
import json
import shutil
from collections import Counter

from harness import Bench, row, table

from support.command import MEMFIT, Run
from support.models import Zoo
from support.trials import VERBS, try_budgets, try_stops


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first; each job takes the next")
    bench = Bench(__doc__, parser)
    zoo, folder, breaches = Zoo(bench.folder / "models"), bench.folder / "trial", Counter()

    def judged(verb, *arguments, **options):
        receipt = bench.folder / "receipt.json"
        done = bench.run(*MEMFIT, verb, *arguments, "--receipt", receipt, statuses=(0, 1, 2, 3), **options)
        fields = json.loads(receipt.read_text()) if done.status == 0 else None
        return Run(done.status, done.stdout, done.stderr, done.peak_bytes, fields)

    def trials(attempt, is_enough, **options):
        found = {verb: [] for verb in VERBS}
        for seed, verb in enumerate(itertools.cycle(["predict", *VERBS]), bench.options.seed):
            if is_enough([each for outcomes in found.values() for each in outcomes]) or breaches.total() > 20:
                break
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                found[verb] += attempt(verb, seed, zoo, folder, **options)
            except AssertionError as breach:
                breaches[verb] += 1
                print(f"{attempt.__name__}({verb!r}, {seed}): {str(breach)[:1500]}", flush=True)
        return found

    shares = trials(try_budgets, lambda runs: len(runs) >= bench.options.runs, runner=judged)
    stops = trials(try_stops, lambda ways: ways.count("SIGKILL") >= bench.options.kills)
    table("Job", "Runs", "Highest share of a budget", "SIGKILL", "SIGTERM", "Full disk", "Breaches")
    for verb in VERBS:
        counts = [stops[verb].count(way) for way in ("SIGKILL", "SIGTERM", "full disk")]
        row(f"`{verb}`", len(shares[verb]), f"{max(shares[verb], default=0):.0%}", *counts, breaches[verb])
    raise SystemExit(bool(breaches))


if __name__ == "__main__":
    main()
