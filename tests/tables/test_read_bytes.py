"""Encodings, line endings and compression, which every text format shares."""

import gzip
import os
import random
from contextlib import closing

import pytest
from tables.test_read_support import NER, TEXT, read, texts, write

from memfit.errors import InputError
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions, Row
from memfit.tables.streams import CHUNK_BYTES

LINES = ["  Café “au” lait ", "„Gruß“ und 5 €", "x"]
PLAIN = "plain line\n" * 9000


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_encodings_are_detected(encoding, ending, tmp_path):
    assert texts(write(tmp_path, "a.txt", (ending + " " + ending).join(LINES).encode(encoding))) == LINES


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Café “au” lait", "windows-1252"),
        ("Łódź", "windows-1250"),
        ("Eskişehir", "windows-1254"),
        ("Šiaulių", "windows-1257"),
        ("Привет, мир", "koi8-r"),
        ("今天天气很好", "gbk"),
        ("今日は晴れです", "shift_jis"),
        ("für Bären", "mac-roman"),
    ],
)
def test_other_encodings_must_be_named(text, encoding, skip, tmp_path):
    for name, content, line in [
        ("a.txt", f"a\r{text}", 2),
        ("a.csv", f"id;text\r\n1;a\r\n2;{text}\r\n", 3),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + text + '"}\n', 2),
    ]:
        path = write(tmp_path, name, content.encode(encoding))
        with pytest.raises(InputError, match=f"{name}, line {line}: .*--encoding .*windows-1252"):
            read(path, skip_bad_rows=skip)
        assert texts(path, encoding=encoding) == ["a", text]


def test_an_encoding_that_shows_late_stops_the_job_unless_the_limit_comes_first(tmp_path):
    path = write(tmp_path, "a.txt", ("café\n" + PLAIN).encode() + "café".encode("cp1252"))
    with pytest.raises(InputError, match=r"line 9002: .*--encoding"):
        read(path, skip_bad_rows=True)
    assert len(read(path, limit=9001)) == 9001


def test_an_encoding_that_shows_in_the_header_of_a_long_file(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        read(write(tmp_path, "a.csv", ("größe,text\n" + "1,a\n" * 90_000).encode("cp1252")))


def test_damaged_rows_can_be_set_aside_once_utf8_is_named(tmp_path):
    path = write(tmp_path, "a.txt", b"\xef\xbb\xbfcaf\xc3\xa9\ncut\xc3\nb\n")
    assert texts(path, encoding="utf-8", skip_bad_rows=True) == ["café", 2, "b"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["今天天气很好", "Привет"])
def test_unmarked_utf16_that_starts_in_another_script_must_be_named(text, encoding, tmp_path):
    path = write(tmp_path, "a.txt", f"{text}\n{text}\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        read(path)
    assert texts(path, encoding=encoding) == [text, text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_stream_gives_each_line_as_it_comes(encoding):
    data, first = "é\n😀\n".encode(encoding), len("é\n".encode(encoding))
    reader, writer = os.pipe()
    os.write(writer, data[: first + 1])
    with closing(open_source([f"/dev/fd/{reader}"], ReadOptions(TEXT, input_format="txt"))) as source:
        rows = source.read()
        assert next(rows).fields == {"text": "é"}
        os.write(writer, data[first + 1 :])
        os.close(writer)
        assert [row.fields for row in rows] == [{"text": "😀"}]
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "content", "blanks"),
    [
        ("a.txt", "\na\n \n\nb\n\n", 3),
        ("a.csv", "text\na\n\nb\n\n", 1),
        ("a.csv", "id,text\n1,a\n,\n\n2,b\n,\n", 1),
    ],
)
def test_blank_lines_that_move_rows_up_are_counted(name, content, blanks, tmp_path):
    path = write(tmp_path, name, content)
    for inputs, count in [([path], blanks), ([path, path], 2 * blanks + 1)]:
        with closing(open_source(inputs, ReadOptions(TEXT))) as source:
            source.scan(False)
            assert sum(isinstance(item, Row) for item in source.read()) == 2 * len(inputs)
            assert source.blank_lines == count
            assert f"{blanks} blank line" in source.notes[0]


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


def test_a_later_zstd_frame_may_not_take_a_larger_window_than_was_planned(tmp_path):
    # Written by hand (RFC 8878): a window of 128 MiB, as with --long=27, and one raw block.
    long = b"\x28\xb5\x2f\xfd\x00" + bytes([17 << 3]) + (2 << 3 | 1).to_bytes(3, "little") + b"b\n"
    usual = zstd(PLAIN.encode())
    with pytest.raises(InputError, match=r"window larger than the 8 MiB planned.*zstd -d"):
        read(write(tmp_path, "a.txt.zst", usual + long), skip_bad_rows=True)
    path = write(tmp_path, "a.txt.zst", long + usual)
    assert texts(path) == ["b", *PLAIN.splitlines()]
    with closing(open_source([path], ReadOptions(TEXT))) as source:
        assert source.buffer_bytes > 128 << 20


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
