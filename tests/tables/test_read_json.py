import json
import random

import pytest
from tables.test_read_support import NER, QA, TEXT, cells, read, texts, write

from memfit.errors import InputError
from memfit.tables.open import open_source
from memfit.tables.output.spelling import as_json
from memfit.tables.rows import ReadOptions
from memfit.tables.streams import CHUNK_BYTES

LAYOUTS = {
    "lines": lambda rows, **how: "".join(json.dumps(row, **how) + "\r\n\n" for row in rows),
    "array": lambda rows, **how: json.dumps(rows, separators=",:", **how),
    "indented array": lambda rows, **how: json.dumps(rows, indent=2, **how),
    "indented objects": lambda rows, **how: "\n".join(json.dumps(row, indent=1, **how) for row in rows),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_round_trip_through_the_json_module(seed, layout, tmp_path):
    rng = random.Random(seed)
    bits = ['"', "\\", "\\ud800", "[", "]", "{", "}", ",", ":", "\n", "é", "😀", "\u2028", "a" * 30]

    def text() -> str:
        return "".join(rng.choices(bits, k=rng.choice([0, 1, 3, 30, 30_000 * (rng.random() < 0.01)])))

    def value(depth: int):
        if depth and rng.random() < 0.5:
            items = [value(depth - 1) for _ in range(rng.randrange(4))]
            return rng.choice([items, {text(): item for item in items}])
        return rng.choice([None, True, rng.randrange(-99, 99), rng.randrange(99) / 4, text()])

    rows = [{"text": text(), "more": value(3)} for _ in range(400)]
    path = write(tmp_path, "a.json", LAYOUTS[layout](rows, ensure_ascii=bool(seed % 2)))
    found = read(path)
    assert [row.cells for row in found] == rows
    assert not any(row.replaced for row in found)


def test_every_byte_of_an_element_may_fall_on_a_chunk_edge(tmp_path):
    rows = [{"text": '\\"]}\\', "n": [1, {}]}, "é\\", None, {"text": "b"}]
    tail = json.dumps(rows, ensure_ascii=False)[1:]
    for shift in range(len(tail) + 2):
        path = write(tmp_path, "a.json", "[" + " " * (CHUNK_BYTES - shift) + tail)
        assert texts(path) == ['\\"]}\\', "é\\", None, "b"]


def test_numbers_keep_their_spelling(tmp_path):
    numbers = f"[1.10,1e400,1E5,1e-07,-0,{'9' * 30},{'9' * 5000},2.5,7]"
    (row,) = read(write(tmp_path, "a.jsonl", f'{{"text": 1.10, "n": {numbers}}}'))
    assert row.fields == {"text": "1.10"}
    assert as_json(row.cells["n"]).decode() == numbers


def test_what_a_text_may_be(tmp_path):
    values = ['""', "null", "NaN", "true", "12", "[1]", '{"a": 1}']
    path = write(tmp_path, "a.jsonl", '{"id": 1}\n' + "".join(f'{{"text": {v}}}\n' for v in values))
    assert texts(path, skip_bad_rows=True) == [None, "", None, None, "true", "12", 7, 8]


def test_lone_surrogates_and_nuls_are_replaced(tmp_path):
    line = r'{"text": "a\ud800b\u0000\ud83d\ude00\uDC00", "x\udfff": ["\ud800"]}'
    (row,) = read(write(tmp_path, "a.jsonl", line))
    assert row.fields == {"text": "a\ufffdb\ufffd😀\ufffd"}
    assert row.cells == {"text": "a\ufffdb\0😀\ufffd", "x\ufffd": ["\ufffd"]}
    assert row.replaced


def test_a_key_that_comes_late_is_found_and_one_that_never_does_is_refused(tmp_path):
    nulls = '{"id": 1, "body": "a"}\n' * 9000
    assert texts(write(tmp_path, "a.jsonl", nulls + '{"Text": "a"}\n'))[-2:] == [None, "a"]
    source = open_source([write(tmp_path, "a.jsonl", nulls)], ReadOptions(TEXT))
    with pytest.raises(InputError, match="no column 'text'; its columns are 'id', 'body'"):
        next(source.read())


def test_one_file_is_read_one_way(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"tokens": ["a"]}\n{"tokens": ["b"], "text": "b"}\n')
    assert [row.fields for row in read(path, wanted=NER)] == [{"text": None}, {"text": "b"}]
    path = write(tmp_path, "a.jsonl", '{"question": "q"}\n{"context": "c"}\n')
    assert read(path, wanted=QA)[1].fields == {"question": None, "context": "c"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b"\n', "line 2: it is not valid JSON"),
        ('[\n{"text": "a"},\n{"text": "b"},\n{"text": "c', "line 4: the JSON ends too soon"),
        ('[{"text": "a"}', "cut short"),
        ('[{"text": "a"} {"text": "b"}]', "a comma"),
        ('[{"text": "a"}] x', "more after the array"),
        ('[{"text": "a"}, 5]', "row 2: the row is a number"),
        ('{"data": [{"text": "a"}]}', "no column 'text'.*inside one object"),
        ('{"text": {"0": "a"}}', 'orient="records"'),
        ("id,text\n1,a\n", "is not JSON"),
        ('{"text": "a", "b": ' + "[" * 300 + "]" * 300 + "}", "nested more than"),
        ('{"text": "a", "b": ' + "[" * 30_000 + "]" * 30_000 + "}", "nested more than"),
        ('{"text": "' + "a" * 70_000 + '\\é"}', "line 1"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, "a.json", content))


def test_an_array_goes_on_after_a_bad_element(tmp_path):
    path = write(tmp_path, "a.json", json.dumps(["a", "]" * 50_000, {"text": "b"}]))
    assert texts(path, max_row_bytes=100, skip_bad_rows=True) == ["a", 2, "b"]


def test_a_rows_size_is_the_smallest_limit_that_admits_it(tmp_path):
    for row in ({"text": "é, " * 30_000}, {"text": "a", "more": [{}] * 9000}, {"text": "a\0" * 9000 + "😀"}):
        for layout in LAYOUTS.values():
            path = write(tmp_path, "a.json", layout([row], ensure_ascii=False))
            size_bytes = read(path)[0].size_bytes
            assert texts(path, max_row_bytes=size_bytes) == texts(path)
            with pytest.raises(InputError, match="raise --max-row-bytes"):
                read(path, max_row_bytes=size_bytes - 1)


def test_kept_columns(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "a", "x": 1}\n{"text": "b", "ID": 2}\n')
    assert cells(path, keep_columns=("id",)) == [{}, {"ID": 2}]
    with pytest.raises(InputError, match="--keep-columns names 'y'"):
        next(open_source([path], ReadOptions(TEXT, keep_columns=("y",))).read())


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ("null 1", "int64"),
        ("1 1.10", "float"),
        ("9007199254740993 1.5", "json"),
        ("null 1 true", "json"),
        ('1 "a"', "string"),
        ("9" * 30, "json"),
        ("1e400", "json"),
        ("{}", "json"),
        ('{"a":1} {} {"b":[null,"c"]}', "struct"),
        (" ".join(f'{{"k{n}":1}}' for n in range(999)), "json"),
        ("[" * 50 + "]" * 50, "list"),
        ('[1] "a"', "json"),
    ],
    ids=lambda value: value[:30],
)
def test_column_kinds(values, name, tmp_path):
    path = write(tmp_path, "a.jsonl", "".join(f'{{"text": "a", "v": {v}}}\n' for v in values.split()))
    kind = open_source([path], ReadOptions(TEXT)).scan(need_columns=True).columns["v"]
    assert kind.name == name
    assert kind.nodes < 20


def test_endless_keys_cannot_be_columns(tmp_path):
    path = write(tmp_path, "a.jsonl", "".join(f'{{"text": "a", "k{n}": 1}}\n' for n in range(3000)))
    source = open_source([path], ReadOptions(TEXT))
    assert source.scan(need_columns=False).rows == 3000
    with pytest.raises(InputError, match="--keep-columns"):
        source.scan(need_columns=True)
