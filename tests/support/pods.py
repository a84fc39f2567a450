"""Starts the pods of deploy/*.yaml as a kubelet would, in the image that `support.image` builds."""

import os
import re
import shlex
import tempfile
from pathlib import Path

import yaml

from support.command import MIB
from support.image import PROJECT
from support.server import Server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# What a container holds before memfit looks, which it adds back only in part.
_USED_BYTES = 32 * MIB


def manifest(name, bucket="my-bucket"):
    """Its objects, by kind."""
    text = (PROJECT / "deploy" / name).read_text().replace("my-bucket", bucket)
    return {one["kind"]: one for one in yaml.safe_load_all(text)}


def guide_command(*words):
    """The first command in docs/deploy.md that has all of these."""
    lines = (PROJECT / "docs/deploy.md").read_text().replace("\\\n", " ").splitlines()
    commands = (shlex.split(line) for line in lines if line.startswith(("docker ", "kubectl ")))
    return next(command for command in commands if set(words) <= set(command))


def limit_bytes(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return int(container["resources"]["limits"]["memory"].removesuffix("Mi")) * MIB


def project(folder, files):
    """As the kubelet writes a ConfigMap: each file is a link through `..data`, which is then swapped."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    version.chmod(0o755)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


def start_pod(image, workload, folder, *more, secrets=None, volumes=None, variables=None, **options):
    """`more` follows its arguments. `volumes` are our folders for ConfigMaps and claims, by their names.

    No cgroup is made: the pod is shown its memory limit as all that the machine has.
    """
    pod, node = workload["spec"]["template"]["spec"], Path(tempfile.mkdtemp(dir=folder))
    (container,), variables = pod["containers"], dict(variables or {})
    for source in container.get("envFrom", ()):
        variables |= secrets[source["secretRef"]["name"]]
    for one in container.get("env", ()):
        reference = one["valueFrom"]["secretKeyRef"]
        variables[one["name"]] = secrets[reference["name"]][reference["key"]]
    arguments = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], one) for one in container["args"]]

    (node / "meminfo").write_text(f"MemAvailable: {(limit_bytes(workload) - _USED_BYTES) // 1024} kB\n")
    writable, read_only = {}, {"/proc/meminfo": node / "meminfo"}
    for mount in container["volumeMounts"]:
        volume = next(one for one in pod["volumes"] if one["name"] == mount["name"])
        if "emptyDir" in volume:
            (source := node / volume["name"]).mkdir()
            source.chmod(0o777)
        elif claim := volume.get("persistentVolumeClaim"):
            os.chown(source := volumes[claim["claimName"]], 0, pod["securityContext"]["fsGroup"])
            source.chmod(0o2775)
        else:
            source = volumes[volume["configMap"]["name"]]
        (read_only if mount.get("readOnly") else writable)[mount["mountPath"]] = source
    started = image.run(
        *arguments,
        *more,
        *("--threads", container["resources"]["limits"]["cpu"]),
        variables=variables,
        volumes=writable,
        read_only_volumes=read_only,
        read_only=container["securityContext"]["readOnlyRootFilesystem"],
        **options,
    )
    started.node = node
    return started


class ServerPod(Server):
    """The pod of server.yaml, but on a free port of loopback."""

    key = "made-up-key"

    def __init__(self, image, folder, workload=None, **options):
        objects, self.config = manifest("server.yaml"), folder / "config"
        self.config.mkdir()
        project(self.config, objects["ConfigMap"]["data"])
        *_, name, pair = guide_command("secret", "memfit")
        given = {
            "secrets": {name: {pair.split("=")[1]: self.key}},
            "volumes": {objects["ConfigMap"]["metadata"]["name"]: self.config},
        }
        loopback = "--host", "127.0.0.1", "--port", "0"
        self.container = start_pod(
            image, workload or objects["Deployment"], folder, *loopback, **given | options
        )

    @property
    def log(self):
        return self.container.log

    def __enter__(self):
        try:
            self.container.wait_for(lambda: "serving on" in self.log)
        except BaseException:
            self.__exit__()
            raise
        self.port = int(re.search(r"serving on http://127.0.0.1:(\d+)", self.log)[1])
        return self

    def __exit__(self, *error):
        self.container.__exit__()
