"""Turning an engine's records, with onnxruntime's profiles in them, into a trace's events."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping

from msgspec.structs import replace

from inferd.analysis.trace.format import Args, Event
from inferd.analysis.trace.timings import CPU
from inferd_daemon.ipc.records import (
    CounterEvent,
    GpuActivity,
    ModelEvent,
    Profile,
    ProfileEvent,
    RequestEvent,
)
from inferd_daemon.traces import launches
from inferd_daemon.traces.profiles import Run, parse, profiled_runs, tensors


class Timeline:
    """One engine's part of a trace: a track for each lane, session, model and stream."""

    def __init__(
        self, pid: int, origin_ns: int, profiler: str, batch_counts: Mapping[str, int]
    ) -> None:
        """`batch_counts` says how many requests the spool has of each batch."""
        self._pid, self._origin_ns, self._profiler = pid, origin_ns, profiler
        self._tracks: dict[object, int] = {}
        self._awaiting: dict[int, list[list[RequestEvent]]] = defaultdict(list)
        """The requests of each run whose operators come in a `ProfileEvent`, by its origin."""
        self._batch_counts = batch_counts
        self._batches: dict[str, list[RequestEvent]] = defaultdict(list)
        """The batches that have requests still to come."""
        self.runs = 0
        self.lost_profiles = 0
        """The runs that succeeded and were profiled, but whose profile is empty."""

    def process(self, name: str) -> Event:
        return Event("M", "process_name", self._pid, 0, args=Args(name=name))

    def request(self, record: RequestEvent) -> Iterator[Event]:
        """The events of a batch come with its last request."""
        self.runs += 1
        requests = [record]
        if batch := record.batch:
            self._batches[batch.id].append(record)
            if len(self._batches[batch.id]) < self._batch_counts[batch.id]:
                return
            requests = sorted(self._batches.pop(batch.id), key=lambda each: each.arrival_ns)
        for request in requests:
            yield from self._arrival(request)
        profile = _profile(requests)
        if profile and self._profiler == "session":
            self._awaiting[profile.origin_ns].append([replace(r, feed=b"") for r in requests])
        else:
            runs = profiled_runs(parse(profile.data)) if profile else []
            self.lost_profiles += bool(profile and not runs and not record.error)
            yield from self._run(requests, runs[-1] if runs else None, own_profile=True)

    def profile(self, record: ProfileEvent) -> Iterator[Event]:
        """Give each request the nearest run on its thread. Call this after all requests."""
        origin_ns = record.profile.origin_ns
        by_thread = defaultdict[int, list[Run]](list)
        for run in profiled_runs(parse(record.profile.data)):
            by_thread[run.whole.tid].append(run)
        for requests in self._awaiting.pop(origin_ns, []):
            first = requests[0]
            start, end = ((ns - origin_ns) / 1000 for ns in first.run_ns or (0, 0))
            nearest = None if first.error else _nearest(by_thread[_run_thread(first)], start, end)
            self.lost_profiles += nearest is None and not first.error
            yield from self._run(requests, nearest, own_profile=False)

    def unmatched(self) -> Iterator[Event]:
        """The runs whose operators were lost, as they are in a crash."""
        for runs in self._awaiting.values():
            for requests in runs:
                yield from self._run(requests, None, own_profile=False)

    def model(self, record: ModelEvent) -> Iterator[Event]:
        # A version's compile can overlap another's load, and spans on one track must nest.
        key = record.model, record.version
        tid = yield from self._track(key, f"model {record.model}, version {record.version}")
        about = Args(model=record.model, version=record.version, detail=record.detail)
        if record.start_ns == record.end_ns:
            yield Event(
                "i", record.kind, self._pid, tid, "model", self._us(record.end_ns), None, about
            )
            return
        yield (
            whole := self._span("model", record.kind, tid, (record.start_ns, record.end_ns), about)
        )
        if record.profile:
            spans = sorted(parse(record.profile.data), key=lambda s: (s.ts, -s.dur))
            nest, offset = _Nest(whole), self._us(record.profile.origin_ns)
            for span in spans:
                ts, dur = nest.fit(offset + span.ts, span.dur)
                yield Event("X", span.name, self._pid, tid, "load", ts, dur, about)

    def counter(self, record: CounterEvent) -> Iterator[Event]:
        for name, value in record.values.items():
            ts = self._us(record.time_ns)
            yield Event("C", name, self._pid, 0, "counter", ts, None, Args(value=value))

    def _arrival(self, record: RequestEvent) -> Iterator[Event]:
        kind = f"session {record.session_id}" if record.session_id else "lane"
        name = f"{kind} of {record.caller or 'a gRPC caller'}"
        tid = yield from self._track(_lane(record), name)
        about = _about(record)
        details = replace(
            about,
            caller=record.caller,
            trace_id=record.traceparent[3:35],
            session_id=record.session_id,
            inputs=record.inputs,
            outputs=record.outputs,
            error=record.error,
            feed=record.feed,
            padding=record.padding,
            step=record.step,
        )
        yield self._span(
            "request", record.model, tid, (record.arrival_ns, record.answer_ns), details
        )
        if record.queue_ns:
            behind = replace(about, behind=record.behind)
            yield self._span("queue", "queue", tid, record.queue_ns, behind)

    def _run(
        self, requests: list[RequestEvent], run: Run | None, *, own_profile: bool
    ) -> Iterator[Event]:
        """Each request has the run on its track, and the first has the operators too."""
        record = requests[0]
        if not record.run_ns:
            return
        tid, about = self._tracks[_lane(record)], _about(record)
        if batch := record.batch:
            yield self._span("batch", f"batch of {batch.size}", tid, record.run_ns, _about(record))
        whole = self._span("run", "run", tid, record.run_ns, about)
        about.profiled, about.usual_us = _profile(requests) is not None, record.usual_ns // 1000
        if run:
            about.peak_bytes = max((op.args.mem_bytes_in_use for op in run.operators), default=0)
        gpu = next((each.gpu for each in requests if each.gpu), None)
        # The profile's time at the run's start. A session's profile counts from its load.
        zero = 0 if own_profile or not run else run.whole.ts
        if run and gpu:
            zero -= round(_delay(record, run, zero, gpu))
        if run and own_profile:
            about.writing_us = max((whole.dur or 0) + zero - run.whole.ts - run.whole.dur, 0)
        if gpu:
            about.gpu_problem = _gpu_problem(gpu)
        for each in requests:
            its = replace(about, request_id=each.request_id)
            yield replace(whole, tid=self._tracks[_lane(each)], args=its)
        operators = list(self._operators(record, run, whole, zero)) if run else []
        yield from operators
        if gpu:
            yield from self._gpu_work(record, gpu, operators)

    def _operators(
        self, record: RequestEvent, run: Run, whole: Event, zero: int
    ) -> Iterator[Event]:
        nest, offset = _Nest(whole), (whole.ts or 0) - zero
        for span in run.operators:
            args = Args(
                model=record.model,
                version=record.version,
                request_id=record.request_id,
                batch_id=whole.args.batch_id,
                node=span.node,
                op_type=span.args.op_name,
                provider=span.args.provider,
                inputs=tensors(span.args.input_type_shape),
                outputs=tensors(span.args.output_type_shape),
            )
            ts, dur = nest.fit(offset + span.ts, span.dur)
            yield Event("X", args.op_type, self._pid, whole.tid, "op", ts, dur, args)

    def _gpu_work(
        self, record: RequestEvent, gpu: GpuActivity, operators: list[Event]
    ) -> Iterator[Event]:
        """A span for each kernel and copy, with the node that was running when it was launched."""
        index = launches.OperatorIndex([_interval(op) for op in operators])
        about, free_at = _about(record), defaultdict[int, int](int)
        for work in sorted(gpu.work, key=lambda each: each.start_ns):
            tid = yield from self._track(("stream", work.stream), f"GPU stream {work.stream}")
            args = replace(
                about, stream=work.stream, gpu_ns=work.end_ns - work.start_ns, size=work.size or 0
            )
            if work.launch and work.launch[0] == _run_thread(record):
                middle_ns = (work.launch[1] + work.launch[2]) // 2
                if (found := index.at(self._us(middle_ns))) is not None:
                    op = operators[found].args
                    args.node, args.op_type, args.provider = op.node, op.op_type, op.provider
            # Kernels of one stream can overlap, and spans of one track must not.
            start = max(self._us(work.start_ns), free_at[tid])
            free_at[tid] = end = max(self._us(work.end_ns), start)
            name = launches.kernel_name(gpu.names[work.name])
            category = "kernel" if work.size is None else "memcpy"
            yield Event("X", name, self._pid, tid, category, start, end - start, args)

    def _track(self, key: object, name: str) -> Generator[Event, None, int]:
        if key not in self._tracks:
            # Perfetto takes a thread with its process's number for the main one.
            self._tracks[key] = tid = self._pid + len(self._tracks) + 1
            yield Event("M", "thread_name", self._pid, tid, args=Args(name=name))
        return self._tracks[key]

    def _span(self, cat: str, name: str, tid: int, span_ns: tuple[int, int], args: Args) -> Event:
        start, end = map(self._us, span_ns)
        return Event("X", name, self._pid, tid, cat, start, end - start, args)

    def _us(self, ns: int) -> int:
        """What began before the capture did, such as a load, is cut off at its start."""
        return max(ns - self._origin_ns, 0) // 1000


class _Nest:
    """Trims spans so that each lies inside those it starts in, which rounding can break."""

    def __init__(self, outer: Event) -> None:
        self._start = outer.ts or 0
        self._ends = [self._start + (outer.dur or 0)]

    def fit(self, ts: int, dur: int) -> tuple[int, int]:
        ends = self._ends
        while len(ends) > 1 and ends[-1] <= ts:
            ends.pop()
        ts = min(max(ts, self._start), ends[-1])
        ends.append(min(ts + dur, ends[-1]))
        return ts, ends[-1] - ts


def _nearest(runs: list[Run], start: float, end: float) -> Run | None:
    """The run inside a span, or else closest to it. A wait for the GIL can put it far inside."""

    def middle(run: Run) -> float:
        return run.whole.ts + run.whole.dur / 2

    after = bisect(runs, start, key=middle)
    neighbours = runs[max(after - 1, 0) : after + 1]
    return min(neighbours, key=lambda r: max(start - middle(r), middle(r) - end), default=None)


def _delay(record: RequestEvent, run: Run, zero: int, gpu: GpuActivity) -> float:
    """How much later than `zero` has them the operators ran, to judge by their launches."""
    start_ns, end_ns = record.run_ns or (0, 0)
    calls = [
        ((work.launch[1] - start_ns) / 1000, (work.launch[2] - start_ns) / 1000)
        for work in gpu.work
        if work.launch and work.launch[0] == _run_thread(record) and work.size is None
    ]
    launching = [span for span in run.operators if span.args.provider != CPU] or run.operators
    spans = [(span.ts - zero, span.ts - zero + span.dur) for span in launching]
    spare = (end_ns - start_ns) / 1000 - (run.whole.ts - zero + run.whole.dur)
    return launches.profile_delay(spans, calls, spare)


def _gpu_problem(gpu: GpuActivity) -> str:
    if gpu.lost:
        return "CUPTI dropped records, for lack of memory or because the work had not ended"
    return gpu.problem or ("" if gpu.work else "CUPTI recorded no work on the GPU")


def _interval(event: Event) -> launches.Interval:
    return event.ts or 0, (event.ts or 0) + (event.dur or 0)


def _run_thread(record: RequestEvent) -> int:
    return record.batch.thread if record.batch else record.thread


def _lane(record: RequestEvent) -> tuple[int, str]:
    return record.thread, record.session_id


def _profile(requests: list[RequestEvent]) -> Profile | None:
    return next((request.profile for request in requests if request.profile), None)


def _about(record: RequestEvent) -> Args:
    about = Args(model=record.model, version=record.version, request_id=record.request_id)
    if record.batch:
        about.batch_id, about.batch_size = record.batch.id, record.batch.size
    return about
