"""BERT-base at an ample budget and at a small one, with and without the page cache; and a very wide model.

The wide model has Qwen3-Embedding-4B's widths, and three layers of random weights.
"""

import argparse
import os
import re
import sys
from statistics import median

from harness import BERT_NER, MEMFIT, MINILM, Bench, mib, row, table, working_seconds

_SMALL = "112MiB"
# Qwen3-Embedding-4B's widths. One of its layers takes 385 MiB in float32.
_WIDE = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}


def run_evicting() -> None:
    """The command, with its whole weights file dropped from the page cache before each pass over it."""
    from memfit.cli import main
    from memfit.memory.allocator import settle_process

    settle_process()
    from memfit.runtime.kernels import Program

    run = Program.run

    def evict_then_run(program, *arguments):
        for descriptor in program._files:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        run(program, *arguments)

    Program.run = evict_then_run
    main()
    with open("/proc/self/io") as counters:
        print(counters.read())


def compare(bench: Bench, title: str, texts: list[str], runs: dict[str, tuple[str, list[str]]]) -> None:
    source = bench.write("rows.jsonl", [{"text": text} for text in texts])
    found = {name: [] for name in runs}
    for _ in range(bench.options.rounds):
        for name, (budget, command) in runs.items():
            found[name].append(bench.predict(BERT_NER, source, "--budget", budget, command=command))
    columns = "Weights", "Tokens/s", "Of ample", "Peak MiB", "MiB read from disk"
    table(f"{BERT_NER}, {len(texts)} {title}", *columns)
    ample = [working_seconds(receipt) for _, receipt in found["2GiB"]]
    for name, rounds in found.items():
        seconds, (run, receipt) = [working_seconds(receipt) for _, receipt in rounds], rounds[-1]
        share = median(best / spent for best, spent in zip(ample, seconds, strict=True))
        read = re.search(r"^read_bytes: (\d+)", run.stdout, re.MULTILINE)
        speed, disk = f"{receipt['tokens'] / median(seconds):.0f}", mib(int(read[1])) if read else ""
        row(name, receipt["plan"]["weights"], speed, f"{share:.0%}", mib(run.peak_bytes), disk)


def bert(bench: Bench) -> None:
    runs = {budget: (budget, MEMFIT) for budget in ("2GiB", _SMALL)}
    evicting = {f"{_SMALL}, evicted": (_SMALL, [sys.executable, __file__, "predict"])}
    compare(bench, "paragraphs", bench.paragraphs()[: bench.options.paragraphs], runs | evicting)


def widths(bench: Bench) -> None:
    """The wide model has three layers of random weights, and RoBERTa's tokenizer."""
    import torch
    import transformers

    wide, tokenizer = (
        bench.folder / "wide",
        transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base"),
    )
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=3, **_WIDE)
    torch.manual_seed(0)
    transformers.Qwen3Model(config).to(torch.bfloat16).save_pretrained(wide)
    tokenizer.save_pretrained(wide)
    paragraphs = bench.paragraphs()
    long = [" ".join(paragraphs[start : start + 10]) for start in range(0, 80, 10)]
    table("Model", "Type", "Budget", "Weights", "Tokens/s", "Peak MiB", "Smallest budget")
    for name, model, texts, length, budget in (
        (MINILM, MINILM, paragraphs[:300], 256, "96MiB"),
        ("Qwen3-Embedding-4B's widths", wide, long, 512, "224MiB"),
    ):
        source = bench.write("rows.jsonl", [{"text": text} for text in texts])
        for dtype in ("float32", "int16", "int8"):
            flags = "--budget", budget, "--max-length", length, "--dtype", dtype
            run, receipt = bench.predict(model, source, *flags)
            speed, sizes = (
                receipt["tokens"] / working_seconds(receipt),
                (run.peak_bytes, receipt["smallest_budget_bytes"]),
            )
            row(name, dtype, budget, receipt["plan"]["weights"], f"{speed:.0f}", *map(mib, sizes))


def main() -> None:
    parts = {part.__name__: part for part in (bert, widths)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--paragraphs", type=int, default=300)
    bench = Bench(__doc__, parser)
    for part in bench.options.parts:
        parts[part](bench)


if __name__ == "__main__":
    run_evicting() if sys.argv[1:2] == ["predict"] else main()
