"""A file as one row, and which of a folder's files are documents."""

import gzip
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.test_read_support import TEXT

from memfit.errors import InputError
from memfit.tables.open import open_source
from memfit.tables.rows import BadRow, ReadOptions

PNG = b"\x89PNG\r\n\x1a\n\0\0"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, content in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def read(*inputs, **options):
    source = open_source(inputs, ReadOptions(TEXT, **options))
    rows = [row if isinstance(row, BadRow) else tuple(row.cells.values()) for row in source.read()]
    return rows, source.notes


def test_a_folder_gives_a_row_for_each_text_file_in_order():
    files = {"a.txt": "one\r\n\r\ntwo\n", "b/c.md": "a,text\n1,2\n", "b/d.RST": '{"text": 1}', "e.md": ""}
    save({f"docs/{name}": text for name, text in files.items()})
    save({"docs/logo.png": PNG, "docs/package.json": "{}", "docs/.git/x.md": "hidden"})
    os.mkfifo("docs/pipe.md")
    for name in ("docs", "docs/", "./docs", os.path.abspath("docs")):
        rows, notes = read(name)
        assert rows == list(files.items())
        assert len(notes) == 1 and "left out 2 files" in notes[0]
    os.chdir("docs")
    assert read(".")[0] == list(files.items())


def test_several_inputs_keep_their_paths_apart():
    save({"a/x.md": "1", "b/x.md": "2", "y.md": "3\n4", "z.txt": "5\n6"})
    assert read("a", "b", "y.md")[0] == [("a/x.md", "1"), ("b/x.md", "2"), ("y.md", "3\n4")]
    assert read("*/x.md")[0] == [("a/x.md", "1"), ("b/x.md", "2")]
    assert read("z.txt")[0] == [("5",), ("6",)]
    assert read("z.txt", input_format="documents")[0] == [("z.txt", "5\n6")]
    assert read("y.md", input_format="txt")[0] == [("3",), ("4",)]
    with pytest.raises(InputError, match=r"y.md would be one row, and z.txt a row for each line"):
        read("*.*")
    assert read("*.*", input_format="documents")[0] == [("y.md", "3\n4"), ("z.txt", "5\n6")]


def test_a_folder_of_tables_is_not_taken_for_its_readme():
    save({"d/README.md": "a", "d/LICENSE.txt": "b", "d/train.jsonl": '{"text": "c"}', "d/x.png": PNG})
    with pytest.raises(InputError, match=r"give a pattern .* --input-format documents"):
        read("d")
    pq.write_table(pa.table({"text": ["row"]}), "d/part.parquet")
    assert read("d")[0] == [("row",)]
    rows, notes = read("d", input_format="documents")
    assert [path for path, _ in rows] == ["LICENSE.txt", "README.md", "train.jsonl"]
    assert "2 files not made of text" in notes[0]


def test_a_stray_table_is_not_chunked_in_place_of_the_documents():
    save({"d/a.md": "a", "d/README.md": "b"})
    pq.write_table(pa.table({"text": ["row"]}), "d/sample.parquet")
    assert read("d", expects_documents=True)[0] == [("row",)]
    save({"d/deep/c.md": "c"})
    with pytest.raises(InputError, match=r"2 documents, .* d/sample.parquet: .* 'd/\*\*/\*.md'"):
        read("d", expects_documents=True)
    assert len(read("d/**/*.md", input_format="documents", expects_documents=True)[0]) == 3
    assert read("d")[0] == read("d/*.parquet", expects_documents=True)[0] == [("row",)]


def test_a_document_as_users_save_it_gives_the_same_text():
    text = "# Привет\n\nZoë 😀\n"
    codecs = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]
    save(
        {f"d/{codec}.md": text.encode(codec) for codec in codecs}
        | {"d/z.md.gz": gzip.compress(text.encode())}
    )
    for options in ({}, {"input_format": "documents"}):
        assert [found for _, found in read("d", **options)[0]] == [text] * 6
    save({"old.md": "Zoë".encode("cp1252")})
    assert read("old.md", encoding="windows-1252")[0] == [("old.md", "Zoë")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.md", "a\nb\nZoë".encode("cp1252"), r"x\.md, line 3: it is not valid UTF-8.*--encoding"),
        ("x.md", "Привет\nмир\n".encode("utf-16-le"), "utf-16-le"),
        ("x.txt", b"%PDF-1.7", "a PDF: extract its text"),
        ("x.md", b"a" * 2000, "raise --max-row-bytes"),
        ("x.md.gz", gzip.compress(b"a" * 10_000_000), "raise --max-row-bytes"),
    ],
    ids=range(5),
)
def test_a_document_that_cannot_be_read_is_a_bad_row(name, content, message):
    save({"d/a.md": "a", "d/z.md": "z", f"d/{name}": content})
    with pytest.raises(InputError, match=message):
        read("d", max_row_bytes=1000)
    first, bad, last = read("d", max_row_bytes=1000, skip_bad_rows=True)[0]
    assert (first, bad.file, last) == (("a.md", "a"), f"d/{name}", ("z.md", "z"))


def test_limit_and_shard_count_documents():
    save({f"d/{number:02}.md": f"{number}\n{number}" for number in range(20)})
    assert [path for path, _ in read("d", limit=9, shard=(1, 3))[0]] == ["01.md", "04.md", "07.md"]
