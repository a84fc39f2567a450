"""The smallest budget for popular models, from dry runs; and what their tokenizers take."""

import argparse
import json
import sys
from pathlib import Path

from families import MODERNBERT, random_model
from harness import BERT_NER, MEMFIT, MINILM, Bench, mib, row, table

from support.prepared import BERT, ROBERTA, XLMR

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MODERNBERT_BASE = "answerdotai/ModernBERT-base"
# These two are built from their published sizes.
_NOMIC, _QWEN = "nomic-ai/nomic-embed-text-v1.5", "Qwen/Qwen3-Embedding-0.6B"
_BUILT = {_NOMIC: "nomic_bert", _QWEN: "qwen3"}
# A model, a task, and the longest text in tokens.
_JOBS = [
    (MINILM, "embed", 256),
    ("intfloat/e5-small-v2", "embed", 512),
    (MULTILINGUAL, "embed", 128),
    ("sentence-transformers/all-mpnet-base-v2", "embed", 384),
    (XLMR, "embed", 512),
    *((MODERNBERT, "embed", length) for length in (512, 8192)),
    *((_NOMIC, "embed", length) for length in (512, 2048)),
    *((_QWEN, "embed", length) for length in (512, 8192)),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank", 512),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify", 512),
    (BERT_NER, "ner", 512),
    ("distilbert/distilbert-base-cased-distilled-squad", "qa", 512),
    *((name, "fill-mask", 512) for name in (BERT, ROBERTA, XLMR, _MODERNBERT_BASE)),
    ("facebook/bart-large-mnli", "zero-shot", 1024),
]


def budgets(bench: Bench) -> None:
    source = bench.write("one.jsonl", [dict.fromkeys(("text", "query", "question", "context"), "a")])
    table("Model", "Task", "Tokens", "Smallest budget")
    for name, task, length in _JOBS:
        model = random_model(bench, _BUILT[name]) if name in _BUILT else name
        flags = ["--task", task, "--max-length", length, *["--labels", "a,b"] * (task == "zero-shot")]
        bench.predict(model, source, *flags, "--dry-run")  # a first download would need more
        # A refusal names the smallest budget too, and loads nothing.
        _, receipt = bench.predict(model, source, *flags, "--dry-run", "--budget", "1MiB")
        row(name + " \\*" * (name in _BUILT), task, f"{length:,}", mib(receipt["smallest_budget_bytes"]))


def tokenizers(bench: Bench) -> None:
    script = Path(__file__).parents[1] / "tests/support/tokenizer_memory.py"
    cases: dict[str, list[object]] = {
        "BERT": [BERT],
        "RoBERTa": [ROBERTA],
        "ModernBERT": [_MODERNBERT_BASE],
        "Qwen3 \\*": [random_model(bench, "qwen3")],
        "XLM-R": [XLMR],
        "XLM-R, all in `tokenizers`": [XLMR, "--whole"],
    }
    table("Tokenizer", "Working, planned", "Measured", "Loading, planned", "Measured")
    for name, arguments in cases.items():
        figures = json.loads(bench.run(sys.executable, script, *arguments).stdout)
        row(name, *map(mib, figures["working"] + figures["loading"]))


def multilingual(bench: Bench) -> None:
    """Real runs, on XQuAD's paragraphs in three languages."""
    rows = [
        {"text": paragraph["context"]}
        for path in sorted(bench.options.data.glob("xquad/xquad.*.json"))
        for article in json.loads(path.read_bytes())["data"][:6]
        for paragraph in article["paragraphs"]
    ]
    source, receipt_path = bench.write("languages.jsonl", rows), bench.folder / "receipt.json"
    table(f"{len(rows)} paragraphs", "Budget", "Planned", "Peak")
    for verb, output in (("predict", "out.jsonl"), ("prepare", "prepared")):
        command = [*MEMFIT[:-1], verb, MULTILINGUAL, source, "-o", bench.folder / output, "--overwrite"]
        command += ["--receipt", receipt_path]
        bench.run(*command, "--budget", "1MiB", statuses=(3,))
        for budget in (320 << 20, json.loads(receipt_path.read_text())["smallest_budget_bytes"]):
            peak = bench.run(*command, "--budget", f"{budget}B").peak_bytes
            row(verb, *map(mib, (budget, json.loads(receipt_path.read_text())["planned_peak_bytes"], peak)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (budgets, tokenizers, multilingual)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", type=Path, help="a folder in which to keep the built models")
    bench = Bench(__doc__, parser)
    for part in bench.options.parts:
        parts[part](bench)
