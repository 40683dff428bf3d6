"""Findings: on real models where this machine can run them, and on written traces elsewhere."""

import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantized_models
import small_models
from command_line import InProcess
from inferd.analysis.graph.structure import Node, TensorType
from reports import CPU, op, record, request, written
from traffic import traffic

CUDA = "CUDAExecutionProvider"
FALLBACK, SLOW = "dequantize_fallback", "slow_integer_kernel"
MACS = {"mlp": 64 * 512 * 512, "conv": 32 * 56 * 56 * 32 * 9, "depthwise": 32 * 56 * 56 * 9}
VERDICTS = {
    "mlp_fp32": [],
    "mlp_dynamic": [],
    "mlp_qdq_fused": [],
    "mlp_qdq_int16_fallback": [FALLBACK],
    "mlp_weight_dq_fallback": [FALLBACK],
    "conv_fp32": ["precision"],
    "conv_qdq_fused": [],
    "conv_qdq_int16_fallback": [FALLBACK],
    "conv_weight_dq_fallback": [FALLBACK],
    "conv_dynamic_s8": [SLOW],
    "conv_dynamic_u8": [SLOW],
    "depthwise_fp32": [],
    "depthwise_dynamic": [SLOW],
}


def kinds(trace):
    return [finding.kind for finding in trace.report().findings]


@pytest.mark.parametrize("case", VERDICTS)
def test_a_quantized_model_gets_its_verdict_and_costs_what_its_original_does(
    client, quantized, case
):
    if case.startswith("conv_dynamic") and platform.machine() != "x86_64":
        pytest.skip("these kernels are known to be slow only on x86")
    trace = record(client, quantized[case].read_bytes(), "verdict", quantized_models.feed(case))
    report = trace.report()
    # With unsigned weights ConvInteger is close to float, and some CPUs clear it.
    assert kinds(trace) == VERDICTS[case] or (case == "conv_dynamic_u8" and not report.findings)
    assert report.versions[0].macs == quantized_models.LAYERS * MACS[case.partition("_")[0]]
    for finding in report.findings:
        named = [row for row in report.nodes if row.node in finding.nodes]
        assert finding.at_stake_us == sum(row.self_us for row in named) > 0
        assert any(row.macs for row in named)
        assert "`infer-ctl model tune verdict --inputs TRACE --min-cosine 0.99`" in finding.advice
        assert ("model compare ORIGINAL.onnx NEW.onnx" in finding.advice) != case.endswith("fp32")
        assert not (case.startswith("mlp") and "statically" in finding.advice)


def test_the_advice_for_dequantized_weights_ends_the_finding(client, quantized, name):
    source, feed = quantized["conv_weight_dq_fallback"], quantized_models.feed("conv")
    options = {"config": {"session.disable_quant_qdq": "1"}}
    assert kinds(record(client, source, name, feed, options=options)) == ["precision"]


def test_the_command_that_checks_the_advice_runs(capsys, daemon, client, quantized, tmp_path):
    source, feed = quantized["mlp_weight_dq_fallback"], quantized_models.feed("mlp")
    (finding,) = record(client, source.read_bytes(), "verdict", feed).report().findings
    np.savez(tmp_path / "real.npz", **feed)
    command = re.findall("`infer-ctl (.*?)`", finding.advice)[-2]
    words = [{"MODEL": source, "FILE": tmp_path / "real.npz"}.get(w, w) for w in command.split()]
    answer = InProcess(capsys, "--address", daemon.address).json(*words, "--duration", 0)
    assert answer["b"]["options"]["config"] == {"session.disable_quant_qdq": "1"}
    assert answer["verdict"] in ("same", "close")


@pytest.mark.parametrize(("source", "expected"), [("w", [FALLBACK]), ("activation", [])])
def test_only_a_weight_that_is_dequantized_is_a_fallback(source, expected):
    nodes = [
        Node("dq", "DequantizeLinear", (source, "scale"), ("a",)),
        Node("turn", "Transpose", ("a",), ("b",)),
        Node("mm", "MatMul", ("x", "b"), ("y",)),
    ]
    ops = [op(node.name, node.op_type, 100) for node in nodes]
    weights = {"w": TensorType("int8", (8, 8))}
    assert kinds(written(request(0, ops), nodes=nodes, weights=weights)) == expected


@pytest.mark.parametrize(
    ("dtype", "us", "architecture", "elsewhere_us", "expected"),
    [
        ("int8", 2600, "x86_64", 10, [SLOW]),
        ("int8", 130, "x86_64", 10, []),
        ("int8", 2600, "aarch64", 10, []),
        ("int8", 2600, "x86_64", 900_000, []),
        ("uint8", 2600, "x86_64", 10, []),
    ],
    ids=["slow", "a CPU with a kernel", "Arm", "negligible", "unsigned on a busy machine"],
)
def test_signed_activations_are_blamed_only_where_they_are_slow(
    dtype, us, architecture, elsewhere_us, expected
):
    shapes = {"inputs": f"{dtype}[64,512]", "outputs": f"{dtype}[64,512]"}
    ops = [op("mm", "QLinearMatMul", us, **shapes), op("rest", "Softmax", elsewhere_us)]
    device = {"architecture": architecture, "cores": 2}
    assert kinds(written(request(0, ops), device=device)) == expected


def test_one_stalled_run_does_not_hide_that_the_time_goes_to_float32():
    square = "float32[512,512]"
    product = op("mm", "MatMul", 900, inputs=f"{square} {square}", outputs=square)
    runs = [request(n, [product, op("r", "Relu", us)]) for n, us in enumerate((20, 8000, 20))]
    assert kinds(written(*runs)) == ["precision"]


def test_nodes_left_on_the_cpu_and_their_copies_are_named():
    ops = [
        op("mm", "MatMul", 50, CUDA, inputs="float32[4,4] float32[4,4]", outputs="float32[4,4]"),
        op("down", "MemcpyToHost", 20, CUDA),
        op("quantized", "DynamicQuantizeMatMul", 100, CPU, outputs="float32[4,4]"),
        op("up", "MemcpyFromHost", 30, CUDA),
    ]
    report = written(request(0, ops), provider=CUDA).report()
    assert [(each.kind, each.nodes, each.share) for each in report.findings] == [
        ("cpu_fallback", ["quantized"], 0.5),
        ("host_device_copy", ["up", "down"], 0.25),
    ]
    assert "float model" in report.findings[0].advice
    assert "infer-ctl model compare" in report.findings[0].advice
    assert "launch times rather than kernel times" in report.notes[0]
    assert [(row.macs, row.gflops) for row in report.nodes if row.node == "mm"] == [(64, None)]


def test_a_subgraph_that_a_provider_fused_is_shown_as_that(optional, client, quantized, name):
    optional("onnxruntime_qnn")
    source, feed = quantized["conv_qdq_fused"], quantized_models.feed("conv")
    report = record(client, source, name, feed, runs=1, options={"provider": "qnn"}).report()
    assert [row.op_type for row in report.nodes if row.fused] == ["fused by QNN"]
    assert "fused by QNN" in [row.op_type for row in report.operators]
    assert "QNN fused a subgraph" in report.notes[0]
    (finding,) = report.findings
    assert finding.kind == "cpu_fallback"
    assert set(finding.nodes) == {row.node for row in report.nodes if not row.fused}


@pytest.mark.parametrize(
    ("waits", "expected"),
    [([900] * 5, ["queueing"]), ([900], ["queueing"]), ([2] * 19 + [90_000], []), ([110] * 5, [])],
    ids=["all wait", "the only one kept", "one hiccup", "short waits"],
)
def test_queueing_takes_several_waits_that_matter(waits, expected):
    requests = [request(number, queue=wait, run=1000) for number, wait in enumerate(waits)]
    assert kinds(written(*requests)) == expected


def test_more_callers_than_the_engine_runs_at_once_lose_time_in_the_queue(client, name):
    callers = 4 * max(2, len(os.sched_getaffinity(0)))
    client.load(small_models.matmul(768), name, options={"threads": 1})
    feed = {"x": np.ones((768, 768), np.float32)}
    with client.trace(name) as capture, ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda _: client.infer(name, feed), range(3 * callers)))
    report = client.pull_trace(capture.id).report()
    (finding,) = (each for each in report.findings if each.kind == "queueing")
    assert f"infer-ctl model tune {name} --goal throughput" in finding.advice
    assert finding.at_stake_us == pytest.approx(report.queue.total_us, rel=0.05)
    assert "Its own runs held the cores" in finding.message


def test_queueing_names_the_model_that_held_the_cores_though_it_was_not_traced(client, name):
    client.load(small_models.add(1), name)
    client.load(small_models.counter(), "holder")
    hold = [lambda: client.infer("holder", {"n": 20_000})] * 3 * len(os.sched_getaffinity(0))
    with traffic(*hold), client.trace(name) as capture:
        for _ in range(8):
            client.infer(name, {"x": [1]})
    (finding,) = client.pull_trace(capture.id).report().findings
    assert "The model holder held the cores" in finding.message
    assert "calls to holder the priority low" in finding.advice
