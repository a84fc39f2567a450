"""Clients that do not read, do not leave or do not wait, and a log that nobody reads."""

import re
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from support.command import MEMFIT, MIB
from support.server import Server, config, is_alive, wait_for

HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def own_bytes(server, field):
    return 1024 * int(
        re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def unsent_bytes(server):
    """What the kernel holds for the server's open connections."""
    lines = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    ours = [line for line in lines if line[1].endswith(f":{server.port:04X}") and line[3] == "01"]
    return [int(line[4].partition(":")[0], 16) for line in ours]


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    limits = {"max_connections": 16, "client_timeout_seconds": 3, "stall_seconds": 2, "max_workers": 1}
    with Server(f"m={zoo('bert', 'ner')}", *config(tmp_path_factory.mktemp("clients"), **limits)) as running:
        yield running


def test_words_in_a_string_are_not_parsed_past_the_limit(server):
    before = own_bytes(server, "VmHWM")
    assert (
        server.ask("/models/m/predict", {"inputs": [{"tokens": "[" + "{}," * 690_000 + "1]"}]}).status == 413
    )
    assert own_bytes(server, "VmHWM") - before < 18 * MIB


def test_a_client_that_never_reads_is_dropped(server):
    with connect(server) as client:
        client.sendall(b"GET /openapi.json HTTP/1.1\r\nhost: a\r\n\r\n" * 400)
        wait_for(lambda: any(unsent_bytes(server)))
        seen = []
        wait_for(lambda: seen.extend(sizes := unsent_bytes(server)) or not sizes)
    assert max(seen) < MIB // 4


def test_reset_connections_leave_nothing_behind(server):
    before = own_bytes(server, "VmRSS")
    for _ in range(1000):
        with connect(server) as client:
            client.sendall(HEALTH)
            client.recv(1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert own_bytes(server, "VmRSS") - before < 2 * MIB


def test_refused_connections_are_limited_too(server):
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(800)]
        clients[-1].sendall(HEALTH)
        assert clients[-1].recv(5) == b"HTTP/"
        server_files = Path(f"/proc/{server.process.pid}/fd")
        assert len(list(server_files.iterdir())) < 700
    wait_for(lambda: server.ask("/health").status == 200)


def test_an_offer_of_http_2_is_passed_over_in_silence(server):
    offer = {
        "Connection": "Upgrade",
        "Upgrade": "h2c",
    }  # as Java's client sends; httptools would lose the body
    assert server.ask("/models/m/predict", {"inputs": ["a"]}, offer).status == 200
    assert server.ask("/health").status == 200 and "upgrade" not in server.log


def test_a_long_row_is_given_up_with_its_client(server):
    server.predict("m", ["a"])
    (worker,) = server.workers("m")
    with closing(
        server.send("/models/m/predict", {"inputs": ["a " * 120_000], "parameters": {"stride": 506}})
    ):
        wait_for(lambda: server.pool("m")["workers"][0]["busy"])
    wait_for(lambda: not is_alive(worker))
    assert "have all disconnected" in server.log and len(server.predict("m", ["a"])) == 1


def test_a_full_queue_does_not_close_another_embedder_and_two_signals_stop_at_once(zoo, tmp_path):
    with Server(f"a={zoo()}", f"b={zoo()}", *config(tmp_path, max_connections=16, max_workers=1)) as server:
        server.predict("a", ["a"])
        server.kill(server.pool("a")["loader"]["pid"], signal.SIGSTOP)
        server.kill(server.workers("a")[0], signal.SIGSTOP)
        with ExitStack() as stack:
            for _ in range(13):
                stack.enter_context(closing(server.send("/v1/embeddings", {"input": "a", "model": "a"})))
            wait_for(lambda: server.pool("a")["queued"] >= 12)
            assert server.ask("/v1/embeddings", {"input": "a", "model": "a"}).status == 429
            assert server.ok("/v1/embeddings", {"input": "a", "model": "b"})["model"] == "b"
            server.process.terminate()
            wait_for(lambda: "stopping" in server.log)
            server.process.terminate()
            assert server.process.wait(60) == 0


def test_it_serves_on_when_its_log_is_closed(zoo):
    command = [*MEMFIT, "serve", zoo(), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(line for line in process.stderr if "serving on" in line).rpartition(":")[2]
            process.stderr.close()
            with socket.create_connection(("127.0.0.1", int(port)), timeout=60) as client:
                client.sendall(b'POST /embed HTTP/1.1\r\nhost: a\r\ncontent-length: 14\r\n\r\n{"inputs":"a"}')
                assert client.recv(12) == b"HTTP/1.1 200"
        finally:
            process.kill()
