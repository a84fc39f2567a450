"""The loader's budget, by the kernel's count; and tables too large for 32-bit offsets."""

import io
import json
import mmap
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from memfit import Loader
from support.folders import describe_folder, lists, token_table, write_folder

MIB = 1 << 20

_EPOCHS = """
import json, sys, torch
from memfit import DoesNotFit, Loader

def status(field):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))

options, before = json.loads(sys.argv[2]), status("VmRSS")
try:
    loader = Loader(sys.argv[1], **options)
except DoesNotFit as refusal:
    loader = Loader(sys.argv[1], **options | {"budget": refusal.smallest_budget_bytes})
for epoch in range(2):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader):
        if step == 1:
            __import__("time").sleep(0.2)  # so that every batch that the plan allows is made ahead
receipt = loader.receipt()
print(status("VmHWM") - before, receipt.planned_peak_bytes, receipt.budget_bytes, receipt.rows)
next(under_way := iter(loader))  # Python must end cleanly while the thread is making batches
"""


def growing_rows():
    """Sorted by length, with text beside them."""
    lengths = 1 + np.arange(30_000) ** 2 // 600_000
    ids = lists(np.ones(lengths.sum(), np.int64), lengths)
    return pa.table({"input_ids": ids, "text": ["😀" + "a" * (row % 300) for row in range(30_000)]})


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: token_table(32_000, 400, 512), {"batch_size": 256, "budget": "128MiB"}),
        (lambda: token_table(32_000, 400, 512), {"batch_size": 32, "budget": 1}),
        (lambda: token_table(600_000, 1, 9), {"max_tokens": 4096, "budget": 1}),
        (growing_rows, {"batch_size": 64, "budget": 1, "shuffle": False, "columns": ["input_ids", "text"]}),
    ],
    ids=["large batches", "smallest budget", "tiny rows", "growing rows"],
)
@pytest.mark.slow_but("smallest budget", "growing rows")
def test_epochs_stay_inside_the_plan_and_python_ends_cleanly(tmp_path, make, options):
    folder = write_folder(tmp_path / "data", table := make(), chunk_rows=200)
    command = [sys.executable, "-c", _EPOCHS, folder, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, timeout=600)
    next(folder.glob("*.arrow")).unlink()
    assert (done.returncode, done.stderr) == (0, b"")
    added, planned, budget, rows = map(int, done.stdout.split())
    print(f"added {added / MIB:.1f} MiB, planned {planned / MIB:.1f}, table {table.nbytes / MIB:.0f}")
    assert rows == 2 * len(table)
    assert planned / 2.5 < added <= planned <= budget < table.nbytes


class SparseFile(io.FileIO):
    """Of a large buffer only the end is written; the rest is a hole, which reads as zeros."""

    def write(self, data):
        view = memoryview(data).cast("B")
        self.seek(max(0, len(view) - 8 * MIB), io.SEEK_CUR)
        super().write(view[-8 * MIB :])
        return len(view)


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "chunks"),
    [(pa.LargeListArray, np.int8, 2**31 + 2**20, 1), (pa.ListArray, np.int32, 2**29 + 2**20, 5)],
)
def test_more_than_two_billion_tokens(tmp_path, kind, dtype, tokens, chunks):
    values = np.frombuffer(mmap.mmap(-1, tokens * dtype().itemsize, flags=mmap.MAP_PRIVATE), dtype)
    values[-4 * 4096 :] = last_rows = np.random.default_rng(0).integers(1, 100, 4 * 4096)
    table = pa.table({"input_ids": kind.from_arrays(np.arange(0, tokens + 1, 4096), values)})
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    with (
        SparseFile(tmp_path / "data.arrow", "w") as file,
        pa.ipc.new_stream(file, table.schema, options=options) as writer,
    ):
        for _ in range(chunks):
            writer.write_table(table)
    folder = describe_folder(tmp_path, chunks * len(table))
    for size in ({"batch_size": 4}, {"max_tokens": 4 * 4096}):
        loader = Loader(folder, shuffle=False, budget="64MiB", **size)
        loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 2})
        read = np.concatenate([batch["input_ids"].flatten() for batch in loader])
        assert np.array_equal(read[-4 * 4096 :], last_rows) and not read[: -4 * 4096].any()
    assert next(iter(Loader(folder, budget="64MiB")))["input_ids"].shape == (32, 4096)
