"""A quantized graph's inner tensors, as floats under the names of the float graph.

Dynamic quantization keeps the names, and needs nothing. The other two forms are handled here.
"""

from collections import defaultdict
from collections.abc import Sequence

from onnx import GraphProto, NodeProto, helper

from inferd_daemon.compiler.layers import Layer, reads

_SUFFIX = "_quantized"
_OUTPUT_SCALE = {  # Which input is the scale of the output. The zero point follows it.
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
    "QLinearAdd": 6,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearMul": 6,
    "QGemm": 7,
    "QLinearWhere": 7,
}
_KEEP_SCALE = {"Gather", "MaxPool", "Pad", "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze"}


def as_float(
    graph: GraphProto, nodes: Sequence[NodeProto], layers: Sequence[Layer]
) -> tuple[list[NodeProto], list[Layer]]:
    """The nodes with the DequantizeLinear ones that they lack, and the layers that they give."""
    twins = _twins(graph, nodes, {layer.name for layer in layers})
    added = _missing_dequantizers(graph, nodes)
    carriers = set(twins.values())
    outputs = {value.name for value in graph.output}
    seen = []
    for name, node, _ in layers:
        if twin := twins.get(name):
            # The quantizer renames a tensor that was an output, and gives its name to the twin.
            seen.append(Layer(twin if twin in outputs else name, node, twin))
        elif name in added:
            seen.append(Layer(added[name].output[0], node, added[name].output[0]))
        elif name not in carriers:
            seen.append(Layer(name, node, name))
    extended = []
    for node in nodes:
        extended += [node, *(added[name] for name in node.output if name in added)]
    return extended, seen


def _twins(graph: GraphProto, nodes: Sequence[NodeProto], inner: set[str]) -> dict[str, str]:
    """For each tensor that is only ever quantized, the DequantizeLinear output that restores it.

    The twin has the rounding in it, and any Relu that the quantizer folded into the range.
    """
    readers = defaultdict(list)
    for node in nodes:
        for name in reads(node):
            readers[name].append(node)
    candidates = inner - {value.name for value in graph.output}
    twins = {}
    for node in nodes:
        if node.op_type == "DequantizeLinear":
            continue
        for name in candidates.intersection(node.output):
            if all(r.op_type == "QuantizeLinear" and r.input[0] == name for r in readers[name]):
                after = (later for first in readers[name] for later in readers[first.output[0]])
                if found := next((r for r in after if r.op_type == "DequantizeLinear"), None):
                    twins[name] = found.output[0]
    return twins


def _missing_dequantizers(graph: GraphProto, nodes: Sequence[NodeProto]) -> dict[str, NodeProto]:
    """For each `x_quantized` that passes between integer operators, a node that makes `x` of it."""
    taken = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    taken.update(name for node in nodes for name in node.output)
    scales: dict[str, list[str]] = {}
    added = {}
    for node in nodes:
        if (index := _OUTPUT_SCALE.get(node.op_type)) is not None:
            scale = node.input[index : index + 2]
        elif node.op_type in _KEEP_SCALE and node.input:
            scale = scales.get(node.input[0], [])
        else:
            continue
        if scale and node.output:
            scales[name := node.output[0]] = scale
            if (plain := name.removesuffix(_SUFFIX)) not in taken:
                added[name] = helper.make_node("DequantizeLinear", [name, *scale], [plain])
    return added
