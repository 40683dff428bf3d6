"""Telling a changed output from one that was only rounded otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_ROUNDING = {2: 4e-3, 4: 2e-5, 8: 1e-11}
"""By the bytes in a float, as a share of the tensor's largest value."""


def first_difference(names: Sequence[str], expected: Sequence[Any], found: Sequence[Any]) -> str:
    for name, ours, theirs in zip(names, expected, found, strict=True):
        if how := _difference(ours, theirs):
            return f"output {name!r} {how}"
    return ""


def _difference(expected: Any, found: Any) -> str:
    if isinstance(expected, dict) and expected.keys() == found.keys():
        expected, found = (
            np.array([each[k] for k in expected], np.float32) for each in (expected, found)
        )
    if isinstance(expected, list) and len(expected) == len(found):
        return next(filter(None, map(_difference, expected, found)), "")
    if not isinstance(expected, np.ndarray):
        return "" if expected is found else "changes"
    if expected.shape != found.shape:
        return "changes its shape"
    if expected.dtype.kind != "f":
        return "" if np.array_equal(expected, found) else "changes"
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
        return "changes"
    gap = np.abs(expected[finite].astype(float) - found[finite]).max(initial=0)
    allowed = _ROUNDING[expected.itemsize] * np.abs(expected[finite]).max(initial=0)
    return "" if gap <= allowed else f"changes by {gap:.2g}"
