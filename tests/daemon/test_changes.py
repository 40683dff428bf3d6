"""A change to what is served that fails, or is killed, at any step leaves the old state serving."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import inferd
import small_models
from faults import Faults
from harness import Daemon, wait_until
from traffic import traffic

AMOUNTS = itertools.count(10)
"""Each new model adds another amount, so none is in the cache."""
DEQUANTIZES = small_models.dequantizing()
WEIGHTS = small_models.QUANTIZED
ROW = {"x": np.array([7])}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def daemon(faults, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    with closing(Daemon(env=faults.env, model_repository=repository, max_crashes=0)) as own:
        yield own.start()


@pytest.fixture(autouse=True)
def _no_fault_is_left(faults):
    yield
    faults.clear()


def prepare(change, daemon, client, name):
    """Serve a model that adds 1. Return a function that makes the change, or raises."""
    if change == "reload":
        (folder := daemon.settings["model_repository"] / name / "1").mkdir(parents=True)

        def reload(source):
            (folder / "model.onnx").write_bytes(source)
            done = len(daemon.logs("reloaded"))
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda: len(daemon.logs("reloaded")) > done or daemon.process.poll())
            if daemon.process.poll() or client.infer(name, {"x": [1]})["y"] == 2:
                (folder / "model.onnx").write_bytes(small_models.add(1))
                raise inferd.LoadFailed

        with suppress(inferd.LoadFailed):
            reload(small_models.add(1))
        return lambda: reload(small_models.add(next(AMOUNTS)))
    if change == "rollback":
        client.load(small_models.add(2), name)
    client.load(small_models.add(1), name)
    if change == "update":
        client.unload(name)
    return {
        "load": lambda: client.load(small_models.add(next(AMOUNTS)), name),
        "rollback": lambda: client.rollback(name),
        "update": lambda: client.update(name, pin=True, keep_alive="1h"),
    }[change]


def stored(client, name):
    model = client.model(name)
    return model.version, model.versions, model.pinned, model.keep_alive, model.tuning


STEPS = [("load", "raise"), ("load", "crash"), ("store", "raise"), ("store", "kill")]
CASES = [
    *((change, *step) for change in ("load", "rollback", "update", "reload") for step in STEPS),
    *(("load", point, "kill") for point in ("compile", "propose")),
]


@pytest.mark.parametrize(("change", "point", "fault"), CASES)
def test_a_change_that_fails_changes_nothing(daemon, faults, name, change, point, fault):
    client = inferd.connect(daemon.address, reconnect_timeout=0)
    make = prepare(change, daemon, client, name)
    before, own = stored(client, name), client.model(name).digest
    is_candidate = f"arguments[0].digest != {own!r}" if change != "update" else "True"
    faults.inject(point, fault, is_candidate if point == "load" else "True")
    kills_daemon = fault == "kill" and point != "compile"
    calls = [] if kills_daemon or change == "update" else [lambda: client.infer(name, {"x": [1]})]
    with traffic(*calls) as answers, pytest.raises(inferd.Error):
        make()
    assert faults.was_met()
    faults.clear()
    assert all(answer["y"] == 2 for each in answers for answer in each)
    if kills_daemon:
        daemon.restart()
    assert stored(client, name) == before
    assert client.infer(name, {"x": [1]})["y"] == 2
    make()
    assert stored(client, name) != before
    client.close()


def test_a_daemon_killed_just_after_it_stored_a_change_serves_that(daemon, faults, name):
    with inferd.connect(daemon.address, reconnect_timeout=0) as client:
        client.load(small_models.add(1), name)
        faults.inject("store", "kill after", once=True)
        with pytest.raises(inferd.Unavailable):
            client.load(small_models.add(2), name)
        daemon.restart()
        assert client.infer(name, {"x": [1]})["y"] == 3


def test_no_call_reaches_a_version_before_it_is_stored(daemon, faults, client, name):
    client.load(small_models.add(1), name)
    faults.inject("warm-up", "hang")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(client.load, small_models.add(2), name)
        wait_until(faults.was_met)
        with pytest.raises(inferd.NotFound, match="no version 2"):
            client.infer(name, {"x": [1]}, version=2, timeout=10)
        assert client.infer(name, {"x": [1]})["y"] == 2
        faults.clear()
    assert loading.result().version == 2


def test_a_pinned_model_that_made_way_for_a_failed_candidate_is_warm_again(start_daemon, faults):
    client = start_daemon(env=faults.env, memory_budget="12MB").connect()
    own = client.load(small_models.matmul(1024), "m", pin=True).digest
    faults.inject("load", "raise", f"arguments[0].digest != {own!r}")
    with pytest.raises(inferd.Error, match="injected"):
        client.load(small_models.matmul(1024, seed=1), "m")
    faults.clear()
    assert "to make room for m" in [each.detail for each in client.history("m").incidents]
    wait_until(lambda: client.model("m").state == "warm")


def test_a_tuning_that_cannot_be_served_is_not_stored(start_daemon, faults):
    daemon = start_daemon(env=faults.env, memory_budget="12MB")
    client = daemon.connect()
    client.load(DEQUANTIZES, "m")

    def is_right():
        return np.array_equal(client.infer("m", ROW)["y"][0], WEIGHTS[7])

    with pytest.raises(inferd.ResourceExhausted, match="memory budget"):
        client.tune("m", ROW, duration="300ms")
    assert is_right()
    daemon.restart()
    assert is_right()
    assert client.model("m").tuning is None

    daemon.settings["memory_budget"] = "60MB"
    daemon.restart()
    assert client.tune("m", ROW, duration="300ms").best
    assert client.model("m").state == "warm"
    for point, when in (("load", "not arguments[0].recipe.options.config"), ("store", "True")):
        faults.inject(point, "raise", when)
        with traffic(is_right) as (answers,), pytest.raises(inferd.Error, match="injected"):
            client.reset_tuning("m")
        faults.clear()
        assert all(answers)
        assert client.model("m").tuning
