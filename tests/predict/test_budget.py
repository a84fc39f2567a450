"""The budget holds: the kernel's count of a job's peak, against its plan."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import memfit
from memfit.memory.meter import Meter
from support import texts
from support.command import MIB, predict, read_jsonl, smallest_budget, write_jsonl
from support.models import FAMILIES, TASKS
from support.tables import write_table

WIDE = {"hidden": 384, "heads": 12, "layers": 2}  # MiniLM's buffers
FILLING = [texts.prose(seed, 40 + 7 * (seed % 60)) for seed in range(120)]
NEAR_LIMIT = ("Marta left Lisbon " * 232_000) + "🙂"  # 4 MiB on disk, 16 MiB as a Python string


def at_smallest_budget(model, source, output, *flags):
    job = [model, source, "-o", output, "--overwrite", *flags]
    run = predict(*job, "--budget", smallest_budget(*job))
    assert run.status == 0, run.stderr
    receipt = run.receipt
    assert run.peak_bytes <= receipt["planned_peak_bytes"] <= receipt["budget_bytes"]
    assert abs(receipt["measured_peak_bytes"] - run.peak_bytes) <= 2 * MIB
    return run


@pytest.mark.parametrize(("family", "task"), list(zip(FAMILIES, TASKS, strict=True)))
@pytest.mark.slow_but("bert-embed")
def test_the_named_budget_works_and_is_used(zoo, tmp_path, family, task):
    source = write_jsonl(tmp_path / "in.jsonl", texts.rows_for(task, FILLING))
    run = at_smallest_budget(zoo(family, task, **WIDE), source, tmp_path / "out.jsonl")
    assert run.receipt["budget_bytes"] - run.peak_bytes <= 22 * MIB


@pytest.mark.parametrize(
    ("source", "output"), [("csv", "csv"), ("jsonl", "parquet"), ("parquet", "jsonl"), ("jsonl", "npy")]
)
@pytest.mark.slow_but("jsonl-parquet")
def test_rows_at_the_size_limit(zoo, tmp_path, source, output):
    rows = texts.rows_for("embed", [*FILLING[:60], NEAR_LIMIT, NEAR_LIMIT, *FILLING[:60], NEAR_LIMIT])
    path = write_table(tmp_path / f"in.{source}", rows)
    assert at_smallest_budget(zoo(**WIDE), path, tmp_path / f"out.{output}").receipt["rows"] == len(rows)


@pytest.mark.parametrize(
    ("source", "output"), [("csv", "out.parquet"), ("csv", "out/"), ("jsonl", "out.parquet")]
)
@pytest.mark.slow
def test_thousands_of_columns(zoo, tmp_path, source, output):
    rows = [{"text": "Marta"} | {f"c{at}": str(n * at) for at in range(2000)} for n in range(1500)]
    at_smallest_budget(zoo(), write_table(tmp_path / f"in.{source}", rows), f"{tmp_path}/{output}")
    written = pq.read_table(tmp_path / output, columns=["c1999"])
    assert written["c1999"].to_pylist() == [row["c1999"] for row in rows]


@pytest.mark.slow
def test_a_text_at_the_size_limit_is_tagged_to_its_end(zoo, tmp_path):
    model = zoo("bert", "ner", hidden=8, heads=1, layers=1, id2label={0: "I-A", 1: "I-A"})
    source = write_jsonl(tmp_path / "in.jsonl", texts.rows_for("ner", ["Marta", NEAR_LIMIT, "left"]))
    at_smallest_budget(model, source, tmp_path / "out.jsonl")
    spans = [
        [(found["start"], found["end"]) for found in row["entities"]]
        for row in read_jsonl(tmp_path / "out.jsonl")
    ]
    assert spans == [[(0, 5)], [(0, len(NEAR_LIMIT))], [(0, 4)]]


def test_a_result_too_large_for_the_plan_is_a_bad_row(zoo, tmp_path):
    model = zoo("bert", "ner", id2label={0: "B-X", 1: "B-Y"})
    job = [model, write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}, {"text": ". " * 2000}, {"text": "b"}])]
    job += ["-o", tmp_path / "out.jsonl", "--max-row-bytes", "8KiB"]
    stopped = predict(*job)
    assert (
        stopped.status == 2 and "in.jsonl, line 2" in stopped.stderr and "--max-row-bytes" in stopped.stderr
    )
    assert predict(*job, "--skip-bad-rows").receipt["counts"]["rejected"] == 1
    assert [row["text"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["a", "b"]


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.slow
def test_texts_that_strain_a_tokenizer(zoo, tmp_path, family):
    rng = random.Random(0)
    strained = ["a" * 3 * MIB, "ﷺ" * MIB, "🙂" * 900_000, "." * 60_000, *[""] * 3000]
    strained += [" ".join("".join(rng.choices("abcdefж", k=240)) for _ in range(9)) for _ in range(300)]
    source = write_jsonl(tmp_path / "in.jsonl", texts.rows_for("embed", [*FILLING[:50], *strained]))
    at_smallest_budget(zoo(family, **WIDE), source, tmp_path / "out.jsonl", "--max-length", 64)


def test_many_threads_and_many_labels(zoo, tmp_path):
    model = zoo("bert", "ner", id2label={at: f"B-{at}" for at in range(3000)})
    job = [
        model,
        write_jsonl(tmp_path / "in.jsonl", texts.rows_for("ner", FILLING)),
        "-o",
        tmp_path / "out.jsonl",
    ]
    run = predict(*job, "--threads", 12, "--budget", "200MiB")
    assert run.receipt["plan"]["threads"] > 4
    assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= 200 * MIB


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
@pytest.mark.slow_but("json")
def test_ten_times_the_rows_take_no_more_memory(zoo, tmp_path, suffix):
    peaks = []
    for count in (3000, 30_000):
        rows = [{"id": f"{at}" * 100, "text": f"row {at}"} for at in range(count)]
        # Parquet's buffers follow its pages, so even the smaller file must have full ones.
        pages = {"data_page_size": 16 << 10, "dictionary_pagesize_limit": 16 << 10}
        source = write_table(tmp_path / f"{count}.{suffix}", rows, **pages)
        peaks.append(at_smallest_budget(zoo(), source, tmp_path / "out.jsonl").peak_bytes)
    assert peaks[1] <= 1.03 * peaks[0]


def test_an_oversized_row_is_refused_inside_the_budget(zoo, tmp_path):
    (tmp_path / "in.txt").write_text("short\n" + "long " * 40_000_000)
    job = [zoo(), tmp_path / "in.txt", "-o", tmp_path / "out.jsonl"]
    run = predict(*job, "--budget", "140MiB")
    assert run.status == 2 and "in.txt, line 2" in run.stderr and "--max-row-bytes" in run.stderr
    assert run.peak_bytes <= 140 * MIB
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


def test_a_tokenizer_larger_than_the_budget_is_refused_unloaded(zoo, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    model = shutil.copytree(zoo("xlm-roberta"), tmp_path / "model")
    # This setting has no compact form.
    (model / "tokenizer_config.json").write_text('{"add_prefix_space": false}')
    run = predict(model, source, "-o", tmp_path / "out.jsonl", "--budget", "200MiB")
    assert run.status == 3 and run.peak_bytes < 80 * MIB
    assert run.receipt.keys() == {
        "budget_bytes",
        "smallest_budget_bytes",
        "planned_peak_bytes",
        "plan",
        "notes",
        "safe_limit_bytes",
    }


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.slow_but("bert", "roberta")
def test_a_tokenizers_cost_is_known_from_its_files(zoo, family):
    script = Path(__file__).parents[1] / "support/tokenizer_memory.py"
    figures = json.loads(subprocess.check_output([sys.executable, script, zoo(family)]))
    assert figures["sizing"] <= 4 * MIB
    for planned, measured in (figures["loading"], figures["working"]):
        assert measured <= planned <= 1.2 * measured + 8 * MIB


_FROM_PYTHON = """
import sys, memfit
from memfit import load, predict
from pathlib import Path
def resident(field):
    return int(dict(line.split(":") for line in open("/proc/self/status"))[field].split()[0]) * 1024
model, source, output = sys.argv[1:]
def job(budget):
    if output != "load":
        return predict(model, source, output, budget=budget, quiet=True)
    for _ in load(model, budget=budget).predict(open(source)):
        pass
ballast, before = bytes(range(256)) * (1 << 20), resident("VmRSS")
try:
    job(1)
except memfit.DoesNotFit as refusal:
    job(refusal.smallest_budget_bytes)
    print(refusal.smallest_budget_bytes, resident("VmHWM") - before)
"""


@pytest.mark.parametrize("output", ["out.jsonl", "load"])
@pytest.mark.slow_but("out.jsonl")
def test_from_python_the_budget_covers_what_the_call_holds(zoo, tmp_path, output):
    lines = [*FILLING[:60], *([] if output == "load" else [NEAR_LIMIT, NEAR_LIMIT]), *FILLING[60:]]
    (tmp_path / "in.txt").write_text("\n".join(lines))
    command = [sys.executable, "-c", _FROM_PYTHON, zoo(**WIDE), "in.txt", output]
    budget, used = map(int, subprocess.check_output(command, cwd=tmp_path).split())
    assert budget - 36 * MIB <= used <= budget <= 80 * MIB


def test_a_job_near_its_budget_sheds_memory_and_gives_the_same_results(zoo, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", texts.rows_for("embed", FILLING[:60]))
    calm = memfit.predict(zoo(**WIDE), source, tmp_path / "calm.npy", budget="1GiB", threads=2, quiet=True)
    monkeypatch.setattr(Meter, "used_bytes", lambda meter: 1020 * MIB)
    pressed = memfit.predict(
        zoo(**WIDE), source, tmp_path / "pressed.npy", budget="1GiB", threads=2, quiet=True
    )
    assert "after_shedding" not in calm.plan and pressed.plan["weights"] == "resident"
    assert (
        pressed.plan["after_shedding"].items()
        >= {"weights": "streamed", "threads": 1, "batch_tokens": 512}.items()
    )
    assert np.array_equal(np.load(tmp_path / "pressed.npy"), np.load(tmp_path / "calm.npy"))
