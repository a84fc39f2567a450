import gc
import os
import socket

os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("MEMFIT_BUDGET", None)
os.environ.pop("API_KEY", None)

import pytest

from support.bucket import made_up_settings
from support.models import Zoo

# No test may reach a real bucket, or look for this machine's credentials. Nothing listens on this socket.
_NOWHERE = socket.socket()
_NOWHERE.bind(("127.0.0.1", 0))
for _name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ.update(made_up_settings(f"http://127.0.0.1:{_NOWHERE.getsockname()[1]}"))

# torch and transformers leave a million objects, and walking them again and again takes a tenth of the time.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Turns `slow_but(ID, ...)` into `slow` on a test's other cases."""
    unmatched = {}
    for item in items:
        if mark := item.get_closest_marker("slow_but"):
            unmatched.setdefault(item.nodeid.partition("[")[0], set(mark.args)).discard(item.callspec.id)
            if item.callspec.id not in mark.args:
                item.add_marker(pytest.mark.slow)
    if not any("[" in argument for argument in config.args):
        assert not any(unmatched.values()), f"slow_but names cases that do not exist: {unmatched}"
