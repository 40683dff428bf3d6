"""Quantizing a float model, and finding the nodes in which that does most harm."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType

from inferd.types import ValueSpec
from inferd_daemon.compiler import layers
from inferd_daemon.compiler.stages import Stages
from inferd_daemon.compiler.tuning.forms import copy_of
from inferd_daemon.devices import cpu
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime import loading

_OPERATORS = {
    "dynamic INT8": ("MatMul", "Gemm", "Attention"),
    "static INT8": ("MatMul", "Gemm", "Conv"),
    "8-bit weights": ("MatMul",),
    "4-bit weights": ("MatMul",),
}
_HEAD = ("GlobalAveragePool", "Flatten", "Reshape", "Gemm", "MatMul", "Softmax", "Sigmoid")
_FEWEST_WEIGHTS = 1024
_PER_CHANNEL_OPSET = 13
_HARM_SAMPLES = 4
_PERCENTILE = 99.999


class Quantization(NamedTuple):
    kind: Literal["dynamic INT8", "static INT8", "8-bit weights", "4-bit weights"]
    has_7_bits: bool = False
    """Without VNNI, an x86 kernel can overflow on weights of 8 bits."""
    clips_outliers: bool = False
    in_float: tuple[str, ...] = ()
    """The nodes that are left as they are."""

    def __str__(self) -> str:
        count = len(self.in_float)
        details = [
            *["7-bit weights"] * self.has_7_bits,
            *["outliers clipped"] * self.clips_outliers,
            *[f"{count} node{'s' * (count > 1)} in float"] * bool(count),
        ]
        return self.kind + (f" ({', '.join(details)})" if details else "")

    def refinements(self) -> Iterator[dict[str, Any]]:
        """Changes that cost no speed, and may gain accuracy."""
        if self.kind == "static INT8":
            yield {"clips_outliers": True}
        facts = cpu.query()
        has_vnni = any("vnni" in feature for feature in facts.features)
        if "INT8" in self.kind and facts.architecture == "x86_64" and not has_vnni:
            yield {"has_7_bits": True}


class Quantizer:
    """Makes the quantized forms of one float model."""

    def __init__(
        self, model: ModelProto, feeds: Sequence[dict[str, Any]], recipe: Recipe, folder: Path
    ) -> None:
        self._model, self._feeds, self._recipe = model, feeds, loading.on_cpu(recipe)
        self._weights = {
            tensor.name: tensor
            for tensor in model.graph.initializer
            if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1
        }
        self._folder = folder
        folder.mkdir()

    def applies(self, way: Quantization) -> bool:
        """Whether it would reach a good part of the weights."""
        reached, every = (self._count(each) for each in (way, Quantization("static INT8")))
        return reached >= max(_FEWEST_WEIGHTS, every / 4)

    def quantize(self, way: Quantization) -> ModelProto:
        if way.kind.endswith("weights"):
            return self._quantize_weights(way)
        source, made = self._folder / "float.onnx", self._folder / "quantized.onnx"
        model, names = self._model, [n.name for n in self._nodes(way) if n.name not in way.in_float]
        shared = {
            "per_channel": True,
            "reduce_range": way.has_7_bits,
            "weight_type": QuantType.QInt8,
        }
        extra: dict[str, Any] = {"DefaultTensorType": TensorProto.FLOAT}
        if way.kind == "dynamic INT8":
            onnx.save(model, source)
            left = [*way.in_float, *(f"{name}_MatMul" for name in way.in_float)]  # Gemm is renamed.
            operators = ["MatMul", "Attention"]
            quantization.quantize_dynamic(
                source, made, operators, nodes_to_exclude=left, extra_options=extra, **shared
            )
        else:
            (opset,) = {
                each.version for each in model.opset_import if each.domain in ("", "ai.onnx")
            }
            if opset < _PER_CHANNEL_OPSET:
                model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
            onnx.save(_keeping_in_float(_with_plain_biases(model), way.in_float), source)
            # Between convolutions all stays in integers, which would ruin a transformer.
            kinds = Counter(node.op_type for node in self._nodes(way))
            reach: dict[str, Any] = {"nodes_to_exclude": [*way.in_float, *self._head()]}
            if 2 * kinds["Conv"] < kinds.total():
                reach = {"nodes_to_quantize": names, "op_types_to_quantize": list(kinds)}
                extra["OpTypesToExcludeOutputQuantization"] = ["MatMul"]
            method = (
                CalibrationMethod.Percentile if way.clips_outliers else CalibrationMethod.MinMax
            )
            quantization.quantize_static(
                source,
                made,
                _Calibration(self._feeds),
                activation_type=QuantType.QUInt8,
                calibrate_method=method,
                # One input at a time, or it would keep every tensor of them all.
                extra_options=extra | {"CalibStridedMinMax": 1, "CalibPercentile": _PERCENTILE},
                **shared | reach,
            )
        return onnx.load(made)

    def by_harm(self, way: Quantization) -> list[str]:
        """The nodes that it reaches, first those in whose own output it makes most noise."""
        nodes, harm = self._nodes(way), Counter[str]()

        def measure(spec: ValueSpec, value: NDArray[Any]) -> None:
            for node in nodes:
                if node.input[0] == spec.name and value.size:
                    harm[node.name] += self._noise(node, value, way)  # type: ignore[assignment]

        wanted, path = {node.input[0] for node in nodes}, self._folder / "stage.onnx"
        order = layers.in_order(self._model.graph)
        for feed in self._feeds[:_HARM_SAMPLES]:
            for name in wanted & feed.keys():
                measure(ValueSpec(name, "float32"), feed[name])
            Stages(self._model, order, wanted, self._recipe, path).run(feed, measure)
        return sorted((node.name for node in nodes), key=lambda name: -harm[name])

    def _noise(self, node: NodeProto, x: NDArray[Any], way: Quantization) -> float:
        """The power of the noise in a node's output, over that of the signal."""
        weights = numpy_helper.to_array(self._weights[node.input[1]])
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        channels = 0 if node.op_type == "Conv" or is_transposed else weights.ndim - 1
        others = tuple(axis for axis in range(weights.ndim) if axis != channels)
        levels = 7 if way.kind == "4-bit weights" else 63 if way.has_7_bits else 127
        coarse = _rounded(weights, np.abs(weights).max(others, keepdims=True) / levels)
        step = (max(x.max(), 0) - min(x.min(), 0)) / 255
        alone = helper.make_node(
            "MatMul" if node.op_type == "Attention" else node.op_type, "xw", "y"
        )
        alone.attribute.extend(node.attribute if alone.op_type == node.op_type else ())
        *inputs, output = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwy")
        graph = helper.make_graph([alone], "alone", inputs, [output])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        options = loading.ort_options(self._recipe, optimized=True)
        ort_session = loading.open_ort_session(model.SerializeToString(), self._recipe, options)
        (exact,) = ort_session.run(None, {"x": x, "w": weights})
        x = _rounded(x, step) if "INT8" in way.kind else x
        (noisy,) = ort_session.run(None, {"x": x, "w": coarse})
        return float(np.square(noisy - exact).sum() / (np.square(exact).sum() or 1))

    def _quantize_weights(self, way: Quantization) -> ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        bits, block = (8, 128) if way.kind == "8-bit weights" else (4, 32)
        quantizer = MatMulNBitsQuantizer(
            copy_of(self._model),
            bits=bits,
            block_size=block,
            is_symmetric=True,
            accuracy_level=4,  # It multiplies in int8.
            nodes_to_exclude=way.in_float,
        )
        quantizer.process()
        made: ModelProto = quantizer.model.model
        return made

    def _nodes(self, way: Quantization) -> list[NodeProto]:
        nodes = (node for node in self._model.graph.node if node.op_type in _OPERATORS[way.kind])
        return [node for node in nodes if node.input[1] in self._weights]

    def _head(self) -> list[str]:
        """The last layer and its pooling. They cost little, and rounded scores would tie."""
        weighted = [node.name for node in self._nodes(Quantization("static INT8"))][-2:-1]
        late = itertools.takewhile(
            lambda n: n.name not in weighted, reversed(self._model.graph.node)
        )
        return [node.name for node in late if node.op_type in _HEAD]

    def _count(self, way: Quantization) -> int:
        return sum(int(np.prod(self._weights[node.input[1]].dims)) for node in self._nodes(way))


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[dict[str, Any]]) -> None:
        self._feeds, self._pending = feeds, iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._pending = iter(self._feeds[start_index:end_index])

    def get_next(self) -> dict[str, Any] | None:
        return next(self._pending, None)


def _with_plain_biases(model: ModelProto) -> ModelProto:
    """onnxruntime's quantizer needs a Gemm's bias to be a value for each channel, with no `beta`.

    A bias that differs by row becomes an Add.
    """
    graph = (model := copy_of(model)).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for at, node in reversed([*enumerate(graph.node)]):
        if node.op_type != "Gemm" or [name in weights for name in node.input[1:]] != [True, True]:
            continue
        attributes = {each.name: each for each in node.attribute}
        is_transposed = "transB" in attributes and attributes["transB"].i
        channels = weights[node.input[1]].dims[0 if is_transposed else 1]
        bias, name = numpy_helper.to_array(weights[node.input[2]]), f"{node.output[0]}/bias"
        if beta := attributes.get("beta"):
            bias, beta.f = bias * beta.f, 1
        if bias.ndim < 2 or len(bias) == 1:
            bias, node.input[2] = np.broadcast_to(bias.ravel(), channels), name
        else:
            product = f"{node.output[0]}/product"
            graph.node.insert(at + 1, helper.make_node("Add", [product, name], node.output, name))
            node.output[0] = product
            del node.input[2]
        graph.initializer.append(numpy_helper.from_array(bias, name))
    return model


def _keeping_in_float(model: ModelProto, names: Sequence[str]) -> ModelProto:
    """Put a Sum of one term after each of these nodes.

    On loading, onnxruntime gives a float Conv or Gemm between quantized tensors INT8 weights after
    all, with one scale for every channel. It does not look past a Sum, nor remove it.
    """
    graph = model.graph
    for at, node in reversed([*enumerate(graph.node)]):
        if node.name in names and node.op_type in ("Conv", "Gemm"):
            exact = f"{node.output[0]}/float"
            graph.node.insert(at + 1, helper.make_node("Sum", [exact], node.output, exact))
            node.output[0] = exact
    return model


def _rounded(array: NDArray[Any], step: Any) -> NDArray[Any]:
    step = np.maximum(step, np.finfo(np.float32).tiny)
    return np.asarray(np.round(array / step) * step, np.float32)
