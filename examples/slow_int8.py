"""Find out why an INT8 model is slower than its float original, and cure it.

One small convolutional network is quantized in two ways, and a trace of each shows which kernels
really ran. For a model of your own, `infer-ctl profile model.onnx` prints the same findings.
"""

import logging
import os
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import onnx

import inferd

RANDOM = np.random.default_rng(0)
INPUTS = {"x": RANDOM.standard_normal((1, 32, 56, 56), dtype=np.float32)}
RUNS = 10


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, inferd.embedded() as client:
        for path in build(Path(folder)):
            name = client.load(path, device="cpu", if_absent=True).name
            client.infer(name, INPUTS)  # The first run also allocates.
            with client.trace(name) as capture:
                for _ in range(RUNS):
                    client.infer(name, INPUTS)
            report = client.pull_trace(capture.id).report()
            top = report.operators[0]
            print(f"{name}: {report.operators_us / 1000 / RUNS:.1f} ms a run")
            print(f"  {top.share:.0%} of it in {top.op_type}")
            for finding in report.findings:
                print(textwrap.indent(textwrap.fill(f"{finding.kind}: {finding.message}"), "  "))


def build(folder: Path) -> list[Path]:
    """The float model, a dynamic quantization of it, and a static one."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    logging.disable(logging.WARNING)  # The quantizer's advice on pre-processing.
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        network (float[1,32,56,56] x) => (float[1,32,56,56] y) {
            a = Conv<pads = [1,1,1,1]>(x, first)
            b = Relu(a)
            y = Conv<pads = [1,1,1,1]>(b, second)
        }
    """)
    for name in ("first", "second"):
        weights = RANDOM.standard_normal((32, 32, 3, 3), dtype=np.float32) / 12
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    original, dynamic, static = (folder / f"{n}.onnx" for n in ("float", "dynamic", "static"))
    onnx.save(model, original)

    # This needs no data, so it is what most people try first.
    quantization.quantize_dynamic(original, dynamic, weight_type=quantization.QuantType.QInt8)
    # This fixes each tensor's scale beforehand, so that a whole layer becomes one integer kernel.
    quantization.quantize_static(
        original, static, Samples(), activation_type=quantization.QuantType.QUInt8
    )
    return [original, dynamic, static]


class Samples:
    """What the quantizer calibrates on. Give a real model some hundreds of real inputs."""

    def __init__(self) -> None:
        self._left = iter([INPUTS])

    def get_next(self) -> object:
        return next(self._left, None)


if __name__ == "__main__":
    main()
