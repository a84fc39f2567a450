"""Measures `memfit serve`, with load from this process. Each part prints its own tables.

`speed` has 32 clients that each wait for their answer, on the OpenAI route, with no text repeated. infinity
runs its torch engine at its default batch size, in an environment of its own: install
"infinity-emb[torch,server]", "transformers<5", "huggingface_hub<1" and "click<8.2", and give its program as
--infinity.

`overload` sends each of three models five times a third of its capacity, at random times, and compares every
answer with `memfit predict`'s.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import urlopen

from harness import BERT_NER, MINILM, Bench, mib, row, table, working_seconds
from serve_load import Call, closed_loop, latency_ms, open_loop, paced, span_seconds

from support.command import read_jsonl
from support.server import tree_bytes

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SERVE = [sys.executable, "-m", "memfit", "serve"]


@dataclass
class Running:
    port: int
    pid: int = 0  # of the command, which is the judge if there is one
    peak_bytes: int = 0  # once it has stopped

    def get(self, path: str) -> Any:
        with urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=60) as answer:
            return json.load(answer)


@contextmanager
def serving(bench: Bench, *command: object) -> Iterator[Running]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Running(probe.getsockname()[1])
    figures, log = (bench.folder / f"server-{server.port}.{kind}" for kind in ("json", "log"))
    judge = [sys.executable, bench.options.judge, "--json", figures, "--"] if bench.options.judge else []
    words = [*judge, *command, "--host", "127.0.0.1", "--port", server.port]
    with log.open("w") as lines:
        process = subprocess.Popen(list(map(str, words)), stdout=lines, stderr=lines, cwd=bench.folder)
    server.pid = process.pid
    try:
        for _ in range(3000):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            try:
                server.get("/health")
                break
            except OSError:
                time.sleep(0.2)
        yield server
        server.peak_bytes = tree_bytes(process.pid)  # with no judge, its size as the load ends
    finally:
        process.terminate()
        process.wait()
    if judge:
        server.peak_bytes = json.loads(figures.read_text())["peak_bytes"]


def speed(bench: Bench) -> None:
    paragraphs, queries, rounds = bench.paragraphs(), bench.queries(), range(bench.options.rounds)
    corpora = {
        "WikiText paragraphs, one a request": (paragraphs, 400, 1),
        "BANKING77 queries, one a request": (queries, 1400, 1),
        "BANKING77 queries, eight a request": (queries[-51::-1], 1400, 8),
    }
    engines = {"memfit serve": ([*SERVE, MINILM, "--budget", "320MiB", "--preload"], "/v1/embeddings")}
    if bench.options.infinity:
        os.environ.update(INFINITY_ANONYMOUS_USAGE_STATS="0")
        flags = "--engine torch --device cpu --no-bettertransformer --no-model-warmup --log-level warning"
        engines["infinity"] = (
            [bench.options.infinity, "v2", "--model-id", MINILM, *flags.split()],
            "/embeddings",
        )
    rates, calls, peaks, idle = defaultdict(list), defaultdict(list), Counter(), defaultdict(list)
    for number in rounds:
        shares = {title: texts[number * size :][:size] for title, (texts, size, _) in corpora.items()}
        for title, texts in shares.items():
            source = bench.write("texts.jsonl", [{"text": text} for text in texts])
            run, receipt = bench.predict(MINILM, source, "--budget", "320MiB")
            rates[title, "memfit predict"].append(len(texts) / working_seconds(receipt))
            peaks["memfit predict"] = max(peaks["memfit predict"], run.peak_bytes)
        for name, (command, path) in engines.items():
            with serving(bench, *command) as server:

                def load(
                    texts: list[str], clients: int, each: int = 1, path: str = path, port: int = server.port
                ) -> list[Call]:
                    groups = (texts[at : at + each] for at in range(0, len(texts), each))
                    done = closed_loop(
                        port, (Call(path, {"model": MINILM, "input": one}) for one in groups), clients
                    )
                    assert {call.status for call in done} == {200}, Counter(
                        call.answer[:200] for call in done
                    )
                    return done

                load(paragraphs[-32:], 32)
                time.sleep(1)  # until the crowd is forgotten
                idle[name] += load(queries[-50:], 1)
                for title, texts in shares.items():
                    done = load(texts, 32, corpora[title][2])
                    calls[title, name] += done
                    rates[title, name].append(len(texts) / span_seconds(done))
            peaks[name] = max(peaks[name], server.peak_bytes)
    for title, (_, size, _) in corpora.items():
        table(
            f"{size:,} {title}, 32 clients", "Texts/s", "memfit serve's lead", "p50 ms", "p99 ms", "Peak MiB"
        )
        for name in (*engines, "memfit predict"):
            pairs = zip(rates[title, "memfit serve"], rates[title, name], strict=True)
            waits = [
                latency_ms(calls[title, name], share) if name in engines else "" for share in (0.5, 0.99)
            ]
            lead = f"{median(ours / theirs for ours, theirs in pairs):.2f}"
            row(name, f"{median(rates[title, name]):.0f}", lead, *waits, mib(peaks[name]))
    table("One idle client, a query", "p50 ms", "p99 ms")
    for name in engines:
        row(name, latency_ms(idle[name], 0.5, 1), latency_ms(idle[name], 0.99, 1))


def crowd(bench: Bench) -> None:
    """wrk's 32 clients against `predict`, by turns. wrk runs for as long as `predict` took."""
    queries = bench.queries()
    random.Random(0).shuffle(queries)
    source = bench.write("texts.jsonl", [{"text": text} for text in queries])
    bodies = bench.write("bodies.jsonl", [{"model": MINILM, "input": text} for text in queries])
    table("predict, texts/s", "serve, requests/s", "Share", "p50 ms", "p99 ms")
    with serving(bench, *SERVE, MINILM, "--budget", "320MiB", "--preload") as server:

        def load(seconds: float) -> list[float]:
            script, url = Path(__file__).with_name("serve_crowd.lua"), f"http://127.0.0.1:{server.port}"
            words = (
                "wrk",
                "-t1",
                "-c32",
                f"-d{seconds:.0f}",
                "-s",
                script,
                f"{url}/v1/embeddings",
                "--",
                bodies,
            )
            printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
            return list(map(float, printed.partition("figures")[2].split()))

        load(1)
        for _ in range(2 * bench.options.rounds + 1):
            receipt = bench.predict(MINILM, source, "--budget", "320MiB")[1]
            rate = len(queries) / working_seconds(receipt)
            requests, failed, microseconds, *waits = load(working_seconds(receipt))
            assert not failed
            served = 1e6 * requests / microseconds
            row(
                f"{rate:.0f}",
                f"{served:.0f}",
                f"{served / rate:.1%}",
                *(f"{one / 1000:.0f}" for one in waits),
            )


def lone(bench: Bench) -> None:
    """The two servers are asked by turns, so that both meet the same noise."""
    queries = bench.queries()
    table("One query at a time", "Pause ms", "One core: p50 ms", "p90 ms", "All cores: p50 ms", "p90 ms")
    for dtype in ("float32", "int16", "int8"):
        (bench.folder / "serve.toml").write_text(f'[models.m]\nmodel = "{MINILM}"\ndtype = "{dtype}"\n')
        command = *SERVE, "--config", "serve.toml", "--budget", "320MiB", "--preload"
        with serving(bench, *command, "--threads", 1) as one, serving(bench, *command) as every:
            for pause_ms in (0, 20):
                done = defaultdict(list)
                for start, port in product(range(0, 200, 20), (one.port, every.port)):
                    calls = (Call("/v1/embeddings", {"input": text}) for text in queries[start : start + 20])
                    done[port] += closed_loop(port, paced(calls, pause_ms / 1000), 1)
                assert {call.status for calls in done.values() for call in calls} == {200}
                waits = (latency_ms(calls, share, 1) for calls in done.values() for share in (0.5, 0.9))
                row(dtype, pause_ms, *waits)


def same(found: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(same(found[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected))
    return abs(found - expected) < 1e-4 if isinstance(expected, float) else bool(found == expected)


def overload(bench: Bench) -> None:
    """Each model is offered five times a third of its capacity. Two of the 16 texts fill 512 tokens."""
    paragraphs, seconds = bench.paragraphs(), bench.options.seconds
    texts = paragraphs[:14] + [" ".join(" ".join(paragraphs[at : at + 20]).split()[:470]) for at in (20, 40)]
    models = {"embed": (MINILM, "embedding"), "rerank": (RERANKER, "score"), "ner": (BERT_NER, "entities")}
    rows, expected = [{"query": "Who built it?", "text": text} for text in texts], {}
    for name, (model, column) in models.items():
        bench.predict(model, bench.write("rows.jsonl", rows))
        expected[name] = [found[column] for found in read_jsonl(bench.folder / "out.jsonl")]
    turns = {name: count() for name in models}

    def call(name: str) -> Call:
        at = next(turns[name]) * 7 % len(rows)
        return Call(f"/models/{name}/predict", {"inputs": [rows[at]]}, (name, at))

    named = [f"{name}={model}" for name, (model, _) in models.items()]
    capacity = {}
    for name, entry in zip(models, named, strict=True):  # alone, and with all the memory that it can use
        with serving(bench, *SERVE, entry, "--budget", "2GiB", "--preload") as server:
            closed_loop(server.port, (call(name) for _ in range(8)), 8)
            done = closed_loop(server.port, (call(name) for _ in range(48 if name == "ner" else 192)), 16)
            capacity[name] = len(done) / span_seconds(done)
    with serving(bench, *SERVE, *named, "--budget", "640MiB") as server:
        sources = [(5 * capacity[name] / len(models), partial(call, name)) for name in models]
        done = open_loop(server.port, sources, seconds)
        pools = server.get("/pools")["models"]
    end, work = min(one.started for one in done) + seconds, 0.0
    table(
        "Model", "Weights", "Capacity alone, a second", "Sent", "Right", "429", "Other", "Share of capacity"
    )
    for name in models:
        own = [one for one in done if one.note[0] == name]
        answered = [one for one in own if one.status == 200]
        right = sum(
            same(json.loads(one.answer)["results"], [expected[name][one.note[1]]]) for one in answered
        )
        refused = sum(one.status == 429 for one in own)
        share = sum(one.ended <= end for one in answered) / seconds / capacity[name]
        work += share
        counts = len(own), right, refused, len(own) - right - refused
        row(name, pools[name]["weights"], f"{capacity[name]:.1f}", *counts, f"{share:.0%}")
    waits = [latency_ms([one for one in done if one.status == status], 0.99) for status in (200, 429)]
    print(f"\nWork done: {work:.0%} of capacity. Peak: {mib(server.peak_bytes)} of 640 MiB.")
    print(f"p99: {waits[0]} ms for an answer, {waits[1]} ms for a 429.")


def workers(bench: Bench) -> None:
    words = " ".join(bench.paragraphs()[:60]).split()
    texts = [" ".join(random.Random(at).sample(words, 300)) for at in range(10)]
    table("dslim/bert-base-NER", "Peak MiB, one worker", "Two", "Added", "Planned for a worker")
    for budget in ("1GiB", "400MiB"):
        peaks = []
        for most in (1, 2):
            flags = "--budget", budget, "--max-workers", most, "--threads", 2, "--preload"
            with serving(bench, *SERVE, f"m={BERT_NER}", *flags) as server:
                calls = (Call("/models/m/predict", {"inputs": [text]}) for text in texts[: 5 * most])
                assert {call.status for call in closed_loop(server.port, calls, 10)} == {200}
                pool = server.get("/pools")["models"]["m"]
                assert sum(worker["private_bytes"] > 0 for worker in pool["workers"]) == most, pool
            peaks.append(server.peak_bytes)
        row(f"{pool['weights']}, {budget}", *map(mib, (*peaks, peaks[1] - peaks[0], pool["worker_bytes"])))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, crowd, lone, overload, workers)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--infinity", help="the infinity_emb program, from an environment of its own")
    parser.add_argument("--rounds", type=int, default=2, choices=(1, 2))
    parser.add_argument("--seconds", type=float, default=120, help="of overload")
    bench = Bench(__doc__, parser)
    for part in bench.options.parts:
        parts[part](bench)
