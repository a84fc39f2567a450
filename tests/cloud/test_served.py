"""A server of a model that is in a bucket."""

import signal

import numpy as np
import pytest

import memfit
from support.command import MIB
from support.server import Server, wait_for


@pytest.mark.slow
def test_a_model_is_served_and_replaced_from_a_bucket_and_no_copy_is_left(bucket, zoo, tmp_path):
    def hold_to(folder):
        with memfit.load(folder, threads=1) as model:
            expected = list(model.predict(["Marta left"]))
        np.testing.assert_allclose(server.predict("m", ["Marta left"]), expected, atol=2e-5)

    bucket.upload(zoo(), "first")
    bucket.upload(zoo(layers=1), "second")
    (path := tmp_path / "serve.toml").write_text(f'[models.m]\nmodel = "{bucket.url}/first"')
    with Server("--config", path, "--budget", "320MiB", watch=True) as server:
        hold_to(zoo())
        path.write_text(f'[models.m]\nmodel = "{bucket.url}/second"')
        server.process.send_signal(signal.SIGHUP)
        assert wait_for(lambda: "reloaded" in server.log) and "reloaded: replaced m" in server.log
        hold_to(zoo(layers=1))
    assert server.peak_bytes <= 320 * MIB and not list((tmp_path / "disk").glob("*/copy-*"))
