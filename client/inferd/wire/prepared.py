"""Prepared calls. Most calls repeat the last one's model, names, types and shapes.

A client offers such a call as a plan, under a small number. Once the engine has checked and accepted
it on a lane, a repeat on that lane is a *bare frame*: the number, and the bytes of the tensors.
So is the answer, while the outputs keep the types and shapes that they had at first.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from inferd.wire.dtypes import PLAIN_CODES
from inferd.wire.frames import BARE, Request, Tensor, Value

_ALIGNMENT = 16
_DTYPES = {code: dtype for dtype, code in PLAIN_CODES.items()}


class Layout:
    """Where each of some small tensors lies in a bare frame."""

    __slots__ = ("_fields", "_head", "_places", "size")

    def __init__(self, number: int, tensors: Mapping[str, Any], order: Iterable[str]) -> None:
        self._head = bytes([BARE, number]).ljust(_ALIGNMENT, b"\0")
        self._fields, places, self.size = [], {}, _ALIGNMENT
        for name, tensor in tensors.items():
            dtype, padding = _DTYPES[tensor.dtype], bytes(-len(tensor.data) % _ALIGNMENT)
            self._fields.append((name, tensor.shape, dtype, padding))
            places[name] = name, tensor.shape, dtype, self.size
            self.size += len(tensor.data) + len(padding)
        self._places = [places[name] for name in order]

    @classmethod
    def of(cls, number: int, values: Mapping[str, Value], order: Iterable[str] = ()) -> Self | None:
        """None unless all are small tensors of numpy's own types. `view` follows `order`."""
        is_plain = all(
            type(v) is Tensor and type(v.data) is bytes and v.dtype in _DTYPES and not v.untyped
            for v in values.values()
        )
        return cls(number, values, order or values) if is_plain else None

    def pack(self, arrays: Mapping[str, Any]) -> bytes | None:
        """The bare frame, or None if the arrays have other names, types or shapes."""
        if len(arrays) != len(self._fields):
            return None
        parts = [self._head]
        for name, shape, dtype, padding in self._fields:
            array = arrays.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            parts += array.tobytes(), padding
        return b"".join(parts)

    def view(self, frame: bytes) -> dict[str, Any]:
        """Read-only arrays over a frame of the right size."""
        arrays: dict[str, Any] = {}
        for name, shape, dtype, offset in self._places:
            arrays[name] = np.ndarray(shape, dtype, frame, offset)
        return arrays

    def copy(self, frame: bytes) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for name, shape, dtype, offset in self._places:
            arrays[name] = np.ndarray(shape, dtype, frame, offset).copy()
        return arrays


class Plan:
    """A request whose inputs may change in nothing but their values."""

    __slots__ = ("inputs", "number", "request")

    def __init__(self, number: int, request: Request, inputs: Layout) -> None:
        self.number, self.request, self.inputs = number, request, inputs

    def expand(self, frame: bytes) -> Request:
        """The whole request that a bare frame stands for."""
        inputs: dict[str, Value] = {
            name: Tensor(PLAIN_CODES[array.dtype], array.shape, array.tobytes())
            for name, array in self.inputs.view(frame).items()
        }
        # The order of the inputs is that of their bytes in later frames.
        return replace(self.request, inputs={name: inputs[name] for name in self.request.inputs})
