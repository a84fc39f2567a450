"""Documents in a bucket, and reusing an output that is there."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import memfit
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
