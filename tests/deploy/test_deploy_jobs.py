"""The pods of deploy/job-*.yaml, run from those files."""

import json
import signal
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import memfit
from support.bucket import S3, made_up_settings, serving
from support.command import write_jsonl
from support.pods import guide_command, limit_bytes, manifest, start_pod
from support.texts import prose

# The first shard has the long rows, so that there is time to stop it.
ROWS = [{"id": at, "text": f"{at} {prose(at, 2 if at % 4 else 150)}"} for at in range(6000)]


def verdict(job, status, conditions=()):
    """What the Job's controller does about a pod that failed."""
    for rule in job["spec"]["podFailurePolicy"]["rules"]:
        codes = rule.get("onExitCodes", {"operator": "In", "values": []})
        assert codes["operator"] == "In"
        if status in codes["values"] or any(
            one["type"] in conditions for one in rule.get("onPodConditions", ())
        ):
            return rule["action"]
    return "Count"


class Cluster:
    """Runs one of the Jobs on a volume or in a bucket. Each pod starts with an empty disk of its own."""

    def __init__(self, image, kind, folder, s3):
        bucket = s3.new_bucket()
        self.job, self._image, self._folder = manifest(f"job-{kind}.yaml", bucket.name)["Job"], image, folder
        self._data, self._bucket = folder / "data", bucket if kind == "bucket" else None
        (self._data / "texts").mkdir(parents=True)
        self._secrets = {guide_command("secret", "memfit-bucket")[4]: made_up_settings(s3.address)}

    def put(self, name, rows):
        path = write_jsonl(self._data / "texts" / name, rows)
        if self._bucket:
            self._bucket[f"texts/{name}"] = path.read_bytes()

    def get(self, name):
        return self._bucket.download(name, self._data / name) if self._bucket else self._data / name

    def start(self, index):
        given = {"secrets": self._secrets, "volumes": {"memfit-data": self._data}}
        return start_pod(
            self._image, self.job, self._folder, variables={"JOB_COMPLETION_INDEX": str(index)}, **given
        )

    def stop_midway(self, index, number):
        with self.start(index) as pod:

            def spooled():
                return [path.stat().st_size for top in (pod.node, self._data) for path in top.rglob("rows")]

            pod.wait_for(spooled)
            for _ in range(2):  # the first checkpoint has ended once the second adds to the spool
                pod.signal(signal.SIGSTOP)
                time.sleep(1.1)  # so that one is due
                before = spooled()
                pod.signal(signal.SIGCONT)
                pod.wait_for(lambda before=before: spooled() != before)
            pod.signal(number)
            return pod.wait()

    def receipt(self, index):
        return json.loads(next(self.get("receipts").glob(f"shard-{index}-*")).read_text())


@pytest.fixture
def cluster(image, kind, tmp_path):
    with serving(S3()) as s3:
        yield Cluster(image, kind, tmp_path, s3)


@pytest.mark.slow_but("bucket")
@pytest.mark.parametrize("kind", ["bucket", "volume"])
def test_an_evicted_shard_resumes_and_the_shards_have_every_row_once(cluster, zoo):
    cluster.put("a.jsonl", ROWS[:1001])
    cluster.put("b.jsonl", ROWS[1001:])
    status = cluster.stop_midway(0, signal.SIGTERM)
    assert verdict(cluster.job, status, ["DisruptionTarget"]) == "Ignore"
    assert (status, verdict(cluster.job, status)) == (1, "Count")

    for pod in [cluster.start(index) for index in range(cluster.job["spec"]["completions"])]:
        pod.succeed()
    receipt = cluster.receipt(0)
    assert 0 < receipt["plan"]["resumed_rows"] < receipt["rows"]
    assert receipt["measured_peak_bytes"] <= receipt["budget_bytes"] < limit_bytes(cluster.job)
    table = pq.read_table(cluster.get("vectors")).sort_by("id")
    assert table.select(["id", "text"]).to_pylist() == ROWS
    expected = memfit.load(zoo()).encode([row["text"] for row in ROWS[::25]])
    assert np.allclose(table["embedding"].to_pylist()[::25], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["volume"])
def test_a_killed_shard_resumes_and_a_finished_one_does_nothing(cluster):
    cluster.put("a.jsonl", ROWS)
    assert verdict(cluster.job, 128 + signal.SIGKILL) == "Count"
    assert cluster.stop_midway(0, signal.SIGKILL) != 0
    assert "resuming after" in cluster.start(0).succeed()
    assert "is up to date" in cluster.start(0).succeed()
    assert pq.read_table(cluster.get("vectors"))["id"].to_pylist() == [row["id"] for row in ROWS[::4]]


@pytest.mark.slow_but("volume")
@pytest.mark.parametrize("kind", ["bucket", "volume"])
def test_a_bad_row_fails_its_shard_and_too_low_a_limit_fails_the_job(cluster):
    cluster.put("a.jsonl", [*ROWS[:5], {"id": 5, "text": ["not", {"a": "text"}]}, *ROWS[6:9]])
    bad = cluster.start(1)
    assert verdict(cluster.job, bad.wait()) == "FailIndex" and "line 6" in bad.log, bad.log
    cluster.start(2).succeed()

    cluster.job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] = "48Mi"
    small = cluster.start(3)
    assert verdict(cluster.job, small.wait()) == "FailJob" and "needs at least" in small.log, small.log
