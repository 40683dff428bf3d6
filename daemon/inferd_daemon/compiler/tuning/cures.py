"""Rewriting the integer operators that have no fast kernel, in a model that came quantized."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from inferd_daemon.compiler.tuning.forms import copy_of

_ZERO_POINTS = {
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "MatMulInteger"], (2,)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], (2, 7)),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], (2, 5, 7)),
    **dict.fromkeys(["QLinearAveragePool", "QLinearGlobalAveragePool"], (2, 4)),
    **dict.fromkeys(["QLinearLeakyRelu", "QLinearSigmoid"], (2, 4)),
    "QGemm": (2, 8),
}
"""Where each operator takes the zero points of its activations."""


def cured(model: ModelProto) -> Iterator[tuple[str, ModelProto]]:
    """Each cure that applies, with its name."""
    for name, cure in {
        "uint8 filters": _unsign_filters,
        "float convolutions": _convolve_in_float,
        "uint8 activations": _unsign_activations,
    }.items():
        if cure(copy := copy_of(model)):
            del copy.graph.value_info[:]
            yield name, copy


def _unsign_filters(model: ModelProto) -> bool:
    weights, changed = _Weights(model), False
    for node in model.graph.node:
        if node.op_type == "ConvInteger" and weights.is_signed(node, 1):
            node.input.extend([""] * (4 - len(node.input)))
            node.input[1], node.input[3] = map(weights.unsigned, node.input[1::2])
            changed = True
    return changed


def _unsign_activations(model: ModelProto) -> bool:
    weights, changed = _Weights(model), False
    for node in model.graph.node:
        if node.input and node.input[0] not in weights.by_name:
            for position in _ZERO_POINTS.get(node.op_type, ()):
                if weights.is_signed(node, position):
                    node.input[position], changed = weights.unsigned(node.input[position]), True
            if node.op_type in ("QLinearAdd", "QLinearMul") and weights.is_signed(node, 3):
                node.input[3] = weights.unsigned(node.input[3])
    return changed


def _convolve_in_float(model: ModelProto) -> bool:
    """The same integers are multiplied, as floats."""
    nodes, count = [], len(model.graph.node)
    for node in model.graph.node:
        nodes += _float_convolution(node) if node.op_type == "ConvInteger" else [node]
    nodes = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return len(nodes) > count


def _float_convolution(node: NodeProto) -> list[NodeProto]:
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str, to: int | None = None) -> str:
        name = f"{node.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, to=to))
        return name

    operands, given = [], [*node.input, "", ""]
    for value, zero in (given[0], given[2]), (given[1], given[3]):
        value = add("Cast", value, to=TensorProto.FLOAT)
        operands.append(
            add("Sub", value, add("Cast", zero, to=TensorProto.FLOAT)) if zero else value
        )
    product = add("Conv", *operands)
    nodes[-1].attribute.extend(node.attribute)
    add("Cast", product, to=TensorProto.INT32)
    nodes[-1].output[:] = node.output
    return nodes


class _Weights:
    def __init__(self, model: ModelProto) -> None:
        self._stored = model.graph.initializer
        self.by_name = {tensor.name: tensor for tensor in self._stored}

    def is_signed(self, node: NodeProto, position: int) -> bool:
        tensor = self.by_name.get(node.input[position]) if position < len(node.input) else None
        return tensor is not None and tensor.data_type == TensorProto.INT8

    def unsigned(self, name: str) -> str:
        """The name of an int8 tensor with 128 added. One that is left out stands for zero."""
        if (shifted := f"{name}/uint8") not in self.by_name:
            array = numpy_helper.to_array(self.by_name[name]) if name else np.zeros(())
            array = np.asarray(array.astype(np.int16) + 128, np.uint8)
            self._stored.append(numpy_helper.from_array(array, shifted))
            self.by_name[shifted] = self._stored[-1]
        return shifted
