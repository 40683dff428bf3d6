import ctypes.util
import importlib
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

import disks
import fake_gpus
import inferd
from harness import Daemon
from inferd.sources import hub

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for setting in ("ADDRESS", "TOKEN", "TOKEN_FILE", "TLS", "CA", "CLIENT_CERT", "CLIENT_KEY"):
    os.environ.pop(f"INFERD_{setting}", None)  # Those of the person who runs the tests.
os.environ["INFERD_DEVICE"] = "cpu"  # For private daemons, whatever GPUs the machine has.
# A script's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start hundreds of processes. Without these settings each would compile inferd's source
# again, and numpy's idle threads would spin in each for a tenth of a second.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# It registers `inference.*`, as tritonclient does, so it is run only by name, in its own process.
collect_ignore = ["system/test_fuzz_targets.py"]
collect_ignore += ["hardware"]  # `make test-gpu` runs these, in an environment of their own.

settings.register_profile("inferd", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("inferd")

LONGEST_FIRST = ["engine", "daemon", "system", "dropin", "gpu", "compiler", "client", "cli"]
"""Folders, by how long their files take. With the short files last, the workers end together."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with most tests first.


def pytest_collection_modifyitems(items):
    ranks = {folder: rank for rank, folder in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _own_digest_cache(tmp_path_factory):
    """Keep the digests of test models out of the user's cache, but go on using the hub's."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(cache / "ms-playwright"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("xdg"))


@pytest.fixture(scope="session")
def daemon():
    """A daemon that tests share. A test that kills, restarts or counts needs `start_daemon`."""
    with closing(Daemon(http="127.0.0.1:0")) as shared:
        yield shared.start()


@pytest.fixture
def start_daemon():
    """Starts a daemon for this test alone. Takes the arguments of `Daemon`."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Daemon(**settings))).start()


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """A `cache_dir` that spares a private daemon its compiler, if an earlier one had its models.

    It is only for tests that pass whether or not their models are in the cache.
    """
    return tmp_path_factory.mktemp("cache")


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


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a file system of a size such as "1m", and returns its folder."""

    def mount(size):
        if not disks.mount(tmp_path, f"size={size}"):
            pytest.skip("needs the right to mount a small file system")
        return tmp_path

    yield mount
    disks.unmount(tmp_path)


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


@pytest.fixture(scope="session")
def require():
    """Skips a test for want of something, except in CI, where it fails."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory, optional, require):
    """The folder of the libraries in `fake_gpus`."""
    optional("cuda.bindings")
    optional("nvtx")
    require(shutil.which("cc"), "a C compiler")
    return fake_gpus.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(fake_driver, tmp_path_factory):
    return fake_gpus.FakeGpus(fake_driver, tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="session")
def software_vulkan(optional, require):
    """Variables for a daemon whose `webgpu` device is Mesa's lavapipe."""
    optional("onnxruntime_ep_webgpu")
    installed = Path(__file__).parents[1].glob("build/lavapipe/share/vulkan/icd.d/lvp_icd.*.json")
    driver = os.environ.get("VK_ICD_FILENAMES") or next(installed, None)
    require(driver and ctypes.util.find_library("vulkan"), "libvulkan1, and `make lavapipe`")
    return {"VK_ICD_FILENAMES": driver, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
