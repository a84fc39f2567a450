"""Many files: the same rows as from few, in memory that does not follow their number."""

import glob
import os
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.test_read_support import TEXT, texts, write

from memfit.errors import InputError
from memfit.job.output.changes import _first_change as first_change
from memfit.job.output.changes import condense
from memfit.tables.identity import describe
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from memfit.tables.storage import listing
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.walk import matches


@pytest.fixture
def many(monkeypatch):
    """A dozen files are then treated as thousands are."""
    monkeypatch.setattr(listing, "_HELD_BYTES", 1000)


def test_a_listing_is_a_sorted_mapping_with_no_file_in_sight(many, tmp_path):
    chance, kept, expected = random.Random(0), Listing(tmp_path), {}
    for number in range(300):
        key = "".join(chance.choices("a/\0é\udc80\uffff😀", k=3))
        kept[key] = expected[key] = f"{key}{number}"
    assert kept.is_on_disk and not os.listdir(tmp_path)
    assert [kept.get(key) for key in (*expected, "absent")] == [*expected.values(), None]
    assert list(kept) == [expected[key] for key in sorted(expected)]


def test_a_few_files_need_no_scratch(tmp_path, monkeypatch):
    monkeypatch.delattr(listing, "scratch_folder")
    for number in range(50):
        write(tmp_path, f"{number}.txt", "a")
    assert len(texts(f"{tmp_path}/*")) == 50


@pytest.mark.parametrize(
    "pattern",
    ["*", "*/", "*/*.txt", "**/*.txt", "a/**/[xy].txt", ".*/*", "?/x.txt", "**/b/**/*.txt", "./*/b"],
)
def test_a_pattern_matches_what_glob_does(many, tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for folder in (".", "a", "a/b", "a/b/b", "a.b", ".hidden", "[c]"):
        os.makedirs(folder, exist_ok=True)
        for name in ("x.txt", "y.txt", ".z.txt", "X.TXT"):
            write(tmp_path / folder, name, "")
    os.symlink("a/b", "link")
    for given in (pattern, f"{tmp_path}/{pattern}"):
        assert list(matches(given, None)) == sorted(set(glob.glob(given, recursive=True)))


def test_a_link_to_a_folder_above_repeats_no_rows(tmp_path):
    (tmp_path / "a").mkdir()
    write(tmp_path, "a/x.txt", "once")
    (tmp_path / "a/up").symlink_to("..")
    assert texts(f"{tmp_path}/**/*.txt") == ["once"]


def test_files_that_are_opened_for_each_pass(many, tmp_path):
    for number in range(0, 30, 3):
        write(tmp_path, f"{number:02}.txt", f"{number}\n\n")
        write(tmp_path, f"{number + 1:02}.csv", f"text,n{number}\n{number + 1},x\n")
        pq.write_table(pa.table({"text": [str(number + 2)]}), tmp_path / f"{number + 2:02}.parquet")
    pattern, expected = f"{tmp_path}/*", list(map(str, range(30)))
    assert texts(pattern) == expected
    assert texts(pattern, skip=7, shard=(1, 2), limit=27) == expected[1:27:2][7:]
    assert list(open_source([pattern], ReadOptions(TEXT, ("N27",))).scan(True).columns) == ["n27"]
    source = open_source([pattern], ReadOptions(TEXT))
    assert list(source.paths) == list(source.paths) == sorted(tmp_path.iterdir())
    scan = source.scan(True)
    assert (scan.rows, len(scan.columns), source.column_count) == (30, 11, 11)
    assert [f"{tmp_path}/{name}" in source.plain_text_files for name in ("27.txt", "28.csv")] == [True, False]
    assert (len(list(source.read())), source.blank_lines) == (30, 10)
    write(tmp_path, "27.txt", "rewritten")
    with pytest.raises(InputError, match=r"27\.txt changed while it was being read"):
        list(source.read())
    write(tmp_path, "28.csv", "other,columns\n1,2\n")
    with pytest.raises(InputError, match=r"28\.csv has no column 'text'"):
        open_source([pattern], ReadOptions(TEXT)).scan(False)


def test_the_identity_of_many_files_is_small_and_follows_each(many, tmp_path):
    paths = [write(tmp_path, f"{number:03}.txt", "a") for number in range(150)]

    def identity():
        return open_source([f"{tmp_path}/*"], ReadOptions(TEXT)).identity()

    before = identity()
    assert len(before) == 101
    assert before == condense([describe(path, whole=True) for path in paths])  # as version 1 saved it
    paths[140].write_text("b")
    assert first_change(before, identity()) == "a file after the first 100"
    paths[50].write_text("b")
    assert first_change(before, identity()) == "050.txt"
    paths[7].unlink()
    assert first_change(before, identity()) == "007.txt"


PASSES = """
import sys
from memfit.tables.rows import InputColumn, ReadOptions
from memfit.tables.open import open_source
from memfit.memory.meter import process_bytes

source = open_source(sys.argv[1:], ReadOptions(((InputColumn("text", "text", ""),),)))
source.identity()
print(sum(1 for _ in source.read()), process_bytes("VmHWM"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("*", "{}.txt"),
        pytest.param("**/*.txt", "{}/a.txt", marks=pytest.mark.slow),
        pytest.param("", "{}.parquet", marks=pytest.mark.slow),
        pytest.param("", "n={}/a.parquet", marks=pytest.mark.slow),
        pytest.param("*", "{}/a.parquet", marks=pytest.mark.slow),
    ],
)
def test_memory_does_not_follow_the_number_of_files(tmp_path, given, name):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": ["a"]}), sink)
    content, peaks = sink.getvalue().to_pybytes() if "parquet" in name else b"a", []
    for first, count in ((0, 2000), (2000, 8000)):
        for path in (tmp_path / name.format(number) for number in range(first, count)):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        command = [sys.executable, "-c", PASSES, str(tmp_path / given)]
        said = subprocess.check_output(command, env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"})
        rows, peak = map(int, said.split())
        assert rows == count
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 3 << 19
