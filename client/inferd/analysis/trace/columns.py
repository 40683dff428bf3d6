"""A trace's events in one pass, with the operators as arrays: a million objects take a gigabyte."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from inferd.analysis.trace.format import Event, Padding
from inferd.analysis.trace.timings import Integers, exclusive

Version: TypeAlias = tuple[str, int]
"""A model's name and version."""


class Site(NamedTuple):
    """A node, as operator events name it."""

    model: str
    version: int
    node: str
    op_type: str
    provider: str


class Call(Struct, gc=False):
    """A request, with its wait and its run."""

    request_id: str
    model: str = ""
    version: int = 0
    caller: str = ""
    host: str = ""
    inputs: str = ""
    error: str = ""
    start_us: int = 0
    latency_us: int | None = None
    queue_us: int = 0
    behind: str = ""
    run_us: int | None = None
    profiled: bool = False
    usual_us: int = 0
    writing_us: int = 0
    peak_bytes: int = 0
    batch_id: str = ""
    batch_size: int = 1
    """The requests that its run answered, which the trace need not all have."""
    session_id: str = ""
    step: int = 0
    kernels: int = 0
    kernel_ns: int = 0
    copies: int = 0
    copy_ns: int = 0
    gpu_problem: str = ""
    padding: Padding | None = None


class Columns(Struct, frozen=True):
    """The arrays have an entry for each operator event: an index into a list, or a time."""

    sites: list[Site]
    shapes: list[tuple[str, str]]
    calls: list[Call]
    counter_peaks: dict[str, float]
    site: Integers
    shape: Integers
    call: Integers
    self_us: Integers
    gpu_ns: Counter[Site]
    """The time on the GPU of what each node launched."""


def read_columns(events: Iterable[Event]) -> Columns:
    sites = defaultdict[tuple[str, int, str, str, str], int](count().__next__)
    shapes = defaultdict[tuple[str, str], int](count().__next__)
    # Callers choose request ids, so two may share one. A request's own event starts a new call.
    latest: dict[tuple[int, int, str], int] = {}
    calls: list[Call] = []
    peaks: dict[str, float] = {}
    rows = array("q")
    gpu_ns = Counter[Site]()
    last_run: dict[tuple[int, str], Call] = {}
    for event in events:
        args, cat = event.args, event.cat
        if cat == "counter" and args.value is not None:
            peaks[event.name] = max(args.value, peaks.get(event.name, args.value))
        if cat in ("kernel", "memcpy"):  # They follow their run, on another track.
            if owner := last_run.get((event.pid, args.request_id)):
                _add_gpu_work(owner, event)
            if args.op_type:
                launcher = Site(args.model, args.version, args.node, args.op_type, args.provider)
                gpu_ns[launcher] += args.gpu_ns
        if cat not in ("op", "request", "queue", "run"):
            continue
        key = event.pid, event.tid, args.request_id
        call = latest.get(key)
        if call is None or (cat == "request" and calls[call].latency_us is not None):
            call = latest[key] = len(calls)
            calls.append(Call(args.request_id, args.model, args.version))
        duration = max(event.dur or 0, 0)
        if cat == "op":
            site = sites[args.model, args.version, args.node, args.op_type, args.provider]
            shape = shapes[args.inputs, args.outputs]
            rows.extend((event.pid, event.tid, event.ts or 0, duration, site, shape, call))
        else:
            _fill(calls[call], event, duration)
            last_run[event.pid, args.request_id] = calls[call]
    table = np.frombuffer(rows, dtype=np.int64).reshape(-1, 7)
    return Columns(
        sites=[Site(*site) for site in sites],
        shapes=list(shapes),
        calls=calls,
        counter_peaks=peaks,
        site=table[:, 4],
        shape=table[:, 5],
        call=table[:, 6],
        self_us=exclusive(table[:, :4]),
        gpu_ns=gpu_ns,
    )


def one_per_run(calls: Iterable[Call]) -> list[Call]:
    """Of a batch, only the first request, which is the one that has the operators."""
    firsts: dict[object, Call] = {}
    for index, call in enumerate(calls):
        firsts.setdefault(call.batch_id or index, call)
    return list(firsts.values())


def groups(keys: Integers) -> Iterator[Integers]:
    """The positions of each distinct key, from the lowest key up."""
    if keys.size:
        order = np.argsort(keys, kind="stable")
        yield from np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _add_gpu_work(call: Call, event: Event) -> None:
    if event.cat == "kernel":
        call.kernels, call.kernel_ns = call.kernels + 1, call.kernel_ns + event.args.gpu_ns
    else:
        call.copies, call.copy_ns = call.copies + 1, call.copy_ns + event.args.gpu_ns


def _fill(call: Call, event: Event, duration: int) -> None:
    args = event.args
    match event.cat:
        case "request":
            call.start_us, call.latency_us = event.ts or 0, duration
            call.caller, call.inputs, call.error = args.caller, args.inputs, args.error
            call.session_id, call.step, call.host = args.session_id, args.step, args.host
            call.padding = args.padding
        case "queue":
            call.queue_us, call.behind = duration, args.behind
        case "run":
            call.run_us, call.profiled, call.usual_us = duration, args.profiled, args.usual_us
            call.writing_us, call.peak_bytes = args.writing_us, args.peak_bytes
            call.batch_id, call.batch_size = args.batch_id, max(args.batch_size, 1)
            call.gpu_problem = args.gpu_problem
