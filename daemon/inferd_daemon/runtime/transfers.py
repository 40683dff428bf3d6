"""Copying tensors between the host and an accelerator.

onnxruntime's own copies hold the GIL, and on CUDA share one stream. That is quickest for a small
tensor, but a large one would stall every other call. So the CUDA driver copies those, on a stream
of their own. Memory that we choose, for a batch or an output, is pinned, which saves the driver a
copy. A lone call's input is not moved to pinned memory first, since the driver does just that.
"""

import ctypes
import math
import threading
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import IOBinding, OrtValue

from inferd_daemon.devices import cuda
from inferd_daemon.runtime import exclusion

_LARGE = 256 << 10
_MAX_PINNED = 256 << 20
"""Pinned memory cannot be swapped out. Past this much, tensors take ordinary memory."""


class Transfers:
    """Each method returns when its copy is done."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def upload(self, array: NDArray[Any], buffer: OrtValue) -> None:
        buffer.update_inplace(array)

    def download(self, binding: IOBinding, dtypes: list[np.dtype[Any]]) -> list[Any]:
        return list(binding.copy_outputs_to_cpu())


class _CudaTransfers(Transfers):
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < _LARGE:
            return np.empty(shape, dtype)
        with exclusion.using("cuda"):
            return np.ndarray(shape, dtype, pinned_memory.take(size))

    def upload(self, array: NDArray[Any], buffer: OrtValue) -> None:
        if array.nbytes < _LARGE or not array.flags.c_contiguous:
            super().upload(array, buffer)
        else:
            cuda.context().copy([(buffer.data_ptr(), array.ctypes.data, array.nbytes)])

    def download(self, binding: IOBinding, dtypes: list[np.dtype[Any]]) -> list[Any]:
        bound = binding.get_outputs_as_ortvaluevector()
        values = [bound[index] for index in range(len(dtypes))]
        if sum(value.tensor_size_in_bytes() for value in values) < _LARGE:
            return super().download(binding, dtypes)
        arrays = [self.empty(v.shape(), dtype) for v, dtype in zip(values, dtypes, strict=True)]
        cuda.context().copy(
            (array.ctypes.data, value.data_ptr(), array.nbytes)
            for array, value in zip(arrays, values, strict=True)
            if array.size
        )
        return arrays


def for_device(device: str) -> Transfers:
    return _CudaTransfers() if device == "cuda" else Transfers()


class PinnedMemory:
    """Blocks of page-locked memory, which are reused because each takes milliseconds to make."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unused: dict[int, deque[int]] = defaultdict(deque)
        """Addresses by size. Finalizers add to these, on any thread and with no lock."""
        self._total = 0

    def take(self, needed: int) -> Any:
        """A buffer that returns when its last array goes, or None if there is no room for one."""
        size = 1 << (needed - 1).bit_length()
        with self._lock:
            if unused := self._unused[size]:
                address = unused.pop()
            elif self._total + size > _MAX_PINNED:
                return None
            elif new := cuda.context().allocate_pinned(size):
                address, self._total = new, self._total + size
            else:
                return None
        buffer = (ctypes.c_byte * size).from_address(address)
        weakref.finalize(buffer, unused.append, address)
        return buffer

    def free_unused(self) -> None:
        with self._lock:
            for size, unused in self._unused.items():
                while unused:
                    self._total -= size
                    cuda.context().free_pinned(unused.pop())


pinned_memory = PinnedMemory()
