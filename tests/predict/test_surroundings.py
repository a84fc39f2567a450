"""What limits a job from outside: memory-backed file systems, and ulimits."""

import os
import re
import resource
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

import memfit
from memfit.memory import tmpfs
from memfit.memory.limits import is_in_memory
from support.command import MEMFIT, MIB, predict, read_jsonl, smallest_budget, write_jsonl


@pytest.fixture
def in_memory():
    if not (os.access("/dev/shm", os.W_OK) and is_in_memory(Path("/dev/shm"))):
        pytest.skip("needs a tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def heavy_rows(path, count):
    """The first are short, so that they say nothing of the rest."""
    rows = ({"text": "Marta", "page": os.urandom(30_000 * (n > 20)).hex()} for n in range(count))
    return write_jsonl(path, rows)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.slow_but("out.jsonl")
def test_an_output_on_tmpfs_is_in_the_budget(zoo, tmp_path, in_memory, name):
    job = [zoo(), heavy_rows(tmp_path / "in.jsonl", 1000), "-o", in_memory / "new" / name]
    run = predict(*job, "--budget", smallest_budget(*job))
    held_bytes = run.peak_bytes + job[-1].stat().st_size
    assert run.status == 0 and job[-1].stat().st_size > 50 * MIB
    assert held_bytes - 2 * MIB <= run.receipt["measured_peak_bytes"] <= run.receipt["budget_bytes"]
    assert any("tmpfs" in part for part in run.receipt["plan"]["parts_bytes"])


def test_an_output_that_outgrows_its_room_stops_and_resumes(zoo, tmp_path, in_memory, monkeypatch):
    monkeypatch.setattr(import_module("memfit.predict.job"), "size_output", lambda *arguments: 1)
    monkeypatch.setattr("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0)
    job = zoo(), heavy_rows(tmp_path / "in.jsonl", 300), in_memory / "out.jsonl"
    budget = memfit.predict(*job, dry_run=True, quiet=True).smallest_budget_bytes
    with pytest.raises(memfit.MemfitError, match=r"tmpfs.*outgrown"):
        memfit.predict(*job, budget=budget, quiet=True)
    assert sum(path.stat().st_size for path in in_memory.rglob("*")) < 4 * MIB and not job[-1].exists()
    assert memfit.predict(*job, quiet=True).plan["resumed_rows"] > 0 and len(read_jsonl(job[-1])) == 300


def test_scratch_files_go_to_a_disk_or_the_job_is_refused(in_memory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(in_memory))
    assert not is_in_memory(tmpfs.scratch_folder(in_memory))
    monkeypatch.setattr(tmpfs, "is_in_memory", lambda folder: True)
    with pytest.raises(memfit.InputError, match=r"tmpfs.*TMPDIR"):
        tmpfs.scratch_folder(in_memory)


@pytest.mark.slow
def test_a_download_to_tmpfs_is_in_the_budget(tmp_path, in_memory):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "Marta"}])
    job = ["sentence-transformers/all-MiniLM-L6-v2", source, "-o", tmp_path / "out.npy", "--budget"]
    environment = {**os.environ, "HF_HUB_CACHE": str(in_memory)}
    run = predict(*job, "140MiB", env=environment)
    assert run.status == 3 and re.search(r"the download \(.*tmpfs\) 87 MiB", run.stderr)
    run = predict(*job, "200MiB", env=environment)
    assert run.status == 0 and run.peak_bytes + 87 * MIB <= 200 * MIB


def limited(job, kind, limit_mib):
    def limit():
        resource.setrlimit(kind, (limit_mib * MIB,) * 2)

    command = [*MEMFIT, "predict", *map(str, job), "--overwrite"]
    return subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("flag", "kind", "limits"),
    [("-v", resource.RLIMIT_AS, (60, 200, 212, 240, 320)), ("-d", resource.RLIMIT_DATA, (30, 90, 130))],
    ids=["v", "d"],
)
def test_a_low_ulimit_is_named_and_the_advised_one_works(zoo, tmp_path, flag, kind, limits):
    job = [zoo(), write_jsonl(tmp_path / "in.jsonl", [{"text": "Marta"}]), "-o", tmp_path / "out.parquet"]
    for limit_mib in limits:
        run = limited(job, kind, limit_mib)
        assert run.returncode in (1, 3) and "Traceback" not in run.stderr, run.stderr
        assert f"{limit_mib} MiB that `ulimit {flag}` sets" in run.stderr
    advised = int(re.search(r"raise that limit to (\d+)MiB", run.stderr)[1])
    assert limited(job, kind, advised).returncode == 0
