"""Finding models by name, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import memfit
from support.command import predict, read_jsonl, smallest_budget


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        parts, commits = self.path.partition("?")[0].strip("/").split("/"), self.server.commits
        name, revision = (parts[2:4], parts[-1]) if parts[0] == "api" else (parts[:2], parts[3])
        commit = self.server.branches.get(revision, revision)
        if name == ["acme", "gated"]:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name != ["acme", "tagger"] or self.headers["Authorization"] != "Bearer sesame":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if parts[0] == "api":
            files = [
                {"rfilename": path.name, "size": path.stat().st_size} for path in commits[commit].iterdir()
            ]
            return self.answer(
                200, {}, json.dumps({"id": "acme/tagger", "sha": commit, "siblings": files}).encode()
            )
        data = (commits[commit] / parts[4]).read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(zoo, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {"a" * 40: zoo("bert", "ner", shard="20KB"), "b" * 40: zoo("bert", "classify")}
        server.branches, server.asked = {"main": "a" * 40, "next": "b" * 40}, []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "sesame")
        yield server
        server.shutdown()


@pytest.fixture
def job(tmp_path):
    (tmp_path / "in.txt").write_text("Marta left Lisbon\n")
    return ["acme/tagger", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--overwrite"]


def test_weights_are_fetched_once_the_job_fits_and_then_never_again(hub, job):
    budget = smallest_budget(*job)
    assert "download" in predict(*job, "--dry-run").stdout
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    run = predict(*job, "--budget", budget)
    assert run.status == 0 and run.receipt["measured_peak_bytes"] <= run.receipt["planned_peak_bytes"]
    hub.asked.clear()
    assert predict(*job).status == 0 and hub.asked == []


@pytest.mark.slow
def test_estimating_downloads_only_the_config(hub):
    assert memfit.estimate("acme/tagger").job["task"] == "ner"
    fetched = {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}
    assert fetched == {"config.json", "model.safetensors.index.json"}
    with pytest.raises(memfit.InputError, match="gated"):
        memfit.estimate("acme/gated")


@pytest.mark.slow
def test_a_revision(hub, job):
    for flags, column in [([], "entities"), (["--revision", "next"], "classification")]:
        assert predict(*job, *flags).status == 0
        assert column in read_jsonl(job[3])[0]
    missing = predict(*job, "--revision", "other")
    assert missing.status == 2 and "--revision" in missing.stderr


def test_a_cache_that_another_client_filled_in_part_is_completed(hub, job, tmp_path):
    from huggingface_hub import hf_hub_download

    where = {"cache_dir": tmp_path / "home/hub", "endpoint": os.environ["HF_ENDPOINT"], "revision": "next"}
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download("acme/tagger", name, **where)
    hub.asked.clear()
    assert predict(*job, "--revision", "next", env=os.environ | {"HF_HUB_OFFLINE": "1"}).status == 0
    assert hub.asked == []
    assert predict(*job, "--revision", "next").status == 0
    assert any(path.endswith("tokenizer_config.json") for path in hub.asked)
    assert not any(path.endswith(".safetensors") for path in hub.asked)


@pytest.mark.parametrize(
    ("change", "named"), [({"HF_TOKEN": "wrong"}, "HF_TOKEN"), ({"HF_HUB_OFFLINE": "1"}, "OFFLINE")]
)
def test_a_model_that_cannot_be_had(hub, job, change, named):
    run = predict(*job, env=os.environ | change)
    assert run.status == 2 and named in run.stderr
