"""One model as safetensors, as each form of pytorch_model.bin and under LoRA: memory, time and results.

The pickles come from `torch.save`, and the adapters from PEFT with random values.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import BERT_NER, Bench, mib, row, table
from huggingface_hub import snapshot_download

from support.pickles import adapted, pickled

_TEXTS = 24
_ADAPTERS = {
    "LoRA of rank 8, on queries and values": {"r": 8},
    "LoRA of rank 64, on every layer": {"r": 64, "target_modules": ["query", "key", "value", "dense"]},
}


def main(bench: Bench) -> None:
    texts = bench.paragraphs()[:_TEXTS]
    source = bench.write("rows.jsonl", [{"text": text} for text in texts])
    plain = Path(
        snapshot_download(
            BERT_NER,
            allow_patterns=["config.json", "model.safetensors", "*token*", "vocab.txt"],
            ignore_patterns="onnx/*",
        )
    )
    budget = bench.predict(plain, source, "--task", "embed", "--budget", "1MiB")[1]["smallest_budget_bytes"]

    def measure(name: str, model: Path, wanted: np.ndarray | None) -> np.ndarray:
        cells, error = [], 0.0
        for size in (f"{budget}B", "1GiB"):
            before = os.times()
            run, receipt = bench.predict(model, source, "--task", "embed", "--budget", size)
            if run.status or run.peak_bytes > receipt["budget_bytes"]:
                raise SystemExit(f"{name} does not run in {size}: {run.stderr}")
            lines = (bench.folder / "out.jsonl").read_text().splitlines()
            vectors = np.array([json.loads(line)["embedding"] for line in lines])
            wanted = vectors if wanted is None else wanted
            error = max(error, float(np.abs(vectors - wanted).max()))
            cells += [mib(run.peak_bytes), f"{sum(os.times()[2:4]) - sum(before[2:4]):.1f}"]
        row(name, *cells, f"{error:.0e}" if error else "0")
        return vectors

    table(
        BERT_NER,
        f"Peak in {mib(budget)} MiB",
        "CPU seconds",
        "Peak in 1 GiB",
        "CPU seconds",
        "Largest difference",
    )
    usual, folder = measure("safetensors", plain, None), bench.folder / "model"
    for form in ("zipped", "older", "sharded", "transposed"):
        measure(f"`.bin`, {form}", pickled(plain, folder, form), usual)
        shutil.rmtree(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    for name, settings in _ADAPTERS.items():
        body = adapted(plain, folder, "ner", spread=0.01, **settings).base_model.model.bert
        with torch.inference_mode():
            states = [body(**tokenizer(text, return_tensors="pt", truncation=True))[0][0] for text in texts]
        measure(name, folder, np.stack([one.mean(0) for one in states]))
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Bench(__doc__))
