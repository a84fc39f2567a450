"""peers.py ENGINE TEXTS.jsonl OUT.npy BATCH_SIZE: embeds with one peer, and prints the seconds it worked.

Run in a process of its own, so that its peak memory is its own. With `-` for OUT, it embeds the texts from
START to STOP for each such line on stdin.
"""

import copy
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"  # the same weights, exported
_MAX_TOKENS = 256
_CORES = len(os.sched_getaffinity(0))


def sentence_transformers(batch_size: int) -> Callable[[list[str]], Any]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    return lambda texts: model.encode(texts, batch_size=batch_size)


def _load_fastembed(threads: int) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    folder = snapshot_download(_MINILM_ONNX, allow_patterns=["*.json", "onnx/model.onnx"])
    TextEmbedding.add_custom_model(
        _MINILM_ONNX, PoolingType.MEAN, True, ModelSource(hf=_MINILM_ONNX), dim=384
    )
    model = TextEmbedding(_MINILM_ONNX, threads=threads, specific_model_path=folder)
    # The export's tokenizer cuts and pads to 128 tokens; every engine must see the same tokens.
    model.model.tokenizer.enable_truncation(_MAX_TOKENS)
    model.model.tokenizer.enable_padding()
    return model


def fastembed(batch_size: int) -> Callable[[list[str]], Any]:
    model = _load_fastembed(_CORES)
    return lambda texts: np.stack(list(model.embed(texts, batch_size=batch_size)))


def tuned_fastembed(batch_tokens: int) -> Callable[[list[str]], Any]:
    """Texts are sorted by length into batches of so many tokens, and each core runs batches of its own."""
    model, threads = _load_fastembed(1), ThreadPoolExecutor(_CORES)
    counter = copy.deepcopy(model.model.tokenizer)
    counter.no_padding()

    def embed(texts: list[str]) -> Any:
        lengths = [len(encoding) for encoding in counter.encode_batch_fast(texts)]
        batches: list[list[int]] = []
        for index in sorted(range(len(texts)), key=lambda index: -lengths[index]):
            if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > batch_tokens:
                batches.append([])
            batches[-1].append(index)
        results = threads.map(lambda batch: list(model.embed([texts[index] for index in batch])), batches)
        return np.concatenate(list(results))[np.argsort(np.concatenate(batches))]

    return embed


def memfit(_: int) -> Callable[[list[str]], Any]:
    from memfit import load
    from memfit.memory.allocator import settle_process

    settle_process()  # as the command does
    model = load(MINILM, budget="200MiB")
    return lambda texts: list(model.predict(texts))


def main() -> None:
    engine, source, output, batch_size = sys.argv[1:]
    with open(source) as file:
        texts = [json.loads(line)["text"] for line in file]
    engines = {
        "sentence-transformers": sentence_transformers,
        "fastembed": fastembed,
        "tuned fastembed": tuned_fastembed,
        "memfit": memfit,
    }
    embed = engines[engine](int(batch_size))
    if len(texts) > 1:
        embed(["warm up"])
    for line in sys.stdin if output == "-" else [f"0 {len(texts)}"]:
        started = time.perf_counter()
        vectors = embed(texts[slice(*map(int, line.split()))])
        print(time.perf_counter() - started, flush=True)
    if output != "-":
        np.save(output, vectors)


if __name__ == "__main__":
    main()
