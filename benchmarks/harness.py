"""What the benchmarks share: the corpora, and running a command under a judge of memory.

Memory is the peak resident size of the whole process tree, mapped files included, measured from outside. A
shared machine's speed drifts, so engines run by turns, and a lead is the median of the rounds' ratios.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(ORT_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

MIB = 1 << 20
MEMFIT = [sys.executable, "-m", "memfit", "predict"]
PEER = [sys.executable, Path(__file__).with_name("peers.py")]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_NER = "dslim/bert-base-NER"
HEADLINE_JOBS = [
    (BERT_NER, "ner", "256MiB"),
    (MINILM, "embed", "200MiB"),
    ("FacebookAI/xlm-roberta-base", "embed", "256MiB"),
]

_CORPORA = ("wikitext-2/valid.txt", "banking77/test.csv")


@dataclass
class Measured:
    status: int
    stdout: str
    stderr: str
    peak_bytes: int
    seconds: float


class Bench:
    def __init__(self, description: str | None, parser: argparse.ArgumentParser | None = None) -> None:
        parser = parser or argparse.ArgumentParser()
        parser.description = description
        parser.add_argument("--data", type=Path, required=True, help=f"holds {' and '.join(_CORPORA)}")
        parser.add_argument(
            "--judge", type=os.path.abspath, help="measures a peak: called as JUDGE --json FILE -- COMMAND"
        )
        self.options = parser.parse_args()
        for name in _CORPORA:
            if not (self.options.data / name).is_file():
                parser.error(
                    f"{self.options.data / name} is missing: docs/benchmarks.md says where to get it"
                )
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)

    def paragraphs(self) -> list[str]:
        """WikiText's distinct paragraphs, without its headings."""
        lines = (self.options.data / _CORPORA[0]).read_text(encoding="utf-8").split("\n")
        return list(dict.fromkeys(line.strip() for line in lines if line.strip()[:1] not in ("", "=")))

    def queries(self) -> list[str]:
        with (self.options.data / _CORPORA[1]).open(encoding="utf-8", newline="") as file:
            return list(dict.fromkeys(row["text"].strip() for row in csv.DictReader(file)))

    def write(self, name: str, rows: list[dict[str, Any]]) -> Path:
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.folder / name

    def run(
        self, *command: object, statuses: tuple[int, ...] = (0,), env: dict[str, str] | None = None
    ) -> Measured:
        judge = self.options.judge or Path(__file__).parents[1] / "tests/support/watch.py"
        figures = self.folder / "figures.json"
        words = [sys.executable, judge, "--json", figures, "--", *command]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, env=env)
        if done.returncode not in statuses:
            raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stderr}")
        found = json.loads(figures.read_text())
        return Measured(done.returncode, done.stdout, done.stderr, found["peak_bytes"], found["seconds"])

    def predict(
        self,
        model: object,
        source: Path,
        *flags: object,
        output: str = "out.jsonl",
        command: list[str] = MEMFIT,
    ) -> tuple[Measured, dict[str, Any]]:
        """The run, and its receipt."""
        receipt = self.folder / "receipt.json"
        writing = ["-o", self.folder / output, "--overwrite", "--receipt", receipt]
        measured = self.run(*command, model, source, *writing, *flags, statuses=(0, 3))
        return measured, json.loads(receipt.read_text())


def working_seconds(receipt: dict[str, Any]) -> float:
    """A job's time without its start-up."""
    if reused := receipt["counts"].get("reused"):
        raise SystemExit(f"{reused:,} rows repeat others and were not run, so this is not the model's speed")
    return float(receipt["seconds"] - receipt["stages"]["plan"] - receipt["stages"]["load"])


def table(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:.0f}"
