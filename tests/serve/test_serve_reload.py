"""SIGHUP: models come and go under load, inside the budget, and a wrong file changes nothing."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import memfit
from support.command import MIB, smallest_budget
from support.server import Server, tree, wait_for

TEXTS = [f"Marta left Lisbon {day} days ago, " * 20 for day in range(12)]  # several batches


def write(path, top="", **models):
    tables = {name: one if isinstance(one, dict) else {"model": one} for name, one in models.items()}
    lines = [top]
    for name, table in tables.items():
        lines += [
            f"[models.{name}]",
            *(f"{key} = {json.dumps(one, default=str)}" for key, one in table.items()),
        ]
    path.write_text("\n".join(lines))
    return path


def reload(server):
    """Signals the whole group, as a terminal does. Returns what the log says of it."""
    before, start = sum(server.ok("/pools")["reloads"].values()), len(server.log)
    os.killpg(server.process.pid, signal.SIGHUP)
    wait_for(lambda: sum(server.ok("/pools")["reloads"].values()) > before)
    wait_for(lambda: "reloaded" in server.log[start:])
    return server.log[start:]


def vectors(folder):
    with memfit.load(folder, threads=1) as model:
        return np.array(list(model.predict(TEXTS)))


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def versions(zoo, tmp_path_factory):
    """Two models that differ only in their weights."""
    folder = tmp_path_factory.mktemp("versions") / "second"
    return zoo(), rewritten(zoo(), folder, lambda old: {name: 1.5 * one for name, one in old.items()})


@contextmanager
def under_load(server, expected, clients=3):
    """Gives the set of the models that answered. Each answer must be wholly one's."""
    seen, stop = set(), Event()

    def client():
        for _ in range(5000):
            found = np.array(server.predict("m", TEXTS))
            (which,) = [at for at, one in enumerate(expected) if np.allclose(found, one, atol=2e-5)]
            seen.add(which)
            if stop.wait(0.05):
                break

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield seen
        finally:
            stop.set()
        for one in running:
            one.result()


@pytest.mark.slow_but("ample")
@pytest.mark.parametrize("room", ["ample", "smallest"])
def test_reloads_under_load_lose_nothing(versions, tmp_path, room):
    path, expected = write(tmp_path / "serve.toml", m=versions[0]), list(map(vectors, versions))
    budget = (
        "400MiB" if room == "ample" else f"{int(smallest_budget('--config', path, verb='serve')[:-3]) + 1}MiB"
    )
    with Server("--config", path, "--budget", budget, watch=True) as server:
        with under_load(server, expected) as seen:
            wait_for(lambda: seen)
            for number in (1, 0):
                write(path, m=versions[number])
                assert "reloaded: replaced m" in reload(server)
                np.testing.assert_allclose(server.predict("m", TEXTS), expected[number], atol=2e-5)
        pools = server.ok("/pools")
        assert pools["queued_bytes"] == 0 and server.count("deaths", "m") == 0
        assert len(tree(server.process.pid)) == 3 + len(pools["models"]["m"]["workers"])
    assert server.peak_bytes <= int(budget.removesuffix("MiB")) * MIB


@pytest.fixture(scope="module")
def served(versions, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("reload") / "serve.toml", m=versions[0])
    with Server(
        "--config", path, "--budget", "300MiB", "--max-workers", 1, "--preload", watch=True
    ) as server:
        yield server, path
    assert server.peak_bytes <= 300 * MIB


def test_models_are_added_and_dropped_and_the_others_run_on(served, versions, zoo):
    server, path = served
    workers, applied = server.workers("m"), server.ok("/pools")["reloads"]["applied"]
    write(path, m=versions[0], tags=zoo("bert", "ner"))
    assert "reloaded: added tags\n" in reload(server)
    assert len(server.predict("tags", ["a"])) == 1 and "stride" in server.ask("/openapi.json").text
    # A request that was accepted is answered, though its model is dropped before it can run.
    (stopped,) = server.workers("tags")
    server.kill(stopped, signal.SIGSTOP)
    with closing(server.send("/models/tags/predict", {"inputs": ["a"]})) as accepted:
        wait_for(lambda: server.pool("tags")["workers"][0]["busy"])
        write(path, m=versions[0])
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "reloaded: dropped tags" in server.log)
        assert server.ask("/models/tags/predict", {"inputs": ["a"]}).status == 404
        server.kill(stopped, signal.SIGCONT)
        assert server.receive(accepted).status == 200
    wait_for(lambda: server.ok("/pools")["reloads"]["applied"] == applied + 2)
    assert stopped not in tree(server.process.pid) and server.workers("m") == workers


def test_a_wrong_file_changes_nothing(served, versions, zoo, tmp_path):
    server, path = served
    broken = rewritten(zoo(), tmp_path / "broken", lambda old: dict(list(old.items())[:-3]))
    large = shutil.copytree(zoo(), tmp_path / "large")
    settings = json.loads((large / "config.json").read_text()) | {"hidden_size": 1 << 15}
    (large / "config.json").write_text(json.dumps(settings))
    workers, before = server.workers("m"), server.predict("m", TEXTS)
    for words, change in {
        "is not valid TOML": lambda: path.write_text("[models"),
        "is not a file": path.unlink,
        "changes max_inputs": lambda: write(path, "max_inputs = 5", m=versions[1]),
        "neither a folder": lambda: write(path, m=versions[1], other=tmp_path / "absent"),
        "needs": lambda: write(path, m=versions[1], other=large),
        "broken": lambda: write(path, m=versions[1], other=broken),  # which only loading it shows
    }.items():
        change()
        assert words in reload(server).partition("not reloaded, so nothing has changed")[2]
        assert list(server.ok("/pools")["models"]) == ["m"] and server.predict("m", TEXTS) == before
    assert server.workers("m") == workers and len(tree(server.process.pid)) == 4


def test_a_body_that_is_still_arriving_goes_to_the_new_model(served, versions):
    server, path = served
    body = json.dumps({"inputs": ["a"]}).encode()
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(
            b"POST /embed HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
        )
        wait_for(lambda: server.ok("/pools")["queued_bytes"])
        write(path, n={"model": versions[0], "dimensions": 3})
        assert "reloaded: added n; dropped m" in reload(server)
        client.sendall(body)
        with client.makefile("rb") as answer:
            assert len(json.loads(answer.read().partition(b"\r\n\r\n")[2])[0]) == 3
    assert server.ok("/pools")["queued_bytes"] == 0
    # The one embedder goes by any name, but a client of the dropped one must not get its vectors.
    asked = [server.ask("/v1/embeddings", {"input": "a", "model": name}) for name in ("m", "n", "any")]
    assert [answer.status for answer in asked] == [404, 200, 200]


@pytest.mark.slow
def test_a_reload_that_hangs_is_given_up(versions, tmp_path):
    path = write(tmp_path / "serve.toml", "ready_timeout_seconds = 5", m=versions[0])
    with Server("--config", path) as server:
        server.kill(tree(server.process.pid)[1], signal.SIGSTOP)  # the fork server
        assert "m was not opened in 5 s" in reload(server)
        np.testing.assert_allclose(server.predict("m", TEXTS), vectors(versions[0]), atol=2e-5)


def test_new_files_under_the_same_name_are_taken_up(versions, tmp_path):
    (link := tmp_path / "current").symlink_to(versions[0])
    with Server(f"m={link}", "--preload") as server:
        assert "the models are the same" in reload(server)
        link.unlink()
        link.symlink_to(versions[1])
        for _ in range(2):  # until the reload the old one answers, even if it has to be loaded again
            np.testing.assert_allclose(server.predict("m", TEXTS), vectors(versions[0]), atol=2e-5)
            server.kill(server.pool("m")["loader"]["pid"])
        assert "replaced m" in reload(server)
        np.testing.assert_allclose(server.predict("m", TEXTS), vectors(versions[1]), atol=2e-5)


@pytest.mark.slow
def test_a_model_that_is_too_large_even_to_open_does_not_pass_the_budget(versions, zoo, tmp_path):
    path = write(tmp_path / "serve.toml", m=versions[0])
    with (
        Server("--config", path, "--budget", "220MiB", watch=True) as server,
        under_load(server, [vectors(versions[0])]),
    ):
        write(path, m=versions[0], torch=zoo("albert"))
        assert "torch does not fit" in reload(server)
    assert server.peak_bytes <= 220 * MIB
