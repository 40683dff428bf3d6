"""Prepared calls. Most calls repeat the last one's model, names, types and shapes.

A client offers such a call as a plan, under a small number. Once the engine has checked it and
accepted it on a lane, a repeat on that lane is a *bare frame*: the number, and the tensors' bytes.
So is the answer, while the outputs keep the types and shapes that they had at first.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from inferd.wire.dtypes import PLAIN_CODES
from inferd.wire.frames import BARE, MAX_FRAME, Request, Tensor, Value
from inferd.wire.mailbox import NO_TOKEN, TOKEN

_ALIGNMENT = 16
_DTYPES = {code: dtype for dtype, code in PLAIN_CODES.items()}


class Layout:
    """Where each of some small tensors lies in a bare frame."""

    __slots__ = ("_fields", "_head", "_places", "names", "size")

    def __init__(self, number: int, tensors: Mapping[str, Any], order: Iterable[str]) -> None:
        self._head = bytes([BARE, number]).ljust(TOKEN.start, b"\0")
        self.names, self.size = [*tensors], _ALIGNMENT
        self._fields: list[tuple[int, tuple[int, ...], np.dtype[Any], bytes]] = []
        places = {}
        for name, tensor in tensors.items():
            dtype, padding = _DTYPES[tensor.dtype], bytes(-len(tensor.data) % _ALIGNMENT)
            self._fields.append((len(self._fields), tensor.shape, dtype, padding))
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
        layout = cls(number, values, order or values) if is_plain else None
        return layout if layout and layout.size <= MAX_FRAME else None

    def pack(self, arrays: list[Any], token: bytes = NO_TOKEN) -> bytes | None:
        """The bare frame for an array for each name. None if one has another type or shape."""
        frame = self._head + token
        for index, shape, dtype, padding in self._fields:
            array = arrays[index]
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            frame += array.tobytes() + padding
        return frame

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
        arrays = self.inputs.view(frame)
        inputs: dict[str, Value] = {
            name: Tensor(PLAIN_CODES[(array := arrays[name]).dtype], array.shape, array.tobytes())
            for name in self.inputs.names
        }
        return replace(self.request, inputs=inputs)
