"""Element types: their numbers in ONNX, their names, their numpy dtypes, and lossless casts."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.forks import late_import

STRING = 8
EXACT_IN_FLOAT64 = 2**53

NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    STRING: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}
CODES = {name: code for code, name in NAMES.items()}

SMALL = frozenset(code for code in NAMES if code >= CODES["bfloat16"])
"""The types that numpy lacks and ml_dtypes supplies."""

PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
"""The types that ONNX packs several to a byte, where numpy gives each element a byte."""

PLAIN_CODES = {
    np.dtype(name): code for code, name in NAMES.items() if code not in SMALL and code != STRING
}
"""Those whose bytes travel as they are."""


@cache
def to_numpy(code: int) -> np.dtype[Any]:
    """The dtype for one of ONNX's type numbers. Strings are objects."""
    if code not in NAMES:
        raise InvalidArgument(f"{code} is not the number of a tensor type that onnxruntime has")
    if code in SMALL:
        dtype: np.dtype[Any] = np.dtype(getattr(late_import("ml_dtypes"), NAMES[code]))
        return dtype
    return np.dtype(object if code == STRING else NAMES[code])


def named(name: str) -> np.dtype[Any]:
    """The dtype for a name such as `float32`, `bfloat16` or `string`."""
    return to_numpy(CODES[name])


@cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    """ONNX's type number for a dtype, of either byte order."""
    if dtype.kind in "OUST":
        return STRING
    if dtype.name not in CODES:
        raise InvalidArgument(f"onnxruntime has no tensors of {dtype}")
    return CODES[dtype.name]


def cast(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert to the type called `name`, or raise, naming the first value that would be lost.

    A float may be rounded to the nearest value of a narrower float type, since no literal such as
    0.1 is exact in any of them. Nothing else may change: no fraction is cut, no integer is rounded
    or wrapped, nothing overflows, and text and numbers are never exchanged.
    """
    target = named(name)
    if array.dtype == target:
        return array
    if not array.size:
        return np.empty(array.shape, target)
    if (array.dtype.kind in "OUST") != (name == "string"):
        raise InvalidArgument(f"{array.item(0)!r} is not {_article(name)}")
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if name == "string":
            return result
        if array.dtype.kind == "f" and "float" in name:
            # The smallest types have no infinity: they give NaN in its place, or saturate. No
            # rounding moves a number by more than a third.
            near = np.isclose(result.astype(np.float64), array, 1 / 3, 0.25, equal_nan=True)
            kept = near & (np.isfinite(result.astype(np.float64)) == np.isfinite(array))
        else:
            kept = (result.astype(array.dtype) == array) & (result.astype(np.float64) == array)
            if array.dtype.kind == "f":  # Past this, the float may be an integer already rounded.
                kept &= np.abs(array) < EXACT_IN_FLOAT64
    if not kept.all():
        raise InvalidArgument(f"{array.item(int(np.argmin(kept)))!r} is not {_article(name)}")
    return result


def _article(name: str) -> str:
    return f"an {name}" if name.startswith("int") else f"a {name}"
