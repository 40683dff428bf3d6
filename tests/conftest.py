import importlib
import os
import re
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

import inferd
from harness import Daemon
from inferd import hub

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("inferd", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("inferd")


@pytest.fixture(scope="session")
def daemon():
    """A daemon that tests share. A test that kills, restarts or counts needs `start_daemon`."""
    with closing(Daemon()) as shared:
        yield shared.start()


@pytest.fixture
def start_daemon():
    """Starts a daemon for this test alone. Takes the arguments of `Daemon`."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Daemon(**settings))).start()


@pytest.fixture
def client(daemon):
    with daemon.connect() as connected:
        yield connected


@pytest.fixture(params=["lane", "grpc"])
def either_client(daemon, request):
    with daemon.connect(request.param) as connected:
        yield connected


@pytest.fixture
def name(request):
    """A model name that no other test uses."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", request.node.name)[-100:].strip("_-")


@pytest.fixture(scope="session")
def download():
    """Fetches hf://OWNER/REPO/FILE. Offline, the test is skipped, except in CI."""

    def fetch(url):
        try:
            return hub.locate(url).download()
        except inferd.Unavailable as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def optional():
    """Imports a package that users need not have. Without it the test is skipped, except in CI."""

    def need(module):
        if os.environ.get("CI"):
            return importlib.import_module(module)
        return pytest.importorskip(module, reason=f"needs {module.replace('_', '-')}")

    return need


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """The paths of the models in `quantized_models`, by name."""
    import quantized_models

    return quantized_models.build(tmp_path_factory.mktemp("quantized"))


@pytest.fixture(scope="session")
def minilm(download):
    return download("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
