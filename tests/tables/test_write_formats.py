"""What each output holds, as pandas, polars, numpy, csv and json read it."""

import csv
import io
import json
import os
import stat
import sys
from collections.abc import Sequence

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from memfit.errors import InputError
from memfit.job.atomic import write_atomically
from memfit.tables import kinds
from memfit.tables.output import open_output, parquet
from memfit.tables.rows import BadRow, ResultColumn, Row

VECTOR = ResultColumn("embedding", "vector", 3)
SCORE = ResultColumn("score", "number")
ANSWER = ResultColumn("answer", "record", fields=(("text", str), ("start", int), ("score", float)))
ENTITIES = ResultColumn("entities", "records", fields=ANSWER.fields)
RECORD = {"text": 'a "b", é', "start": 3, "score": 0.25}
BAD = BadRow("in.csv", 7, "line", "too few cells", "a,\ud800")
SIZES = pytest.mark.parametrize("held_bytes", [100, 1 << 20], ids=["whole", "in pieces"])


class OnDemand(Sequence):
    def __len__(self):
        return 3000

    def __getitem__(self, span):
        starts = range(3000)[span]
        assert len(starts) < 3000
        return [{**RECORD, "start": start} for start in starts]


def write(target, column, rows, held_bytes=100, **options):
    columns = {}
    for cells, _ in (row for row in rows if row is not BAD):
        for name, value in cells.items():
            columns[name] = kinds.kind_of(value, columns.get(name, kinds.NULL))
    output = open_output(str(target), column, **options)
    try:
        output.start(None, columns if output.needs_columns else {}, overwrite=True)
        for line, row in enumerate(rows, 1):
            if row is BAD:
                output.reject(BAD)
            else:
                output.write(Row("in.csv", line, "line", {}, row[0], held_bytes), row[1])
        output.finish({})
    finally:
        output.close()
    return target


def read_csv(path):
    csv.field_size_limit(1 << 30)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@SIZES
@pytest.mark.parametrize(
    ("column", "result", "expected"),
    [
        (VECTOR, np.array([[0.5, 0], [-1, 0], [2, 0]])[:, 0], [0.5, -1, 2]),
        (SCORE, np.float32(0.75), 0.75),
        (ANSWER, RECORD, RECORD),
        (ENTITIES, (), []),
        (ENTITIES, OnDemand(), [{**RECORD, "start": start} for start in range(3000)]),
    ],
)
def test_every_result_in_every_format(tmp_path, column, result, expected, held_bytes):
    text = 'line one\r\n"two", 😀\0' * 2000
    rows = [({"id": "007", "text": text}, result), BAD, ({"text": None}, None)]
    wanted = [
        {"id": "007", "text": text, column.name: expected},
        {"id": None, "text": None, column.name: None},
    ]

    lines = write(tmp_path / "a.jsonl", column, rows, held_bytes).read_bytes().splitlines()
    assert list(map(json.loads, lines)) == [wanted[0], {"text": None, column.name: None}]
    assert pl.read_parquet(write(tmp_path / "a.parquet", column, rows, held_bytes)).to_dicts() == wanted
    assert pq.read_table(write(f"{tmp_path}/parts/", column, rows, held_bytes)).to_pylist() == wanted
    assert pd.read_parquet(tmp_path / "parts")[column.name].isna().tolist() == [False, True]
    header, first, second = read_csv(write(tmp_path / "a.csv", column, rows, held_bytes))
    assert (header, second) == (["id", "text", column.name], ["", "", ""])
    assert [*first[:2], json.loads(first[2])] == ["007", text, expected]
    for name in ("a.jsonl", "a.parquet", "parts", "a.csv"):
        rejected = json.loads((tmp_path / f"{name}.rejected").read_text())
        assert rejected == {"file": "in.csv", "line": 7, "reason": "too few cells", "raw": "a,\ud800"}


def test_vectors_are_float32_to_the_bit(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((50, 3), np.float32)
    rows = [({"embedding": "no clash"}, vectors[0]), BAD, ({}, None), *(({}, each) for each in vectors[1:])]
    matrix = np.load(write(tmp_path / "a.npy", VECTOR, rows), mmap_mode="r")
    assert np.isnan(matrix[1:3]).all()
    assert np.delete(matrix, [1, 2], axis=0).tobytes() == vectors.tobytes()

    rows = [({}, vector) for vector in vectors]
    spelled = [
        json.loads(line)["embedding"]
        for line in write(tmp_path / "a.jsonl", VECTOR, rows).read_text().split()
    ]
    assert spelled == [[float(str(number)) for number in vector] for vector in vectors]
    assert pq.read_schema(write(tmp_path / "a.parquet", VECTOR, rows)).types == [pa.list_(pa.float32(), 3)]


@SIZES
def test_json_cells_keep_their_spelling(tmp_path, held_bytes):
    cells = {"n": [kinds.SpelledNumber("1.10"), kinds.SpelledNumber("1" * 30)], "odd\ud800": {"s": "é\udc00"}}
    line = write(tmp_path / "a.jsonl", SCORE, [(cells, 1.0)], held_bytes).read_text(encoding="utf-8")
    assert line == f'{{"n":[1.10,{"1" * 30}],"odd\\ud800":{{"s":"é\\udc00"}},"score":1.0}}\n'


def test_text_columns_get_the_scanned_types(tmp_path):
    rows = [({"late": None, "id": number, "x": 1, "any": [1]}, 0.5) for number in range(20_000)]
    last = {"late": [{"a": True}], "id": "A\ud800", "x": kinds.SpelledNumber("1.50"), "any": {"b": None}}
    table = pq.read_table(write(tmp_path / "a.parquet", SCORE, [*rows, (last, None)]))
    assert table.slice(19_999).to_pylist() == [
        {"late": None, "id": "19999", "x": 1.0, "any": "[1]", "score": 0.5},
        {"late": [{"a": True}], "id": "A\ufffd", "x": 1.5, "any": '{"b":null}', "score": None},
    ]


@pytest.mark.parametrize("chunks", [1, 20, 100])
def test_a_file_written_in_segments_is_the_file_written_whole(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 300)
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 100)
    rows = [
        ({"id": n, "half": n / 2, "odd": bool(n % 2), "tags": ["é" * (n % 9)] * (n % 3)}, [RECORD] * (n % 4))
        for n in range(200)
    ]
    whole = write(tmp_path / "whole.parquet", ENTITIES, rows)
    monkeypatch.setattr(parquet, "_SEGMENT_CHUNKS", chunks)
    joined = write(tmp_path / "joined.parquet", ENTITIES, rows)
    assert pq.read_metadata(joined).num_row_groups > 20
    assert pq.read_metadata(joined).row_group(20).equals(pq.read_metadata(whole).row_group(20))
    assert joined.read_bytes() == whole.read_bytes()
    assert pl.read_parquet(joined).to_dicts() == [cells | {"entities": found} for cells, found in rows]


def test_a_folder_has_parts_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 100)
    write(f"{tmp_path}/parts/", SCORE, [({"id": number}, 0.5) for number in range(1000)])
    assert len(os.listdir(tmp_path / "parts")) > 2
    assert pd.read_parquet(tmp_path / "parts")["id"].tolist() == list(range(1000))


@SIZES
def test_csv_defuses_formulas(tmp_path, held_bytes):
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "=" + "1" * 9000]
    plain = ["-5", "+1.5e3", "-1,5", "-.5", "-", "a=b", "a;=1"]
    rows = [({"=name": value}, -0.5) for value in [*formulas, *plain, -7]]
    header, *written = read_csv(write(tmp_path / "a.csv", SCORE, rows, held_bytes))
    assert header == ["'=name", "score"]
    assert written == [[cell, "-0.5"] for cell in [*("'" + each for each in formulas), *plain, "-7"]]
    raw = read_csv(write(tmp_path / "raw.csv", SCORE, rows, held_bytes, raw_csv=True))
    assert [line[0] for line in raw] == ["=name", *formulas, *plain, "-7"]


@SIZES
def test_a_lone_empty_csv_cell_is_still_a_row(tmp_path, held_bytes):
    assert len(pd.read_csv(write(tmp_path / "a.csv", SCORE, [({}, None), ({}, 1.0)], held_bytes))) == 2


def test_no_rows_still_make_valid_files(tmp_path):
    folder = tmp_path / "new" / "folders"
    assert write(folder / "a.jsonl", VECTOR, []).read_bytes() == b""
    assert read_csv(write(folder / "a.csv", VECTOR, [])) == [["embedding"]]
    assert np.load(write(folder / "a.npy", VECTOR, [])).shape == (0, 3)
    for target in (folder / "a.parquet", f"{folder}/parts/"):
        assert pd.read_parquet(write(target, VECTOR, [])).shape == (0, 1)
    assert sorted(os.listdir(folder)) == ["a.csv", "a.jsonl", "a.npy", "a.parquet", "parts"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_clash_of_names_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"'score'.*--output-column"):
        write(tmp_path / name, SCORE, [({"id": 1}, 0.5), ({"score": 1}, 0.5)])
    assert not os.listdir(tmp_path)


def test_names_that_give_no_format(tmp_path):
    with pytest.raises(InputError, match=r"\.jsonl, \.parquet"):
        open_output(str(tmp_path / "a.xlsx"), SCORE)
    with pytest.raises(InputError, match="only embeddings"):
        open_output(str(tmp_path / "a.npy"), SCORE)


def test_stdout(capsys, monkeypatch):
    rows = [({"text": "é"}, 0.5), BAD]
    write("-", SCORE, rows)
    assert capsys.readouterr() == (
        '{"text":"é","score":0.5}\n',
        "memfit: skipped in.csv, line 7: too few cells\n",
    )

    monkeypatch.setattr(sys, "stdout", io.StringIO())
    write("-", SCORE, [({"text": "😀" * 100_000}, 0.5)], held_bytes=1 << 20)
    assert json.loads(sys.stdout.getvalue())["text"] == "😀" * 100_000

    reading, writing = os.pipe()
    os.close(reading)
    with io.TextIOWrapper(io.FileIO(writing, "w")) as pipe, pytest.raises(BrokenPipeError):
        monkeypatch.setattr(sys, "stdout", pipe)
        write("-", SCORE, rows)


def test_write_atomically_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "new" / "receipt.json", tmp_path / "link.json"
    write_atomically(real, b"old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)
    assert link.is_symlink()
    assert os.listdir(real.parent) == ["receipt.json"]
