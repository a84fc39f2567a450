import gc
import json
import os
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from tables.test_read_support import NER, QA, TEXT, read, texts, write

import memfit
from memfit.errors import InputError
from memfit.tables.fields import python_rows
from memfit.tables.open import open_source
from memfit.tables.rows import InputColumn, ReadOptions, Row


@contextmanager
def pipe(content: bytes, then: threading.Event | None = None):
    """The path of a pipe that gives `content`, and ends once `then` is set."""
    out, into = os.pipe()

    def feed() -> None:
        with open(into, "wb") as file:
            file.write(content)
            file.flush()
            if then:
                then.wait(10)

    thread = threading.Thread(target=feed, daemon=True)
    thread.start()
    yield f"/dev/fd/{out}"
    thread.join()
    os.close(out)


def test_globs_are_sorted_and_a_literal_name_wins(tmp_path):
    for name in ["b.txt", "a.txt", "[a].txt"]:
        write(tmp_path, name, name)
    assert texts(f"{tmp_path}/?.txt", f"{tmp_path}/[a].txt") == ["a.txt", "b.txt", "[a].txt"]
    with pytest.raises(InputError, match="no file matches"):
        read(f"{tmp_path}/*.csv")
    with pytest.raises(InputError, match="does not exist"):
        read(tmp_path / "c.txt")


def test_unknown_formats(tmp_path):
    path = write(tmp_path, "a.dat", "some words\n")
    with pytest.raises(InputError, match="--input-format"):
        read(path)
    with pytest.raises(InputError, match="--input-format xml is not known"):
        read(path, input_format="xml")
    assert texts(path, input_format="txt") == ["some words"]


def test_limit_shard_and_skip_count_bad_rows(tmp_path):
    first = write(tmp_path, "a.csv", "id,text\n0,0\n1\n2,2\n")
    second = write(tmp_path, "b.txt", "\n".join("3456789"))
    everything = ["0", 3, *"23456789"]
    for limit in (None, 0, 2, 7):
        for index in range(3):
            options = {"limit": limit, "shard": (index, 3), "skip_bad_rows": True}
            share = everything[:limit][index::3]
            assert texts(first, second, **options) == share
            assert texts(first, second, skip=1, **options) == share[1:]
            assert open_source([first, second], ReadOptions(TEXT, **options)).scan(False).rows == len(share)


def test_the_scan_stops_at_a_bad_row_but_not_past_the_limit(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n')
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: .*--skip-bad-rows"):
        open_source([path], ReadOptions(TEXT)).scan(False)
    assert open_source([path], ReadOptions(TEXT, limit=1)).scan(False).rows == 1


def test_the_scan_fails_when_most_rows_are_bad_and_names_the_commonest_cause(tmp_path):
    bad = ["1," + "a" * 5000, "1,a,b", "1,a,b,c", "1,a,b,c,d"]
    options = ReadOptions(TEXT, max_row_bytes=4096, skip_bad_rows=True)
    half = write(tmp_path, "half.csv", "\n".join(["id,text", *["1,good"] * 4, *bad]))
    assert open_source([half], options).scan(False).rows == 8
    most = write(tmp_path, "most.csv", "\n".join(["id,text", *["1,good"] * 3, *bad]))
    with pytest.raises(InputError, match=r"4 of 7 rows are bad.*\(3 of them\).*most\.csv, line 6: .*cells"):
        open_source([most], options).scan(False)


def test_a_job_on_a_stream_of_mostly_bad_rows_leaves_no_output(tmp_path, zoo):
    content = b'{"text": "a"}\n{"text": ["b"]}\n{"text": ["c"]}\n'
    with pipe(content) as path, pytest.raises(InputError, match=r"2 of 3 rows are bad.*line 2: .*a list"):
        memfit.predict(zoo(), path, tmp_path / "out.jsonl", skip_bad_rows=True, quiet=True)
    assert os.listdir(tmp_path) == []


def test_the_scan_unions_columns_over_files_and_shards(tmp_path):
    paths = [
        write(tmp_path, "a.jsonl", '{"text": "a", "id": 1, "n": 1}\n{"text": "b", "n": 0.5}\n'),
        write(tmp_path, "b.csv", "id,text,x\n007,c,\n"),
    ]
    columns = open_source(paths, ReadOptions(TEXT, shard=(0, 2))).scan(True).columns
    found = [(name, kind.name) for name, kind in columns.items()]
    assert found == [("text", "string"), ("id", "string"), ("n", "float"), ("x", "string")]
    assert list(open_source(paths, ReadOptions(TEXT, ("x", "n"))).scan(True).columns) == ["x", "n"]
    with pytest.raises(InputError, match=r"--keep-columns names 'y'.*'id', 'text', 'x'"):
        open_source(paths[1:], ReadOptions(TEXT, ("y",)))


@pytest.mark.parametrize(
    "content",
    [
        "a\nb, c\n",
        "text\na\nb, c\n",
        'id,text\n1,a\n2,"b, c"\n',
        '{"text":"a"}\n{"text":"b, c"}\n',
        '["a","b, c"]',
    ],
)
def test_a_stream_is_sniffed(content):
    with pipe(content.encode()) as path:
        assert texts(path) == ["a", "b, c"]


def test_a_piped_table_without_the_column_is_not_read_as_text():
    with pipe(b"id,review\n1,a\n2,b\n") as path, pytest.raises(InputError, match="no column 'text'"):
        read(path)


def test_standard_input(tmp_path, monkeypatch):
    with write(tmp_path, "a", "a\nb\n").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert texts("-") == ["a", "b"]


def test_a_stream_yields_rows_as_they_arrive():
    done = threading.Event()
    with pipe(b'{"text": "a"}\n', then=done) as path:
        source = open_source([path], ReadOptions(TEXT))
        assert (source.scan(False).rows, source.identity(), source.estimate_rows()) == (None, None, None)
        rows = source.read()
        assert next(rows).fields == {"text": "a"}
        done.set()
        assert list(rows) == []
        source.close()


def test_a_json_stream_is_spooled_to_learn_its_columns(tmp_path):
    with pipe(b'{"text": "a"}\n' * 30_000 + b'{"text": "b", "late": 1}\n') as path:
        source = open_source([path], ReadOptions(TEXT), tmp_path)
        scan = source.scan(need_columns=True)
        assert (scan.rows, list(scan.columns)) == (30_001, ["text", "late"])
        assert sum(1 for _ in source.read()) == 30_001
        assert (source.identity(), os.listdir(tmp_path)) == (None, [])
        source.close()


def test_identity_follows_the_content(tmp_path):
    def identity(content: str) -> str:
        return json.dumps(open_source([write(tmp_path, "a.txt", content)], ReadOptions(TEXT)).identity())

    assert identity("a\nb\n") == identity("a\nb\n") != identity("a\nc\n")


def test_a_file_that_changes_while_it_is_read_is_noticed(tmp_path):
    path = write(tmp_path, "a.txt", "a\nb\n")
    rows = open_source([path], ReadOptions(TEXT)).read()
    next(rows)
    path.write_text("a\nb\nc\n")
    with pytest.raises(InputError, match="changed while it was being read"):
        list(rows)


def test_estimate_rows(tmp_path):
    path = write(tmp_path, "a.txt", ("a" * 99 + "\n") * 40_000)
    estimate = open_source([path, path], ReadOptions(TEXT, shard=(0, 2))).estimate_rows()
    assert estimate == pytest.approx(40_000, rel=0.05)


def test_many_files_are_not_held_open(tmp_path):
    for number in range(200):
        write(tmp_path, f"{number:03}.csv", f"text\n{number}\n")
    before = len(os.listdir("/dev/fd"))
    rows = open_source([f"{tmp_path}/*"], ReadOptions(TEXT)).read()
    assert [next(rows).fields["text"] for _ in range(150)] == [str(number) for number in range(150)]
    assert len(os.listdir("/dev/fd")) <= before + 1


ROWS = {
    "a.txt": ("", "{}\n"),
    "a.csv": ("id,text,more\n", "12,{},some more\n"),
    "a.jsonl": ("", '{{"id": 1200, "text": "{}", "more": {{"a": [1.10, "bc"]}}}}\n'),
    "a.conll": ("", "{}\tB-X\nwords\tO\nmore\tO\n\n"),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("text", ["ab", "a" * 300, "é" * 300, "a" * 300 + "😀"], ids=range(4))
def test_held_bytes_is_an_upper_bound_and_a_close_one(name, text, tmp_path):
    header, row = ROWS[name]
    source = open_source([write(tmp_path, name, header + row.format(text) * 1000)], ReadOptions(NER))
    gc.collect()
    tracemalloc.start()
    rows = [row for row in source.read() if isinstance(row, Row)]
    traced = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert traced <= sum(row.held_bytes for row in rows) <= 1.5 * traced


def test_python_rows():
    def fields(rows, wanted=TEXT):
        return [row.fields for row in python_rows(rows, ReadOptions(wanted, max_row_bytes=100))]

    rows = ["a", None, float("nan"), {"Text": "b"}, np.str_("c"), 7, "\0\ud800"]
    assert [row["text"] for row in fields(rows)] == ["a", None, None, "b", "c", "7", "\ufffd\ufffd"]
    assert (
        fields([("q", "c"), {"context": "c", "question": "q"}], QA) == [{"question": "q", "context": "c"}] * 2
    )
    assert fields(["a b", np.array(["a", "b"])], NER) == [{"text": "a b"}, {"tokens": ["a", "b"]}]
    for bad, message in [
        (["a"], "is a list"),
        ({"body": "a"}, "no column 'text'"),
        ("é" * 51, "over the limit"),
    ]:
        with pytest.raises(InputError, match=f"row 2.*{message}"):
            fields(["a", bad])
    with pytest.raises(InputError, match=r"row 1: a row must be \(question, context\)"):
        fields(["a"], QA)
    with pytest.raises(InputError, match="not one str"):
        fields("abc")


def test_python_rows_is_lazy():
    rows = iter(["a", "b"])
    next(python_rows(rows, ReadOptions(TEXT)))
    assert list(rows) == ["b"]


def test_the_scan_finds_the_largest_row_of_any_shard_and_a_stream_may_have_any(tmp_path):
    path = write(tmp_path, "a.txt", "a\n" + "b" * 300_000 + "\nc\n")
    assert 300_000 <= open_source([path], ReadOptions(TEXT, shard=(0, 2))).scan(False).largest_row_bytes < 1e6
    assert open_source([path], ReadOptions(TEXT, limit=1)).scan(False).largest_row_bytes < 1000
    options = ReadOptions(TEXT, max_row_bytes=9000, skip_bad_rows=True)
    assert open_source([path], options).scan(False).largest_row_bytes == 9000
    with pipe(b"a\n") as stream:
        assert open_source([stream], options).scan(False).largest_row_bytes == 9000


@pytest.mark.parametrize("name", ROWS)
def test_a_row_that_the_scan_has_no_room_for_is_no_error(name, tmp_path):
    header, row = ROWS[name]
    path = write(tmp_path, name, header + row.format("a") + row.format("a" * (5 << 20)))
    source = open_source([path], ReadOptions(NER, max_row_bytes=16 << 20))
    assert source.scan(True, room_bytes=30 << 20).largest_row_bytes == 16 << 20
    assert 5 << 20 <= source.scan(True, room_bytes=80 << 20).largest_row_bytes < 6 << 20
    with pytest.raises(InputError, match="--max-row-bytes"):
        open_source([path], ReadOptions(NER)).scan(True, room_bytes=50 << 20)


@pytest.mark.parametrize(
    ("name", "content", "role"),
    [
        ("a.txt", "a\nBIG\nb\n", "text"),
        ("a.csv", "text,id\na,1\nBIG\nb,2\n", "text"),
        ("a.jsonl", '{"text": "a"}\nBIG\n{"text": "b"}\n', "text"),
        ("a.json", '{"data": [{"paragraphs": [{"context": "BIG", "qas": []}]}]}', "question"),
    ],
)
def test_a_large_record_that_gives_no_row_is_planned_for(tmp_path, name, content, role):
    path = write(tmp_path, name, content.replace("BIG", " " * (1 << 20)))
    source = open_source([path], ReadOptions(((InputColumn(role, role, "--flag"),),)))
    assert source.scan(False).largest_row_bytes >= 1 << 20


def test_a_scan_holds_no_row_that_the_budget_has_no_room_for(tmp_path):
    source = open_source([write(tmp_path, "a.txt", "a" * (1 << 20))], ReadOptions(TEXT))
    assert source.scan(False, room_bytes=5 << 20).largest_row_bytes == 4 << 20
    assert source.scan(False, room_bytes=12 << 20).largest_row_bytes == 1 << 20


@pytest.mark.parametrize("room_bytes", [-1, 50 << 20])
def test_a_scan_reads_nothing_if_the_buffers_do_not_fit(tmp_path, room_bytes):
    source = open_source([write(tmp_path, "a.jsonl", '{"text": "a"}\n{broken')], ReadOptions(TEXT))
    source.buffer_bytes = 300 << 20  # as for a large page of Parquet
    scan = source.scan(False, room_bytes)
    assert (scan.rows, scan.largest_row_bytes) == (None, 4 << 20)
