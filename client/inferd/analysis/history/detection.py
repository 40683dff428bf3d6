"""Finding the stretches in which a model was slower than its own usual.

The usual is that of the calm steps before. A step is slow if its median or its p99 is well beyond
those steps' own scatter, or if its calls waited long for a load. One slow step is often the
machine's noise, so it takes several in a row, with more slow calls than chance would give.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from inferd.analysis.history.record import Calls, microseconds
from inferd.analysis.history.stretches import Stretch

FEWEST_CALM_STEPS = 4
_MOST_CALM_STEPS, _MOST_USUAL_STEPS = 720, 240
"""For the limits, and for the comparison of a slow stretch with the usual."""
_FEWEST_SLOW_STEPS = 3
_LEAST_FACTOR, _MOST_FACTOR = 1.75, 4.0
"""How many times the usual a step must take, if the usual is very steady or very noisy."""
_DEVIATIONS = 3 * 1.4826
"""Three standard deviations, in median absolute deviations."""
_LEAST_RISE_US = 50
_LONG_WAIT, _SHARE_OF_WAITS = 10, 0.1
"""Waits for a load count from so many usual p99s, and this share of the step's other time."""
_SURPRISE = 14
"""As a natural logarithm: chance gives as many slow calls once in a million times."""
_LONGEST_GAP_SECONDS = 300
_LONGEST_SECONDS = 6 * 3600
"""What lasts longer becomes the usual."""


class Candidate(NamedTuple):
    slow: Stretch
    core: Stretch
    """Without the steps at its edges, whose many quick calls would blur the comparison."""
    usual: Stretch
    before: Stretch
    """The last calm step."""
    is_sustained: bool
    """If not, it is too short to tell from noise, unless its cause is beyond doubt."""


class _Limits:
    def __init__(self, calm: Sequence[Stretch]) -> None:
        self.p50_us = _limit([step.p50_us for step in calm])
        self.p99_us = _limit([step.p99_us for step in calm])
        self._wait_us = _LONG_WAIT * median(step.p99_us for step in calm)

    def are_passed_by(self, step: Stretch) -> bool:
        return step.p50_us > self.p50_us or step.p99_us > self.p99_us or self.has_long_waits(step)

    def has_long_waits(self, step: Stretch) -> bool:
        waits = _waits_us(step.whole)
        return waits > max(self._wait_us, _SHARE_OF_WAITS * (step.whole.latency_us - waits))


def candidates(steps: Sequence[Stretch]) -> Iterator[Candidate]:
    steps = [step for step in steps if step.latencies]
    calm = deque(steps[:FEWEST_CALM_STEPS], _MOST_CALM_STEPS)
    limits, fresh_for, index = None, 0, FEWEST_CALM_STEPS
    while index < len(steps):
        if not limits or fresh_for <= 0:
            limits, fresh_for = _Limits(calm), len(calm) // 10
        if not limits.are_passed_by(steps[index]):
            calm.append(steps[index])
            index, fresh_for = index + 1, fresh_for - 1
            continue
        run = steps[index : (end := _end_of_run(steps, index, limits))]
        found = _candidate(run, calm, limits)
        if found:
            yield found
        if run[-1].end - run[0].start >= _LONGEST_SECONDS:
            calm, limits = deque(run, _MOST_CALM_STEPS), None
        elif found and found.is_sustained:
            # The steps on each side may hold a moment of it.
            end += end < len(steps) and not limits.are_passed_by(steps[end])
            if len(calm) > FEWEST_CALM_STEPS:
                calm.pop()
        else:
            calm.extend(run)
            fresh_for -= len(run)
        index = end


def _end_of_run(steps: Sequence[Stretch], first: int, limits: _Limits) -> int:
    """The index after the last slow step. One calm step among slow ones does not end them."""
    last = first
    for index in range(first + 1, len(steps)):
        is_apart = steps[index].start - steps[last].end > _LONGEST_GAP_SECONDS or index > last + 2
        if is_apart or steps[last].end - steps[first].start >= _LONGEST_SECONDS:
            break
        if limits.are_passed_by(steps[index]):
            last = index
    return last + 1


def _candidate(
    run: Sequence[Stretch], calm: Sequence[Stretch], limits: _Limits
) -> Candidate | None:
    slow_steps = [step for step in run if limits.are_passed_by(step)]
    waiting = sum(map(limits.has_long_waits, slow_steps))
    is_sustained = len(slow_steps) >= _FEWEST_SLOW_STEPS
    is_coarse = run[0].seconds >= 60
    if not (is_sustained or waiting or is_coarse):
        return None
    recent = list(calm)[-_MOST_USUAL_STEPS:-1]
    quiet = [step for step in recent if not limits.are_passed_by(step)]
    slow, usual = Stretch.joined(run), Stretch.joined(quiet or recent)
    is_of_waits = 2 * waiting > len(slow_steps)
    if not (is_of_waits or _is_beyond_chance(slow, usual, Stretch.joined(recent))):
        return None
    means = [step.whole.mean(step.whole.latency_us) for step in run]
    least = median(means) / 2
    core = Stretch.joined(step for step, us in zip(run, means, strict=True) if us >= least)
    return Candidate(slow, core, usual, calm[-2], is_sustained)


def _is_beyond_chance(slow: Stretch, usual: Stretch, recent: Stretch) -> bool:
    """Whether the median or the p99 has risen, on enough calls. It is Chernoff's bound."""
    for now_us, then_us in (slow.p50_us, usual.p50_us), (slow.p99_us, usual.p99_us):
        if now_us >= (limit := max(_LEAST_FACTOR * then_us, then_us + _LEAST_RISE_US)):
            count, seen = slow.latencies.total(), _above(slow, limit)
            expected = count * (_above(recent, limit) + 1) / recent.latencies.total()
            if seen > expected and seen * math.log(seen / expected) - seen + expected >= _SURPRISE:
                return True
    return False


def _above(stretch: Stretch, us: float) -> int:
    return sum(count for bucket, count in stretch.latencies.items() if microseconds(bucket) >= us)


def _limit(times_us: Sequence[float]) -> float:
    middle = median(times_us)
    scatter = median(abs(math.log((us + 1) / (middle + 1))) for us in times_us)
    factor = min(max(math.exp(_DEVIATIONS * scatter), _LEAST_FACTOR), _MOST_FACTOR)
    return max(middle * factor, middle + _LEAST_RISE_US)


def _waits_us(calls: Calls) -> int:
    return calls.held_us + calls.load_us
