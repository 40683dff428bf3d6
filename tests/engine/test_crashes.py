"""Models that keep killing the engine, runs that never end, and clients that die."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, memory_of, wait_until
from small_models import FATAL
from traffic import traffic

FINE = {"a": [6], "b": [3]}
SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]

CRASHES_ON_LOAD = """
import os, sys

if "inferd_daemon.engine" in sys.orig_argv:
    from inferd_daemon.runtime import loading

    def load(artifact, *rest, real=loading.load):
        if artifact.recipe.options.max_batch == 13 and os.path.exists({flag!r}):
            os.abort()
        return real(artifact, *rest)

    loading.load = load
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(CRASHES_ON_LOAD.format(flag=str(folder / "flag")))
    return folder


@pytest.fixture(scope="module")
def daemon(site):
    with closing(Daemon(env={"PYTHONPATH": site}, max_crashes=2, max_run_time="1s")) as own:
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
def test_a_model_whose_loads_keep_killing_the_engine_is_set_aside_until_loaded_again(client, site):
    load = partial(client.load, small_models.divide(), "fragile", options={"max_batch": 13})
    client.unload(load().name)
    before = restarts(client)
    (site / "flag").touch()
    with pytest.raises(inferd.FailedPrecondition, match="2 loads of it killed the engine"):
        client.infer("fragile", FINE)
    assert restarts(client) == before + 2
    (site / "flag").unlink()
    assert (load().version, client.infer("fragile", FINE)["y"]) == (1, 2)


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
