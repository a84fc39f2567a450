"""Runs inside the virtual machine: each job from a cold disk, in a cgroup with a memory limit and no swap."""

import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hub import TOKEN, Hub

_GROUPS = Path("/sys/fs/cgroup")
_SAMPLED = ("anon", "active_file", "file_dirty", "kernel", "sock")
_PORT, _CLIENTS, _ROUNDS = 8080, 32, 6


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def _ask(path: str, data: str | None = None) -> tuple[int, Any]:
    connection = http.client.HTTPConnection("127.0.0.1", _PORT, timeout=900)
    try:
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
        answer = connection.getresponse()
        return answer.status, answer.read()
    finally:
        connection.close()


def _load(server: subprocess.Popen[bytes], texts: list[str]) -> None:
    """From outside the cgroup. Each client's first request is of a megabyte, to fill the sockets."""
    while server.poll() is None:
        try:
            if _ask("/health")[0] == 200:
                break
        except OSError:
            pass
        time.sleep(1)

    def client(number: int) -> list[Any]:
        answers = []
        for turn in range(_ROUNDS):
            at = (number * _ROUNDS + turn) % len(texts)
            body = json.dumps({"inputs": texts[at], "normalize": False}) + " " * (0 if turn else 1 << 20)
            while (answer := _ask("/embed", body))[0] == 429:  # as a client should
                time.sleep(1)
            if answer[0] != 200:
                print("refused:", *answer, flush=True)
            answers.append([at, answer[0], json.loads(answer[1])])
        return answers

    try:
        with ThreadPoolExecutor(_CLIENTS) as clients:
            answers = [one for some in clients.map(client, range(_CLIENTS)) for one in some]
        Path("out/served.json").write_text(json.dumps(answers))
    finally:
        server.send_signal(signal.SIGTERM)


def _run(name: str, job: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
    (group := _GROUPS / name).mkdir()
    (group / "memory.max").write_text(str(job["limit_bytes"]))
    (group / "memory.swap.max").write_text("0")
    entering = ["/bin/sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh", sys.executable]
    started, most = time.monotonic(), dict.fromkeys(_SAMPLED, 0)
    with open(f"out/{name}.log", "wb") as log:
        process = subprocess.Popen([*entering, *job["arguments"]], stdout=log, stderr=log, env=environment)
    loading = threading.Thread(target=_load, args=(process, job.get("texts")))
    if "texts" in job:
        loading.start()
    while process.poll() is None:
        now = _table(group / "memory.stat")
        most = {key: max(size, now[key]) for key, size in most.items()}
        time.sleep(0.25)
    if loading.is_alive():
        loading.join()
    return {
        "name": name,
        "status": process.returncode,
        "seconds": time.monotonic() - started,
        "peak": int((group / "memory.peak").read_text()),
        "refaults": _table(group / "memory.stat")["workingset_refault_file"],
        **most,
        **_table(group / "memory.events"),
    }


def main() -> None:
    if os.getppid() != 1 or "init=/init" not in Path("/proc/cmdline").read_text():
        raise SystemExit("this makes cgroups, and so runs only in the machine that check.py boots")
    (_GROUPS / "cgroup.subtree_control").write_text("+memory")
    Path("out").mkdir()
    hub = Hub()
    hub.publish(Path("large"))
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": TOKEN}
    environment |= {"HF_HUB_ETAG_TIMEOUT": "900", "HF_HUB_DOWNLOAD_TIMEOUT": "900"}  # emulation is slow
    for name, job in json.loads(Path("jobs.json").read_bytes()).items():
        print("counts", json.dumps(_run(name, job, environment)), flush=True)


if __name__ == "__main__":
    main()
