"""What the history holds for one version in one step, as the daemon stores it and sends it.

Every figure is a sum, so that steps can be merged. The structs are stored as MessagePack arrays,
so a new field goes at the end, with a default.
"""

import bisect
import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from operator import attrgetter
from typing import Any, Self, TypeAlias

from msgspec import Struct, msgpack
from msgspec.structs import astuple, replace

from inferd.errors import InvalidArgument
from inferd.units import format_duration

BUCKETS_PER_DOUBLING = 16
MAX_GROUPS, MAX_SLOWEST = 24, 5
OTHERS, ABOUT = "(others)", "about "
_MAX_NAMES = 6
_MAX_OPERATORS = 24

Latencies: TypeAlias = Mapping[int, int]
"""How many calls succeeded in each bucket of latency. See `microseconds`."""


class Calls(Struct, frozen=True, array_like=True, gc=False):
    """One caller's calls with one shape of inputs.

    `count`, the sizes and the times are of those that succeeded or were late.
    """

    caller: str = ""
    inputs: str = ""
    count: int = 0
    errors: int = 0
    size: int = 0
    """The bytes in their inputs."""
    batch_size: int = 0
    traced: int = 0
    """How many had their operators timed for a capture, which slows a run."""
    late: int = 0
    """How many timed out, or were given up. They are not among the `errors`."""
    latency_us: int = 0
    held_us: int = 0
    """The wait in the daemon, for an engine to start or the model to compile."""
    load_us: int = 0
    queue_us: int = 0
    run_us: int = 0
    alone_us: int = 0
    """The part of `run_us` that is left after the shares of other calls that ran at the time."""
    neighbours_us: dict[str, float] = {}
    """The time in the queue and the run that went to other models' runs, by model."""

    def mean(self, total: float) -> float:
        return total / self.count if self.count else 0.0

    @property
    def service_us(self) -> int:
        """The latency, less all waiting and sharing: what the calls would take one at a time."""
        waits = self.held_us + self.load_us + self.queue_us + self.run_us - self.alone_us
        return self.latency_us - waits


class Readings(Struct, frozen=True, array_like=True, gc=False):
    """The state of the engine's machine, in seconds. CPU times are summed over the cores."""

    seconds: float = 0.0
    cores: float = 0.0
    """The time of all the cores that the engine may use."""
    engine_cpu: float = 0.0
    waiting: float = 0.0
    """How long the engine's threads were ready to run, and had no core."""
    throttled: float = 0.0
    """How long a cgroup's quota held them back."""
    pressure: float = 0.0
    """How long any task of the engine's cgroup, or else of the machine, waited for a core."""
    other_cpu: float = 0.0
    """What other processes took of the engine's cores."""
    stolen: float = 0.0
    """What a hypervisor took of them."""
    processes: dict[str, float] = {}
    """The busiest other processes, while the engine was short of cores."""
    gpu_seconds: float = 0.0
    """The part of `seconds` for which there are figures of a GPU."""
    gpu_busy: float = 0.0
    gpu_throttled: dict[str, float] = {}
    """By reason."""
    gpu_processes: dict[str, float] = {}
    """Other processes on the GPU."""


class Detail(Struct, frozen=True, array_like=True):
    calls: Sequence[Calls] = ()
    slowest: Sequence[Calls] = ()
    """Single calls, the slowest first."""
    sampled: int = 0
    """The runs whose operators were timed."""
    operators_us: dict[str, float] = {}
    readings: Readings = Readings()
    late: dict[int, int] = {}
    """The latencies of the late calls."""

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """One for them all, of a bounded size."""
        slowest = (call for part in parts for call in part.slowest)
        return cls(
            bounded([calls for part in parts for calls in part.calls]),
            nlargest(MAX_SLOWEST, slowest, attrgetter("latency_us")),
            sum(part.sampled for part in parts),
            by_name((part.operators_us for part in parts), _MAX_OPERATORS),
            total_readings([part.readings for part in parts]),
            sum((Counter(part.late) for part in parts), Counter()),
        )

    def encode(self) -> bytes:
        return zlib.compress(msgpack.encode(self))


class Step(Struct, frozen=True, dict=True):
    """A row of the history. Those that release 0.1.0 wrote have no detail."""

    start: float
    """In seconds since 1970."""
    seconds: float
    model: str
    version: int
    calls: int
    errors: int
    encoded_latencies: bytes
    encoded_detail: bytes

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @cached_property
    def latencies(self) -> Latencies:
        return _decode_latencies(self.encoded_latencies)

    @cached_property
    def detail(self) -> Detail:
        data = self.encoded_detail
        return _decode_detail(zlib.decompress(data)) if data else Detail()


_decode_latencies = msgpack.Decoder(dict[int, int]).decode
_decode_detail = msgpack.Decoder(Detail).decode


def microseconds(bucket: int) -> float:
    """The middle of a bucket's range of latency."""
    return math.pow(2, (bucket + 0.5) / BUCKETS_PER_DOUBLING) - 1


def percentiles(latencies: Latencies, *shares: float) -> list[float]:
    """In microseconds, or none at all if there are no calls."""
    buckets = sorted(latencies)
    up_to = list(itertools.accumulate(latencies[bucket] for bucket in buckets))
    ranks = [math.ceil(up_to[-1] * share) for share in shares] if up_to else []
    return [round(microseconds(buckets[bisect.bisect_left(up_to, rank)]), 1) for rank in ranks]


def pooled(steps: Iterable[Step]) -> Counter[int]:
    latencies = Counter[int]()
    for step in steps:
        latencies.update(step.latencies)
    return latencies


def total(groups: Sequence[Calls]) -> Calls:
    """The sum of some groups, under the caller and the inputs of the one with most calls."""
    if len(groups) < 2:
        return groups[0] if groups else Calls()
    chief = max(groups, key=attrgetter("count"))
    return Calls(chief.caller, chief.inputs, *_sums(astuple(each)[2:] for each in groups))


def total_readings(readings: Sequence[Readings]) -> Readings:
    return Readings(*_sums(map(astuple, readings)))


def grouped(groups: Iterable[Calls], key: Callable[[Calls], Hashable]) -> list[Calls]:
    """The total for each key, with the most time first."""
    found = defaultdict[Hashable, list[Calls]](list)
    for each in groups:
        found[key(each)].append(each)
    return sorted(map(total, found.values()), key=lambda each: -each.latency_us)


def size_class(calls: Calls) -> int:
    """Each class is twice the last."""
    return round(calls.mean(calls.size)).bit_length()


def shape_key(groups: Iterable[Calls]) -> Callable[[Calls], Hashable]:
    """What tells these groups' inputs apart. A merged group's shape is only its commonest."""
    is_vague = any(each.inputs.startswith(ABOUT) for each in groups)
    return size_class if is_vague else attrgetter("inputs")


def period_start(start: float, length: float) -> float:
    """That of the period which holds a step. Rounding may put a step's start a little early."""
    return (start + 1e-3) // length * length


def check_step(step: float, finest: float) -> None:
    multiple = step / finest
    if not (step > 0 and (step % 60 == 0 or abs(multiple - round(multiple)) < 1e-6)):
        raise InvalidArgument(
            "a history's step is a whole number of minutes, such as 1m or 1h, or of the "
            f"daemon's own steps of {format_duration(finest)}"
        )


def bounded(groups: Sequence[Calls]) -> list[Calls]:
    """Merge the groups: shapes of about one size if they are too many, and then minor callers."""
    merged = grouped(groups, lambda each: (each.caller, each.inputs, size_class(each)))
    for callers in (MAX_GROUPS, _MAX_NAMES, 1, 0):
        if len(merged) <= MAX_GROUPS:
            break
        named = {each.caller for each in grouped(merged, attrgetter("caller"))[:callers]}
        vague = (
            replace(
                each,
                caller=each.caller if each.caller in named else OTHERS,
                inputs=ABOUT + each.inputs.removeprefix(ABOUT),
            )
            for each in merged
        )
        merged = grouped(vague, lambda each: (each.caller, size_class(each)))
    return merged


def by_name(parts: Iterable[Mapping[str, float]], most: int = _MAX_NAMES) -> dict[str, float]:
    """Sum the parts, the largest first. The names beyond the limit become `OTHERS`."""
    sums = defaultdict[str, float](float)
    for part in parts:
        for name, value in part.items():
            sums[name] += value
    names = sorted(sums.keys() - {OTHERS}, key=lambda name: (-sums[name], name))
    rest = sums[OTHERS] + sum(sums[name] for name in names[most:])
    return {name: sums[name] for name in names[:most]} | ({OTHERS: rest} if rest else {})


def _sums(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    columns = zip(*rows, strict=True)
    return [by_name(each) if isinstance(each[0], dict) else sum(each) for each in columns]
