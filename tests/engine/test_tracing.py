"""Tracing a live daemon, with each of the two profilers."""

import json
import os
import re
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, find, wait_until
from processes import children, paused
from traced import assert_well_formed, contains, model_events, spans
from traffic import X, relu_traffic


@pytest.fixture(scope="module", params=["run", "session"])
def daemon(request):
    with closing(Daemon(profiler=request.param)) as own:
        client = own.start().connect()
        client.load(small_models.relu(), "relu")
        client.load(small_models.matmul(4), "matmul")
        client.load(small_models.counter(), "counter")
        yield own


@pytest.fixture(autouse=True)
def no_capture_is_left_running(daemon):
    yield
    with daemon.connect() as client, suppress(inferd.FailedPrecondition):
        client.stop_trace()


def call(client, model, times=1, rows=1):
    for _ in range(times):
        client.infer(model, {"x": np.ones((rows, 4), np.float32)})


def test_two_traces_hold_their_own_runs_only_and_no_warm_up(daemon, client, name):
    captures = []
    for rows in (2, 3):
        with client.trace() as capture:
            client.load(small_models.relu(), f"{name}-{rows}")
            call(client, f"{name}-{rows}", times=rows, rows=rows)
        call(client, f"{name}-{rows}")
        captures.append(capture)
    for rows, capture in zip((2, 3), captures, strict=True):
        trace = client.pull_trace(capture.id)
        assert_well_formed(trace, ["Relu"])
        assert [op.args.inputs for op in spans(trace, "op")] == [f"float32[{rows},4]"] * rows
        assert model_events(trace) == ["load"]
        assert trace.header.profiler == daemon.settings["profiler"]


@pytest.mark.parametrize(
    ("chosen", "seen"), [("relu", ["relu"]), (None, ["matmul", "relu"])], ids=["one", "all"]
)
def test_a_trace_covers_one_model_or_all(client, chosen, seen):
    with client.trace(chosen) as capture:
        call(client, "matmul")
        call(client, "relu")
    trace = client.pull_trace(capture.id)
    assert [op.args.model for op in spans(trace, "op")] == trace.report().models == seen


def test_the_file_is_trace_event_json_whose_operators_name_their_request(either_client, tmp_path):
    with either_client.trace() as capture:
        call(either_client, "relu")
    trace = either_client.pull_trace(capture.id, tmp_path / "trace.json")
    file = json.loads((tmp_path / "trace.json").read_text())
    (op,) = [event for event in file["traceEvents"] if event.get("cat") == "op"]
    (request,), (model,) = spans(trace, "request"), trace.header.models
    assert op["ph"] == "X"
    assert (
        op["args"].items()
        >= {
            "model": "relu",
            "node": model.graph.nodes[0].name,
            "op_type": "Relu",
            "provider": "CPUExecutionProvider",
            "request_id": request.args.request_id,
        }.items()
    )
    assert file["metadata"]["id"] == capture.id
    by_lane = either_client.address.startswith("unix:")
    assert request.args.caller.endswith(f"({os.getpid()})") == by_lane


def test_spans_lie_where_the_callers_own_clock_puts_them(client):
    with client.trace() as capture:
        windows = []
        for steps in (300, 1, 100):
            start = time.monotonic_ns() // 1000
            client.infer("counter", {"n": np.array(steps)})
            windows.append((start, time.monotonic_ns() // 1000))
    requests = spans(client.pull_trace(capture.id), "request")
    pairs = list(zip(windows, requests, strict=True))
    earliest_origin = max(start - request.ts for (start, _), request in pairs)
    latest_origin = min(end - request.ts - request.dur for (_, end), request in pairs)
    assert earliest_origin <= latest_origin + 2


def test_tracing_under_load_needs_no_reload_and_fails_no_request(daemon, client):
    engine, ids, seen = daemon.engine_pid, [], set()
    with relu_traffic("relu", client, client, daemon.connect("grpc")) as traffic:
        for _ in range(4):
            with client.trace() as capture:
                traffic.advance(10)
            ids.append(capture.id)
    for trace in map(client.pull_trace, ids):
        assert_well_formed(trace, ["Relu"])
        assert (trace.header.complete, trace.header.dropped_runs) == (True, 0)
        assert model_events(trace) == []
        requests = {event.args.request_id for event in spans(trace, "request")}
        assert len(requests) >= 27
        assert seen.isdisjoint(requests)
        seen |= requests
    assert daemon.engine_pid == engine


def test_concurrent_runs_keep_their_own_operators(client):
    with client.trace() as capture, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: call(client, "relu", rows=rows), range(1, 201)))
    trace = client.pull_trace(capture.id)

    def rows_by_run(category):
        rows = Counter()
        for args in (event.args for event in spans(trace, category)):
            rows[args.batch_id or args.request_id] += int(re.search(r"\[(\d+)", args.inputs)[1])
        return rows

    assert rows_by_run("op") == rows_by_run("request")
    assert trace.header.runs == 200


def test_tracing_changes_no_output(client):
    plain = client.infer("matmul", X)["y"]
    with client.trace():
        assert client.infer("matmul", X)["y"].tobytes() == plain.tobytes()


def test_a_loop_holds_its_body_and_self_time_counts_it_once(client):
    with client.trace() as capture:
        client.infer("counter", {"n": np.array(50)})
    trace = client.pull_trace(capture.id)
    loop, *body = spans(trace, "op")
    assert loop.name == "Loop"
    assert all(contains(loop, op) for op in body)
    rows = {row.op_type: row for row in trace.report().operators}
    assert rows["Add"].calls == 50
    assert rows["Loop"].self_us == loop.dur - sum(op.dur for op in body)
    assert sum(row.share for row in rows.values()) == pytest.approx(1)


def test_failed_requests_are_traced_with_their_errors(client, name):
    client.load(small_models.divide(), name)
    two, three = np.ones(2, np.int32), np.ones(3, np.int32)
    with client.trace() as capture:
        for feed in ({"a": two}, {"a": two, "b": three}):
            with pytest.raises(inferd.InvalidArgument):
                client.infer(name, feed)
        client.infer(name, {"a": two, "b": two})
    trace = client.pull_trace(capture.id)
    *failed, good = spans(trace, "request")
    assert [bool(event.args.error) for event in (*failed, good)] == [True, True, False]
    ops = [op.args.inputs for op in spans(trace, "op") if contains(good, op)]
    assert ops == ["int32[2] int32[2]"]
    assert trace.header.complete


def test_a_second_start_names_the_first_and_leaves_it_running(client):
    first = client.start_trace()
    with pytest.raises(inferd.FailedPrecondition, match=f"capture {first.id} is running"):
        client.start_trace("relu")
    with pytest.raises(inferd.FailedPrecondition, match="infer-ctl trace stop"):
        client.remove_trace(first.id)
    assert client.status().capture.id == first.id
    assert client.stop_trace().id == first.id
    assert client.status().capture is None
    with pytest.raises(inferd.FailedPrecondition, match="no capture is running"):
        client.stop_trace()
    assert client.pull_trace(first.id).report().runs == 0


def test_a_capture_of_slow_calls_may_be_the_second(client):
    with client.trace() as first, client.trace(slower_than=1) as second:
        assert [each.id for each in client.status().captures] == [first.id, second.id]


def test_a_capture_of_slow_calls_lets_a_short_one_run_beside_it(client, daemon):
    standing = client.start_trace(slower_than=0)
    call(client, "relu")
    short = client.start_trace(runs=2)
    with pytest.raises(inferd.FailedPrecondition, match="only one runs at a time, or two"):
        client.start_trace(slower_than=1)
    assert [each.id for each in client.status().captures] == [standing.id, short.id]
    assert daemon.ctl("trace", "status").stdout.count("Recording trace") == 2
    call(client, "relu", times=3)
    wait_until(lambda: client.status().capture.id == standing.id)

    assert (stopped := client.stop_trace()).id == short.id  # Though it has ended by itself.
    last = client.start_trace()
    assert daemon.ctl_json("trace", "stop", standing.id)["runs"] == 4
    assert (stopped.runs, client.stop_trace().id) == (2, last.id)


def test_a_model_that_is_not_there_cannot_be_traced(client):
    with pytest.raises(inferd.NotFound, match="there is no model 'absent'"):
        client.start_trace("absent")
    assert client.status().capture is None


def test_a_pull_while_recording_gives_the_runs_so_far(client):
    with client.trace() as capture:
        call(client, "relu", times=3)
        early = client.pull_trace(capture.id)
        assert client.status().capture.runs == early.header.runs == 3
        call(client, "relu", times=2)
    whole = client.pull_trace(capture.id)
    assert whole.header.runs == 5
    assert_well_formed(early, ["Relu"])
    assert_well_formed(whole, ["Relu"])


def test_a_pull_that_races_a_stop_gets_every_run(client):
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            with client.trace() as capture:
                call(client, "relu", times=3)
                pulls = [pool.submit(client.pull_trace, capture.id) for _ in range(3)]
            assert [len(spans(pull.result(), "op")) for pull in pulls] == [3, 3, 3]


def test_traces_are_listed_until_they_are_removed(daemon, client):
    with client.trace("relu") as capture:
        call(client, "relu", times=2)
        assert client.traces()[-1].state == "recording"
    listed = client.traces()[-1]
    assert (listed.id, listed.state, listed.runs) == (capture.id, "complete", 2)
    assert listed.options.models == ("relu",)
    assert listed.start_time < listed.end_time
    (file,) = find(daemon.state_dir, f"*{capture.id}*")
    assert listed.size == file.stat().st_size
    client.remove_trace(capture.id)
    assert capture.id not in [each.id for each in client.traces()]
    assert not file.exists()
    for call_with_id in (client.pull_trace, client.remove_trace, client.stop_trace):
        for id in (capture.id, "../inferd"):
            with pytest.raises(inferd.NotFound, match="infer-ctl trace list"):
                call_with_id(id)


def test_a_trace_survives_the_unload_and_the_removal_of_its_model(client, name):
    client.load(small_models.relu(), name)
    with client.trace(name) as capture:
        call(client, name, times=3)
        client.unload(name)
        call(client, name, times=3)
        client.remove(name)
    trace = client.pull_trace(capture.id)
    assert_well_formed(trace, ["Relu"])
    assert trace.header.runs == 6
    assert model_events(trace) == ["unload", "load", "unload"]


def test_a_trace_that_cannot_be_stored_is_logged_and_can_be_pulled_later(daemon, client):
    capture = client.start_trace()
    (obstacle := daemon.state_dir / "traces" / f"{capture.id}.json").mkdir()
    call(client, "relu")
    assert client.stop_trace().state == "failed"
    assert capture.id in [line["trace"] for line in daemon.logs("cannot write a trace")]
    with pytest.raises(inferd.Internal, match="cannot be written"):
        client.pull_trace(capture.id)
    obstacle.rmdir()
    assert_well_formed(client.pull_trace(capture.id), ["Relu"])
    assert client.traces()[-1].state == "complete"


def test_a_spool_that_cannot_be_written_is_logged_and_fails_no_request(daemon, client):
    with client.trace() as capture:
        shutil.rmtree(daemon.state_dir / "traces" / f"{capture.id}.spool")
        call(client, "relu", times=3)
    logged = [line["trace"] for line in daemon.logs("cannot write to a trace")]
    assert logged.count(capture.id) == 1
    assert client.traces()[-1].state == "incomplete"


def test_a_trace_goes_on_through_an_engine_crash_and_is_marked_incomplete(daemon, client):
    with client.trace() as capture:
        call(client, "relu", times=3)
        wait_until(lambda: client.status().capture.runs == 3)
        engine = daemon.engine_pid
        (daemon.state_dir / "scratch" / f"profile-{engine}-unfinished").mkdir()
        os.kill(engine, signal.SIGKILL)
        wait_until(lambda: daemon.engine_pid != engine)
        assert not any((daemon.state_dir / "scratch").glob("profile-*"))
        call(client, "relu", times=2, rows=2)
    trace, listed = client.pull_trace(capture.id), client.traces()[-1]
    assert (listed.state, listed.runs, trace.header.complete) == ("incomplete", 5, False)
    assert "the engine was killed by signal 9" in listed.problem == trace.header.problem
    assert len(spans(trace, "run")) == 5
    assert [op.args.inputs for op in spans(trace, "op")].count("float32[2,4]") == 2


def test_a_capture_that_is_stopped_while_it_waits_for_the_engine_ends_cleanly(daemon, client):
    os.kill(dead := daemon.engine_pid, signal.SIGKILL)
    (starting,) = wait_until(lambda: set(children(daemon.process.pid, ".engine")) - {dead})
    with ThreadPoolExecutor() as pool, paused(starting):
        start = pool.submit(client.start_trace)
        wait_until(lambda: client.status().capture)
        stop = pool.submit(client.stop_trace)
        wait_until(lambda: client.status().capture is None)
    assert start.result().id == stop.result().id
    call(client, "relu")
    assert "engine" not in [line["process"] for line in daemon.logs("unexpected error")]
    assert start.result().id not in [
        line["trace"] for line in daemon.logs("cannot write to a trace")
    ]


def test_a_trace_in_progress_is_saved_on_shutdown(daemon, client):
    capture = client.start_trace()
    call(client, "relu", times=3)
    daemon.restart()
    listed = client.traces()[-1]
    assert (listed.id, listed.state, listed.runs) == (capture.id, "complete", 3)
    assert_well_formed(client.pull_trace(capture.id), ["Relu"])


def test_after_a_crash_of_the_daemon_the_trace_can_be_pulled_as_incomplete(daemon, client):
    capture = client.start_trace()
    call(client, "relu", times=3)
    wait_until(lambda: client.status().capture.runs == 3)
    daemon.restart(signal.SIGKILL)
    listed = daemon.connect().traces()[-1]
    assert (listed.id, listed.state, listed.runs) == (capture.id, "incomplete", 3)
    report = client.pull_trace(capture.id).report()
    assert (report.runs, report.complete) == (3, False)
    assert "the daemon died" in report.problem
    assert [row.op_type for row in report.operators] == ["Relu"]
