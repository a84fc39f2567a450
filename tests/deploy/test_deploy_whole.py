"""The whole Dockerfile, with pip and the real model, and the limits that the manifests give that model."""

import json
import os
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.bucket import S3, made_up_settings, serving
from support.command import MIB
from support.image import Container, build, require_namespaces
from support.pods import MODEL, ServerPod, guide_command, limit_bytes, manifest, start_pod
from support.server import tree_bytes
from support.texts import prose

pytestmark = pytest.mark.slow
TEXTS = [prose(seed, 30) for seed in range(40)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require_namespaces()
    passed = ("HF_HUB_DISABLE", "PIP_CERT", "PIP_INDEX", "SSL_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(passed)}
    return build(tmp_path_factory.mktemp("image"), {"MODELS": MODEL}, variables=variables, with_pip=True)


@pytest.fixture(scope="module")
def vectors():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu").encode(TEXTS)


def assert_is_the_limit(printed, workload):
    """A limit is rounded up, and an installation's size varies a little."""
    named_bytes = int(re.search(r"limit +(\d+)MiB", printed)[1]) * MIB
    assert named_bytes <= limit_bytes(workload) <= named_bytes + 48 * MIB


def test_the_image_has_no_compiler_no_torch_and_only_the_weights_that_it_reads(image):
    packages = {path.name.partition("-")[0] for path in image.at("/opt/memfit").glob("lib/*/*/*.dist-info")}
    assert {"memfit", "obstore", "uvicorn"} <= packages
    assert not packages & {"torch", "transformers", "ziglang", "hatchling"}
    assert not list(image.at("/opt/memfit").glob("lib/*/*/memfit/**/*.[ch]"))
    assert Container(image, ["sh", "-c", "command -v cc || command -v gcc"]).wait() != 0
    assert list(image.at("/usr/local/lib").glob("python*/asyncio/__pycache__/*.pyc"))
    large = [
        path.name for path in image.at("/models").glob("**/snapshots/**/*") if path.stat().st_size > 9 * MIB
    ]
    assert large == ["model.safetensors"]


def test_the_server_has_its_fastest_plan_under_the_limit_of_its_dry_run(image, vectors, tmp_path):
    deployment, command = manifest("server.yaml")["Deployment"], guide_command("run", "--dry-run")
    assert_is_the_limit(image.run(*command[command.index("serve") :]).succeed(), deployment)
    with ServerPod(image, tmp_path) as pod:
        assert re.search(r"up to 2 workers.* weights resident", pod.log), pod.log
        assert np.allclose(pod.ok("/embed", {"inputs": TEXTS}), vectors, atol=1e-4)
        assert tree_bytes(pod.container.pid) < pod.ok("/pools")["budget_bytes"] < limit_bytes(deployment)
        pod.container.signal()
        pod.container.succeed()


@pytest.mark.parametrize("kind", ["bucket", "volume"])
def test_a_job_has_its_fastest_plan_under_the_limit_of_its_dry_run(image, vectors, kind, tmp_path):
    data = tmp_path / "data"
    (data / "texts").mkdir(parents=True)
    (data / "texts/a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    with serving(S3()) as s3:
        bucket = s3.new_bucket()
        job, roomy = (manifest(f"job-{kind}.yaml", bucket.name)["Job"] for _ in range(2))
        roomy["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] = "8192Mi"
        bucket.upload(data / "texts", "texts")
        given = {
            "secrets": {"memfit-bucket": made_up_settings(s3.address)},
            "volumes": {"memfit-data": data},
            "variables": {"JOB_COMPLETION_INDEX": "1"},
        }
        foreseen = start_pod(image, roomy, tmp_path, "--dry-run", **given).succeed()
        said = start_pod(image, job, tmp_path, **given).succeed()
    assert re.search(r"plan +(.*)", said)[1] in foreseen
    table = pq.read_table(bucket.download("vectors", data / "vectors"))
    assert np.allclose(table["embedding"].to_pylist(), vectors[1::4], atol=1e-4)
    assert_is_the_limit(foreseen, job)
