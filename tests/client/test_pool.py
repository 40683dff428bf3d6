"""Connections come and go without harm: after a timeout, when idle, and with few descriptors."""

import itertools
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import inferd
from harness import wait_until
from inferd.transport.http2 import Http2
from inferd.transport.waiting import BlockingWaiter, deadline_after, finish
from small_models import add, counter

CROWD = """
    import resource, sys, numpy, inferd
    from concurrent.futures import ThreadPoolExecutor

    def call(n):
        return client.infer("counter", {"n": numpy.array(500 + n)})["total"] == 500 + n

    with inferd.connect(sys.argv[1]) as client, ThreadPoolExecutor(40) as pool:
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]),) * 2)
        print(sum(pool.map(call, range(200))))
"""


@pytest.fixture(scope="module", autouse=True)
def models(daemon):
    with daemon.connect() as client:
        client.load(add(1), "plus-one")
        client.load(counter(), "counter")


def lane_memory(pid):
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if "inferd-lane" in os.path.realpath(path):
                sizes[path.stat().st_ino] = path.stat().st_blocks * 512
    return sum(sizes.values())


def test_the_call_after_one_that_timed_out_succeeds(either_client):
    for number in range(100):
        with pytest.raises(inferd.DeadlineExceeded):
            either_client.infer("counter", {"n": 2**62}, timeout=0.001 * (1 + number % 5))
        assert either_client.infer("plus-one", {"x": [number]}, timeout=30)["y"] == number + 1


def test_the_memory_of_a_burst_of_large_calls_comes_back(daemon, either_client):
    x, pid = np.ones(2_000_000, np.float32), daemon.engine_pid
    before = lane_memory(pid)
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: either_client.infer("plus-one", {"x": x}), range(12)))
    assert lane_memory(pid) >= 2 * x.nbytes
    wait_until(lambda: lane_memory(pid) < min(before + x.nbytes, 4 * x.nbytes))


@pytest.mark.parametrize("path", ["lane", "grpc"])
@pytest.mark.parametrize("limit", [6, 20])
def test_more_callers_than_descriptors_share_the_few_connections(daemon, path, limit):
    address = daemon.address if path == "lane" else daemon.tcp_address
    command = [sys.executable, "-c", textwrap.dedent(CROWD), address, str(limit)]
    assert subprocess.check_output(command, timeout=60) == b"200\n"


def test_with_no_descriptor_to_spare_a_call_fails_at_once_and_says_why(daemon):
    command = [sys.executable, "-c", textwrap.dedent(CROWD), daemon.address, "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stderr.endswith("Too many open files; raise `ulimit -n`\n")


def test_a_daemon_with_few_descriptors_serves_a_crowd(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache, descriptors=128)
    daemon.connect().load(counter(), "counter")
    command = [sys.executable, "-c", textwrap.dedent(CROWD)]
    crowds = [
        subprocess.Popen([*command, address, "1024"], stdout=subprocess.PIPE)
        for address in (daemon.address, daemon.address, daemon.tcp_address)
    ]
    assert [crowd.communicate(timeout=60)[0] for crowd in crowds] == [b"200\n"] * 3


def at_each_line(work, act):
    """Repeat some work, and act once in each round, as a signal's handler might: a line later."""
    for moment in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, moment=moment):
            if "inferd/transport" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == moment:
                act()
            return trace

        yield work(lambda: sys.settrace(trace))
        if next(lines) <= moment:
            return


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_an_interrupt_at_any_line_of_a_call_costs_the_client_nothing(daemon, path):
    client, feed = daemon.connect(path), {"x": np.ones(1, np.float32)}

    def interrupt():
        raise KeyboardInterrupt

    def work(arm):
        for _ in range(4):
            assert client.infer("plus-one", feed, timeout=10)["y"] == 2
        with suppress(KeyboardInterrupt):
            arm()
            client.infer("plus-one", feed)
        sys.settrace(None)

    for _ in range(4):  # So that more lanes are lost than the pool has.
        assert len(list(at_each_line(work, interrupt))) > 20


def test_a_client_can_be_closed_at_any_line_of_its_own_call(daemon):
    clients = []

    def work(arm):
        clients.append(inferd.connect(daemon.address))
        (session := clients[-1].session({"y": "x"})).infer("plus-one", {"x": [0]})
        try:
            arm()
            return session.infer("plus-one", {}, outputs=["y"])["y"].item()
        except inferd.FailedPrecondition as error:
            return str(error)
        finally:
            sys.settrace(None)
            clients[-1].close()

    assert set(at_each_line(work, lambda: clients[-1].close())) == {2, "this client is closed"}


def test_a_write_that_had_to_wait_ends_with_no_word_from_the_peer(monkeypatch):
    ours, theirs = socket.socketpair()
    refusals, send = [BlockingIOError], socket.socket.send

    def send_at_the_second_try(sock, data):
        if refusals:
            raise refusals.pop()
        return send(sock, data)

    monkeypatch.setattr(socket.socket, "send", send_at_the_second_try)
    with ours, theirs:
        ours.setblocking(False)
        (http := Http2(ours, BlockingWaiter())).open_stream([])
        finish(http.send(b"the body", deadline_after(5)))
        assert theirs.recv(1000).endswith(b"the body")
