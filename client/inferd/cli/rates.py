"""What each version did between two readings of a daemon's usage."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from inferd.types import ModelState
from inferd.usage import Histogram, Usage, VersionUsage


class Rate(Struct, frozen=True, kw_only=True):
    model: str
    version: int
    state: ModelState
    device: str
    memory: int
    calls: int
    """Since the daemon started. All that follows is for the interval."""
    calls_per_second: float
    errors_per_second: float
    p50_us: float | None
    p99_us: float | None
    queue_us: float | None
    """The mean, like the next two."""
    run_us: float | None
    batch_size: float | None


def rates(before: Usage, after: Usage, seconds: float) -> list[Rate]:
    """The busiest first."""
    found = _each(before, after, seconds)
    return sorted(
        found, key=lambda r: (-r.calls_per_second, r.state == "cold", r.model, -r.version)
    )


def _each(before: Usage, after: Usage, seconds: float) -> Iterator[Rate]:
    earlier = {(each.model, each.version): each for each in before.versions}
    for now in after.versions:
        then = earlier.get((now.model, now.version))
        if then is None or then.calls > now.calls:  # It, or the daemon, is new since then.
            then = _unused(now)
        if now.current or now.state != "cold" or now.calls > then.calls:
            latency, batches = (
                now.latency.since(then.latency),
                now.batch_size.since(then.batch_size),
            )
            yield Rate(
                model=now.model,
                version=now.version,
                state=now.state,
                device=now.device,
                memory=now.memory,
                calls=now.calls,
                calls_per_second=round((now.calls - then.calls) / seconds, 1),
                errors_per_second=round((now.errors - then.errors) / seconds, 1),
                p50_us=_microseconds(latency.percentile(50)),
                p99_us=_microseconds(latency.percentile(99)),
                queue_us=_microseconds(now.queue.since(then.queue).mean),
                run_us=_microseconds(now.run.since(then.run).mean),
                batch_size=batches.mean and round(batches.mean, 2),
            )


def _unused(like: VersionUsage) -> VersionUsage:
    empty = dict.fromkeys(["latency", "queue", "run", "batch_size"], Histogram())
    return replace(like, calls=0, errors=0, **empty)


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e6, 1)
