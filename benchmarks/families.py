"""ModernBERT, NomicBERT and Qwen3 beside sentence-transformers, and int8 beside float32."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
from harness import BERT_NER, MINILM, Bench, mib, row, table, working_seconds
from huggingface_hub import snapshot_download

import memfit
from memfit.runtime.kernels.int8 import saturates
from support.models import make_model, save_tokenizer

MODERNBERT = "nomic-ai/modernbert-embed-base"
_PEER = [sys.executable, Path(__file__).with_name("families_peer.py")]
_OPERATORS = (
    ("Gemm", "MatMulIntegerToFloat"),
    ("ReduceMin", "ReduceMax", "Max", "Unsqueeze", "QuantizeLinear", "Mul"),
    ("FusedMatMul", "Softmax", "Transpose"),
)
# The published sizes of nomic-embed-text-v1.5 and of Qwen3-Embedding-0.6B, and how each pools.
_RANDOM = {
    "nomic_bert": ("mean", {"hidden": 768, "layers": 12, "heads": 12}),
    "qwen3": (
        "lasttoken",
        {"hidden": 1024, "layers": 28, "heads": 16, "num_key_value_heads": 8, "head_dim": 128}
        | {"intermediate_size": 3072, "vocab_size": 151_669, "dtype": "bfloat16"},
    ),
}


def random_model(bench: Bench, family: str) -> Path:
    folder, (pooling, sizes) = (bench.options.models or bench.folder) / family, _RANDOM[family]
    if not (folder / "modules.json").exists():
        make_model(folder, family, "embed", **sizes)
        if "vocab_size" in sizes:
            save_tokenizer(folder, family, sizes["vocab_size"])
        (folder / "1_Pooling").mkdir(exist_ok=True)
        settings = {"embedding_dimension": sizes["hidden"], "pooling_mode": pooling}
        (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
        listed = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ]
        (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def cosines(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


def documents(bench: Bench, count: int, paragraphs: int) -> list[str]:
    every = bench.paragraphs()
    return ["\n".join(every[at * paragraphs : (at + 1) * paragraphs]) for at in range(count)]


def warm(model: object) -> None:
    """The peer's reading of the weights is left out of its time, so memfit's come from the page cache."""
    folder = (
        model
        if isinstance(model, Path)
        else snapshot_download(str(model), allow_patterns="model.safetensors")
    )
    with Path(folder, "model.safetensors").open("rb") as file:
        while file.read(1 << 24):
            pass


def compare(bench: Bench, model: object, texts: list[str], length: int, batch_size: int, rounds: int) -> None:
    source, theirs = bench.write("texts.jsonl", [{"text": text} for text in texts]), bench.folder / "peer.npy"
    flags = ["--budget", "400MiB", "--max-length", length]
    for _ in range(rounds):
        warm(model)
        run, receipt = bench.predict(model, source, *flags, output="out.npy")
        peer = bench.run(*_PEER, model, source, theirs, length, batch_size)
        tokens, seconds = receipt["tokens"], working_seconds(receipt)
        row(
            Path(str(model)).name,
            f"{len(texts)}, {tokens}",
            f"{cosines(np.load(bench.folder / 'out.npy'), np.load(theirs)).min():.7f}",
            *map(mib, (receipt["smallest_budget_bytes"], receipt["planned_peak_bytes"], run.peak_bytes)),
            mib(peer.peak_bytes),
            f"{tokens / seconds:.0f}",
            f"{tokens / float(peer.stdout):.0f}",
            f"{float(peer.stdout) / seconds:.2f}",
        )


def _compared() -> None:
    memory = "Smallest budget MiB", "Planned", "Peak", "Peer's peak"
    table("Model", "Texts, tokens", "Lowest cosine", *memory, "Tokens/s", "Peer's tokens/s", "Lead")


def short(bench: Bench) -> None:
    """Short texts, and one that is past ModernBERT's window and past a tile."""
    _compared()
    texts = [*bench.queries()[::500], bench.paragraphs()[0], *documents(bench, 1, 12)]
    for model in (MODERNBERT, *(random_model(bench, family) for family in _RANDOM)):
        compare(bench, model, texts, 640, 1, rounds=1)


def long(bench: Bench) -> None:
    _compared()
    compare(bench, MODERNBERT, documents(bench, 1, 90), 8192, 1, bench.options.rounds)


def decoder(bench: Bench) -> None:
    _compared()
    compare(bench, random_model(bench, "qwen3"), documents(bench, 14, 12), 512, 4, bench.options.rounds)


def int8(bench: Bench) -> None:
    """In CPU time, by turns over many small batches. On one core, since a virtual machine's cores differ."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    table("Model", "Texts", "Mean cosine", "Lowest", "Speed-up", "Quartiles")
    paragraphs, queries = bench.paragraphs(), bench.queries()
    for model, batches, size in ((MODERNBERT, 6, 4), (MINILM, 16, 7), (BERT_NER, 6, 4)):
        flags = {"task": "embed", "threads": 1, "budget": "2GiB"}
        with memfit.load(model, **flags) as plain, memfit.load(model, dtype="int8", **flags) as quantized:
            for kind, every, count in (("paragraphs", paragraphs, size), ("queries", queries, 9 * size)):
                texts, ratios, agreement = every[:: len(every) // (batches * count)], [], []
                for batch in range(batches):
                    seconds, vectors = [], []
                    for predictor in (plain, quantized):
                        started = time.process_time()
                        vectors.append(np.stack(list(predictor.predict(texts[batch::batches][:count]))))
                        seconds.append(time.process_time() - started)
                    ratios.append(seconds[0] / seconds[1])
                    agreement += cosines(*vectors).tolist()
                quartiles = "{:.2f} to {:.2f}".format(*np.quantile(ratios, [0.25, 0.75]))
                figures = f"{np.mean(agreement):.4f}", f"{min(agreement):.4f}", f"{median(ratios):.2f}"
                row(model, f"{len(agreement)} {kind}", *figures, quartiles)
    os.sched_setaffinity(0, cores)
    print(f"\nThe CPU's 8-bit products {'saturate: it has no' if saturates() else 'are exact, as with'} VNNI")


def int8_profile(bench: Bench) -> None:
    """The runtime's own timing of each operator, on one thread."""
    table("Model", "Type", "Products", "To and from int8", "Attention", "The rest", "Total")
    for model, count in ((MINILM, 12), (BERT_NER, 4)):
        texts, whole = bench.paragraphs()[:count], 0.0
        rounds = _operator_seconds(bench, model, texts)
        for dtype, found in rounds.items():
            groups = [median(sum(one[name] for name in names) for one in found) for names in _OPERATORS]
            total = median(one["all"] for one in found)
            whole = whole or total
            row(
                model, dtype, *(f"{100 * part / whole:.0f}" for part in (*groups, total - sum(groups), total))
            )


def _operator_seconds(bench: Bench, model: str, texts: list[str]) -> dict[str, list[Counter[str]]]:
    """For float32 and int8, which take turns: each round's time in each operator, and in `all`."""
    import onnxruntime  # after memfit, which turns its telemetry off

    sessions, make = [], onnxruntime.InferenceSession

    def profiled(graph: bytes, options: Any, **more: Any) -> Any:
        options.enable_profiling, options.profile_file_prefix = True, f"{bench.folder}/{len(sessions)}"
        sessions.append(make(graph, options, **more))
        return sessions[-1]

    flags, spans = {"task": "embed", "threads": 1, "budget": "2GiB"}, []
    with mock.patch.object(onnxruntime, "InferenceSession", profiled):
        loaded = {dtype: memfit.load(model, dtype=dtype, **flags) for dtype in ("float32", "int8")}
    for dtype in [*loaded] * 7:
        started = time.time()
        list(loaded[dtype].predict(texts))
        spans.append((dtype, started, Counter[str]({"all": time.time() - started})))
    for session in sessions:
        origin = session.get_profiling_start_time_ns() / 1e9
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            earlier = [found for _, started, found in spans if started <= origin + event["ts"] / 1e6]
            if event["cat"] == "Node" and earlier:
                earlier[-1][event["args"]["op_name"]] += event["dur"] / 1e6
    return {dtype: [found for kind, _, found in spans if kind == dtype] for dtype in loaded}


def int8_ner(bench: Bench) -> None:
    table("dslim/bert-base-NER on UNER English EWT, test", "F1", "Precision", "Recall")
    source = bench.options.data / "uner-ewt/en_ewt-ud-test.iob2"
    for dtype in ("float32", "int8"):
        scores = memfit.evaluate(BERT_NER, source, dtype=dtype, word_column=2, tag_column=3, quiet=True)
        row(dtype, *(f"{100 * scores[name]:.2f}" for name in ("f1", "precision", "recall")))


def int8_budgets(bench: Bench) -> None:
    table("Model in int8", "Budget MiB", "Plan", "Planned", "Peak", "Largest difference")
    source = bench.write(
        "texts.jsonl", [{"text": text} for text in bench.paragraphs()[:6] + bench.queries()[:40]]
    )
    for model in (MINILM, MODERNBERT):
        flags, first = ["--dtype", "int8", "--max-length", 256], None
        smallest = bench.predict(model, source, *flags, "--budget", "1MiB")[1]["smallest_budget_bytes"]
        for budget in ("1GiB", f"{smallest}B"):
            run, receipt = bench.predict(model, source, *flags, "--budget", budget, output="out.npy")
            vectors, plan = np.load(bench.folder / "out.npy"), receipt["plan"]
            first = vectors if first is None else first
            way = f"{plan['weights']}, {plan['threads']} x {plan['batch_tokens']}"
            sizes = map(mib, (receipt["planned_peak_bytes"], run.peak_bytes))
            row(model, mib(receipt["budget_bytes"]), way, *sizes, np.abs(vectors - first).max())


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (short, long, decoder, int8, int8_profile, int8_ner, int8_budgets)
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--models", type=Path, help="keeps the models with random weights between runs")
    bench = Bench(__doc__, parser)
    for name in bench.options.parts:
        parts[name](bench)
