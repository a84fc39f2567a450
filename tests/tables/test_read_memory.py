"""Reading stays inside the factors in rows.py, by the kernel's count of a fresh process's memory."""

import gzip
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from memfit.tables.options import DEFAULT_MAX_ROW_BYTES
from memfit.tables.rows import HELD_FACTOR, PEAK_FACTOR

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")

LIMIT = DEFAULT_MAX_ROW_BYTES
ROOM = LIMIT - 64

PROBE = """
import json, sys
from memfit.tables.rows import InputColumn, ReadOptions, Row
from memfit.tables.open import open_source

def status(key):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(key))

wanted = tuple((InputColumn(role, role, "--text-column", role == "tokens"),) for role in ("text", "tokens"))
source = open_source([sys.argv[1]], ReadOptions(wanted, skip_bad_rows=True))
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
base = status("VmRSS")
found = dict(rows=0, bad=[], held=0, claimed=0, size=0)
for item in source.read():
    found["size"] = max(found["size"], item.size_bytes)
    if isinstance(item, Row):
        found["rows"] += 1
        found["claimed"] = max(found["claimed"], item.held_bytes)
        if item.size_bytes > 64 << 10:
            found["held"] = max(found["held"], status("VmRSS") - base)
    else:
        found["bad"].append(item.reason)
    del item
found.update(peak=status("VmHWM") - base, buffer=source.buffer_bytes, pyarrow="pyarrow" in sys.modules)
print(json.dumps(found))
"""


def probe(path: Path, fixed_threshold: bool = True) -> dict:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    if fixed_threshold:
        environment["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
    done = subprocess.run(
        [sys.executable, "-c", PROBE, path], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def widening(unit: str = "a", end: str = "€😀") -> str:
    """The worst order for Python, which copies a string each time that it meets a wider character."""
    return unit * ((ROOM - len(end.encode())) // len(unit.encode())) + end


def lines(row: str, header: str = "") -> str:
    return header + (row + "\n") * 2


def values(unit: str, count: int) -> str:
    return lines('{"text": "a", "v": [' + ",".join([unit] * count) + "]}")


HOSTILE: dict[str, Callable[[], str]] = {
    "emoji.txt": lambda: lines(widening()),
    "emoji.csv": lambda: lines("1," + widening(), "id,text\n"),
    "quotes.csv": lambda: lines('1,"""' + widening() + '"', "id,text\n"),
    "all-quotes.csv": lambda: lines('1,"' + widening('""') + '"', "id,text\n"),
    "many-lines.csv": lambda: lines('1,"' + widening("a" * 99 + "\n") + '"', "id,text\n"),
    "tiny-cells.csv": lambda: lines('1,"a"' + ',""' * (ROOM // 3), "id,text\n"),
    "emoji.jsonl": lambda: lines('{"text": "' + widening() + '"}'),
    "one-escape.jsonl": lambda: lines('{"text": "\\n' + widening() + '"}'),
    "late-escapes.jsonl": lambda: lines('{"text": "' + widening("a" * 99 + "\\n", "\\u20ac\\n😀") + '"}'),
    "all-escapes.jsonl": lambda: lines('{"text": "' + widening("\\n", "\\ud83d\\ude00\\ud800") + '"}'),
    "nul.jsonl": lambda: lines('{"text": "' + widening(end="\\u0000") + '"}'),
    "emoji.json": lambda: "[" + ",".join(['{"text": "\\n' + widening() + '"}'] * 2) + "]",
    "numbers.jsonl": lambda: values("1.10", 120_000),
    "objects.jsonl": lambda: values('{"é":"é"}', 31_000),
    "lists.jsonl": lambda: values("[[[[]]]]", 24_000),
    "word.conll": lambda: "a\tO\n\n" * 9 + lines(widening() + "\tB-X\n"),
    "words.conll": lambda: lines("é€\tB-X\n" * 110_000),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_rows_just_under_the_limit_stay_inside_the_factors(name, tmp_path):
    path = tmp_path / name
    path.write_text(HOSTILE[name](), encoding="utf-8")
    found = probe(path)
    assert not found["bad"]
    assert found["rows"] >= 2
    assert not found["pyarrow"]
    assert found["size"] <= LIMIT
    assert found["peak"] <= PEAK_FACTOR * found["size"] + found["buffer"]
    assert found["claimed"] <= HELD_FACTOR * LIMIT + (16 << 10)
    assert found["held"] <= found["claimed"] + found["buffer"]


@pytest.mark.parametrize("name", ["emoji.txt", "quotes.csv", "late-escapes.jsonl", "emoji.json"])
def test_the_peak_holds_with_the_default_allocator_too(name, tmp_path):
    path = tmp_path / name
    path.write_text(HOSTILE[name](), encoding="utf-8")
    found = probe(path, fixed_threshold=False)
    assert found["peak"] <= PEAK_FACTOR * LIMIT + found["buffer"]


def test_a_million_tiny_values_are_refused_before_they_are_parsed(tmp_path):
    path = tmp_path / "values.jsonl"
    path.write_text(values("[]", 1_000_000) + '{"text": "b"}\n' * 3)
    found = probe(path)
    assert found["rows"] == 3
    assert all("raise --max-row-bytes" in reason for reason in found["bad"])
    assert found["peak"] <= 2 * LIMIT + found["buffer"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("bomb.txt.gz", b"a\n", b"\nb\n"),
        ("bomb.csv.gz", b'id,text\n1,a\n2,"', b'"\n3,b\n'),
        ("bomb.jsonl.gz", b'{"text": "a"}\n{"text": "', b'"}\n{"text": "b"}\n'),
        ("bomb.json.gz", b'[{"text": "a"}, {"text": "', b'"}, {"text": "b"}]'),
        ("bomb.conll.gz", b"a\tO\nb\tB-X\n\n", b"\tO\nc\tO\n\nd\tO\n"),
    ],
)
def test_a_huge_row_is_passed_over_without_being_held(name, before, after, tmp_path):
    path = tmp_path / name
    path.write_bytes(gzip.compress(before) + gzip.compress(b"x" * (1 << 20)) * 48 + gzip.compress(after))
    found = probe(path)
    assert (found["rows"], len(found["bad"])) == (2, 1)
    assert found["peak"] <= LIMIT + found["buffer"]


SHORT_ROWS = {
    "rows.txt": "ab\n" * 100_000,
    "rows.csv": "id,text\n" + '1,"a"\n' * 100_000,
    "rows.jsonl": "".join(f'{{"text": "a", "key{n}": {n}}}\n' for n in range(50_000)),
    "rows.json": "[" + ",".join(f'{{"text": "{n}"}}' for n in range(50_000)) + "]",
    "rows.conll": "a\tB-X\n\n" * 50_000,
}


@pytest.mark.parametrize("name", SHORT_ROWS)
def test_ordinary_rows_need_only_the_buffer(name, tmp_path):
    path = tmp_path / name
    path.write_text(SHORT_ROWS[name])
    found = probe(path)
    assert found["rows"] >= 50_000
    assert found["peak"] <= found["buffer"] <= 3 << 19


def test_zstd_counts_its_window(tmp_path):
    from backports import zstd

    path = tmp_path / "rows.txt.zst"
    frames = [
        zstd.compress((b"word " * 400 + b"\n") * 10_000, options={zstd.CompressionParameter.window_log: log})
        for log in (20, 23, 23)
    ]
    path.write_bytes(b"".join(frames))
    found = probe(path)
    assert (found["rows"], found["pyarrow"]) == (30_000, False)
    assert found["peak"] <= found["buffer"]


def test_thousands_of_columns_are_in_the_buffer(tmp_path):
    path = tmp_path / "wide.csv"
    header = ",".join(f"column {at}" for at in range(16_000))
    path.write_text(f"text,{header}\n" + ("a" + ',"12.5"' * 16_000 + "\n") * 5)
    found = probe(path)
    assert found["rows"] == 5
    assert found["peak"] <= found["buffer"] + found["claimed"]
