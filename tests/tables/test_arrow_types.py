"""Every Arrow type, through every container, to every output: against pyarrow's own reading."""

import csv
import datetime as dt
import json
import uuid
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from memfit.errors import InputError
from memfit.tables import kinds
from memfit.tables.formats.arrow import merge_types
from memfit.tables.open import open_source
from memfit.tables.output import open_output
from memfit.tables.rows import InputColumn, ReadOptions, ResultColumn, Row

OPTIONS = ReadOptions(((InputColumn("text", "text", "--text-column"),),))
LONG = "a text that is longer than twelve bytes, é😀"
ID = uuid.UUID(int=0x1234567890ABCDEF1234567890ABCDEF)
LEVELS = pa.array(["low", "mid", "high", "unused"])

# A type, two values, and how JSON spells them.
COLUMNS = {
    "text": (pa.string(), ["hello", ""], None),
    "large": (pa.large_string(), [LONG, "x"], None),
    "view": (pa.string_view(), [LONG, "short"], None),
    "null": (pa.null(), [None, None], None),
    "bool": (pa.bool_(), [True, False], None),
    "int8": (pa.int8(), [-128, 127], None),
    "uint64": (pa.uint64(), [2**64 - 1, 0], None),
    "float16": (pa.float16(), [0.5, -2.0], None),
    "float32": (pa.float32(), [0.1, float("inf")], [0.1, None]),
    "float64": (pa.float64(), [0.1, -1e300], None),
    "decimal": (pa.decimal128(9, 3), [Decimal("-0.05"), Decimal("1.1")], [-0.05, 1.1]),
    "decimal256": (pa.decimal256(60, 0), [Decimal(10**50 + 1), Decimal(0)], [10**50 + 1, 0]),
    "binary": (pa.binary(), [b"\xff\x00", b""], ["/wA=", ""]),
    "binary_view": (pa.binary_view(), [b"\xff" * 15, b"a"], ["/" * 20, "YQ=="]),
    "fixed": (pa.binary(3), [b"abc", b"\0\0\0"], ["YWJj", "AAAA"]),
    "uuid": (pa.uuid(), [ID.bytes, ID.bytes], [str(ID), str(ID)]),
    "date": (pa.date32(), [dt.date(1969, 12, 31), dt.date(2024, 2, 29)], ["1969-12-31", "2024-02-29"]),
    "time": (pa.time64("ns"), [1, 86_399 * 10**9], ["00:00:00.000000001", "23:59:59"]),
    "ns": (
        pa.timestamp("ns"),
        [-1, 10**18 + 1],
        ["1969-12-31T23:59:59.999999999", "2001-09-09T01:46:40.000000001"],
    ),
    "zoned": (
        pa.timestamp("ms", "+05:30"),
        [0, 1500],
        ["1970-01-01T05:30:00+05:30", "1970-01-01T05:30:01.500+05:30"],
    ),
    "duration": (pa.duration("us"), [-1_500_000, 60 * 10**6], ["-PT1.500000S", "PT60S"]),
    "numbers": (pa.list_(pa.float32()), [[0.1, 2.0], []], None),
    "holes": (pa.large_list(pa.int32()), [[1, None], [3]], None),
    "pair": (pa.list_(pa.int16(), 2), [[1, 2], [3, 4]], None),
    "list_view": (pa.list_view(pa.string()), [["a", None], []], None),
    "matrix": (pa.list_(pa.list_(pa.bool_())), [[[True], None, []], [[False, True]]], None),
    "struct": (
        pa.struct([("a.b", pa.int64()), ("when", pa.list_(pa.date32()))]),
        [{"a.b": 1, "when": [0]}, {"a.b": None, "when": None}],
        [{"a.b": 1, "when": ["1970-01-01"]}, {"a.b": None, "when": None}],
    ),
    "map": (
        pa.map_(pa.string(), pa.int8()),
        [[("k", 1)], [("k", 1), ("k", 2)]],
        [{"k": 1}, [["k", 1], ["k", 2]]],
    ),
    "tags": (pa.list_(pa.dictionary(pa.int32(), pa.string())), [["b", "a"], ["b"]], None),
}
REPEATS = 150


def every_type() -> pa.Table:
    arrays = {name: pa.array([*values, None] * REPEATS, type) for name, (type, values, _) in COLUMNS.items()}
    indices = pa.array([2, 0, None] * REPEATS, pa.int8())
    arrays["level"] = pa.DictionaryArray.from_arrays(indices, LEVELS, ordered=True)
    return pa.table(arrays).slice(3)  # so that no offset is zero


def copy(inputs, target, options=OPTIONS):
    source = open_source(inputs, options)
    output = open_output(str(target), ResultColumn("score", "number"))
    try:
        output.start({"job": 1}, source.scan(output.needs_columns).columns, overwrite=False)
        for row in source.read():
            if isinstance(row, Row):
                output.write(row, 0.5)
                if row.line == 100:
                    output.checkpoint({})
        output.finish({})
    finally:
        output.close()
        source.close()
    return target


def save(table, container, folder):
    kind, _, option = container.partition("-")
    if kind == "memory":
        return table
    path = folder / f"in.{'parquet' if kind == 'parquet' else 'arrow'}"
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=200, data_page_version=option, data_page_size=100)
        return path
    new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=option or None)) as writer:
        writer.write_table(table, max_chunksize=301)
    return path


@pytest.mark.parametrize(
    "container", ["memory", "parquet-1.0", "parquet-2.0", "file", "file-lz4", "stream-zstd"]
)
def test_every_type_comes_through(tmp_path, container):
    table = every_type()
    given = save(table, container, tmp_path)

    written = pq.read_table(copy([given], tmp_path / "out.parquet"))
    assert written.column_names == [*table.column_names, "score"]
    for name in table.column_names:
        assert written[name].type == table[name].type, name
        assert written[name].to_pylist() == table[name].to_pylist(), name
    assert written["level"].chunk(0).dictionary == LEVELS

    rows = [json.loads(line) for line in copy([given], tmp_path / "out.jsonl").read_bytes().splitlines()]
    for name, (_, values, spelled) in COLUMNS.items():
        assert [row[name] for row in rows] == [*(spelled or values), None] * (REPEATS - 1), name
    assert [row["level"] for row in rows[:3]] == ["high", "low", None]


def test_csv_spellings(tmp_path):
    with copy([every_type()], tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        first, second, nulls, *_ = csv.DictReader(file)
    assert (first["decimal"], second["decimal"], first["float32"]) == ("-0.050", "1.100", "0.1")
    assert (first["bool"], second["float32"], first["uuid"]) == ("true", "inf", str(ID))
    assert pd.Timestamp(second["ns"]).value == 10**18 + 1
    assert first["duration"] == "'-PT1.500000S"
    assert json.loads(first["struct"]) == {"a.b": 1, "when": ["1970-01-01"]}
    assert set(nulls.values()) == {"", "0.5"}


def test_a_named_time_zone_and_a_far_year(tmp_path):
    times = pa.array([1_720_000_000, 10**12], pa.timestamp("s", "Europe/Paris"))
    lines = (
        copy([pa.table({"text": ["a", "b"], "at": times})], tmp_path / "out.jsonl").read_text().splitlines()
    )
    assert pd.Timestamp(json.loads(lines[0])["at"]).timestamp() == 1_720_000_000
    assert json.loads(lines[1])["at"] == "33658-09-27T01:46:40+00:00"


def test_files_from_polars(tmp_path):
    frame = pl.DataFrame(
        {
            "text": [LONG, None, "b"] * 50,
            "kind": pl.Series(["x", "y", None] * 50, dtype=pl.Enum(["y", "x"])),
            "words": [["a", LONG], [], None] * 50,
            "pair": [{"a": LONG, "b": ["x"]}, None, {"a": None, "b": None}] * 50,
        }
    )
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "b.arrow", compression="zstd")
    frame.write_ipc_stream(tmp_path / "c.arrow")
    for number, given in enumerate([frame, *sorted(tmp_path.iterdir())]):
        assert (
            pl.read_parquet(copy([given], tmp_path / f"{number}.parquet")).drop("score").rows()
            == frame.rows()
        )


def test_a_type_that_cannot_be_read_can_be_left_out(tmp_path):
    union = pa.UnionArray.from_dense(pa.array([0], pa.int8()), pa.array([0], pa.int32()), [pa.array([1])])
    runs = pa.RunEndEncodedArray.from_arrays([1], ["a"])
    given = save(pa.table({"union": union, "runs": runs, "text": ["a"]}), "file", tmp_path)
    with pytest.raises(InputError, match=r"'union'.*--keep-columns"):
        copy([given], tmp_path / "out.jsonl")
    kept = copy([given], tmp_path / "out.jsonl", ReadOptions(OPTIONS.wanted, keep_columns=("text",)))
    assert json.loads(kept.read_text()) == {"text": "a", "score": 0.5}


def test_a_type_that_parquet_lacks_is_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match="Parquet cannot hold the column 'empty'"):
        copy([pa.table({"text": ["a"], "empty": pa.array([{}], pa.struct([]))})], tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("a", "b", "merged"),
    [
        (pa.int8(), pa.int32(), pa.int32()),
        (pa.uint64(), pa.int8(), pa.decimal128(20, 0)),
        (pa.float32(), kinds.INT64, pa.float64()),
        (pa.float64(), pa.int64(), pa.string()),
        (kinds.NULL, pa.date32(), pa.date32()),
        (pa.decimal128(5, 1), pa.decimal128(4, 3), pa.decimal128(7, 3)),
        (pa.large_list(pa.int8()), kinds.kind_of([1]), pa.list_(pa.int64())),
    ],
)
def test_merged_types(a, b, merged):
    assert merge_types(a, b) == merge_types(b, a) == merged


def test_inputs_of_different_types_share_an_output(tmp_path):
    a = pa.table(
        {"text": ["a"], "at": pa.array([1], pa.timestamp("s")), "id": [7], "n": pa.array([0.5], pa.float32())}
    )
    b = pa.table({"text": ["b"], "at": pa.array([1], pa.timestamp("ns")), "id": [dt.date(2020, 1, 2)]})
    (tmp_path / "c.jsonl").write_text('{"text": "c", "id": "007", "n": 3}\n')
    written = pq.read_table(copy([a, b, tmp_path / "c.jsonl"], tmp_path / "out.parquet"))
    assert written["at"].cast(pa.int64()).to_pylist() == [10**9, 1, None]
    assert written["id"].to_pylist() == ["7", "2020-01-02", "007"]
    assert written["n"].to_pylist() == [0.5, None, 3.0]


def test_categories_that_are_not_text_are_written_as_their_values(tmp_path):
    frame = pd.DataFrame(
        {"text": "a", "x": pd.Categorical([0.5, 1.5] * 200), "bin": pd.cut(range(400), [-1, 5, 400])}
    )
    written = pd.read_parquet(copy([frame], tmp_path / "out.parquet"))
    assert written[["x", "bin"]].to_dict() == frame[["x", "bin"]].to_dict()
