"""Running on an accelerator through IOBinding, with buffers and tensors that stay on it."""

import itertools
import math
import threading
import traceback
from collections import deque
from typing import Any, Self

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import OrtValue

from inferd.errors import InvalidArgument, LoadFailed
from inferd.types import ValueSpec
from inferd.wire import codec, dtypes
from inferd.wire.frames import Tensor, Value
from inferd.wire.sizes import check_limits
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.runtime import exclusion, loading, small_types, transfers

_MIN_STORED_SIZE = 512
"""Even an empty tensor counts for this, so that a limit on bytes bounds their number too."""
_STRING_OVERHEAD = 64
_HOST = "Cpu"
_REUSED_SIZE = 32 << 20
"""Larger inputs give their buffers back to the arena, which can shrink."""
_PLAIN = {name for code, name in dtypes.NAMES.items() if code not in dtypes.SMALL} - {"string"}


class StoredTensor(exclusion.DeviceObject):
    """A tensor that stays in the engine between a session's calls.

    Its elements never change. They are an array, or an `OrtValue` in an accelerator's memory.
    """

    def __init__(self, code: int, value: NDArray[Any] | OrtValue) -> None:
        self.code, self.value = code, value
        if isinstance(value, OrtValue):
            self.device = value.device_name()
            self.shape: tuple[int, ...] = tuple(value.shape())
            size = math.prod(self.shape) * dtypes.to_numpy(code).itemsize
        else:
            self.shape, size = value.shape, value.nbytes
            if code == dtypes.STRING:
                size = sum(len(item) + _STRING_OVERHEAD for item in value.flat)
        self.size: int = max(size, _MIN_STORED_SIZE)

    @classmethod
    def uploaded(cls, value: Value, payload: memoryview) -> Self:
        """Copy a caller's tensor. It moves to an accelerator when a model first reads it there."""
        if not isinstance(value, Tensor):
            raise InvalidArgument("a session keeps only tensors")
        check_limits(value)
        raw = small_types.as_raw(value) if value.dtype in dtypes.SMALL else value
        return cls(value.dtype, codec.view(raw, payload).copy())

    def move(self, value: OrtValue) -> None:
        self.device, self.value = value.device_name(), value

    def array(self) -> NDArray[Any]:
        if not isinstance(self.value, OrtValue):
            return self.value
        with exclusion.using(self.device):
            return self.value.numpy()  # type: ignore[no-any-return]

    def on_host(self) -> Any:
        """The value for a run that does not use IOBinding."""
        array = self.array()
        return small_types.to_ort(array, self.code) if self.code in dtypes.SMALL else array

    def encode(self, payload: codec.Payload) -> Value:
        tensor = codec.encode(self.array(), payload)
        assert isinstance(tensor, Tensor)
        tensor.dtype = self.code
        return tensor


def can_bind(description: Description) -> bool:
    """Strings, containers and the small types cannot be bound, and take the ordinary way."""
    return all(spec.type in _PLAIN for spec in (*description.inputs, *description.outputs))


def run_unbound(ort_session: onnxruntime.InferenceSession, device: str, *arguments: Any) -> Any:
    with exclusion.using(device):
        return ort_session.run(*arguments)


class _Buffers:
    """The device buffers of one run at a time.

    We make each copy to the device, and wait for it. One that a binding makes is sure to be done
    only after `synchronize_inputs`, which waits for every run on the device, and holds the GIL.
    """

    def __init__(self, ort_session: onnxruntime.InferenceSession, device: str) -> None:
        self._ort_session, self._device = ort_session, device
        self._copies = transfers.for_device(device)
        self._binding = ort_session.io_binding()
        self._inputs: dict[str, tuple[tuple[int, ...], OrtValue]] = {}
        self._input_names: list[str] = []
        self._outputs_are_fixed = False
        places = zip(ort_session.get_inputs(), ort_session.get_input_memory_infos(), strict=True)
        self._placed: dict[str, bool] = {each.name: at.name != _HOST for each, at in places}
        """Whether the device reads an input. onnxruntime does not say so of one with a default."""

    def is_on_device(self, name: str) -> bool:
        """Other inputs go to nodes on the CPU, as shapes do."""
        return self._placed.get(name, False)

    def run(
        self,
        outputs: list[ValueSpec],
        feed: dict[str, NDArray[Any]],
        options: onnxruntime.RunOptions,
        *,
        fixed: bool = False,
    ) -> list[Any]:
        """With `fixed`, the outputs keep their addresses too, as a captured graph needs."""
        binding = self._binding
        if sorted(feed) != self._input_names:  # One with a default may have been left out.
            binding.clear_binding_inputs()
            self._inputs, self._input_names = {}, sorted(feed)
        for name, array in feed.items():
            if self.is_on_device(name) and array.size:
                self._upload(name, array)
            else:
                self._inputs.pop(name, None)
                # bind_cpu_input refuses an input that has a default.
                binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        if not self._outputs_are_fixed:
            self._bind_outputs(outputs, fixed)
        self._run_bound(binding, feed, options)
        values = self._copies.download(binding, [np.dtype(spec.type) for spec in outputs])
        if not fixed:
            binding.clear_binding_outputs()
        return values

    def run_keeping(
        self,
        names: list[str],
        feed: dict[str, NDArray[Any] | StoredTensor],
        options: onnxruntime.RunOptions,
        keep: set[str],
    ) -> list[Any]:
        """Run a session's step, on a fresh binding so that no tensor stays bound afterwards."""
        binding = self._ort_session.io_binding()
        for name, value in feed.items():
            binding.bind_ortvalue_input(name, self._place(name, value))
        for name in names:
            binding.bind_output(name, self._device if name in keep else "cpu", 0)
        self._run_bound(binding, feed, options)
        # Indexing gives values that outlive the binding, and `get_outputs` mere references into it.
        bound = binding.get_outputs_as_ortvaluevector()
        values = [OrtValue(bound[index]) for index in range(len(names))]
        return [value.numpy() if value.device_name() == "cpu" else value for value in values]

    def _run_bound(
        self, binding: onnxruntime.IOBinding, feed: dict[str, Any], options: onnxruntime.RunOptions
    ) -> None:
        if not feed.keys() <= self._placed.keys():  # The binding may have copied one.
            binding.synchronize_inputs()
        self._ort_session.run_with_iobinding(binding, options)

    def _place(self, name: str, given: NDArray[Any] | StoredTensor) -> OrtValue:
        value = given.value if isinstance(given, StoredTensor) else given
        if isinstance(value, OrtValue):
            return value
        if not (self.is_on_device(name) and value.size):
            return OrtValue.ortvalue_from_numpy(value)
        self._copies.upload(value, buffer := self._allocate(value.shape, value.dtype))
        if isinstance(given, StoredTensor):
            # Rewrapped, because only this model could bind the OrtValue that it allocated.
            given.move(OrtValue(buffer._get_c_value()))
        return buffer

    def _upload(self, name: str, array: NDArray[Any]) -> None:
        shape, buffer = self._inputs.get(name, (None, None))
        if buffer is None or shape != array.shape:
            buffer = self._allocate(array.shape, array.dtype)
            self._inputs[name] = array.shape, buffer
            self._binding.bind_ortvalue_input(name, buffer)
        self._copies.upload(array, buffer)

    def _bind_outputs(self, outputs: list[ValueSpec], fixed: bool) -> None:
        for spec in outputs:
            if fixed:
                buffer = self._allocate(spec.shape, np.dtype(spec.type))
                self._binding.bind_ortvalue_output(spec.name, buffer)
            else:  # Its shape may depend on the data, so the model's arena reuses the memory.
                self._binding.bind_output(spec.name, self._device, 0)
        self._outputs_are_fixed = fixed

    def _allocate(self, shape: Any, dtype: np.dtype[Any]) -> OrtValue:
        return loading.allocate(self._ort_session, shape, dtype, self._device)


class BoundRunner:
    """Runs a model through IOBinding, with a set of buffers for each concurrent run."""

    def __init__(
        self, ort_session: onnxruntime.InferenceSession, device: str, description: Description
    ) -> None:
        self._ort_session, self._device = ort_session, device
        self._outputs = {spec.name: spec for spec in description.outputs}
        self._idle: deque[_Buffers] = deque()

    def run(
        self,
        names: list[str],
        feed: dict[str, Any],
        options: onnxruntime.RunOptions,
        keep: set[str] | None = None,
    ) -> list[Any]:
        with exclusion.using(self._device):
            try:
                return self._run(names, feed, options, keep)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # Which frees the buffers, here.
                raise

    def free_buffers(self) -> None:
        with exclusion.using(self._device):
            self._idle.clear()

    def _run(
        self,
        names: list[str],
        feed: dict[str, Any],
        options: onnxruntime.RunOptions,
        keep: set[str] | None,
    ) -> list[Any]:
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = _Buffers(self._ort_session, self._device)
        if keep is None:
            values = buffers.run([self._outputs[name] for name in names], feed, options)
        else:
            values = buffers.run_keeping(names, feed, options, keep)
        # After a failure they are dropped too, whatever state they are in.
        if keep is not None or sum(array.nbytes for array in feed.values()) <= _REUSED_SIZE:
            self._idle.append(buffers)
        return values


class GraphRunner(exclusion.DeviceObject):
    """Replays a CUDA graph, which is tied to its buffers and to the thread that captured it."""

    def __init__(
        self, ort_session: onnxruntime.InferenceSession, device: str, description: Description
    ) -> None:
        from concurrent.futures import ThreadPoolExecutor  # Only a CUDA graph needs it.

        self.device = device
        self._buffers, self._outputs = _Buffers(ort_session, device), list(description.outputs)
        self._thread = ThreadPoolExecutor(1, "graph")  # It ends when this object goes.
        self._thread_id = self._thread.submit(threading.get_ident).result()
        self._access = exclusion.capturing  # Until a run succeeds.
        self._graph_ids = itertools.count()
        self._options = self._new_options()
        for spec in description.inputs:
            if not self._buffers.is_on_device(spec.name):
                raise LoadFailed(
                    f"a CUDA graph would keep the first value of input {spec.name!r} for good, "
                    "because no node reads it on the device"
                )

    def run(
        self, names: list[str], feed: dict[str, Any], options: onnxruntime.RunOptions
    ) -> list[Any]:
        exclusion.lend(self._thread_id)
        results = self._thread.submit(self._run, feed).result()
        values = dict(zip((spec.name for spec in self._outputs), results, strict=True))
        return [values[name] for name in names]

    def _run(self, feed: dict[str, Any]) -> list[Any]:
        try:
            with self._access(self.device):
                values = self._buffers.run(self._outputs, feed, self._options, fixed=True)
        except Exception:
            if self._access is exclusion.capturing:
                self._options = self._new_options()
            raise
        self._access = exclusion.using
        return values

    def _new_options(self) -> onnxruntime.RunOptions:
        """onnxruntime keeps the graph of a run that was cut short, and would replay that part.

        So no caller's options can stop a run, and after a failure another graph is begun.
        """
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
        return options
