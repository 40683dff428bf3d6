"""Self times, percentiles, and what a node's time means under each provider."""

from array import array
from collections.abc import Container, Iterable, Iterator
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from inferd.analysis.trace.format import Event

Integers: TypeAlias = NDArray[np.int64]

_POINTS = np.array([0, 0.1, 0.5, 0.9, 0.99, 1])

CPU = "CPUExecutionProvider"

_ASYNCHRONOUS = {"cuda", "tensorrt", "nvtensorrtrtx", "webgpu"}


class Stats(Struct, frozen=True):
    """A distribution of times. With no times, every figure is zero."""

    count: int = 0
    total_us: float = 0.0
    min_us: float = 0.0
    p10_us: float = 0.0
    p50_us: float = 0.0
    p90_us: float = 0.0
    p99_us: float = 0.0
    max_us: float = 0.0

    @property
    def mean_us(self) -> float:
        return self.total_us / self.count if self.count else 0.0


def percentiles(times_us: ArrayLike) -> Stats:
    """Between two times, a percentile is interpolated."""
    times = np.sort(np.asarray(times_us, dtype=float))
    if not times.size:
        return Stats()
    # np.percentile gives the same at five times the cost, which shows over thousands of nodes.
    points = np.interp(_POINTS * (times.size - 1), np.arange(times.size), times)
    return Stats(times.size, float(times.sum()), *points.round(2).tolist())


def self_times(events: Iterable[Event]) -> Iterator[tuple[Event, int]]:
    """Each operator, in the order given, with its duration less that of the operators inside it."""
    operators = [event for event in events if event.cat == "op"]
    spans = [(event.pid, event.tid, event.ts or 0, event.dur or 0) for event in operators]
    own = exclusive(np.array(spans, dtype=np.int64).reshape(-1, 4))
    return zip(operators, own.tolist(), strict=True)


def exclusive(spans: Integers) -> Integers:
    """The self time of each row of process, thread, start and duration."""
    pid, tid, start, duration = spans.T
    order = np.lexsort((-duration, start, tid, pid))
    track = np.cumsum((np.diff(pid[order], prepend=0) | np.diff(tid[order], prepend=0)) != 0)
    own = array("q", duration[order].tobytes())
    enclosing: list[tuple[int, int]] = []
    current = -1
    columns = track.data, start[order].data, (start + duration)[order].data
    for index, (on, begins, ends) in enumerate(zip(*columns, strict=True)):
        if on != current:
            current, enclosing = on, []
        while enclosing and enclosing[-1][1] <= begins:
            enclosing.pop()
        if enclosing:
            outer, outer_ends = enclosing[-1]
            ends = min(ends, outer_ends)
            own[outer] -= ends - begins
        enclosing.append((index, ends))
    unsorted: Integers = np.empty_like(duration)
    unsorted[order] = own
    return unsorted


def short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def only_launches(provider: str) -> bool:
    """Whether a node's time ends once its kernel is queued on the device."""
    return short_name(provider).lower() in _ASYNCHRONOUS


def is_fused(op_type: str, provider: str, in_graph: Container[str]) -> bool:
    """Whether an event is a whole subgraph: a provider makes up the type of such a node."""
    made_up = op_type not in in_graph and any(map(str.isdigit, op_type))
    return op_type == "EPContext" or (provider not in (CPU, "") and made_up)
