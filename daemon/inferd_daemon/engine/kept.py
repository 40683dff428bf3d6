"""A tensor that stays in the engine between a session's calls."""

import math
from typing import Any, Self

from numpy.typing import NDArray
from onnxruntime import OrtValue

from inferd.errors import InvalidArgument
from inferd.wire import codec, dtypes
from inferd.wire.frames import Tensor, Value
from inferd_daemon.engine import exclusion, small_types

_LEAST_SIZE = 512
"""What even an empty one counts for, so that a limit on bytes bounds their number too."""
_STRING_OVERHEAD = 64


class Kept(exclusion.Owner):
    """Its elements never change. They are an array, or an `OrtValue` in an accelerator's memory."""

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
        self.size: int = max(size, _LEAST_SIZE)

    @classmethod
    def uploaded(cls, value: Value, payload: memoryview) -> Self:
        """It moves to an accelerator when a model first reads it there."""
        if not isinstance(value, Tensor):
            raise InvalidArgument("a session keeps only tensors")
        codec.check_limits(value)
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
        """As a run takes it that binds nothing."""
        array = self.array()
        return small_types.to_ort(array, self.code) if self.code in dtypes.SMALL else array

    def encode(self, payload: codec.Payload) -> Value:
        tensor = codec.encode(self.array(), payload)
        assert isinstance(tensor, Tensor)
        tensor.dtype = self.code
        return tensor
