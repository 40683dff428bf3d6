"""Small models whose quantization is good, fake or harmful, each beside its float original."""

import logging

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

LAYERS = 4
MLP = {"op": "MatMul", "shape": [64, 512], "weights": [512, 512], "fan_in": 512}
CONV = {"op": "Conv", "shape": [1, 32, 56, 56], "weights": [32, 32, 3, 3], "fan_in": 288}
CONV |= {"pads": [1] * 4}
DEPTHWISE = CONV | {"weights": [32, 1, 3, 3], "fan_in": 9, "group": 32}


def feed(name, seed=100):
    """An input for the model of that name."""
    shape = (MLP if name.startswith("mlp") else CONV)["shape"]
    return {"x": np.random.default_rng(seed).standard_normal(shape).astype(np.float32)}


def build(folder):
    """Write every model, and return their paths by name."""
    paths = {}

    def path(name):
        return paths.setdefault(name, folder / f"{name}.onnx")

    logging.disable(logging.WARNING)  # The quantizer suggests pre-processing on every call.
    for family, spec in (("mlp", MLP), ("conv", CONV)):
        onnx.save(_chain(**spec), path(f"{family}_fp32"))
        onnx.save(_chain(**spec, int8_weights=True), path(f"{family}_weight_dq_fallback"))
        for suffix, activations, weights in (
            ("qdq_fused", QuantType.QUInt8, QuantType.QInt8),
            ("qdq_int16_fallback", QuantType.QUInt16, QuantType.QInt16),  # No kernels for these.
        ):
            quantization.quantize_static(
                path(f"{family}_fp32"),
                path(f"{family}_{suffix}"),
                Calibration(family),
                quant_format=quantization.QuantFormat.QDQ,
                activation_type=activations,
                weight_type=weights,
            )
    onnx.save(_chain(**DEPTHWISE), path("depthwise_fp32"))
    for name, weights in (
        ("mlp_dynamic", QuantType.QInt8),
        ("conv_dynamic_u8", QuantType.QUInt8),
        ("conv_dynamic_s8", QuantType.QInt8),
        ("depthwise_dynamic", QuantType.QUInt8),
    ):
        original = path(name.partition("_")[0] + "_fp32")
        quantization.quantize_dynamic(original, path(name), weight_type=weights)
    logging.disable(logging.NOTSET)
    return paths


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, family):
        self._feeds = (feed(family, seed) for seed in range(1, 5))

    def get_next(self):
        return next(self._feeds, None)


def _chain(op, shape, weights, fan_in, int8_weights=False, **attributes):
    """Layers of the operator, each followed by Relu."""
    random = np.random.default_rng(0)
    nodes, stored, wire = [], {}, "x"
    for i in range(LAYERS):
        w = (random.standard_normal(weights) * np.sqrt(2 / fan_in)).astype(np.float32)
        if int8_weights:
            scale = np.float32(np.abs(w).max() / 127)
            parts = {
                f"w{i}_q": np.round(w / scale).astype(np.int8),
                f"w{i}_scale": np.array(scale),
                f"w{i}_zero": np.array(0, np.int8),
            }
            nodes.append(helper.make_node("DequantizeLinear", parts, [f"w{i}"], f"/layer{i}/dq"))
        stored |= parts if int8_weights else {f"w{i}": w}
        out = "y" if i == LAYERS - 1 else f"a{i}"
        name = f"/layer{i}/{op}"
        nodes.append(helper.make_node(op, [wire, f"w{i}"], [f"h{i}"], name, **attributes))
        nodes.append(helper.make_node("Relu", [f"h{i}"], [out], f"/layer{i}/Relu"))
        wire = out
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, op.lower(), [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
