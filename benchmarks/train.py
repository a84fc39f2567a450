"""Measures `memfit train` and `memfit evaluate`. Each part prints a table.

Each is one run on one thread, at the default settings. The validation set picks the epoch, and the test set
is scored once. Times are CPU time, and include embedding.
"""

import argparse
import json
import os
import random
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from harness import BERT_NER, MINILM, Bench, Measured, mib, row, table

from support.tagged import read_log, tags_of, write_conll

BERT, MBERT = "google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"
MEMFIT = [sys.executable, "-m", "memfit"]
CONLL = "conll2003"
WNUT = ("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", "wnut17/emerging.test.annotated")
UNER = ("uner-ewt/en_ewt-ud-dev.iob2", "uner-ewt/en_ewt-ud-test.iob2")
Sentence = tuple[list[str], list[str]]


def read_conll(path: Path, word: int = 0, tag: int = -1) -> list[Sentence]:
    """Apart from memfit's reader, so that the two check each other."""
    found = []
    for block in re.split(r"\n\s*\n", path.read_text(encoding="utf-8")):
        lines = [line for line in block.split("\n") if line.strip() and not line.startswith("-DOCSTART-")]
        cells = [line.split("\t" if "\t" in line else " ") for line in lines if not (word and line[0] == "#")]
        if cells:
            found.append(([line[word] for line in cells], [line[tag] for line in cells]))
    return found


class Training(Bench):
    def __init__(self, description: str | None, parts: Collection[str]) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
        parser.add_argument("--conll", type=Path, help=f"CoNLL-2003's folder; by default DATA/{CONLL}")
        parser.add_argument("--cache-dir", type=Path, help="keeps BERT's vectors between runs")
        parser.add_argument("--seeds", type=int, nargs="+", default=[0])
        parser.add_argument("--threads", default="1")
        parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="for train_ranks.py")
        parser.add_argument(
            "--plain",
            help="finetune: a plain loop with `memfit estimate`'s flags, for its --verify",
        )
        super().__init__(description, parser)
        self.parts = self.options.parts or list(parts)
        if unknown := set(self.parts).difference(parts):
            parser.error(f"there is no part {min(unknown)}: choose from {', '.join(parts)}")
        conll = self.options.conll or self.options.data / CONLL
        self.conll = [conll / f"eng.{part}" for part in ("train", "testa", "testb")]
        needed = [self.options.data / name for name in (*WNUT, *UNER)]
        for path in needed + self.conll * bool(set(self.parts) - {"wnut", "tags"}):
            if not path.is_file():
                parser.error(
                    f"{path} is missing: docs/benchmarks.md says where to get it"
                    + "; --conll names another folder" * (path in self.conll)
                )
        self.output = self.folder / "tagger"

    def train(self, *arguments: object, statuses: tuple[int, ...] = (0,)) -> tuple[Measured, dict[str, Any]]:
        receipt, cache = self.folder / "receipt.json", self.options.cache_dir or self.folder / "cache"
        usual = ["-o", self.output, "--overwrite", "--receipt", receipt, "--cache-dir", cache]
        before = os.times()
        measured = self.run(
            *MEMFIT, "train", *usual, "--threads", self.options.threads, *arguments, statuses=statuses
        )
        cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
        return measured, json.loads(receipt.read_text()) | {"cpu_seconds": cpu_seconds}

    def scored(self, name: str, model: str, files: list[Path], budget: str, *flags: object) -> None:
        table("Job", "Seed", "Budget", "Planned", "Peak", "Best epoch", "Validation F1", "Test F1", "CPU s")
        for seed in self.options.seeds:
            data = files[0], "--validation", files[1], "--test", files[2]
            run, receipt = self.train(model, *data, "--budget", budget, "--seed", seed, *flags)
            plan, memory = receipt["plan"], (mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes))
            scores = (f"{100 * plan[part]:.2f}" for part in ("validation_f1", "test_f1"))
            row(name, seed, budget, *memory, plan["best_epoch"], *scores, round(receipt["cpu_seconds"]))

    def vectors(self, words: list[str], width: int = 100) -> Path:
        chance, path = np.random.default_rng(0), self.folder / "vectors.txt"
        with path.open("w") as file:
            for word in words:
                print(word, *chance.standard_normal(width).round(3), file=file)
        return path

    def repeated(self, megabytes: int) -> Path:
        """CoNLL-2003's training set, over and over; one word in ten gets an ending that no other has."""
        rng, path, written = random.Random(0), self.folder / f"{megabytes}MB.conll", 0
        lines = self.conll[0].read_text().splitlines(keepends=True)
        with path.open("w") as file:
            while written < megabytes * 10**6:
                for line in lines:
                    if line == "\n" and written >= megabytes * 10**6:
                        break
                    if rng.random() < 0.1:
                        line = line.replace(" ", f"{written:x} ", 1)
                    written += file.write(line)
        return path


def conll(bench: Training) -> None:
    bench.scored("bert-base-cased, CoNLL-2003", BERT, bench.conll, "768MiB")


def wnut(bench: Training) -> None:
    bench.scored("bert-base-cased, WNUT-17", BERT, [bench.options.data / name for name in WNUT], "768MiB")


def small(bench: Training) -> None:
    bench.scored("MiniLM, 5,000 sentences", MINILM, bench.conll, "512MiB", "--limit", 5000, "--epochs", 3)


def multilingual(bench: Training) -> None:
    uner, test = (bench.options.data / name for name in UNER)
    table("Job", "Smallest budget", "Planned", "Peak", "Test F1")
    for name, data in (("uner-ewt, dry run", uner), ("170 MB, dry run", bench.repeated(170))):
        run, receipt = bench.train(MBERT, data, "--budget", "768MiB", "--dry-run")
        row(
            name,
            mib(receipt["smallest_budget_bytes"]),
            f"{receipt['planned_peak_bytes']:,} B",
            mib(run.peak_bytes),
            "",
        )
        print(run.stdout, file=sys.stderr)
    run, receipt = bench.train(MBERT, uner, "--test", test, "--budget", "768MiB")
    memory = mib(receipt["smallest_budget_bytes"]), mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes)
    row("uner-ewt", *memory, f"{100 * receipt['plan']['test_f1']:.2f}")


def growth(bench: Training) -> None:
    known = sorted({word.lower() for words, _ in read_conll(bench.conll[0]) for word in words})
    vectors = bench.vectors(known)
    table("Input", "Words", "Planned", "Peak", "Resident as the epoch ends", "CPU s")
    for megabytes in (5, 50):
        run, receipt = bench.train(vectors, bench.repeated(megabytes), "--epochs", 1, "--budget", "768MiB")
        sizes = receipt["planned_peak_bytes"], run.peak_bytes, read_log(bench.output)[0]["resident_bytes"]
        row(
            f"{megabytes} MB",
            f"{receipt['tokens']:,}",
            *(f"{size / 2**20:.1f}" for size in sizes),
            round(receipt["cpu_seconds"]),
        )


def tags(bench: Training) -> None:
    """An entity is one or two of its label's own words, in a sentence of about 15."""
    names, others = [f"Name{number}" for number in range(5000)], [f"word{number}" for number in range(500)]
    vectors = bench.vectors(names + others)

    def write(name: str, count: int, labels: int) -> Path:
        rng, made = random.Random(name), []
        for _ in range(count):
            words, entities = [], []
            for _ in range(3):
                words += rng.choices(others, k=rng.randint(1, 6))
                number, length = rng.randrange(2500), rng.randint(1, 2)
                entities.append((f"L{number % labels}", len(words), len(words) + length))
                words += names[2 * number : 2 * number + length]
            made.append((words, entities))
        return write_conll(bench.folder / name, made)

    table("Tags", "Peak, training", "CPU s, 3 epochs", "Seconds an epoch", "Test F1", "Peak, evaluating")
    for labels in (4, 2500):
        data, test = write("train.conll", 6000, labels), write("test.conll", 500, labels)
        run, receipt = bench.train(vectors, data, "--epochs", 3, "--budget", "768MiB")
        seconds = min(epoch["seconds"] for epoch in read_log(bench.output))
        scored = bench.run(*MEMFIT, "evaluate", bench.output, test, "--format", "json", "--budget", "768MiB")
        f1 = f"{100 * json.loads(scored.stdout)['f1']:.2f}"
        row(
            f"{receipt['plan']['tags']:,}",
            mib(run.peak_bytes),
            round(receipt["cpu_seconds"]),
            seconds,
            f1,
            mib(scored.peak_bytes),
        )


def finetune(bench: Training) -> None:
    """Two steps, each of 32 sentences that fill about 128 tokens; nothing limits a sentence to that."""
    made = read_conll(bench.conll[0])
    words, labels = ([item for sentence in made for item in sentence[part]] for part in (0, 1))
    rows = [{"tokens": words[at : at + 96], "tags": labels[at : at + 96]} for at in range(0, 96 * 32, 96)]
    data = bench.write("long.jsonl", rows)
    table("Model", "Budget", "Plan", "Planned", "Peak", "Losses", "CPU s")
    for model, tight in ((MINILM, "875MiB"), (BERT, "2222MiB")):  # about the least for resident weights
        job = model, data, "--method", "finetune", "--epochs", 2, "--dropout", 0
        smallest = bench.train(*job, "--budget", "1MiB", statuses=(3,))[1]["smallest_budget_bytes"]
        for budget in (f"{mib(smallest)}MiB", tight, "8GiB"):
            run, receipt = bench.train(*job, "--budget", budget)
            losses = ", ".join(f"{epoch['loss']:.7f}" for epoch in read_log(bench.output))
            memory = mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes)
            row(model, budget, receipt["plan"]["summary"], *memory, losses, round(receipt["cpu_seconds"]))
        flags = "--task", "ner", "--mode", "training", "--batch-size", 32, "--length", 128
        if bench.options.plain:
            peak = bench.run(sys.executable, bench.options.plain, model, *flags).peak_bytes
        else:
            verified = bench.run(*MEMFIT, "estimate", model, *flags, "--verify", "--format", "json")
            peak = json.loads(verified.stdout)["measured_peak_bytes"]
        row(model, "", "the plain loop", "", mib(peak), f"the smallest budget is {smallest / peak:.0%}", "")


def seqeval(bench: Training) -> None:
    """One small tagger's entities, scored by `evaluate` from each corpus in each scheme, and by seqeval."""
    from seqeval import metrics

    import memfit

    known = sorted({word.lower() for words, _ in read_conll(bench.conll[0])[:2000] for word in words})
    bench.train(
        bench.vectors(known, 16),
        bench.conll[0],
        bench.options.data / WNUT[0],
        "--shard",
        "0/4",
        "--epochs",
        2,
    )
    corpora = [(path, read_conll(path)) for path in (bench.conll[2], bench.options.data / WNUT[2])]
    corpora.append((bench.options.data / UNER[1], read_conll(bench.options.data / UNER[1], 1, 2)))
    jobs = [(bench.output, path, made, None) for path, made in corpora]
    table("Model", "Corpus", "Files", "F1", "seqeval's", "Largest difference, any label")
    for model, path, made, limit in [*jobs, (BERT_NER, *corpora[0], 200)]:
        made = made[:limit]
        gold, found = [tags for _, tags in made], []
        with memfit.load(model) as tagger:
            for (words, _), entities in zip(made, tagger.predict(words for words, _ in made), strict=True):
                found.append(
                    tags_of(len(words), [(one["label"], one["start"], one["end"]) for one in entities])
                )
        report = metrics.classification_report(gold, found, output_dict=True, zero_division=0)
        spans = [
            (
                words,
                [
                    (label, start, last + 1)
                    for label, start, last in metrics.sequence_labeling.get_entities(tags)
                ],
            )
            for words, tags in made
        ]
        schemes = ("IOB1", "IOB2", "BIOES", "BILOU") if limit is None else ()
        files = [
            path,
            *(write_conll(bench.folder / scheme, spans, scheme, "{word}\t{tag}") for scheme in schemes),
        ]
        gaps = []
        for file in files:
            scores = memfit.evaluate(model, file, limit=limit, quiet=True)
            for label, ours in (scores["per_label"] | {"micro avg": scores}).items():
                names = {"precision": "precision", "recall": "recall", "f1": "f1-score", "support": "support"}
                gaps += [abs(ours[name] - report[label][theirs]) for name, theirs in names.items()]
        figures = f"{scores['f1']:.6f}", f"{report['micro avg']['f1-score']:.6f}", f"{max(gaps):.0e}"
        row(Path(model).name, path.name, len(files), *figures)


_PARTS = {part.__name__: part for part in (conll, wnut, small, multilingual, growth, tags, finetune, seqeval)}

if __name__ == "__main__":
    bench = Training(__doc__, _PARTS)
    for part in bench.parts:
        _PARTS[part](bench)
