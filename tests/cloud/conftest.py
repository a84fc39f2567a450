import pytest

from memfit.job.cloud import bucket as client
from memfit.job.cloud import faults
from support.bucket import S3, made_up_settings, serving


@pytest.fixture(scope="session")
def s3():
    with serving(S3()) as server:
        yield server


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Gives this test an empty disk, no long waits, and clients that go to the given server."""

    def point(server):
        (tmp_path / "disk").mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(faults, "PAUSES_SECONDS", (0, 0, 0))
        monkeypatch.setattr(client, "_RETRIES", {"max_retries": 1})
        for name, value in {**made_up_settings(server.address), "TMPDIR": str(tmp_path / "disk")}.items():
            monkeypatch.setenv(name, value)
        server.fault, server.faults, server.sent_bytes = lambda request: None, 0, 0
        server.asked.clear()

    return point


@pytest.fixture
def bucket(s3, point_at):
    point_at(s3)
    return s3.new_bucket()
