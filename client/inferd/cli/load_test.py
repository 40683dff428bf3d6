"""Calling a model from many threads at once, and timing each call."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
from msgspec import Struct

from inferd.errors import FailedPrecondition, Overloaded


class Result(Struct, frozen=True, kw_only=True):
    concurrency: int
    seconds: float
    calls: int
    refused: int
    """For overload. They count in no other figure."""
    throughput: float
    mean_us: float
    min_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


class _Tally:
    def __init__(self) -> None:
        self.times: list[float] = []
        self.refused = 0


def measure(callers: Sequence[Callable[[], object]], warmup: float, duration: float) -> Result:
    """Each caller sends its next call as it gets an answer. Calls that end in the period count."""
    for call in callers:  # Which loads the model and opens the lanes.
        call()
    start = time.perf_counter() + warmup
    stop, tallies = threading.Event(), [_Tally() for _ in callers]

    def repeat(call: Callable[[], object], tally: _Tally) -> None:
        while (before := time.perf_counter()) < start + duration and not stop.is_set():
            try:
                call()
            except Overloaded:
                tally.refused += before > start
            else:
                if start < (after := time.perf_counter()) <= start + duration:
                    tally.times.append(after - before)

    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            threads = [pool.submit(repeat, *pair) for pair in zip(callers, tallies, strict=True)]
            for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
                thread.result()
        finally:
            stop.set()
    return _summary(tallies, duration)


def _summary(tallies: list[_Tally], duration: float) -> Result:
    times = np.concatenate([tally.times for tally in tallies]) * 1e6
    if not times.size:
        raise FailedPrecondition("no call ended within the time; give a longer --duration")
    least, p50, p90, p99, most = np.percentile(times, [0, 50, 90, 99, 100]).round(1).tolist()
    return Result(
        concurrency=len(tallies),
        seconds=duration,
        calls=times.size,
        refused=sum(tally.refused for tally in tallies),
        throughput=round(times.size / duration, 2),
        mean_us=round(float(times.mean()), 1),
        min_us=least,
        p50_us=p50,
        p90_us=p90,
        p99_us=p99,
        max_us=most,
    )
