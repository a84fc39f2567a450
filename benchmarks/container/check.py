"""Runs jobs under a real memory limit in a virtual machine, and compares their results with this machine's.

Each limit is the `safe_limit_bytes` of a dry run here, at the job's smallest budget. There it gets no budget.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import chdir
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))

import machine
from harness import MIB, mib, row, table

from support import hub, tagged
from support.command import write_jsonl
from support.models import make_model

_TEXTS = [f"{name} went to {place}." for name in ("Anna", "Omar", "Li") for place in ("Rome", "Lima", "Oslo")]
_FINETUNING = "--method finetune --epochs 2 --batch-size 2 --dropout 0 --max-length 32"
_JOBS = {
    "large-model": "predict large short.jsonl -o out/large-model.jsonl",
    "download": f"predict {hub.NAME} short.jsonl -o out/download.jsonl",
    "large-output": "predict small wide.jsonl -o out/large-output.jsonl",
    "fine-tuning": f"train medium train.conll -o out/fine-tuning {_FINETUNING}",
    "serve": "serve small --config patient.toml",
}
_CONTROL, _CONTROL_BYTES = "control", 64 * MIB
_WIDE_ROWS, _WIDE_BYTES = 6000, 50_000


def _make_inputs() -> None:
    make_model("large", "bert", "embed", hidden=768, heads=12, layers=12)
    make_model("medium", "bert", "embed", hidden=768, heads=12, layers=2)
    make_model("small", "bert", "embed", layers=1)
    waits = ("max_queue", "client_timeout", "ready_timeout", "batch_timeout")  # emulation is slow
    Path("patient.toml").write_text("".join(f"{name}_seconds = 900\n" for name in waits))
    write_jsonl("short.jsonl", [{"text": text} for text in _TEXTS[:2]])
    tagged.write_conll("train.conll", tagged.sentences(2, parts=(2, 3)))
    with open("wide.jsonl", "w") as file:
        for number in range(_WIDE_ROWS):
            print(
                json.dumps({"text": f"row {number}", "kept": f"{number:05}" * (_WIDE_BYTES // 5)}), file=file
            )


def _memfit(environment: dict[str, str], *words: object) -> dict[str, Any]:
    """The receipt, of a refusal too."""
    command = [
        sys.executable,
        "-m",
        "memfit",
        *map(str, words),
        "--receipt",
        "receipt.json",
        "--threads",
        "2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode not in (0, 3):
        raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return dict(json.loads(Path("receipt.json").read_bytes()))


def _plan(names: list[str], here: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Also runs each job here, with no limit, for its right result."""
    server = hub.Hub()
    server.publish(Path("large").absolute())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_TOKEN": hub.TOKEN,
    }
    environment |= {"HF_HOME": str(here / "hub"), "HF_HUB_CACHE": str(here / "hub")}
    for name in names:
        words = _JOBS[name].split()
        named = _memfit(environment, *words, "--dry-run", "--budget", "1MiB")
        job = {"arguments": ["-m", "memfit", *words, "--receipt", f"out/{name}.receipt"]}
        if name == "serve":
            words = ["predict", "small", write_jsonl("texts.jsonl", [{"text": one} for one in _TEXTS])]
            words, job["texts"] = [*words, "-o", "out/serve.jsonl"], _TEXTS
        _memfit(environment, *words)
        yield name, job | {"limit_bytes": named["safe_limit_bytes"]}
    server.shutdown()
    Path("out").rename(here / "out")
    yield _CONTROL, {"arguments": ["-c", f"b'x' * {2 * _CONTROL_BYTES}"], "limit_bytes": _CONTROL_BYTES}


def _rows(path: Path) -> Iterator[Any]:
    with path.open() as lines:
        yield from map(json.loads, lines)


def _is_right(name: str, found: Path, wanted: Path) -> bool:
    if name == "fine-tuning":
        losses = [[epoch["loss"] for epoch in tagged.read_log(folder / name)] for folder in (found, wanted)]
        is_streamed = json.loads((found / f"{name}.receipt").read_bytes())["plan"]["weights"] == "streamed"
        return is_streamed and np.allclose(*losses, rtol=1e-3)
    if name == "serve":
        vectors = [one["embedding"] for one in _rows(wanted / "serve.jsonl")]
        answers = json.loads((found / "served.json").read_bytes())
        return bool(answers) and all(
            status == 200 and np.allclose(body[0], vectors[at], atol=1e-4) for at, status, body in answers
        )
    pairs = zip_longest(_rows(found / f"{name}.jsonl"), _rows(wanted / f"{name}.jsonl"))
    return all(
        one
        and other
        and np.allclose(one.pop("embedding"), other.pop("embedding"), atol=1e-3)
        and one == other
        for one, other in pairs
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(_JOBS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=machine.ROOT / "build/container", help="needs 6 GB")
    options = parser.parse_args()
    if not all(map(shutil.which, ("qemu-system-x86_64", "busybox", "mke2fs", "apt-get"))):
        parser.error(f"this needs Debian on x86-64, and its packages {machine.DEBIAN_PACKAGES}")
    kernel = machine.fetch_kernel(options.folder.absolute() / "kernel")
    with tempfile.TemporaryDirectory(dir=kernel.parents[2]) as name:
        here = Path(name)
        (work := here / "top/job").mkdir(parents=True)
        with chdir(work):
            _make_inputs()
            jobs = dict(_plan(options.jobs or list(_JOBS), here))
        (work / "jobs.json").write_text(json.dumps(jobs))
        for script in (Path(__file__).with_name("guest.py"), hub.__file__):
            shutil.copy(script, work)
        machine.stage_system(here / "top")
        counts = {}
        for line in machine.boot(kernel, here / "top", here / "disk"):
            print(line.rstrip(), file=sys.stderr, flush=True)
            if line.startswith("counts "):
                one = json.loads(line.removeprefix("counts "))
                counts[one["name"]] = one
        (found := here / "found").mkdir()
        machine.copy_out(here / "disk", "/job/out", found)
        return _report(jobs, counts, found / "out", here / "out")


def _report(jobs: dict[str, Any], counts: dict[str, Any], found: Path, wanted: Path) -> int:
    sizes = {"peak": "memory.peak", "anon": "Anonymous", "active_file": "Active cache", "file_dirty": "Dirty"}
    sizes |= {"kernel": "Kernel", "sock": "Sockets"}
    table(
        "Job",
        "memory.max",
        *sizes.values(),
        "Read again",
        "Times at the limit",
        "Kills",
        "Seconds",
        "Verdict",
    )
    failed = [name for name in jobs if name not in counts]
    for name, one in counts.items():
        if name == _CONTROL:
            passed = one["status"] == -9 and one["oom_kill"] == 1
        else:
            passed = not (one["status"] or one["oom_kill"]) and _is_right(name, found, wanted)
        verdict = "FAILED" if not passed else "killed, as it should be" if name == _CONTROL else "right"
        figures = *(mib(one[key]) for key in sizes), mib(4096 * one["refaults"]), one["max"], one["oom_kill"]
        row(name, mib(jobs[name]["limit_bytes"]), *figures, f"{one['seconds']:.0f}", verdict)
        failed += [name] * (not passed)
    for name in failed:
        log = found / f"{name}.log"
        print(f"\n{name} failed:\n{log.read_text() if log.exists() else 'it never ran'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
