"""Inputs in a bucket give the rows that the same files give on a disk."""

import gzip
import io
import json
import random
import threading
from contextlib import closing

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from memfit.errors import InputError, MemfitError
from memfit.job.cloud import bucket as client
from memfit.job.cloud.bucket import StoredObject
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from memfit.tables.storage import block_cache
from memfit.tables.storage.block_cache import BlockCache, ObjectFile


def read(*names, **options):
    with closing(open_source(list(map(str, names)), ReadOptions((), None, **options))) as source:
        return [row.cells for row in source.read()]


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), compression="none", row_group_size=500)
    return sink.getvalue()


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def tree(bucket, tmp_path):
    feather.write_feather(pa.table({"text": ["arrow"]}), sink := io.BytesIO())
    files = {
        "a.jsonl": lines("a"),
        "ab.jsonl.gz": gzip.compress(lines("ab")),
        "b [1] ü%20#.csv": b"text;n\nb;1\n",
        "empty.txt": b"",
        "one.feather": sink.getvalue(),
        "logs/2024-01/x.jsonl": lines("january"),
        "logs/2024-02/x.jsonl": lines("february"),
        "logs/2024-02/deep/y.jsonl": lines("deep"),
        "logs/2024-02/.hidden.jsonl": lines("hidden"),
        "logs/2025-01/x.jsonl": lines("next year"),
        "table/lang=en/part-10.parquet": parquet(text=["ten"]),
        "table/lang=en/part-2.parquet": parquet(text=["two"]),
        "table/lang=de/000000_0": parquet(text=["null"]),
        "table/_temporary/part-3.parquet": parquet(text=["unfinished"]),
        "table/_SUCCESS": b"",
        "table-2/part.parquet": parquet(text=["a neighbour"]),
        "delta/_delta_log/0.json": b"{}",
        "delta/day=1/part.parquet": parquet(text=["deleted"]),
        "splits/train-00000-of-00001.parquet": parquet(text=["train"]),
        "splits/test-00000-of-00001.parquet": parquet(text=["test"]),
        "stream/_spark_metadata/0": b'v1\n{"path": "s3a://x/stream/kept.parquet"}\n',
        "stream/kept.parquet": parquet(text=["committed"]),
        "stream/again.parquet": parquet(text=["not committed"]),
    }
    for name, data in files.items():
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    bucket.upload(tmp_path / "tree", "tree")
    bucket["tree/table/"] = bucket["tree/table/lang=en/"] = b""  # as a console marks folders
    return tmp_path / "tree", f"{bucket.url}/tree"


def test_names_patterns_and_prefixes_mean_what_they_mean_on_a_disk(tree):
    names = ["a.jsonl", "b [1] ü%20#.csv", "empty.txt", "one.feather", "a*", "?.jsonl", "table", "table/"]
    names += [
        "logs/2024-*/x.jsonl",
        "logs/**/*.jsonl",
        "logs/202[4]-02/*.jsonl",
        "t*/",
        "table/*/part-?.parquet",
    ]
    names += ["stream", "stream/*.parquet", "splits/train-*"]
    for name in names:
        on_disk, in_bucket = (read(f"{root}/{name}") for root in tree)
        assert in_bucket == on_disk and (on_disk or name == "empty.txt"), name
    assert [row["text"] for row in read(f"{tree[1]}/table")] == ["null", "two", "ten"]
    for name in [
        "delta",
        "delta/day=1/part.parquet",
        "delta/*/*",
        "splits",
        "no.csv",
        "no*",
        "stream/again.parquet",
    ]:
        messages = set()
        for root in tree:
            with pytest.raises(InputError) as refusal:
                read(f"{root}/{name}")
            messages.add(str(refusal.value).replace(str(root), ""))
        assert len(messages) == 1, messages


def test_a_listing_is_paged_and_a_pattern_lists_only_its_own_start(s3, bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "7")
    monkeypatch.setattr(client, "_PAGE_KEYS", 5)
    for start in ("april", "may", "september"):
        for day in range(30):
            bucket[f"{start}-{day:02}.jsonl"] = lines(f"{start} {day}")
    failures = iter([None, "cut", "cut"])
    s3.fault = lambda request: next(failures, None) if "continuation-token" in request else None
    assert [row["text"] for row in read(f"{bucket.url}/may-*")] == [f"may {day}" for day in range(30)]
    assert s3.faults == 2 and 5 <= sum("list-type" in request for request in s3.asked) < 20
    assert sum(request.startswith(("GET", "HEAD")) and "may-07" in request for request in s3.asked) == 1


def test_columns_and_rows_that_are_not_read_are_not_fetched(s3, bucket, monkeypatch):
    monkeypatch.setattr(block_cache, "BLOCK_BYTES", 16 << 10)
    rng = random.Random(0)
    bucket["in.parquet"] = data = parquet(n=range(2000), image=[rng.randbytes(1000) for _ in range(2000)])
    with closing(open_source([f"{bucket.url}/in.parquet"], ReadOptions((), ("n",)))) as source:
        source.scan(True), source.identity()
        assert [row.cells["n"] for row in source.read()] == list(range(2000))
    assert s3.sent_bytes < len(data) / 5
    s3.fail_one_in(5)
    assert read(f"{bucket.url}/in.parquet") == pq.read_table(io.BytesIO(data)).to_pylist()
    assert s3.faults


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_an_object_that_is_replaced_while_it_is_read_is_an_error(bucket, monkeypatch, name):
    monkeypatch.setattr(block_cache, "BLOCK_BYTES", 16 << 10)
    monkeypatch.setenv("MEMFIT_INPUT_CACHE", "256KiB")

    def version(word):
        texts = [f"{word} {n} " * 40 for n in range(2000)]
        return parquet(text=texts) if name == "in.parquet" else lines(*texts)

    bucket[name] = version("old")
    with closing(open_source([f"{bucket.url}/{name}"], ReadOptions((), None))) as source:
        bucket[name] = version("new")
        with pytest.raises(InputError, match=f"{name} changed while it was being read"):
            for row in source.read():
                assert row.cells["text"].startswith("old")
    assert read(f"{bucket.url}/{name}", limit=1)[0]["text"].startswith("new")


def test_a_server_that_stays_down_is_no_fault_of_the_input(s3, bucket):
    bucket["in.parquet"] = parquet(text=["a"])
    s3.fault = lambda request: 503 if request.startswith("GET") and "?" not in request else None
    with pytest.raises(MemfitError, match=r"in.parquet: .* answers HTTP 503") as failure:
        read(f"{bucket.url}/in.parquet")
    assert not isinstance(failure.value, InputError)


@pytest.mark.parametrize("seed", range(3))
def test_the_ring_gives_each_readers_own_bytes_however_they_interleave(monkeypatch, tmp_path, seed):
    monkeypatch.setattr(block_cache, "BLOCK_BYTES", 64)
    monkeypatch.setenv("MEMFIT_INPUT_CACHE", f"{(1, 3, 9)[seed]}KiB")
    rng, pause = random.Random(seed), threading.Event()
    objects = {str(n): rng.randbytes(rng.choice([1, 64, 100, 5000, 20_000])) for n in range(12)}

    class Slow:
        def read(self, found, start, stop, write):
            for at in range(start, stop, 50):
                pause.wait(0.0001 * (at % 7 == 0))
                write(objects[found.key][at : min(at + 50, stop)])

    cache = BlockCache(tmp_path)
    files = [
        ObjectFile(key, StoredObject(key, len(data), "tag"), Slow(), cache) for key, data in objects.items()
    ]
    for _ in range(600):
        file = rng.choice(files)
        if rng.random() < 0.15:
            file.seek(rng.randrange(file.found.size + 9))
            cache.prefetch(rng.choice(files))
        at, size = file.tell(), rng.choice([0, 1, 30, 64, 200, 700])
        assert file.read(size) == objects[file.name][at : at + size]
    assert cache._file.seek(0, 2) <= (1, 3, 9)[seed] << 10
