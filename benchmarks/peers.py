"""peers.py ENGINE MODEL [TEXTS.jsonl BATCH_TOKENS]: one engine, in a process of its own.

MODEL is a file from `peer_models.py`, a hub name, or for memfit the arguments of `load` as JSON. Given TEXTS,
it embeds them and exits. Otherwise each line of stdin is a turn, `[texts, batch_tokens, OUT.npy]`, and is
answered with a list of seconds: one for all the texts, or one for each text if `batch_tokens` is null.
"""

import copy
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

MAX_TOKENS = 256
_CORES = len(os.sched_getaffinity(0))
Embed = Callable[[list[str], int | None], Any]
# A peer's tokenizer, and a function that embeds one batch, given as texts and as their token ids.
Peer = tuple[Any, Callable[[list[str], list[list[int]]], np.ndarray]]


def _tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(Path(model).with_name("tokenizer.json")))


def _pool(states: np.ndarray, rows: list[list[int]]) -> np.ndarray:
    sums = np.stack([state[: len(ids)].sum(axis=0) for state, ids in zip(states, rows, strict=True)])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def onnxruntime(model: str, threads: int) -> Peer:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(_: list[str], rows: list[list[int]]) -> np.ndarray:
        ids, mask, types = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return _pool(session.run(None, inputs)[0], rows)

    return _tokenizer(model), run


def ctranslate2(model: str, threads: int) -> Peer:
    from ctranslate2 import Encoder

    encoder = Encoder(model, inter_threads=_CORES // threads, intra_threads=threads)

    def run(_: list[str], rows: list[list[int]]) -> np.ndarray:
        return _pool(np.asarray(encoder.forward_batch(rows).last_hidden_state), rows)

    return _tokenizer(model), run


def fastembed(model: str, threads: int) -> Peer:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    path, name = Path(model), f"local/on-{threads}-threads"  # a name can be registered only once
    width = json.loads(path.with_name("config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), width, path.name)
    embedder = TextEmbedding(name, threads=threads, specific_model_path=str(path.parent))
    # The export's tokenizer cuts and pads to 128 tokens; every engine must see the same tokens.
    embedder.model.tokenizer.enable_truncation(MAX_TOKENS)
    embedder.model.tokenizer.enable_padding()
    return copy.deepcopy(embedder.model.tokenizer), lambda texts, _: np.stack(list(embedder.embed(texts)))


def sentence_transformers(model: str, threads: int) -> Peer:
    import torch
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(model, device="cpu")
    embedder.max_seq_length = MAX_TOKENS
    embedder.encode(["warm up"])  # the first call changes the tokenizer's settings, which two threads may not

    def run(texts: list[str], _: list[list[int]]) -> np.ndarray:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return embedder.encode(texts, batch_size=len(texts))

    return copy.deepcopy(embedder.tokenizer.backend_tokenizer), run


def tuned(peer: Callable[[str, int], Peer], model: str) -> Embed:
    """Texts are sorted by length into batches of so many tokens, and each core runs batches of its own.

    A single query has all the cores instead.
    """
    streams = ThreadPoolExecutor(_CORES)

    @cache
    def load(threads: int) -> Peer:
        tokenizer, run = peer(model, threads)
        tokenizer.enable_truncation(MAX_TOKENS)
        tokenizer.no_padding()
        return tokenizer, run

    def embed(texts: list[str], batch_tokens: int | None) -> np.ndarray:
        if batch_tokens is None:
            tokenizer, run = load(_CORES)
            tokenizes = peer in (fastembed, sentence_transformers)
            return run(texts, [] if tokenizes else [tokenizer.encode(texts[0]).ids])
        tokenizer, run = load(1)
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        batches: list[list[int]] = []
        for index in sorted(range(len(texts)), key=lambda index: -len(rows[index])):
            if not batches or (len(batches[-1]) + 1) * len(rows[batches[-1][0]]) > batch_tokens:
                batches.append([])
            batches[-1].append(index)
        results = streams.map(lambda batch: run([texts[i] for i in batch], [rows[i] for i in batch]), batches)
        return np.concatenate(list(results))[np.argsort(np.concatenate(batches))]

    return embed


def memfit(arguments: str) -> Embed:
    from memfit import load
    from memfit.memory.allocator import settle_process

    settle_process()  # as the command does
    warnings.simplefilter("ignore", UserWarning)  # that long texts are cut
    model = load(**json.loads(arguments))
    return lambda texts, _: list(model.predict(texts))


def take_turns(embed: Embed) -> None:
    for line in sys.stdin:
        texts, batch_tokens, output = json.loads(line)
        seconds, vectors = [], []
        for part in [[text] for text in texts] if batch_tokens is None else [texts]:
            started = time.perf_counter()
            vectors.append(embed(part, batch_tokens))
            seconds.append(time.perf_counter() - started)
        np.save(output, np.concatenate(vectors))
        print(json.dumps(seconds), flush=True)


def main(engine: str, model: str, source: str | None = None, batch_tokens: str = "128") -> None:
    embed = {
        "memfit": memfit,
        "before": memfit,
        "onnxruntime": partial(tuned, onnxruntime),
        "ctranslate2": partial(tuned, ctranslate2),
        "fastembed": partial(tuned, fastembed),
        "sentence-transformers": partial(tuned, sentence_transformers),
    }[engine](model)
    if source is None:
        take_turns(embed)
    else:
        with open(source) as file:
            embed([json.loads(line)["text"] for line in file], int(batch_tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
