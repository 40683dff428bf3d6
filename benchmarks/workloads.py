"""The models that the benchmarks run, each with an input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from contenders import Tensors
from failures import WorkloadUnavailable


@dataclass(frozen=True)
class Workload:
    title: str
    model: Path
    feed: Tensors


def relu(folder: Path) -> Workload:
    """No work and no data, which leaves the cost of a call."""
    shape = (1, 16)
    model = _save_operator("Relu", shape, shape, folder)
    return Workload("Relu, float32[1,16]", model, {"x": _noise(shape)})


def pooling(folder: Path) -> Workload:
    """Little work on 600 KB, which leaves the cost of moving an image."""
    shape = (1, 3, 224, 224)
    model = _save_operator("GlobalAveragePool", shape, (1, 3, 1, 1), folder)
    return Workload("Pooling, float32[1,3,224,224]", model, {"x": _noise(shape)})


def minilm(length: int = 16) -> Workload:
    """A real model on a sentence of so many tokens."""
    model = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = np.random.default_rng(0).integers(1000, 30000, (1, length), dtype=np.int64)
    feed = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }
    return Workload(f"MiniLM, {length} tokens", model, feed)


def download(repository: str, file: str) -> Path:
    """A file from Hugging Face. It stays in the hub's cache."""
    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        raise WorkloadUnavailable(
            f"cannot download {repository} ({type(error).__name__}); is this machine offline?"
        ) from error


def as_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    # onnx's default versions can be newer than onnxruntime accepts.
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def _save_operator(
    op_type: str, input_shape: tuple[int, ...], output_shape: tuple[int, ...], folder: Path
) -> Path:
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x"], ["y"])],
        op_type,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
    )
    path = folder / f"{op_type}.onnx"
    onnx.save(as_model(graph), path)
    return path
