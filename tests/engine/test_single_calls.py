"""One call's own profile, and running a traced call again."""

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from traffic import traffic

ROW = {"x": np.array([[1, -2, 3, -4]], np.float32)}


@pytest.mark.parametrize("profiler", ["run", "session"])
def test_a_call_gets_its_own_profile_and_no_other(
    daemon, start_daemon, shared_cache, name, profiler
):
    if profiler == "session":
        daemon = start_daemon(profiler=profiler, cache_dir=shared_cache)
    client = daemon.connect()
    client.load(small_models.relu(), name)
    stored = client.traces()

    with traffic(lambda: client.infer(name, {"x": np.ones((7, 4), np.float32)})):
        outputs, trace = client.profile(name, ROW)

    assert outputs["y"].tolist() == [[1, 0, 3, 0]]
    assert [event.args.inputs for event in trace.events if event.cat == "op"] == ["float32[1,4]"]
    assert trace.report().runs == 1
    assert client.traces() == stored
    assert not list((daemon.state_dir / "scratch").glob("*.spool"))


def test_a_profiled_call_is_seen_by_a_running_capture_too(either_client, name):
    either_client.load(small_models.relu(), name)

    with either_client.trace(name) as capture:
        _, own = either_client.profile(name, ROW)

    assert own.report().runs == either_client.pull_trace(capture.id).report().runs == 1


def test_a_profiled_call_fails_like_any_other(client, name):
    client.load(small_models.relu(), name)

    with pytest.raises(inferd.InvalidArgument, match="lacks 'x'"):
        client.profile(name, {})


def test_run_replays_the_inputs_that_a_trace_kept(daemon, client, name, capsys, tmp_path):
    ctl, file = InProcess(capsys, "--address", daemon.address), tmp_path / "slow.json"
    client.load(small_models.counter(), name)
    ctl(
        "trace",
        "start",
        "--model",
        name,
        "--slower-than",
        "0",
        "--sample",
        99,
        "--keep-inputs",
        "--runs",
        3,
    )
    for steps in (3, 100_000, 5):
        client.infer(name, {"n": np.array(steps)})
    ctl("trace", "stop", "-o", file)
    last = [event for event in inferd.Trace.open(file).events if event.cat == "request"][-1]

    assert ctl.json("run", name, "--inputs", file) == {"total": 100_000}
    assert ctl.json("run", name, "--inputs", file, "--request", last.args.request_id) == {
        "total": 5
    }
    assert "no request 'x'" in ctl("run", name, "--inputs", file, "--request", "x", status=1).err


def test_a_trace_without_inputs_says_how_to_keep_them(daemon, client, name, capsys, tmp_path):
    client.load(small_models.relu(), name)
    client.profile(name, ROW)[1].save(tmp_path / "t.json")

    printed = InProcess(capsys, "--address", daemon.address)(
        "run", name, "--inputs", tmp_path / "t.json", status=1
    )

    assert "--keep-inputs" in printed.err
