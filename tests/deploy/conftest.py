import pytest

import support.hub
from support.bucket import serving
from support.image import build, require_namespaces
from support.pods import MODEL, guide_command


@pytest.fixture(scope="session")
def hub(zoo):
    """It has a tiny model under the name that the files use, so that they run as they are."""
    with serving(support.hub.Hub(MODEL)) as server:
        server.publish(zoo())
        server.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        yield server


@pytest.fixture(scope="session")
def make_image(hub, tmp_path_factory):
    require_namespaces()

    def make(**arguments):
        folder = tmp_path_factory.mktemp("image")
        (folder / "token").write_text(f"{support.hub.TOKEN}\n")
        return build(folder, arguments, {"hf_token": folder / "token"}, hub.variables)

    return make


@pytest.fixture(scope="session")
def image(make_image):
    command = guide_command("build")
    name, value = command[command.index("--build-arg") + 1].split("=")
    return make_image(**{name: value})
