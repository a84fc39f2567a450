"""Documents in a bucket, and reusing an output that is there."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import memfit
from memfit.job import life_cycle
from memfit.job.cloud.bucket import Bucket
from memfit.job.output import bucket_state
from support import texts


@pytest.mark.parametrize("output", ["index/", "index.parquet", "index.jsonl"])
@pytest.mark.slow_but("index/")
def test_an_index_in_a_bucket_follows_the_documents_there(zoo, bucket, tmp_path, output):
    for number in range(12):
        bucket[f"docs/{number % 2}/{number}.md"] = texts.prose(number, 90).encode()
    bucket["docs/empty.md"], bucket["docs/logo.png"] = b"", b"\x89PNG"
    docs, index = f"{bucket.url}/docs/", f"{bucket.url}/{output}"
    daily = {"chunk": 64, "reuse": index, "overwrite": True}
    assert memfit.predict(zoo(), docs, index, **daily).counts["reused"] == 0
    bucket["docs/0/2.md"] = b"Marta left."
    del bucket["docs/1/3.md"]
    receipt = memfit.predict(zoo(), docs, index, **daily)
    assert receipt.counts["reused"] == receipt.rows - 1

    assert memfit.predict(zoo(), docs, "copy.parquet", chunk=64, reuse=index).counts["reused"] == receipt.rows
    bucket.download("docs", tmp_path / "local")
    memfit.predict(zoo(), "local", "fresh.parquet", chunk=64)
    found, fresh = pq.read_table("copy.parquet"), pq.read_table("fresh.parquet")
    assert found.drop_columns("embedding") == fresh.drop_columns("embedding")
    np.testing.assert_allclose(found["embedding"].to_pylist(), fresh["embedding"].to_pylist(), atol=1e-5)
    with pytest.raises(memfit.InputError, match="--dtype"):
        memfit.predict(zoo(), docs, index, dtype="int8", **daily)


def test_the_daily_command_completes_a_folder_that_it_left_half_replaced(zoo, bucket, monkeypatch):
    monkeypatch.setattr(bucket_state, "PART_BYTES", 1)
    monkeypatch.setattr(life_cycle, "CHECKPOINT_SECONDS", 0)
    bucket["docs/a.md"], index = texts.prose(0, 2000).encode(), f"{bucket.url}/index/"
    daily = partial(
        memfit.predict, zoo(), f"{bucket.url}/docs/", index, chunk=64, reuse=index, overwrite=True, threads=1
    )
    assert daily().rows and len(bucket.listed("index/")) > 1
    bucket["docs/a.md"] = b"Marta left."
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(Bucket, "copy", Mock(side_effect=KeyboardInterrupt))
        daily()
    with pytest.raises(memfit.InputError, match="cannot be reused"):
        memfit.predict(zoo(), f"{bucket.url}/docs/", "other.parquet", chunk=64, reuse=index)
    assert daily().plan["resumed_rows"] == 1
    assert bucket.table("index/")["text"].to_pylist() == ["Marta left."]
