"""What bounds a capture, and what bounds the stored traces."""

import json
import subprocess
import sys
from contextlib import closing, suppress

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from harness import Daemon, memory_of, wait_until
from inferd.wire import codec
from traced import assert_well_formed, spans
from traffic import X, relu_traffic

NODES = 2000


def chain():
    nodes = " ".join(f"v{n + 1} = Sin(v{n})" for n in range(NODES))
    return small_models.model(f"(float[1] v0) => (float[1] v{NODES}) {{ {nodes} }}")


@pytest.fixture(scope="module", params=["run", "session"])
def daemon(request, shared_cache):
    own = Daemon(profiler=request.param, max_trace_size="8MB", cache_dir=shared_cache)
    with closing(own):
        client = own.start().connect()
        client.load(small_models.relu(), "relu")
        client.load(small_models.matmul(4), "matmul")
        client.load(chain(), "chain")
        yield own


@pytest.fixture
def client(daemon):
    with daemon.connect() as connected:
        yield connected
        with suppress(inferd.FailedPrecondition):
            connected.stop_trace()


def test_max_size_keeps_the_newest_runs_and_counts_the_rest(client):
    with client.trace(max_size="64kB") as capture:
        for rows in range(1, 101):
            client.infer("relu", {"x": np.ones((rows, 4), np.float32)})
    trace, listed = client.pull_trace(capture.id), client.traces()[-1]
    assert 0 < listed.runs < 100
    assert listed.runs + listed.dropped_runs == 100
    assert (trace.header.runs, trace.header.dropped_runs) == (listed.runs, listed.dropped_runs)
    newest = [f"x=float32[{rows},4]" for rows in range(listed.dropped_runs + 1, 101)]
    assert [request.args.inputs for request in spans(trace, "request")] == newest
    assert spans(trace, "op")[-1].args.inputs == "float32[100,4]"
    assert (listed.state, trace.report().models) == ("complete", ["relu"])


@pytest.mark.parametrize("runs", [16, pytest.param(100, marks=pytest.mark.slow)])
def test_a_capture_of_a_long_chain_that_nobody_stops_stays_bounded(daemon, client, runs):
    capture, engine, memory = client.start_trace(), daemon.engine_pid, []
    for _ in range(runs):
        client.infer("chain", {"v0": np.ones(1, np.float32)})
        memory.append(memory_of(engine))
        assert client.status().capture.size <= 8 * 10**6
    assert memory[-1] - memory[runs // 2] < 50 * 10**6
    stopped = client.stop_trace()
    assert stopped.dropped_runs > 0
    assert stopped.runs + stopped.dropped_runs == runs
    assert len(spans(client.pull_trace(capture.id), "op")) >= NODES
    assert not any((daemon.state_dir / "scratch").glob("profile-*"))


def test_operators_that_do_not_fit_max_size_are_reported_as_lost(client):
    with client.trace(max_size="100kB") as capture:
        client.infer("chain", {"v0": np.ones(1, np.float32)})
    report, listed = client.pull_trace(capture.id).report(), client.traces()[-1]
    assert (report.runs, report.operators, report.complete) == (1, [], False)
    assert listed.state == "incomplete"
    assert "max_size" in listed.problem == report.problem


def test_a_capture_ends_by_itself_after_its_duration(client):
    capture = client.start_trace(duration="50ms")
    wait_until(lambda: client.status().capture is None)
    client.infer("relu", X)
    stopped = client.stop_trace()  # Its owner may not know that it has ended.
    assert (stopped.id, stopped.state, stopped.runs) == (capture.id, "complete", 0)


def test_a_capture_ends_by_itself_after_exactly_so_many_runs(daemon, client):
    with relu_traffic("relu", client, client, daemon.connect("grpc")):
        capture = client.start_trace(runs=7)
        wait_until(lambda: client.status().capture is None)
    trace = client.pull_trace(capture.id)
    assert (trace.header.runs, trace.header.dropped_runs) == (7, 0)
    assert_well_formed(trace, ["Relu"])


@pytest.mark.parametrize("daemon", ["run"], indirect=True)
def test_trace_start_needs_no_slow_library_and_reads_its_flags_as_typer_does(
    daemon, client, capsys
):
    flags = {"--model": "relu", "--duration": "1h", "--runs": "9", "--sample": "3"}
    flags |= {"--slower-than": "5ms", "--max-size": "1MB"}
    words = ["--address", daemon.address, "trace", "start", "--keep-inputs", "--model", "matmul"]
    script = "import sys, inferd.cli.main as cli; cli.main(); print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, *words, *sum(flags.items(), ()), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"typer", "rich", "pydantic"} & set(done.stderr.split())
    client.stop_trace()
    ctl = InProcess(capsys, *words)
    by_typer = ctl.json(*map("=".join, flags.items()))
    assert json.loads(done.stdout)["options"] == by_typer["options"]
    for wrong in (["--runs", "0"], ["--runs"], ["--duration", "soon"], ["--nope"]):
        ctl(*wrong, status=2)
    for flag in ("--sample", "--runs"):
        assert flag in ctl(flag, 10**11, status=2).err


def test_sample_takes_one_run_in_so_many_of_each_model(client):
    with client.trace(sample=10) as capture:
        for _ in range(30):
            client.infer("relu", X)
            client.infer("matmul", X)
    report = client.pull_trace(capture.id).report()
    assert report.runs == 6
    assert {row.model: row.calls for row in report.nodes} == {"relu": 3, "matmul": 3}


def test_slower_than_keeps_no_request_that_is_faster(client):
    with client.trace(slower_than="1h") as capture:
        for _ in range(3):
            client.infer("relu", X)
    trace = client.pull_trace(capture.id)
    assert spans(trace, "request") == spans(trace, "op") == []
    assert trace.header.complete


def test_slower_than_keeps_every_slow_request_and_the_operators_of_a_sample(client):
    with client.trace(slower_than="1us", sample=3) as capture:
        for _ in range(6):
            client.infer("relu", X)
    trace = client.pull_trace(capture.id)
    assert [event.args.inputs for event in spans(trace, "request")] == ["x=float32[1,4]"] * 6
    assert [run.args.profiled for run in spans(trace, "run")].count(True) == 2
    assert len(spans(trace, "op")) == 2


@pytest.mark.parametrize("keep", [True, False])
def test_inputs_are_kept_for_replay_only_on_request(either_client, keep):
    sent = [np.full((100, 4), value, np.float32) for value in (1, 2)]
    with either_client.trace(keep_inputs=keep) as capture:
        for x in sent:
            either_client.infer("relu", {"x": x})
    requests = sorted(spans(either_client.pull_trace(capture.id), "request"), key=lambda e: e.ts)
    kept = [codec.unpack(event.args.feed)["x"] for event in requests if event.args.feed]
    np.testing.assert_array_equal(kept, sent if keep else [])


@pytest.mark.parametrize("option", ["max_size", "duration", "runs", "sample"])
@pytest.mark.parametrize("value", [0, -1])
def test_a_limit_that_leaves_no_room_is_refused(client, option, value):
    with pytest.raises(inferd.InvalidArgument):
        client.start_trace(**{option: value})
    assert client.status().capture is None


def record(client):
    client.start_trace()
    return client.stop_trace().id


def test_the_oldest_traces_make_way_and_one_that_will_not_go_harms_nothing(start_daemon):
    daemon = start_daemon(trace_store_size=1)
    client, folder = daemon.connect(), daemon.state_dir / "traces"
    first, second = record(client), record(client)
    assert [capture.id for capture in client.traces()] == [second]
    assert [path.stem for path in folder.iterdir()] == [second]
    (line,) = daemon.logs("trace deleted")
    assert (line["trace"], line["limit"]) == (first, "trace_store_size")

    (folder / f"{second}.json").unlink()
    (folder / f"{second}.json").mkdir()
    _, last = record(client), record(client)
    assert [capture.id for capture in client.traces()] == [second, last]
    assert daemon.logs("cannot delete a trace")


@pytest.mark.slow
def test_traces_older_than_the_retention_are_deleted(start_daemon):
    daemon = start_daemon(trace_retention=0)
    client = daemon.connect()
    id = record(client)
    assert [capture.id for capture in client.traces()] == [id]
    daemon.settings["trace_retention"] = "1ms"
    daemon.restart()
    wait_until(lambda: client.traces() == [])
    assert [line["limit"] for line in daemon.logs("trace deleted")] == ["trace_retention"]
