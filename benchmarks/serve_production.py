"""Measures what a deployment asks of `memfit serve`: sizing, reloads, and another server's protocol.

`sizing` confines the server to the cores and the budget that the dry run names. It measures the capacity with
32 waiting clients, and then sends the sized rate at random times. `reloads` swaps two models under load, and
compares every answer with both models' own.
"""

import argparse
import json
import os
import signal
import threading
import time
from collections import Counter
from itertools import cycle, takewhile
from typing import Any

import jsonschema
import numpy as np
from harness import MINILM, Bench, mib, row, table
from serve import RERANKER, SERVE, Running, serving
from serve_load import Call, closed_loop, latency_ms, open_loop, span_seconds

import memfit
from support.server import tree, wait_for

OTHER_EMBEDDER = "intfloat/e5-small-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOADS = (  # with requests a second, and tokens
    *((MINILM, 100, 16), (MINILM, 35, 128), (OTHER_EMBEDDER, 5, 256)),
    *((MINILM, 300, 16), (MINILM, 20, 128), (OTHER_EMBEDDER, 10, 256)),
)


def post(server: Running, path: str, body: dict[str, Any]) -> Call:
    return closed_loop(server.port, iter([Call(path, body)]), 1)[0]


def sizing(bench: Bench) -> None:
    """The server is confined to the cores that the dry run names, and the clients are not."""
    cores, seconds = sorted(os.sched_getaffinity(0)), bench.options.seconds
    said_of = "Cores", "Budget", "Capacity said", "Measured", "Sent", "Answered", "p50 said", "Measured"
    table("Model", "Rate", "Tokens", *said_of, "p99 said", "Measured", "Peak")
    for model, rate, length in LOADS:
        receipt = bench.folder / "sizing.json"
        bench.run(*SERVE, model, "--dry-run", "--rate", rate, "--length", length, "--receipt", receipt)
        said = json.loads(receipt.read_text())["sizing"]
        if said["cores"] > len(cores):
            row(model, rate, length, said["cores"], "more than this machine has")
            continue
        confined = "taskset", "-c", ",".join(map(str, cores[: said["cores"]]))
        budget = f"{mib(said['budget_bytes'])}MiB"
        with serving(bench, *confined, *SERVE, model, "--budget", budget, "--preload") as server:
            paragraphs = [text for text in bench.paragraphs()[:2000] if len(text) > 6 * length][:100]
            every = json.loads(post(server, "/tokenize", {"inputs": paragraphs}).answer)
            pairs = zip(paragraphs, every, strict=True)
            texts = [
                text.encode()[: own[length - 2]["stop"]].decode() for text, own in pairs if len(own) > length
            ]
            calls = (Call("/embed", {"inputs": text}) for text in cycle(texts))
            closed_loop(server.port, calls, 8, 0.5)
            full = closed_loop(server.port, calls, 32, seconds / 2)
            paced = open_loop(server.port, [(rate, calls.__next__)], seconds)
        answered = [call for call in paced if call.status == 200]
        row(
            *(model.partition("/")[2], rate, length, said["cores"], budget, said["requests_per_second"]),
            *(
                f"{sum(call.status == 200 for call in full) / span_seconds(full):.3g}",
                len(paced),
                len(answered),
            ),
            *(said["latency_ms"], latency_ms(answered, 0.5, 1), said["p99_latency_ms"]),
            *(latency_ms(answered, 0.99, 1), mib(server.peak_bytes)),
        )


def reloads(bench: Bench) -> None:
    """One name goes back and forth between two embedders, while eight clients wait for their answers."""
    models, texts = (MINILM, OTHER_EMBEDDER), bench.queries()[:4]
    expected = []
    for model in models:
        with memfit.load(model, threads=1) as loaded:
            expected.append(np.array(list(loaded.predict(texts))))
    table("Budget", "Reloads", "Requests", "First model's", "Second's", "Other", "Longest wait, ms", "Peak")
    for budget in bench.options.budgets:
        done, peak_bytes, applied = reload_under_load(bench, models, texts, budget)
        whose = Counter[int | None]()
        for call in done:
            found = json.loads(call.answer) if call.status == 200 else np.nan
            whose[next((at for at in (0, 1) if np.allclose(found, expected[at], atol=1e-5)), None)] += 1
        longest = max(call.ended - call.started for call in done)
        row(
            budget,
            applied,
            len(done),
            whose[0],
            whose[1],
            whose[None],
            f"{1000 * longest:,.0f}",
            mib(peak_bytes),
        )


def reload_under_load(
    bench: Bench, models: tuple[str, str], texts: list[str], budget: str
) -> tuple[list[Call], int, int]:
    config = bench.folder / "serve.toml"

    def reload_ten_times() -> None:
        pid = tree(server.pid)[bool(bench.options.judge)]
        for number in range(1, 11):
            config.write_text(f'[models.m]\nmodel = "{models[number % 2]}"')
            os.kill(pid, signal.SIGHUP)
            wait_for(lambda ended=number: sum(server.get("/pools")["reloads"].values()) == ended)
            time.sleep(0.2)

    config.write_text(f'[models.m]\nmodel = "{models[0]}"')
    with serving(bench, *SERVE, "--config", config, "--budget", budget, "--preload") as server:
        (reloading := threading.Thread(target=reload_ten_times)).start()
        calls = (Call("/embed", {"inputs": texts}) for _ in range(100_000))
        done = closed_loop(server.port, takewhile(lambda _: reloading.is_alive(), calls), 8)
        applied = server.get("/pools")["reloads"]["applied"]
    return done, server.peak_bytes, applied


def protocol(bench: Bench) -> None:
    """Holds requests, answers and refusals to text-embeddings-inference's own OpenAPI document."""
    with open(bench.options.openapi, encoding="utf-8") as file:
        document = json.load(file)
    texts = bench.queries()[:3]
    sentences = {"source_sentence": texts[0], "sentences": texts}
    asked: dict[tuple[str, ...], list[tuple[str, dict[str, Any]]]] = {
        (MINILM,): [
            *(("/embed", {"inputs": one}) for one in (texts[0], texts, [[101, 7592, 102]], [], [""])),
            ("/embed", {"inputs": "word " * 600, "truncate": False}),
            ("/embed_all", {"inputs": texts}),
            ("/similarity", {"inputs": sentences, "parameters": {"truncate": True}}),
            *(("/tokenize", {"inputs": one}) for one in (texts, [])),
            ("/decode", {"ids": [[101, 7592, 102]]}),
            *(("/v1/embeddings", {"input": texts, "encoding_format": one}) for one in ("float", "base64")),
            ("/v1/embeddings", {"input": []}),
            ("/rerank", {"query": "a", "texts": texts}),
        ],
        (RERANKER,): [
            ("/rerank", {"query": "a", "texts": texts, "return_text": one}) for one in (False, True)
        ],
        (CLASSIFIER,): [
            ("/predict", {"inputs": one}) for one in (texts[0], texts[:2], [texts[:1], texts[1:]])
        ],
        ("google-bert/bert-base-uncased", "--pooling", "splade"): [("/embed_sparse", {"inputs": texts})],
    }

    def fits(value: Any, path: str, method: str, status: int) -> str:
        responses = document["paths"][path][method]["responses"]
        if str(status) not in responses:
            return "its document has no such status"
        schema = responses[str(status)]["content"]["application/json"]["schema"]
        errors = jsonschema.Draft4Validator(_with_nulls(schema | {"components": document["components"]}))
        return next((error.message[:80] for error in errors.iter_errors(value)), "yes")

    table("Model", "Route", "Status", "Fits")
    for (model, *flags), requests in asked.items():
        with serving(bench, *SERVE, "--model-id", model, *flags, "--json-output") as server:
            row(model, "/info", 200, fits(server.get("/info"), "/info", "get", 200))
            for path, body in requests:
                call = post(server, path, body)
                row(model, path, call.status, fits(json.loads(call.answer), path, "post", call.status))


def _with_nulls(schema: Any) -> Any:
    """OpenAPI 3.0's `nullable`, as JSON Schema says it."""
    if isinstance(schema, list):
        return list(map(_with_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: _with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [inner, {"type": "null"}]} if schema.get("nullable") is True else inner


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizing, reloads, protocol)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=["sizing", "reloads"])
    parser.add_argument("--seconds", type=float, default=8, help="of each load that is sized")
    parser.add_argument(
        "--budgets", nargs="+", default=["512MiB", "224MiB", "199MiB"], help="for the reloads"
    )
    parser.add_argument("--openapi", help="for protocol: docs/openapi.json of text-embeddings-inference")
    bench = Bench(__doc__, parser)
    for part in bench.options.parts:
        parts[part](bench)
