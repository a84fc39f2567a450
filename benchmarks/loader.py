"""memfit.Loader beside datasets with a DataLoader, litdata and memcpy, on 1 GB of pre-training rows.

litdata is left out unless it can be imported.

Every loader shuffles, and memfit has a budget of 128MiB. Speed is from a warm page cache, by turns in one
process, against the faster of `datasets` with no workers and with two. Memory is the peak less the size after
imports; that of `datasets` is its mapped file. litdata yields the stored types, where the others widen to
int64.
"""

import argparse
import itertools
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import harness
import numpy as np
import pyarrow as pa

from support.folders import describe_folder, token_table

os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")

ROWS, TOKENS, TOPICS = 195_000, 512, 20
COLUMNS = ["input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"]
PARTS = ("speed", "memory", "cold", "mixing", "waiting")
PEER_ROWS = 8192  # a peer is timed over so many rows a round, after twice as many to warm up
SIZES, STEPS = (32, 256), 1000


def write_table(folder, chunk_rows, ragged):
    """Sorted by topic. With `ragged`, rows are a little shorter than the limit, and need padding."""
    folder.mkdir()
    schema = token_table(1).schema.append(pa.field("topic", pa.int8()))
    with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), schema) as writer:
        for first in range(0, ROWS, 3000):
            table = token_table(3000, TOKENS - 32 * ragged, TOKENS, seed=first)
            topics = (np.arange(first, first + 3000) * TOPICS // ROWS).astype(np.int8)
            writer.write_table(table.append_column("topic", [topics]), chunk_rows)
    return describe_folder(folder, ROWS)


def write_litdata(source, folder):
    from litdata.streaming import Cache

    folder.mkdir()
    cache, number = Cache(str(folder), chunk_bytes="64MB"), itertools.count()
    for chunk in pa.ipc.open_stream(str(next(source.glob("*.arrow")))):
        lists = {name: chunk[name].values.to_numpy().reshape(-1, TOKENS) for name in COLUMNS[:4]}
        for at, label in enumerate(chunk[COLUMNS[4]].to_pylist()):
            cache[next(number)] = {name: rows[at] for name, rows in lists.items()} | {COLUMNS[4]: label}
    cache.done()
    cache.merge()


def opener(method, folder, size, columns=COLUMNS):
    """Does the imports, and returns what makes the loader."""
    import torch

    if method == "memfit":
        from memfit import Loader

        return lambda: Loader(folder, size, budget="128MiB", columns=columns)
    if method == "litdata":
        from litdata import StreamingDataLoader, StreamingDataset

        return lambda: StreamingDataLoader(StreamingDataset(str(folder), shuffle=True), batch_size=size)
    if method == "memcpy":
        # The stored bytes of each batch, from a table in memory into one buffer: no shuffle, no int64.
        batch_bytes = size * (10 * TOKENS + 1)
        table, batch = np.ones((ROWS // size, batch_bytes), np.uint8), np.ones(batch_bytes, np.uint8)
        return lambda: (np.copyto(batch, rows) for rows in table)
    import datasets

    def load():
        data = datasets.load_from_disk(folder).select_columns(columns).with_format("torch")
        return torch.utils.data.DataLoader(data, size, shuffle=True, num_workers=2 * ("workers" in method))

    return load


def time_batches(batches, size, most_rows):
    """Milliseconds a batch."""
    started = time.perf_counter()
    steps = sum(1 for _ in itertools.islice(batches, -(-most_rows // size)))
    return 1000 * (time.perf_counter() - started) / steps


def time_by_turns(runs, size, rounds):
    """Each round, memfit and memcpy go through a whole epoch, and a peer goes on with its own."""

    def timer(method, folder):
        make = opener(method, Path(folder), size)
        if method == "memcpy":
            return lambda: time_batches(make(), size, ROWS)
        loader = make()
        if method == "memfit":
            return lambda: time_batches(loader, size, ROWS + size)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        time_batches(batches, size, 2 * PEER_ROWS)
        return lambda: time_batches(batches, size, PEER_ROWS)

    timers = [timer(method, folder) for _, method, folder in runs]
    return [[each() for each in timers] for _ in range(rounds)]


def time_alone(method, folder, size, most_rows):
    from memfit.memory.meter import process_bytes

    make = opener(method, folder, size)
    baseline, started = process_bytes(), time.perf_counter()
    loader = make()
    opening = time.perf_counter() - started
    return {"open": opening, "ms": time_batches(iter(loader), size, most_rows), "baseline": baseline}


def count_topics(folder, size):
    ours = [len(batch["topic"].unique()) for batch in opener("memfit", folder, size, ["topic"])()]
    topics = np.random.default_rng(0).permutation(np.arange(ROWS) * TOPICS // ROWS)
    return np.mean(ours), np.mean([len(set(topics[at : at + size])) for at in range(0, ROWS, size)])


def time_training(method, folder, width):
    """The loop is timed from outside, and from before its first batch."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(30_000, width), torch.nn.Linear(width, 2))
    optimizer = torch.optim.Adam(model.parameters())
    loader = opener(method, folder, 32)()
    work, started = 0.0, time.perf_counter()
    for batch in itertools.islice(loader, STEPS):
        handed = time.perf_counter()
        torch.nn.functional.cross_entropy(model(batch["input_ids"]), batch["next_sentence_label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        work += (ended := time.perf_counter()) - handed
    seconds = ended - started
    receipt = loader.receipt().wait_share if method == "memfit" else None
    return 1000 * seconds / STEPS, 1 - work / seconds, receipt


def forget(folder):
    """Drops the folder's files from the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            while file.read(harness.MIB):
                pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tables", type=Path, help="keep the tables (3 GB) in this folder between runs")
    bench = harness.Bench(__doc__, parser)
    root = bench.options.tables or bench.folder
    root.mkdir(exist_ok=True)
    table, ragged, lit = root / "table", root / "ragged", root / "litdata"

    def child(function, *arguments):
        measured = bench.run(
            sys.executable, __file__, json.dumps([function.__name__, *arguments], default=str)
        )
        return json.loads(measured.stdout.splitlines()[-1]), measured.peak_bytes

    if not table.exists():
        write_table(table, 1000, ragged=False)  # record batches as datasets cuts them
        write_table(ragged, 60, ragged=True)  # and as prepare does
    runs = [("memfit", "memfit", table), ("memfit, padding, 60-row record batches", "memfit", ragged)]
    runs += [("datasets", "datasets", table), ("datasets, 2 workers", "workers", table)]
    if find_spec("litdata"):
        if not lit.exists():
            child(write_litdata, table, lit)
        runs.append(("litdata", "litdata", lit))

    if "speed" in bench.options.only:
        for folder in {folder for *_, folder in runs}:
            warm(folder)
        harness.table("Rows", "Loader", "ms a batch", "Against memfit", "Least", "Most")
        racing = [*runs, ("memcpy", "memcpy", table)]
        for size in SIZES:
            rounds, _ = child(time_by_turns, racing, size, bench.options.rounds)
            for at, (name, *_) in enumerate(racing):
                ratios = [times[at] / times[0] for times in rounds]
                spread = (f"{pick(ratios):.2f}" for pick in (median, min, max))
                harness.row(size, name, f"{median(times[at] for times in rounds):.3f}", *spread)
    if "memory" in bench.options.only:
        harness.table("Rows", "Loader", "Adds, MiB")
        for size, (name, method, folder) in itertools.product(SIZES, runs):
            if method != "workers":
                warm(folder)
                found, peak = child(time_alone, method, folder, size, ROWS if method == "memfit" else 32_768)
                harness.row(size, name, harness.mib(peak - found["baseline"]))
    if "cold" in bench.options.only:
        harness.table("Loader, from a cold disk", "Opening, s", "ms a batch, first 200 of 32 rows")
        for name, method, folder in runs:
            forget(folder)
            found, _ = child(time_alone, method, folder, 32, 200 * 32)
            harness.row(name, f"{found['open']:.2f}", f"{found['ms']:.2f}")
    if "mixing" in bench.options.only:
        harness.table("Rows", f"Distinct labels of {TOPICS}", "In a full shuffle", "Share")
        for size in SIZES:
            (ours, full), _ = child(count_topics, table, size)
            harness.row(size, f"{ours:.2f}", f"{full:.2f}", f"{ours / full:.1%}")
    if "waiting" in bench.options.only:
        warm(table)
        harness.table("Model's width", "Loader", "ms a step", "Waiting", "`wait_share`")
        for width, method in itertools.product((8, 32, 128), ("datasets", "memfit")):
            (step, waiting, share), _ = child(time_training, method, table, width)
            harness.row(
                width, method, f"{step:.2f}", f"{waiting:.2%}", "" if share is None else f"{share:.2%}"
            )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        function, *arguments = json.loads(sys.argv[1])
        arguments = [Path(each) if isinstance(each, str) and os.sep in each else each for each in arguments]
        print(json.dumps(globals()[function](*arguments)))
    else:
        main()
