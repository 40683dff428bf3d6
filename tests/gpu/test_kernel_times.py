"""Kernel times through a real daemon and the real cupti-python, on a fake libcupti."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import small_models
from fake_gpus import HERE, FakeGpus
from harness import Daemon
from traced import spans

X = {"x": np.ones((64, 1024), np.float32)}
PAIR = {"x": np.array([1, 2], np.float32)}
TAKEN, NO_PRIVILEGE, UNKNOWN = 39, 35, 999


@pytest.fixture(scope="module")
def shared(fake_driver, tmp_path_factory, optional):
    optional("cupti")
    library = tmp_path_factory.mktemp("cupti") / "libcupti.so.13"
    flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["cc", HERE / "cupti.c", *flags], check=True)
    gpus = FakeGpus(f"{fake_driver}:{library.parent}", tmp_path_factory.mktemp("gpus"))
    path = os.pathsep.join([str(HERE / "launching"), gpus.env["PYTHONPATH"]])
    with closing(Daemon(env=gpus.env | {"PYTHONPATH": path}, device="cuda:0")) as daemon:
        client = daemon.start().connect()
        client.load(small_models.matmul(1024), "m")
        fixed = small_models.model("(float[2] x) => (float[2] y) { y = Neg(x) }")
        client.load(fixed, "graph", options={"cuda_graph": True})
        client.infer("m", X)
        maps = Path(f"/proc/{daemon.status().engines[0].pid}/maps").read_text()
        yield gpus, client, maps


@pytest.fixture
def machine(shared):
    gpus, client, _ = shared
    gpus.reset()
    return gpus, client


def traced(client, calls=1, **options):
    with client.trace("m", **options) as capture:
        for _ in range(calls):
            assert client.infer("m", X)["y"].shape == (64, 1024)
    return client.pull_trace(capture.id)


def reasons(trace):
    return " ".join(note for note in trace.report().notes if "kernel times are missing" in note)


def test_the_bindings_are_not_imported_before_a_capture(shared):
    assert "/cupti/" not in shared[2]


def test_kernels_and_copies_have_their_stream_request_and_node(machine):
    gpus, client = machine
    trace = traced(client)
    (request,), (op,) = spans(trace, "request"), spans(trace, "op")
    kernels, copies = spans(trace, "kernel"), spans(trace, "memcpy")
    assert [(each.name, each.args.node, each.args.gpu_ns) for each in kernels] == [
        ("gemm<float>(float*)", op.args.node, 1500),
        ("split_k", op.args.node, 2250),
    ]
    assert [(each.name, each.args.size) for each in copies] == [
        (name, 4096) for name in ("Copy to device", "Fill", "Copy to host")
    ]
    tracks = {event.tid: event.args.name for event in trace.events if event.ph == "M"}
    for each in kernels + copies:
        assert each.args.request_id == request.args.request_id
        assert tracks[each.tid] == f"GPU stream {each.args.stream}"
        assert request.ts <= each.ts <= request.ts + request.dur
    assert (kernels[0].args.stream, copies[0].args.stream) == (14, 7)
    assert trace.report().operators[0].gpu_us >= 3.75
    assert not reasons(trace)
    assert gpus.noted(0, "cupti") == ["attach", "detach"]


def test_only_the_runs_that_are_sampled_have_kernels_among_many_callers(machine):
    _, client = machine

    def call(_):
        client.infer("m", X)
        client.infer("graph", PAIR)

    with client.trace("m", sample=3) as capture, ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(24)))
    trace = client.pull_trace(capture.id)
    owners = sorted(op.args.request_id for op in spans(trace, "op"))
    assert owners
    assert sorted(each.args.request_id for each in spans(trace, "kernel")) == sorted(owners * 2)


def test_calls_that_are_not_slow_enough_leave_no_kernels(machine):
    assert not spans(traced(machine[1], slower_than="1m", sample=1), "kernel")


def test_a_graphs_replays_have_kernels_and_no_nodes(machine):
    _, client = machine
    with client.trace("graph") as capture, ThreadPoolExecutor(3) as callers:
        answers = list(callers.map(lambda _: client.infer("graph", PAIR)["y"].tolist(), range(6)))
    trace = client.pull_trace(capture.id)
    assert answers == [[-1, -2]] * 6
    assert sorted((each.args.request_id, each.args.node) for each in spans(trace, "kernel")) == (
        sorted([(request.args.request_id, "") for request in spans(trace, "request")] * 2)
    )
    assert (trace.report().gpu.runs, trace.report().gpu.kernel_us) == (6, 22.5)


def test_a_profile_inside_a_capture_shares_cupti_with_it(machine):
    gpus, client = machine
    with client.trace("m") as capture:
        _, own = client.profile("m", X)
        client.infer("m", X)
        running = client.pull_trace(capture.id)
    assert (len(spans(own, "kernel")), len(spans(running, "kernel"))) == (2, 4)
    assert gpus.noted(0, "cupti") == ["attach", "detach"]


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"cuptiSubscribe": TAKEN}, "another tool, such as Nsight, has CUPTI"),
        ({"cuptiActivityEnable": NO_PRIVILEGE}, "INSUFFICIENT_PRIVILEGES"),
        ({"cupti_room": 500}, "CUPTI dropped records"),
    ],
)
def test_the_trace_says_why_cupti_gave_too_little(machine, state, reason):
    gpus, client = machine
    gpus.set(0, **state)
    trace = traced(client, calls=2)
    assert reason in reasons(trace)
    assert (len(spans(trace, "op")), trace.header.complete) == (2, True)
    gpus.reset()
    assert not reasons(traced(client))


def test_a_failure_of_cupti_during_a_capture_fails_no_call(machine):
    gpus, client = machine
    with client.trace("m") as capture:
        client.infer("m", X)
        gpus.set(0, cuptiActivityFlushAll=UNKNOWN)
        client.infer("m", X)
        gpus.set(0, cuptiActivityFlushAll=0)
        client.infer("m", X)
    trace = client.pull_trace(capture.id)
    assert "In 1 of the runs" in reasons(trace)
    assert len(spans(trace, "kernel")) == 4


def test_a_capture_for_nsight_leaves_cupti_alone(machine):
    gpus, client = machine
    trace = traced(client, cuda_gpu_trace=True)
    assert "leaves them to Nsight" in reasons(trace)
    assert trace.report().operators[0].gpu_us is None
    assert gpus.noted(0, "cupti") == []


def test_without_cupti_python_the_trace_says_how_to_install_it(gpus, start_daemon, tmp_path):
    (tmp_path / "cupti.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), gpus.env["PYTHONPATH"]])
    client = start_daemon(env=gpus.env | {"PYTHONPATH": path}, device="cuda:0").connect()
    client.load(small_models.matmul(1024), "m")
    assert "cupti-python is missing; `inferd-install-cuda`" in reasons(traced(client))
