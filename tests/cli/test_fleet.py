"""infer-ctl with several addresses, and the trace of a fleet."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import numpy as np
import pytest

import inferd
import made_traces
import small_models
from command_line import InProcess
from harness import Daemon, free_port, infer_ctl
from inferd.analysis.trace.merging import merge
from inferd.transport import addresses as address
from made_traces import run


@pytest.fixture(scope="module")
def daemons():
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(Daemon.start, [stack.enter_context(closing(Daemon())) for _ in "ab"]))


@pytest.fixture
def addresses(daemons):
    return [daemons[0].address, daemons[1].tcp_address]


@pytest.fixture
def ctl(addresses, capsys):
    return InProcess(capsys, "--address", ",".join(addresses))


@pytest.fixture
def relu(tmp_path):
    (path := tmp_path / "relu.onnx").write_bytes(small_models.relu())
    return path


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("a:1, b:2,a:1,", ["a:1", "b:2"]),
        ("unix:/a,[::1]:2,/b", ["unix:/a", "[::1]:2", "unix:/b"]),
        ("unix:/with,comma/s", ["unix:/with,comma/s"]),
    ],
)
def test_commas_part_addresses(text, found):
    assert address.split(text) == found


def test_a_wrong_fleet_and_a_command_that_takes_none_are_refused(ctl, addresses, capsys):
    for wrong in "a:1,b", "unix:/a,b:x", ",":
        assert "is not an address" in InProcess(capsys)("status", "--address", wrong, status=2).err
    assert "give one address, not 2" in ctl("model", "list", status=1).err
    with pytest.raises(inferd.InvalidArgument, match="give one address"):
        inferd.connect(",".join(addresses))


def test_a_model_is_loaded_everywhere_and_status_shows_where_it_differs(
    ctl, daemons, addresses, relu
):
    loaded = ctl.json("model", "load", relu, "--name", "same", "--pin")
    assert [(each["address"], each["result"]["pinned"]) for each in loaded] == [
        (each, True) for each in addresses
    ]
    printed = ctl("status")
    assert (printed.out.count(" ready "), printed.err) == (2, "")
    with daemons[1].connect() as client:
        client.load(small_models.add(1), "same"), client.load(relu, "extra")
        kept = ctl.json("model", "load", "gone.onnx", "--name", "same", "--if-absent")
        assert [each["result"]["version"] for each in kept] == [1, 2]
        notes = infer_ctl("status", env={"INFERD_ADDRESS": ",".join(addresses)}).stderr
        client.remove("extra")
    assert f"Model extra is missing on {addresses[0]}" in notes
    assert f"Model same has other content on {addresses[1]}" in notes


def test_a_host_that_is_down_is_named_and_the_others_answer(
    daemons, addresses, relu, tmp_path, capsys
):
    down, path = f"127.0.0.1:{free_port()}", tmp_path / "fleet.json"
    ctl = InProcess(capsys, "--address", ",".join([down, *addresses]))
    for words in ["status"], ["model", "load", relu], ["trace", "start", "--model", "relu"]:
        printed = ctl(*words, status=1)
        assert re.search(rf"^{down} +failed$", printed.out, re.M)
        assert printed.out.count("failed") == 1
        assert f"no daemon answers at {down}" in printed.err
        assert "1 of 3 daemons failed" in printed.err
    for daemon in daemons:
        daemon.connect().infer("relu", {"x": np.ones((1, 4), np.float32)})
    answers = json.loads(ctl("trace", "stop", "-o", path, "--json", status=1).out)
    assert [each["result"] and each["result"]["runs"] for each in answers] == [None, 1, 1]
    report = inferd.Trace.open(path).report()
    assert (report.runs, report.complete, len(report.versions)) == (2, False, 1)
    assert report.problem.startswith(f"{down}: no daemon answers")


def test_a_fleets_trace_is_one_file_whose_report_finds_the_slow_host(
    ctl, daemons, addresses, tmp_path
):
    """The second host's model of the same name does sixty times the work."""
    clients, path = [daemon.connect() for daemon in daemons], tmp_path / "fleet.json"
    for client, steps in zip(clients, (5, 300), strict=True):
        chain = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(steps))
        client.load(small_models.model(f"(float[N] t0) => (float[N] t{steps}) {{ {chain} }}"), "m")
    (id,) = {each["result"]["id"] for each in ctl.json("trace", "start", "--model", "m")}
    for client in clients * 9:
        client.infer("m", {"t0": np.ones(20_000, np.float32)})
    ctl("trace", "stop", "-o", path)

    trace = inferd.Trace.open(path)
    tracks = {each.args.name: each.pid for each in trace.events if each.name == "process_name"}
    assert list(tracks) == [f"{each} inferd engine (cpu)" for each in addresses]
    assert len(set(tracks.values())) == 2
    assert [(host.address, host.runs) for host in trace.report().hosts] == [
        (a, 9) for a in addresses[::-1]
    ]
    text = ctl("trace", "report", id).out
    assert re.search(rf"slow_host.*\n +What +{addresses[1]} .* where Sin takes", text)
    assert f"What {addresses[1]} calls m:1 is m:2 here." in text
    assert "Against others" in trace.to_html()
    ctl("trace", "pull", id, "-o", again := tmp_path / "again.json")
    assert again.read_bytes() == path.read_bytes()
    for wrong, error in (id, inferd.FailedPrecondition), ("../x", inferd.InvalidArgument):
        with pytest.raises(error):
            clients[0].start_trace(id=wrong)


def hosts(**runs):
    return merge({name: made_traces.trace(own) for name, own in runs.items()}).report()


def test_a_host_that_only_got_larger_inputs_is_not_called_slow():
    small, large = run({"a/Add": 100}), run({"a/Add": 900}, inputs="x=float32[9,4]")
    report = hosts(a=[small] * 20 + [large] * 2, b=[small] * 2 + [large] * 20)
    assert ([host.against_others for host in report.hosts], report.findings) == ([1, 1], [])


def test_two_slow_hosts_of_three_are_both_found_with_their_causes():
    work = {"a/Add": 100, "a/MatMul": 900}
    report = hosts(
        quick=[run(work)] * 9,
        hot=[run(work | {"a/MatMul": 2900})] * 9,
        busy=[run(work, queue_us=1000)] * 9,
    )
    ratios = [(host.address, host.against_others) for host in report.hosts]
    assert ratios == [("hot", 3), ("busy", 2), ("quick", 0.5)]
    hot, busy = (each.message for each in report.findings if each.kind == "slow_host")
    assert "where MatMul takes 2.00 ms more" in hot
    assert "waiting for a turn" in busy


def test_hosts_are_lined_up_by_their_clocks():
    starts = {
        name: datetime(2026, 1, 1, 0, 0, second, tzinfo=UTC) for second, name in enumerate("ab")
    }
    parts = {n: made_traces.trace([run({"a/Add": 1})], start_time=at) for n, at in starts.items()}
    requests = [each for each in merge(parts).events if each.cat == "request"]
    assert [(each.args.host, each.ts) for each in requests] == [("a", 0), ("b", 10**6)]


def test_a_part_that_is_left_from_an_earlier_capture_is_named():
    old = made_traces.trace([], id="old", start_time=datetime(2025, 1, 1, tzinfo=UTC))
    header = merge({"a": old, "b": made_traces.trace([], id="new")}).header
    assert (header.id, header.problem) == ("new", "a: its part is from an earlier capture, old")
