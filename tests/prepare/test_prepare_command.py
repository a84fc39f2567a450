"""`memfit prepare` as a user meets it: its folder, its errors, and stopping and resuming."""

import datetime
import json
import resource
import signal
import subprocess
import sys
import time

import datasets
import pandas as pd
import pytest

import memfit
from memfit.prepare import chunks, tokenizing
from memfit.prepare.output import PreparedOutput
from support.command import MEMFIT, read_jsonl, run, write_jsonl
from support.prepared import BERT, read_folder
from support.texts import mixed, prose

DATA_FILE = "data-00000-of-00001.arrow"


def rows_for(task, texts):
    if task == "ner":
        return [{"tokens": text.split(), "tags": ["O"] * len(text.split())} for text in texts]
    return [{"question": "Who?", "context": text} if task == "qa" else {"text": text} for text in texts]


def test_the_folder_opens_in_datasets_and_a_rerun_does_nothing(tmp_path):
    (tmp_path / "in.csv").write_text("id;Text \n007;Marta left\n008;Nobody knows\n")
    arguments = [BERT, tmp_path / "in.csv", "-o", tmp_path / "out", "--keep-columns", "id"]
    done = run("prepare", *arguments)
    assert done.status == 0 and "real work" in done.stderr
    plan = done.receipt["plan"]
    assert plan["work_seconds"] + plan["overhead_seconds"] == pytest.approx(
        done.receipt["seconds"], abs=0.001
    )
    rows = datasets.load_from_disk(tmp_path / "out")
    assert list(rows["id"]) == ["007", "008"] and rows[1]["input_ids"] == [101, 6343, 4282, 102]
    types = {name: rows.features[name].feature.dtype for name in rows.column_names[:3]}
    assert types == {"input_ids": "int32", "token_type_ids": "int8", "attention_mask": "int8"}
    manifest = json.loads((tmp_path / "out/memfit.json").read_text())
    assert (manifest["format_version"], manifest["tokenizer"]["name"]) == (1, BERT)
    assert (manifest["rows"], manifest["options"]["max_length"]) == (2, 512)

    rows.map(lambda row: {"length": len(row["input_ids"])})  # leaves a cache file in the folder
    assert "up to date" in run("prepare", *arguments).stderr
    changed = run("prepare", *arguments, "--max-length", 8)
    assert changed.status == 2 and "--max-length (was 512, now 8)" in changed.stderr
    assert run("prepare", *arguments, "--max-length", 8, "--overwrite").status == 0


def test_a_folder_that_is_not_ours_is_never_replaced(tmp_path):
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk(tmp_path / "out")
    with pytest.raises(memfit.InputError, match="memfit did not write"):
        memfit.prepare(BERT, pd.DataFrame({"text": ["b"]}), tmp_path / "out", overwrite=True)


def test_kept_columns_keep_their_values(tmp_path):
    table = pd.DataFrame(
        {
            "text": ["a", None],
            "kind": pd.Categorical(["x", "y"]),
            "day": [datetime.date(2020, 1, 2), None],
            "more": [{"n": [1, 2]}, {"n": []}],
        }
    )
    memfit.prepare(BERT, table, tmp_path / "out", keep_columns=["kind", "day", "more"], quiet=True)
    rows = datasets.load_from_disk(tmp_path / "out").to_dict()
    assert all(rows[name] == table[name].tolist() for name in ("kind", "day", "more"))


@pytest.mark.parametrize(
    ("cells", "stored"),
    [
        (["1", " 0", "-1", ""], [1, 0, -1, None]),
        (["1", ".5", "2e-1"], [1.0, 0.5, 0.2]),
        (["1", "good"], ["1", "good"]),
        (["1", "007"], ["1", "007"]),
        (["", ""], ["", ""]),
    ],
)
def test_a_csv_files_labels_are_numbers_if_they_all_are(tmp_path, cells, stored):
    (tmp_path / "in.csv").write_text("text,label,id\n" + "".join(f"a,{cell},1\n" for cell in cells))
    for shards in (1, 2):  # a shard has the types of the whole
        options = {"keep_columns": "label,id", "shard": (0, shards), "overwrite": True}
        memfit.prepare(BERT, tmp_path / "in.csv", tmp_path / "out", **options)
        found = read_folder(tmp_path / "out")
        assert repr(found["label"]) == repr(stored[::shards]) and set(found["id"]) == {"1"}


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"task": "pack"}, "does not fill one block"),
        ({"max_length": 513}, "more than the 512 tokens"),
        ({"task": "ner"}, "give --labels O,B-X"),
    ],
)
def test_a_likely_surprise_gets_a_note(tmp_path, capsys, options, note):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a b", "tokens": ["a", "b"], "tags": ["B-X", "O"]}])
    memfit.prepare(BERT, source, tmp_path / "out", **options)
    assert note in capsys.readouterr().err


def test_shards_and_bad_rows_keep_the_inputs_numbers(tmp_path):
    lines = [json.dumps(row) for row in rows_for("qa", map(str, range(9)))]
    lines[4] = '{"question": "cut'
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    arguments = BERT, tmp_path / "in.jsonl", tmp_path / "out"
    with pytest.raises(memfit.InputError, match=r"in.jsonl, line 5: .* --skip-bad-rows"):
        memfit.prepare(*arguments, task="qa")
    assert not (tmp_path / "out").exists()
    receipt = memfit.prepare(*arguments, task="qa", shard="1/3", skip_bad_rows=True)
    assert read_folder(tmp_path / "out")["example_id"] == [1, 7] and receipt.counts["rejected"] == 1
    assert [row["line"] for row in read_jsonl(tmp_path / "out.rejected")] == [5]


@pytest.mark.parametrize("task", ["text", "pack", "pretrain", "qa", "ner"])
@pytest.mark.parametrize("texts", [[], [""], ["a"]])
def test_next_to_no_input(tmp_path, task, texts):
    memfit.prepare(
        BERT, write_jsonl(tmp_path / "in.jsonl", rows_for(task, texts)), tmp_path / "out", task=task
    )
    assert len(datasets.load_from_disk(tmp_path / "out")) == len(texts) * (task not in ("pack", "pretrain"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "embed"}, "give text, pack, pretrain, qa, ner"),
        ({"stride": 4}, "--stride is for --task qa or ner"),
        ({"max_length": 2}, "give 3 or more"),
        ({"seed": -1}, "--seed takes a whole number"),
        ({"task": "qa", "max_length": 16, "stride": 12}, "give from 0 to 11"),
        ({"task": "pack", "keep_columns": "text"}, "cannot copy their columns"),
        ({"keep_columns": "input_ids"}, "prepare makes itself"),
        ({"task": "ner"}, "no column 'tokens'"),
        ({"task": "pretrain", "tokenizer": "distilbert/distilgpt2"}, "no mask token"),
        ({"output": "-"}, "writes a folder"),
    ],
)
def test_bad_usage(tmp_path, options, message):
    source = write_jsonl(
        tmp_path / "in.jsonl", [dict.fromkeys(("text", "question", "context", "input_ids"), "a")]
    )
    with pytest.raises(memfit.InputError, match=message):
        memfit.prepare(**{"tokenizer": BERT, "inputs": source, "output": tmp_path / "out"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_dry_run_foresees_the_size_and_torch_stays_out(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", rows_for("text", [prose(seed, 200) for seed in range(4000)]))
    planned = run("prepare", BERT, source, "-o", tmp_path / "out", "--dry-run")
    assert "disk" in planned.stdout and [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    script = "import memfit.cli, sys; memfit.cli.main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, "prepare", BERT, "-", "-o", tmp_path / "out"]
    loaded = subprocess.check_output(command, input=source.read_text(), text=True).split()
    assert not {"torch", "transformers", "pandas", "onnxruntime"} & set(loaded)
    size_bytes = (tmp_path / "out" / DATA_FILE).stat().st_size
    assert planned.receipt["plan"]["disk_bytes"] == pytest.approx(size_bytes, rel=0.1)


class Crash(BaseException):
    pass


@pytest.mark.parametrize("task", ["text", "pack", "pretrain", "qa", "ner"])
def test_a_job_stopped_again_and_again_writes_the_same_bytes(tmp_path, monkeypatch, task):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1500)
    monkeypatch.setattr(tokenizing, "SEGMENT_CHARACTERS", 500)
    monkeypatch.setattr("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0)
    source = write_jsonl(tmp_path / "in.jsonl", rows_for(task, mixed(150, 700)))
    options = {"task": task, "max_length": 32, "quiet": True}
    whole = memfit.prepare(BERT, source, tmp_path / "whole", **options)
    advance, left = PreparedOutput.advance, [0]

    def advance_or_crash(output, rows):
        left[0] -= 1
        if not left[0]:
            raise Crash
        advance(output, rows)

    def crash(*arguments):
        raise Crash

    monkeypatch.setattr(PreparedOutput, "advance", advance_or_crash)
    for left[0] in (2, 4, 3, 0):
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr("memfit.job.output.durable.move_into_place", crash)
            memfit.prepare(BERT, source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
    resumed = memfit.prepare(BERT, source, tmp_path / "out", threads=1, **options)
    assert (resumed.rows, resumed.tokens, resumed.counts) == (whole.rows, whole.tokens, whole.counts)
    assert resumed.plan["resumed_rows"] == whole.rows
    for name in (DATA_FILE, "memfit.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_kill_and_a_full_disk_lose_nothing(tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"{prose(seed, 300)}\n" for seed in range(500)) * 12)
    script = "import memfit.cli as m, memfit.job.life_cycle as c; c.CHECKPOINT_SECONDS = 0; m.main()"
    arguments = ["prepare", BERT, tmp_path / "in.txt", "--task", "pretrain", "-o"]
    command = [sys.executable, "-c", script, *arguments, tmp_path / "out"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (tmp_path / ".out.memfit/progress").exists():
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    full = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20,) * 2),
    )
    assert full.returncode == 1 and "resuming after" in full.stderr and "the disk is full" in full.stderr
    assert not (tmp_path / "out").exists()
    subprocess.run(command, check=True)
    subprocess.run([*MEMFIT, *arguments, tmp_path / "whole"], check=True)
    assert (tmp_path / "out" / DATA_FILE).read_bytes() == (tmp_path / "whole" / DATA_FILE).read_bytes()
