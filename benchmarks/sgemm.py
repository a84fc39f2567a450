"""`predict`'s matrix products a second, as a share of the machine's best rate on products alone."""

import argparse
import json
import os
import time
import timeit
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from statistics import median

import numpy as np
from harness import BERT_NER, MINILM, Bench, row, table

import memfit
from memfit.memory.allocator import settle_process
from memfit.runtime.kernels.onnx_runtime import Graph
from memfit.runtime.kernels.protobuf import Node

_SIDE = 2048
_TILE = 256, 768  # stays in a core's cache
# A model, its budget, and the tokens of a turn, which takes a few seconds.
_JOBS = [(MINILM, "200MiB", 16_000), (BERT_NER, "2GiB", 4_000), (BERT_NER, "256MiB", 4_000)]


def sgemm_rate() -> float:
    """The best float32 rate on all cores. On some CPUs, torch and numpy pick a kernel of half the speed."""
    import torch

    square = np.ones((_SIDE, _SIDE), np.float32)
    tensor, cores = torch.from_numpy(square), len(os.sched_getaffinity(0))
    rows, width = _TILE
    graph = Graph([Node("MatMul", ("in", "matrix"), "out")], {"matrix": np.ones((width, width), np.float32)})
    repeats = _SIDE**3 // (rows * width**2)
    tiles = [{name: np.ones(_TILE, np.float32) for name in ("in", "out")} for _ in range(cores)]

    def repeat(tile: dict[str, np.ndarray]) -> None:
        for product in [graph.bind(tile)] * repeats:
            product()

    with ThreadPoolExecutor(cores) as threads:
        return max(
            _rate(2 * _SIDE**3, lambda: square @ square),
            _rate(2 * _SIDE**3, lambda: tensor @ tensor),
            _rate(2 * cores * repeats * rows * width**2, lambda: list(threads.map(repeat, tiles))),
        )


def _rate(operations: int, work: Callable[[], object]) -> float:
    best = min(timeit.repeat(work, number=1, repeat=3))
    time.sleep(0.2)  # until the library's threads stop spinning
    return operations / best


def turns(model: str, texts: list[str], tokens: int) -> list[tuple[list[str], int]]:
    """Runs of texts, each with the operations in its products: for BERT's family, with no padding."""
    from transformers import AutoTokenizer

    from support.models import tokenizer_folder

    config = json.loads((tokenizer_folder(model) / "config.json").read_bytes())
    layers, width, inner = (config[key] for key in ("num_hidden_layers", "hidden_size", "intermediate_size"))
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(model))
    found, taken, count, flops = [], [], 0, 0
    for text, length in zip(texts, map(len, tokenizer(texts, verbose=False).input_ids), strict=True):
        if length <= 256:  # so that no model cuts it
            taken.append(text)
            count, flops = count + length, flops + 4 * layers * length * width * (2 * width + inner + length)
        if count >= tokens:
            found.append((taken, flops))
            taken, count, flops = [], 0, 0
    return found


def main(bench: Bench, apart: Executor) -> None:
    """A shared machine's speed drifts, so a turn is set against the rates just before and after it."""
    table("Model", "Budget", "Texts", "GFLOP/s", "sgemm's", "Share", "Least", "Most")
    for name, budget, tokens in _JOBS:
        with memfit.load(name, budget=budget) as model:
            for title, texts in (("paragraphs", bench.paragraphs()), ("queries", bench.queries())):
                parts = turns(name, texts, tokens)
                list(model.predict(texts[:8]))
                ours, rates = [], [apart.submit(sgemm_rate).result()]
                for number in range(bench.options.rounds):
                    (part, flops), started = parts[number % len(parts)], time.perf_counter()
                    list(model.predict(part))
                    ours.append(flops / (time.perf_counter() - started))
                    rates.append(apart.submit(sgemm_rate).result())
                shares = [rate / (sum(rates[at : at + 2]) / 2) for at, rate in enumerate(ours)]
                speeds = (f"{median(found) / 1e9:.0f}" for found in (ours, rates))
                row(name, budget, title, *speeds, *(f"{pick(shares):.0%}" for pick in (median, min, max)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    bench = Bench(__doc__, parser)
    with ProcessPoolExecutor(1) as apart:
        apart.submit(sgemm_rate).result()  # starts it, before the settings below could slow its products
        settle_process()  # as the command does
        main(bench, apart)
