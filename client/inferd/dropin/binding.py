"""`IOBinding` for a shared model, whose tensors are copied to and from the daemon."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.dropin import values
from inferd.dropin.runtime import RealBinding, Unshareable, ort
from inferd.dropin.values import OrtValue


class _Bound(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    """With these, onnxruntime's own binding can be told the same."""
    device: str
    value: Any
    """An array or an `OrtValue`. None for an output that the run allocates."""


class _Either(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """It stands in the place of onnxruntime's class, so that one's bindings count too."""
        is_real = cls is IOBinding and RealBinding is not object
        return issubclass(type(instance), RealBinding if is_real else cls)


def is_for_shared(binding: Any) -> bool:
    return issubclass(type(binding), IOBinding)


class IOBinding(RealBinding, metaclass=_Either):  # type: ignore[misc]
    """For a session that runs in process, constructing one gives onnxruntime's own."""

    def __new__(cls, session: Any) -> Any:
        is_shared = getattr(session, "shared_name", None)
        return super().__new__(cls) if is_shared else RealBinding(session)

    def __init__(self, session: Any) -> None:
        self.session = session
        self._inputs: dict[str, _Bound] = {}
        self._outputs: dict[str, _Bound] = {}
        self._results: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "_iobinding" and RealBinding is not object:
            self.move_in_process()
        return object.__getattribute__(self, name)

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """As in onnxruntime, an array that is not contiguous is copied now."""
        array = np.asarray(arr_on_cpu, order="C") if type(arr_on_cpu) is np.ndarray else arr_on_cpu
        self._bind_input(name, _Bound("bind_cpu_input", (array,), "cpu", array))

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
        self._bind_input(name, _at_address("bind_input", arguments))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, _of_value("bind_ortvalue_input", ortvalue))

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
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = _of_value("bind_ortvalue_output", ortvalue)
        self._results[name] = ortvalue

    def synchronize_inputs(self) -> None:
        """Nothing is ever under way."""

    def synchronize_outputs(self) -> None:
        """Nothing is ever under way."""

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def get_outputs(self) -> list[Any]:
        return [self._results[name] for name in self._outputs if name in self._results]

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = ort.capi.onnxruntime_pybind11_state.OrtValueVector()
        for each in self.get_outputs():
            vector.push_back(each._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [np.array(each.numpy()) for each in self.get_outputs()]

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
        for (name, bound), array in zip(self._outputs.items(), arrays, strict=True):
            target, last = bound.value, self._results.get(name)
            if target is None and last is not None and last.shape() == list(array.shape):
                target = last  # onnxruntime writes over the output that it made last time.
            self._results[name] = _deliver(name, target, array)

    def move_in_process(self) -> None:
        """Become onnxruntime's own binding, with the same things bound."""
        session, bindings = self.session, [*self._inputs.items(), *self._outputs.items()]
        self.__class__ = RealBinding
        RealBinding.__init__(self, session)
        for name, bound in bindings:
            getattr(self, bound.method)(name, *bound.arguments)

    def _bind_input(self, name: str, bound: _Bound) -> None:
        taken = *self.session.get_inputs(), *self.session.get_overridable_initializers()
        if name not in [each.name for each in taken]:
            raise RuntimeError(f"Failed to bind input: the model has no input {name!r}")
        self._inputs[name] = bound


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
