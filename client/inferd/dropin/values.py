"""A model's signature and a call's values, as onnxruntime's Python API has them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from inferd.dropin.runtime import Unshareable, ort
from inferd.types import Model, ValueSpec
from inferd.wire import dtypes

_RENAMED = {"float32": "float", "float64": "double"}
_NO_VERSION = 2**63 - 1


class NodeArg:
    """An input or an output. onnxruntime's class of this name cannot be made from Python."""

    def __init__(self, spec: ValueSpec) -> None:
        self.name, self.type, self._shape = spec.name, _type(spec.type), spec.shape
        if "sequence" in spec.type or "map" in spec.type:
            self._shape = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` takes it for onnxruntime's."""
        return ort.NodeArg if ort else NodeArg

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: Model) -> Self:
        version = _NO_VERSION if model.model_version is None else model.model_version
        texts = model.producer, model.graph_name, model.graph_description, model.domain
        return cls(*texts, model.description, version, dict(model.metadata))


class CpuValue:
    """A tensor in this process's memory. It is `OrtValue` where onnxruntime is not installed."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: NDArray[Any], device_type: str = "cpu", *_: int) -> Self:
        if device_type != "cpu":
            raise RuntimeError(f"an OrtValue on {device_type} needs onnxruntime")
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Any, element_type: Any, device_type: str = "cpu", *_: int
    ) -> Self:
        return cls.ortvalue_from_numpy(np.empty(shape, element_dtype(element_type)), device_type)

    def numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return dtypes.from_numpy(self._array.dtype)

    def data_type(self) -> str:
        return _type(dtypes.NAMES[self.element_type()])

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, array: NDArray[Any]) -> None:
        np.copyto(self._array, array, "no")


OrtValue: Any = ort.OrtValue if ort else CpuValue


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """From a numpy type, or from ONNX's number for one."""
    return dtypes.to_numpy(element_type) if type(element_type) is int else np.dtype(element_type)


def to_ortvalue(array: NDArray[Any]) -> Any:
    """With memory of its own, since what `numpy()` gives keeps only such memory alive."""
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, "cpu", 0)
    if array.size:
        value.update_inplace(array)
    return value


def is_plain(spec: ValueSpec) -> bool:
    """Whether it is a tensor of numbers, which is all that an `OrtValue` made here can hold."""
    return dtypes.CODES.get(spec.type) in dtypes.PLAIN_CODES.values()


def check_types(model: Model) -> None:
    for spec in (*model.inputs, *model.outputs):
        if dtypes.CODES.get(spec.dtype) in dtypes.SMALL:
            raise Unshareable(f"{spec.name!r} is {spec.dtype}, which numpy has no type for")


def from_feed(inputs: Mapping[str, ValueSpec], feed: Mapping[str, Any]) -> dict[str, Any]:
    """Read each value as onnxruntime does, which is more freely than the daemon does."""
    values = {}
    for name, value in feed.items():
        if type(value) is np.ndarray and value.dtype in dtypes.PLAIN_CODES:
            values[name] = value
        elif value is not None:
            values[name] = _value(name, value, inputs.get(name))
    if not values.keys() >= inputs.keys():
        check_required(inputs, feed)
        if none := [name for name, spec in inputs.items() if spec.required and name not in values]:
            raise Unshareable(f"its input {none[0]!r} is given None")
    return values


def check_required(inputs: Mapping[str, ValueSpec], feed: Mapping[str, Any]) -> None:
    if absent := [name for name, spec in inputs.items() if spec.required and name not in feed]:
        raise ValueError(f"Required inputs ({absent}) are missing from input feed ({[*feed]}).")


def may_be_taken_in_process(spec: ValueSpec | None, value: Any) -> bool:
    """Whether onnxruntime might take a value that the daemon refuses."""
    if spec is None:
        return False
    if "(" in spec.type:
        return True
    return spec.shape == () and getattr(value, "dtype", None) == dtypes.named(spec.type)


def _value(name: str, value: Any, spec: ValueSpec | None) -> Any:
    if isinstance(value, OrtValue):
        if not value.is_tensor() or value.device_name() != "cpu":
            raise Unshareable(f"its input {name!r} is an OrtValue that is no tensor on the CPU")
        return value.numpy()
    kind = spec.type.removeprefix("optional(").removesuffix(")") if spec else ""
    if isinstance(value, list) and kind in dtypes.CODES:
        try:
            value = np.array(value, dtypes.named(kind))
        except (TypeError, ValueError, OverflowError):
            raise RuntimeError("Could not create tensor from given input list") from None
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return np.array([str(each) for each in value.flat], object).reshape(value.shape)
        if value.dtype.kind not in "biufUST":
            raise RuntimeError(f"Numpy_type {value.dtype.num} can't be converted to MLDataType.")
        return np.asarray(value)
    if isinstance(value, list | dict):
        return value
    if hasattr(value, "__dlpack__") or (ort and isinstance(value, ort.SparseTensor)):
        raise Unshareable(f"its input {name!r} is given a {type(value).__name__}")
    raise RuntimeError(f"Unable to handle object of type {type(value)} for input {name!r}")


def _type(name: str) -> str:
    """`seq(tensor(float))` for `sequence(float32)`. A map's key is written bare."""
    tensors = re.sub(r"\w+(?=\)|$)", lambda m: f"tensor({_RENAMED.get(m[0], m[0])})", name, count=1)
    return tensors.replace("sequence(", "seq(")
