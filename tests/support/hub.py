"""A stand-in for the Hugging Face hub, on loopback. It has one model, and fails as it is told to."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, TOKEN = "acme/model", "sesame"


class Hub(ThreadingHTTPServer):
    def __init__(self, name=NAME):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.commits, self.branches, self.asked = {}, {}, []
        self.faults = {}  # part of a path: what its next requests get, each a status, "empty" or "stall"
        self.stalled, self.released = threading.Event(), threading.Event()

    def publish(self, folder, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits) + 10:040x}"
        self.commits[commit] = folder


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(f"{self.command} {path}")
        fault = next((due.pop(0) for part, due in hub.faults.items() if part in hub.asked[-1] and due), None)
        if isinstance(fault, int):
            return self.answer(fault, {"Retry-After": "0"})
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        kind, revision, *file = rest or ("revision", "main")
        commit = hub.branches.get(revision, revision)
        if model == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if f"{owner}/{model}" != hub.name or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        files = [] if fault == "empty" else [one for one in folder.rglob("*") if one.is_file()]
        sizes = {str(one.relative_to(folder)): one.stat().st_size for one in files}
        if kind == "revision":
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            return self.answer(
                200, {}, json.dumps({"id": hub.name, "sha": commit, "siblings": siblings}).encode()
            )
        if kind == "tree" and not file:
            tree = [{"type": "file", "path": name, "size": size, "oid": "0"} for name, size in sizes.items()]
            return self.answer(200, {}, json.dumps(tree).encode())
        if "/".join(file) not in sizes:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = folder.joinpath(*file).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        return self.answer(200, headers, data, stalls=fault == "stall")

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", stalls=False):
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wants only a header hangs up
                self.wfile.write(body[: len(body) // 2] if stalls else body)
        if stalls:
            self.server.stalled.set()
            self.server.released.wait(120)
