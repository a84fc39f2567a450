"""`memfit prepare` beside `datasets.map`, by turns on the same rows; and 1 GB in a small budget.

The time of `datasets` is that of `map` alone, with the better of one process and two. memfit's includes
reading the file. Memory includes imports. The English text is the GCIDE dictionary, from Debian's
`dict-gcide`. The gigabyte is copies of it, each with words of its own, so that the word cache keeps filling.
"""

import argparse
import gzip
import json
import re
import shutil
import sys
from pathlib import Path
from statistics import median
from typing import Any

from harness import Bench, mib, row, table

from support.prepared import BERT, MULTILINGUAL, ROBERTA, XLMR

_PREPARE = [sys.executable, "-m", "memfit", "prepare"]
_PEER = [sys.executable, Path(__file__).with_name("prepare_peer.py")]
_QA_FLAGS = ["--max-length", 384, "--stride", 128]
Rows = list[dict[str, Any]]


def prepare(bench: Bench, *arguments: object) -> tuple[int, dict[str, Any]]:
    receipt, output = bench.folder / "receipt.json", bench.folder / "prepared"
    shutil.rmtree(output, ignore_errors=True)
    run = bench.run(*_PREPARE, *arguments, "-o", output, "--overwrite", "--receipt", receipt)
    return run.peak_bytes, json.loads(receipt.read_text())


def compare(bench: Bench, title: str, name: str, rows: Rows, published: Path | None = None) -> None:
    """Our time includes reading the file. It includes loading the tokenizer where the input is large."""
    source, task = bench.write("rows.jsonl", rows), "qa" if "question" in rows[0] else "text"
    size_bytes = sum(len(row.get("text", row.get("context")).encode()) for row in rows)
    ours, theirs, peer_peaks = [], [], []
    for _ in range(bench.options.rounds):
        peak, receipt = prepare(bench, name, published or source, "--task", task, *_QA_FLAGS * (task == "qa"))
        loading = receipt["stages"]["load"] + receipt["stages"]["plan"]
        ours.append(receipt["seconds"] - loading * (size_bytes < 30e6))
        runs = [
            bench.run(*_PEER, name, task, source, processes, bench.folder / "cache") for processes in (1, 2)
        ]
        theirs.append(min(float(run.stdout) for run in runs))
        peer_peaks += [run.peak_bytes for run in runs]
        shutil.rmtree(bench.folder / "cache")
    lead = median(slow / fast for slow, fast in zip(theirs, ours, strict=True))
    seconds = f"{median(ours):.2f}", f"{median(theirs):.2f}"
    row(
        title,
        f"{size_bytes / 1e6:.1f}",
        name.partition("/")[2],
        *seconds,
        f"{lead:.1f}",
        mib(peak),
        mib(min(peer_peaks)),
    )


def english(bench: Bench) -> list[str]:
    """The distinct paragraphs of the dictionary, each on one line."""
    text = gzip.decompress(bench.options.english.read_bytes()).decode(errors="replace")
    return list(dict.fromkeys(" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()))


def xquad(bench: Bench, language: str) -> tuple[Rows, Path]:
    path = bench.options.data / f"xquad/xquad.{language}.json"
    return [
        {
            "question": question["question"],
            "context": paragraph["context"],
            "answers": {
                key: [answer[key] for answer in question["answers"]] for key in ("text", "answer_start")
            },
        }
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ], path


def long_contexts(paragraphs: list[str], each: int) -> Rows:
    """One question on each run of paragraphs, with the middle one as its answer."""
    runs = (paragraphs[at : at + each] for at in range(0, len(paragraphs) - each + 1, each))
    return [
        {
            "question": some[0][:40].strip() + "?",
            "context": " ".join(some),
            "answers": {
                "text": [some[each // 2][:20]],
                "answer_start": [len(" ".join(some[: each // 2])) + 1],
            },
        }
        for some in runs
    ]


def gigabyte(bench: Bench) -> None:
    """Each copy of the dictionary gets words of its own, so that the cache keeps filling."""
    source, text = bench.folder / "large.txt", "\n".join(english(bench)) + "\n"
    with source.open("w") as file:
        while file.tell() < 1e9:
            file.write(text.replace("ion", f"i{file.tell() % 997}n"))
    table(f"{source.stat().st_size / 1e9:.2f} GB", "Budget MiB", "Planned", "Measured", "Seconds")
    peak, receipt = prepare(bench, BERT, source, "--budget", "256MiB")
    row("text", 256, mib(receipt["planned_peak_bytes"]), mib(peak), f"{receipt['seconds']:.0f}")


def main(bench: Bench, part: str) -> None:
    if part == "gigabyte":
        gigabyte(bench)
        return
    table(part, "MB", "Tokenizer", "memfit s", "datasets s", "Lead", "memfit MiB", "datasets MiB")
    if part == "text":
        rows = [{"text": text} for text in english(bench)]
        for name in (BERT, ROBERTA):
            compare(bench, "GCIDE", name, rows)
    elif part == "qa":
        for name in (BERT, ROBERTA):
            compare(bench, "XQuAD, English", name, *xquad(bench, "en"))
        compare(bench, "WikiText, a context a question", BERT, long_contexts(bench.paragraphs(), 16))
    else:
        for language, name in (("zh", MULTILINGUAL), ("zh", XLMR), ("ar", MULTILINGUAL), ("ar", XLMR)):
            questions, path = xquad(bench, language)
            texts = [list(dict.fromkeys(row[key] for row in questions)) for key in ("context", "question")]
            compare(bench, f"text, {language}", name, [{"text": text} for some in texts for text in some])
            compare(bench, f"XQuAD, {language}", name, questions, path)
            compare(bench, f"a context a question, {language}", name, long_contexts(texts[0], 12))


if __name__ == "__main__":
    parts = ["text", "qa", "languages", "gigabyte"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--english", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    bench = Bench(__doc__, parser)
    if not bench.options.english.is_file():
        parser.error("install Debian's dict-gcide, or name another gzipped English text with --english")
    for part in bench.options.parts:
        main(bench, part)
