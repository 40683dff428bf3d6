"""Joining a run's kernels and copies to the operators that launched them."""

import ctypes
from bisect import bisect
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
"""A start and an end, in microseconds."""

_SAMPLED_LAUNCHES = 128
_COMPARED_DELAYS = 64
_LONGEST_NAME = 200


def profile_delay(
    operators: Sequence[Interval], launches: Sequence[Interval], most: float
) -> float:
    """How long after the start of a run its profile began, from 0 to `most`.

    A profile counts from a moment that onnxruntime does not tell, after the inputs were copied,
    and an error of ten microseconds would give a kernel to the next node. But operators launch
    all kernels. So this is the delay that puts the most launches wholly inside operators, and of
    several such, the one that leaves the fewest operators empty.
    """
    if not operators or not launches or most <= 0:
        return 0.0
    # Each operator comes before those inside it, and only the innermost ones launch.
    leaves = [outer for outer, after in pairwise(operators) if after[0] >= outer[1]]
    spans = np.array([*leaves, operators[-1]], float)
    spans[:, 1] += 2  # A profile rounds both the start and the duration down.
    calls = np.array(launches[:: -(-len(launches) // _SAMPLED_LAUNCHES)], float)
    lows, highs, owners = _fitting_delays(spans, calls, most)
    if not lows.size:
        return 0.0
    # The most ranges overlap at the start of one, and until the next end.
    starts, ends = np.sort(lows), np.sort(highs)
    ended = np.searchsorted(ends, starts)
    inside = np.searchsorted(starts, starts, "right") - ended
    best = np.flatnonzero(inside == inside.max())[:_COMPARED_DELAYS]

    def merit(candidate: Interval) -> tuple[int, float]:
        low, high = candidate
        return np.unique(owners[(lows <= low) & (low <= highs)]).size, high - low

    low, high = max(zip(starts[best], ends[ended[best]], strict=True), key=merit)
    return float(low + high) / 2


def _fitting_delays(
    spans: NDArray[np.float64], calls: NDArray[np.float64], most: float
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.intp]]:
    """Each range of delays that puts a launch inside an operator, with the operator's index."""
    lows, highs, owners = [], [], []
    for start, end in calls:
        low, high = np.maximum(end - spans[:, 1], 0), np.minimum(start - spans[:, 0], most)
        owners.append(fits := np.flatnonzero(low <= high))
        lows.append(low[fits])
        highs.append(high[fits])
    return np.concatenate(lows), np.concatenate(highs), np.concatenate(owners)


class OperatorIndex:
    """Finds the innermost operator at a moment. Each must come before those inside it."""

    def __init__(self, operators: Sequence[Interval]) -> None:
        self._operators = operators
        self._starts = [start for start, _ in operators]
        self._parents: list[int] = []
        for index, start in enumerate(self._starts):
            self._parents.append(self._enclosing(index - 1, start))

    def at(self, moment: float) -> int | None:
        index = self._enclosing(bisect(self._starts, moment) - 1, moment)
        return None if index < 0 else index

    def _enclosing(self, index: int, moment: float) -> int:
        while index >= 0 and self._operators[index][1] <= moment:
            index = self._parents[index]
        return index


@lru_cache(maxsize=1 << 12)
def kernel_name(symbol: str) -> str:
    """A kernel's name as C++ spells it, cut short if its templates make it very long."""
    name = symbol
    if symbol.startswith("_Z") and (library := _cxx_library()):
        demangle = library["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if text := demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int())):
            name = ctypes.string_at(text).decode(errors="replace").removeprefix("void ")
            ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name[:_LONGEST_NAME]


@cache
def _cxx_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
