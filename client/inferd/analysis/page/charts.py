"""The figures behind the page's charts, whose size does not grow with the trace's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from inferd.analysis.trace.columns import Call, one_per_run
from inferd.analysis.trace.format import Event
from inferd.analysis.trace.timings import percentiles
from inferd.units import format_duration

_BINS = 48
_MOMENTS = 300
_OPERATORS = 1500
_MODULE_LEVELS = 4
_LONGEST_TEXT = 200


class Bin(Struct, frozen=True):
    low_us: float
    high_us: float
    plain: int
    profiled: int


class Point(Struct, frozen=True):
    id: str
    start_us: int
    us: int
    queue_us: int
    profiled: bool
    inputs: str
    caller: str


class Latency(Struct, frozen=True):
    label: str
    requests: int
    percentiles: dict[str, float]
    bins: list[Bin]
    points: list[Point]


class Span(Struct, frozen=True, omit_defaults=True):
    """A run, a stretch of operators in one module, or an operator, which alone has a type."""

    name: str
    level: int
    start_us: int
    us: int
    label: str = ""
    op_type: str = ""
    provider: str = ""
    inputs: str = ""
    outputs: str = ""


class Run(Struct, frozen=True):
    label: str
    caption: str
    us: int
    spans: list[Span]


def clipped(text: str) -> str:
    """A name from a model may be of any length."""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def latency(model: str, calls: Sequence[Call]) -> Latency:
    """`calls` were answered, and are in order of arrival."""
    times = np.array([max(call.latency_us or 0, 1) for call in calls])
    profiled = np.array([call.profiled for call in calls])
    edges = np.geomspace(times.min() / 1.05, times.max() * 1.05, _BINS + 1)
    counts = (np.histogram(times[kind], edges)[0].tolist() for kind in (~profiled, profiled))
    bins = map(Bin, edges[:-1].tolist(), edges[1:].tolist(), *counts)
    # Thinning keeps each moment's extremes, as the slow requests are what a reader looks for.
    moments = np.array_split(np.arange(times.size), min(times.size, _MOMENTS))
    kept = {int(each[pick(times[each])]) for each in moments for pick in (np.argmin, np.argmax)}
    stats = percentiles(times)
    marks = {"p50": stats.p50_us, "p90": stats.p90_us, "p99": stats.p99_us}
    return Latency(model, len(calls), marks, list(bins), [_point(calls[i]) for i in sorted(kept)])


def typical(calls: Iterable[Call]) -> dict[str, Call]:
    """The profiled runs that stand for the rest, by their labels."""
    ranked = sorted((call for call in one_per_run(calls) if call.profiled), key=_running_us)
    if len(ranked) < 3:
        return {"Slowest": ranked[-1]} if ranked else {}
    return {"Median": ranked[len(ranked) // 2], "Slowest": ranked[-1], "Fastest": ranked[0]}


def timeline(label: str, call: Call, events: Sequence[Event], modules: Mapping[str, str]) -> Run:
    """The run on top, then its modules level by level, and then its operators as they nest."""
    origin = min(event.ts or 0 for event in events)
    every = [event for event in events if event.cat == "op"]
    operators = nlargest(_OPERATORS, every, key=lambda event: event.dur or 0)
    operators.sort(key=lambda event: (event.ts or 0, -(event.dur or 0)))
    spans = _nested(operators, origin)
    outermost = [
        (span, modules.get(event.args.node, ""))
        for span, event in zip(spans, operators, strict=True)
        if span.level == 0
    ]
    stretches = _stretches(outermost)
    below = max((span.level for span in stretches), default=0) + 1
    us = max(_running_us(call), *(span.start_us + span.us for span in spans))
    name = f"{call.model}, {format_duration(us / 1e6)}"
    whole = Span(name, 0, 0, us, name, inputs=clipped(call.inputs))
    batch = f", first in a batch of {call.batch_size:,}" if call.batch_id else ""
    caption = f"Request {call.request_id}{batch}."
    if len(operators) < len(every):
        caption += f" The longest {len(operators):,} of its {len(every):,} operators are drawn."
    lowered = [replace(span, level=span.level + below) for span in spans]
    return Run(label, caption, us, [whole, *stretches, *lowered])


def _nested(operators: Sequence[Event], origin: int) -> list[Span]:
    spans: list[Span] = []
    ends: list[int] = []
    for event in operators:
        start, us, args = (event.ts or 0) - origin, event.dur or 0, event.args
        while ends and ends[-1] <= start:
            ends.pop()
        details = map(clipped, (args.op_type, args.provider, args.inputs, args.outputs))
        spans.append(Span(clipped(args.node), len(ends), start, us, "", *details))
        ends.append(start + us)
    return spans


def _stretches(operators: Sequence[tuple[Span, str]]) -> list[Span]:
    """A span for each series of consecutive operators whose modules start alike."""
    levels = defaultdict[int, list[Span]](list)
    previous: list[str] = []
    for span, module in operators:
        path = [part for part in module.split("/") if part][:_MODULE_LEVELS]
        for level, part in enumerate(path, start=1):
            if path[:level] == previous[:level]:
                last = levels[level][-1]
                levels[level][-1] = replace(last, us=span.start_us + span.us - last.start_us)
            else:
                name = clipped("/".join(path[:level]))
                levels[level].append(Span(name, level, span.start_us, span.us, clipped(part)))
        previous = path
    return [span for spans in levels.values() for span in spans]


def _running_us(call: Call) -> int:
    return (call.run_us or 0) - call.writing_us


def _point(call: Call) -> Point:
    times = call.start_us, call.latency_us or 0, call.queue_us
    return Point(call.request_id, *times, call.profiled, clipped(call.inputs), clipped(call.caller))
