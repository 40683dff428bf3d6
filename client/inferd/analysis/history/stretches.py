"""A daemon's history as it is pulled, and stretches of one model's part of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain

from msgspec import Struct

from inferd.analysis.history import record
from inferd.analysis.history.record import Calls, Readings, Step
from inferd.types import Incident


class StoredHistory(Struct, frozen=True):
    time: datetime
    """When it was read, on the daemon's clock."""
    steps: list[Step]
    incidents: list[Incident]

    def by_model(self) -> dict[str, list["Stretch"]]:
        """Each model's steps in order, with the rows of all its versions joined."""
        found = defaultdict[str, dict[float, list[Step]]](lambda: defaultdict(list))
        for step in sorted(self.steps, key=lambda step: step.start):
            found[step.model][step.start].append(step)
        return {model: [*map(Stretch, found[model].values())] for model in sorted(found)}

    def events(self, model: str, start: float, end: float) -> list[Incident]:
        """What happened to a model, or to the daemon, between two times."""
        own = (each for each in self.incidents if each.model in ("", model))
        return [each for each in own if start <= each.time.timestamp() <= end]


class Stretch:
    """Some steps of one model, in order. They need not follow one another."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.start, self.end = steps, steps[0].start, steps[-1].end

    @classmethod
    def joined(cls, parts: Iterable["Stretch"]) -> "Stretch":
        return cls([step for part in parts for step in part.steps])

    @cached_property
    def seconds(self) -> float:
        return sum({step.start: step.seconds for step in self.steps}.values())

    @property
    def calls(self) -> int:
        return sum(step.calls for step in self.steps)

    @property
    def errors(self) -> int:
        return sum(step.errors for step in self.steps)

    @cached_property
    def latencies(self) -> Counter[int]:
        """With those of the late calls, whose errors may be counted a step apart."""
        late = (Counter(step.detail.late) for step in self.steps if step.detail.late)
        return sum(late, record.pooled(self.steps))

    @cached_property
    def spread(self) -> list[float]:
        """The median, p99 and maximum. They are zero if every call failed."""
        return record.percentiles(self.latencies, 0.5, 0.99, 1) or [0.0] * 3

    @property
    def p50_us(self) -> float:
        return self.spread[0]

    @property
    def p99_us(self) -> float:
        return self.spread[1]

    @cached_property
    def groups(self) -> list[Calls]:
        every = chain.from_iterable(step.detail.calls for step in self.steps)
        return record.grouped(every, lambda e: (e.caller, e.inputs, record.size_class(e)))

    @cached_property
    def whole(self) -> Calls:
        return record.total([each for step in self.steps for each in step.detail.calls])

    @property
    def slowest(self) -> list[Calls]:
        """The slowest hundredth of each step's calls, as far as they are kept."""
        return [c for step in self.steps for c in step.detail.slowest[: step.calls // 100 + 1]]

    @cached_property
    def readings(self) -> Readings:
        return record.total_readings([step.detail.readings for step in self.steps])

    @property
    def sampled(self) -> int:
        return sum(step.detail.sampled for step in self.steps)

    @property
    def operators_us(self) -> dict[str, float]:
        """Each type's time in a mean sampled run."""
        sums = record.by_name((step.detail.operators_us for step in self.steps), most=1000)
        return {op_type: us / self.sampled for op_type, us in sums.items()}

    @property
    def version(self) -> int:
        """The one that took most of the time."""
        times = Counter[int]()
        for step in self.steps:
            times[step.version] += sum(each.latency_us for each in step.detail.calls) + step.calls
        return times.most_common(1)[0][0]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
