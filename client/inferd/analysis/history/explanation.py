"""When each model was slower than its usual, and why. Times are microseconds."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec import Struct

from inferd.analysis.history import wording
from inferd.analysis.history.attribution import Attribution, Kind
from inferd.analysis.history.detection import FEWEST_CALM_STEPS, Candidate, candidates
from inferd.analysis.history.stretches import StoredHistory, Stretch, moment
from inferd.units import format_microseconds

USUAL_SINCE = 86400.0
LOOK_BACK = 6 * 3600.0
"""How much earlier a history must begin than what is asked about, to show what is usual."""

_LEAST_SHARE = 0.1
_NOISE_LIKE = ("unknown", "cpu_starved", "slower_operator")
"""A shared machine causes a little of these all the time, so only a large rise is reported."""
_LARGE_RISE_US, _LARGE_MEDIAN, _LARGE_TAIL, _LARGE_MEAN = 300, 2.2, 4.0, 1.8
_SEVERE = 2.0
"""An engine that gets less than half of its usual CPU time is beyond any noise."""
_RESTART_SECONDS = 10
"""A call that waits for a restart is counted when it ends, perhaps so much later."""


class Cause(Struct, frozen=True, kw_only=True):
    kind: Kind
    share: float
    """Of the rise."""
    added_us: float
    """What it added to a mean call or, if only the tail rose, to one of the slowest."""
    message: str
    advice: str


class SlowPeriod(Struct, frozen=True, kw_only=True):
    model: str
    host: str = ""
    """In a fleet, the daemon's address."""
    start_time: datetime
    end_time: datetime
    ongoing: bool
    calls: int
    errors: int
    p50_us: float
    p99_us: float
    max_us: float
    usual_p50_us: float
    usual_p99_us: float
    causes: list[Cause]
    """The most important first."""

    def describe(self) -> str:
        """Such as `p99 4.1 times the usual: 12.3 ms, against 3.01 ms`."""
        figures = [
            ("p99", self.p99_us, self.usual_p99_us),
            ("median", self.p50_us, self.usual_p50_us),
        ]
        for label, now, then in figures:
            if now >= 1.5 * then:
                times = f"{now / then:.1f}" if now < 99.5 * then else f"{now / then:,.0f}"
                against = f"{format_microseconds(now)}, against {format_microseconds(then)}"
                return f"{label} {times} times the usual: {against}"
        return (
            f"the slowest call took {format_microseconds(self.max_us)}, where the usual p99 is "
            f"{format_microseconds(self.usual_p99_us)}"
        )


class Examined(Struct, frozen=True, kw_only=True):
    """A model that had calls in the time that was asked about."""

    model: str
    host: str = ""
    calls: int
    errors: int
    p50_us: float
    p99_us: float
    has_usual: bool
    """False if its history is too short to say what is usual for it."""


class Explanation(Struct, frozen=True):
    incidents: list[SlowPeriod]
    """Oldest first."""
    models: list[Examined]


def explain(histories: Mapping[str, StoredHistory], since: float) -> Explanation:
    """`histories` are by host. The only one of a single daemon has the empty name."""
    incidents, models = list[SlowPeriod](), []
    for host, history in histories.items():
        start = history.time.timestamp() - since
        for model, steps in history.by_model().items():
            if recent := [step for step in steps if step.end > start]:
                incidents += _slow_periods(history, host, model, steps, start)
                whole = Stretch.joined(recent)
                models.append(
                    Examined(
                        model=model,
                        host=host,
                        calls=whole.calls,
                        errors=whole.errors,
                        p50_us=whole.p50_us,
                        p99_us=whole.p99_us,
                        has_usual=len(steps) > FEWEST_CALM_STEPS,
                    )
                )
    return Explanation(sorted(incidents, key=lambda each: each.start_time), models)


def _slow_periods(
    history: StoredHistory, host: str, model: str, steps: list[Stretch], start: float
) -> Iterator[SlowPeriod]:
    now = history.time.timestamp()
    for candidate in candidates(steps):
        slow, usual = candidate.slow, candidate.usual
        if slow.end <= start:
            continue
        earlier = min(2 * slow.steps[0].seconds, _RESTART_SECONDS)
        found = Attribution(candidate, history.events(model, slow.start - earlier, slow.end))
        causes = _causes(found, model)
        if _is_worth_reporting(candidate, causes[0].kind, found):
            yield SlowPeriod(
                model=model,
                host=host,
                start_time=moment(slow.start),
                end_time=moment(min(slow.end, now)),
                ongoing=slow.end >= steps[-1].end >= now - steps[-1].seconds,
                calls=slow.calls,
                errors=slow.errors,
                p50_us=slow.p50_us,
                p99_us=slow.p99_us,
                max_us=slow.spread[2],
                usual_p50_us=usual.p50_us,
                usual_p99_us=usual.p99_us,
                causes=causes,
            )


def _causes(found: Attribution, model: str) -> list[Cause]:
    if not (times := found.times_us()):
        message, advice = wording.NO_DETAIL
        return [Cause(kind="unknown", share=1, added_us=0, message=message, advice=advice)]
    causes: list[Cause] = []
    for kind, us in times.items():
        if (share := us / sum(times.values())) >= _LEAST_SHARE or not causes:
            evidence, advice = wording.WORDS[kind](found, model)
            message = f"{share:.0%} of the rise is {evidence}"
            causes.append(
                Cause(
                    kind=kind,
                    share=round(share, 3),
                    added_us=round(us, 1),
                    message=message,
                    advice=advice,
                )
            )
    return causes


def _is_worth_reporting(candidate: Candidate, first: Kind, found: Attribution) -> bool:
    slow, usual = candidate.slow, candidate.usual
    if first not in _NOISE_LIKE or (first == "cpu_starved" and found.starvation >= _SEVERE):
        return candidate.is_sustained or first == "engine_restart" or slow.seconds >= 60
    rise_us = max(slow.p50_us - usual.p50_us, slow.p99_us - usual.p99_us)
    is_large = slow.p50_us >= _LARGE_MEDIAN * usual.p50_us or (
        slow.p99_us >= _LARGE_TAIL * usual.p99_us and found.mean_factor >= _LARGE_MEAN
    )
    return is_large and rise_us >= _LARGE_RISE_US and (candidate.is_sustained or slow.seconds >= 60)
