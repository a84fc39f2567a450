"""Ranks as processes: `--workers` under one budget, and torchrun on two hosts."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import pytest

import memfit
from support.command import MEMFIT, smallest_budget
from support.tagged import read_log, sentences, write_conll, write_vectors

EPOCHS = 8
JOB = ["train", "glove.txt", "train.conll", "-o", "out", "--epochs", str(EPOCHS), "--dropout", "0"]
JOB += ["--validation-split", "0.2", "--cache-dir", "cache", "--receipt", "receipt.json"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    write_vectors("glove.txt")
    write_conll("train.conll", sentences(100))
    return tmp_path


def assert_losses_of_one_process(folder):
    options = {"epochs": EPOCHS, "dropout": 0, "validation_split": 0.2, "cache_dir": "cache", "threads": 1}
    memfit.train("glove.txt", "train.conll", "one", **options)
    ours, theirs = ([epoch["loss"] for epoch in read_log(place)] for place in (folder, "one"))
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def family(pid):
    """A process, and then its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for parent in found:
        found += sorted(child for child in parents if parents[child] == parent)
    return found


def tree_bytes(pid):
    """As if this test's own process, which maps the same libraries, were not there to share them."""
    own, files = 0, {}
    for member in family(pid):
        with suppress(OSError):
            sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{member}/smaps_rollup").read_text()))
            own += int(sizes.get("Pss_Anon", 0))
            files[member] = int(sizes.get("Rss", 0)) - int(sizes.get("Anonymous", 0))
    return 1024 * (own + sum(files.values()))


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def started(command, folder="."):
    with open(Path(folder, "said"), "w") as said, subprocess.Popen(command, cwd=folder, stderr=said) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                kill(family(job.pid))


def watch(command):
    """The peak of a job that ends well."""
    peak = 0
    with started(command) as job:
        while job.poll() is None:
            peak = max(peak, tree_bytes(job.pid))
            time.sleep(0.2)
    assert job.returncode == 0, Path("said").read_text()
    return peak


def wait_for_epochs(job, folder, epochs):
    log, deadline = Path(folder, ".out.memfit/rows"), time.monotonic() + 300
    while not (log.exists() and log.read_bytes().count(b"\n") >= epochs):
        assert job.poll() is None and time.monotonic() < deadline, Path(folder, "said").read_text()
        time.sleep(0.005)


def test_workers_name_a_killed_rank_and_resume_within_their_smallest_budget(here):
    command = [*MEMFIT, *JOB, "--workers", "2"]
    with started(command) as job:
        wait_for_epochs(job, here, 2)
        _, *ranks = family(job.pid)
        kill([max(ranks)])
        assert job.wait(60) == 1
    said = Path("said").read_text()
    assert re.search(r"memfit: rank \d of 2 was killed", said) and "Traceback" not in said
    assert len(ranks) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in ranks)
    assert not Path("out").exists()

    with pytest.raises(memfit.DoesNotFit, match="in 2 workers needs at least") as refusal:
        memfit.train("glove.txt", Path("train.conll"), "other", workers=2, budget="300MiB", cache_dir="cache")
    budget = refusal.value.smallest_budget_bytes
    peak = watch([*command, "--budget", f"{budget}B"])
    assert "resuming after" in Path("said").read_text()
    receipt = json.loads(Path("receipt.json").read_text())
    assert peak <= budget and receipt["measured_peak_bytes"] <= receipt["budget_bytes"] == budget
    assert_losses_of_one_process("out")


@pytest.mark.slow
def test_fine_tuning_in_two_workers_holds_its_smallest_budget(zoo):
    job = [
        "train",
        zoo(hidden=128, layers=3),
        "train.conll",
        "-o",
        "out",
        "--method",
        "finetune",
        "--workers",
        2,
    ]
    budget = smallest_budget(*job[1:], verb="train")
    peak = watch([*MEMFIT, *map(str, job), "--budget", budget, "--receipt", "receipt.json"])
    assert peak <= json.loads(Path("receipt.json").read_text())["budget_bytes"]
    assert len(read_log("out")) == 3


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else. Gives the command that enters each."""

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    names = [f"memfit-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "cable",
                "type",
                "veth",
                "peer",
                "name",
                "cable",
                "netns",
                names[1],
            )
            for number, name in enumerate(names):
                ip("-n", name, "address", "add", f"192.0.2.{number + 1}/24", "dev", "cable")
                for link in ("lo", "cable"):
                    ip("netns", "exec", name, "ip", "link", "set", link, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", None) or error
            pytest.skip(f"two hosts need network namespaces, which take iproute2 and root: {why}")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.mark.slow
def test_two_hosts_under_torchrun_finish_a_job_after_one_was_killed(hosts, here):
    folders = [here / f"host{number}" for number in range(2)]
    for folder in folders:
        folder.mkdir()
        for name in ("glove.txt", "train.conll"):
            shutil.copy(name, folder)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "192.0.2.1"]
    commands = [
        [*enter, *torchrun, "--node-rank", str(number), "-m", "memfit", *JOB, "--budget", "1GiB"]
        for number, enter in enumerate(hosts)
    ]
    with started(commands[0], folders[0]) as first, started(commands[1], folders[1]) as second:
        wait_for_epochs(first, folders[0], 2)
        kill(family(second.pid))
        assert first.wait(120) == 1
    said = (folders[0] / "said").read_text()
    assert "memfit: rank 0 lost rank 1" in said and re.search(r"exitcode *: 1 ", said)
    assert not (folders[0] / "out").exists()

    with started(commands[0], folders[0]) as first, started(commands[1], folders[1]) as second:
        assert (first.wait(300), second.wait(300)) == (0, 0), (folders[0] / "said").read_text()
    said = [(folder / "said").read_text() for folder in folders]
    assert "resuming after" in said[0] and "epoch 1/" not in said[0] and "epoch" not in said[1]
    assert sorted(os.listdir(folders[1])) == ["cache", "glove.txt", "said", "train.conll"]
    receipt = json.loads((folders[0] / "receipt.json").read_text())
    assert (
        receipt["measured_peak_bytes"] <= receipt["planned_peak_bytes"] <= receipt["budget_bytes"] == 1 << 30
    )
    assert_losses_of_one_process(folders[0] / "out")


def test_ranks_that_can_write_no_file_end_with_an_error():
    with subprocess.Popen([*MEMFIT, *JOB, "--workers", "2"], stderr=subprocess.PIPE, text=True) as job:
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (72, 72))
        try:
            assert "ulimit -f" in job.communicate(timeout=120)[1] and job.returncode == 1
        finally:
            job.kill()
