"""Counts of calls, in memory that the daemon owns and an engine writes.

So they reach the daemon with no message for each call, and outlive the engine.
"""

import math
import mmap
import os
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from inferd.errors import ResourceExhausted

BUCKETS_PER_DOUBLING = 16
_BUCKETS = 32 * BUCKETS_PER_DOUBLING - 3  # From a microsecond to an hour, and a row is one page.
_CALLS, _ERRORS, _LAST_USE, _HISTOGRAM = range(4)
_ROW = _HISTOGRAM + _BUCKETS
_ROWS = 1 << 18  # The file is sparse.


class Counts(NamedTuple):
    calls: int
    errors: int
    last_use_ns: int
    """On the monotonic clock; zero if there was no call."""


class Row:
    """One version's counts. Its writer holds a lock."""

    __slots__ = ("_cells",)

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    def count(self, arrival_ns: int, now_ns: int, failed: bool) -> None:
        cells = self._cells
        cells[_CALLS] += 1
        cells[_LAST_USE] = now_ns
        if failed:
            cells[_ERRORS] += 1
        else:
            bucket = int(math.log2((now_ns - arrival_ns) / 1000 + 1) * BUCKETS_PER_DOUBLING)
            cells[_HISTOGRAM + bucket if bucket < _BUCKETS else -1] += 1

    def read(self) -> Counts:
        return Counts(*self._cells[:_HISTOGRAM])

    def histogram(self) -> NDArray[np.int64]:
        """How many calls succeeded in each range of latency. See `microseconds`."""
        return np.array(self._cells[_HISTOGRAM:], np.int64)

    def clear(self) -> None:
        np.asarray(self._cells)[:] = 0


def microseconds(bucket: int) -> float:
    """The middle of a bucket's range of latency."""
    return math.pow(2, (bucket + 0.5) / BUCKETS_PER_DOUBLING) - 1


class Counters:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("q")
        self._free: list[int] = []
        self._used = 0

    @classmethod
    def create(cls) -> Self:
        fd = os.memfd_create("inferd-counters", os.MFD_CLOEXEC)
        os.ftruncate(fd, _ROWS * _ROW * 8)
        return cls(fd)

    def row(self, index: int) -> Row:
        return Row(self._cells[index * _ROW : (index + 1) * _ROW])

    def allocate(self) -> int:
        if self._free:
            self.row(index := self._free.pop()).clear()
            return index
        if self._used == _ROWS:
            raise ResourceExhausted(f"a daemon holds at most {_ROWS} versions; remove some models")
        self._used += 1
        return self._used - 1

    def free(self, index: int) -> None:
        self._free.append(index)
