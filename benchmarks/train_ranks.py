"""Measures `memfit train --workers 2` against one process.

The one process has one thread. `speed` starts with an empty cache, on every tenth sentence of CoNLL-2003.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import MINILM, mib, row, table
from train import BERT, MEMFIT, WNUT, Training, read_conll

from support.tagged import read_log

_EMBEDDING = ("load", "read", "tokenize", "model", "decode")


def every(bench: Training, step: int) -> list[Path]:
    """Every so many sentences of CoNLL-2003's three sets."""
    return [
        bench.write(
            f"{path.name}.{step}.jsonl",
            [{"tokens": words, "tags": tags} for words, tags in read_conll(path)[::step]],
        )
        for path in bench.conll
    ]


def _ranks(count: int) -> list[object]:
    return ["--workers", count, "--threads", count]


def loss(bench: Training) -> None:
    data = every(bench, 110)[0]
    table("Method", "Ranks", "Loss, by epoch", "Smallest budget", "Planned", "Peak", "The receipt's")
    for method in ("frozen", "finetune"):
        for count in bench.options.workers:
            job = MINILM, data, "--method", method, "--dropout", 0, "--epochs", 2, *_ranks(count)
            smallest = mib(bench.train(*job, "--budget", "1MiB", statuses=(3,))[1]["smallest_budget_bytes"])
            run, receipt = bench.train(*job, "--budget", f"{smallest}MiB")
            losses = ", ".join(f"{epoch['loss']:.7f}" for epoch in read_log(bench.output))
            sizes = receipt["planned_peak_bytes"], run.peak_bytes, receipt["measured_peak_bytes"]
            row(method, count, losses, smallest, *map(mib, sizes))


def _race(bench: Training, *job: object) -> None:
    """With an empty cache, and no judge of memory, which would take some of a core."""
    receipt, cache, times = bench.folder / "receipt.json", bench.folder / "empty", []
    columns = "The command", "Embedding", "Steps", "Scoring", "The rest"
    table("Ranks", *columns, "Test F1")
    for count in bench.options.workers:
        for folder in (cache, bench.output):
            shutil.rmtree(folder, ignore_errors=True)
        places = "-o", bench.output, "--receipt", receipt, "--cache-dir", cache
        command, started = [*MEMFIT, "train", *job, *places, *_ranks(count), "--quiet"], time.perf_counter()
        subprocess.run(list(map(str, command)), check=True)
        whole, told = time.perf_counter() - started, json.loads(receipt.read_text())
        parts = [
            sum(told["stages"].get(name, 0) for name in names) for names in (_EMBEDDING, ["train"], ["score"])
        ]
        times.append([whole, *parts, whole - sum(parts)])
        row(
            count, *(f"{seconds:.1f}" for seconds in times[-1]), f"{100 * told['plan'].get('test_f1', 0):.2f}"
        )
    for later in times[1:]:
        row(
            "Gain", *(f"{one / two:.2f}" if two else "" for one, two in zip(times[0], later, strict=True)), ""
        )


def speed(bench: Training) -> None:
    data, validation, test = every(bench, 10)
    _race(bench, BERT, data, "--validation", validation, "--test", test)


def small(bench: Training) -> None:
    """MiniLM on WNUT-17, where the steps outweigh the embedding. A larger batch is shared out more evenly."""
    data, validation, _ = (bench.options.data / name for name in WNUT)
    for size in (16, 64):
        print(f"\n--batch-size {size}")
        _race(bench, MINILM, data, "--validation", validation, "--batch-size", size)


def scores(bench: Training) -> None:
    """Two ranks draw other dropout masks than one, so a seed's two scores differ as two seeds' do."""
    data, validation, _ = every(bench, 10)
    job = BERT, data, "--validation", validation, "--test", every(bench, 2)[2]
    table("Ranks", "Test F1, by seed", "Mean")
    for count in bench.options.workers:
        receipts = (bench.train(*job, "--seed", seed, *_ranks(count))[1] for seed in range(5))
        found = [100 * receipt["plan"]["test_f1"] for receipt in receipts]
        row(count, ", ".join(f"{score:.2f}" for score in found), f"{sum(found) / len(found):.2f}")


def batches(bench: Training) -> None:
    """The tagger's steps alone, over random vectors as wide as BERT's."""
    data, vectors = every(bench, 8)[0], bench.vectors(["the", "of"], 768)
    for size in (16, 64, 256):
        print(f"\n--batch-size {size}")
        _race(bench, vectors, data, "--epochs", 2, "--batch-size", size)


def steps(bench: Training) -> None:
    """Where a step of fine-tuning goes: the mean over the ranks and the steps after the first."""
    log, timers = bench.folder / "steps.jsonl", Path(__file__).with_name("train_steps.py")
    job = (
        MINILM,
        every(bench, 30)[0],
        "--method",
        "finetune",
        "--epochs",
        1,
        "-o",
        bench.output,
        "--overwrite",
    )
    parts = "gradient", "waiting", "_sum_over_ranks", "update"
    table("Ranks", "Forward and backward", "Waiting", "Summing", "Optimizer", "The step, ms")
    for count in bench.options.workers:
        log.unlink(missing_ok=True)
        command = sys.executable, timers, log, "train", *job, *_ranks(count), "--quiet"
        subprocess.run(list(map(str, command)), check=True)
        lines = [json.loads(line) for line in log.read_text().splitlines()[count:]]
        means = [1000 * sum(line.get(part, 0) for line in lines) / len(lines) for part in parts]
        row(count, *map(round, means), round(sum(means)))


_PARTS = {part.__name__: part for part in (loss, speed, small, scores, batches, steps)}

if __name__ == "__main__":
    bench = Training(__doc__, _PARTS)
    for part in bench.parts:
        _PARTS[part](bench)
