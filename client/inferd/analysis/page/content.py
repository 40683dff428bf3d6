"""What the page says. page.js draws it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC

from msgspec import Struct

from inferd.analysis import report as reports
from inferd.analysis.columns import Call, read_columns
from inferd.analysis.format import Event, Header
from inferd.analysis.page import charts
from inferd.analysis.page.charts import Latency, Run, clipped
from inferd.analysis.page.tables import Table, tables
from inferd.analysis.report import Report
from inferd.units import format_duration, format_size

_MODELS = 6
"""The busiest models get charts. The tables have them all."""
_COLOURS = 6
_LISTED = 50


class Figure(Struct, frozen=True):
    label: str
    value: str
    note: str


class Finding(Struct, frozen=True):
    title: str
    stake: str
    message: str
    advice: str
    nodes: list[str]
    node_count: int


class Page(Struct, frozen=True, kw_only=True):
    title: str
    subtitle: str
    notices: list[str]
    figures: list[Figure]
    findings: list[Finding]
    latencies: list[Latency]
    hottest: list[str]
    """The operator types that have a colour of their own."""
    runs: list[Run]
    tables: list[Table]
    facts: list[tuple[str, str]]


def build_page(header: Header, report: Report, events: Callable[[], Iterable[Event]]) -> Page:
    busiest = _busiest(event for event in events() if event.cat != "op")
    models, started = report.models, f"{report.start_time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    return Page(
        title=", ".join(models) if 0 < len(models) <= 3 else f"Trace {report.id}",
        subtitle=" · ".join(filter(None, (started, report.host, report.device))),
        notices=list(_notices(report)),
        figures=list(_figures(report)),
        findings=[_finding(each, len(report.versions) > 1) for each in report.findings[:_LISTED]],
        latencies=[charts.latency(model, calls) for model, calls in busiest.items()],
        hottest=[clipped(row.op_type) for row in report.operators[:_COLOURS]],
        runs=list(_runs(report, busiest, events())),
        tables=tables(report),
        facts=list(_facts(header)),
    )


def _busiest(events: Iterable[Event]) -> dict[str, list[Call]]:
    """The answered requests of the models that have the most."""
    by_model = defaultdict[str, list[Call]](list)
    for call in sorted(read_columns(events).calls, key=lambda call: call.start_us):
        if call.latency_us is not None and not call.error:
            by_model[call.model].append(call)
    return dict(sorted(by_model.items(), key=lambda item: -len(item[1]))[:_MODELS])


def _runs(
    report: Report, busiest: Mapping[str, list[Call]], events: Iterable[Event]
) -> Iterator[Run]:
    chosen = {
        f"{model}: {label.lower()}" if len(busiest) > 1 else label: call
        for model, calls in busiest.items()
        for label, call in charts.typical(calls).items()
    }
    for (label, call), inside in zip(chosen.items(), _inside(chosen.values(), events), strict=True):
        if any(event.cat == "op" for event in inside):
            key = call.model, call.version
            modules = {n.node: n.module for n in report.nodes if (n.model, n.version) == key}
            yield charts.timeline(label, call, inside, modules)


def _inside(calls: Iterable[Call], events: Iterable[Event]) -> Iterable[list[Event]]:
    """The run and the operators of each call. Callers choose ids, so the time must match too."""
    found: list[tuple[Call, list[Event]]] = [(call, []) for call in calls]
    ids = {call.request_id for call, _ in found}
    for event in events:
        if event.cat in ("run", "op") and event.args.request_id in ids:
            for call, inside in found:
                during = 0 <= (event.ts or 0) - call.start_us <= (call.latency_us or 0)
                if during and event.args.request_id == call.request_id:
                    inside.append(event)
    return [inside for _, inside in found]


def _notices(report: Report) -> Iterator[str]:
    if not report.complete:
        yield f"This trace is incomplete: {report.problem or 'it was still being recorded'}."
    if report.dropped_runs:
        yield f"Runs that were dropped, and are not counted here: {report.dropped_runs:,}."
    elif not report.runs:
        yield "No traced model was called while this trace was recorded."
    yield from report.notes[:_LISTED]


def _figures(report: Report) -> Iterator[Figure]:
    failed = f", {report.failed_runs:,} failed" if report.failed_runs else ""
    yield Figure("Requests", f"{report.runs:,}", f"{report.profiled_requests:,} profiled{failed}")
    if (latency := report.latency).count:
        yield Figure("Median latency", _time(latency.p50_us), f"fastest {_time(latency.min_us)}")
        yield Figure("p99 latency", _time(latency.p99_us), f"slowest {_time(latency.max_us)}")
        yield Figure("Median wait", _time(report.queue.p50_us), f"p99 {_time(report.queue.p99_us)}")
    if (overhead := report.overhead) and overhead.added_us is not None and overhead.usual_us:
        usual = f"to a run of {_time(overhead.usual_us)}"
        yield Figure("Profiling added", _time(overhead.added_us), usual)
    if report.peak_bytes:
        yield Figure("Peak memory", format_size(report.peak_bytes), "in the allocator")


def _finding(finding: reports.Finding, name_model: bool) -> Finding:
    title = finding.kind.replace("_", " ").capitalize()
    whole = "time in operators" if finding.nodes else "latency"
    return Finding(
        title=f"{title} in {finding.model}, version {finding.version}" if name_model else title,
        stake=f"{_time(finding.at_stake_us)} at stake, {finding.share:.0%} of the {whole}",
        message=finding.message,
        advice=finding.advice,
        nodes=[clipped(name) for name in finding.nodes[:_LISTED]],
        node_count=len(finding.nodes),
    )


def _facts(header: Header) -> Iterator[tuple[str, str]]:
    yield "Trace", header.id
    yield "Host", header.host
    for host in header.hosts[:_LISTED]:
        yield host.address, ", ".join(filter(None, (host.name, host.device, host.problem)))
    for name, fact in header.device.items():
        if isinstance(fact, str | int):
            yield (
                "Device name" if name == "name" else name.replace("_", " ").capitalize(),
                str(fact),
            )
    yield "Software", ", ".join(f"{name} {version}" for name, version in header.versions.items())
    yield "Profiler", header.profiler
    for model in header.models[:_LISTED]:
        yield "Model", f"{model.name}, version {model.version}, on {model.provider}: {model.digest}"


def _time(microseconds: float) -> str:
    return format_duration(microseconds / 1e6)
