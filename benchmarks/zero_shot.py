"""Zero-shot classification with DeBERTa-v3 in 192MiB, beside transformers' pipeline.

There are four labels, and start-up is left out. The published lead is over the peer's faster batch size.
"""

import argparse
import json
import sys
from pathlib import Path

from harness import Bench, mib, row, table, working_seconds

from support.models import DEBERTA

_PEER = [sys.executable, Path(__file__).with_name("zero_shot_peer.py")]
_LABELS = "cards,transfers,history,sport"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-sizes", default="1,16", help="the peer's; its own default is 1")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int16", "int8"])
    parser.add_argument("--every", type=int, default=100, help="takes one query in so many")
    bench = Bench(__doc__, parser)
    step = bench.options.every
    texts = {"queries": bench.queries()[::step], "paragraphs": bench.paragraphs()[:: 3 * step]}
    sources = [bench.write(f"{kind}.jsonl", [{"text": text} for text in texts[kind]]) for kind in texts]
    peer = bench.run(*_PEER, DEBERTA, _LABELS, bench.options.batch_sizes, *sources)
    print(f"The peer's peak is {mib(peer.peak_bytes)} MiB.")
    memory = "Smallest budget MiB", "Planned", "Peak"
    table("Texts, tokens", "Type", "Largest difference", *memory, "Seconds", "Lead, by the peer's batch size")
    for source, theirs in zip(sources, map(json.loads, peer.stdout.splitlines()), strict=True):
        for dtype in bench.options.dtypes:
            flags = ["--task", "zero-shot", "--labels", _LABELS, "--top-k", 4, "--budget", "192MiB"]
            run, receipt = bench.predict(DEBERTA, source, *flags, "--dtype", dtype)
            ours = map(json.loads, (bench.folder / "out.jsonl").read_text().splitlines())
            differences = (
                abs(found["score"] - scores[found["label"]])
                for written, scores in zip(ours, theirs["scores"], strict=True)
                for found in written["classification"]
            )
            seconds = working_seconds(receipt)
            row(
                f"{len(theirs['scores'])} {source.stem}, {receipt['tokens']}",
                dtype,
                f"{max(differences):.1e}",
                *map(mib, (receipt["smallest_budget_bytes"], receipt["planned_peak_bytes"], run.peak_bytes)),
                f"{seconds:.2f}",
                ", ".join(f"{size}: {taken / seconds:.2f}" for size, taken in theirs["seconds"].items()),
            )


if __name__ == "__main__":
    main()
