"""`history`: latency and incidents, with no capture."""

import os
import pwd
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from harness import wait_until
from inferd_daemon import procfs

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


def test_old_steps_are_merged_into_minutes_and_kept_for_a_week(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache)
    client = daemon.connect()
    client.load(small_models.add(1), "m")
    client.infer("m", ONE)
    daemon.stop()
    now, hour = int(time.time() // 60 * 60), 3600
    with closing(sqlite3.connect(daemon.state_dir / "inferd.db")) as database, database:
        (row,) = database.execute("SELECT * FROM periods")
        ago = [600, 595, 7 * hour, 7 * hour - 5, 7 * hour - 55, 6 * 24 * hour, 8 * 24 * hour]
        rows = [(now - seconds, *row[1:]) for seconds in ago]
        database.executemany("INSERT INTO periods VALUES (?,?,?,?,?,?,?,?)", rows)
    daemon.start()

    wait_until(lambda: len(client.pull_history("m").steps) == 5)
    steps = client.pull_history("m").steps
    assert [(each.seconds, each.calls) for each in steps] == [(60, 1), (60, 3), *[(5, 1)] * 3]
    assert [(each.count, each.inputs) for each in steps[1].detail.calls] == [(3, "x=float32[1]")]
    assert [each.calls for each in client.history("m").periods] == [1, 3, 2, 1]
    assert [each.calls for each in client.history("m", since="1h", step="5s").periods] == [1] * 3


def test_the_oldest_steps_make_way_when_the_history_is_too_large(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache, history_size="300kB")
    daemon.stop()
    now = int(time.time() // 60 * 60)
    rows = [(now - 60 * ago, bytes(10_000)) for ago in range(2, 200)]
    with closing(sqlite3.connect(daemon.state_dir / "inferd.db")) as database, database:
        database.executemany("INSERT INTO periods VALUES (?, 'm', 1, 1, 0, x'80', 60, ?)", rows)
    client = daemon.start().connect()

    wait_until(lambda: len(client.pull_history().steps) < 30)

    assert client.pull_history().steps[-1].start == now - 120


def stored_calls(state_dir, folder):
    """Read from a copy, since the daemon locks the file, and to ask it would make it write."""
    for name in ("inferd.db", "inferd.db-wal"):
        shutil.copy(state_dir / name, folder)
    with closing(sqlite3.connect(folder / "inferd.db")) as database:
        query = "SELECT sum(calls) > 0 AND sum(length(detail)) > 0 FROM periods"
        return database.execute(query).fetchone()[0]


def test_a_killed_daemon_loses_only_its_last_step(start_daemon, shared_cache, tmp_path):
    daemon = start_daemon(cache_dir=shared_cache, history_step="100ms")
    client = daemon.connect()
    client.load(small_models.add(1), "m")
    client.infer("m", ONE)
    wait_until(lambda: stored_calls(daemon.state_dir, tmp_path))
    daemon.restart(signal.SIGKILL)

    assert [each.calls for each in client.history("m", by="shape").totals] == [1]


def test_time_is_split_by_caller_and_by_shape(daemon, client, name, tmp_path):
    client.load(small_models.relu(), name)
    (script := tmp_path / "indexer.py").write_text(
        "import inferd, numpy, sys\n"
        "with inferd.connect(sys.argv[1]) as client:\n"
        "    for _ in range(3): client.infer(sys.argv[2], {'x': numpy.ones((512, 4), 'float32')})"
    )
    subprocess.run([sys.executable, "-u", script, daemon.address, name], check=True)
    client.infer(name, {"x": [[7, 7, 7, 7]]})
    remote = daemon.connect("grpc")
    remote.infer(name, {"x": np.ones((1, 4), np.float32)})
    with pytest.raises(inferd.InvalidArgument):
        remote.infer(name, {"x": np.ones((1, 5), np.float32)})

    callers = {each.name: each for each in client.history(name, by="caller").totals}
    shapes = {each.name: each for each in client.history(name, by="shape").totals}

    (indexer,) = (each for who, each in callers.items() if who.startswith("indexer.py ("))
    assert pwd.getpwuid(os.getuid()).pw_name in indexer.name
    assert (indexer.calls, indexer.input_size) == (3, 512 * 4 * 4)
    assert 0 < indexer.run_us < indexer.mean_us
    assert (len(callers), callers["127.0.0.1"].calls, callers["127.0.0.1"].errors) == (3, 2, 1)
    assert sum(each.share for each in callers.values()) == pytest.approx(1)
    assert {shape: each.calls for shape, each in shapes.items()} == {
        "x=float32[512,4]": 3,
        "x=float32[1,4]": 2,
        "x=float32[1,5]": 1,
    }
    (period,) = client.history(name, step="1000d").periods
    assert (period.batch_size, period.load_us) == (1, 0)
    assert "x=float32[512,4]" in daemon.ctl("history", name, "--by", "shape").stdout


def test_a_token_names_its_caller(start_daemon, shared_cache, tmp_path):
    (token := tmp_path / "token").write_text("x" * 20)
    daemon = start_daemon(
        config=f'[tokens.web]\nfile = "{token}"', cache_dir=shared_cache, anonymous_admin=False
    )
    client = daemon.connect()
    client.load(small_models.add(1), "m")
    with inferd.connect(daemon.tcp_address, token="x" * 20) as remote:
        remote.infer("m", ONE)
        with pytest.raises(inferd.PermissionDenied):
            remote.explain()
    assert [each.name for each in client.history(by="caller").totals] == ["token:web"]


def test_a_step_keeps_few_shapes_and_all_the_calls(client, name):
    client.load(small_models.add(1), name)
    for length in range(1, 300):
        client.infer(name, {"x": np.ones(length, np.float32)})

    steps = client.pull_history(name).steps

    assert all(len(each.detail.calls) <= 24 and len(each.detail.slowest) <= 5 for each in steps)
    groups = [calls for step in steps for calls in step.detail.calls]
    assert sum(each.count for each in groups) == 299
    assert sum(each.size for each in groups) == 4 * sum(range(300))
    sizes = [each.input_size for each in client.history(name, by="shape").totals]
    assert len(sizes) == len({size.bit_length() for size in sizes})


@pytest.mark.parametrize("earlier_calls", [0, 5], ids=["whole", "prepared"])
def test_a_wait_for_a_load_is_told_from_the_run(client, name, earlier_calls):
    client.load(small_models.add(1), name)
    for _ in range(earlier_calls):
        client.infer(name, ONE)
    client.unload(name)
    client.infer(name, ONE)
    (period,) = client.history(name, step="1000d").periods
    assert 0 < period.load_us < period.max_us * 1.03


def test_the_time_of_a_call_that_timed_out_is_kept(daemon, client, name):
    client.load(small_models.counter(), name)
    with pytest.raises(inferd.DeadlineExceeded):
        client.infer(name, {"n": 10**12}, timeout=0.3)

    (total,) = wait_until(lambda: client.history(name, by="caller").totals)

    assert (total.calls, total.errors) == (1, 1)
    assert total.run_us > 0
    assert client.explain(name).models[0].p99_us == pytest.approx(total.mean_us, rel=0.03)
    assert "1 call, 1 failed" in daemon.ctl("explain", name).stdout
    with pytest.raises(inferd.InvalidArgument, match="whole number"):
        client.history(name, by="caller", step="7s")


@pytest.mark.parametrize(
    ("words", "program"),
    [("-u a/b.py c", "b.py"), ("-m pkg c", "pkg"), ("-umpkg c", "pkg"), ("-cpass secret", "")],
)
def test_a_python_program_is_never_named_after_its_arguments(words, program):
    assert procfs._script(words.split()) == program


def test_operators_are_sampled_from_few_calls_and_never_from_urgent_ones(
    start_daemon, shared_cache
):
    client = start_daemon(cache_dir=shared_cache, operator_sample=50).connect()
    client.load(small_models.counter(), "loop")
    for name in ("plain", "urgent"):
        client.load(small_models.add(1), name)
    calls = 0

    def sampled():
        nonlocal calls
        for _ in range(20):
            assert client.infer("plain", ONE)["y"] == 2
            client.infer("urgent", ONE, priority="high"), client.infer("urgent", ONE, timeout=60)
            client.infer("loop", {"n": 1})
        calls += 20
        return [each for each in client.history(by="operator").totals if each.calls >= 2]

    (total,) = wait_until(sampled, 60)

    assert (total.model, total.name, total.share) == ("plain", "Add", 1)
    assert total.calls <= calls / 50
    assert {each.model for each in client.history(by="operator").totals} == {"plain"}


@pytest.mark.parametrize("settings", [{"operator_sample": 0}, {"profiler": "session"}])
def test_sampling_can_be_off(start_daemon, shared_cache, settings):
    client = start_daemon(cache_dir=shared_cache, **{"operator_sample": 1} | settings).connect()
    client.load(small_models.add(1), "m")
    for _ in range(10):
        client.infer("m", ONE)
        assert not client.history(by="operator").totals


def test_wrong_questions_get_clear_errors(client):
    with pytest.raises(inferd.NotFound, match="there is no model 'nobody'"):
        client.history("nobody")
    with pytest.raises(inferd.InvalidArgument, match="a whole number of minutes"):
        client.history(step="7s")
    with pytest.raises(inferd.NotFound, match="there is no model 'nobody'"):
        client.explain("nobody")
    with pytest.raises(inferd.InvalidArgument, match="by caller, shape or operator"):
        client.history(by="colour")
