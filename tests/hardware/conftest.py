"""The tests of `make test-gpu`, which runs them once for each part, without tests/conftest.py."""

import signal
from contextlib import suppress

import pytest

from gpu_kit.part import Part
from harness import Daemon

PART = Part.current()
OPTIONS = {"device": PART.device, "provider": PART.provider}
if PART.provider == "tensorrt":  # At the usual level, a few builds would take all the time.
    OPTIONS["provider_options"] = {"trt_builder_optimization_level": "0"}

_daemons = []
"""Those that are running. The first is shared, since each start on a GPU takes seconds."""
_LOG_LINES = 60
_FAILED = pytest.StashKey[dict]()


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*providers): is for these providers alone")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def applies(item):
        return all(PART.provider in marker.args for marker in item.iter_markers("only"))

    items[:] = filter(applies, items)
    for item in items:
        PART.record(item.name, "not reached")


def pytest_runtest_setup(item):
    PART.record(item.name, "unfinished")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and _FAILED not in item.stash:
        logs = [(each.folder / "log").read_text(errors="replace") for each in _daemons]
        item.stash[_FAILED] = {
            "message": report.longreprtext,
            "output": report.capstdout + report.capstderr,
            "logs": [log.splitlines()[-_LOG_LINES:] for log in logs],
        }
        PART.record(item.name, "failed", **item.stash[_FAILED])
        _stop(0, signal.SIGKILL)  # They may be dead or stuck, so the next test gets a new one.
    elif report.skipped:
        PART.record(item.name, "skipped", message=report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        PART.record(item.name, "passed", **dict(item.user_properties))
    return report


def pytest_sessionfinish():
    _stop(0)


def _start(**settings):
    _daemons.append(daemon := Daemon(device=[PART.device, "cpu"], **settings))
    return daemon.start()


def _stop(first, how=signal.SIGTERM):
    while _daemons[first:]:
        daemon = _daemons.pop()
        with suppress(Exception):
            daemon.stop(how)
            daemon.close()


@pytest.fixture
def part():
    return PART


@pytest.fixture
def daemon():
    """The shared daemon, which has no models when a test begins."""
    if _daemons and _daemons[0].process.poll() is not None:
        _stop(0)
    shared = _daemons[0] if _daemons else _start()
    yield shared
    if shared in _daemons:
        with shared.connect() as client:
            for model in client.models():
                client.remove(model.name)


@pytest.fixture
def start_daemon():
    """Starts a daemon for this test, which is then alone on the GPU. Takes `Daemon`'s arguments."""
    _stop(0)
    yield _start
    _stop(0)


@pytest.fixture
def client(daemon):
    return daemon.connect()


@pytest.fixture
def load():
    """Loads a model with the part's provider. Keywords are its options."""

    def load(client, source, name="m", provider_options=None, **options):
        merged = OPTIONS.get("provider_options", {}) | (provider_options or {})
        model = client.load(source, name, options=OPTIONS | options | {"provider_options": merged})
        assert (model.device, model.provider) == (PART.device, PART.provider)
        assert not model.uncompiled_reason
        return model

    return load


@pytest.fixture
def real_provider():
    if PART.is_fake:
        pytest.skip("the stand-in provider puts no node on a device")


@pytest.fixture
def memory_used():
    """Gives the bytes in use on the whole card."""
    if PART.memory_used() is None:
        pytest.skip("NVML does not give this device's memory")
    return PART.memory_used
