"""What a session pins, what bounds it, and each way in which it ends."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inferd
import small_models
from harness import Daemon, find, wait_until

X = np.zeros(3, np.float32)
MB = np.zeros(10**6, np.uint8)
PATHS = pytest.mark.parametrize("path", ["lane", "grpc"])


@pytest.fixture(scope="module")
def daemon():
    limits = {"max_sessions": 3, "max_session_size": "2.5MB", "total_session_size": "3.5MB"}
    with closing(Daemon(keep_versions=1, max_request_size="8MB", **limits)) as own:
        client = own.start().connect()
        client.load(small_models.add(1), "add")
        client.load(small_models.counter(), "counter")
        yield own


@pytest.fixture(autouse=True)
def no_session_is_left(daemon):
    yield
    wait_until(lambda: (each := daemon.status().engines[0]).sessions == each.session_size == 0)


def memory_used(client):
    return client.status().engines[0].memory_used


def test_a_session_keeps_its_version_through_a_swap_an_unload_and_a_removal(either_client, name):
    client, before = either_client, memory_used(either_client)
    client.load(small_models.add(1), name)
    with client.session() as session:
        assert session.pin(name) == 1
        client.load(small_models.add(2), name)
        assert client.infer(name, {"x": X})["y"][0] == 2
        assert session.infer(name, {"x": X})["y"][0] == 1
        with client.session() as later:
            assert later.infer(name, {"x": X})["y"][0] == 2
        client.unload(name)
        assert session.infer(name, {"x": X}, version=1)["y"][0] == 1
        client.remove(name)
        client.load(small_models.add(3), name)
        assert session.infer(name, {"x": X})["y"][0] == 1
        assert (client.infer(name, {"x": X})["y"][0], client.model(name).calls) == (3, 1)
    client.remove(name)
    wait_until(lambda: memory_used(client) == before)


def test_pinning_an_earlier_version_makes_the_name_mean_it_and_a_rollback_keeps_it_warm(
    start_daemon,
):
    client = start_daemon().connect()
    client.load(small_models.add(1), "m")
    with client.session() as early, client.session() as session:
        early.pin("m")
        client.load(small_models.add(2), "m")
        assert session.pin("m", version=1) == session.infer("m", {"x": X})["y"][0] == 1
        client.rollback("m")
    client.unload(client.load(small_models.add(3), "other").name)  # The engine has caught up.
    assert client.model("m").state == "warm"


def test_an_unload_neither_waits_for_a_session_nor_holds_up_others(client, name):
    client.load(small_models.add(1), name)
    with client.session() as session:
        session.pin(name)
        client.unload(name, timeout=20)
        assert client.infer(name, {"x": X}, timeout=20)["y"][0] == 1
        assert client.model(name).state == "warm"
    wait_until(lambda: client.model(name).state == "cold")


def test_a_pinned_version_is_not_evicted_for_room_or_for_idling(start_daemon):
    client = start_daemon(memory_budget="80MB", keep_alive="1s").connect()
    feed = {"x": np.ones((1, 2048), np.float32)}
    for seed, name in enumerate("abc"):
        client.load(small_models.matmul(2048, seed), name)
    with client.session() as session:
        session.pin("a")
        for name in "bcbc":
            client.infer(name, feed)
        wait_until(lambda: client.model("c").state == "cold")
        assert client.model("a").state == "warm"
        session.pin("b")
        for caller in client, session:
            with pytest.raises(inferd.Overloaded, match="but sessions hold"):
                caller.infer("c", feed)
    client.infer("c", feed)


def test_a_session_has_a_limit_and_so_have_all_together(either_client):
    with either_client.session() as first, either_client.session() as second:
        handles = [first.upload(MB), first.upload(MB), second.upload(MB)]
        with pytest.raises(inferd.ResourceExhausted, match="max_session_size"):
            first.upload(MB)
        with pytest.raises(inferd.Overloaded, match="total_session_size"):
            second.upload(MB)
        with pytest.raises(inferd.ResourceExhausted, match="max_request_size"):
            second.upload(np.zeros(9 * 10**6, np.uint8))
        del handles[0]
        handles.append(first.upload(MB))
        first.close()
        second.upload(MB)


def test_a_step_past_the_limit_changes_nothing(either_client, name):
    graph = "(float[N] x) => (float[M] y, int64[1] n) { y = Concat<axis=0>(x, x) n = Shape(x) }"
    either_client.load(small_models.model(graph), name)
    with either_client.session({"y": "x"}) as session:
        session.infer(name, {"x": np.zeros(200_000, np.float32)})
        for _ in range(2):
            with pytest.raises(inferd.ResourceExhausted, match=r"would keep 3\.2 MB"):
                session.infer(name, {})
    either_client.remove(name)


def test_the_number_of_sessions_is_bounded(either_client):
    sessions = [either_client.session() for _ in range(4)]
    handles = [session.upload(X) for session in sessions[:3]]
    with pytest.raises(inferd.Overloaded, match="max_sessions"):
        sessions[3].upload(X)
    del sessions[0], handles[0]  # It is never closed.
    wait_until(lambda: len(either_client.sessions()) == 2)
    sessions[-1].upload(X)


@PATHS
def test_a_session_ends_when_its_process_is_killed_though_a_child_lives_on(daemon, client, path):
    script = """if True:
        import inferd, numpy, os, sys
        handle = inferd.connect(sys.argv[1]).session().upload(numpy.zeros(9))
        if not os.fork():
            sys.stdin.read(), os._exit(0)
        print(flush=True), sys.stdin.read()"""
    address = daemon.address if path == "lane" else daemon.tcp_address
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, address], **pipes) as process:
        process.stdout.readline()
        assert len(client.sessions()) == 1
        process.kill()
        wait_until(lambda: not client.sessions())


def test_a_call_that_times_out_ends_its_session(either_client):
    with either_client.session() as session:
        handle = session.upload(X)
        with pytest.raises(inferd.DeadlineExceeded):
            session.infer("counter", {"n": 10**12}, timeout=0.2)
        with pytest.raises(inferd.StateLost, match="given up"):
            session.read(handle)


@pytest.mark.parametrize("closed", ["session", "client"])
def test_closing_cancels_a_call_on_another_thread(client, either_client, closed):
    session = either_client.session()
    session.pin("counter")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(session.infer, "counter", {"n": 10**12})
        wait_until(lambda: client.sessions()[0].steps)
        (session if closed == "session" else either_client).close()
        with pytest.raises(inferd.FailedPrecondition, match=f"this {closed} is closed"):
            call.result(30)


@PATHS
def test_after_an_engine_restart_the_state_is_lost_and_a_new_session_works(daemon, path):
    client = daemon.connect(path)
    with client.session({"y": "x"}) as session:
        session.infer("add", {"x": X})
        os.kill(pid := daemon.engine_pid, signal.SIGKILL)
        wait_until(lambda: daemon.engine_pid != pid)
        for inputs in {}, {"x": X}:
            with pytest.raises(inferd.StateLost, match="its engine has stopped"):
                session.infer("add", inputs)
    with client.session() as session:
        assert session.infer("add", {"x": X})["y"][0] == 1


def test_a_session_whose_weights_are_damaged_is_lost_and_others_go_on(daemon, client, name):
    before, feed = set(find(daemon.cache_dir, "*")), {"x": np.ones((1, 256), np.float32)}
    client.load(small_models.matmul(256), name)
    files = [path for path in set(find(daemon.cache_dir, "*")) - before if path.is_file()]
    with client.session() as session, client.session() as idle:
        idle.pin(name)
        right = session.infer(name, feed)["y"]
        with max(files, key=lambda path: path.stat().st_size).open("r+b") as weights:
            weights.write(bytes(1 << 18))
        with pytest.raises(inferd.StateLost, match=r"files of model .* changed"):
            session.infer(name, feed)
        assert_array_equal(client.infer(name, feed, timeout=60)["y"], right)


def test_idle_sessions_end_and_those_without_a_lane_go_by_grpc(start_daemon):
    for settings, paths in ({}, ["lane", "grpc"]), ({"max_lanes": 0}, ["lane"]):
        daemon = start_daemon(session_timeout="500ms", **settings)
        sessions = [daemon.connect(path).session() for path in paths]
        handles = [session.upload(X) for session in sessions]
        wait_until(lambda daemon=daemon: not daemon.status().engines[0].sessions)
        for session, handle in zip(sessions, handles, strict=True):
            with pytest.raises(inferd.StateLost, match="session_timeout of 500 ms"):
                session.read(handle)


def test_a_stop_waits_for_busy_sessions_and_not_for_idle_ones(start_daemon):
    daemon = start_daemon(drain_timeout="10m")
    clients = [daemon.connect(path) for path in ("lane", "grpc")]
    clients[0].load(small_models.add(1), "add")
    idle = [client.session() for client in clients]
    handles = [session.upload(X) for session in idle]
    begun = threading.Barrier(3)

    def utterance(client):
        with client.session({"y": "x"}) as session:
            session.infer("add", {"x": X})
            begun.wait()
            steps = 1
            while not daemon.logs("stopping"):
                steps += not session.infer("add", {})
            for _ in range(500):
                steps += not session.infer("add", {})
            assert session.infer("add", {}, outputs=["y"])["y"][0] == steps + 1

    with ThreadPoolExecutor(2) as pool:
        utterances = pool.map(utterance, clients)
        begun.wait()
        daemon.restart()
        list(utterances)
    for session, handle in zip(idle, handles, strict=True):
        with pytest.raises(inferd.StateLost):
            session.read(handle)
    with clients[0].session() as session:  # The new engine has yet to hear of the model.
        assert session.infer("add", {"x": session.upload(X)})["y"][0] == 1
