"""`make check-gpu`: runs every CUDA path on random models, against the CPU's results and the device's budget.

It needs no network, and memfit need not be installed. Each group of checks has a process of its own, since
after some errors a process cannot use CUDA again.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# These read the whole GPU's memory, so they run first, and one at a time.
ALONE = ("context", "serve")
TOGETHER = ("train-ner", "train-classify", "train-qa", "estimate", "predict", "predict-others", "command")
TOGETHER += ("loader", "forecast")
_NEEDED = (
    "torch transformers peft pyarrow orjson rich threadpoolctl msgspec prometheus_client starlette uvicorn"
)
_ALONE_SECONDS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--output", type=Path, default=ROOT / "build/check-gpu.json")
    parser.add_argument("--only", nargs="+", choices=ALONE + TOGETHER, default=ALONE + TOGETHER)
    parser.add_argument("--seconds", type=float, default=460, help="what has not ended by then has failed")
    options, started = parser.parse_args(), time.monotonic()
    machine = _describe_machine(options.device)
    _build_kernels()
    with tempfile.TemporaryDirectory(prefix="memfit-check-") as name:
        folder, deadline = Path(name), started + options.seconds
        _use_this_checkout(folder)
        import_module("inputs").make_all(folder, small=options.device == "cpu")
        records = []
        for group in (group for group in ALONE if group in options.only):
            records += _run(group, options.device, folder, min(deadline, time.monotonic() + _ALONE_SECONDS))
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
            groups = [group for group in TOGETHER if group in options.only]
            for found in threads.map(lambda group: _run(group, options.device, folder, deadline), groups):
                records += found
    failed, seconds = sum(bool(record["failures"]) for record in records), round(time.monotonic() - started)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report = {"version": 1, **machine, "seconds": seconds, "failed": failed, "checks": records}
    options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{len(records) - failed} of {len(records)} checks passed in {seconds} s: see {options.output}")
    if options.device == "cpu":
        print("This was a rehearsal on the CPU, and says nothing about CUDA.")
    sys.exit(bool(failed))


def _describe_machine(device: str) -> dict[str, Any]:
    if missing := [name for name in _NEEDED.split() if not find_spec(name)]:
        print(f"{sys.executable} lacks {', '.join(missing)}: the checks that need them will fail")
    if "torch" in missing or "transformers" in missing:
        sys.exit("name a Python that has transformers and a CUDA build of torch: make check-gpu PYTHON=...")
    import torch
    import transformers

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"there is no GPU to check: torch {torch.__version__}, in {sys.executable}, sees none. Give "
            "PYTHON=... for a CUDA build of torch, or DEVICE=cpu for a rehearsal"
        )
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return {"device": name, **versions, "python": sys.version.split()[0]}


def _build_kernels() -> None:
    """They give the CPU's results. The script that builds them imports hatchling only for pip's sake."""
    library = ROOT / "src/memfit/runtime/kernels/native/libkernels.so"
    newest = max(source.stat().st_mtime for source in library.parent.glob("*.[ch]"))
    if not library.exists() or library.stat().st_mtime < newest:
        sys.modules["hatchling.builders.hooks.plugin.interface"] = SimpleNamespace(BuildHookInterface=object)
        sys.path.append(str(ROOT))
        import_module("build_kernels").build()


def _use_this_checkout(folder: Path) -> None:
    """For the processes that follow. memfit asks its metadata for its version, so that is written too."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (metadata := folder / f"site/memfit-{version}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: memfit\nVersion: {version}\n")
    paths = [ROOT / "src", ROOT / "tests", metadata.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), XDG_CACHE_HOME=str(folder / "cache"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", DO_NOT_TRACK="1")
    os.environ.pop("MEMFIT_BUDGET", None)


def _run(group: str, device: str, folder: Path, deadline: float) -> list[dict[str, Any]]:
    """The group's records, and one more if its process did not end well."""
    (own := folder / group).mkdir()
    (records := own / "records.jsonl").touch()
    command = [sys.executable, str(Path(__file__).with_name("checks.py")), group, device]
    with (
        open(own / "stderr", "wb") as said,
        subprocess.Popen(command, cwd=own, stderr=said, start_new_session=True) as child,
    ):
        try:
            status = child.wait(max(0, deadline - time.monotonic()))
            failure = status and f"its process ended with status {status}"
        except subprocess.TimeoutExpired:
            failure = "it ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    found = list(map(json.loads, records.read_text().splitlines()))
    if failure:
        stderr = (own / "stderr").read_text(errors="replace")[-2000:]
        found.append({"name": group, "failures": [failure], "stderr": stderr})
        print(f"FAILED {group}: {failure}\n{stderr}", flush=True)
    return found


if __name__ == "__main__":
    main()
