"""The page of `explain`, whose content history.js draws.

A model's steps are joined into a few hundred points, finer around its slow periods. Each point has
its own sums by caller, shape and operator, so that the page can total any period that is chosen.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from inferd.analysis.history import record
from inferd.analysis.history.explanation import Cause, Examined, Explanation, SlowPeriod
from inferd.analysis.history.stretches import StoredHistory, Stretch
from inferd.analysis.page import assemble

_POINTS, _POINTS_AT_AN_INCIDENT = 300, 36
_MODELS, _INCIDENTS, _EVENTS = 24, 50, 200
_MARKED = ("swap", "restart", "start", "quarantine")

Sums = dict[str, tuple[int, int, int, int]]
"""By name: the calls, and their latency, their time in the queue and their runs."""


class Point(Struct, frozen=True):
    start: float
    end: float
    calls: int
    errors: int
    p50_us: float
    p99_us: float
    callers: Sums
    shapes: Sums
    sampled: int
    operators_us: dict[str, float]


class Incident(Struct, frozen=True):
    start: float
    end: float
    summary: str
    causes: list[Cause]


class Chart(Struct, frozen=True):
    label: str
    points: list[Point]
    incidents: list[Incident]
    events: list[tuple[float, str]]


def render(histories: Mapping[str, StoredHistory], found: Explanation, since: float) -> str:
    periods = defaultdict[str, list[SlowPeriod]](list)
    for each in found.incidents:
        periods[title(each)].append(each)
    models = sorted(found.models, key=lambda each: (not periods[title(each)], -each.calls))
    steps = {host: history.by_model() for host, history in histories.items()}
    charts = [
        _chart(
            each, histories[each.host], steps[each.host][each.model], periods[title(each)], since
        )
        for each in models[:_MODELS]
    ]
    names = sorted({each.model for each in models})
    heading = ", ".join(names) if 0 < len(names) <= 3 else "Latency"
    return assemble("history", heading, {"charts": charts, "left_out": len(models) - len(charts)})


def title(of: SlowPeriod | Examined) -> str:
    return f"{of.model} on {of.host}" if of.host else of.model


def _chart(
    model: Examined,
    history: StoredHistory,
    steps: Sequence[Stretch],
    periods: Sequence[SlowPeriod],
    since: float,
) -> Chart:
    now = history.time.timestamp()
    incidents = [
        Incident(
            each.start_time.timestamp(), each.end_time.timestamp(), each.describe(), each.causes
        )
        for each in periods[-_INCIDENTS:]
    ]
    first = min([now - since, *(each.start for each in incidents)])
    steps = [step for step in steps if step.end > first]
    cuts = [*np.linspace(steps[0].start, steps[-1].end, _POINTS)]
    for each in incidents:
        length = each.end - each.start
        cuts += [*np.linspace(each.start - length, each.end + length, _POINTS_AT_AN_INCIDENT + 1)]
    cuts.sort()
    joined = defaultdict[int, list[Stretch]](list)
    for step in steps:
        joined[bisect(cuts, step.start + 1e-3)].append(step)
    events = [
        (each.time.timestamp(), ": ".join(filter(None, (each.kind, each.detail))))
        for each in history.events(model.model, steps[0].start, now)
        if each.kind in _MARKED
    ]
    points = [_point(Stretch.joined(parts)) for parts in joined.values()]
    return Chart(title(model), points, incidents, events[-_EVENTS:])


def _point(stretch: Stretch) -> Point:
    groups = record.bounded(stretch.groups)

    def sums(field: str) -> Sums:
        totals = record.grouped(groups, lambda each: getattr(each, field))
        return {getattr(e, field): (e.count, e.latency_us, e.queue_us, e.run_us) for e in totals}

    return Point(
        stretch.start,
        stretch.end,
        stretch.calls,
        stretch.errors,
        stretch.p50_us,
        stretch.p99_us,
        sums("caller"),
        sums("inputs"),
        stretch.sampled,
        {name: round(us * stretch.sampled) for name, us in stretch.operators_us.items()},
    )
