"""Element types: ONNX's numbers for them, their names, and their numpy dtypes."""

from functools import cache
from typing import Any

import numpy as np

from inferd.errors import InvalidArgument

STRING = 8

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
        import ml_dtypes  # Slow to import, and most programs never need it.

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, NAMES[code]))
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
