"""Kernel times from CUPTI, in traces of the CUDA provider."""

from gpu_kit import models
from traced import spans

RUNS = 10


def traced(client, feed):
    client.infer("m", feed)  # The first run also searches for the best kernels.
    with client.trace("m") as capture:
        for _ in range(RUNS):
            client.infer("m", feed)
    trace = client.pull_trace(capture.id)
    assert spans(trace, "kernel"), trace.report().notes
    return trace


def test_kernels_and_copies_belong_to_their_requests_and_nodes(client, load):
    load(client, models.convolutional())
    trace = traced(client, models.images())
    requests = {each.args.request_id: each for each in spans(trace, "request")}
    assert len(requests) == RUNS
    for category in ("kernel", "memcpy"):
        assert {each.args.request_id for each in spans(trace, category)} == requests.keys()
    for kernel in spans(trace, "kernel"):
        request, slack = requests[kernel.args.request_id], 1000  # The GPU has a clock of its own.
        assert request.ts - slack <= kernel.ts <= request.ts + request.dur + slack
        assert kernel.args.stream is not None
    convolutions = {op.name for op in spans(trace, "op") if "Conv" in op.args.op_type}
    assert convolutions
    assert convolutions <= {kernel.args.node for kernel in spans(trace, "kernel")}


def test_each_of_two_captures_gives_the_operators_gpu_time(client, load):
    load(client, models.encoder())
    for _ in range(2):
        operators = traced(client, models.sentences()).report().operators
        assert max(each.gpu_us or 0 for each in operators if "MatMul" in each.op_type) > 0


def test_a_chain_of_tiny_kernels_is_found_to_be_bound_by_launches(client, load):
    chain = " ".join(f"h{n + 1} = Sin(h{n})" for n in range(200))
    load(client, models.build(f"(float[1,256] x) => (float[1,256] h200) {{ h0 = Neg(x) {chain} }}"))
    report = traced(client, models.rows()).report()
    assert "launch_bound" in {finding.kind for finding in report.findings}
