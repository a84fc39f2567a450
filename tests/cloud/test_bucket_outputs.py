"""Outputs in a bucket: whole or absent, resumed from an empty disk, and with one writer."""

import json
import os
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest

from memfit.errors import InputError, MemfitError
from memfit.job.cloud import bucket as client
from memfit.job.cloud import faults
from memfit.job.cloud.urls import Url
from memfit.job.output import bucket_state, lease
from memfit.job.output.durable import finished_record
from memfit.job.output.lease import LeaseLost
from memfit.tables.output import open_output
from memfit.tables.rows import BadRow, ResultColumn, Row

RESULT = ResultColumn("embedding", "vector", dimensions=2)
COLUMNS = {"text": pa.string()}
JOB = {"options": {"word": "first"}}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(bucket_state, "SAVE_SECONDS", 0)
    monkeypatch.setattr(bucket_state, "_MOST_TIME_SAVING", 1e9)
    monkeypatch.setattr(bucket_state, "PART_BYTES", 1000)


def write(output, rows, word="first"):
    for n in rows:
        if n == 1:
            output.reject(BadRow("in", n, "line", "bad", "raw", 0))
        else:
            output.write(Row("in", n, "line", {}, {"text": f"{word} {n}"}, 0, False, 0), [n, 0.5])
        output.checkpoint({"rows": n + 1})


def job(target, rows=6, word="first", overwrite=False):
    """Gives the row that it started at; None if it had nothing to do."""
    identity = {"options": {"word": word}}
    with closing(open_output(target, RESULT)) as output:
        if output.check(identity, overwrite, ()) is not None:
            return None
        done, tally = output.start(identity, COLUMNS, overwrite)
        assert tally.get("rows", 0) == done
        write(output, range(done, rows), word)
        output.finish({"rows": rows})
        return done


def texts(bucket, start):
    return bucket.table(start)["text"].to_pylist()


def expected(rows=6, word="first"):
    return [f"{word} {n}" for n in range(rows) if n != 1]


def new_pod(tmp_path, monkeypatch, numbers=count()):  # noqa: B008
    (disk := tmp_path / f"disk-{next(numbers)}").mkdir()
    monkeypatch.setenv("TMPDIR", str(disk))


def kill(output):
    """As after SIGKILL: nothing more is sent."""
    output._bucket._lease.let_lapse()
    output._open_spools.close()
    output._state.unlock()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.npy", "out.parquet", "out/"])
def test_a_new_pod_resumes_and_ends_with_the_local_output(s3, bucket, tmp_path, monkeypatch, name):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    job(name)
    first = open_output(f"{bucket.url}/{name}", RESULT)
    first.start(JOB, COLUMNS, False)
    write(first, range(4))
    kill(first)
    assert not bucket.listed("out")
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    new_pod(tmp_path, monkeypatch)
    with pytest.raises(InputError, match=r"unfinished job with 4 rows saved, but --word \(was 'first'"):
        job(f"{bucket.url}/{name}", word="second")
    assert job(f"{bucket.url}/{name}") == 4
    assert bucket[f"{name.rstrip('/')}.rejected"] == (tmp_path / f"{name.rstrip('/')}.rejected").read_bytes()
    if name == "out/":
        assert texts(bucket, name) == expected() and len(bucket.listed(name)) > 1
    else:
        assert bucket[name] == (tmp_path / name).read_bytes()
    assert bucket.listed(".") == [f".{name.rstrip('/')}.memfit/state"]
    assert not list(Path(os.environ["TMPDIR"]).glob("*/*"))
    assert job(f"{bucket.url}/{name}") is None
    assert finished_record(f"{bucket.url}/{name}", name == "out/").identity == JOB


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 9])
def test_wherever_the_network_goes_a_folder_is_old_or_new_or_unreadable(s3, bucket, monkeypatch, step):
    monkeypatch.setattr(client, "_RETRIES", {"max_retries": 0})
    seen = set()
    job(f"{bucket.url}/out/", 9, "old")
    before = {key: bucket[key] for key in bucket.listed()}
    for writes in count(0, step):
        target = s3.new_bucket()
        for key, data in before.items():
            target[key] = data
        left = iter(range(writes))
        s3.fault = lambda request, left=left: (
            None if request[0] in "GH" or next(left, None) is not None else 500
        )
        with suppress(MemfitError):
            job(f"{target.url}/out/", overwrite=True)
            break
        try:
            seen.add(texts(target, "out/")[0])
            assert texts(target, "out/") in (expected(9, "old"), expected())
        except pa.ArrowInvalid:
            seen.add("unreadable")
        s3.fault = lambda request: None
        job(
            f"{target.url}/out/",
            overwrite=not json.loads(target[".out.memfit/state"])["content"].get("progress"),
        )
        assert texts(target, "out/") == expected() and target.listed(".") == [".out.memfit/state"]
    assert {"old 0", "unreadable"} <= seen


def test_a_second_writer_is_refused_and_one_that_was_taken_for_dead_stops(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    target = f"{bucket.url}/out/"
    with closing(open_output(target, RESULT)) as first:
        first.start(JOB, COLUMNS, False)
        write(first, range(4))
        with pytest.raises(InputError, match="another memfit job is writing"):
            job(target)
        new_pod(tmp_path, monkeypatch)
        with (
            monkeypatch.context() as patient,
            pytest.raises(InputError, match="another memfit job is writing"),
        ):
            patient.setattr(lease, "_SILENT_RENEWALS", 300)
            job(target, overwrite=True)
        first._bucket._lease.let_lapse()  # as if its machine had frozen
        assert job(target, 5, "second", overwrite=True) == 0
        with pytest.raises(LeaseLost):
            write(first, range(4, 9))
    assert texts(bucket, "out/") == expected(5, "second")
    assert job(target, 5, "second") is None


def test_a_job_that_is_stopped_saves_what_it_has_and_a_lost_piece_starts_it_again(bucket, monkeypatch):
    monkeypatch.setattr(bucket_state, "SAVE_SECONDS", 3600)
    for name, damage, done in ("a.jsonl", None, 4), ("b.jsonl", b"x" * 200, 0), ("c.jsonl", "gone", 0):
        with closing(open_output(f"{bucket.url}/{name}", RESULT)) as output:
            output.start(JOB, COLUMNS, False)
            write(output, range(4))
            assert bucket.listed(f".{name}") == [f".{name}.memfit/state"]
        (piece,) = (key for key in bucket.listed(f".{name}") if "rows-" in key)
        if damage == "gone":
            del bucket[piece]
        elif damage:
            bucket[piece] = damage
        assert job(f"{bucket.url}/{name}") == done
        assert [json.loads(line)["text"] for line in bucket[name].splitlines()] == expected()


def test_what_stands_there_is_replaced_only_when_that_is_asked_and_safe(bucket):
    bucket["theirs.jsonl"] = bucket["theirs/notes.txt"] = b"kept"
    for name, overwrite, message in [
        ("theirs.jsonl", False, "already exists"),
        ("theirs/", True, "holds notes.txt, which memfit did not write"),
        ("theirs.jsonl/", True, "is not a folder"),
        ("theirs", True, "cannot tell what format"),
        ("", True, "the whole of"),
    ]:
        with pytest.raises(InputError, match=message):
            job(f"{bucket.url}/{name}", overwrite=overwrite)
    with pytest.raises(InputError, match="the input has no rows"):
        job(f"{bucket.url}/theirs.jsonl", 0, overwrite=True)
    with pytest.raises(InputError, match="there is no bucket named absent"):
        job("s3://absent/out.jsonl")
    assert {key: bucket[key] for key in bucket.listed()} == dict.fromkeys(
        ["theirs.jsonl", "theirs/notes.txt"], b"kept"
    )
    job(f"{bucket.url}/ours.jsonl")
    bucket["ours.jsonl"] = b"edited"
    with pytest.raises(InputError, match="changed after memfit wrote it"):
        job(f"{bucket.url}/ours.jsonl")
    job(f"{bucket.url}/ours.jsonl", 1, overwrite=True)
    assert bucket.listed("ours") == ["ours.jsonl"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_server_that_fails_one_request_in_ten_changes_nothing(s3, bucket, tmp_path, monkeypatch, seed):
    # The fixture leaves each request two tries of its six, and timing decides which requests fail.
    monkeypatch.setattr(faults, "PAUSES_SECONDS", (0,) * 20)
    s3.fail_one_in(10, seed)
    job(f"{bucket.url}/out/", 8)
    assert texts(bucket, "out/") == expected(8) and bucket.listed(".") == [".out.memfit/state"]
    (tmp_path / "large").write_bytes(data := os.urandom(11 << 20))
    s3.fail_one_in(3, seed)
    client.bucket_of(url := Url("s3", bucket.name, "large")).upload(url.key, tmp_path / "large")
    assert bucket["large"] == data and s3.faults > 3


def test_an_upload_that_is_called_off_leaves_the_old_object(bucket, tmp_path):
    def lost():
        raise LeaseLost

    bucket["large"] = b"old"
    (tmp_path / "large").write_bytes(bytes(6 << 20))
    with pytest.raises(LeaseLost):
        client.bucket_of(Url("s3", bucket.name, "")).upload("large", tmp_path / "large", lost)
    assert bucket["large"] == b"old"
