"""`train`, `evaluate` and `predict` as commands: their budgets, and a job that is killed."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from support.command import MEMFIT, MIB, read_jsonl, run, smallest_budget, write_jsonl
from support.tagged import sentences, write_conll, write_vectors

_WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'matplotlib']));"
_LEAN = [sys.executable, "-c", f"{_WITHOUT_TORCH} import memfit.cli; memfit.cli.main()"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    return tmp_path


def at_smallest_budget(verb, *arguments):
    done = run(verb, *arguments, "--budget", smallest_budget(*arguments, verb=verb))
    assert done.status == 0, done.stderr
    assert done.peak_bytes <= done.receipt["budget_bytes"], done.stderr
    return done


def test_each_command_holds_its_smallest_budget_over_a_huge_sentence(here, zoo):
    huge = sentences(1, parts=(6000, 6000))
    data = write_conll("train.conll", sentences(100) + huge + [(["x" * 5000] * 20, [])])
    small = ("--max-row-bytes", "256KiB")
    trained = at_smallest_budget("train", zoo(), data, "-o", "out", "--epochs", 1, "--test", data, *small)
    assert (here / "out/curve.png").read_bytes().startswith(b"\x89PNG")
    scored = at_smallest_budget("evaluate", "out", data, "--format", "json", *small)
    assert json.loads(scored.stdout)["f1"] == pytest.approx(trained.receipt["plan"]["test_f1"], abs=1e-3)
    write_jsonl("texts.jsonl", [{"text": " ".join(huge[0][0] * 3)}, {"text": "." * 20_000}])
    at_smallest_budget("predict", "out", "texts.jsonl", "-o", "out.jsonl", *small)
    assert len(read_jsonl("out.jsonl")) == 2


def test_a_label_that_the_terminal_cannot_show_is_escaped(zoo):
    data = write_conll("test.conll", [(["in", "Paris"], [("地名", 1, 2)])])
    done = run("evaluate", zoo(task="ner"), data, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.status == 0 and r"\u5730\u540d" in done.stdout


@pytest.mark.slow
def test_fine_tuning_holds_its_smallest_budget(zoo):
    data = write_conll("train.conll", sentences(24) + sentences(1, parts=(400, 400)))
    done = at_smallest_budget(
        "train",
        zoo(hidden=128, layers=3),
        data,
        "-o",
        "out",
        "--method",
        "finetune",
        "--epochs",
        1,
        "--test",
        data,
    )
    assert (
        done.receipt["plan"]["weights"] == "streamed"
        and done.receipt["planned_peak_bytes"] < done.peak_bytes + 128 * MIB
    )


def test_a_job_killed_twice_ends_with_the_same_weights_and_needs_no_torch(here):
    write_vectors("glove.txt")
    write_conll("train.conll", sentences(100))
    command = [
        *_LEAN,
        "train",
        "glove.txt",
        "train.conll",
        "--epochs",
        "12",
        "--validation-split",
        "0.2",
        "-o",
    ]
    subprocess.run([*command, "whole", "--quiet"], check=True)
    log = here / ".out.memfit/rows"
    for epochs, stop in ((2, signal.SIGKILL), (4, signal.SIGTERM)):
        with subprocess.Popen([*command, "out"], stderr=subprocess.DEVNULL) as job:
            while job.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= epochs):
                time.sleep(0.005)
            job.send_signal(stop)
        assert job.returncode in (1, -signal.SIGKILL) and not (here / "out").exists()
    said = subprocess.run([*command, "out"], check=True, capture_output=True, text=True).stderr
    assert "resuming after" in said and "epoch 1/12" not in said
    assert (here / "out/tagger.safetensors").read_bytes() == (here / "whole/tagger.safetensors").read_bytes()
    assert [epoch["epoch"] for epoch in read_jsonl("out/log.jsonl")] == list(range(1, 13))
    table = subprocess.check_output([*_LEAN, "evaluate", "out", "train.conll", "--quiet"], text=True)
    assert [line.split()[0] for line in table.splitlines()] == ["label", "LOC", "ORG", "PER", "(all)"]
    plan = subprocess.check_output([*MEMFIT, *command[3:], "new", "--dry-run", "--quiet"], text=True)
    assert all(f"\n{part} " in plan for part in ("memory", "disk", "time")) and not (here / "new").exists()


@pytest.mark.parametrize(
    ("words", "is_refused"),
    [
        ("a --test b c", True),
        ("--validation=b c -o out a", True),
        ("a b --test c --test d", False),
        ("--validation a b c", False),
    ],
)
def test_a_second_held_out_file_is_not_trained_on(words, is_refused):
    done = subprocess.run(
        [*_LEAN, "train", "model", *words.split(), "-o", "out"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert ("so c would be trained on" in done.stderr) == is_refused
