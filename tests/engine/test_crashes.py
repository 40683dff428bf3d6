"""Models that keep killing the engine, runs that never end, and clients that die."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from faults import Faults
from harness import Daemon, memory_of, wait_until
from inferd_daemon.devices.cpu import usable_cores
from small_models import FATAL
from traffic import traffic

FINE = {"a": [6], "b": [3]}
SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]

IS_FRAGILE = "arguments[0].recipe.options.max_batch == 13"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(autouse=True)
def _no_fault_is_left(faults):
    yield
    faults.clear()


@pytest.fixture(scope="module")
def daemon(faults):
    with closing(Daemon(env=faults.env, max_crashes=2, max_run_time="1s")) as own:
        own.start().connect().load(small_models.add(1), "bystander")
        yield own


@pytest.fixture
def bystander(client):
    """A caller of another model, none of whose calls may fail."""
    with traffic(partial(client.infer, "bystander", {"x": [1]}, timeout=60)) as (answers,):
        yield
    assert all(answer["y"] == 2 for answer in answers)


def restarts(client):
    return wait_until(lambda: (status := client.status()).ready and status).engines[0].restarts


def test_a_model_whose_calls_keep_killing_the_engine_is_set_aside_until_reinstated(daemon, client):
    client.load(small_models.divide(), "divide")
    for _ in range(2):
        with pytest.raises(inferd.EngineCrashed):
            client.infer("divide", FATAL)
    wait_until(lambda: client.model("divide").set_aside)
    assert "quarantine" in [each.kind for each in client.history("divide").incidents]
    daemon.restart()
    for call in (client.infer, client.submit):
        with pytest.raises(inferd.FailedPrecondition, match="2 calls to it killed the engine"):
            call("divide", FATAL)
    assert restarts(client) == 0
    assert "set aside" in daemon.ctl("model", "list").stdout
    daemon.ctl("model", "update", "divide", "--reinstate")
    assert client.infer("divide", FINE)["y"] == 2


@pytest.mark.usefixtures("bystander")
def test_a_model_whose_loads_keep_killing_the_engine_is_set_aside_until_reloaded(client, faults):
    load = partial(client.load, small_models.divide(), "fragile", options={"max_batch": 13})
    client.unload(load().name)
    before = restarts(client)
    faults.inject("load", "crash", IS_FRAGILE)
    with pytest.raises(inferd.FailedPrecondition, match="2 loads of it killed the engine"):
        client.infer("fragile", FINE)
    assert restarts(client) == before + 2
    faults.clear()
    assert (load().version, client.infer("fragile", FINE)["y"]) == (1, 2)
    client.remove("fragile")


@pytest.fixture
def busy(client):
    """An innocent model, one of whose calls is nearly always running."""
    client.load(small_models.counter(), "busy")
    with traffic(partial(client.infer, "busy", {"n": 5000}, timeout=60)):
        yield
    assert not client.model("busy").set_aside


@pytest.mark.usefixtures("busy")
@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_a_model_whose_steps_keep_killing_the_engine_is_set_aside(daemon, client, name, path):
    client.load(small_models.divide(), name)
    before, caller = restarts(client), daemon.connect(path)

    def keep_killing():
        for _ in range(6):
            with suppress(inferd.StateLost), caller.session() as session:
                session.infer(name, FATAL)

    with pytest.raises(inferd.FailedPrecondition, match="2 calls to it killed the engine"):
        keep_killing()
    assert restarts(client) - before in (2, 3)  # The first may not have been alone.


def test_jobs_and_profiled_calls_count_too(client, name):
    client.load(small_models.divide(), name)
    assert "killed the engine" in client.submit(name, FATAL).wait(60).error
    with pytest.raises(inferd.EngineCrashed):
        client.profile(name, FATAL)
    wait_until(lambda: client.model(name).set_aside)


def test_calls_that_are_never_sent_again_count_too(daemon, client, name):
    client.load(small_models.divide(), name)
    script = f"""if True:
        import os, inferd
        from inferd.transport.routing import Router
        Router.by_grpc = lambda *_: os._exit(0)
        inferd.connect({daemon.address!r}).infer({name!r}, {{"a": [-(2**31)], "b": [-1]}})"""
    for _ in range(4):
        assert client.infer(name, FINE)["y"] == 2
        subprocess.run([sys.executable, "-c", script], check=True)
    wait_until(lambda: client.model(name).set_aside)


def test_a_kill_from_outside_is_no_models_fault(daemon, client, name):
    client.load(small_models.counter(), name)
    for _ in range(2):
        with client.session() as session, ThreadPoolExecutor(1) as pool:
            step = pool.submit(session.infer, name, {"n": 2**62})
            wait_until(lambda: (found := client.sessions()) and found[0].steps)
            os.kill(daemon.engine_pid, signal.SIGKILL)
            assert isinstance(step.exception(), inferd.StateLost)
    assert client.infer(name, {"n": 3})["total"] == 3
    assert not client.model(name).set_aside


def test_a_load_that_is_under_way_at_another_models_crashes_is_not_blamed(client, faults, name):
    client.load(small_models.divide(), f"{name}-killer")
    client.load(small_models.add(1), name, options={"max_batch": 13})
    client.unload(name)
    faults.inject("load", "hang", IS_FRAGILE)
    with ThreadPoolExecutor(1) as pool, client.session() as session:
        session.pin(f"{name}-killer")
        call = pool.submit(client.infer, name, {"x": [1]})
        wait_until(faults.was_met)
        with pytest.raises(inferd.StateLost):
            session.infer(f"{name}-killer", FATAL)
        faults.clear()
        assert call.result()["y"] == 2
    assert not client.model(name).set_aside
    client.remove(name)


def test_a_warm_up_that_killed_the_engine_is_not_made_again(client, faults, name):
    before = restarts(client)
    faults.inject("warm-up", "crash")
    for _ in range(3):
        client.unload(client.load(small_models.add(77), name).name)
    assert restarts(client) == before + 1


def test_files_whose_first_loads_keep_killing_the_engine_are_refused(client, faults, name):
    load = partial(client.load, small_models.add(78), name, options={"max_batch": 13})
    before = restarts(client)
    faults.inject("load", "crash", IS_FRAGILE)
    for words in ("each time that it loaded", "are refused for 10 more minutes"):
        with pytest.raises(inferd.LoadFailed, match=words):
            load()
    assert restarts(client) == before + 2


def test_a_watchdog_that_raises_goes_on(daemon, client, faults):
    client.load(small_models.counter(), "counter")
    before = restarts(client)
    faults.inject("watchdog", "raise", once=True)
    wait_until(lambda: daemon.logs("a chore failed, and will be tried again"))
    with pytest.raises(inferd.DeadlineExceeded, match="max_run_time"):
        client.infer("counter", {"n": 2**62}, timeout=30)
    assert restarts(client) == before


def test_an_engine_that_has_lost_a_thread_is_replaced_even_if_an_observer_raises(daemon, faults):
    client, pid = daemon.connect(), daemon.engine_pid
    faults.inject("observe", "raise", once=True)
    faults.inject("accept", "raise", once=True)
    assert client.infer("bystander", {"x": [1]}, timeout=60)["y"] == 2
    assert daemon.engine_pid != pid
    assert daemon.logs("an engine's thread has ended")
    assert daemon.logs("cannot act on an engine's event")


def test_a_background_task_of_the_daemon_that_raises_starts_again(daemon, client, faults):
    faults.inject("restore", "raise", once=True)
    for _ in range(2):
        client.infer("bystander", {"x": [1]})
        before = restarts(client)
        os.kill(daemon.engine_pid, signal.SIGKILL)
        wait_until(lambda before=before: restarts(client) > before and faults.was_met())
    wait_until(lambda: client.model("bystander").state == "warm")
    (failure,) = daemon.logs("a background task failed, and will start again")
    assert failure["task"] == "restoring"


def test_no_call_waits_while_another_model_is_freed(client, faults, name):
    client.load(small_models.add(3), name)
    faults.inject("free", "hang")
    with ThreadPoolExecutor(1) as pool:
        unloading = pool.submit(client.unload, name)
        wait_until(faults.was_met)
        try:
            assert client.infer("bystander", {"x": [1]}, timeout=2)["y"] == 2
            assert not unloading.done()
        finally:
            faults.clear()


def test_a_single_threaded_copy_that_fails_to_load_is_not_charged(client, faults, name):
    if usable_cores() < 2:
        pytest.skip("needs two cores")
    client.load(small_models.shifts(), name)
    used, x = client.status().engines[0].memory_used, np.ones((8, 256), np.float32)
    faults.inject("load", "raise", "arguments[0].recipe.options.threads == 1")
    with traffic(*[partial(client.infer, name, {"x": x})] * 2 * usable_cores()):
        wait_until(faults.was_met)
        wait_until(lambda: client.status().engines[0].memory_used == used)


def test_a_run_that_never_ends_is_stopped_with_no_restart(client):
    client.load(small_models.counter(), "counter")
    before, job = restarts(client), client.submit("counter", {"n": 2**62})
    with pytest.raises(inferd.DeadlineExceeded, match="max_run_time"):
        client.infer("counter", {"n": 2**62})
    assert "max_run_time" in job.wait(30).error
    assert restarts(client) == before


@pytest.mark.usefixtures("bystander")
def test_an_operator_that_never_ends_costs_one_restart(client):
    graph = """(float[1,1,H,W] x) => (float[1,1,A,B] y) {
        y = MaxPool<kernel_shape = [1500, 1500]>(x)
    }"""
    client.load(small_models.model(graph), "pool")
    before = restarts(client)
    with pytest.raises(inferd.DeadlineExceeded, match="max_run_time"):
        client.infer("pool", {"x": np.zeros((1, 1, 3000, 3000), np.float32)})
    wait_until(lambda: restarts(client) == before + 1)


@pytest.mark.usefixtures("bystander")
def test_an_engine_that_hangs_is_replaced(daemon, client):
    os.kill(pid := daemon.engine_pid, signal.SIGSTOP)
    assert client.infer("bystander", {"x": [2]}, timeout=60)["y"] == 3
    assert daemon.engine_pid != pid


KILLED_CLIENTS = """
    import os, signal, sys
    import numpy as np
    import inferd
    from inferd import connect  # So that no child has to import it.

    address, count = sys.argv[1], int(sys.argv[2])
    for number in range(count):
        if not os.fork():
            client = connect(address)
            client.infer("bystander", {"x": [1]})
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * (1 + number % 20))  # Which kills it.
            while True:
                client.infer("bystander", {"x": np.ones(1 << 18, np.float32)})
                client.infer("counter", {"n": 2**62})
        assert os.wait()[1] == signal.SIGALRM
"""


@pytest.mark.parametrize("path", ["lane", "grpc"])
@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=SLOW)])
def test_clients_killed_in_mid_call_leave_nothing_behind(daemon, client, path, count):
    client.load(small_models.counter(), "counter")
    address, before = daemon.address if path == "lane" else daemon.tcp_address, restarts(client)
    pids = [daemon.process.pid, daemon.engine_pid]

    def kill(count):
        script = textwrap.dedent(KILLED_CLIENTS)
        subprocess.run([sys.executable, "-c", script, address, str(count)], check=True)

    def held():
        kinds = [f"/proc/{pid}/{kind}" for pid in pids for kind in ("fd", "task")]
        return sum(len(list(Path(kind).iterdir())) for kind in kinds)

    kill(10)
    handles, memory = held(), sum(map(memory_of, pids))
    kill(count)
    wait_until(lambda: held() <= handles + 8)  # A few lanes of the daemon's own are kept.
    assert sum(map(memory_of, pids)) < memory + 25e6
    assert restarts(client) == before
