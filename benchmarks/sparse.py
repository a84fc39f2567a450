"""Sparse vectors over bert-base-uncased, beside sentence-transformers' SparseEncoder.

The texts are short queries, paragraphs and one of 512 tokens. The peer's speed is the better of batches of 4
and 16, and its peak is for both. Loading is left out. The published row is memfit's in 160MiB.
"""

import json
import sys
import timeit
from pathlib import Path

import numpy as np
from harness import Bench, mib, row, table, working_seconds

import memfit

MODEL = "google-bert/bert-base-uncased"
_PEER = [sys.executable, Path(__file__).with_name("sparse_peer.py")]
_PEER_BATCHES = "4,16"  # it pads each batch, so large ones are slow on a CPU


def main() -> None:
    bench = Bench(__doc__)
    paragraphs = bench.paragraphs()
    texts = [" ".join(paragraphs[100:110]), *paragraphs[:24], *bench.queries()[:75]]
    source, saved = bench.write("texts.jsonl", [{"text": text} for text in texts]), bench.folder / "peer.npy"
    peer = bench.run(*_PEER, MODEL, source, saved, _PEER_BATCHES)
    theirs, (seconds, alone) = np.load(saved), map(float, peer.stdout.split())
    print(f"{len(texts)} texts, with {np.count_nonzero(theirs) // len(texts):,} entries each on average")
    table("", "Budget", "Peak MiB", "Texts/s", "Largest difference")
    row("sentence-transformers", "", mib(peer.peak_bytes), f"{len(texts) / seconds:.1f}", "")
    smallest = bench.predict(MODEL, source, "--task", "sparse", "--budget", "1MiB")[1][
        "smallest_budget_bytes"
    ]
    for budget in (f"{mib(smallest)}MiB", "160MiB", "1GiB"):
        run, receipt = bench.predict(MODEL, source, "--task", "sparse", "--budget", budget)
        ours = np.zeros_like(theirs)
        with (bench.folder / "out.jsonl").open() as file:
            for vector, line in zip(ours, file, strict=True):
                found = json.loads(line)["sparse_embedding"]
                vector[found["indices"]] = found["values"]
        speed, gap = len(texts) / working_seconds(receipt), np.abs(ours - theirs).max()
        row(
            f"memfit, {receipt['plan']['weights']}", budget, mib(run.peak_bytes), f"{speed:.1f}", f"{gap:.1e}"
        )
    with memfit.load(MODEL, task="sparse", budget="1GiB") as model:
        own = np.median(timeit.repeat(lambda: list(model.predict(texts[-1:])), number=1, repeat=9))
    print(f"\nOne query: {1000 * own:.0f} ms, and {1000 * alone:.0f} ms in sentence-transformers")


if __name__ == "__main__":
    main()
