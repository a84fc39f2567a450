"""all-MiniLM-L6-v2 in memfit, sentence-transformers and fastembed, by turns on the same texts."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from harness import MINILM, Bench, mib, row, table, working_seconds
from tokenizers import Tokenizer

_PEER = [sys.executable, Path(__file__).with_name("peers.py")]
# Each peer's default batch size, and a smaller one that pads less.
_PEERS = [("sentence-transformers", 32), ("sentence-transformers", 8), ("fastembed", 256), ("fastembed", 8)]


def flops(texts: list[str]) -> int:
    """Of MiniLM's matrix products, with no padding: 6 layers, 384 wide, 1,536 in the feed-forward block."""
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    lengths = [len(encoding) for encoding in tokenizer.encode_batch(texts)]
    return sum(6 * length * (8 * 384**2 + 4 * 384 * 1536 + 4 * 384 * length) for length in lengths)


def compare(bench: Bench, title: str, texts: list[str]) -> None:
    source = bench.write("texts.jsonl", [{"text": text} for text in texts])
    ours, theirs = bench.folder / "out.npy", bench.folder / "peer.npy"
    seconds, peaks, cosines, rates = defaultdict(list), {}, {}, []
    for _ in range(bench.options.rounds):
        rates.append(float(bench.run(*_PEER, "sgemm").stdout))
        for name, output in (("memfit", ours.name), ("memfit, to .jsonl", "out.jsonl")):
            run, receipt = bench.predict(MINILM, source, "--budget", "200MiB", output=output)
            seconds[name].append(working_seconds(receipt))
            peaks[name] = run.peak_bytes
        for engine, batch_size in _PEERS:
            run, name = bench.run(*_PEER, engine, source, theirs, batch_size), f"{engine}, batch {batch_size}"
            seconds[name].append(float(run.stdout))
            peaks[name], cosines[name] = run.peak_bytes, (np.load(ours) * np.load(theirs)).sum(axis=1).min()
    table(
        f"{len(texts):,} {title}", "Texts/s", "memfit's lead", "Share of sgemm", "Peak MiB", "Lowest cosine"
    )
    work = flops(texts)
    for name, timings in seconds.items():
        lead = median(theirs / ours for theirs, ours in zip(timings, seconds["memfit"], strict=True))
        share = median(work / spent / rate for spent, rate in zip(timings, rates, strict=True))
        cosine = f"{cosines[name]:.6f}" if name in cosines else ""
        row(
            name,
            f"{len(texts) / median(timings):.0f}",
            f"{lead:.2f}",
            f"{share:.0%}",
            mib(peaks[name]),
            cosine,
        )
    print(f"\nsgemm: {median(rates) / 1e9:.0f} GFLOP/s")


def one_row(bench: Bench) -> None:
    source = bench.write("one.jsonl", [{"text": "How long does a transfer take?"}])
    ours, theirs = [], []
    for _ in range(bench.options.rounds):
        ours.append(bench.predict(MINILM, source)[0].seconds)
        theirs.append(
            bench.run(*_PEER, "sentence-transformers", source, bench.folder / "peer.npy", 1).seconds
        )
    table("One row, start to exit", "memfit", "sentence-transformers", "Ratio")
    row("seconds", f"{median(ours):.2f}", f"{median(theirs):.2f}", f"{median(ours) / median(theirs):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    bench = Bench(__doc__, parser)
    compare(bench, "WikiText paragraphs", bench.paragraphs()[:600])
    compare(bench, "Banking77 queries", bench.queries())
    one_row(bench)
