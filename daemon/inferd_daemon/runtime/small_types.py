"""Tensors of bfloat16, float8 and the other types that numpy lacks.

onnxruntime takes and gives them only as OrtValues. Here they are unsigned integers of the same
width: importing ml_dtypes would hold the GIL, and so stall every lane, for up to a second.
"""

import ctypes
import math
from typing import Any

import numpy as np
import onnxruntime
from msgspec.structs import replace
from numpy.typing import NDArray
from onnxruntime import OrtValue

from inferd.errors import RunFailed
from inferd.types import ValueSpec
from inferd.wire import dtypes
from inferd.wire.frames import Tensor


def is_small(spec: ValueSpec) -> bool:
    return dtypes.CODES.get(spec.dtype) in dtypes.SMALL


def _raw_type(code: int) -> str:
    return "uint16" if dtypes.NAMES[code] == "bfloat16" else "uint8"


def as_raw(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=dtypes.CODES[_raw_type(tensor.dtype)])


def raw_view(array: NDArray[Any], code: int) -> NDArray[Any]:
    return array.view(_raw_type(code)) if code in dtypes.SMALL else array


def to_ort(array: NDArray[Any], code: int) -> OrtValue:
    data = raw_view(array, code).ravel()
    if bits := dtypes.PACKED_BITS.get(dtypes.NAMES[code]):
        unpacked = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(unpacked.ravel(), bitorder="little")
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.nbytes)
    return value


def _from_ort(value: OrtValue) -> NDArray[Any]:
    code, shape = value.element_type(), value.shape()
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.nbytes)
    if bits := dtypes.PACKED_BITS.get(dtypes.NAMES[code]):
        unpacked = np.unpackbits(data, count=math.prod(shape) * bits, bitorder="little")
        data = np.packbits(unpacked.reshape(-1, bits), axis=1, bitorder="little")
    return data.view(_raw_type(code)).reshape(shape)


def run(
    ort_session: onnxruntime.InferenceSession,
    outputs: list[ValueSpec],
    feed: dict[str, Any],
    options: onnxruntime.RunOptions,
) -> list[Any]:
    """As `ort_session.run`, for a model with an output of a small type."""
    types = {argument.name: argument.type for argument in ort_session.get_inputs()}
    wrapped = {name: _wrap(value, types.get(name, "")) for name, value in feed.items()}
    values = ort_session.run_with_ort_values([spec.name for spec in outputs], wrapped, options)
    return [_unwrap(value, spec) for value, spec in zip(values, outputs, strict=True)]


def _wrap(value: Any, declared: str) -> OrtValue:
    if isinstance(value, OrtValue):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return OrtValue.ortvalue_from_numpy(value)
    if "map(" in declared:
        raise RunFailed("onnxruntime's Python API takes no map beside a small-typed output")
    # Python cannot make an OrtValue of strings or of a sequence, but a model can.
    from onnx import TensorProto, helper, numpy_helper

    items = value if isinstance(value, list) else [value]
    constants = [numpy_helper.from_array(item, f"c{n}") for n, item in enumerate(items)]
    if constants:
        operator = "SequenceConstruct" if isinstance(value, list) else "Identity"
        node = helper.make_node(operator, [constant.name for constant in constants], ["value"])
    else:
        element = declared.rstrip(")").rpartition("(")[2].upper()
        node = helper.make_node("SequenceEmpty", [], ["value"], dtype=getattr(TensorProto, element))
    graph = helper.make_graph([node], "g", [], [helper.make_empty_tensor_value_info("value")])
    graph.initializer.extend(constants)
    made: OrtValue = _open_graph(graph).run_with_ort_values(["value"], {})[0]
    return made


def _unwrap(value: OrtValue, spec: ValueSpec) -> Any:
    if not value.has_value():
        return None
    if value.is_tensor():
        return _from_ort(value) if is_small(spec) else value.numpy()
    # Nor can Python read a sequence or a map, but a model that passes it through can.
    from onnx import helper

    passed = helper.make_value_info("value", _type_proto(spec.type))
    return _open_graph(helper.make_graph([], "g", [passed], [passed])).run(None, {"value": value})[
        0
    ]


def _type_proto(kind: str) -> Any:
    from onnx import helper

    outer, _, inner = kind.removesuffix(")").partition("(")
    if outer == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(dtypes.CODES[key], _type_proto(item))
    if outer == "sequence":
        return helper.make_sequence_type_proto(_type_proto(inner))
    if outer == "optional":
        return _type_proto(inner)
    return helper.make_tensor_type_proto(dtypes.CODES[kind], None)


def _open_graph(graph: Any) -> onnxruntime.InferenceSession:
    from onnx import helper

    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
