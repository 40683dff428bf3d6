"""What a daemon has done since it started. usage.proto documents each field."""

from collections import Counter

from msgspec import Struct

from inferd.types import ModelState


class Histogram(Struct, frozen=True):
    """`counts[i]` values were at most `bounds[i]`, and above any earlier bound."""

    bounds: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    total: float = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.counts else None

    def percentile(self, percent: float) -> float | None:
        """The bound that so many of the values are within."""
        wanted, seen = self.count * percent / 100, 0
        for bound, count in zip(self.bounds, self.counts, strict=True):
            if (seen := seen + count) >= wanted:
                return bound
        return None

    def since(self, earlier: "Histogram") -> "Histogram":
        now, then = (Counter(dict(zip(h.bounds, h.counts, strict=True))) for h in (self, earlier))
        added = now - then
        return Histogram(tuple(added), tuple(added.values()), self.total - earlier.total)


class VersionUsage(Struct, frozen=True, kw_only=True):
    model: str
    version: int
    current: bool
    state: ModelState
    device: str
    memory: int
    calls: int
    errors: int
    latency: Histogram
    queue: Histogram
    run: Histogram
    batch_size: Histogram


class EventCount(Struct, frozen=True):
    kind: str
    subject: str
    count: int


class Usage(Struct, frozen=True):
    versions: tuple[VersionUsage, ...]
    events: tuple[EventCount, ...]
