"""Telling a change between two series of times from their noise.

Consecutive runs share a machine's mood, so they are not independent samples, and a test that took
them as such would find changes everywhere. Each series is cut into stretches of consecutive runs,
and the spread of a percentile among the stretches gives its error: the method of sectioning. The
two errors make Welch's interval, on logarithms, as noise multiplies a time rather than adds to it.
A busy machine can also stall every run of one capture, which `stalls` finds in the nodes' times.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

FEWEST_RUNS = 5
FALSE_ALARMS = 0.05
"""The chance that noise is taken for change anywhere in one table."""

_MOST_STRETCHES = 10
_RESOLUTION_US = 1.0

Verdict: TypeAlias = Literal["slower", "faster", "same", "unknown"]
"""`same` is within the noise; `unknown` has too few runs to tell."""


class Change(Struct, frozen=True):
    """A time per run, before and after. Its fractions are None for what took no time before."""

    name: str
    before_us: float
    after_us: float
    delta_us: float
    fraction: float | None
    """0.1 is 10% slower."""
    interval: tuple[float, float] | None
    """The least and the most that the fraction may be, given the noise."""
    verdict: Verdict


class Judge(Struct, frozen=True):
    """Compares the rows of one table."""

    rows: int
    """How many there are: each gets its part of `FALSE_ALARMS`, as Bonferroni has it."""
    drift: float
    """How far apart two captures of the same work may be. No single capture can show it."""
    least_us: float = 0.0
    """A smaller change is of no interest, however certain."""
    stalled: float = 0.0
    """How much more `stalls` finds after than before. Intervals reach to the change without it."""

    def compare(
        self, name: str, before: Sequence[float], after: Sequence[float], *, percentile: int = 50
    ) -> Change:
        old, new = (float(np.percentile(times, percentile)) for times in (before, after))
        fraction = new / old - 1 if old else None
        if min(len(before), len(after)) < runs_needed(percentile):
            return Change(name, old, new, new - old, fraction, None, "unknown")
        shift = _log(new) - _log(old)
        margin = self._margin(_error(before, percentile), _error(after, percentile))
        low, high = shift - max(self.stalled, 0) - margin, shift - min(self.stalled, 0) + margin
        verdict: Verdict = "same"
        if abs(new - old) > max(self.least_us, 2 * _RESOLUTION_US):
            drift = math.log1p(self.drift)
            verdict = "slower" if low > drift else "faster" if high < -drift else "same"
        interval = (math.expm1(low), math.expm1(high)) if old else None
        return Change(name, old, new, new - old, fraction, interval, verdict)

    def _margin(self, *errors: tuple[float, int]) -> float:
        variance = sum(each for each, _ in errors)
        if variance < 1e-18:
            return 0.0
        freedom = variance**2 / sum(each**2 / (stretches - 1) for each, stretches in errors)
        return student(FALSE_ALARMS / self.rows, int(freedom + 1e-9)) * math.sqrt(variance)


def stalls(times: NDArray[np.float64]) -> float:
    """By how much a median run exceeds its nodes' medians, as a logarithm. A row is a node.

    More work makes the same nodes slower in every run. Losing the CPU hits another each time.
    """
    whole, parts = np.median(times.sum(axis=0)), np.median(times, axis=1).sum()
    return max(_log(float(whole)) - _log(float(parts)), 0.0)


def runs_needed(percentile: int) -> int:
    """Each stretch must be long enough to have that percentile."""
    return FEWEST_RUNS * (1 if percentile == 50 else 100 // (100 - percentile))


@cache
def student(chance: float, freedom: int) -> float:
    """The value that Student's t exceeds, on either side, with that chance."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(math.pi / 2, 0, 20_001)
    beyond = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(chance * beyond[-1], beyond, angles[1:]))


def _error(times: Sequence[float], percentile: int) -> tuple[float, int]:
    """The variance of the logarithm of a percentile, and the number of stretches behind it."""
    count = min(len(times) * FEWEST_RUNS // runs_needed(percentile), _MOST_STRETCHES)
    series = np.asarray(times)
    whole = _log(float(np.percentile(series, percentile)))
    parts = (float(np.percentile(part, percentile)) for part in np.array_split(series, count))
    return sum((_log(part) - whole) ** 2 for part in parts) / (count - 1) / count, count


def _log(microseconds: float) -> float:
    return math.log(max(microseconds, _RESOLUTION_US / 2))
