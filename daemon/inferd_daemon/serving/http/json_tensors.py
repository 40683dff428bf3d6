"""Tensors as JSON arrays. They are read and written in slices, so that the GIL is soon let go."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from inferd.errors import InvalidArgument
from inferd.wire import codec, dtypes
from inferd.wire.frames import Tensor
from inferd_daemon.repository.config import TYPES
from inferd_daemon.serving.http.front import check_items

_SLICE = 64 << 10
_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.uint64}
_DECODERS = {
    kind: msgspec.json.Decoder(items).decode
    for kind, items in {"b": list[bool], "i": list[int], "u": list[int], "f": list[float]}.items()
}


def read(raw: msgspec.Raw, datatype: str, shape: Sequence[int]) -> Any:
    """The raw bytes for `data`, which may be flat or nested."""
    if datatype not in TYPES:
        raise InvalidArgument(f"{datatype!r:.40} is none of {', '.join(TYPES)}")
    if not (data := memoryview(raw)) or data[0] != ord("["):
        raise InvalidArgument("it needs an array as its data, or a binary_data_size")
    content: Any
    try:
        if datatype == "BYTES":
            check_items(data)
            items = np.array(msgspec.json.decode(data), object).ravel()
            content, count = codec.join_strings(items), items.size
        else:
            content, count = _numbers(data, dtypes.to_numpy(dtypes.CODES[TYPES[datatype][0]]))
    except (msgspec.MsgspecError, OverflowError, ValueError, RecursionError) as error:
        reason = str(error).partition(" - at ")[0]
        raise InvalidArgument(f"its data is not {datatype}: {reason}") from None
    if count != math.prod(shape):
        raise InvalidArgument(f"its data has {count:,} items, and the shape is {list(shape)}")
    return content


def write(chunks: Sequence[bytes], datatype: str, shape: Sequence[int]) -> Iterator[bytes]:
    """The items of a flat array, without its brackets. As in Triton, NaN is written bare."""
    code = dtypes.CODES[TYPES[datatype][0]]
    if code == dtypes.STRING:
        array = codec.view(Tensor(code, tuple(shape), b"".join(chunks)), memoryview(b""))
        arrays = [array.ravel()]
    else:
        arrays = [np.frombuffer(chunk, dtypes.to_numpy(code)) for chunk in chunks]
    comma, step = b"", _SLICE // 16
    for array in arrays:
        for start in range(0, array.size, step):
            items = array[start : start + step].tolist()
            text = msgspec.json.encode(items)
            if code != dtypes.STRING and b"null" in text:
                text = json.dumps(items).encode()
            yield comma + text[1:-1]
            comma = b","


def _numbers(data: memoryview, dtype: np.dtype[Any]) -> tuple[bytearray, int]:
    """The JSON is known to be well formed, so its brackets can be dropped."""
    content, rest, kind = bytearray(), b"", dtype.kind if dtype.kind in _WIDEST else "f"
    for start in range(0, len(data), _SLICE):
        text = rest + bytes(data[start : start + _SLICE]).translate(None, b"[] \t\r\n")
        is_last = start + _SLICE >= len(data)
        text, _, rest = (text, b"", b"") if is_last else text.rpartition(b",")
        if len(rest) > _SLICE:
            raise ValueError("an item is too long")
        if text.strip(b","):
            wide: Any = np.array(_DECODERS[kind](b"[%b]" % text), _WIDEST.get(kind, np.float64))
            with np.errstate(over="ignore"):
                narrow = wide.astype(dtype)
            if not (np.isfinite(narrow) if kind == "f" else narrow == wide).all():
                raise ValueError("a number is out of range")
            content += narrow.tobytes()
    return content, len(content) // dtype.itemsize
