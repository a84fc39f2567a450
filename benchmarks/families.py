"""ModernBERT, NomicBERT and Qwen3 beside sentence-transformers, and the integer types beside float32.

memfit has a budget of 400MiB, in which the weights are streamed. The peer runs in float32 with the same
length limit, and start-up is left out. NomicBERT and Qwen3 have random weights of the published sizes.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from harness import BERT_NER, MINILM, Bench, mib, row, table, working_seconds
from huggingface_hub import snapshot_download

import memfit
from support.models import make_model, save_tokenizer
from support.prepared import BERT

MODERNBERT = "nomic-ai/modernbert-embed-base"
_PEER = [sys.executable, Path(__file__).with_name("families_peer.py")]
_DTYPES = ("float32", "int16", "int8")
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


def integers(bench: Bench) -> None:
    """How near the integer types come to float32. The worst rows are rare, so it takes many texts."""
    table("Model", "Texts", "Type", "Mean cosine", "Lowest")
    paragraphs, queries = bench.paragraphs()[::40], bench.queries()[::3]
    for model in (MINILM, BERT, MODERNBERT):
        first = {}
        for dtype in _DTYPES:
            with memfit.load(model, task="embed", budget="2GiB", dtype=dtype, max_length=256) as predictor:
                for kind, texts in (("paragraphs", paragraphs), ("queries", queries)):
                    vectors = np.stack(list(predictor.predict(texts)))
                    found = cosines(vectors, first.setdefault(kind, vectors))
                    if dtype != "float32":
                        row(
                            model,
                            f"{len(texts):,} {kind}",
                            dtype,
                            f"{found.mean():.7f}",
                            f"{found.min():.6f}",
                        )


def entities(bench: Bench) -> None:
    """Of the entities that either type finds, the share that both do; and F1 on Universal NER's EWT."""
    table(BERT_NER, "Entities", "As in float32", "F1")
    source, exact = bench.options.data / "uner-ewt/en_ewt-ud-test.iob2", None
    for dtype in _DTYPES:
        with memfit.load(BERT_NER, budget="2GiB", dtype=dtype) as predictor:
            found = {
                (number, entity["start"], entity["end"], entity["label"])
                for number, result in enumerate(predictor.predict(bench.paragraphs()[:300]))
                for entity in result
            }
        exact = exact or found
        scores = memfit.evaluate(BERT_NER, source, dtype=dtype, word_column=2, tag_column=3, quiet=True)
        row(dtype, len(found), f"{len(found & exact) / len(found | exact):.2%}", f"{100 * scores['f1']:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (short, long, decoder, integers, entities)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--models", type=Path, help="keeps the models with random weights between runs")
    bench = Bench(__doc__, parser)
    for name in bench.options.parts:
        parts[name](bench)
