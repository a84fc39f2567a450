"""all-MiniLM-L6-v2 in memfit, sentence-transformers and fastembed, by turns on the same texts."""

import argparse
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from chart import Points, draw
from harness import MIB, MINILM, PEER, Bench, mib, row, table

# Each peer's default batch size, and a smaller one that pads less.
_PEERS = [("fastembed", 256), ("fastembed", 8), ("sentence-transformers", 32), ("sentence-transformers", 8)]
_PEERS += [("tuned fastembed", 128), ("tuned fastembed", 384)]  # in tokens
_OURS = "memfit", 0
Engine = tuple[str, int]


def _name(engine: Engine) -> str:
    return f"{engine[0]}, batch {engine[1]}" if engine[1] else engine[0]


def memory(bench: Bench, title: str, texts: list[str]) -> dict[Engine, float]:
    source = bench.write("texts.jsonl", [{"text": text} for text in texts])
    ours, theirs = bench.folder / "out.npy", bench.folder / "peer.npy"
    peaks = {_OURS: bench.predict(MINILM, source, "--budget", "200MiB", output=ours.name)[0].peak_bytes}
    table(f"{len(texts):,} {title}", "Peak MiB", "Lowest cosine")
    row(_name(_OURS), mib(peaks[_OURS]), "")
    for peer in _PEERS:
        peaks[peer] = bench.run(*PEER, peer[0], source, theirs, peer[1]).peak_bytes
        row(_name(peer), mib(peaks[peer]), f"{(np.load(ours) * np.load(theirs)).sum(axis=1).min():.6f}")
    return {engine: peak / MIB for engine, peak in peaks.items()}


def speed(bench: Bench, title: str, texts: list[str], share: int) -> dict[Engine, float]:
    """A shared machine's speed drifts within a minute, so the engines stay loaded and take short turns."""
    source, seconds = bench.write("texts.jsonl", [{"text": text} for text in texts]), defaultdict(list)
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        running = {
            engine: stack.enter_context(
                subprocess.Popen([*PEER, engine[0], source, "-", str(engine[1])], **pipes)
            )
            for engine in (_OURS, *_PEERS)
        }

        def turn(engine: Engine, start: int, stop: int) -> float:
            print(start, stop, file=running[engine].stdin)
            return float(running[engine].stdout.readline())

        for engine in running:
            turn(engine, 0, 8)
        for number in range(bench.options.rounds):
            start = number % (len(texts) // share) * share
            for engine in reversed(running) if number % 2 else running:
                seconds[engine].append(turn(engine, start, start + share))
    table(f"{title}, {share} a turn", "Texts/s", "memfit's lead", "Least", "Most")
    speeds = {}
    for engine, timings in seconds.items():
        leads = [spent / ours for spent, ours in zip(timings, seconds[_OURS], strict=True)]
        speeds[engine] = share / median(seconds[_OURS]) / median(leads)
        row(_name(engine), f"{speeds[engine]:.0f}", *(f"{pick(leads):.2f}" for pick in (median, min, max)))
    return speeds


def _points(peaks: dict[Engine, float], speeds: dict[Engine, float]) -> Points:
    """Each engine at its faster batch size."""
    return {engine[0]: (peaks[engine], speeds[engine]) for engine in sorted(speeds, key=speeds.get)}


def one_row(bench: Bench) -> None:
    source = bench.write("one.jsonl", [{"text": "How long does a transfer take?"}])
    ours, theirs = [], []
    for _ in range(2):
        ours.append(bench.predict(MINILM, source)[0].seconds)
        theirs.append(bench.run(*PEER, "sentence-transformers", source, bench.folder / "peer.npy", 1).seconds)
    table("One row, start to exit", "memfit", "sentence-transformers", "Ratio")
    row("seconds", f"{median(ours):.2f}", f"{median(theirs):.2f}", f"{median(ours) / median(theirs):.2f}")


if __name__ == "__main__":
    parts = ["speed", "memory", "start"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file in which to draw memory against speed")
    bench, panels = Bench(__doc__, parser), {}
    for title, texts, share in (
        ("WikiText paragraphs", bench.paragraphs()[:600], 120),
        ("BANKING77 queries", bench.queries(), 600),
    ):
        speeds = speed(bench, title, texts, share) if "speed" in bench.options.parts else {}
        if "memory" in bench.options.parts:
            panels[title] = _points(memory(bench, title, texts), speeds)
    if bench.options.chart and panels and all(panels.values()):
        draw(panels, bench.options.chart)
    if "start" in bench.options.parts:
        one_row(bench)
