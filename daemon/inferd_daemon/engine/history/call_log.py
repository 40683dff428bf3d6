"""Noting every call's times, and summing them up for the history.

A call only packs its times into a list. Another thread sums the list with numpy, twice a second.
"""

import itertools
import struct
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from math import prod
from time import monotonic_ns
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from inferd.analysis.history.record import BUCKETS_PER_DOUBLING, MAX_SLOWEST, Calls, Detail
from inferd.errors import Cancelled, DeadlineExceeded, Error
from inferd.types import format_shape
from inferd.wire import dtypes
from inferd.wire.frames import HIGH, Tensor, TensorRef
from inferd_daemon.engine.history.contention import Contention, Floats, Runs
from inferd_daemon.engine.history.sampling import OperatorSampler, Source
from inferd_daemon.engine.residency.cache import Resident
from inferd_daemon.ipc.commands import Summary
from inferd_daemon.runtime.calls import Call

Shapes: TypeAlias = tuple[tuple[str, int, tuple[int, ...]], ...]
Kind: TypeAlias = tuple[Source, bool, float, Shapes]
"""What like calls share: their source, whether one may be sampled, their demand, their inputs."""

PLAIN, FAILED, TRACED, SAMPLED, LATE = range(5)
"""A late call timed out or was given up. Its time counts, or the worst slowdowns would not show."""
_NAMED_INPUTS, _LONGEST_NAME, _MOST_DIMENSIONS = 3, 40, 8
_MOST_RUNS = 50_000
"""For each model, of those that are kept to explain the waits of calls that have yet to end."""
_SLACK_NS = 100_000_000


class _Columns(NamedTuple):
    """Times are nanoseconds on the monotonic clock, but `held` is a length."""

    outcome: Floats
    size: Floats
    batch_size: Floats
    held: Floats
    arrival: Floats
    warm: Floats
    queued: Floats
    start: Floats
    end: Floats
    answer: Floats


_pack = struct.Struct(f"{len(_Columns._fields)}q").pack


def kind_of(call: Call) -> Kind:
    request, runner = call.request, call.runner
    declared = runner.signature.inputs
    shapes = [
        (name, declared[name].code or value.dtype, value.shape)
        for name, value in request.inputs.items()
        if (type(value) is Tensor or type(value) is TensorRef) and name in declared
    ]
    is_urgent = request.has_deadline or request.priority == HIGH
    source = runner.name, runner.version, call.caller.program or request.caller
    return source, not (is_urgent or call.session), runner.policy.demand, tuple(shapes)


def outcome_of(error: Error) -> int:
    return LATE if isinstance(error, Cancelled | DeadlineExceeded) else FAILED


class CallLog:
    def __init__(self, sampler: OperatorSampler, under_way: Callable[[], list[Call]]) -> None:
        self._sampler, self._under_way = sampler, under_way
        self._entries: list[Any] = []
        """A kind and then the packed times, for each call."""
        self._runs: dict[str, Runs] = {}
        self._details: dict[tuple[str, int], Detail] = {}
        self._summing = threading.Lock()

    def note(
        self, call: Call, kind: Kind, resident: Resident, answer_ns: int, outcome: int
    ) -> None:
        left_ns = answer_ns if outcome == LATE else 0
        times = _pack(
            outcome,
            0 if outcome == FAILED else call.size or call.input_size(),
            call.batch.size if call.batch else 1,
            call.held_ns,
            call.arrival_ns,
            resident.warm_since_ns,
            call.queued_ns or left_ns,
            call.slot_ns or left_ns,
            call.run_ns[1] if call.run_ns else left_ns,
            answer_ns,
        )
        self._entries += kind, times

    def take(self) -> Summary:
        """All that has been noted since the last time."""
        self.sum_up()
        with self._summing:
            details, self._details = self._details, {}
        return Summary([(*version, detail) for version, detail in details.items()])

    def sum_up(self) -> None:
        with self._summing:
            under_way, entries = self._under_way(), self._entries[:]
            del self._entries[: len(entries)]
            parts = [*self._sampler.take(), *self._sum(entries, under_way)]
            for version, part in parts:
                self._details[version] = Detail.merged([self._details.get(version, Detail()), part])
            oldest = min([monotonic_ns(), *(call.queued_ns for call in under_way)]) - _SLACK_NS
            kept = ((model, runs.ending_after(oldest)) for model, runs in self._runs.items())
            self._runs = {
                model: Runs(*(each[-_MOST_RUNS:] for each in runs))
                for model, runs in kept
                if runs.end.size
            }

    def _sum(
        self, entries: list[Any], under_way: list[Call]
    ) -> list[tuple[tuple[str, int], Detail]]:
        if not entries:
            return []
        numbers = defaultdict[Kind, int](itertools.count().__next__)
        of_call = np.fromiter(map(numbers.__getitem__, entries[::2]), np.intp)
        table = np.frombuffer(b"".join(entries[1::2]), np.int64).reshape(of_call.size, -1)
        kinds, counts = list(numbers), np.bincount(of_call).tolist()
        self._sampler.count((k[0], n) for k, n in zip(kinds, counts, strict=True) if k[1])

        demands = np.array([kind[2] for kind in kinds])
        versions = defaultdict[tuple[str, int], int](itertools.count().__next__)
        version_of_call = np.array([versions[kind[0][:2]] for kind in kinds])[of_call]
        found = {}
        for version, number in versions.items():
            own = version_of_call == number if len(versions) > 1 else slice(None)
            columns = _Columns(*table[own].T.astype(np.float64, order="C"))
            runs = Runs(columns.start, columns.end, demands[of_call[own]] / columns.batch_size)
            found[version] = of_call[own], columns, runs
            _add(self._runs, version[0], runs.ending_after(0))
        contention = self._contention(under_way)
        return [
            (version, _detail(version[0], kinds, *each, contention))
            for version, each in found.items()
        ]

    def _contention(self, under_way: list[Call]) -> Contention | None:
        """None if no run had another beside it."""
        runs, now = self._runs.copy(), monotonic_ns()
        for call in under_way:
            if (slot := call.slot) and not call.run_ns:
                run = slot.start_ns, now, call.runner.policy.demand / len(slot.calls)
                _add(runs, call.runner.name, Runs(*np.array(run, np.float64)[:, None]))
        first, *others = runs.values()
        is_serial = not others and (first.start[1:] >= first.end[:-1]).all()
        return None if is_serial or not any(e.end.size for e in runs.values()) else Contention(runs)


def _add(runs: dict[str, Runs], model: str, more: Runs) -> None:
    runs[model] = Runs.joined([runs[model], more]) if model in runs else more


def _detail(
    model: str,
    kinds: list[Kind],
    of_call: Any,
    calls: _Columns,
    runs: Runs,
    contention: Contention | None,
) -> Detail:
    lost, neighbours = contention.split(model, calls.queued, runs) if contention else (0.0, {})
    run, is_good = calls.end - calls.start, calls.outcome != FAILED
    is_late = calls.outcome == LATE
    figures = np.array(
        [
            is_good,
            is_good,
            calls.size,
            calls.batch_size,
            calls.outcome == TRACED,
            is_late,
            calls.answer - calls.arrival + calls.held,
            calls.held,
            np.maximum(calls.warm - calls.arrival, 0),
            calls.start - calls.queued,
            run,
            (run - lost) / calls.batch_size,
            *neighbours.values(),
        ]
    )
    figures *= is_good
    figures[1], figures[6:] = ~is_good, figures[6:] / 1000

    def group(number: int, sums: list[int]) -> Calls:
        (_, _, caller), _, _, shapes = kinds[number]
        own = len(sums) - len(neighbours)
        others = {name: us for name, us in zip(neighbours, sums[own:], strict=True) if us}
        values: list[Any] = [*sums[:own], others]
        return Calls(caller, _describe(shapes), *values)

    def groups(numbers: Any, sums: Any) -> list[Calls]:
        return list(map(group, numbers.tolist(), sums.T.round().astype(np.int64).tolist()))

    present = np.flatnonzero(np.bincount(of_call))
    by_kind = np.array([np.bincount(of_call, each)[present] for each in figures])
    latencies = figures[6] * (calls.outcome != SAMPLED)
    slowest = np.argpartition(-latencies, min(MAX_SLOWEST, latencies.size) - 1)[:MAX_SLOWEST]
    slowest = slowest[latencies[slowest] > 0]
    late = Counter((np.log2(latencies[is_late] + 1) * BUCKETS_PER_DOUBLING).astype(int).tolist())
    return Detail(
        groups(present, by_kind), groups(of_call[slowest], figures[:, slowest]), late=late
    )


@lru_cache(maxsize=256)
def _describe(shapes: Shapes) -> str:
    """The largest inputs by name, as a trace shows them: `x=float32[1,16]`."""
    largest = sorted(shapes, key=lambda each: (-prod(each[2][:_MOST_DIMENSIONS]), each[0]))
    del largest[_NAMED_INPUTS:]
    text = " ".join(
        f"{name[:_LONGEST_NAME]}={dtypes.NAMES.get(code, 'tensor')}"
        + format_shape(shape[:_MOST_DIMENSIONS])
        for name, code, shape in sorted(largest)
    )
    return text + (f" and {more} more" if (more := len(shapes) - len(largest)) else "")
