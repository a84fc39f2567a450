"""The Dockerfile and the manifests, held to a linter, to Kubernetes' schemas and to each other."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from memfit.cli import command_parser
from memfit.serve.options import ServeOptions
from support.image import PROJECT, instructions, is_in_context
from support.pods import MODEL, guide_command, manifest

FILES = sorted(path.name for path in (PROJECT / "deploy").glob("*.yaml"))
JOBS = [name for name in FILES if name.startswith("job")]


def test_the_dockerfile_passes_hadolint():
    hadolint = Path(sys.executable).with_name("hadolint")
    done = subprocess.run([hadolint, "--no-color", PROJECT / "Dockerfile"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_both_stages_have_one_python_and_the_context_has_only_sources():
    first, last = (rest.split()[0] for verb, rest in instructions() if verb == "FROM")
    assert first == last.replace("-slim", "") != last
    native = "src/memfit/runtime/kernels/native"
    assert is_in_context(f"{native}/run.c")
    for path in (
        ".git/config",
        ".env",
        ".venv/bin/pip",
        f"{native}/libkernels.so",
        "src/a/__pycache__/b.pyc",
    ):
        assert not is_in_context(path), path


@pytest.mark.slow_but("1.33")
@pytest.mark.parametrize("version", ["1.29", "1.33", "1.37"])
def test_the_manifests_fit_the_schemas(version):
    from kubernetes_validate import ValidationError, validate

    for name in FILES:
        for one in manifest(name).values():
            assert validate(one, version, strict=True) == version
    one["spec"]["misspelled"] = 1
    with pytest.raises(ValidationError):
        validate(one, version, strict=True)


@pytest.mark.parametrize("name", FILES)
def test_a_pod_is_restricted_and_takes_its_budget_from_its_limit(name):
    (pod,) = (
        one["spec"]["template"]["spec"]
        for one in manifest(name).values()
        if "template" in one.get("spec", ())
    )
    (container,) = pod["containers"]
    version = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"] == f"memfit:{version}" and container["image"] in guide_command("build")
    assert pod["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    assert "budget" not in str(container).lower() and container["resources"]["limits"].keys() == {
        "cpu",
        "memory",
    }
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    assert not any(volume.get("emptyDir", {}).get("medium") for volume in pod["volumes"])


def test_the_service_the_probes_and_the_server_agree(tmp_path):
    objects = manifest("server.yaml")
    template = objects["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    (config := tmp_path / "serve.toml").write_text(objects["ConfigMap"]["data"]["serve.toml"])
    given = command_parser("serve").parse_args([*container["args"][1:], "--config", str(config)])
    options, (port,) = ServeOptions.parse(vars(given)), container["ports"]

    assert (options.host, options.port, options.budget) == ("0.0.0.0", port["containerPort"], None)
    assert [(model.model, model.preload) for model in options.models.values()] == [(MODEL, True)]
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert (
        {one["port"] for one in probes}
        == {objects["Service"]["spec"]["ports"][0]["targetPort"]}
        == {port["name"]}
    )
    selectors = [
        objects[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodDisruptionBudget")
    ]
    assert [*selectors, objects["Service"]["spec"]["selector"]] == [template["metadata"]["labels"]] * 3
    assert all(
        manifest(name)["Job"]["spec"]["template"]["metadata"]["labels"] not in selectors for name in JOBS
    )

    pause_seconds = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    draining_seconds = options.client_timeout_seconds + options.max_queue_seconds
    assert template["spec"]["terminationGracePeriodSeconds"] > pause_seconds + draining_seconds


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_a_pod_and_an_output_for_every_shard(name):
    job = manifest(name)["Job"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    flags = dict(word.split("=") for word in container["args"] if word.startswith("--"))
    assert job["completionMode"] == "Indexed"
    assert flags["--shard"] == f"$(JOB_COMPLETION_INDEX)/{job['completions']}"
    assert all(
        f"$(JOB_COMPLETION_INDEX)-of-{job['completions']}" in flags[one] for one in ("--output", "--receipt")
    )
    # The API server checks these, and the schemas do not.
    assert job["template"]["spec"]["restartPolicy"] == "Never" and "backoffLimitPerIndex" in job
    named = {
        rule["onExitCodes"]["containerName"]
        for rule in job["podFailurePolicy"]["rules"]
        if "onExitCodes" in rule
    }
    assert named == {container["name"]}
