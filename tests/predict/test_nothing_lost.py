"""What a user has is never lost or changed unsaid, and what cannot be written is found before the work."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForSequenceClassification

import memfit
from support.command import predict, write_jsonl


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_jsonl(tmp_path / "in.jsonl", [{"id": "@marta", "text": "left"}, {"id": "-5", "text": "=1"}])


@pytest.mark.parametrize(
    "flags",
    [
        {"output": "hdfs://cluster/out.parquet"},
        {"output": "hf://datasets/acme/data/parts/"},
        {"output": "file:///out.jsonl"},
        {"output": "out.jsonl", "receipt": "abfs://bucket/receipt.json"},
    ],
)
def test_a_url_is_never_a_local_path(zoo, source, tmp_path, flags):
    with pytest.raises(memfit.InputError, match="is a URL"):
        memfit.predict(zoo(), source, **flags)
    with pytest.raises(memfit.InputError, match="is a URL"):
        memfit.prepare(zoo(), source, **flags)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("receipt", ["/proc/receipt.json", "in.jsonl/receipt.json", "x" * 300, "/dev/full"])
def test_a_receipt_that_cannot_be_written_is_found_before_the_work(zoo, source, tmp_path, receipt):
    with pytest.raises(memfit.InputError, match=r"--receipt .* cannot be written"):
        memfit.predict(zoo(), source, "out.jsonl", receipt=receipt)
    assert list(tmp_path.iterdir()) == [source]


def test_empty_standard_input_leaves_the_old_output(zoo, source, tmp_path):
    memfit.predict(zoo(), source, "out.jsonl")
    before = (tmp_path / "out.jsonl").read_bytes()
    run = predict(zoo(), "-", "-o", "out.jsonl", "--overwrite", stdin=subprocess.DEVNULL)
    assert run.status == 2 and "the input has no rows" in run.stderr
    assert (tmp_path / "out.jsonl").read_bytes() == before
    assert memfit.predict(zoo(), source, "out.jsonl").plan["resumed_rows"] == 2


@pytest.mark.parametrize("output", ["out.csv", "out.npy", "out/"])
def test_an_empty_file_replaces_only_an_empty_output(zoo, source, tmp_path, output):
    (tmp_path / "none.csv").write_text("text\n")
    for _ in range(2):
        assert memfit.predict(zoo(), "none.csv", output, overwrite=True).rows == 0
    memfit.predict(zoo(), source, output, overwrite=True)
    with pytest.raises(memfit.InputError, match="the input has no rows"):
        memfit.predict(zoo(), "none.csv", output, overwrite=True)
    assert memfit.predict(zoo(), source, output).rows == 2


def test_cells_that_get_an_apostrophe_are_counted_and_said_even_when_quiet(zoo, source, tmp_path, capsys):
    receipt = memfit.predict(zoo(), source, "out.csv", quiet=True, receipt="receipt.json")
    assert pd.read_csv("out.csv", dtype=str)["id"].tolist() == ["'@marta", "-5"]
    assert receipt.counts["escaped"] == 2 and "--raw-csv" in receipt.notes[0]
    assert json.loads((tmp_path / "receipt.json").read_text())["notes"] == receipt.notes
    assert capsys.readouterr().err == ""
    raw = memfit.predict(zoo(), source, "raw.csv", raw_csv=True)
    assert "escaped" not in raw.counts and raw.notes == []


def test_blank_lines_that_move_rows_up_are_counted_and_said(zoo, source, tmp_path):
    (tmp_path / "in.txt").write_text("Marta\n\n \nleft\n\n")
    receipt = memfit.predict(zoo(), "in.txt", "out.npy")
    assert len(np.load("out.npy")) == 2 and receipt.counts["blank_lines"] == 2
    assert any("2 blank lines" in note for note in receipt.notes)


def test_columns_that_are_not_written_are_not_planned_for(zoo, source):
    images = [np.random.default_rng(seed).bytes(1 << 20) for seed in range(30)]
    pq.write_table(pa.table({"text": ["Marta"] * 30, "image": images}), "images.parquet")
    pq.write_table(pa.table({"text": ["Marta"] * 30}), "texts.parquet")
    with_images, without = (
        memfit.predict(zoo(), f"{name}.parquet", f"{name}.npy").smallest_budget_bytes
        for name in ("images", "texts")
    )
    assert with_images == without and np.array_equal(np.load("images.npy"), np.load("texts.npy"))


def test_a_job_whose_task_rejects_most_rows_fails_and_keeps_nothing(zoo, source, tmp_path):
    write_jsonl(source, [{"text": "Marta [MASK]"}, {"text": "Marta"}, {"text": "left"}])
    with pytest.raises(memfit.InputError, match=r"2 of 3 rows are bad.*\[MASK\]"):
        memfit.predict(zoo("bert", "fill-mask"), source, "out.jsonl", skip_bad_rows=True)
    assert list(tmp_path.iterdir()) == [source]


def test_a_prepared_folder_is_not_replaced_by_one_with_no_rows(zoo, source, tmp_path):
    write_jsonl(source, [{"text": "Marta left Lisbon"}] * 8)
    rows = memfit.prepare(zoo(), source, "blocks", task="pack", max_length=8).rows
    with pytest.raises(memfit.InputError, match="gave no prepared rows, so blocks is left as it was"):
        memfit.prepare(zoo(), source, "blocks", task="pack", max_length=128, overwrite=True)
    assert json.loads((tmp_path / "blocks/memfit.json").read_text())["rows"] == rows > 0


def test_an_output_that_was_read_by_other_rules_is_not_up_to_date(zoo, source, tmp_path, monkeypatch):
    (tmp_path / "a.conll").write_text("Marta PER-B\nleft O\n\nLisbon LOC-B\n")
    with monkeypatch.context() as patch:
        patch.setattr("memfit.tables.formats.conll.ConllTable._rules", lambda *given: ())
        memfit.prepare(zoo(), "a.conll", "tags", task="ner")
    with pytest.raises(memfit.InputError, match="the way that memfit reads the input changed"):
        memfit.prepare(zoo(), "a.conll", "tags", task="ner")


def test_a_query_beside_the_text_is_not_dropped_unasked(zoo, source, tmp_path):
    model = shutil.copytree(zoo(), tmp_path / "model")
    AutoModelForSequenceClassification.from_pretrained(zoo(), num_labels=2).save_pretrained(model)
    write_jsonl(source, [{"query": "Who left?", "text": "Marta left"}])
    with pytest.raises(memfit.InputError, match="--query-column query to read both"):
        memfit.predict(model, source, "out.jsonl")
    alone = memfit.predict(model, source, "alone.jsonl", task="classify").tokens
    assert alone == memfit.predict(model, source, "text.jsonl", text_column="text").tokens
    assert alone < memfit.predict(model, source, "pairs.jsonl", query_column="query").tokens
