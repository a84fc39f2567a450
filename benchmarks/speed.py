"""Embedding in memfit and in tuned peers, by turns on the same texts.

Every engine sees the same tokens, cut at 256, and times include tokenizing and pooling. Paragraphs are
WikiText's and queries are BANKING77's. The engines stay loaded, and are paused between their turns. A peer
sorts its texts by length, runs one stream per core, and goes on with the fastest of its settings. A peak is
that of a process that embeds the paragraphs.

`--chart FILE` draws the README's chart.
"""

import argparse
import random
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from chart import draw
from engines import (
    DTYPES,
    ENGINES,
    MODELS,
    Engine,
    Model,
    Setting,
    Workers,
    chosen,
    launcher,
    memfit_options,
    settings,
)
from harness import MEMFIT, MIB, MINILM, PEER, Bench, mib, row, table

_WORKLOADS = {
    "paragraphs": "WikiText paragraphs",
    "queries": "BANKING77 queries",
    "latency": "one query at a time",
}
_TRIAL_ROUNDS = 2  # after these, a peer goes on in its fastest setting alone
_MEMORY_SHARES = 5  # a peak is measured over so many turns' paragraphs
_DOES_NOT_FIT = 3


class Result(NamedTuple):
    setting: Setting
    seconds: np.ndarray  # a row for each round, and a column for each call
    vectors: np.ndarray

    @property
    def rounds(self) -> np.ndarray:
        return np.median(self.seconds, axis=1)

    @property
    def texts_a_second(self) -> float:
        return len(self.vectors) / self.seconds.sum()


Results = dict[Engine, Result]


def _texts(bench: Bench, workload: str) -> list[str]:
    texts = bench.paragraphs() if workload == "paragraphs" else bench.queries()
    random.Random(0).shuffle(texts)  # so that a few stand for all
    return texts


def speed(bench: Bench, workers: Workers, model: Model, workload: str) -> Results:
    """A shared machine's speed drifts within a minute, so the engines stay loaded and take short turns."""
    options, texts = bench.options, cycle(_texts(bench, workload))
    share = max(2, round(model.shares[workload] * options.scale))
    tried = {engine: settings(engine, model, workload, options) for engine in chosen(model, options)}
    running = [setting for group in tried.values() for setting in group]
    seconds, vectors = defaultdict(list), defaultdict(list)
    warm_up = list(islice(texts, max(2, share // 6)))
    for setting in running:
        workers.turn(setting, warm_up)
    for number in range(options.rounds):
        turn = list(islice(texts, share))
        for setting in reversed(running) if number % 2 else running:
            spent, found = workers.turn(setting, turn)
            seconds[setting].append(spent)
            vectors[setting].append(found)
        if number + 1 == min(_TRIAL_ROUNDS, options.rounds):
            total = {setting: np.median(seconds[setting], axis=1).sum() for setting in running}
            running = [min(group, key=total.get) for group in tried.values()]
    return {best.engine: Result(best, np.array(seconds[best]), np.vstack(vectors[best])) for best in running}


def _lead(ours: Result, rival: Result | None) -> str:
    if rival is None:
        return ""
    leads = rival.rounds / ours.rounds
    return f"{np.median(leads):.2f} ({leads.min():.2f} to {leads.max():.2f})"


def report(title: str, results: Results, latency: bool) -> None:
    """A lead is the median of the rounds' ratios, with their range. Above 1, memfit is faster."""
    rivals = {}
    for dtype in ("float32", "int8"):
        if peers := [engine for engine in results if engine.is_peer and engine.dtype == dtype]:
            best = min(peers, key=lambda engine: results[engine].rounds.sum())
            rivals[f"Lead over {best}"] = results[best]
    before = {engine.dtype: result for engine, result in results.items() if engine.kind == "before"}
    exact = results.get(Engine("memfit", "float32"))
    figures = ["Median ms", "Mean ms"] if latency else ["Texts/s"]
    leads = [*rivals, "Lead over memfit before"] if before else list(rivals)
    table(title, "Setting", *figures, *leads, "Mean cosine", "Lowest")
    for engine, result in results.items():
        if latency:
            cells = [f"{1000 * pick(result.seconds):.2f}" for pick in (np.median, np.mean)]
        else:
            cells = [f"{result.texts_a_second:.1f}"]
        cells += ["" if engine.is_peer else _lead(result, rival) for rival in rivals.values()]
        if before:
            cells.append(_lead(result, before.get(engine.dtype)) if engine.kind == "memfit" else "")
        cosines = (result.vectors * exact.vectors).sum(axis=1) if exact else None
        cells += [f"{pick(cosines):.6f}" if exact else "" for pick in (np.mean, np.min)]
        row(engine, result.setting, *cells)


def memory(bench: Bench, model: Model, timed: Results) -> dict[Engine, float]:
    """Each engine's peak in MiB: memfit's command at its ample budget, and a peer as it was timed."""
    options, peaks = bench.options, {}
    count = max(2, round(_MEMORY_SHARES * model.shares["paragraphs"] * options.scale))
    source = bench.write("texts.jsonl", [{"text": text} for text in _texts(bench, "paragraphs")[:count]])

    def command(engine: Engine, budget: str) -> list[object]:
        flags = [
            f"--{key.replace('_', '-')}={value}" for key, value in memfit_options(engine, budget).items()
        ]
        output = ["-o", bench.folder / "out.npy", "--overwrite"]
        return [*launcher(engine, options), *MEMFIT, model.name, source, *output, *flags]

    table(f"{model.name}: {count} paragraphs", "Setting", "Peak MiB")
    for engine in chosen(model, options):
        if engine.is_peer:
            setting = timed[engine].setting if timed else settings(engine, model, "paragraphs", options)[0]
            runs = {str(setting): bench.run(*setting.command, source, setting.batch_tokens)}
        else:
            ample, small = model.ample_budget, model.small_budget
            runs = {
                f"budget {ample}": bench.run(*command(engine, ample)),
                f"budget {small}": bench.run(*command(engine, small), statuses=(0, _DOES_NOT_FIT)),
            }
        for name, run in runs.items():
            if run.status == 0:
                row(engine, name, mib(run.peak_bytes))
                peaks.setdefault(engine, run.peak_bytes / MIB)
    return peaks


def one_row(bench: Bench) -> None:
    source = bench.write("one.jsonl", [{"text": "How long does a transfer take?"}])
    ours, theirs = [], []
    for _ in range(2):
        ours.append(bench.predict(MINILM, source)[0].seconds)
        theirs.append(bench.run(*PEER, "sentence-transformers", MINILM, source).seconds)
    table("One row, start to exit", "memfit", "sentence-transformers", "Ratio")
    row("seconds", f"{median(ours):.2f}", f"{median(theirs):.2f}", f"{median(ours) / median(theirs):.2f}")


def compare(bench: Bench, model: Model) -> None:
    options, timed = bench.options, defaultdict(dict)
    with Workers(bench.folder) as workers:
        for workload in options.workloads if "speed" in options.parts else []:
            timed[workload] = speed(bench, workers, model, workload)
            report(f"{model.name}: {_WORKLOADS[workload]}", timed[workload], workload == "latency")
    peaks = memory(bench, model, timed["paragraphs"]) if "memory" in options.parts else {}
    if options.chart and model.name == MINILM:
        panels = {
            _WORKLOADS[workload]: {
                str(engine): (peaks[engine], result.texts_a_second) for engine, result in results.items()
            }
            for workload, results in timed.items()
            if results and workload != "latency"
        }
        draw(panels, options.chart)


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag, choices in {
        "--parts": ["speed", "memory", "start"],
        "--embedders": list(MODELS),
        "--workloads": list(_WORKLOADS),
        "--engines": list(ENGINES),
        "--dtypes": DTYPES,
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of texts")
    cache = Path.home() / ".cache/memfit-benchmarks"
    parser.add_argument("--models", type=Path, default=cache, help="keeps the peers' converted models")
    parser.add_argument(
        "--before", type=Path, help="another tree's src folder, to run as the engine 'before'"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file in which to draw memory against speed")
    bench = Bench(__doc__, parser)
    options = bench.options
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.before and not (options.before / "memfit/__init__.py").is_file():
        parser.error(f"--before: {options.before} holds no memfit package")
    asked = {*options.parts, *options.embedders, *options.workloads}
    if options.chart and not asked >= {"speed", "memory", "minilm", "paragraphs"}:
        parser.error("--chart needs the speed and the memory of minilm on paragraphs")
    for key in options.embedders:
        if chosen(MODELS[key], options):
            compare(bench, MODELS[key])
    if "start" in options.parts:
        one_row(bench)


if __name__ == "__main__":
    main()
