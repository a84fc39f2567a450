"""Where a table's header is, what separates and escapes its cells, and when to ask."""

import csv
import io
import random
import sys
from types import SimpleNamespace

import pytest
from tables.test_read_support import cells, read, texts, write

from memfit.errors import InputError
from memfit.tables.options import FormatOptions
from memfit.tables.rows import InputColumn


def column(name):
    return ((InputColumn("text", name, "--text-column"),),)


@pytest.fixture
def piped(monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(content.encode())))
        return "-"

    return pipe


@pytest.mark.parametrize("rows", [250, 9000])
def test_unnamed_last_columns_that_fill_late(rows, tmp_path, piped):
    content = "kind,text,,,\n" + "a,plain,,,\n" * rows + "b,salt, pepper, oil,\nc,short\n"
    found = cells(write(tmp_path, "a.csv", content))
    assert [list(row.values()) for row in found] == [
        (row + [""] * 4)[:4] for row in list(csv.reader(content.splitlines()))[1:]
    ]
    assert [row["column_4"] for row in cells(piped(content))] == [row["column_4"] for row in found]


def test_trailing_delimiters_make_no_column_however_long_the_file(tmp_path, piped):
    content = "day,text,\n" + "1,plain,\n" * 9000
    assert cells(write(tmp_path, "a.csv", content))[-1] == {"day": "1", "text": "plain"}
    with pytest.raises(InputError, match="line 9002: it fills a column that has no name"):
        read(piped(content + "1,a,b\n"), wanted=())


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("first", ["3", "5"])
def test_a_table_with_no_header(first, delimiter, tmp_path, piped):
    rows = [[first, "Fine", "It works, mostly"], ["3", "Poor", "It broke"], ["1", "", "Never again"]]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    path = write(tmp_path, "a.csv", file.getvalue())
    with pytest.raises(InputError, match="--column-names"):
        read(path, wanted=column("3"))
    for source in (path, piped(file.getvalue()), write(tmp_path, "a.txt", file.getvalue())):
        found = read(source, column_names=("stars", "title", "text"))
        assert [(row.line, list(row.cells.values())) for row in found] == list(enumerate(rows, 1))
    with pytest.raises(InputError, match="--column-names gives 2 names"):
        read(path, column_names=("stars", "text"))


def test_numbers_as_headings(tmp_path):
    assert texts(write(tmp_path, "a.csv", ",0,1\n0,a,b\n"), wanted=column("1")) == ["b"]  # as pandas writes
    assert texts(write(tmp_path, "a.csv", "id,2023,2024\n1,a,b\n"), wanted=column("2024")) == ["b"]
    path = write(tmp_path, "a.csv", "id,1,2\n7,a,b\n")
    with pytest.raises(InputError, match="a header or a row of data"):
        read(path, wanted=column("2"))
    assert texts(path, wanted=column("2"), column_names=("id", "1", "2")) == ["b"]


@pytest.mark.parametrize(
    "content",
    [
        "1,text,hello\n2,image,cat.png\n3,video,dog.mp4\n",
        "hello,text,5\ncat.png,image,7\nbye,text,3\n",
        "body,type\r\r\nhello,image\r\r\nhi,text\r\r\nbye,video\r\r\n",
        "body,type\nhello,image\n\nhi,text\nbye,video\n",
        "body,type\nhello,\nhi,text\nbye,video\n",
        "#1,image\n#2,text\n#3,video\n",
        "tag,type\n#cats,image\ndogs,text\nowls,video\n",
        "apple\nbanana\ntext\ncherry\n",
        "a,\n" * 20 + "b,text\nc,d\n",
        "id;body\n1;plain\n2;sound,text,video\n3;plain\n4;plain\n",
    ],
)
def test_a_heading_is_not_found_in_the_data(content, tmp_path):
    with pytest.raises(InputError, match="--column-names"):
        read(write(tmp_path, "a.csv", content), skip_bad_rows=True)


@pytest.mark.parametrize(
    "content",
    [
        "Text\nid,text\n1,a\n2,b\n",
        "Text,\n,\nid,text\n1,a\n2,b\n",
        "Reviews, March\nid,text\n1,a\n2,b\n",
        "Reviews\nExported,2024-01-31\n\nid,text\n1,a\n2,b\n",
        "Site,North\n" * 12 + "\nid,text,more\n1,a,\n2,b,\n",
        "# a, b, c\n" * 12 + "id,text\n1,a\n2,b\n",
        "Reviews\ntext\na\nb\n",
        "Reviews\nMarch\n\ntext\na\nb\n",
        '"id","text"\n1,a\n\ufeff"id","text"\nid,text\n2,b\n',
    ],
)
def test_titles_and_repeated_headers_are_not_rows(content, tmp_path):
    assert texts(write(tmp_path, "a.csv", content)) == ["a", "b"]


def test_a_gap_among_numbers_is_not_a_header(tmp_path):
    assert len(read(write(tmp_path, "a.csv", "1,2\n3,4\nn/a,none\n5,6\n7,8\n"), wanted=())) == 4


def test_the_delimiter_is_found_by_rule_or_asked_for(tmp_path):
    path = write(tmp_path, "a.csv", "day;heat, in C\n2024-01-01;1,5\n2024-01-02;2,5\n")
    assert cells(path, wanted=())[0] == {"day": "2024-01-01", "heat, in C": "1,5"}
    path = write(tmp_path, "a.csv", "a;b,c\nd;e,f\n")
    with pytest.raises(InputError, match=r"',' or by ';'.*--delimiter"):
        read(path, column_names=("id", "text"))
    assert texts(path, column_names=("id", "text"), delimiter=";") == ["b,c", "e,f"]
    assert texts(write(tmp_path, "a.txt", 'text id\n"a b" 1\nc 2\n'), delimiter=" ") == [
        "a b",
        "c",
    ]


def test_a_table_is_not_read_as_lines_of_text(tmp_path, piped):
    assert texts(write(tmp_path, "a.txt", "id\tText\r\n1\ta\r\n".encode("utf-16"))) == ["a"]
    assert texts(piped("id,text\n1,a,\n2,b,\n")) == ["a", "b"]
    for lines in (["text", "more"], ["Sound, text, video", "One, two, three"]):
        assert texts(write(tmp_path, "a.txt", "\n".join(lines))) == lines


def as_spark_writes(cell, delimiter):
    if not any(mark in cell for mark in f'"\n{delimiter}'):
        return cell
    return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"'


@pytest.mark.parametrize("names", [["text"], ["more", "text"]])
@pytest.mark.parametrize(("ending", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_quotes_escaped_by_a_backslash(ending, delimiter, names, tmp_path):
    def saved(rows):
        lines = (delimiter.join(as_spark_writes(cell, delimiter) for cell in row) for row in [names, *rows])
        return write(tmp_path, f"a.{ending}", "\n".join(lines) + "\n")

    for text in ['He said "hi"', '5"', '"', 'a",b', 'a"\nb']:
        with pytest.raises(InputError, match=r"line 2: .*--escape-char"):
            read(saved([[*names[:-1], text], ["b"] * len(names)]), skip_bad_rows=True)
    chance = random.Random(0)
    bits = ['"', "\\", ",", "\t", "\n", "é"]
    sizes = [1, 2, 5] * 40 + [30_000]
    rows = [["x" + "".join(chance.choices(bits, k=size)) for _ in names] for size in sizes]
    assert [list(row.values()) for row in cells(saved(rows), escape_char="\\")] == rows


def test_backslashes_that_escape_nothing(tmp_path):
    path = write(tmp_path, "a.csv", 'text,more\n"C:\\a, b\\","c\nd"\n"say \\""hi\\""",e\nf,"D:\\"\n"g",h\n')
    assert texts(path) == ["C:\\a, b\\", 'say \\"hi\\"', "f", "g"]
    path = write(tmp_path, "a.tsv", 'id\ttext\n1\t"a \\"b\\" c"\n')
    assert texts(path, escape_char="") == ['"a \\"b\\" c"']


def test_the_flags_as_people_type_them():
    def options(**given):
        return FormatOptions.parse(given)

    assert options(delimiter="\\t").delimiter == options(delimiter="tab").delimiter == "\t"
    assert (options(escape_char="none").escape_char, options(escape_char="\\").escape_char) == ("", "\\")
    for flag, value in [
        ("delimiter", "::"),
        ("escape_char", ","),
        ("column_names", "a,a"),
        ("column_names", ""),
    ]:
        with pytest.raises(InputError, match=f"--{flag.replace('_', '-')}"):
            options(**{flag: value})
