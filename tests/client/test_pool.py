"""Connections come and go without harm: after a timeout, when idle, and with few descriptors."""

import os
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
@pytest.mark.parametrize("limit", [10, 24])
def test_more_callers_than_descriptors_share_the_few_connections(daemon, path, limit):
    address = daemon.address if path == "lane" else daemon.tcp_address
    command = [sys.executable, "-c", textwrap.dedent(CROWD), address, str(limit)]
    assert subprocess.check_output(command, timeout=60) == b"200\n"


def test_with_no_descriptor_to_spare_a_call_fails_at_once_and_says_why(daemon):
    command = [sys.executable, "-c", textwrap.dedent(CROWD), daemon.address, "4"]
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
