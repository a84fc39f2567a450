"""The image and the pod of deploy/server.yaml, run from those files."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import memfit
from support.command import read_jsonl, write_jsonl
from support.hub import TOKEN
from support.image import PROJECT, BuildFailed
from support.pods import MODEL, ServerPod, limit_bytes, manifest, project
from support.server import is_alive, tree, tree_bytes, wait_for
from support.texts import prose

OBJECTS = manifest("server.yaml")
(CONTAINER,) = OBJECTS["Deployment"]["spec"]["template"]["spec"]["containers"]
TEXTS = [prose(seed, 9) for seed in range(3)]
ANY_USER = "1000730000:0"  # as OpenShift gives


def service_links(*names):
    """What Kubernetes sets for Services of these names, unless `enableServiceLinks` is false."""
    values = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "80", "PORT": "tcp://127.0.0.1:80"}
    values |= {"SERVICE_PORT_HTTP": "80", "PORT_80_TCP": "tcp://127.0.0.1:80", "PORT_80_TCP_PORT": "80"}
    return {f"{name}_{key}": value for name in names for key, value in values.items()}


@pytest.fixture(scope="module")
def vectors(zoo):
    return memfit.load(zoo()).encode(TEXTS)


def test_a_baked_image_runs_with_no_network_and_nothing_to_write_but_its_output(image, vectors, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    tmp_path.chmod(0o777)
    options = {"user": ANY_USER, "read_only": True, "network": False, "volumes": {"/out": tmp_path}}
    image.run("predict", MODEL, "/out/in.txt", "-o", "/out/out.jsonl", **options).succeed()
    assert np.allclose([row["embedding"] for row in read_jsonl(tmp_path / "out.jsonl")], vectors, atol=1e-5)
    refused = image.run("predict", MODEL, "/out/in.txt", "--dry-run", **options)  # which has nowhere to write
    assert refused.wait() == 2 and "set TMPDIR" in refused.log, refused.log
    assert (tmp_path / "out.jsonl").stat().st_uid == int(ANY_USER.split(":")[0])

    kept = [
        path for path in image.root.rglob("*") if path.is_file() and not path.is_relative_to(image.at("/usr"))
    ]
    assert kept and not any(TOKEN.encode() in path.read_bytes() for path in kept)
    assert TOKEN not in str(image.variables) and image.variables["HF_HUB_OFFLINE"] == "1"


def test_the_pod_passes_its_probes_and_answers_what_it_accepted_before_it_stops(
    image, hub, vectors, tmp_path
):
    hub.asked.clear()
    variables = hub.variables | service_links("KUBERNETES", "MEMFIT", "API", "MODEL", "HF", "PROMETHEUS")
    with ServerPod(image, tmp_path, variables=variables | {"PORT": "1", "MODEL_ID": "other"}) as pod:
        assert "Uid:\t10001" in Path(f"/proc/{pod.container.pid}/status").read_text()
        for kind in ("startup", "readiness", "liveness"):
            assert pod.ask(CONTAINER[f"{kind}Probe"]["httpGet"]["path"], headers={}).status == 200
        assert pod.ask("/embed", {"inputs": TEXTS}, headers={}).status == 401
        assert np.allclose(pod.ok("/embed", {"inputs": TEXTS, "normalize": False}), vectors, atol=1e-5)
        assert (
            tree_bytes(pod.container.pid)
            < pod.ok("/pools")["budget_bytes"]
            < limit_bytes(OBJECTS["Deployment"])
        )

        # Its workers are orphans for a moment, and process 1 must collect them.
        model_process = tree(pod.container.pid)[2]
        os.kill(model_process, signal.SIGKILL)
        wait_for(lambda: "its model process died" in pod.log)
        pod.ok("/embed", {"inputs": TEXTS})
        assert all(map(is_alive, tree(pod.container.pid)))

        pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run([*pod.container.entry, *pause[:-1], "0"], check=True)
        workers = tree(pod.container.pid)[3:]
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        accepted = pod.send("/embed", {"inputs": TEXTS, "normalize": False})
        pod.ok("/health")
        pod.container.signal()
        wait_for(lambda: "stopping" in pod.log)
        for worker in workers:
            os.kill(worker, signal.SIGCONT)
        assert np.allclose(pod.receive(accepted).json, vectors, atol=1e-5)
        pod.container.succeed()
    assert not hub.asked


_KUBECTL = """
import json, os, sys
from pathlib import Path
cluster = json.loads(Path(sys.argv[0]).with_suffix(".json").read_text())
match sys.argv[1:]:
    case ["-n", "search", "get", "configmap", "memfit", "--output", r"jsonpath={.data.serve\\.toml}"]:
        print(cluster["serve.toml"], end="")
    case ["-n", "search", "get", "pods", "--selector", "app=memfit", *_]:
        print("pod/one")
    case ["-n", "search", "logs", "pod/one"]:
        print(Path(cluster["log"]).read_text(), end="")
    case ["-n", "search", "exec", "pod/one", "--", *command]:
        Path(sys.argv[0]).with_suffix(".entered").touch()
        os.execvp(cluster["entry"][0], cluster["entry"] + command)
    case _:
        sys.exit(f"unexpected: {sys.argv}")
"""


def reload(pod, folder, text):
    """Runs reload.sh with a stand-in for kubectl. The pod gets the new file late, as from a kubelet."""
    (folder / "kubectl").write_text(f"#!{sys.executable} -IS{_KUBECTL}")
    (folder / "kubectl").chmod(0o755)
    cluster = {"serve.toml": text, "log": str(pod.container.log_path), "entry": pod.container.entry}
    (folder / "kubectl.json").write_text(json.dumps(cluster))
    command, variables = [PROJECT / "deploy/reload.sh", "-n", "search"], {"PATH": f"{folder}:{os.defpath}"}
    with ThreadPoolExecutor() as threads:
        done = threads.submit(subprocess.run, command, env=variables, capture_output=True, text=True)
        wait_for(lambda: (folder / "kubectl.entered").exists() or done.done())
        time.sleep(0.5)
        project(pod.config, {"serve.toml": text})
    (folder / "kubectl.entered").unlink(missing_ok=True)
    return done.result()


def test_the_script_reloads_a_changed_config_map_and_reports_a_refusal(image, tmp_path):
    text = OBJECTS["ConfigMap"]["data"]["serve.toml"] + f'[models.short]\nmodel = "{MODEL}"\ndimensions = 8\n'
    with ServerPod(image, tmp_path, user=ANY_USER) as pod:
        done = reload(pod, tmp_path, text)
        assert (done.returncode, done.stdout) == (0, "pod/one: reloaded: added short\n"), done.stderr
        done = reload(pod, tmp_path, text + '[models.more]\nmodel = "acme/not-baked"\n')
        assert done.returncode == 1 and "not reloaded" in done.stderr and "acme/not-baked" in done.stderr
        assert len(pod.predict("short", TEXTS)[0]) == 8


@pytest.mark.slow
def test_the_variables_of_text_embeddings_inference_work_beside_those_of_kubernetes(image):
    variables = service_links("KUBERNETES", "MEMFIT", "PROMETHEUS") | {"MODEL_ID": MODEL}
    # It has a network of its own, with nothing else in it.
    with image.run("serve", variables=variables, read_only=True, network=False) as container:
        container.wait_for(lambda: "serving on http://0.0.0.0:3000" in container.log)
        container.signal()
        container.succeed()


@pytest.mark.slow
def test_an_image_with_no_model_downloads_it_to_a_volume(make_image, hub, vectors, tmp_path):
    image, deployment = make_image(), manifest("server.yaml")["Deployment"]
    assert "predict" in image.run().succeed()
    variables = hub.variables | {"HF_TOKEN": TOKEN}
    refused = ServerPod(image, tmp_path, variables=variables).container
    assert refused.wait() == 1 and "Read-only file system" in refused.log, refused.log

    pod = deployment["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "models", "emptyDir": {}})
    pod["containers"][0]["volumeMounts"].append({"name": "models", "mountPath": image.variables["HF_HOME"]})
    (tmp_path / "second").mkdir()
    with ServerPod(image, tmp_path / "second", deployment, variables=variables, user=ANY_USER) as server:
        assert np.allclose(server.ok("/embed", {"inputs": TEXTS, "normalize": False}), vectors, atol=1e-5)
    image.run("serve", MODEL, "--dry-run", variables=variables, user=ANY_USER).succeed()  # a writable root


@pytest.mark.slow
def test_a_user_with_no_home_can_train(image, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": prose(n, 5), "label": "ab"[n % 2]} for n in range(20)])
    tmp_path.chmod(0o777)
    options = {"user": ANY_USER, "read_only": True, "volumes": {"/data": tmp_path, "/var/tmp": tmp_path}}
    image.run("train", MODEL, "in.jsonl", "-o", "router", "--task", "classify", **options).succeed()
    image.run("predict", "router", "in.jsonl", "-o", "out.jsonl", "--keep-columns=text", **options).succeed()
    assert {row["classification"][0]["label"] for row in read_jsonl(tmp_path / "out.jsonl")} == {"a", "b"}


@pytest.mark.slow
def test_a_model_that_cannot_be_baked_fails_the_build(make_image):
    with pytest.raises(BuildFailed, match="the hub does not offer such a model"):
        make_image(MODELS=f"{MODEL} acme/misspelled")
