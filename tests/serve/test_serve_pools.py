"""Pools under load: starting, dying, hanging, sharing a tight budget, and stopping."""

import json
import os
import random
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import memfit
from support.command import MIB, run, smallest_budget, write_jsonl
from support.server import Server, config, is_alive, tree, wait_for
from support.tagged import sentences, write_conll, write_vectors

TEXTS = [f"sentence {number} " * (1 + number % 50) for number in range(200)]


def embeddings(folder, texts=TEXTS):
    with memfit.load(folder, threads=1) as model:
        return np.array(list(model.predict(texts)))


class Load:
    """Clients that ask again and again, and check every answer."""

    def __init__(self, server, expected, clients):
        self._stop, self._served = threading.Event(), set()
        self._threads = ThreadPoolExecutor(clients * len(expected))
        self._clients = [
            self._threads.submit(self._ask, server, name, vectors, random.Random(seed))
            for name, vectors in expected.items()
            for seed in range(clients)
        ]

    def _ask(self, server, name, vectors, rng):
        while not self._stop.is_set():
            served, places = self._served, rng.choices(range(len(TEXTS)), k=rng.randint(1, 30))
            np.testing.assert_allclose(
                server.predict(name, [TEXTS[at] for at in places]), vectors[places], atol=3e-5
            )
            served.add(rng)

    def wait_for_all(self):
        """Until each client has an answer to a new request, or one has failed."""
        self._served = set()
        wait_for(lambda: len(self._served) == len(self._clients) or any(one.done() for one in self._clients))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()


def is_busy(server, pid):
    return any(worker["pid"] == pid and worker["busy"] for worker in server.pool("m")["workers"])


def test_racing_first_requests_start_one_pool(zoo):
    with Server(f"m={zoo()}", "--max-workers", 1) as server:
        assert server.pool("m")["workers"] == []
        racing = [server.send("/embed", {"inputs": text}) for text in TEXTS[:50]]
        assert {server.receive(one).status for one in racing} == {200}
        assert server.count("loads", "m") == 1 and server.count("batches", "m") < 25
    assert server.log.count("is ready") == 1


def test_killed_processes_are_replaced_and_lose_no_request(zoo):
    with Server(f"m={zoo()}", "--threads", 2, "--preload") as server:
        assert len(server.workers("m")) == 1
        with Load(server, {"m": embeddings(zoo())}, clients=6) as load:
            victims = ["worker"] * 10 + ["model_process", "fork_server"]
            for number, victim in enumerate(victims):
                workers = wait_for(lambda: len(ready := server.workers("m")) == 2 and ready)
                pids = {
                    "worker": workers[number % 2],
                    "model_process": server.pool("m")["loader"]["pid"],
                }
                pid = pids.get(victim) or tree(server.process.pid)[1]
                if number == 0:  # so that at least one dies with a batch
                    server.kill(pid, signal.SIGSTOP)
                    wait_for(lambda pid=pid: is_busy(server, pid))
                server.kill(pid, signal.SIGTERM if number == 3 else signal.SIGKILL)
                wait_for(
                    lambda pid=pid, old=pids["worker"]: not is_alive(pid) and old not in server.workers("m")
                )
                load.wait_for_all()  # a request that three workers die on is given up
        assert server.count("retried_batches", "m") >= 1
        assert server.count("loads", "m") == 3
        server.kill(idle := wait_for(lambda: server.workers("m"))[0])
        wait_for(lambda: len(set(server.workers("m")) - {idle}) == 2)


def test_a_hung_worker_and_a_hung_model_process_are_replaced(zoo, tmp_path):
    settings = config(tmp_path, stall_seconds=2, ready_timeout_seconds=6, max_workers=1, preload=True)
    with Server(f"m={zoo()}", *settings) as server:
        pool = server.pool("m")
        stopped = pool["loader"]["pid"], pool["workers"][0]["pid"]
        for pid in stopped:
            server.kill(pid, signal.SIGSTOP)
        np.testing.assert_allclose(server.predict("m", TEXTS[:3]), embeddings(zoo(), TEXTS[:3]), atol=3e-5)
        wait_for(lambda: not any(map(is_alive, stopped)))
    assert "hangs" in server.log and "was not ready in 6 s" in server.log


def test_a_full_queue_refuses_at_once_and_a_hang_up_frees_its_place(zoo, tmp_path):
    settings = config(tmp_path, stall_seconds=600, max_workers=1, preload=True, max_queue_seconds=1e5)
    job = f"m={zoo()}", f"other={zoo('bert', 'classify')}", *settings
    with Server(*job, "--budget", smallest_budget(*job, verb="serve")) as server:
        (worker,) = server.workers("m")
        server.kill(worker, signal.SIGSTOP)
        waiting, body = [], {"inputs": ["word " * 20_000] * 8}
        while (pools := server.ok("/pools"))["queued_bytes"] + 1.9 * MIB < pools["queue_bytes"]:
            waiting.append(server.send("/embed", body))
            wait_for(lambda: server.pool("m")["queued"] == len(waiting))
        refused = server.ask("/embed", {"inputs": ["word " * 20_000] * 16})
        assert (refused.status, refused.json["error_type"]) == (429, "Overloaded")
        assert int(refused.headers["Retry-After"]) >= 1
        for connection in waiting[:-1]:
            connection.close()
        wait_for(lambda: server.pool("m")["queued"] == 1)
        server.kill(worker, signal.SIGCONT)
        assert server.receive(waiting[-1]).status == 200
        assert len(waiting) > 2 and server.count("rows", "m") <= 10
        assert server.ok("/pools")["queued_bytes"] == 0


def test_models_that_do_not_fit_together_take_turns(zoo):
    folders = {"a": zoo(), "b": zoo("distilbert")}
    job = [f"{name}={folder}" for name, folder in folders.items()]
    budget = smallest_budget(*job, verb="serve")
    with Server(*job, "--budget", budget, watch=True) as server:
        assert "take turns" in server.log
        with Load(server, {name: embeddings(folder) for name, folder in folders.items()}, clients=3):
            wait_for(lambda: min(server.count("evictions", name) for name in folders) >= 1)
        server.predict("a", ["a"])
        assert server.pool("b")["loader"] is None
        assert server.ask("/v1/embeddings", {"input": "a", "model": "c"}).status == 404
        assert server.ok("/v1/embeddings", {"input": "a", "model": "b"})["model"] == "b"
    assert server.peak_bytes <= int(budget.removesuffix("MiB")) * MIB


@pytest.mark.slow
def test_a_model_in_transformers_is_shared_by_forked_workers(zoo):
    folder, texts = zoo("albert"), [*TEXTS[:40], "word " * 600]
    with Server(f"m={folder}", "--threads", 2, watch=True) as server:
        np.testing.assert_allclose(server.predict("m", texts), embeddings(folder, texts), atol=3e-5)
        wait_for(lambda: server.predict("m", texts) and len(server.workers("m")) == 2)
        pools = server.ok("/pools")
    assert server.peak_bytes <= pools["server_bytes"] + pools["models"]["m"]["reserved_bytes"]
    assert "has grown" not in server.log


def test_a_folder_that_train_wrote(tmp_path):
    write_vectors(tmp_path / "glove.txt")
    folder, made = tmp_path / "tagger", sentences(60)
    data = write_conll(tmp_path / "train.conll", made)
    memfit.train(tmp_path / "glove.txt", data, folder, epochs=6, cache_dir=tmp_path, threads=1, quiet=True)
    words = [word for sentence, _ in made for word in sentence]
    rows = [made[0][0], " ".join(words), words, "", None, {"tokens": []}]
    with Server(folder) as server:
        for options in ({}, {"max_length": 16, "stride": 2}, {}):
            with memfit.load(folder, threads=1, **options) as model:
                expected = list(model.predict(rows))
            found = server.predict("tagger", rows, **options)
            assert expected[1] and found[3:] == expected[3:]
            for ours, theirs in zip(found[:3], expected, strict=False):
                assert ours == [pytest.approx(entity, abs=1e-4) for entity in theirs]
        assert "has grown" not in server.log


def test_a_frozen_classifier_in_a_subfolder(zoo, tmp_path):
    rows = [{"text": " ".join(words), "label": "ab"[at % 2]} for at, (words, _) in enumerate(sentences(20))]
    data, texts = write_jsonl(tmp_path / "train.jsonl", rows), [row["text"] for row in rows]
    options = {"task": "classify", "epochs": 2, "cache_dir": tmp_path, "threads": 1, "quiet": True}
    memfit.train(zoo(), data, tmp_path / "models/intent", **options)
    with memfit.load(tmp_path / "models/intent", threads=1, top_k=2) as model:
        expected = [[pytest.approx(one, abs=1e-5) for one in row] for row in model.predict(texts)]
    with Server(f"m={tmp_path / 'models'}", "--subfolder", "intent") as server:
        assert server.predict("m", texts, top_k=2) == expected
        assert server.ok("/predict", {"inputs": [[text] for text in texts]}) == expected
        # It would read only the second half of a pair.
        for path, pair in (("/predict", ["a", "b"]), ("/models/m", {"text": "a", "text_pair": "b"})):
            assert "reads one text" in server.ask(path, {"inputs": pair}).json["error"]
        assert "limit   " in server.log


def test_the_smallest_budget_holds_under_the_worst_requests(zoo):
    model = f"m={zoo('bert', 'ner')}"
    budget, rng = smallest_budget(model, verb="serve"), random.Random(0)
    bodies = [
        {"inputs": ["! " * 4000] * 3},  # an entity in almost every word
        {"inputs": ["a"] * 2048},
        {"inputs": ["🙂" + "x" * 250_000] * 8},
        {"inputs": ["🙂" + "x" * 2_000_000]},
        {"inputs": [["w"] * 5000]},
        {"inputs": ["a"], "parameters": [{}] * 10_000},
    ]
    with Server(model, "--budget", budget, watch=True) as server, ThreadPoolExecutor(12) as clients:
        statuses = [server.ask("/models/m/predict", body).status for body in bodies]
        assert statuses == [200, 200, 200, 413, 200, 422]
        racing = clients.map(
            lambda body: server.ask("/models/m/predict", body).status, rng.choices(bodies, k=12)
        )
        assert set(racing) <= {200, 413, 422, 429}
        assert "has grown" not in server.log
    assert server.peak_bytes <= int(budget.removesuffix("MiB")) * MIB


def test_connections_are_limited_and_slow_clients_dropped(zoo, tmp_path):
    with Server(zoo(), *config(tmp_path, max_connections=8, client_timeout_seconds=3)) as server:
        slow = [socket.create_connection(("127.0.0.1", server.port), timeout=60) for _ in range(8)]
        for one in slow:
            one.sendall(b"POST /embed HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
        assert server.ok("/health") == {"status": "ready"}
        assert server.ask("/health?deep=1", method="HEAD").status == 200
        assert server.ask("/healthy").status == 429
        assert server.ask("/embed", {"inputs": "a" * 100_000}).status == 429
        statuses = [one.recv(12)[-3:] for one in slow]
        assert sorted(statuses) == [b"408"] * 7 + [b"429"]
        for one in slow:
            one.close()
        wait_for(lambda: server.ask("/embed", {"inputs": "a"}).status == 200)


def test_sigterm_to_the_whole_group_finishes_what_was_accepted(zoo, tmp_path):
    settings = config(tmp_path, batch_wait_ms=50, stall_seconds=600, receipt=str(tmp_path / "receipt.json"))
    with Server(f"m={zoo()}", "--preload", "--max-workers", 1, *settings) as server:
        (worker,) = server.workers("m")
        server.kill(worker, signal.SIGSTOP)
        accepted = [server.send("/embed", {"inputs": "a"})]
        wait_for(lambda: is_busy(server, worker))
        accepted += [server.send("/embed", {"inputs": "a"}) for _ in range(4)]
        wait_for(lambda: server.pool("m")["queued"] == 4)
        everyone = tree(server.process.pid)
        os.killpg(server.process.pid, signal.SIGTERM)
        os.killpg(server.process.pid, signal.SIGCONT)
        assert [server.receive(one).status for one in accepted] == [200] * 5
        assert server.process.wait(60) == 0
    assert not any(map(is_alive, everyone))
    receipt = json.loads((tmp_path / "receipt.json").read_text())
    assert receipt["rows"] == 5 and 50 * MIB < receipt["measured_peak_bytes"] < receipt["planned_peak_bytes"]


def test_from_python_and_no_process_outlives_the_server(zoo):
    program = f"import memfit; memfit.serve({{'m': {str(zoo())!r}}}, port=0, budget='300MiB', preload=True)"
    with Server(command=[sys.executable, "-c", program]) as server:
        assert len(server.predict("m", ["a"])[0]) == 32
        everyone = tree(server.process.pid)
        server.kill(everyone[-1], signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, everyone)))


def test_weights_that_are_damaged_meanwhile_are_not_the_clients_fault(zoo, tmp_path):
    folder = shutil.copytree(zoo(), tmp_path / "cut")
    with Server(folder, "--preload") as server:
        os.truncate(folder / "model.safetensors", 5000)
        answer = server.ask("/embed", {"inputs": "zebra quartz"})
        assert answer.status == 424 and "safetensors" not in answer.text
    assert "has changed since the model was opened" in server.log


def test_a_model_that_cannot_start_fails_alone(zoo, tmp_path):
    broken = tmp_path / "broken"
    broken.mkdir()
    for path in zoo().iterdir():
        (broken / path.name).write_bytes(path.read_bytes()[: 99 if path.suffix == ".safetensors" else None])
    refused = run("serve", broken, "--port", 0, "--preload")
    assert refused.status == 2 and "model.safetensors" in refused.stderr
    with Server(broken, f"m={zoo()}") as server:
        assert server.ask("/models/broken/predict", {"inputs": ["a"]}).status == 424
        assert len(server.predict("m", ["a"])) == 1
        taken = run("serve", zoo(), "--port", server.port)
        assert taken.status == 2 and "give another --port" in taken.stderr
        assert server.ask("/rerank", {"query": "a", "texts": ["b"]}).status == 424
    assert "model.safetensors" in server.log
    quiet = run("serve", broken, "--port", 0, "--preload", "--quiet")
    assert quiet.stderr.startswith("broken: ") and "memory" not in quiet.stderr
