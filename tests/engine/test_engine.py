"""The engine is a child that may die, and the daemon's callers hardly notice."""

import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, is_running, wait_until
from processes import children, paused
from traffic import X, relu_traffic


@pytest.fixture(scope="module")
def daemon():
    """Not the shared one, whose engine must live."""
    with closing(Daemon()) as own:
        client = own.start().connect()
        client.load(small_models.relu(), "relu")
        client.load(small_models.divide(), "divide")
        yield own


def kill_engine(daemon):
    os.kill(pid := daemon.engine_pid, signal.SIGKILL)
    wait_until(lambda: daemon.status().engines[0].pid != pid)
    return pid


def test_no_caller_fails_when_the_engine_is_killed_under_load(daemon):
    restarts = daemon.status().engines[0].restarts
    with relu_traffic("relu", *map(daemon.connect, ["lane", "grpc"] * 2)) as traffic:
        for _ in range(2):
            pid = kill_engine(daemon)
            traffic.advance()
    assert daemon.status().engines[0].restarts == restarts + 2
    (line,) = [line for line in daemon.logs("the engine died") if line["pid"] == pid]
    assert "signal 9" in line["cause"]


def test_warm_models_come_back_unasked_even_if_the_next_engine_dies_too(daemon, client):
    client.load(small_models.add(1), "idle")
    client.unload("idle")
    client.infer("relu", X)
    hits = client.model("relu").calls
    kill_engine(daemon)
    kill_engine(daemon)
    wait_until(lambda: client.model("relu").state == client.model("divide").state == "warm")
    assert client.model("idle").state == "cold"
    assert client.model("relu").calls == hits


def test_while_the_engine_is_down_the_daemon_is_not_ready_and_timeouts_hold(daemon, client):
    dead = kill_engine(daemon)
    (starting,) = wait_until(lambda: set(children(daemon.process.pid, ".engine")) - {dead})
    with paused(starting):
        assert not client.status().ready
        with pytest.raises(inferd.DeadlineExceeded):
            client.infer("relu", X, timeout=0.1)
    os.kill(starting, signal.SIGKILL)
    assert client.infer("relu", X)["y"].tolist() == [[0, 0, 1, 2]]
    assert client.status().ready


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_a_request_that_kills_the_engine_fails_alone(daemon, path):
    daemon.restart()  # Each engine that died young has doubled the wait for the next.
    client = daemon.connect(path)
    # Large answers keep the bystanders in the engine for long after their runs.
    with relu_traffic("relu", *map(daemon.connect, ["lane", "grpc"] * 2), rows=500_000) as traffic:
        with pytest.raises(inferd.EngineCrashed, match="call to model 'divide' killed the engine"):
            client.infer("divide", small_models.FATAL, timeout=60)
        traffic.advance(1)
    harmless = {"a": np.array([6], np.int32), "b": np.array([3], np.int32)}
    assert client.infer("divide", harmless)["y"] == 2


def test_the_daemons_own_process_never_maps_onnxruntime(daemon, client):
    client.load(small_models.matmul(8), "matmul")
    with client.trace() as capture:
        daemon.connect("grpc").infer("relu", X)
    client.pull_trace(capture.id)
    assert "onnxruntime" in Path(f"/proc/{daemon.engine_pid}/maps").read_text()
    assert "onnxruntime" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()


def test_the_engine_leaves_sigterm_to_the_daemon(daemon, client):
    os.kill(pid := daemon.engine_pid, signal.SIGTERM)
    client.infer("relu", X)
    assert daemon.engine_pid == pid


def test_no_child_outlives_a_killed_daemon_and_its_clients_carry_on(daemon, client):
    client.load(small_models.add(2), "new")  # So that a compiler is there.
    client.infer("relu", X)
    (compiler,) = children(daemon.process.pid, ".compiler")
    # Paused, they stand for children too busy to notice that their channel has closed.
    with paused(engine := daemon.engine_pid), paused(compiler):
        daemon.stop(signal.SIGKILL)
        wait_until(lambda: not is_running(engine) and not is_running(compiler))
    daemon.start()
    assert client.infer("relu", X)["y"].tolist() == [[0, 0, 1, 2]]
