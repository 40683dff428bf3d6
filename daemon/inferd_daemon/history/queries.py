"""The history's latencies and events, in periods of the length that a caller asks for."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from inferd.analysis.history.record import Calls, Step, check_step, percentiles, period_start, total
from inferd.errors import ResourceExhausted
from inferd.types import History, Incident, Period
from inferd_daemon.history.journal import Journal
from inferd_daemon.history.store import MINUTE, Event

_MAX_ROWS = 30_000
_USUAL_STEPS = MINUTE, 10 * MINUTE, 60 * MINUTE
"""With no step given, it is the first of these at which the answer is not too long."""


class Query(Struct, frozen=True):
    model: str = ""
    since: float | None = None
    step: float | None = None

    @property
    def start(self) -> float:
        return 0 if self.since is None else time.time() - self.since


class _Sums:
    def __init__(self) -> None:
        self.calls = self.errors = 0
        self.latencies, self.times = Counter[int](), Calls()

    def add(self, step: Step) -> None:
        self.calls, self.errors = self.calls + step.calls, self.errors + step.errors
        self.latencies.update(step.latencies)
        self.times = total([self.times, *step.detail.calls])

    def period(self, start: float, model: str, version: int) -> Period:
        times, spread = self.times, percentiles(self.latencies, 0.5, 0.9, 0.99, 1)
        sums = times.held_us + times.load_us, times.queue_us, times.run_us, times.batch_size
        means = [round(times.mean(each), 1) for each in sums] if times.count and spread else []
        moment = datetime.fromtimestamp(start, UTC)
        return Period(moment, model, version, self.calls, self.errors, *spread, *means)


async def read(journal: Journal, query: Query) -> History:
    if (step := query.step) is not None:
        check_step(step, journal.step)
    await journal.flush()
    for each in [step] if step else _USUAL_STEPS:
        if history := await _read(journal, query, each):
            return history
    raise ResourceExhausted(
        f"that history has more than {_MAX_ROWS:,} rows; name a model, go less far back, "
        "or take a longer step"
    )


def incident(event: Event) -> Incident:
    return Incident(datetime.fromtimestamp(event.time, UTC), *event[1:])


async def _read(journal: Journal, query: Query, length: float) -> History | None:
    """None if there are too many rows."""
    sums: dict[tuple[float, str, int], _Sums] = {}
    incidents: dict[object, Incident] = {}

    def add(steps: Iterable[Step]) -> None:
        for step in steps:
            start = period_start(step.start, length)
            sums.setdefault((start, step.model, step.version), _Sums()).add(step)

    def periods() -> tuple[Period, ...]:
        return tuple(sums[key].period(*key) for key in sorted(sums) if sums[key].calls)

    async with aclosing(journal.store.steps(query.model, query.start)) as pages:
        async for steps in pages:
            await asyncio.to_thread(add, steps)
            if len(sums) > _MAX_ROWS:
                return None
    async for events in journal.store.events(query.model, query.start):
        for event in events:
            first = incidents.get(key := (event.time // length, *event[1:-1]))
            incidents[key] = (
                replace(first, count=first.count + event.times) if first else incident(event)
            )
        if len(sums) + len(incidents) > _MAX_ROWS:
            return None
    return History(await asyncio.to_thread(periods), tuple(incidents.values()))
