"""A history's time by caller, by shape or by type of operator."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from inferd.analysis.history import record
from inferd.analysis.history.record import ABOUT
from inferd.analysis.history.stretches import StoredHistory, Stretch, moment
from inferd.types import HistoryBy, Total


def totals(history: StoredHistory, by: HistoryBy, step: float | None) -> Iterator[Total]:
    """For each model, and each step or else the whole history. The most time comes first."""
    if step is not None:
        record.check_step(step, min((each.seconds for each in history.steps), default=step or 1))
    for model, steps in history.by_model().items():
        periods = defaultdict[float, list[Stretch]](list)
        for each in steps:
            periods[record.period_start(each.start, step) if step else steps[0].start].append(each)
        for start, parts in periods.items():
            yield from _totals_of(Stretch.joined(parts), by, model, start)


def _totals_of(stretch: Stretch, by: HistoryBy, model: str, start: float) -> list[Total]:
    if by == "operator":
        times, runs = stretch.operators_us, stretch.sampled
        return [
            Total(
                start_time=moment(start),
                model=model,
                name=op_type,
                calls=runs,
                share=us / (sum(times.values()) or 1),
                mean_us=round(us, 1),
            )
            for op_type, us in times.items()
        ]
    name = attrgetter("caller" if by == "caller" else "inputs")
    key = name if by == "caller" else record.shape_key(stretch.groups)
    about = ABOUT if key is record.size_class else ""
    return [
        Total(
            start_time=moment(start),
            model=model,
            name=about + name(each).removeprefix(about),
            calls=each.count + each.errors,
            share=each.latency_us / (stretch.whole.latency_us or 1),
            mean_us=round(each.mean(each.latency_us), 1),
            errors=each.errors + each.late,
            queue_us=round(each.mean(each.queue_us), 1),
            run_us=round(each.mean(each.run_us), 1),
            input_size=round(each.mean(each.size)),
        )
        for each in record.grouped(stretch.groups, key)
    ]
