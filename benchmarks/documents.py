"""Documents to chunks, --reuse on the next day, and memory against the number of rows and of files.

The documents are made of WikiText's sentences. For the second run, 2% of them are rewritten, 0.5% are added
and 0.5% are deleted. Times are from start to exit.
"""

import argparse
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import MINILM, Bench, mib, row, table

PARTS = ("index", "rows", "files")


def write_documents(bench: Bench, folder: Path, count: int, large_bytes: int) -> None:
    """WikiText's sentences, drawn anew for each paragraph so that none repeats; and XQuAD's Chinese."""
    chance = random.Random(0)
    sentences = [f"{one.strip(' .')}." for text in bench.paragraphs() for one in text.split(" . ")]
    chinese = json.loads((bench.options.data / "xquad/xquad.zh.json").read_text())["data"]

    def section() -> str:
        paragraphs = (" ".join(chance.choices(sentences, k=chance.randint(2, 5))) for _ in range(2))
        return "\n\n".join((f"## Section {chance.randrange(10**6)}", *paragraphs, ""))

    texts = [section() for _ in range(count - 3)]
    large = ""
    while len(large) < large_bytes:
        large += section()
    texts += [large, "\n\n".join(one["context"] for one in chinese[0]["paragraphs"]), ""]
    for number, text in enumerate(texts):
        (folder / f"{number % 20}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number % 20}/{number}.md").write_bytes(text.encode())


def next_day(folder: Path) -> None:
    """Rewrites 2% of the small documents, adds 0.5% and deletes 0.5%; and edits the largest in one place."""
    paths = sorted(folder.glob("*/*.md"))
    largest = max(paths, key=os.path.getsize)
    picked = random.Random(1).sample([path for path in paths if path != largest], len(paths) * 3 // 100)
    for number, path in enumerate(picked):
        text = path.read_text().replace(" ", "  ", 1).replace("e ", "e, ")
        if number % 6 == 0:
            path.unlink()
        else:
            (path.with_suffix(".new.md") if number % 6 == 1 else path).write_text(text)
    largest.write_text("A new first paragraph.\n\n" + largest.read_text())


def check(folder: Path, output: Path, chunk: int, sample: int) -> str:
    from sentence_transformers import SentenceTransformer

    rows = pq.read_table(output).to_pylist()
    texts = {str(path.relative_to(folder)): path.read_bytes().decode() for path in folder.glob("*/*.md")}
    left = {path: list(text) for path, text in texts.items()}
    for one in rows:
        assert one["text"] == texts[one["path"]][one["start"] : one["end"]]
        left[one["path"]][one["start"] : one["end"]] = " " * len(one["text"])
    assert not any("".join(text).strip() for text in left.values())
    model = SentenceTransformer(MINILM, device="cpu")
    longest = max(map(len, model.tokenizer([one["text"] for one in rows])["input_ids"]))
    assert longest <= chunk
    picked = random.Random(0).sample(rows, min(sample, len(rows)))
    picked += [one for one in rows if "的" in one["text"]]
    expected = model.encode([one["text"] for one in picked], batch_size=8)
    error = np.abs(np.array([one["embedding"] for one in picked]) - expected).max()
    return f"All is covered, in chunks of up to {longest} tokens; {len(picked)} vectors differ by {error:.1e}"


def index(bench: Bench) -> None:
    options, docs = bench.options, bench.folder / "docs"
    write_documents(bench, docs, options.documents, 3_000_000)
    flags = ["--chunk", 256, "--budget", "200MiB"]
    table("Run", "Chunks", "Reused", "Seconds", "Peak MiB")

    def run(name: str, output: str, *more: object) -> None:
        measured, receipt = bench.predict(MINILM, docs, *flags, *more, output=output)
        row(
            name,
            receipt["rows"],
            receipt["counts"]["reused"],
            f"{measured.seconds:.1f}",
            mib(measured.peak_bytes),
        )

    # The days come in reverse, so that one fresh run is both the earlier output and the answer.
    run("Fresh", "fresh.parquet")
    shutil.copytree(docs, bench.folder / "unchanged")
    next_day(docs)
    run("--reuse, after the changes", "changed.parquet", "--reuse", bench.folder / "fresh.parquet")
    shutil.rmtree(docs)
    (bench.folder / "unchanged").rename(docs)
    run("--reuse, after undoing them", "back.parquet", "--reuse", bench.folder / "changed.parquet")
    fresh, back = (pq.read_table(bench.folder / name) for name in ("fresh.parquet", "back.parquet"))
    assert fresh.drop_columns("embedding") == back.drop_columns("embedding")
    error = np.abs(np.array(fresh["embedding"].to_pylist()) - np.array(back["embedding"].to_pylist())).max()
    print(f"\nThe last run's rows are the fresh run's, and its vectors differ by {error:.1e}")
    print(check(docs, bench.folder / "fresh.parquet", 256, options.compared))


def rows(bench: Bench) -> None:
    """Short texts, so that the earlier outputs are quick to make. One in 50 then changes."""
    table("Rows", "Reused", "Peak MiB")
    for count in (bench.options.rows, 10 * bench.options.rows):
        source = bench.write("in.jsonl", [{"text": str(number)} for number in range(count)])
        bench.predict(MINILM, source, "--dtype", "int8", output="old.parquet")
        bench.write("in.jsonl", [{"text": f"{number}{'!' * (number % 50 == 0)}"} for number in range(count)])
        flags = ["--dtype", "int8", "--budget", "200MiB", "--reuse", bench.folder / "old.parquet"]
        measured, receipt = bench.predict(MINILM, source, *flags, output="new.parquet")
        row(receipt["rows"], receipt["counts"]["reused"], mib(measured.peak_bytes))


def files(bench: Bench) -> None:
    """They are links to a thousand short documents, so the model's work is the same each time."""
    originals, texts = bench.folder / "many/0", bench.queries()[:1000]
    originals.mkdir(parents=True)
    for number, text in enumerate(texts):
        (originals / f"{number}.md").write_text(text)
    table("Files", "Seconds", "Peak MiB")
    for count in (1000, bench.options.files):
        for number in range(1000, count):
            os.link(originals / f"{number % 1000}.md", originals.parent / f"{number}.md")
        flags = ["--chunk", 256, "--dimensions", 16, "--budget", "200MiB"]
        measured, receipt = bench.predict(MINILM, originals.parent, *flags)
        row(receipt["rows"], f"{measured.seconds:.0f}", f"{measured.peak_bytes / (1 << 20):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--compared", type=int, default=200, help="chunks given to sentence-transformers")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--files", type=int, default=1_000_000)
    bench = Bench(__doc__, parser)
    for part in bench.options.parts:
        globals()[part](bench)
