"""Writers' memory against the kernel's count, in a fresh process. With -s, the figures are printed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest

from memfit.tables import kinds
from memfit.tables.options import DEFAULT_MAX_ROW_BYTES
from memfit.tables.output import open_output
from memfit.tables.rows import HELD_FACTOR, PEAK_FACTOR, ResultColumn, Row

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
AS_THE_COMMAND = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10), "ARROW_DEFAULT_MEMORY_POOL": "system"}


def measure(target, case, environment=AS_THE_COMMAND):
    plain = {name: value for name, value in os.environ.items() if name not in AS_THE_COMMAND}
    command = [sys.executable, __file__, str(target), case]
    ran = subprocess.run(
        command, env=plain | environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False
    )
    assert ran.returncode == 0, ran.stderr.decode()
    found = json.loads(ran.stderr)
    print(f"\n{Path(target).name}, {case}: {found}")
    assert found["imported"] == (["pyarrow"] if Path(target).suffix == ".parquet" else [])
    assert found["finish_mib"] <= found["planned_finish_mib"]
    assert found["planned_finish_mib"] <= 40 or case in ("wider", "widest")
    return found


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.npy", "a.parquet", "-"])
def test_many_rows_stay_inside_the_plan(tmp_path, name):
    found = measure(name if name == "-" else tmp_path / name, "vectors")
    assert found["write_mib"] <= found["planned_mib"] <= found["write_mib"] + 3


def test_parquet_with_the_default_allocators(tmp_path):
    found = measure(tmp_path / "a.parquet", "vectors", environment={})
    assert found["write_mib"] <= found["planned_mib"]


@pytest.mark.parametrize("case", ["wide", "wider", "widest"])
@pytest.mark.slow_but("wider")
def test_parquet_with_many_columns(tmp_path, case):
    found = measure(tmp_path / "a.parquet", case)
    assert found["write_mib"] <= found["planned_mib"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.slow_but("a.jsonl", "a.parquet")
def test_a_large_row_stays_within_its_factor_and_is_let_go(tmp_path, name):
    found = measure(tmp_path / name, "large")
    assert found["write_mib"] <= found["planned_mib"] + PEAK_FACTOR * DEFAULT_MAX_ROW_BYTES / MIB
    assert found["left_mib"] <= found["planned_mib"]


class Entities(Sequence):
    def __len__(self):
        return 131_072

    def __getitem__(self, span):
        return [{"text": f"{start:30}", "start": start, "score": 0.5} for start in range(len(self))[span]]


def status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(name))


def restart_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def write_and_report(target, case):
    chance = np.random.default_rng(0)
    names = ["text", *map(str, range({"wide": 250, "wider": 2000, "widest": 12_000}.get(case, 2)))]
    rows = {"vectors": 20_000, "wide": 1500, "wider": 700, "widest": 600, "large": 3}[case]
    vectors = chance.standard_normal((64, 384), np.float32)
    column = ResultColumn("result", "vector", 384)
    if case == "large":
        column = ResultColumn("result", "records", fields=(("text", str), ("start", int), ("score", float)))
    output = open_output(target, column)
    output.expect(len(names))
    found = {"planned_mib": output.buffer_bytes / MIB, "planned_finish_mib": output.finish_bytes / MIB}

    before, started = restart_peak(), time.process_time()
    output.start({"job": 1}, dict.fromkeys(names, kinds.STRING), overwrite=False)
    for number in range(rows):
        if case == "large":  # four bytes a character in memory, and up to six in JSON
            text = '😀\1"a' + "\1" * (DEFAULT_MAX_ROW_BYTES - 8)
            output.write(Row("f", number, "line", {}, {"text": text}, HELD_FACTOR * len(text)), Entities())
            del text
        else:
            cells = dict.fromkeys(names, os.urandom(20).hex())
            output.write(Row("f", number, "line", {}, cells, 500), vectors[number % 64] + number)
        if number % 5000 == 0:
            output.checkpoint({})
    found |= {"write_mib": status("VmHWM") - before, "left_mib": status("VmRSS") - before}
    found["row_us"] = (time.process_time() - started) / rows * 1e6
    restart_peak()
    output.finish({})
    output.close()
    found["finish_mib"] = status("VmHWM") - before
    imported = [
        name for name in ("pyarrow", "pandas", "pyarrow.compute", "pyarrow.dataset") if name in sys.modules
    ]
    print(
        json.dumps({name: round(value, 1) for name, value in found.items()} | {"imported": imported}),
        file=sys.stderr,
    )


if __name__ == "__main__":
    write_and_report(*sys.argv[1:])
