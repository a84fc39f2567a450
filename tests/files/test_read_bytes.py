"""Encodings, line endings and compression, which every text format shares."""

import gzip
import random

import pytest
from files.test_read_support import NER, read, texts, write

from memfit.errors import InputError
from memfit.files.origin import CHUNK_BYTES

LINES = ["  Café “au” lait ", "„Gruß“ und 5 €", "x"]
PLAIN = "plain line\n" * 9000


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_encodings_are_detected(encoding, ending, tmp_path):
    assert texts(write(tmp_path, "a.txt", (ending + " " + ending).join(LINES).encode(encoding))) == LINES


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_with_hardly_any_ascii(encoding, tmp_path):
    lines = ["今天天气很好我们一起去公园散步吧" * 3] * 3
    assert texts(write(tmp_path, "a.txt", "\n".join(lines).encode(encoding))) == lines


def test_windows_1252_that_shows_late(tmp_path):
    assert texts(write(tmp_path, "a.txt", (PLAIN + "café").encode("cp1252")))[-1] == "café"


@pytest.mark.parametrize("gap", ["", PLAIN], ids=["near", "far"])
@pytest.mark.parametrize("order", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_mixed_encodings_are_refused(order, gap, tmp_path):
    path = write(tmp_path, "a.txt", "café\n".encode(order[0]) + gap.encode() + "café\n".encode(order[1]))
    line = 9002 if gap else 1 + order.index("cp1252")
    with pytest.raises(InputError, match=f"line {line}: .*--encoding"):
        read(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, мир", "cp1251"), ("今日は晴れです", "shift_jis"), ("für Bären", "mac-roman")],
)
def test_other_encodings_must_be_named(text, encoding, tmp_path):
    path = write(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        read(path)
    assert texts(path, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encodings(encoding, tmp_path):
    with pytest.raises(InputError, match="is not an encoding"):
        read(write(tmp_path, "a.txt", "a"), encoding=encoding)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_across_chunk_edges(ending, tmp_path):
    for shift in range(-7, 3):
        lines = ["a" * (CHUNK_BYTES + shift) + "😀", "b" * (2 * CHUNK_BYTES - 6), "é"]
        rows = read(write(tmp_path, "a.txt", ending.join(lines)))
        assert [(row.line, row.fields["text"]) for row in rows] == list(enumerate(lines, 1))


def test_only_line_endings_end_a_line(tmp_path):
    lines = ["a\rb", "c\u2028d\x0ce\x85", "f"]
    assert texts(write(tmp_path, "a.txt", "\n".join(lines))) == lines


def test_the_limit_is_exact(tmp_path):
    content = "é" * 50 + "\r\n" + "é" * 50 + "a\r\nb"
    expected = ["é" * 50, 2, "b"]
    assert texts(write(tmp_path, "a.txt", content), max_row_bytes=100, skip_bad_rows=True) == expected
    path = write(tmp_path, "a.csv", "\n".join(["text", content]))
    assert texts(path, max_row_bytes=100, skip_bad_rows=True) == ["é" * 50, 3, "b"]


def zstd(data: bytes) -> bytes:
    import pyarrow as pa

    return pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("zst", zstd)])
def test_compressed_files(ending, compress, tmp_path):
    rng = random.Random(0)
    lines = [rng.randbytes(40).hex() for _ in range(9000)]
    data = ("text\n" + "\n".join(lines)).encode()
    packed = compress(data[:500_001]) + compress(data[500_001:])
    assert texts(write(tmp_path, f"a.csv.{ending}", packed)) == lines
    with pytest.raises(InputError, match="cut short"):
        read(write(tmp_path, f"a.csv.{ending}", packed[:-9]), skip_bad_rows=True)


def test_a_workbook_under_a_csv_name(tmp_path):
    with pytest.raises(InputError, match="Excel workbook"):
        read(write(tmp_path, "a.csv", b"PK\x03\x04\x14\0"))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.jsonl", "a.json", "a.conll", "a"])
def test_damaged_files_never_give_a_traceback(name, tmp_path):
    rng = random.Random(name)
    starts = [b"id,text\n", b"text\n", b"id\ttext\n", b'{"text": "a"}\n', b"[", b"a\tB-X\n", b"", b"\xff\xfe"]
    bits = [
        *(bytes([byte]) for byte in b'"""\\,,;\t\t\n\n\r {}[]:#a1O\0\xe9'),
        b"text",
        b"\xc3\xa9",
        b"\\ud8",
    ]
    for _ in range(300):
        path = write(tmp_path, name, rng.choice(starts) + b"".join(rng.choices(bits, k=rng.randrange(40))))
        try:
            read(path, wanted=NER, skip_bad_rows=True, max_row_bytes=rng.choice([10, 1000]))
        except InputError as error:
            assert name in str(error)
