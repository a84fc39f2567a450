import csv
import io
import random

import pytest
from tables.test_read_support import NER, QA, TEXT, cells, read, texts, write

from memfit.errors import InputError
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from memfit.tables.streams import CHUNK_BYTES

CLEAN = [{"id": "007", "text": "Café, bitte"}, {"id": "NaN", "text": "null"}]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n007,"Café, bitte"\nNaN,null',
        'id,text\r007,"Café, bitte"\rNaN,null\r',
        'id,text\r\r\n007,"Café, bitte"\r\r\nNaN,null\r\r\n',
        "id;text\r\n007;Café, bitte\r\n;\r\n\r\nNaN;null\r\n;;;\r\n",
        "id\ttext\n007\tCafé, bitte\nNaN\tnull\n",
        "id|text\n007|Café, bitte\nNaN|null\n",
        "\ufeffsep=;\nid;text\n007;Café, bitte\nNaN;null\n",
        'Reviews, March\nExported:,2024\n\nid,text\n007,"Café, bitte"\nNaN,null\n',
        "Reviews;\nid;text\n007;Café, bitte\nNaN;null\n",
        '# made by, a tool\nid,text\n007,"Café, bitte"\nNaN,null\n',
        'id,text,,\n007,"Café, bitte",,\nNaN,null\n',
        'id,text\n007,"Café, bitte",\nNaN,null,,,\n',
        'id, text\n007, "Café, bitte"\nNaN, null\n',
        '"id","text"\n"007","Café, bitte" \n"NaN","null"\n',
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert cells(write(tmp_path, "a.csv", content)) == CLEAN


@pytest.mark.parametrize("seed", range(24))
def test_round_trip_through_the_csv_module(seed, tmp_path):
    rng = random.Random(seed)
    delimiter = ",;\t|"[seed % 4]
    bits = ['"', '""', ",", ";", "\t", "|", "\n", "\r\n", "\r", " ", "a", "é", "😀", "\\", "\u2028", "#"]

    def cell() -> str:
        return "".join(rng.choices(bits, k=rng.choice([0, 1, 2, 5, 40, 40, 20_000 * (rng.random() < 0.03)])))

    names = [["text"], ["id", "text"], ["text", "a", "b"]][seed % 3]
    rows = [{name: cell() for name in names} | {"text": f"{cell()}x{cell()}"} for _ in range(300)]
    out = io.StringIO()
    writer = csv.DictWriter(out, names, delimiter=delimiter, quoting=seed // 12 * csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    path = write(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", out.getvalue())
    assert cells(path) == rows


def test_a_huge_cell_needs_no_change_to_the_csv_module(tmp_path):
    before = csv.field_size_limit()
    assert texts(write(tmp_path, "a.csv", f'id,text\n1,"{"a," * 200_000}"\n')) == ["a," * 200_000]
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("escape", [None, "\\"])
def test_a_long_row_may_be_cut_anywhere(escape, tmp_path):
    tail = '""é\\\\","",a\\\\"b,"x" ,"\r\n,"' if not escape else '\\"é\\\\","",a\\\\b,"x" ,"\r\n,"'
    lengths = range(CHUNK_BYTES - 36, CHUNK_BYTES + 2)
    path = write(tmp_path, "a.csv", "text,a,b,c,d\r\n" + "".join(f'"{"a" * n}{tail}\r\n' for n in lengths))
    rest = ['"é\\', "", "a\\\\b"] if escape else ['"é\\\\', "", 'a\\\\"b']
    rows = read(path, escape_char=escape or "")
    assert [row.line for row in rows] == list(range(2, 2 * len(lengths) + 2, 2))
    assert [list(row.cells.values()) for row in rows] == [
        ["a" * n + rest[0], *rest[1:], "x", "\r\n,"] for n in lengths
    ]


def test_loose_names(tmp_path):
    assert cells(write(tmp_path, "a.csv", "id,Text \n1,a\n")) == [{"id": "1", "Text ": "a"}]
    assert texts(write(tmp_path, "a.csv", "Text,text\na,b\n")) == ["b"]
    with pytest.raises(InputError, match=r"'Text', 'TEXT' could each be 'text'.*--text-column"):
        read(write(tmp_path, "a.csv", "Text,TEXT\na,b\n"))


def test_repeated_and_empty_names(tmp_path):
    path = write(tmp_path, "a.csv", ",a,text,a,\n0,1,2,3,4\n")
    assert cells(path) == [{"column_1": "0", "a": "1", "text": "2", "a_4": "3", "column_5": "4"}]
    with pytest.raises(InputError, match="two columns are named 'text'"):
        read(write(tmp_path, "a.csv", "text,text\na,b\n"))


def test_a_missing_column_is_refused_on_opening(tmp_path):
    path = write(tmp_path, "a.csv", "question;review\n1;a, b\n")
    with pytest.raises(InputError, match=r"no column 'text'.*'question', 'review'.*--text-column"):
        open_source([path], ReadOptions(TEXT))
    with pytest.raises(InputError, match=r"no column 'context'.*--context-column"):
        open_source([path], ReadOptions(QA))


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(InputError, match="its columns are 'body', 'type'"):
        read(write(tmp_path, "a.csv", "body,type\nhello,image\nhi,text\nbye,text\n"))


def test_an_empty_cell_is_a_null_text(tmp_path):
    (row,) = read(write(tmp_path, "a.csv", "id,text\n1,\n"))
    assert (row.fields, row.cells) == ({"text": None}, {"id": "1", "text": ""})
    assert texts(write(tmp_path, "a.csv", 'text\na\n""\nb\n')) == ["a", None, "b"]


def test_one_column_keeps_its_commas(tmp_path):
    path = write(tmp_path, "a.csv", 'text\nWell, well; yes\n"a, ""b"""\n"Hi," he said\n"two\nlines"\n')
    assert texts(path) == ["Well, well; yes", 'a, "b"', '"Hi," he said', "two\nlines"]


@pytest.mark.parametrize("clean_rows", [0, 20_000])
@pytest.mark.parametrize(
    "stray",
    [
        ['"never closed', "b", "c"],
        ['"opens', "b", 'a disk of 5"'],
        ['"Hi" he said', 'a 5" disk', '"'],
        ['"opens', *["more than the limit"] * 2000],
    ],
)
def test_tsv_with_stray_quotes(stray, clean_rows, tmp_path):
    rows = ["abc"] * clean_rows + stray
    for layout in ("{}\t1\n", "1\t{}\n"):
        path = write(tmp_path, "a.tsv", "".join(layout.format(row) for row in ["text", *rows]))
        assert texts(path, max_row_bytes=20_000) == rows


@pytest.mark.parametrize(
    ("rows", "message", "kept"),
    [
        ('1,"open\n2,b\n3,c\n', "line 2: a quote opens here", [2, "b", "c"]),
        ('1,"open\n2,b\n3,"c"\n4,d\n', "line 2: a quote opens here", [2, "b", "c", "d"]),
        ('1,"a "b" c"\n2,b\n', "line 2: text follows a closing quote", [2, "b"]),
        ('1,"a\nb"\n2,b,c\n3,d\n', "line 4: it has more cells", ["a\nb", 4, "d"]),
        ("1,a\nb\n2,c\n", "line 3: it has 1 of the header's 2 cells", ["a", 3, "c"]),
    ],
)
def test_broken_rows(rows, message, kept, tmp_path):
    path = write(tmp_path, "a.csv", "id,text\n" + rows)
    with pytest.raises(InputError, match=message):
        read(path)
    assert texts(path, skip_bad_rows=True) == kept


def test_reading_resumes_after_a_long_cell_of_many_lines(tmp_path):
    path = write(tmp_path, "a.csv", 'id,text\n1,"' + '9,""x\n' * 9000 + '"\n2,b\n')
    bad, row = read(path, max_row_bytes=1000, skip_bad_rows=True)
    assert (bad.line, row.line, row.fields) == (2, 9003, {"text": "b"})


def test_a_quote_left_open_past_the_limit_ends_even_a_job_that_skips(tmp_path):
    path = write(tmp_path, "a.csv", 'id,text\n1,"open\n' + "2,b\n" * 9000)
    with pytest.raises(InputError, match="line 2: a quote opens here"):
        read(path, max_row_bytes=1000, skip_bad_rows=True)


def test_tokens_as_a_json_list(tmp_path):
    path = write(tmp_path, "a.csv", 'id,tokens\n1,"[""New"", ""York"", 1.10]"\n2,"[a b"\n')
    row, bad = read(path, wanted=NER, skip_bad_rows=True)
    assert row.fields == {"tokens": ["New", "York", "1.10"]}
    assert "list of words" in bad.reason


def test_no_rows(tmp_path):
    assert read(write(tmp_path, "a.csv", "")) == read(write(tmp_path, "b.csv", "id,text")) == []
