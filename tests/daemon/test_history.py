"""`history`: latency and incidents, with no capture."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from harness import wait_until

ONE = {"x": np.ones(1, np.float32)}


def calls_by_version(history):
    totals = {}
    for period in history.periods:
        calls, errors = totals.get(period.version, (0, 0))
        totals[period.version] = calls + period.calls, errors + period.errors
    return totals


def test_calls_are_counted_by_version_beside_the_swap(client, name):
    client.load(small_models.add(1), name)
    for _ in range(5):
        client.infer(name, ONE)
    assert calls_by_version(client.history(name)) == {1: (5, 0)}
    client.infer(name, ONE)
    client.load(small_models.add(2), name)
    with pytest.raises(inferd.InvalidArgument):
        client.infer(name, {})

    history = client.history(name)

    assert calls_by_version(history) == {1: (6, 0), 2: (1, 1)}
    assert history.periods[-1].p50_us is None
    assert [(each.kind, each.version, each.detail) for each in history.incidents if each.model] == [
        ("load", 1, ""),
        ("load", 2, ""),
        ("swap", 2, "from version 1"),
    ]


def test_percentiles_agree_with_a_trace_of_the_same_calls(client, name):
    client.load(small_models.counter(), name)
    with client.trace(name, slower_than=0, sample=10**6) as capture:
        for steps in [1] * 6 + [2000] * 4 + [20000]:
            client.infer(name, {"n": steps})
    times = sorted(e.dur for e in client.pull_trace(capture.id).events if e.cat == "request")

    (period,) = client.history(name, step="1000d").periods

    # The counters are written a moment before the answer, so they may be under but never over.
    assert period.calls == len(times) == 11
    for reported, traced in zip(
        (period.p50_us, period.p90_us, period.max_us), (times[5], times[9], times[10]), strict=True
    ):
        assert reported <= traced * 1.03 + 1
    assert period.max_us > 0.9 * times[9]


def test_evictions_and_restarts_are_kept_through_a_restart(start_daemon, shared_cache, capsys):
    daemon = start_daemon(memory_budget="400kB", cache_dir=shared_cache)  # Room for one.
    client = daemon.connect()
    for name in "ab":
        client.load(small_models.add(1), name)
    for name in "ababab":
        client.infer(name, ONE)
    client.remove("a")
    os.kill(daemon.engine_pid, signal.SIGKILL)
    wait_until(lambda: client.status().engines[0].restarts)
    daemon.restart()

    history = client.history("a", step="1000d")

    assert calls_by_version(history) == {1: (3, 0)}
    assert {each.kind: each.count for each in history.incidents} == {
        "start": 2,
        "load": 4,
        "eviction": 4,
        "restart": 1,
        "stop": 1,
    }
    printed = InProcess(capsys, "--address", daemon.address)("history", "--step", "1000d").out
    assert "eviction: to make room for b (4 times)" in printed
    assert "restart: the cpu engine was killed by signal 9" in printed


def test_it_goes_back_a_day_minute_by_minute(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache)
    client = daemon.connect()
    client.load(small_models.add(1), "m")
    client.infer("m", ONE)
    daemon.stop()
    now = int(time.time() // 60 * 60)
    with closing(sqlite3.connect(daemon.state_dir / "inferd.db")) as database, database:
        (row,) = database.execute("SELECT * FROM periods")
        ago = [(now - 60 * minutes, *row[1:]) for minutes in (10, 11, 23 * 60, 25 * 60)]
        database.executemany("INSERT INTO periods VALUES (?,?,?,?,?,?)", ago)
    daemon.start()

    assert len(client.history("m").periods) == 4
    assert len(client.history("m", since="1h").periods) == 3
    assert len(client.history("m", since="2d").periods) == 4


def test_wrong_questions_get_clear_errors(client):
    with pytest.raises(inferd.NotFound, match="there is no model 'nobody'"):
        client.history("nobody")
    with pytest.raises(inferd.InvalidArgument, match="a whole number of minutes"):
        client.history(step="90s")
