"""Resolving a change of 1% on a machine whose speed wanders by far more.

Daemons take very short turns, so that each is timed against a reference in the same few
milliseconds. Two processes can differ for good, by where their memory lies, so what counts is how
that ratio moves from one period to another.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from scorecard import Outcome

# Together they share no factor with 100, so that sampled runs fall on every place in a turn alike.
UNTIMED_CALLS, TIMED_CALLS = 2, 5
BLOCK = 6
"""Rounds that are resampled together, since noise lasts. Three callers have six orders."""
RESAMPLES = 2000

Times = np.ndarray
"""Nanoseconds, by round, caller and call. Caller 0 is the reference."""
Ratio = Callable[[Times, int], float]


@dataclass(frozen=True)
class Change:
    """A fraction, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def within(self, least: float, most: float) -> Outcome:
        if least <= self.low and self.high <= most:
            return "met"
        return "missed" if self.high < least or most < self.low else "unresolved"

    def __str__(self) -> str:
        return f"{self.value:+.1%} ({self.low:+.1%} to {self.high:+.1%})"


def alternate(callers: Sequence[Callable[[], object]], blocks: int) -> Times:
    """Give each caller a turn in every round, going through all their orders."""
    times = np.zeros((blocks * BLOCK, len(callers), UNTIMED_CALLS + TIMED_CALLS))
    orders = itertools.cycle(itertools.permutations(range(len(callers))))
    for turns in times:
        for caller in next(orders):
            for call in range(UNTIMED_CALLS + TIMED_CALLS):
                start = time.perf_counter_ns()
                callers[caller]()
                turns[caller, call] = time.perf_counter_ns() - start
    return times[:, :, UNTIMED_CALLS:]


def latency(times: Times, caller: int) -> float:
    """A typical call's time, as a multiple of the reference's."""
    turns = np.median(times, axis=2)
    return float(np.median(turns[:, caller] / turns[:, 0]))


def throughput(times: Times, caller: int) -> float:
    """Calls a second, as a multiple of the reference's. Unlike a median, it feels a rare cost."""
    return float(times[:, 0].sum() / times[:, caller].sum())


def change(ratio: Ratio, caller: int, before: Times, after: Times) -> Change:
    """How a caller's ratio moved between two periods. The interval is a block bootstrap's."""
    random = np.random.default_rng(0)

    def resample(times: Times) -> Times:
        blocks = times.reshape(-1, BLOCK, *times.shape[1:])
        return random.choice(blocks, len(blocks)).reshape(times.shape)

    def moved(first: Times, second: Times) -> float:
        return ratio(second, caller) / ratio(first, caller) - 1

    resampled = [moved(resample(before), resample(after)) for _ in range(RESAMPLES)]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Change(moved(before, after), float(low), float(high))
