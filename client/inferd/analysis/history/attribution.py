"""Dividing a rise in latency among its causes.

A call's time is its wait for a load, and then a product of three things:

    its service time  x  crowding by the model's own calls  x  crowding by other models

The engine measures each of them. The rise of the product is divided by the logarithms of the
factors. The service time's factor is first put down to the inputs' sizes, and the rest goes only to
a cause for which there is evidence. Crowding grows with the service time as well as with the
traffic, so it is handed on to whatever brought it about.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal, TypeAlias

import numpy as np

from inferd.analysis.history import record
from inferd.analysis.history.detection import Candidate
from inferd.analysis.history.record import Calls, Readings
from inferd.types import Incident

Kind: TypeAlias = Literal[
    "larger_inputs",
    "more_traffic",
    "busy_neighbour",
    "new_version",
    "cold_loads",
    "cpu_starved",
    "gpu_throttled",
    "gpu_shared",
    "engine_restart",
    "slower_operator",
    "tracing",
    "unknown",
]

_WAITS = attrgetter("held_us"), attrgetter("load_us")
_BROAD_RISE = 1.5
"""If the mean has risen less, the slowest calls are compared, and not all."""
_NOTABLE = 1.25
"""A smaller factor is no evidence."""
_FEWEST_CALLS, _ONE_MORE_CALLER = 5, 2.0
_FEW_OF_A_RUN, _MOSTLY_WAITING = 0.05, 0.5
_OFTENER = 0.25
"""By how much of the time a state must have become more common, to be evidence."""
_LEAST_AMPLIFICATION, _AMPLIFICATION = 1.5, 3
"""A run's threads wait for each other, so contention costs its measured factor to such a power."""


class Attribution:
    def __init__(self, candidate: Candidate, events: Sequence[Incident]) -> None:
        self.slow, self.usual, self.before = both = (
            candidate.core,
            candidate.usual,
            candidate.before,
        )
        self.events, self.restarts = events, [each for each in events if each.kind == "restart"]
        self.mean_factor = _factor(*(_mean(e.whole, e.whole.latency_us) for e in both[:2]))
        self.is_of_tail = self.mean_factor < _BROAD_RISE
        self._groups = [each.slowest if self.is_of_tail else each.groups for each in both[:2]]
        self.now, self.then = map(record.total, self._groups)
        now, then = self.slow.readings, self.usual.readings
        self.starvation = shortage(now) / shortage(then) if then.seconds else 1.0
        self._rate_factor = _factor(*(each.whole.count / each.seconds for each in both[:2]))
        self._sizes = _TimeBySize(self.usual.groups)

    def times_us(self) -> dict[Kind, float]:
        """What each cause added to a mean call, or to one of the slowest. The largest is first."""
        now, then = self.now, self.then
        if not (now.count and then.count):
            return {}
        factors = self._factors()
        rise = max(_mean(now, _in_engine(now)) - _mean(then, _in_engine(then)), 0)
        times = defaultdict[Kind, float](float, _divided(rise, factors))
        held, loading = (_mean(now, of(now)) - _mean(then, of(then)) for of in _WAITS)
        restarts = sum(each.count for each in self.restarts)
        unloads = sum(each.count for each in self.events if each.kind in ("eviction", "unload"))
        of_restarts = held + loading * restarts / (restarts + unloads) if restarts else 0
        times["cold_loads"] += held + loading - of_restarts
        times["engine_restart"] += of_restarts
        if restarts and self._rate_factor < _BROAD_RISE:  # The calls piled up while it was gone.
            times["engine_restart"] += times.pop("more_traffic", 0)
        return {
            kind: times[kind] for kind in sorted(times, key=lambda k: -times[k]) if times[kind] > 0
        }

    def larger_inputs(self) -> Calls:
        """The caller and the shape that took most time beyond a usual call's."""
        usual = self.usual.whole
        size, us = usual.mean(usual.size), _mean(usual, usual.service_us)
        larger = [each for each in self.slow.groups if each.mean(each.size) > size]
        return max(larger or self.slow.groups, key=lambda e: e.service_us - us * e.count)

    def slower_operator(self) -> tuple[str, float, float] | None:
        """A type that slowed far more than some other, with its time in a run now and as usual."""
        now, then = self.slow.operators_us, self.usual.operators_us
        if not (now and then):
            return None
        rises = {name: us - then.get(name, 0) for name, us in now.items()}
        op_type, least_us = max(rises, key=rises.__getitem__), _FEW_OF_A_RUN * sum(then.values())
        others = (name for name, us in then.items() if name != op_type and us >= least_us)
        ambient = max(min((now.get(name, 0) / then[name] for name in others), default=1), 1)
        standing_out = {name for name in now if now[name] > 2 * ambient * then.get(name, 0)}
        slow, usual = self.slow.whole, self.usual.whole
        rise = _mean(slow, slow.service_us) - _mean(usual, usual.service_us)
        if op_type in standing_out and sum(rises[name] for name in standing_out) > rise / 2:
            return op_type, now[op_type], then.get(op_type, 0)
        return None

    def _factors(self) -> dict[Kind, float]:
        """Logarithms, which add up to that of the rise in the engine, loads apart."""
        now, then = self.now, self.then
        service = _factor(_mean(now, now.service_us), _mean(then, then.service_us))
        starved = self.starvation if self.starvation >= _NOTABLE else 1
        own, others = (_log(_factor(of(now), of(then))) for of in (_own_crowd, _other_crowd))
        inputs = self._factor_of_inputs(starved)
        starving = others * self._starved_share_of_neighbours(starved)
        factors = defaultdict[Kind, float](float, {"busy_neighbour": others - starving})
        factors["cpu_starved"] = starving
        factors["larger_inputs"] = min(_log(inputs), _log(service))
        contention: dict[Kind, float] = {
            "cpu_starved": _log(starved),
            "busy_neighbour": (others - starving) * (others > _log(_NOTABLE)),
            "more_traffic": own * (own > _log(_NOTABLE)),
        }
        for kind, part in self._explain(_log(service / max(inputs, 1)), contention).items():
            factors[kind] += part
        own += factors.pop("more_traffic", 0)
        traffic = _log(
            self._factor_of_traffic(service * math.exp(others), math.exp(sum(factors.values())))
        )
        for kind, part in _divided(own, {**factors, "more_traffic": traffic}).items():
            factors[kind] += part
        return factors

    def _starved_share_of_neighbours(self, starved: float) -> float:
        """Other models starve too. Their runs are then met more often, and waited for longer."""
        now, then = (_mean(e, sum(e.neighbours_us.values())) for e in (self.now, self.then))
        explained = 2 * _LEAST_AMPLIFICATION * _log(starved)
        return explained / max(_log(now / then), explained) if explained else 0

    def _explain(self, rest: float, contention: Mapping[Kind, float]) -> dict[Kind, float]:
        """Divide the part of the service time's rise that the inputs do not account for."""
        measured, changed = sum(contention.values()), self._what_changed()
        most, starved = _AMPLIFICATION * measured, contention["cpu_starved"]
        if changed:
            most = _LEAST_AMPLIFICATION * starved + min(measured - starved, _log(2))
        contended = min(rest, most)
        return _divided(contended, contention) | {changed or "unknown": rest - contended}

    def _what_changed(self) -> Kind | None:
        def has_risen(now: float, then: float) -> bool:
            return now - then >= _OFTENER

        gpus = self.slow.readings, self.usual.readings
        if self.slow.version != self.before.version:
            return "new_version"
        if has_risen(self.now.mean(self.now.traced), self.then.mean(self.then.traced)):
            return "tracing"
        if has_risen(*(gpu_share(each, each.gpu_throttled) for each in gpus)):
            return "gpu_throttled"
        if has_risen(*(gpu_share(each, each.gpu_processes) for each in gpus)):
            return "gpu_shared"
        return "slower_operator" if self.slower_operator() else None

    def _factor_of_inputs(self, starved: float) -> float:
        """How much longer these inputs would take than the usual ones, if all else were usual."""
        sizes = self._sizes
        known = [each for each in self.slow.groups if each.count and sizes.knows(each)]
        ambient = starved**_LEAST_AMPLIFICATION
        if sum(each.count for each in known) >= _FEWEST_CALLS:  # They show what else has changed.
            ambient = _factor(
                sum(each.service_us for each in known), sum(sizes.usual_us(each) for each in known)
            )
        # Attention takes the square of the length, but a new version must not hide behind that.
        power = 1 if self.slow.version != self.before.version else 2

        def expected_us(each: Calls) -> float:
            least = sizes.usual_us(each)
            if sizes.knows(each):
                return least
            most = least * (each.mean(each.size) / sizes.largest) ** power
            return min(max(each.service_us / max(ambient, starved), least), most)

        now, then = (sum(expected_us(e) for e in groups if e.count) for groups in self._groups)
        return _factor(now / self.now.count, then / self.then.count)

    def _factor_of_traffic(self, slowing: float, explained: float) -> float:
        """Callers that wait for their answers show more calls at a time, and not more a second.

        `explained` is the part of the slowing that their own crowd does not account for.
        """
        stretches, rate = (self.slow, self.usual), self._rate_factor
        now, then = (_in_engine(each.whole) / 1e6 / each.seconds for each in stretches)
        # Callers that were nearly always waiting cannot have more calls under way when those slow.
        busy = min(then, 1) if then >= _MOSTLY_WAITING else 0
        if 1 / _NOTABLE < rate < _NOTABLE and (explained if busy else slowing) > _BROAD_RISE:
            return 1.0  # The calls come as ever, and pile up because each takes longer.
        at_once = _factor(now, then) * (busy + (1 - busy) / max(slowing, 1))
        # One more caller, whose calls are the slow ones, is hardly more traffic.
        return max(rate, at_once / (_ONE_MORE_CALLER if slowing > _BROAD_RISE else 1))


class _TimeBySize:
    """The usual service time for each size of input, interpolated on logarithmic scales."""

    def __init__(self, groups: Sequence[Calls]) -> None:
        classes = [each for each in record.grouped(groups, record.size_class) if each.count]
        common = [each for each in classes if each.count >= _FEWEST_CALLS] or classes
        points = sorted((e.mean(e.size) + 1, _mean(e, e.service_us)) for e in common)
        self.largest = points[-1][0] if points else 1.0
        self._logarithms = np.log(points or [(1, 1)]).T

    def knows(self, calls: Calls) -> bool:
        return calls.mean(calls.size) <= _NOTABLE * self.largest

    def usual_us(self, calls: Calls) -> float:
        """For them all. Beyond the known sizes, it is that of the nearest."""
        at = math.log(calls.mean(calls.size) + 1)
        return calls.count * math.exp(np.interp(at, *self._logarithms))


def shortage(readings: Readings) -> float:
    """How many times the CPU time that it got the engine wanted, but for its own threads' sake."""
    if not (got := readings.engine_cpu):
        return 1.0
    share_of_others = readings.other_cpu / (readings.other_cpu + got)
    stolen = readings.stolen * (1 - share_of_others)
    return 1 + (max(readings.waiting * share_of_others, readings.throttled) + stolen) / got


def gpu_share(readings: Readings, seconds: Mapping[str, float]) -> float:
    """The share of the time that the longest of some states lasted."""
    return max(seconds.values(), default=0) / (readings.gpu_seconds or 1)


def _in_engine(calls: Calls) -> float:
    return calls.latency_us - calls.held_us - calls.load_us


def _own_crowd(calls: Calls) -> float:
    return _factor(_in_engine(calls) - sum(calls.neighbours_us.values()), calls.service_us)


def _other_crowd(calls: Calls) -> float:
    return _factor(_in_engine(calls), _in_engine(calls) - sum(calls.neighbours_us.values()))


def _mean(calls: Calls, total: float) -> float:
    return max(calls.mean(total), 1e-3)


def _factor(now: float, then: float) -> float:
    return now / then if now > 0 and then > 0 else 1.0


def _log(factor: float) -> float:
    """Only a rise counts."""
    return math.log(max(factor, 1))


def _divided(amount: float, weights: Mapping[Kind, float]) -> dict[Kind, float]:
    if not (whole := sum(weights.values())):
        return {"unknown": amount}
    return {kind: amount * weight / whole for kind, weight in weights.items()}
