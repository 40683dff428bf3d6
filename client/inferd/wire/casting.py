"""Conversion of numbers that came with no type of their own, as in a Python list or a CSV file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import dtypes

EXACT_IN_FLOAT64 = 2**53


def cast(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert to the type called `name`, or raise, naming the first value that would be lost.

    A float may be rounded to the nearest value of a narrower float type, since no literal such as
    0.1 is exact in any of them. Nothing else may change: no fraction is cut, no integer is rounded
    or wrapped, nothing overflows, and text and numbers are never exchanged.
    """
    target = dtypes.named(name)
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
