"""A daemon under many callers, under too many, and under hardly any."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, memory_of, wait_until
from inferd_daemon.devices import cpu
from processes import cpu_seconds

FOREVER = {"n": 2**62}


@pytest.fixture(scope="module")
def daemon():
    own = Daemon(max_queue=2)
    yield own.start()
    own.close()


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_overload_is_refused_at_once_and_deadlines_clear_the_queue(daemon, path, name):
    client = daemon.connect(path)
    client.load(small_models.counter(), name, options={"parallel_runs": 1})
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(client.infer, name, FOREVER, timeout=2) for _ in range(5)]
        wait(calls)
    failures = sorted((call.exception() for call in calls), key=lambda error: error.code)
    assert [error.code for error in failures] == 3 * ["DEADLINE_EXCEEDED"] + 2 * [
        "RESOURCE_EXHAUSTED"
    ]
    assert "which is the daemon's max_queue" in str(failures[-1])

    def is_answered():  # The engine learns a moment later that the callers have gone.
        with suppress(inferd.Overloaded):
            return client.infer(name, {"n": 3}, timeout=30)["total"] == 3

    wait_until(is_answered)


def test_infer_many_waits_out_a_queue_that_it_fills_itself(either_client, name):
    either_client.load(small_models.counter(), name, options={"parallel_runs": 1})
    counts = range(2000, 2030)

    def refusals():
        answers = either_client.infer_many(name, ({"n": n} for n in counts), timeout=60)
        assert [answer["total"] for answer in answers] == list(counts)
        return either_client.model(name).errors

    wait_until(refusals)  # On a busy machine the calls may come too slowly to fill the queue.


def test_a_wrong_priority_is_refused(client):
    with pytest.raises(inferd.InvalidArgument, match="high, normal or low"):
        client.infer("m", {}, priority="urgent")


def test_models_that_are_seldom_called_leave_the_cores_alone_between_calls(daemon, client):
    for number in range(3):
        client.load(small_models.matmul(512, number), f"seldom-{number}")
    x, tasks, between = np.ones((64, 512), np.float32), Path(f"/proc/{daemon.engine_pid}/task"), 0
    for number in range(6):
        client.infer(f"seldom-{number % 3}", {"x": x})
        before = busy_seconds(tasks)
        time.sleep(0.1)
        between += busy_seconds(tasks) - before
    assert between < 0.03  # A pool that spins takes about 0.2.


def busy_seconds(tasks):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks.iterdir()) / 1e9


def test_with_one_core_a_model_starts_no_thread(start_daemon):
    daemon = start_daemon(cores=1)
    client, tasks = daemon.connect(), Path(f"/proc/{daemon.engine_pid}/task")
    before = len(list(tasks.iterdir()))
    client.load(small_models.matmul(256), "m")
    wait_until(lambda: len(list(tasks.iterdir())) <= before)
    assert client.devices()[0].cpu.cores == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}),
        ("0::/", {"cpu.max": "20000 100000"}),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50000", "cpu/a/cpu.cfs_period_us": "50000"},
        ),
    ],
)
def test_a_quota_of_one_core_or_less_is_one_core(membership, files, tmp_path, monkeypatch):
    for file, text in {"membership": membership, **files}.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text + "\n")
    monkeypatch.setattr(cpu, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpu, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cpu.usable_cores() == 1


def test_the_memory_of_one_huge_call_comes_back(daemon, client, name):
    graph = """(float[N] x) => (float y) {
        axes = Constant<value = int64[1] {1}>()
        column = Unsqueeze(x, axes)
        square = Add(column, x)
        y = ReduceMax<keepdims = 0>(square)
    }"""
    client.load(small_models.model(graph), name)
    before = memory_of(pid := daemon.engine_pid)
    for _ in range(2):
        assert client.infer(name, {"x": np.ones(8192, np.float32)})["y"] == 2
    assert memory_of(pid) > before + 200e6
    wait_until(lambda: memory_of(pid) < before + 30e6)


def test_cancelling_a_queued_task_leaves_the_running_call_alone(daemon, client, name):
    client.load(small_models.counter(), name, options={"parallel_runs": 1})

    async def main():
        async with inferd.aio.connect(daemon.address) as own:
            before = cpu_seconds(pid := daemon.engine_pid)
            running = asyncio.create_task(own.infer(name, FOREVER))
            await asyncio.to_thread(wait_until, lambda: cpu_seconds(pid) > before + 0.05)
            with pytest.raises(inferd.DeadlineExceeded):
                await own.infer(name, {"n": 1}, timeout=0.1)
            assert not running.done()
            running.cancel()
            return await own.infer(name, {"n": 2}, timeout=30)

    assert asyncio.run(main())["total"] == 2
