"""What reading alone costs, for each format, when no column is kept: CPU time, the best of several runs."""

import csv
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Bench

from memfit.tables.answers import wanted_with_answers
from memfit.tables.open import open_source
from memfit.tables.rows import InputColumn, ReadOptions

TEXT = ((InputColumn("text", "text", "--text-column"),),)
QA = wanted_with_answers(*(InputColumn(role, role, f"--{role}-column") for role in ("question", "context")))
RUNS = 5


def best_seconds(work: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(RUNS):
        started = time.process_time()
        work(*arguments)
        times.append(time.process_time() - started)
    return min(times)


def read(path: Path, wanted: tuple[tuple[InputColumn, ...], ...]) -> None:
    source = open_source([path], ReadOptions(wanted, keep_columns=()))
    for _ in source.read():
        pass
    source.close()


def parse(path: Path) -> None:
    with path.open("rb") as file:
        for text in [file.read()] if path.suffix == ".json" else file:
            orjson.loads(text)


def save(bench: Bench, texts: list[str]) -> list[Path]:
    paths = [bench.folder / f"rows.{ending}" for ending in ("txt", "csv", "parquet", "arrow")]
    paths[0].write_text("".join(text + "\n" for text in texts), encoding="utf-8")
    with paths[1].open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    table = pa.table({"id": range(len(texts)), "text": texts})
    pq.write_table(table, paths[2], use_dictionary=False)
    with pa.ipc.new_file(paths[3], table.schema) as writer:
        writer.write_table(table)
    return [*paths, bench.write("rows.jsonl", table.to_pylist())]


def main() -> None:
    bench = Bench(__doc__)
    queries = [query.replace("\n", " ") for query in bench.queries()]
    for corpus, rows in ((queries, 30_000), (bench.paragraphs(), 10_000)):
        texts = list(itertools.islice(itertools.cycle(corpus), rows))
        print(f"texts of {sum(len(text.encode()) for text in texts) / rows:.0f} bytes")
        for path in save(bench, texts):
            print(f"  {path.suffix:9}{best_seconds(read, path, TEXT) / rows * 1e6:6.2f} us a row")
    data = bench.options.data
    samples = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(data.glob("nq/*.jsonl"))]
    paths = sorted(data.glob("xquad/*.json")) + ([bench.write("nq.jsonl", samples * 100)] if samples else [])
    for path in paths:
        ours, bare = best_seconds(read, path, QA), best_seconds(parse, path)
        print(f"{path.name}, {path.stat().st_size / 1e6:.1f} MB: {ours * 1e3:.1f} ms", end="")
        print(f"; orjson alone {bare * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
