"""all-MiniLM-L6-v2 in memfit, sentence-transformers and fastembed, by turns on the same texts."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from chart import Points, draw
from harness import MIB, MINILM, PEER, Bench, flops, mib, row, table, working_seconds

# Each peer's default batch size, and a smaller one that pads less.
_BATCH_SIZES = {"fastembed": (256, 8), "sentence-transformers": (32, 8)}
_OURS = "memfit in 200MiB"


def compare(bench: Bench, title: str, texts: list[str]) -> Points:
    """Only the nearest peer runs in every round; the rest, which take long, run in the first."""
    source = bench.write("texts.jsonl", [{"text": text} for text in texts])
    ours, theirs = bench.folder / "out.npy", bench.folder / "peer.npy"
    smallest = bench.predict(MINILM, source, "--budget", "1MiB", output=ours.name)[1]["smallest_budget_bytes"]
    seconds, peaks, cosines, rates = defaultdict(list), {}, {}, []
    for turn in range(bench.options.rounds):
        rates.append(bench.sgemm_rate())
        budgets = {} if turn else {f"memfit in {mib(smallest)}MiB": f"{smallest}B"}
        for name, budget in (budgets | {_OURS: "200MiB"}).items():
            run, receipt = bench.predict(MINILM, source, "--budget", budget, output=ours.name)
            seconds[name].append(working_seconds(receipt))
            peaks[name] = run.peak_bytes
        for engine in ["fastembed"] if turn else _BATCH_SIZES:
            for size in _BATCH_SIZES[engine]:
                run, name = bench.run(*PEER, engine, source, theirs, size), f"{engine}, batch {size}"
                seconds[name].append(float(run.stdout))
                peaks[name] = run.peak_bytes
                cosines[name] = f"{(np.load(ours) * np.load(theirs)).sum(axis=1).min():.6f}"
    table(title, "Texts/s", "memfit's lead", "By round", "Share of sgemm", "Peak MiB", "Lowest cosine")
    work, speeds = flops(MINILM, texts, 256), {}
    for name, timings in seconds.items():
        leads = [spent / best for spent, best in zip(timings, seconds[_OURS], strict=False)]
        share = median(work / spent / rate for spent, rate in zip(timings, rates, strict=False))
        speeds[name] = len(texts) / median(seconds[_OURS]) / median(leads)
        figures = f"{speeds[name]:.0f}", f"{median(leads):.2f}", ", ".join(f"{lead:.2f}" for lead in leads)
        row(name, *figures, f"{share:.0%}", mib(peaks[name]), cosines.get(name, ""))
    print("\nsgemm, GFLOP/s:", *(f"{rate / 1e9:.0f}" for rate in rates))
    shown = {name: name for name in speeds if name not in cosines}
    for engine in _BATCH_SIZES:
        shown[engine] = max((name for name in speeds if name.startswith(engine)), key=speeds.get)
    return {label: (peaks[name] / MIB, speeds[name]) for label, name in shown.items()}


def one_row(bench: Bench) -> None:
    source = bench.write("one.jsonl", [{"text": "How long does a transfer take?"}])
    ours, theirs = [], []
    for _ in range(2):
        ours.append(bench.predict(MINILM, source)[0].seconds)
        theirs.append(bench.run(*PEER, "sentence-transformers", source, bench.folder / "peer.npy", 1).seconds)
    table("One row, start to exit", "memfit", "sentence-transformers", "Ratio")
    row("seconds", f"{median(ours):.2f}", f"{median(theirs):.2f}", f"{median(ours) / median(theirs):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file in which to draw memory against speed")
    bench = Bench(__doc__, parser)
    # A judge that polls takes CPU, and slows most the engines whose threads wait for each other. Each engine
    # is one process, so the kernel's own peak will do.
    bench.options.judge = None
    corpora = {"WikiText paragraphs": bench.paragraphs()[:600], "BANKING77 queries": bench.queries()}
    titled = {f"{len(texts):,} {name}": texts for name, texts in corpora.items()}
    panels = {title: compare(bench, title, texts) for title, texts in titled.items()}
    if bench.options.chart:
        draw(panels, bench.options.chart)
    one_row(bench)
