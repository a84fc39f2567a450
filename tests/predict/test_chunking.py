"""--chunk and --source-columns, from files to rows."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers import SentenceTransformer

import memfit
from memfit.job import life_cycle
from memfit.predict.job import _Prediction
from support.command import predict, read_jsonl, smallest_budget, write_jsonl

WORDS = ["the", "cat", "sat", "in", "Paris", "Marta", "left", "北京", "😀"]


def prose(seed, paragraphs):
    chance = random.Random(seed)
    sentences = (
        " ".join(chance.choices(WORDS, k=chance.randint(3, 12))) + "." for _ in range(3 * paragraphs)
    )
    return "".join(f"A {sentence}{chance.choice([' ', ' ', chr(10) * 2])}" for sentence in sentences)


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = {
        "a.md": "# A\r\n\r\n" + prose(0, 9),
        "b/empty.md": " \n",
        "b/long.txt": prose(1, 60),
        "c.md": "a\0b",
    }
    for name, text in texts.items():
        (tmp_path / "docs" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "docs" / name).write_bytes(text.encode())
    return texts


@pytest.mark.parametrize("family", ["bert", pytest.param("roberta", marks=pytest.mark.slow)])
def test_chunks_are_the_documents_text_with_sentence_transformers_vectors(zoo, documents, family):
    options = {"chunk": 48, "stride": 8, "prompt": "passage: ", "source_columns": True}
    receipt = memfit.predict(zoo(family), "docs", "out.parquet", **options)
    rows = pq.read_table("out.parquet").to_pylist()
    assert list(rows[0]) == ["path", "text", "file", "line", "chunk", "start", "end", "embedding"]
    assert (receipt.rows, receipt.counts["truncated"], receipt.counts["replaced"]) == (len(rows), 0, 1)
    assert any("1 of the input's texts is empty" in note for note in receipt.notes)
    assert [row["path"] for row in rows] == sorted(row["path"] for row in rows)
    for path, text in documents.items():
        own, left = [row for row in rows if row["path"] == path], list(text)
        for number, row in enumerate(own):
            assert (row["chunk"], row["file"]) == (number, f"docs/{path}")
            assert row["text"] == text[row["start"] : row["end"]]
            assert row["line"] == 1 + text[: row["start"]].count("\n")
            left[row["start"] : row["end"]] = " " * len(row["text"])
        assert not "".join(left).strip()
    model = SentenceTransformer(str(zoo(family)), device="cpu")
    texts = ["passage: " + row["text"].replace("\0", "\ufffd") for row in rows]
    assert max(map(len, model.tokenizer(texts)["input_ids"])) <= 48
    np.testing.assert_allclose([row["embedding"] for row in rows], model.encode(texts), atol=1e-4)


def test_a_tables_other_columns_go_with_each_chunk(zoo, documents):
    bodies = pa.array([prose(2, 5), None, "", "Marta"]).dictionary_encode()
    pq.write_table(pa.table({"id": [7, 8, 9, 10], "Body": bodies}), "in.parquet")
    model = zoo("bert", "classify")
    memfit.predict(model, "in.parquet", "out.parquet", chunk=32, text_column="body")
    *rows, last = pq.read_table("out.parquet").to_pylist()
    assert {row["id"] for row in rows} == {7} and (last["id"], last["Body"]) == (10, "Marta")
    assert " ".join(row["Body"] for row in rows).split() == prose(2, 5).split()
    with memfit.load(model) as loaded:
        (expected,) = loaded.predict([rows[1]["Body"]])
    assert rows[1]["classification"][0] == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.parametrize("stop_after", [1, 2, 3, 5])
@pytest.mark.slow_but("3")
def test_a_stopped_job_resumes_inside_a_document(zoo, documents, monkeypatch, stop_after):
    Path("docs/b/bad.md").write_bytes(b"\xff\xff\xff")
    Path("docs/b/longer.md").write_text(prose(3, 400))
    options = {"chunk": 32, "stride": 5, "skip_bad_rows": True, "threads": 1}
    whole = memfit.predict(zoo(), "docs", "whole.jsonl", **options)
    waves, checkpoint = iter(range(stop_after - 1)), _Prediction.checkpoint

    def stop(job):
        checkpoint(job)
        if next(waves, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(life_cycle, "CHECKPOINT_SECONDS", 0)
        patch.setattr(_Prediction, "checkpoint", stop)
        memfit.predict(zoo(), "docs", "out.jsonl", **options)
    resumed = memfit.predict(zoo(), "docs", "out.jsonl", **options)
    assert 0 < resumed.plan["resumed_rows"] < resumed.rows == whole.rows
    assert (resumed.tokens, resumed.notes[1:], resumed.counts["rejected"]) == (whole.tokens, whole.notes, 1)
    assert_same("out.jsonl", "whole.jsonl")


def assert_same(one, other):
    rows, expected = read_jsonl(one), read_jsonl(other)
    vectors = [[row.pop("embedding") for row in each] for each in (rows, expected)]
    assert rows == expected
    np.testing.assert_allclose(*vectors, atol=1e-5)


@pytest.mark.slow
def test_the_smallest_budget_holds_and_gives_the_same_rows(zoo, documents):
    Path("docs/huge.md").write_text("😀\0" + prose(4, 9_000) + " " * 500_000 + "x" * 300_000)
    arguments = [zoo(), "docs", "--chunk", 64, "-o", "tight.jsonl"]
    tight = predict(*arguments, "--budget", smallest_budget(*arguments))
    assert tight.status == 0 and tight.peak_bytes <= tight.receipt["budget_bytes"]
    memfit.predict(zoo(), "docs", "ample.jsonl", chunk=64)
    assert_same("tight.jsonl", "ample.jsonl")


def test_a_moved_document_is_a_changed_input(zoo, documents):
    memfit.predict(zoo(), "docs", "out.jsonl", chunk=64)
    Path("docs").rename("moved")
    assert "resumed_rows" in memfit.predict(zoo(), "moved", "out.jsonl", chunk=64).plan
    Path("moved/b").rename("moved/bb")
    with pytest.raises(memfit.InputError, match="documents' paths changed"):
        memfit.predict(zoo(), "moved", "out.jsonl", chunk=64)


def test_a_line_carries_its_file_and_number(zoo, documents):
    Path("in.txt").write_text("Marta\n\nleft\n")
    memfit.predict(zoo(), "in.txt", "out.jsonl", source_columns=True)
    found = [(row["text"], row["file"], row["line"]) for row in read_jsonl("out.jsonl")]
    assert found == [("Marta", "in.txt", 1), ("left", "in.txt", 3)]


def test_a_dry_run_counts_chunks_and_cut_documents_are_named(zoo, documents):
    planned = memfit.predict(zoo(), "docs", "out.jsonl", chunk=32, dry_run=True).plan
    assert planned["estimated_rows"] == memfit.predict(zoo(), "docs", "out.jsonl", chunk=32).rows
    assert "--chunk" in json.dumps(memfit.predict(zoo(), "docs", "cut.jsonl").notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 100_000}, "give at most"),
        ({"chunk": 64, "max_length": 32}, "add --max-length 64"),
        ({"chunk": 32, "stride": 30}, "give from 0 to 26"),
        ({"stride": 4}, "--stride does not apply"),
        ({"chunk": 32, "task": "ner"}, "any length already"),
        ({"chunk": 32}, "named 'start', and --chunk adds one"),
        ({"source_columns": True}, "named 'line', and --source-columns adds one"),
        ({"chunk": 32, "output_column": "end"}, "--output-column end"),
    ],
)
def test_what_cannot_be_done_is_refused(zoo, documents, options, message):
    write_jsonl("in.jsonl", [{"text": "Marta", "start": 1, "line": 2}])
    with pytest.raises(memfit.InputError, match=message):
        memfit.predict(zoo("bert", options.get("task", "embed")), "in.jsonl", "out.jsonl", **options)
