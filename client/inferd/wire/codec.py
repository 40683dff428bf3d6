"""Python values to frames and a payload, and back."""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import dtypes
from inferd.wire.dtypes import EXACT_IN_FLOAT64
from inferd.wire.frames import Map, Sequence, Span, Tensor, TensorRef, Value
from inferd.wire.sizes import ALIGNMENT, CHUNK_SIZE, MAX_DEPTH, align

_INLINE_TENSOR = 4096
_INLINE_TOTAL = 32768
_LENGTH = struct.Struct("<I")


class Payload:
    """The large tensors of one call, with their places. Nothing is copied until it is written."""

    size = 0
    _inline_room = _INLINE_TOTAL
    _parts: Any = ()
    """Offsets and arrays. Most payloads have none, and should cost nothing to make."""

    def add(self, array: NDArray[Any]) -> bytes | Span:
        size = array.nbytes
        if size <= _INLINE_TENSOR and self._inline_room > 0:
            self._inline_room -= size
            return array.tobytes()
        offset = align(self.size)
        self._parts = self._parts or []
        self._parts.append((offset, array))
        self.size = offset + size
        return Span(offset, size)

    def detach(self) -> Self:
        """Copy the tensors, for a payload that is sent after their owner may have changed them."""
        self._parts = [(offset, array.copy()) for offset, array in self._parts]
        return self

    def write(self, buffer: memoryview) -> None:
        """Copy each tensor into its place, whatever its layout in memory."""
        end = 0
        for offset, array in self._parts:
            if end < offset:  # The buffer may have held another caller's data.
                buffer[end:offset] = bytes(offset - end)
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array
            end = offset + array.nbytes

    def chunks(self) -> Iterator[bytes]:
        """The bytes that `write` would give, in pieces of about `CHUNK_SIZE`."""
        pending, position = bytearray(), 0
        for offset, array in self._parts:
            pending += bytes(offset - position)
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            for start in range(0, len(data), CHUNK_SIZE):
                pending += data[start : start + CHUNK_SIZE]
                if len(pending) >= CHUNK_SIZE:
                    yield bytes(pending)
                    pending.clear()
            position = offset + len(data)
        if pending:
            yield bytes(pending)


def encode(value: object, payload: Payload, depth: int = 0) -> Value:
    """Describe a value, leaving its large tensors to the payload."""
    if type(value) is np.ndarray:
        if code := dtypes.PLAIN_CODES.get(value.dtype):
            return Tensor(code, value.shape, payload.add(value))
        return _encode_array(value, payload)
    if value is None or type(value) is TensorRef:
        return value
    if isinstance(value, Mapping):
        keys, values = _literal(list(value)), _literal(list(value.values()))
        if keys is None or values is None or keys.ndim != 1 or values.ndim != 1:
            raise InvalidArgument("a map's keys, and its values, must be all numbers or all text")
        return Map(_encode_array(keys, payload, True), _encode_array(values, payload, True))
    # `np.ma` is imported on first use, so it is named only for an array that has a mask.
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.is_masked(value):
        raise InvalidArgument("a masked array's mask would be lost; fill it first")
    if hasattr(value, "__array__"):
        try:
            return _encode_array(np.asarray(value), payload)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"numpy cannot read it: {error}") from error
    if (literal := _literal(value)) is not None:
        return _encode_array(literal, payload, True)
    if not isinstance(value, list | tuple):
        raise InvalidArgument(
            f"{value!r:.40} is neither a numpy array nor a list, dict, string or 64-bit number"
        )
    if depth == MAX_DEPTH:
        raise InvalidArgument(f"lists are nested more than {MAX_DEPTH} deep")
    return Sequence([encode(item, payload, depth + 1) for item in value])


def _literal(value: object) -> NDArray[Any] | None:
    """The array that a number, a string or a rectangular list of one of them spells, if any."""
    leaves = [value]
    shape: list[int] = []
    while (kinds := set(map(type, leaves))) and all(issubclass(k, list | tuple) for k in kinds):
        rows: list[Any] = leaves
        if len(set(map(len, rows))) > 1 or len(shape) == MAX_DEPTH:
            return None
        shape.append(len(rows[0]))
        leaves = [leaf for row in rows for leaf in row]
    if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
        return np.array(leaves, dtype=object).reshape(shape)
    if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return None
    array = np.array(leaves)
    if array.dtype == object:
        return None
    if array.dtype.kind == "f" and any(issubclass(kind, int | np.integer) for kind in kinds):
        # numpy made floats of integers, beside a float or in a mix of int64 and uint64.
        large = np.flatnonzero(np.abs(array, dtype=np.float64) >= EXACT_IN_FLOAT64)
        if kinds == {int} and array.min() >= 0:
            array = np.array(leaves, dtype=np.uint64)
        elif any(isinstance(leaves[index], int | np.integer) for index in large):
            return None
    return array.reshape(shape)


def _encode_array(array: NDArray[Any], payload: Payload, untyped: bool = False) -> Tensor:
    dtype = array.dtype
    code = dtypes.from_numpy(dtype)
    if code == dtypes.STRING:
        return Tensor(code, array.shape, payload.add(join_strings(array)), untyped)
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    return Tensor(code, array.shape, payload.add(array), untyped)


def join_strings(array: NDArray[Any]) -> NDArray[np.uint8]:
    joined = bytearray()
    for item in array.ravel().tolist():
        if not isinstance(item, str | bytes):
            raise InvalidArgument(f"an object array must hold only strings, not {item!r:.40}")
        try:
            data = item.encode() if isinstance(item, str) else item
        except UnicodeError:
            raise InvalidArgument(f"{item!r:.40} cannot be written as UTF-8") from None
        joined += _LENGTH.pack(len(data))
        joined += data
    return np.frombuffer(joined, np.uint8)


def decode(value: Value, payload: memoryview) -> Any:
    """The Python value that a frame describes. Its arrays own their memory."""
    if isinstance(value, Tensor):
        return view(value, payload).copy()
    if isinstance(value, Sequence):
        return [decode(item, payload) for item in value.items]
    if isinstance(value, Map):
        keys, values = view(value.keys, payload), view(value.values, payload)
        return dict(zip(keys.tolist(), values.tolist(), strict=True))
    return value


def decode_all(values: dict[str, Value], payload: memoryview) -> dict[str, Any]:
    decoded = {}
    for name, value in values.items():  # Quicker than a comprehension, before Python 3.12.
        if type(value) is Tensor:
            decoded[name] = view(value, payload).copy()
        else:
            decoded[name] = decode(value, payload)
    return decoded


def pack(values: dict[str, Value], payload: memoryview) -> bytes:
    """Values with their payload, as bytes that stand alone."""
    return msgpack.encode((values, payload))


def unpack(data: bytes) -> dict[str, Any]:
    """The Python values that `pack` was given. Those that came with no type are lists again."""
    values, payload = msgpack.decode(data, type=tuple[dict[str, Value], bytes])
    return {name: _as_sent(value, memoryview(payload)) for name, value in values.items()}


def _as_sent(value: Value, payload: memoryview) -> Any:
    if isinstance(value, Sequence):
        return [_as_sent(item, payload) for item in value.items]
    decoded = decode(value, payload)
    return decoded.tolist() if isinstance(value, Tensor) and value.untyped else decoded


def view(tensor: Tensor, payload: memoryview) -> NDArray[Any]:
    """A tensor as an array over the bytes that it came in. No offset, size or shape is trusted."""
    data: bytes | memoryview
    if isinstance(tensor.data, bytes):
        data = tensor.data
    else:
        offset, end = tensor.data.offset, tensor.data.offset + tensor.data.size
        if end > len(payload):
            raise InvalidArgument(
                f"bytes {offset} to {end} lie outside a payload of {len(payload)}"
            )
        data = bytes(payload[offset:end]) if offset % ALIGNMENT else payload[offset:end]
    try:
        if tensor.dtype == dtypes.STRING:
            return _split_strings(bytes(data), tensor.shape)
        array: NDArray[Any] = np.ndarray(tensor.shape, dtypes.to_numpy(tensor.dtype), data)
        if array.nbytes == len(data):
            return array
    except UnicodeError:
        raise InvalidArgument("a string is not valid UTF-8") from None
    except (TypeError, ValueError, OverflowError, struct.error):
        pass
    raise InvalidArgument(
        f"{len(data)} bytes are not a {dtypes.NAMES[tensor.dtype]} tensor "
        f"of shape {list(tensor.shape)}"
    )


def _split_strings(data: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
    strings, position = [], 0
    for _ in range(math.prod(shape)):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(data, position)[0]
        strings.append(data[start:position].decode())
    if position != len(data):
        raise ValueError
    return np.array(strings, dtype=object).reshape(shape)
