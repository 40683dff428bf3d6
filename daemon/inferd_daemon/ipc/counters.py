"""Counts of calls, in memory that the daemon owns and an engine writes.

The counts therefore reach the daemon with no message for each call, and outlive the engine.
"""

import math
import mmap
import os
from enum import IntEnum
from typing import NamedTuple, Self

import xxhash

from inferd.analysis.history.record import BUCKETS_PER_DOUBLING
from inferd.errors import ResourceExhausted
from inferd.types import Histogram
from inferd_daemon.ipc.artifacts import Artifact

_BUCKETS = 32 * BUCKETS_PER_DOUBLING  # From a microsecond to an hour.
_DOUBLINGS = 64
_CALLS, _ERRORS, _LAST_USE, _LATENCY_NS, _QUEUE_NS, _RUN_NS, _BATCHED, _HISTOGRAM = range(8)
_QUEUES, _RUNS, _BATCHES = (_HISTOGRAM + _BUCKETS + n * _DOUBLINGS for n in range(3))
_ROW = 1024
_ROWS = 1 << 18  # The file is sparse.


class Counts(NamedTuple):
    calls: int
    errors: int
    last_use_ns: int
    """On the monotonic clock; zero if there was no call."""


class Row:
    """One version's counts. The caller of each counting method holds a lock."""

    __slots__ = ("_cells",)

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    @classmethod
    def scratch(cls) -> Self:
        """A row outside the shared memory, for calls that should not be counted."""
        return cls(memoryview(bytearray(_ROW * 8)).cast("q"))

    def count(self, arrival_ns: int, now_ns: int, failed: bool) -> None:
        cells = self._cells
        cells[_CALLS] += 1
        cells[_LAST_USE] = now_ns
        if failed:
            cells[_ERRORS] += 1
        else:
            cells[_LATENCY_NS] += now_ns - arrival_ns
            bucket = int(math.log2((now_ns - arrival_ns) / 1000 + 1) * BUCKETS_PER_DOUBLING)
            cells[_HISTOGRAM + bucket if bucket < _BUCKETS else _QUEUES - 1] += 1

    def count_slot(self, queue_ns: int, run_ns: int, batch_size: int) -> None:
        """Count a call that ran. Only the first call of a batch gives a `batch_size`."""
        cells = self._cells
        cells[_QUEUE_NS] += queue_ns
        cells[_QUEUES + (queue_ns // 1000).bit_length()] += 1
        cells[_RUN_NS] += run_ns
        cells[_RUNS + (run_ns // 1000).bit_length()] += 1
        if batch_size:
            cells[_BATCHED] += batch_size
            cells[_BATCHES + (batch_size - 1).bit_length()] += 1

    def histograms(self) -> dict[str, Histogram]:
        """The histograms of a `VersionUsage`, by field name."""
        cells = self._cells

        def histogram(start: int, count: int, step: float, unit: float, total: float) -> Histogram:
            used = self._nonzero(start, count)
            bounds = (unit * 2.0 ** (n * step + (step if step < 1 else 0)) for n in used)
            return Histogram(tuple(bounds), tuple(used.values()), total)

        fine = 1 / BUCKETS_PER_DOUBLING
        return {
            "latency": histogram(_HISTOGRAM, _BUCKETS, fine, 1e-6, cells[_LATENCY_NS] / 1e9),
            "queue": histogram(_QUEUES, _DOUBLINGS, 1, 1e-6, cells[_QUEUE_NS] / 1e9),
            "run": histogram(_RUNS, _DOUBLINGS, 1, 1e-6, cells[_RUN_NS] / 1e9),
            "batch_size": histogram(_BATCHES, _DOUBLINGS, 1, 1, cells[_BATCHED]),
        }

    def read(self) -> Counts:
        return Counts(*self._cells[:_LATENCY_NS])

    def latency_buckets(self) -> dict[int, int]:
        """How many calls succeeded in each range of latency."""
        return self._nonzero(_HISTOGRAM, _BUCKETS)

    def clear(self) -> None:
        self._cells.cast("B")[:] = bytes(self._cells.nbytes)

    def _nonzero(self, start: int, count: int) -> dict[int, int]:
        return {n: cell for n, cell in enumerate(self._cells[start : start + count]) if cell}


class SessionTotals:
    """How many sessions an engine has, and the bytes that they keep."""

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    def write(self, count: int, size: int) -> None:
        self._cells[0], self._cells[1] = count, size

    def read(self) -> tuple[int, int]:
        return self._cells[0], self._cells[1]


class Work(IntEnum):
    """What an engine can be doing with a model."""

    CALL, SUSPECT_CALL, STEP, LOAD, WARM_UP = range(5)


def tag_of(name: str, version: int, artifact: Artifact) -> int:
    """A number for one artifact of one version, to which a `Work` can be added."""
    return xxhash.xxh3_64_intdigest(f"{name} {version} {artifact.key}".encode()) >> 4 << 3


class WorkInProgress:
    """A cell for each run or load under way, so that the daemon can read them after a crash."""

    def __init__(self, cells: memoryview) -> None:
        self.cells = cells

    @classmethod
    def scratch(cls) -> Self:
        return cls(memoryview(bytearray(_ROW * 8)).cast("q"))

    def take(self) -> list[tuple[int, Work]]:
        """Read the tags and the kinds of work, and clear them for the next engine."""
        found = [(cell & ~7, Work(cell & 7)) for cell in self.cells if cell]
        self.cells.cast("B")[:] = bytes(self.cells.nbytes)
        return found


class Counters:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("q")
        self._free: list[int] = []
        self._used = 0
        self._by_device: dict[str, int] = {}

    @classmethod
    def create(cls) -> Self:
        fd = os.memfd_create("inferd-counters", os.MFD_CLOEXEC)
        os.ftruncate(fd, _ROWS * _ROW * 8)
        return cls(fd)

    def row(self, index: int) -> Row:
        return Row(self._cells[index * _ROW : (index + 1) * _ROW])

    def sessions(self, index: int) -> SessionTotals:
        return SessionTotals(self._cells[index * _ROW :])

    def work(self, index: int) -> WorkInProgress:
        """It shares its row with the engine's `sessions`."""
        return WorkInProgress(self._cells[index * _ROW + 2 : (index + 1) * _ROW])

    def index_for(self, device: str) -> int:
        """The index of the row in which a device's engine notes its sessions and its work."""
        if device not in self._by_device:
            self._by_device[device] = self.allocate()
        return self._by_device[device]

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
