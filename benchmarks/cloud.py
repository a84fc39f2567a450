"""Object storage: what each client library costs, and a large job from S3 to S3 that is killed and resumed.

The server is moto, on loopback. The model is tiny and the kept column wide, so the job is all reading and
writing.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import MEMFIT, MIB, Bench, mib, row, table

from support.bucket import S3, Objects, made_up_settings, serving
from support.models import make_model

_CELL_BYTES, _GROUP_ROWS = 32 << 10, 1024
_LIBRARY = """
import os, sys
from memfit.memory.allocator import settle_process
from memfit.memory.meter import process_bytes
settle_process()
import numpy
library, bucket, path = sys.argv[1:]
before, get = process_bytes(), os.environ.get
if library == "obstore":
    from pathlib import Path
    from memfit.job.cloud.bucket import bucket_of
    from memfit.job.cloud.urls import Url
    client = bucket_of(Url("s3", bucket, ""))
    client.head("absent")
    print(process_bytes() - before)
    client.upload("large", Path(path))
else:
    from pyarrow.fs import S3FileSystem
    keys = {"access_key": get("AWS_ACCESS_KEY_ID"), "secret_key": get("AWS_SECRET_ACCESS_KEY")}
    client = S3FileSystem(endpoint_override=get("AWS_ENDPOINT_URL"), region="us-east-1", **keys)
    client.get_file_info(f"{bucket}/absent")
    print(process_bytes() - before)
    with client.open_output_stream(f"{bucket}/large") as sink, open(path, "rb") as file:
        while piece := file.read(1 << 18):
            sink.write(piece)
print(process_bytes("VmHWM") - before)
"""


class LargeS3(S3):
    """moto copies a whole object to answer for a range of it, so the input's ranges come from its file."""

    input: Path

    def answer(self, method: str, path: str, headers: dict[str, str], body: bytes) -> Any:
        if method != "GET" or not path.endswith("/in.parquet"):
            return super().answer(method, path, headers, body)
        start, last = map(int, re.findall(r"\d+", headers["range"]))
        size = self.input.stat().st_size
        with self.input.open("rb") as file:
            data = os.pread(file.fileno(), last + 1 - start, start)
        return 206, {**self.known, "Content-Range": f"bytes {start}-{last}/{size}"}, data

    def hold(self, bucket: Objects, path: Path) -> None:
        bucket["in.parquet"], self.input = path.read_bytes(), path
        answered = super().answer("HEAD", f"/{bucket.name}/in.parquet", {"authorization": "made up"}, b"")[1]
        self.known = {
            name: value for name, value in answered.items() if name.lower() in ("etag", "last-modified")
        }


def write_input(bench: Bench, size_bytes: int) -> tuple[Path, int]:
    rng, queries, path = np.random.default_rng(0), bench.queries(), bench.folder / "in.parquet"
    schema, rows = pa.schema({"id": pa.int64(), "text": pa.string(), "image": pa.binary()}), 0
    with pq.ParquetWriter(
        path, schema, compression="none", use_dictionary=False, write_batch_size=32
    ) as writer:
        while rows * _CELL_BYTES < size_bytes:
            ids = range(rows, rows := rows + _GROUP_ROWS)
            columns = [ids, [queries[n % len(queries)] for n in ids], [rng.bytes(_CELL_BYTES) for _ in ids]]
            writer.write_table(pa.table(columns, schema=schema))
    return path, rows


def digest(tables: Any) -> tuple[list[int], np.ndarray]:
    """A checksum of each column that is kept, and the vectors."""
    sums, vectors = [0, 0, 0], [np.empty(0, np.float32)]
    for one in tables:
        for at, name in enumerate(("id", "text", "image")):
            for cell in one[name].to_pylist():
                sums[at] = zlib.crc32(cell if isinstance(cell, bytes) else str(cell).encode(), sums[at])
        if "embedding" in one.schema.names:
            vectors.append(one["embedding"].combine_chunks().flatten().to_numpy().copy())
    return sums, np.concatenate(vectors)


def libraries(bench: Bench, bucket: Objects) -> None:
    (bench.folder / "large").write_bytes(os.urandom(60 * MIB))
    table("Library", "MiB after a first request", "MiB at the peak of an upload")
    for library in ("obstore", "pyarrow.fs"):
        done = bench.run(sys.executable, "-c", _LIBRARY, library, bucket.name, bench.folder / "large")
        row(library, *(mib(int(figure)) for figure in done.stdout.split()))


def large_job(bench: Bench, server: LargeS3, bucket: Objects) -> None:
    path, rows = write_input(bench, bench.options.size_mb * 10**6)
    server.hold(bucket, path)
    model = make_model(bench.folder / "model", "bert", "embed")
    given, _ = digest(pq.ParquetFile(path).iter_batches(256))
    print(f"\nThe input has {path.stat().st_size:,} bytes and {rows:,} rows.")
    table("Run", "Peak MiB", "Planned MiB", "Parts", "Requests", "Failed", "Largest difference")
    unbroken = None

    def command(name: str) -> tuple[list[Any], dict[str, str]]:
        """Each run has a new, empty disk."""
        disk = tempfile.mkdtemp(dir=bench.folder)
        words = [*MEMFIT, model, f"{bucket.url}/in.parquet", "-o", f"{bucket.url}/{name}/"]
        words += ["--budget", "256MiB", "--receipt", bench.folder / "receipt.json"]
        return words, os.environ | {"TMPDIR": disk}

    def finish(label: str, name: str) -> int:
        """Gives the rows that it found done."""
        nonlocal unbroken
        server.asked, server.faults = [], 0
        words, environment = command(name)
        done, parts = bench.run(*words, env=environment), bucket.listed(f"{name}/")
        receipt = json.loads((bench.folder / "receipt.json").read_text())
        sums, vectors = digest(map(bucket.table, parts))
        unbroken = vectors if unbroken is None else unbroken
        assert sums == given and receipt["rows"] == rows, "the rows differ from the input's"
        peaks = mib(done.peak_bytes), mib(receipt["planned_peak_bytes"])
        row(label, *peaks, len(parts), len(server.asked), server.faults, np.abs(vectors - unbroken).max())
        for key in parts:
            del bucket[key]
        return int(receipt["plan"].get("resumed_rows", 0))

    finish("Unbroken", "whole")
    words, environment = command("broken")
    fatal = f"/parts-{bench.options.size_mb // 270}"  # the worst moment: a part is whole, and not yet saved
    with subprocess.Popen(list(map(str, words)), env=environment, stderr=subprocess.DEVNULL) as job:
        server.fault = lambda request: job.send_signal(signal.SIGKILL) if fatal in request else None
    assert job.returncode == -signal.SIGKILL and not bucket.listed("broken/")
    (unsaved,) = (pq.read_metadata(one).num_rows for one in Path(environment["TMPDIR"]).rglob("*.parquet"))
    saved = sum(bucket.table(key).num_rows for key in bucket.listed(".broken") if "/parts-" in key)
    server.fail_one_in(10)
    again = saved + unsaved - finish("Resumed, with one request in ten failing", "broken")
    print(f"\nKilled after {saved + unsaved:,} rows, it did {again:,} again; that part had {unsaved:,}.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--size-mb", type=int, default=1000)
    bench = Bench(__doc__, parser)
    with serving(LargeS3()) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(made_up_settings(server.address), AWS_EC2_METADATA_DISABLED="true")
        libraries(bench, server.new_bucket())
        large_job(bench, server, server.new_bucket())


if __name__ == "__main__":
    main()
