"""What streaming costs BERT-base: 256 MiB against an ample budget, with and without the page cache."""

import os
import re
import sys
from statistics import median

from harness import BERT_NER, MEMFIT, Bench, mib, row, table, working_seconds


def run_evicting() -> None:
    """The command, with its whole weights file dropped from the page cache after each layer is read."""
    from memfit.cli import main
    from memfit.memory.allocator import settle_process

    settle_process()
    from memfit.models.weights import Weights

    prefetch = Weights.prefetch

    def evict_then_prefetch(weights, names):
        for file in weights._files:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        prefetch(weights, names)

    Weights.prefetch = evict_then_prefetch
    main()
    with open("/proc/self/io") as counters:
        print(counters.read())


def main(bench: Bench) -> None:
    source = bench.write("rows.jsonl", [{"text": text} for text in bench.paragraphs()[:150]])
    runs = {
        "2GiB": ("2GiB", MEMFIT),
        "256MiB": ("256MiB", MEMFIT),
        "256MiB, each layer evicted": ("256MiB", [sys.executable, __file__, "predict"]),
    }
    found = {name: [] for name in runs}
    for _ in range(2):
        for name, (budget, command) in runs.items():
            found[name].append(bench.predict(BERT_NER, source, "--budget", budget, command=command))
    table(f"{BERT_NER}, 150 paragraphs", "Weights", "Tokens/s", "Of ample", "Peak MiB", "MiB read from disk")
    ample = [working_seconds(receipt) for _, receipt in found["2GiB"]]
    for name, rounds in found.items():
        seconds, (run, receipt) = [working_seconds(receipt) for _, receipt in rounds], rounds[-1]
        share = median(best / spent for best, spent in zip(ample, seconds, strict=True))
        read = re.search(r"^read_bytes: (\d+)", run.stdout, re.MULTILINE)
        speed, disk = f"{receipt['tokens'] / median(seconds):.0f}", mib(int(read[1])) if read else ""
        row(name, receipt["plan"]["weights"], speed, f"{share:.0%}", mib(run.peak_bytes), disk)


if __name__ == "__main__":
    run_evicting() if sys.argv[1:2] == ["predict"] else main(Bench(__doc__))
