"""Telling a changed output from one that was only rounded otherwise."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime.loading import provider_options

_ROUNDING = {2: 4e-3, 4: 2e-5, 8: 1e-11}
"""By the bytes in a float, as a share of the tensor's largest value."""
_TF32 = _ROUNDING[2]
"""TF32 multiplies with the ten bits that a float16 has."""
_BFLOAT16 = 8 * _TF32
_HUGE, _APART = 9000, 30


def first_difference(
    recipe: Recipe, names: Sequence[str], expected: Sequence[Any], found: Sequence[Any]
) -> str:
    for name, ours, theirs in zip(names, expected, found, strict=True):
        if how := _difference(_device_rounding(recipe), ours, theirs):
            return f"output {name!r} {how}"
    return ""


def _device_rounding(recipe: Recipe) -> float:
    """How coarsely the device computes what a model declares as float32, if not in float32."""
    options = {key: value.lower() for key, value in provider_options(recipe).items()}
    if options.get("trt_bf16_enable") in ("1", "true"):
        return _BFLOAT16
    is_exact = recipe.provider.name == "cuda" and options.get("use_tf32") in ("0", "false")
    return _TF32 if recipe.provider.device == "cuda" and not is_exact else 0.0


def _difference(rounding: float, expected: Any, found: Any) -> str:
    if isinstance(expected, dict) and expected.keys() == found.keys():
        expected, found = (
            np.array([each[k] for k in expected], np.float32) for each in (expected, found)
        )
    if isinstance(expected, list) and len(expected) == len(found):
        return next(filter(None, map(partial(_difference, rounding), expected, found)), "")
    if not isinstance(expected, np.ndarray):
        return "" if expected is found else "changes"
    if expected.shape != found.shape:
        return "changes its shape"
    if expected.dtype.kind != "f":
        return "" if np.array_equal(expected, found) else "changes"
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
        return "changes"
    values = expected[finite].astype(float)
    gaps = np.abs(values - found[finite])
    share = max(_ROUNDING[expected.itemsize], rounding if expected.itemsize <= 4 else 0)
    is_close = (gaps <= share * _scales(np.abs(values))).all()
    return "" if is_close else f"changes by {gaps.max():.2g}"


def _scales(sizes: NDArray[Any]) -> Any:
    """The largest value, but for a mask's constant such as -1e9, which would hide any change."""
    is_huge = sizes > _HUGE
    usual = sizes[~is_huge].max(initial=0)
    if sizes[is_huge].min(initial=np.inf) > _APART * usual > 0:
        return np.maximum(sizes, usual)
    return sizes.max(initial=0)
