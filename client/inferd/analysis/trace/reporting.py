"""Building a trace's report from its events."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import pairwise
from statistics import fmean, median
from typing import TypeVar

import msgspec
import numpy as np

from inferd.analysis.findings import Evidence, Machine, diagnose
from inferd.analysis.graph.cost import parameters
from inferd.analysis.trace import timings
from inferd.analysis.trace.breakdown import Breakdown, Model
from inferd.analysis.trace.columns import Call, Version, one_per_run, read_columns
from inferd.analysis.trace.format import Event, Header
from inferd.analysis.trace.hosts import compare_hosts
from inferd.analysis.trace.report import (
    CallerTime,
    GpuTime,
    ModelTime,
    NodeTime,
    Overhead,
    Report,
    Request,
    SessionModelTime,
    Sessions,
    ShapeTime,
    StepTime,
    timed,
)
from inferd.analysis.trace.timings import percentiles
from inferd.units import format_duration

_Item = TypeVar("_Item", Call, NodeTime)
_Row = TypeVar("_Row", CallerTime, ShapeTime)

_SLOWEST = 10


def build_report(header: Header, events: Iterable[Event], depth: int | None = None) -> Report:
    columns = read_columns(events)
    calls, answered = columns.calls, _answered(columns.calls)
    profiled = [calls[index] for index in np.unique(columns.call)]
    calls_of, profiled_of = _by_version(calls), _by_version(profiled)
    traced = {(model.name, model.version): model for model in header.models}
    keys = sorted({*traced, *calls_of, *(site[:2] for site in columns.sites)})
    models = {key: Model(traced.get(key)) for key in keys}
    breakdown = Breakdown(columns, models)
    nodes = breakdown.nodes()
    nodes_of = _by_version(nodes)
    versions = [_version(k, models[k], calls_of[k], profiled_of[k], nodes_of[k]) for k in keys]
    machine = msgspec.convert(header.device, Machine)
    findings = [
        finding
        for key, model in models.items()
        for finding in diagnose(
            Evidence(
                *key,
                model.provider,
                machine,
                model.edges,
                nodes_of[key],
                calls_of[key],
                model.tuning,
            )
        )
    ]
    hosts, slow_hosts = compare_hosts(header, columns)
    operators_us = float(columns.self_us.sum())
    running_us = sum((call.run_us or 0) - call.writing_us for call in profiled)
    latencies = [call.latency_us or 0 for call in sorted(answered, key=lambda each: each.start_us)]
    requests = (call for call in calls if call.latency_us is not None)
    batched = [call for call in calls if call.batch_id]
    profiled_batches = {call.batch_id for call in profiled} - {""}
    beside_first = sum(c.batch_id in profiled_batches for c in batched) - len(profiled_batches)
    notes = *_capture_notes(header, calls, batched), *_notes(versions, nodes), *_gpu_notes(calls)
    notes += tuple(f"{m.name} is tuned {m.tuning.describe()}." for m in header.models if m.tuning)
    return Report(
        id=header.id,
        start_time=header.start_time,
        host=header.host,
        device=str(header.device.get("name", "")),
        models=sorted({name for name, _ in keys}),
        runs=header.runs,
        dropped_runs=header.dropped_runs,
        failed_runs=sum(version.failed_runs for version in versions),
        profiled_runs=len(profiled),
        profiled_requests=len(profiled) + beside_first,
        batches=len(one_per_run(batched)),
        batched_requests=len(batched),
        complete=header.complete,
        problem=header.problem,
        notes=list(dict.fromkeys(notes)),
        latency=percentiles(latencies),
        queue=percentiles([call.queue_us for call in answered]),
        run=percentiles([call.run_us for call in answered if call.run_us is not None]),
        operators_us=operators_us,
        outside_operators_us=max(running_us - operators_us, 0.0),
        gpu=_gpu_time(calls),
        overhead=_overhead(one_per_run(answered)),
        peak_bytes=max((version.peak_bytes for version in versions), default=0),
        counter_peaks=columns.counter_peaks,
        findings=sorted(findings + slow_hosts, key=lambda finding: -finding.at_stake_us),
        versions=versions,
        hosts=hosts,
        sessions=summarise(calls),
        operators=breakdown.operators(),
        modules=breakdown.modules(depth),
        nodes=nodes,
        callers=_groups(CallerTime, answered, lambda call: call.caller),
        shapes=_groups(ShapeTime, answered, lambda call: call.inputs),
        slowest=[*map(_request, nlargest(_SLOWEST, requests, lambda call: call.latency_us or 0))],
        latencies_us=latencies,
    )


def _groups(row: type[_Row], calls: Sequence[Call], key: Callable[[Call], str]) -> list[_Row]:
    groups = defaultdict[tuple[str, str], list[Call]](list)
    for call in calls:
        groups[key(call), call.model].append(call)
    whole_us = sum(call.latency_us or 0 for call in calls)
    rows = [
        row(
            *names,
            round(fmean(call.queue_us for call in own), 1),
            round(fmean(call.run_us or 0 for call in own), 1),
            **timed(percentiles([call.latency_us or 0 for call in own]), whole_us),
        )
        for names, own in groups.items()
    ]
    return sorted(rows, key=lambda each: -each.self_us)


def _by_version(items: Iterable[_Item]) -> dict[Version, list[_Item]]:
    grouped = defaultdict[Version, list[_Item]](list)
    for item in items:
        grouped[item.model, item.version].append(item)
    return grouped


def _answered(calls: Iterable[Call]) -> list[Call]:
    """Leave out failed requests, which are quick and would lower the percentiles."""
    return [call for call in calls if call.latency_us is not None and not call.error]


def _version(
    key: Version,
    model: Model,
    calls: Sequence[Call],
    profiled: Sequence[Call],
    nodes: Sequence[NodeTime],
) -> ModelTime:
    answered, failed = _answered(calls), sum(bool(call.error) for call in calls)
    macs = sum(node.macs * node.calls for node in nodes)
    return ModelTime(
        model=key[0],
        version=key[1],
        provider=model.provider,
        runs=len(answered) + failed,
        failed_runs=failed,
        profiled_runs=len(profiled),
        latency=percentiles([call.latency_us or 0 for call in answered]),
        queue=percentiles([call.queue_us for call in answered]),
        macs=macs // max(len(profiled), 1),
        macs_per_request=macs // max(sum(call.batch_size for call in profiled), 1),
        parameters=parameters(model.edges.nodes.values(), model.edges.weights),
        peak_bytes=max((call.peak_bytes for call in calls), default=0),
    )


def _gpu_time(calls: Iterable[Call]) -> GpuTime | None:
    if not (runs := [call for call in calls if call.kernels or call.copies]):
        return None
    return GpuTime(
        runs=len(runs),
        kernels=sum(call.kernels for call in runs),
        kernel_us=sum(call.kernel_ns for call in runs) / 1000,
        copies=sum(call.copies for call in runs),
        copy_us=sum(call.copy_ns for call in runs) / 1000,
    )


def _overhead(calls: Sequence[Call]) -> Overhead | None:
    """Compare each profiled run with the engine's usual time, or else with similar plain runs."""
    plain = defaultdict[object, list[int]](list)
    profiled = []
    for call in calls:
        if call.profiled:
            profiled.append(call)
        elif call.run_us is not None:
            plain[_work(call)].append(call.run_us)
    if not profiled:
        return None
    alike = {key: median(times) for key, times in plain.items()}
    usual = [(c, c.usual_us or alike.get(_work(c), 0)) for c in profiled]
    pairs = [(call, us) for call, us in usual if us]
    measured = [call for call, _ in pairs] or profiled
    return Overhead(
        profiled_us=median(call.run_us or 0 for call in measured),
        writing_us=median(call.writing_us for call in measured),
        usual_us=median(us for _, us in pairs) if pairs else None,
        added_us=median((call.run_us or 0) - us for call, us in pairs) if pairs else None,
    )


def _work(call: Call) -> object:
    return call.model, call.version, call.inputs, call.batch_size


def _capture_notes(header: Header, calls: Sequence[Call], batched: Sequence[Call]) -> Iterator[str]:
    if header.slower_than:
        yield (
            f"Only requests that took {format_duration(header.slower_than)} or more were kept, "
            "so the latencies are not those of all traffic."
        )
    elif header.slower_than is None and header.sample > 1:
        kinds = sorted({"session" if call.session_id else "request" for call in calls})
        yield f"One {' and one '.join(kinds) or 'request'} in {header.sample:,} was recorded."
    if header.slower_than and any(call.session_id for call in calls):
        yield "So the sessions lack their quicker steps."
    for host in header.hosts:
        for shown, own in host.versions.items():
            yield f"What {host.address} calls {own} is {shown} here."
    if batched:
        yield (
            f"{len(batched):,} of the requests ran in batches, of up to "
            f"{max(call.batch_size for call in batched):,}. A batch is one run, whose operators "
            "do the work of all its requests."
        )


def _notes(versions: Iterable[ModelTime], nodes: Sequence[NodeTime]) -> Iterator[str]:
    with_kernels = {(node.model, node.version) for node in nodes if node.gpu_us is not None}
    for version in versions:
        if (version.model, version.version) in with_kernels:
            yield (
                "A node's self time is its launch time, on the host. Its GPU time is that of the "
                "kernels and copies that it launched. Each timed run ran alone."
            )
        elif version.profiled_runs and timings.only_launches(version.provider):
            yield (
                f"On {timings.short_name(version.provider)}, node times are launch times rather "
                "than kernel times: the device's work shows in whatever waits for it."
            )
    for node in nodes:
        if node.fused:
            yield (
                f"{timings.short_name(node.provider)} fused a subgraph of {node.model} into one "
                "node, so the operators inside it have no times or costs of their own."
            )


def _gpu_notes(calls: Iterable[Call]) -> Iterator[str]:
    problems = Counter(call.gpu_problem for call in one_per_run(calls) if call.gpu_problem)
    for problem, runs in problems.items():
        yield f"In {runs:,} of the runs, kernel times are missing: {problem}."


def _request(call: Call) -> Request:
    return Request(
        request_id=call.request_id,
        model=call.model,
        version=call.version,
        caller=call.caller,
        host=call.host,
        inputs=call.inputs,
        start_us=call.start_us,
        latency_us=call.latency_us or 0,
        queue_us=call.queue_us,
        run_us=call.run_us or 0,
        batch_size=call.batch_size,
        profiled=call.profiled,
        error=call.error,
    )


def summarise(calls: Iterable[Call]) -> Sessions | None:
    """Split the time of sessions by model, by step, and into the pauses between steps."""
    by_id = defaultdict[str, list[Call]](list)
    for call in sorted(calls, key=lambda call: call.start_us):
        if call.session_id and call.latency_us is not None:
            by_id[call.session_id].append(call)
    if not (sessions := list(by_id.values())):
        return None
    pauses = [sum(_pause(*pair) for pair in pairwise(steps)) for steps in sessions]
    durations = [sum(map(_time, steps)) + us for steps, us in zip(sessions, pauses, strict=True)]
    whole_us = sum(durations)

    by_model = defaultdict[Version, dict[str, list[int]]](lambda: defaultdict(list))
    by_step = defaultdict[tuple[int, str, int], list[int]](list)
    for steps in sessions:
        for call in steps:
            by_model[call.model, call.version][call.session_id].append(_time(call))
            by_step[call.step, call.model, call.version].append(_time(call))
    models = [_model(key, list(times.values()), whole_us) for key, times in by_model.items()]
    return Sessions(
        count=len(sessions),
        partial=sum(len(steps) < steps[-1].step for steps in sessions),
        duration=percentiles(durations),
        between_us=sum(pauses),
        models=sorted(models, key=lambda row: -row.self_us),
        steps=[
            StepTime(*key, **timed(percentiles(times), whole_us))
            for key, times in sorted(by_step.items())
        ],
    )


def _time(call: Call) -> int:
    """A step's latency, less the writing of its profile, which can take as long as the step."""
    return max((call.latency_us or 0) - call.writing_us, 0)


def _pause(before: Call, after: Call) -> int:
    """The time between two consecutive steps, or 0 if steps between them are missing."""
    pause = after.start_us - before.start_us - (before.latency_us or 0)
    return max(pause, 0) if after.step == before.step + 1 else 0


def _model(key: Version, sessions: Sequence[list[int]], whole_us: int) -> SessionModelTime:
    return SessionModelTime(
        *key,
        first_us=median(times[0] for times in sessions),
        last_us=median(times[-1] for times in sessions),
        **timed(percentiles([us for times in sessions for us in times]), whole_us),
    )
