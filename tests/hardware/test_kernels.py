"""Kernel times from CUPTI: directly, which needs no onnxruntime-gpu, and in traces."""

import threading
import time
from importlib import metadata

import pytest

from gpu_kit import models
from gpu_kit.kernels import launch
from inferd_daemon.devices.cupti import Cupti
from traced import spans

RUNS = 10


@pytest.fixture
def client(part, request):
    if not (part.is_fake or any(metadata.distributions(name="onnxruntime-gpu"))):
        pytest.skip("needs the package onnxruntime-gpu")
    return request.getfixturevalue("daemon").connect()


def traced(client, feed):
    client.infer("m", feed)  # The first run also searches for the best kernels.
    with client.trace("m") as capture:
        for _ in range(RUNS):
            client.infer("m", feed)
    trace = client.pull_trace(capture.id)
    assert spans(trace, "kernel"), trace.report().notes
    return trace


def test_cupti_times_a_kernel_and_its_launch_each_time_it_is_attached():
    assert launch("nothing") == "CUDA_SUCCESS"
    cupti, slack = Cupti(), 1_000_000
    for _ in range(2):
        cupti.attach()
        cupti.start()
        start = time.monotonic_ns()
        assert launch("nothing") == "CUDA_SUCCESS"
        end = time.monotonic_ns()
        activity = cupti.stop()
        cupti.detach()
        (kernel,) = (each for each in activity.work if each.size is None)
        assert (activity.names[kernel.name], activity.lost) == ("nothing", 0)
        assert start - slack < kernel.start_ns <= kernel.end_ns < end + slack
        assert kernel.launch[0] == threading.get_native_id()


def test_kernels_and_copies_belong_to_their_requests_and_nodes(client, load):
    load(client, models.convolutional(side=128, width=64))
    trace = traced(client, models.images(side=128))
    requests = {each.args.request_id: each for each in spans(trace, "request")}
    assert len(requests) == RUNS
    for category in ("kernel", "memcpy"):
        assert {each.args.request_id for each in spans(trace, category)} == requests.keys()
    for kernel in spans(trace, "kernel"):
        request, slack = requests[kernel.args.request_id], 1000  # The GPU has a clock of its own.
        assert request.ts - slack <= kernel.ts <= request.ts + request.dur + slack
        assert kernel.args.stream is not None
    convolutions = {op.args.node for op in spans(trace, "op") if "Conv" in op.args.op_type}
    assert convolutions
    assert convolutions <= {kernel.args.node for kernel in spans(trace, "kernel")}


def test_each_of_two_captures_gives_the_operators_gpu_time(client, load):
    load(client, models.encoder(width=384))
    for _ in range(2):
        operators = traced(client, models.sentences()).report().operators
        assert max(each.gpu_us or 0 for each in operators if "MatMul" in each.op_type) > 0


def test_a_graphs_replay_has_kernels_and_the_same_answer_once_cupti_has_left(
    client, load, real_provider
):
    load(client, models.convolutional(), cuda_graph=True, dimensions={"batch": 1})
    before = client.infer("m", feed := models.images())["y"]
    traced(client, feed)
    assert (client.infer("m", feed)["y"] == before).all()


def test_a_chain_of_tiny_kernels_is_found_to_be_bound_by_launches(client, load):
    chain = " ".join(f"h{n + 1} = Sin(h{n})" for n in range(200))
    load(
        client,
        models.build(f"(float[1,32768] x) => (float[1,32768] h200) {{ h0 = Neg(x) {chain} }}"),
    )
    report = traced(client, models.rows(width=32768)).report()
    assert "launch_bound" in {finding.kind for finding in report.findings}
