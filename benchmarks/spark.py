"""memfit on a Spark of two executors, each a process with one task slot: growth of memory, and speed.

Speed is Parquet to Parquet, by turns with the command on the same two cores. Spark's time is the whole
action, once the workers have the model. The command's leaves out planning and loading.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from harness import BERT_NER, MINILM, Bench, mib, row, table, working_seconds

import memfit.spark
from support.spark import driver_jvm, family, python_workers, session, status_bytes

MASTER = "local-cluster[2,1,1024]"
SETTINGS = {"spark.executor.memory": "1g"}
TRAINING_MIB, PREDICTING_MIB, SPEED_MIB = 640, 256, 384  # the budgets of one task


def growth(bench: Bench) -> None:
    """Copies of WNUT-17 in which every tenth word is new, over random vectors of 100 numbers."""
    lines = (bench.options.data / "wnut17/wnut17train.conll").read_text(encoding="utf-8").splitlines()
    rng, vectors = random.Random(0), bench.folder / "vectors.txt"
    with vectors.open("w", encoding="utf-8") as file:
        for word in sorted({line.split()[0].lower() for line in lines if line.strip()}):
            print(word, *(round(rng.gauss(), 3) for _ in range(100)), file=file)
    table("Words", "Driver's Python", "Driver's JVM", "Largest task, training", "Largest worker, predicting")
    for copies in (bench.options.copies, 10 * bench.options.copies):
        (folder := bench.folder / str(copies)).mkdir()
        with (folder / "train.conll").open("w", encoding="utf-8") as file:
            for number, line in enumerate(islice(cycle(lines), round(copies * len(lines)))):
                print(
                    line.replace("\t", f"{number}\t") if line.strip() and number % 10 == 0 else line,
                    file=file,
                )
        # A driver of its own for each size.
        found = json.loads(
            subprocess.check_output([sys.executable, __file__, "--application", folder, vectors])
        )
        row(f"{found.pop('words'):,}", *(f"{size / 2**20:.1f}" for size in found.values()))


def application(folder: Path, vectors: Path) -> dict[str, int]:
    """Reads, trains for an epoch, and tags every sentence into Parquet."""
    with session(folder / "spark", MASTER, SETTINGS, jvm="") as spark:
        sentences = memfit.spark.read_conll(spark, folder / "train.conll")
        with watching_tasks(spark) as tasks:
            options = {"epochs": 1, "batch_size": 64, "budget": f"{TRAINING_MIB}MiB", "quiet": True}
            receipt = memfit.spark.train(sentences, vectors, folder / "tagger", **options)
        found = memfit.spark.predict(
            sentences.repartition(2), folder / "tagger", budget=f"{PREDICTING_MIB}MiB"
        )
        found.write.parquet(str(folder / "entities"))
        worker_bytes = max(map(status_bytes, python_workers(spark)))  # Spark ends one that idles a minute
        assert spark.read.parquet(str(folder / "entities")).count() == receipt.rows
        return {
            "words": receipt.tokens or 0,
            "python": status_bytes(os.getpid()),
            "jvm": status_bytes(driver_jvm(spark)),
            "task": max(tasks),
            "worker": worker_bytes,
        }


@contextmanager
def watching_tasks(spark: Any) -> Iterator[list[int]]:
    """The kernel's peak of a Python worker plus that of the rank that it has started."""
    peaks, done = [0], threading.Event()

    def watch() -> None:
        ranks: dict[int, int] = {}
        while not done.wait(0.05 if ranks else 1):
            if len(ranks) < 2:
                found = family(driver_jvm(spark))
                ranks = {
                    pid: parent for pid, (parent, words) in found.items() if "memfit.spark.rank" in words
                }
            peaks[0] = max([peaks[0], *(status_bytes(pid) + status_bytes(ranks[pid]) for pid in ranks)])

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def speed(bench: Bench) -> None:
    """Parquet to Parquet. The command has both cores, and the two workers' budgets together."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    paragraphs, queries = bench.paragraphs(), bench.queries()
    jobs = [
        (MINILM, "paragraphs", paragraphs),
        (MINILM, "paragraphs", paragraphs[:600]),
        (MINILM, "short queries", queries + [query.swapcase() for query in queries]),  # no text repeats
        (BERT_NER, "short queries", queries[:900]),
    ]
    rates = "Command, texts/s", "Spark", "Share", "Its range"
    table("Model", "Texts", *rates, "JVMs' share of the CPU", "Difference", "Peak")
    with session(bench.folder / "spark", MASTER, SETTINGS, jvm="") as spark:
        for number, (model, kind, texts) in enumerate(jobs[: bench.options.jobs]):
            source, target = bench.folder / f"in{number}", bench.folder / f"out{number}"
            source.mkdir()
            for part in range(2):
                columns = {"id": range(part, len(texts), 2), "text": texts[part::2]}
                pq.write_table(pa.table(columns), source / f"part-{part}.parquet")
            turns = [turn(bench, spark, model, source, target) for _ in range(bench.options.turns)]
            command_seconds, seconds, jvms, worker_bytes = zip(*turns, strict=True)
            shares = [command / ours for command, ours, *_ in turns]
            results = [pq.read_table(path).sort_by("id") for path in (target, bench.folder / "out.parquet")]
            row(
                model.partition("/")[2],
                f"{len(texts):,} {kind}",
                *(f"{len(texts) / median(spent):.1f}" for spent in (command_seconds, seconds)),
                f"{median(shares):.0%}",
                f"{min(shares):.0%} to {max(shares):.0%}",
                f"{sum(jvms) / sum(seconds) / 2:.0%}",
                f"{difference(*(result.to_pylist() for result in results)):.0e}",
                mib(max(worker_bytes)),
            )


def turn(bench: Bench, spark: Any, model: str, source: Path, target: Path) -> tuple[float, float, float, int]:
    """The seconds of the command, of Spark's action and of its JVMs' CPU; and the largest worker's peak."""
    df = spark.read.parquet(str(source))
    # The first passes load the model, and have the JVMs load and compile what the job uses.
    for rows in [df.where("id < 8")] * bench.options.warm_ups + [df]:
        found = memfit.spark.predict(rows, model, budget=f"{SPEED_MIB}MiB")
        if rows is df:
            await_compilers(spark)
        started, jvms = time.perf_counter(), jvm_seconds(spark)
        found.write.parquet(str(target), mode="overwrite")
        seconds, jvms = time.perf_counter() - started, jvm_seconds(spark) - jvms
    worker_bytes = max(map(status_bytes, python_workers(spark)))  # before they idle, and are ended
    flags = ["--threads", 2, "--budget", f"{2 * SPEED_MIB}MiB"]
    receipt = bench.predict(model, source, *flags, output="out.parquet")[1]
    return working_seconds(receipt), seconds, jvms, worker_bytes


def jvm_seconds(spark: Any) -> float:
    """The CPU time of the driver's JVM and the executors'."""
    jvms = [driver_jvm(spark)]
    jvms += [pid for pid, (_, words) in family(jvms[0]).items() if "--executor-id" in words]
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in jvms)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def await_compilers(spark: Any) -> None:
    """New JVMs compile in the background for a while, on the cores that the job needs."""
    for _ in range(60):
        before = jvm_seconds(spark)
        time.sleep(1)
        if jvm_seconds(spark) - before < 0.1:
            return


def difference(ours: Any, theirs: Any) -> float:
    """Between any two floats; all else must be equal."""
    if isinstance(ours, dict):
        return difference(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple):
        return max((difference(*pair) for pair in zip(ours, theirs, strict=True)), default=0.0)
    if not isinstance(ours, float) and ours != theirs:
        raise SystemExit(f"Spark gave {ours!r}, and the command {theirs!r}")
    return abs(ours - theirs) if isinstance(ours, float) else 0.0


_PARTS = {"growth": growth, "speed": speed}

if __name__ == "__main__" and sys.argv[1:2] == ["--application"]:
    print(json.dumps(application(*map(Path, sys.argv[2:]))))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("part", nargs="?", choices=_PARTS)
    parser.add_argument("--copies", type=float, default=2, help="of WNUT-17, in the smaller run of `growth`")
    parser.add_argument("--jobs", type=int, default=4, help="run only the first so many of `speed`")
    parser.add_argument("--turns", type=int, default=3, help="of Spark and the command, in each job")
    parser.add_argument("--warm-ups", type=int, default=3, help="passes over eight rows before each turn")
    bench = Bench(__doc__, parser)
    for part in [bench.options.part] if bench.options.part else _PARTS:
        _PARTS[part](bench)
