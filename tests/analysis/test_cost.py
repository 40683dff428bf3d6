"""The cost model, on the shapes that onnxruntime's profiler really records."""

import numpy as np
import pytest

import small_models
from inferd.analysis.graph.cost import Cost, node_cost, parse_tensors
from inferd.analysis.graph.structure import Node, TensorType
from reports import MINILM, minilm_feed, op, record, request, written


def cost(op_type, inputs, outputs, weights="", **attributes):
    """`weights` are prepacked: they follow the first input in the graph, and are not recorded."""
    stored = {f"w{index}": each for index, each in enumerate(parse_tensors(weights))}
    first, *rest = ("" if each == "-" else f"x{i}" for i, each in enumerate(inputs.split()))
    node = Node("n", op_type, (first, *stored, *rest), ("y",), attributes=attributes)
    return node_cost(node, stored, parse_tensors(inputs), parse_tensors(outputs))


def test_the_tensors_of_an_event_are_parsed():
    assert parse_tensors("float32[1,16] int64[] bool[0]") == (
        TensorType("float32", (1, 16)),
        TensorType("int64", ()),
        TensorType("bool", (0,)),
    )
    assert parse_tensors("") == parse_tensors("nonsense[") == ()


def test_a_prepacked_weight_costs_what_a_recorded_one_does():
    expected = Cost(macs=2 * 8 * 4, parameters=32, bytes_moved=4 * (16 + 32 + 8))
    node, weights = Node("n", "MatMul", ("x", "w"), ("y",)), {"w": TensorType("float32", (8, 4))}
    for recorded in ("float32[2,8]", "float32[2,8] float32[8,4]"):
        inputs, outputs = parse_tensors(recorded), parse_tensors("float32[2,4]")
        assert node_cost(node, weights, inputs, outputs) == expected


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes", "macs"),
    [
        ("MatMul", "f[3,1,5,7] f[2,7,4]", "f[3,2,5,4]", {}, 3 * 2 * 5 * 4 * 7),
        ("MatMul", "f[7] f[7]", "f[]", {}, 7),
        ("Gemm", "f[7,5] f[7,4]", "f[5,4]", {"transA": 1}, 5 * 4 * 7),
        ("FusedMatMul", "f[5,2,7] f[2,7,4]", "f[2,5,4]", {"transBatchA": 1}, 2 * 5 * 4 * 7),
        ("Conv", "f[1,8,9,9] f[6,4,3,3]", "f[1,6,7,7]", {"group": 2}, 6 * 49 * 4 * 9),
        ("ConvTranspose", "f[1,8,10] f[8,4,3]", "f[1,4,21]", {}, 8 * 10 * 4 * 3),
        ("LSTM", "f[5,2,8] f[2,24,8] f[2,24,6]", "f[5,2,2,6]", {}, 5 * 2 * 2 * 24 * (8 + 6)),
        ("Einsum", "f[2,3,5,7] f[2,3,4,7]", "f[2,3,5,4]", {"equation": "...ik,...jk"}, 6 * 140),
        ("Einsum", "f[5,7]", "f[7,5]", {"equation": "ij->ji"}, 0),
        ("Attention", "f[1,5,8] f[8,24] f[24]", "f[1,5,8]", {}, 5 * 8 * 24 + 2 * 5 * 5 * 8),
        ("Attention", "f[1,2,5,4] f[1,2,9,4] f[1,2,9,4]", "f[1,2,5,4]", {}, 2 * 5 * 9 * 8),
        ("MultiHeadAttention", "f[1,5,2,3,4]", "f[1,5,8]", {}, 2 * 5 * 5 * 8),
        ("MultiHeadAttention", "f[1,1,8] f[1,1,8] f[1,1,8] - - - f[1,2,9,4]", "f[1,1,8]", {}, 160),
        ("GroupQueryAttention", "f[1,1,8] f[1,1,4]", "f[1,1,8] f[1,1,10,4]", {}, 2 * 8 * 10),
        ("QLinearConv", "i[1,4,4,2] f[] i[] f[]", "i[1,4,4,3]", {}, 0),
        ("Relu", "f[5]", "f[5]", {}, 0),
        ("Conv", "f[5]", "", {}, 0),
    ],
)
def test_multiply_adds_follow_the_operator(op_type, inputs, outputs, attributes, macs):
    assert cost(op_type, inputs, outputs, **attributes).macs == macs


def test_packed_weights_count_as_the_numbers_that_they_hold():
    found = cost("MatMulNBits", "float32[1,64]", "float32[1,8]", "uint8[8,2,16]", bits=4)
    assert found == Cost(macs=512, parameters=512, bytes_moved=256 + 256 + 32)


def test_a_lookup_moves_only_its_rows_and_a_reshape_nothing():
    assert cost("Gather", "float32[9000,8] int64[2]", "float32[2,8]").bytes_moved == 16 + 2 * 64
    assert cost("Reshape", "float32[9,8] int64[1]", "float32[72]").bytes_moved == 0


def test_a_size_that_is_only_a_name_costs_nothing():
    free = [TensorType("float32", ("batch", 8)), TensorType("float32", None)]
    assert node_cost(Node("n", "MatMul", ("a", "b"), ("y",)), {}, free, free[:1]) == Cost()


def test_a_node_that_was_renamed_as_the_model_loaded_still_finds_its_weights():
    nodes = [Node("conv", "QLinearConv", ("x", "", "", "w"), ("y",))]
    ran = op("conv_token_7", "QLinearConv", 9, inputs="int8[1,4,4,2]", outputs="int8[1,4,4,3]")
    trace = written(request(0, [ran]), nodes=nodes, weights={"w": TensorType("int8", (3, 2, 1, 1))})
    assert trace.report().nodes[0].macs == 4 * 4 * 3 * 2


def test_a_recurrent_layer_is_costed_from_its_prepacked_weights(client, name):
    weights = {"w": np.ones((1, 24, 8), np.float32), "r": np.ones((1, 24, 6), np.float32)}
    text = "(float[5,2,8] x) => (float[5,1,2,6] y) { y = LSTM<hidden_size = 6>(x, w, r) }"
    feed = {"x": np.ones((5, 2, 8), np.float32)}
    (node,) = record(client, small_models.model(text, weights), name, feed).report().nodes
    assert (node.macs, node.parameters) == (5 * 2 * 24 * 14, 24 * 14)


@pytest.mark.parametrize("rows", [(1, 3), range(1, 41)], ids=["two shapes", "forty shapes"])
def test_the_cost_of_a_node_is_the_mean_over_its_shapes(client, name, rows):
    client.load(small_models.matmul(8), name)
    with client.trace(name) as capture:
        for count in rows:
            client.infer(name, {"x": np.ones((count, 8), np.float32)})
    (node,) = client.pull_trace(capture.id).report().nodes
    assert node.macs == pytest.approx(64 * np.mean(rows), rel=0.1)
    assert node.gflops > 0


def test_minilm_costs_what_an_independent_count_says_in_float_and_quantized(client, download):
    reports = [
        record(client, download(MINILM + file), f"cost-{file}", minilm_feed(128), runs=1).report()
        for file in ("model.onnx", "model_quantized.onnx")
    ]
    for report in reports:
        assert report.versions[0].macs == pytest.approx(1.454e9, rel=0.03)
        assert report.versions[0].parameters == pytest.approx(22.6e6, rel=0.01)
        assert {each.kind for each in report.findings} <= {"precision", "unfused_attention"}
    in_float, quantized = ({row.module for row in report.modules} for report in reports)
    assert in_float == quantized
    assert "/encoder/layer.5/intermediate/intermediate_act_fn" in in_float
    assert "" not in in_float
