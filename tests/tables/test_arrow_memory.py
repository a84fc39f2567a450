"""`buffer_bytes` against the kernel's count, in a fresh process. With -s, the figures are printed."""

import json
import os
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
AS_THE_COMMAND = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10), "ARROW_DEFAULT_MEMORY_POOL": "system"}
READ = """
import json, sys, time
from pathlib import Path
from memfit.tables.formats.arrow import open_arrow
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Selection
from memfit.memory.allocator import trim

def status(name):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(name))

source, format = Path(sys.argv[1]), sys.argv[2]
if format == "object":
    import pyarrow as pa
    source = pa.ipc.open_file(pa.memory_map(sys.argv[1])).read_all()
table = open_arrow(source, format, ReadOptions((), skip_bad_rows=True))
table.select(Selection({"text": "text"}, tuple(table.columns)[: int(sys.argv[3])]))
trim()
Path("/proc/self/clear_refs").write_text("5")
before, started = status("VmRSS"), time.process_time()
for item in table.rows(4 << 20):
    del item
print(json.dumps({
    "planned": table.buffer_bytes,
    "measured": status("VmHWM") - before,
    "row_us": (time.process_time() - started) / table.row_count * 1e6,
    "heavy": [name for name in ("pandas", "pyarrow.compute", "pyarrow.dataset") if name in sys.modules],
}))
"""


def measure(path, format=None, environment=AS_THE_COMMAND, kept=1000):
    command = [sys.executable, "-c", READ, str(path), format or path.suffix[1:], str(kept)]
    plain = {name: value for name, value in os.environ.items() if name not in AS_THE_COMMAND}
    found = json.loads(subprocess.check_output(command, env=plain | environment))
    planned, measured = found["planned"] / MIB, found["measured"] / MIB
    print(
        f"\n{path.name}: planned {planned:.1f} MiB, measured {measured:.1f}, {found['row_us']:.1f} us a row"
    )
    assert not found["heavy"]
    assert measured <= planned
    return planned, measured


def corpus(rows, chars):
    chance = random.Random(0)
    words = [chance.randbytes(3).hex() for _ in range(2000)]
    text = " ".join(chance.choices(words, k=100_000))
    starts = (chance.randrange(len(text) - chars) for _ in range(rows))
    return pa.table({"id": range(rows), "text": [text[start : start + chars] for start in starts]})


def categories(count, chars):
    values = corpus(count, chars)["text"].chunk(0)
    return pa.table({"text": pa.DictionaryArray.from_arrays(pa.array(range(count), pa.int32()), values)})


def save(table, path, **options):
    """As one row group or one batch."""
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=len(table), **options)
    else:
        with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table)
    return path


@pytest.fixture(scope="module")
def paragraphs():
    return corpus(60_000, 800)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("snappy.parquet", None, {}),
        ("plain.arrow", None, {}),
        ("zstd.arrow", None, {"compression": "zstd"}),
        ("mapped.arrow", "object", {}),
    ],
)
def test_memory_is_flat_over_one_huge_group(tmp_path, paragraphs, name, format, options):
    _, few = measure(save(paragraphs.slice(0, 6000), tmp_path / f"few-{name}", **options), format)
    planned, many = measure(save(paragraphs, tmp_path / name, **options), format)
    assert many <= few + 2.5
    assert planned <= many + 7


def test_with_the_default_allocators(tmp_path, paragraphs):
    measure(save(paragraphs, tmp_path / "default.parquet"), environment={})


HARD = {
    "long-texts": lambda: (corpus(600, 40_000), {}),
    "long-plain": lambda: (corpus(1500, 15_000), {"use_dictionary": False, "compression": "none"}),
    "repeated": lambda: (pa.concat_tables([corpus(1, 200_000)] * 600), {}),
    "categorical": lambda: (pa.table({"text": corpus(10_000, 400)["text"].dictionary_encode()}), {}),
    "large-categorical": lambda: (categories(20_000, 1000), {"compression": "zstd"}),
    "plain-categorical": lambda: (categories(20_000, 1000), {"use_dictionary": False}),
    "oversize": lambda: (
        pa.table({"text": ["a"] * 50 + ["x" * (24 * MIB)] + ["b"] * 50}),
        {"compression": "zstd"},
    ),
    "long-lists": lambda: (
        pa.table({"text": ["a"] * 101, "words": [["w"]] * 100 + [["word"] * 1_500_000]}),
        {},
    ),
    "tokens": lambda: (pa.table({"text": [["some", "short", "words"] * 7] * 20_000}), {}),
    "wide": lambda: (pa.table([corpus(3000, 100)["text"]] * 40, names=["text", *map(str, range(39))]), {}),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_parquet_files_stay_inside_their_plan(tmp_path, case):
    table, options = HARD[case]()
    planned, measured = measure(save(table, tmp_path / f"{case}.parquet", **options))
    assert planned <= 2 * measured + 8


def test_an_oversize_row_of_an_arrow_file_is_never_loaded(tmp_path):
    table, _ = HARD["oversize"]()
    for options in ({}, {"compression": "lz4"}):
        planned, _ = measure(save(table, tmp_path / "oversize.arrow", **options))
        assert planned < 8


def test_columns_that_are_not_read_cost_only_their_schema(tmp_path):
    table = pa.table([pa.array(["a"])] * 10_000, names=["text", *map(str, range(9999))])
    planned, measured = measure(save(table, tmp_path / "thousands.parquet"), kept=0)
    assert planned <= 2 * measured + 16
