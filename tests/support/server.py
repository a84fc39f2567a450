"""Runs `memfit serve` as a user would, on loopback, and watches its whole process tree from outside."""

import http.client
import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support.command import MEMFIT

PATIENCE_SECONDS = 120


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def config(folder, **keys):
    """The flag for a file of these settings."""
    (folder / "serve.toml").write_text("".join(f"{key} = {json.dumps(one)}\n" for key, one in keys.items()))
    return "--config", folder / "serve.toml"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def tree(pid):
    found = [pid]
    for parent in found:
        with suppress(OSError):  # a process or a thread may end meanwhile
            for path in Path(f"/proc/{parent}/task").glob("*/children"):
                with suppress(OSError):
                    found += map(int, path.read_text().split())
    return found


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def tree_bytes(pid):
    def once():
        total = 0
        for member in tree(pid):
            with suppress(OSError, TypeError):
                total += 1024 * int(
                    re.search(r"Pss: +(\d+)", Path(f"/proc/{member}/smaps_rollup").read_text())[1]
                )
        return total

    return min(once(), once())  # a fork between two reads would count pages twice


class Server:
    def __init__(
        self, *arguments, key=None, watch=False, command=(*MEMFIT, "serve", "--port", "0"), **options
    ):
        self.key, self.lines, self.peak_bytes = key, [], 0
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            **options,
        )
        self._threads = [threading.Thread(target=job) for job in (self._listen, *[self._watch] * watch)]
        for thread in self._threads:
            thread.start()
        try:
            wait_for(lambda: "serving on" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.port = int(re.search(r"serving on http://127.0.0.1:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return "".join(self.lines)

    def _listen(self):
        with self.process.stderr as lines:
            for line in lines:
                self.lines.append(line)

    def _watch(self):
        while self.process.poll() is None:
            before = time.thread_time()
            self.peak_bytes = max(self.peak_bytes, tree_bytes(self.process.pid))
            time.sleep(max(0.02, 9 * (time.thread_time() - before)))

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, for `receive`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    @staticmethod
    def receive(connection):
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def ask(self, *request, **options):
        return self.receive(self.send(*request, **options))

    def ok(self, *request):
        answer = self.ask(*request)
        assert answer.status == 200, (answer.text, self.log)
        return answer.json

    def predict(self, name, rows, **parameters):
        return self.ok(f"/models/{name}/predict", {"inputs": rows, "parameters": parameters})["results"]

    def pool(self, name):
        return self.ok("/pools")["models"][name]

    def workers(self, name, state="ready"):
        return [worker["pid"] for worker in self.pool(name)["workers"] if worker["state"] == state]

    def count(self, metric, name):
        return float(
            re.search(rf'memfit_{metric}_total{{model="{name}"}} (\S+)', self.ask("/metrics").text)[1]
        )

    def kill(self, pid, number=signal.SIGKILL):
        assert pid in tree(self.process.pid)
        os.kill(pid, number)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
            for thread in self._threads:
                thread.join()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error:
            self.process.kill()
        self.stop()
        assert "Traceback" not in self.log, self.log


def hold_to_schema(document, path, body, answer):
    """Checks a request and its answer against the OpenAPI document. A GET has no body."""
    import jsonschema

    operation = document["paths"][path]["get" if body is None else "post"]
    for value, part in ((body, operation.get("requestBody")), (answer, operation["responses"]["200"])):
        if part:
            schema = part["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | {"components": document["components"]})
