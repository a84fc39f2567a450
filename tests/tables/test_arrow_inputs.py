"""Arrow inputs: their containers, their large and bad rows, and damaged files."""

import gc
import random
import tracemalloc
from datetime import datetime

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memfit
from memfit.errors import InputError
from memfit.tables.formats.arrow import open_arrow
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tables.table import Selection

LIMIT = ReadOptions(()).max_row_bytes
TEXTS = [f"text number {number}, é" for number in range(3000)]
TABLE = pa.table({"id": range(len(TEXTS)), "text": TEXTS})


def opened(source, format=None, cells=None, **options):
    if format is None:
        format = "object" if not hasattr(source, "suffix") else source.suffix[1:]
    table = open_arrow(source, format, ReadOptions((), **options))
    table.select(Selection({"text": "text"}, tuple(table.columns) if cells is None else cells))
    return table


def texts(table, start=0):
    return [row.fields["text"] for row in table.rows(LIMIT, start)]


def save(table, path, rows=700, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows, **options)
    else:
        with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=rows)
    return path


@pytest.fixture(params=["parquet", "arrow"])
def path(request, tmp_path):
    return tmp_path / f"in.{request.param}"


@pytest.mark.parametrize("start", [0, 1, 699, 700, 2999, 3000])
def test_reading_from_a_row(path, start):
    table = opened(save(TABLE, path), cells=("id",))
    assert table.row_count == 3000
    rows = [(row.line, row.cells, row.fields) for row in table.rows(LIMIT, start)]
    assert rows == [(n + 1, {"id": n}, {"text": TEXTS[n]}) for n in range(start, 3000)]


def test_no_rows(path):
    assert texts(opened(save(TABLE.slice(0, 0), path))) == []


@pytest.mark.parametrize(
    "type", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_text_of_any_type_is_a_plain_str(path, type):
    for values in (TEXTS, ["few", None, "values"]):
        found = texts(opened(save(pa.table({"text": pa.array(values).cast(type)}), path)))
        assert found == values
        assert found[0].__class__ is str


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none"},
        {"compression": "lz4"},
        {"compression": "gzip", "data_page_version": "2.0", "write_page_checksum": True},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_parquet_encodings(tmp_path, options):
    assert texts(opened(save(TABLE, tmp_path / "in.parquet", data_page_size=500, **options))) == TEXTS


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_along_a_stream(tmp_path, deltas):
    chunks = [pa.array(values).dictionary_encode() for values in (["a", "b"], ["a", "b", "c"], ["z", "a"])]
    path = save(
        pa.table({"text": pa.chunked_array(chunks)}), tmp_path / "in.arrow", emit_dictionary_deltas=deltas
    )
    assert texts(opened(path)) == list("ababcza")


def test_a_dictionary_inside_another_and_after_one_that_is_not_read(tmp_path):
    unread, inner, text = (pa.array([value]).dictionary_encode() for value in "abc")
    outer = pa.DictionaryArray.from_arrays([0], pa.ListArray.from_arrays([0, 1], inner))
    path = save(pa.table({"unread": unread, "outer": outer, "text": text}), tmp_path / "in.arrow")
    (row,) = opened(path, cells=("outer",)).rows(LIMIT)
    assert (row.fields, row.cells) == ({"text": "c"}, {"outer": ["b"]})


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_a_large_compressed_batch(tmp_path, codec):
    values = [f"{number} " * (number % 900) for number in range(4000)]
    words = [["w"] * (100_000 if number == 50 else 200) for number in range(4000)]
    table = opened(
        save(pa.table({"text": values, "words": words}), tmp_path / "in.arrow", 4000, compression=codec)
    )
    rows = [(row.cells["text"], row.cells["words"]) for row in table.rows(LIMIT) if isinstance(row, Row)]
    assert rows == list(zip(values, words, strict=True))
    assert texts(table, 3990) == values[3990:]


@pytest.mark.parametrize("type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_rows_have_their_sizes_and_oversize_ones_are_bad(path, type):
    values = ["a" * 40, "L" * 90_000, "é" * 50, "X" * 100_100, None]
    table = opened(save(pa.table({"text": pa.array(values).cast(type)}), path))
    a, large, b, bad, null = table.rows(100_000)
    assert (large.size_bytes, bad.size_bytes) == (90_000, 100_100)
    assert all(32 <= row.size_bytes < 64 << 10 for row in (a, b, null))
    assert [row.fields["text"] for row in (a, large, b, null)] == [*values[:3], None]
    assert (bad.line, bad.raw) == (4, "X" * 1000)
    assert "--max-row-bytes" in bad.reason


def test_too_many_values_and_invalid_text_are_bad_rows(path):
    given = pa.table({"text": [b"a", b"b\xff", b"c", b"d"], "words": [[], [], [""] * 4000, ["w"]]})
    a, invalid, many, d = opened(save(given, path)).rows(100_000)
    assert (a.fields, d.cells) == ({"text": "a"}, {"text": "d", "words": ["w"]})
    assert "UTF-8" in invalid.reason
    assert "3,125 values" in many.reason
    assert many.size_bytes > 100_000


def test_parquet_headers_refuse_a_row_without_loading_it(tmp_path):
    given = pa.table({"text": ["a", "x" * (20 << 20), "b"]})
    alone = opened(save(given, tmp_path / "alone.parquet", 1), skip_bad_rows=True)
    assert [type(row) for row in alone.rows(LIMIT)] == [Row, BadRow, Row]
    without = opened(save(given.take([0, 2]), tmp_path / "without.parquet", 1))
    assert alone.buffer_bytes < without.buffer_bytes + (1 << 20)

    together = save(given, tmp_path / "together.parquet")
    with pytest.raises(InputError, match=r"together.parquet, one of rows 1 to 3: .*--max-row-bytes"):
        opened(together)
    skipping = opened(together, skip_bad_rows=True)
    assert [type(row) for row in skipping.rows(LIMIT)] == [Row, BadRow, Row]
    assert "a page of 20 MiB" in skipping.notes[0]


def test_held_bytes_cover_what_rows_keep_alive(path):
    given = pa.table(
        {
            "text": ["😀" + text for text in TEXTS],
            "vector": [[0.5] * 100] * 3000,
            "at": pa.array(range(10**9, 10**9 + 3000), pa.timestamp("ns")),
            "spans": [[{"label": "PER", "start": 1000}] * 3] * 3000,
        }
    )
    table = opened(save(given, path))
    list(table.rows(LIMIT))
    before = pa.system_memory_pool().bytes_allocated()
    tracemalloc.start()
    kept = [row for row in table.rows(LIMIT) if row.line % 10 == 0]
    gc.collect()
    used = tracemalloc.get_traced_memory()[0] + pa.system_memory_pool().bytes_allocated() - before
    tracemalloc.stop()
    assert used <= sum(row.held_bytes for row in kept) <= 2 * used


def test_a_file_cut_short_is_named(path):
    whole = save(TABLE, path).read_bytes()
    for length in (0, 5, 100, len(whole) // 2, len(whole) - 20):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=path.name):
            texts(opened(path))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damage_gives_rows_or_an_input_error(path, compression):
    given = pa.table(
        {"text": TEXTS[:40], "words": [["a", "b"]] * 40, "kind": pa.array(["x"] * 40).dictionary_encode()}
    )
    whole = save(given, path, 25, compression=compression).read_bytes()
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            if "text" in open_arrow(path, path.suffix[1:], ReadOptions(())).columns:
                list(opened(path).rows(LIMIT))
        except InputError as error:
            assert path.name in str(error)


def test_a_datasets_object(tmp_path):
    dataset = datasets.Dataset.from_dict(TABLE.to_pydict())
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    mapped = datasets.load_from_disk(tmp_path / "saved")
    for view in (
        mapped,
        mapped.shuffle(seed=1).select(range(500)),
        mapped.filter(lambda id: id % 7 < 3, input_columns="id"),
        dataset.select([5, 5, 6, 4]).with_format("numpy"),
    ):
        expected = list(view.with_format(None)["text"])
        assert texts(opened(view)) == expected
        assert texts(opened(view), 3) == expected[3:]
    next((tmp_path / "saved").glob("data-00001*")).unlink()
    assert texts(opened(mapped)) == TEXTS
    with pytest.raises(InputError, match="splits train, test"):
        opened(datasets.DatasetDict(train=dataset, test=dataset))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE.to_batches()[0],
        lambda: TABLE.to_reader(max_chunksize=100),
        lambda: pl.from_arrow(TABLE),
        lambda: TABLE.to_pandas().set_index("id"),
        lambda: TABLE.to_pandas().astype(object),
        lambda: TABLE.to_pandas().astype({"text": "category", "id": "Int64"}),
    ],
)
def test_objects(make):
    assert [row.cells for row in opened(make()).rows(LIMIT)] == TABLE.to_pylist()


def test_objects_that_cannot_be_read():
    mixed = pd.DataFrame({"text": ["a", None], "other": ["a", 1]})
    assert texts(opened(mixed, cells=())) == ["a", None]
    with pytest.raises(InputError, match="'other' has values of mixed types"):
        texts(opened(mixed))
    with pytest.raises(InputError, match="not a table"):
        opened(pa.chunked_array([["a"]]))
    with pytest.raises(InputError, match="cannot read a dict"):
        opened({"text": ["a"]})
    with pytest.raises(InputError, match="two columns named 'text'"):
        opened(pa.table([["a"], ["b"]], names=["text", "text"]))


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_timestamps_keep_any_year(tmp_path, zoo, store_schema):
    times = [datetime(9999, 12, 31, 1, 2, 3, 456789), datetime(1, 1, 1), datetime(2024, 2, 29)]
    table, path = pa.table({"text": ["a", "b", "c"], "until": times}), tmp_path / "in.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=store_schema)
    assert "to the microsecond" in opened(path).notes[0]
    assert opened(path, cells=()).notes == []
    memfit.predict(zoo(), path, tmp_path / "out.parquet", quiet=True)
    assert pq.read_table(tmp_path / "out.parquet")["until"].to_pylist() == times


def test_large_categories_are_read_as_pyarrow_reads_them(tmp_path):
    values = pa.array([f"{text} {'x' * 30}" for text in TEXTS] + [None]).dictionary_encode()
    times = pa.array(range(len(values)), pa.timestamp("ms", "Asia/Tokyo"))
    offsets = list(range(len(values) + 1))
    table = pa.table(
        {
            "text": values,
            "list": pa.LargeListArray.from_arrays(offsets, values),
            "fixed": pa.FixedSizeListArray.from_arrays(values, 1),
            "map": pa.MapArray.from_arrays(offsets, ["key"] * len(values), values),
            "struct": pa.StructArray.from_arrays([values, times], ["a", "at"]),
        }
    )
    path = save(table, tmp_path / "in.parquet", rows=2000)
    found = [row.cells for row in opened(path).rows(LIMIT)]
    assert [row["text"] for row in found] == values.to_pylist()
    assert found == [row.cells for row in opened(table).rows(LIMIT)]


def test_small_categories_keep_their_order_beside_large_ones(tmp_path):
    large = pa.array([f"{text} {'x' * 30}" for text in TEXTS]).dictionary_encode()
    small = pa.DictionaryArray.from_arrays([1] * len(large), ["unused", "used"])
    path = save(pa.table({"text": large, "small": small}), tmp_path / "in.parquet", rows=2000)
    assert {tuple(row.cells["small"].levels) for row in opened(path).rows(LIMIT)} == {("unused", "used")}


def test_rows_share_the_categories_of_many_columns(tmp_path):
    columns = [pa.array([f"{column} {row}" for row in range(4)]).dictionary_encode() for column in range(40)]
    table = pa.table([["a"] * 4, *columns], names=["text", *map(str, range(40))])
    rows = list(opened(save(table, tmp_path / "in.parquet", rows=1)).rows(LIMIT))
    assert len({id(row.cells["7"].levels) for row in rows}) == 1


def test_a_column_that_is_not_kept_is_neither_read_nor_planned(tmp_path):
    images = [random.Random(row).randbytes(100_000) for row in range(50)]
    path = save(pa.table({"image": images, "text": TEXTS[:50]}), tmp_path / "in.parquet")
    alone = save(pa.table({"text": TEXTS[:50]}), tmp_path / "alone.parquet")
    with path.open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 1000)  # the images' first page
    table = opened(path, cells=())
    assert texts(table) == TEXTS[:50]
    assert table.buffer_bytes == pytest.approx(opened(alone).buffer_bytes, rel=0.01)
