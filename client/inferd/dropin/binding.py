"""`IOBinding` for a shared model, whose tensors are copied to and from the daemon."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.dropin import values
from inferd.dropin.runtime import RealBinding, Unshareable
from inferd.dropin.values import OrtValue


class _Bound(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    """With these, onnxruntime's own binding can be told the same."""
    device: str
    value: Any
    """An array or an `OrtValue`. None for an output that the run allocates."""


class IOBinding(RealBinding):  # type: ignore[misc]
    """For a session that runs in process, constructing one gives onnxruntime's own."""

    def __new__(cls, session: Any) -> Any:
        is_shared = getattr(session, "shared_name", None)
        return super().__new__(cls) if is_shared else RealBinding(session)

    def __init__(self, session: Any) -> None:
        self._inputs: dict[str, _Bound] = {}
        self._outputs: dict[str, _Bound] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = _Bound("bind_cpu_input", (arr_on_cpu,), "cpu", arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._inputs[name] = _at_address("bind_input", arguments)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = _of_value("bind_ortvalue_input", ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is not None and (element_type is None or shape is None):
            raise ValueError("an output with a buffer_ptr needs its element_type and shape")
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._outputs[name] = _at_address("bind_output", arguments)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = _of_value("bind_ortvalue_output", ortvalue)

    def synchronize_inputs(self) -> None:
        """Nothing is ever under way."""

    def synchronize_outputs(self) -> None:
        """Nothing is ever under way."""

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def get_outputs(self) -> list[Any]:
        return list(self._results)

    def get_outputs_as_ortvaluevector(self) -> list[Any]:
        return [each._get_c_value() for each in self._results]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [np.array(each.numpy()) for each in self._results]

    def run_shared(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        for bound in (*self._inputs.values(), *self._outputs.values()):
            if bound.device != "cpu":
                raise Unshareable(f"it is bound to memory on {bound.device}")
        if not self._outputs:
            raise RuntimeError("Error in execution: At least one output should be requested.")
        try:
            arrays = run([*self._outputs], {n: each.value for n, each in self._inputs.items()})
        except Unshareable:
            raise
        except Exception as error:
            raise RuntimeError(f"Error in execution: {error}") from None
        pairs = zip(self._outputs.items(), arrays, strict=True)
        self._results = [_deliver(name, bound.value, array) for (name, bound), array in pairs]

    def run_in_process(self, session: Any, run: Callable[[Any], None]) -> None:
        """For a session that has moved into this process since the binding was made."""
        real = RealBinding(session)
        for name, bound in (*self._inputs.items(), *self._outputs.items()):
            getattr(real, bound.method)(name, *bound.arguments)
        run(real)
        self._results = real.get_outputs()


def _of_value(method: str, ortvalue: Any) -> _Bound:
    return _Bound(method, (ortvalue,), ortvalue.device_name(), ortvalue)


def _at_address(method: str, arguments: tuple[Any, ...]) -> _Bound:
    device, _, element_type, shape, address = arguments
    if device != "cpu" or address is None:
        return _Bound(method, arguments, device, None)
    dtype = values.element_dtype(element_type)
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return _Bound(method, arguments, device, np.ndarray(tuple(shape), dtype, memoryview(memory)))


def _deliver(name: str, target: Any, array: NDArray[Any]) -> Any:
    """Put an output where it was bound, and return it as an `OrtValue`."""
    if target is None:
        return values.to_ortvalue(array)
    value = target if isinstance(target, OrtValue) else OrtValue.ortvalue_from_numpy(target)
    place = value.numpy() if value is target else target
    if (place.dtype, place.shape) != (array.dtype, array.shape):
        raise RuntimeError(
            f"Error in execution: output {name!r} is {array.dtype}{list(array.shape)}, "
            f"but is bound to {place.dtype}{list(place.shape)}"
        )
    ctypes.memmove(value.data_ptr(), array.ctypes.data, array.nbytes)
    return value
