"""Timing the operators of a few runs for the history, with no capture."""

import gzip
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from time import monotonic_ns
from typing import TypeAlias
from weakref import WeakKeyDictionary

from inferd.analysis.history.record import Detail
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.engine.tracing.tracer import Tracer
from inferd_daemon.runtime.calls import Call
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.sinks import Interest, Record, RequestEvent, Sink
from inferd_daemon.traces.profiles import parse, profiled_runs

Source: TypeAlias = tuple[str, int, str]
"""A model, its version, and a caller."""

_SHARE_OF_TIME = 0.002
_MOST_SOURCES = 1024
_LARGEST_PROFILE = 16 << 20
_COST_PER_OPERATOR_NS = 20_000
"""What a profile takes for each operator, at the least. A run's own noise can hide it."""
_LOOPS = (b'"op_type":"Loop"', b'"op_type":"Scan"', b'Search"', b'"op_type":"Sampling"')
"""A profile takes 2 kB of memory for each operator that runs, and a loop's inputs set how many."""


class OperatorSampler(Sink):
    """Chooses a source whose next call is profiled, and reads the profile on another thread."""

    def __init__(self, tracer: Tracer, warm: Callable[[], list[Runner]], one_in: int) -> None:
        self._tracer, self._warm, self.one_in = tracer, warm, one_in
        self._sink = AttachedSink("history", self, max_size=_LARGEST_PROFILE)
        self.due: set[Source] = set()
        """At most one. Calls read it with no lock."""
        self._calls_since = Counter[Source]()
        self._events = deque[RequestEvent]()
        self._not_before_ns = 0
        self._has_loops = WeakKeyDictionary[Runner, bool]()

    def claim(self, call: Call, source: Source) -> tuple[AttachedSink, Interest] | None:
        """If this is the call to profile, what to tell the tracer."""
        if call.runner.first_profile and call.runner.policy.calls:
            return None  # Its first profiled run would hold up the others.
        try:
            self.due.remove(source)
        except KeyError:
            return None
        call.may_batch, self._calls_since[source] = False, 0
        return self._sink, Interest(operators=True)

    def record(self, record: Record) -> None:
        if isinstance(record, RequestEvent):
            self._events.append(record)

    def count(self, calls: Iterable[tuple[Source, int]]) -> None:
        """Take the latest counts of calls that may be sampled, and choose among their sources."""
        self.due.clear()
        if not self.one_in or self._tracer.profiler.name != "run":
            return
        if len(self._calls_since) > _MOST_SOURCES:
            self._calls_since = Counter[Source]()
        ripe = set()
        for source, count in calls:
            self._calls_since[source] += count
            if self._calls_since[source] >= self.one_in:
                ripe.add(source)
        if ripe and not self._sink.pending and monotonic_ns() >= self._not_before_ns:
            wanted = {source[:2] for source in ripe}
            runners = (each for each in self._warm() if (each.name, each.version) in wanted)
            fit = {(each.name, each.version) for each in runners if self._can_sample(each)}
            if ripe := {source for source in ripe if source[:2] in fit}:
                self.due.add(max(ripe, key=self._calls_since.__getitem__))

    def take(self) -> Iterator[tuple[tuple[str, int], Detail]]:
        while self._events:
            event, began_ns = self._events.popleft(), monotonic_ns()
            runs = profiled_runs(parse(event.profile.data)) if event.profile else []
            operators, times = runs[-1].operators if runs else [], Counter[str]()
            for span in operators:
                if span.args.op_name != "If":  # The operators in its branch have their own spans.
                    times[span.args.op_name] += span.dur
            start_ns, end_ns = event.run_ns or (0, 0)
            added_ns = end_ns - start_ns - (event.usual_ns or times.total() * 1000)
            cost_ns = max(added_ns, len(operators) * _COST_PER_OPERATOR_NS)
            cost_ns += monotonic_ns() - began_ns
            self._not_before_ns = monotonic_ns() + int(cost_ns / _SHARE_OF_TIME)
            if times and not event.error:
                yield (event.model, event.version), Detail(sampled=1, operators_us={**times})

    def _can_sample(self, runner: Runner) -> bool:
        if runner not in self._has_loops:
            graph = gzip.decompress(runner.artifact.graph)
            self._has_loops[runner] = any(loop in graph for loop in _LOOPS)
        return self._tracer.profiler.can_time(runner.artifact) and not self._has_loops[runner]
