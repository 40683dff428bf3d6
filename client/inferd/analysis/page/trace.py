"""The page of a trace's report, whose content trace.js draws.

A table's cells are bare values, which page.js sorts and formats by the kind of their column.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from typing import Literal, TypeAlias

from msgspec import Struct

from inferd.analysis.page import assemble, charts
from inferd.analysis.page.charts import Latency, Run, clipped
from inferd.analysis.trace import report as reports
from inferd.analysis.trace.columns import Call, read_columns
from inferd.analysis.trace.format import Event, Header
from inferd.analysis.trace.report import HostTime, Report, Sessions, Timed
from inferd.units import format_microseconds, format_size

_ROWS = 1000

Kind: TypeAlias = Literal[
    "text", "name", "operator", "share", "count", "time", "amount", "bytes", "rate"
]

_MODELS = 6
"""The busiest models get charts. The tables have them all."""
_COLOURS = 6
_LISTED = 50


class Column(Struct, frozen=True):
    label: str
    kind: Kind


class Table(Struct, frozen=True):
    label: str
    caption: str
    columns: list[Column]
    rows: list[list[str | float | None]]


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


_COLUMNS = {
    "model": Column("Model", "text"),
    "version": Column("Version", "count"),
    "node": Column("Node", "name"),
    "module": Column("Module", "name"),
    "op_type": Column("Operator", "operator"),
    "share": Column("Share", "share"),
    "self_us": Column("Self time", "time"),
    "gpu_us": Column("GPU time", "time"),
    "calls": Column("Calls", "count"),
    "nodes": Column("Nodes", "count"),
    **{f"{at}_us": Column(at, "time") for at in ("min", "p10", "p50", "p90", "p99", "max")},
    "caller": Column("Caller", "name"),
    "inputs": Column("Inputs", "name"),
    "queue_us": Column("Queue", "time"),
    "run_us": Column("Run", "time"),
    "step": Column("Step", "count"),
    "first_us": Column("First step", "time"),
    "last_us": Column("Last step", "time"),
    "macs": Column("Mult-adds", "amount"),
    "parameters": Column("Parameters", "amount"),
    "bytes_moved": Column("Moved", "bytes"),
    "gflops": Column("GFLOP/s", "rate"),
}


def render(header: Header, report: Report, events: Callable[[], Iterable[Event]]) -> str:
    """`events` is called for each pass over the trace, which is never held in memory as a whole."""
    page = build_page(header, report, events)
    return assemble("trace", page.title, page)


def build_page(header: Header, report: Report, events: Callable[[], Iterable[Event]]) -> Page:
    busiest = _busiest(event for event in events() if event.cat in ("request", "queue", "run"))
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


def tables(report: Report) -> list[Table]:
    others = [*_of_hosts(report.hosts), *_of_sessions(report.sessions), *_of_requests(report)]
    if not report.nodes:
        return others
    owner = "model version " if len(report.versions) > 1 else ""
    spread = "min_us p10_us p50_us p90_us p99_us max_us"
    of_calls = "Percentiles are of single calls."
    times = "share self_us gpu_us calls" if report.gpu else "share self_us calls"
    return [
        _table("Operators", of_calls, report.operators, f"op_type {times} {spread}"),
        _table(
            "Modules",
            "Percentiles are of a module's time in one run.",
            report.modules,
            f"{owner}module share self_us nodes {spread}",
        ),
        _table(
            "Nodes",
            f"{of_calls} Costs are those of a mean call.",
            report.nodes,
            f"{owner}node op_type {times} p50_us p99_us macs parameters bytes_moved gflops",
        ),
        *others,
    ]


def _of_requests(report: Report) -> list[Table]:
    if not report.slowest:
        return []
    columns = [Column("Request", "text"), Column("Model", "text")]
    columns += [Column(label, "time") for label in ("Latency", "Queue", "Run")]
    columns += [Column("Batch", "count"), Column("Caller", "text"), Column("Inputs", "name")]
    fields = ["request_id", "model", "latency_us", "queue_us", "run_us", "batch_size"]
    rows = [
        [
            *(_cell(getattr(each, field)) for field in fields),
            _cell(each.host or each.caller),
            _cell(each.inputs + (each.error and f" failed: {each.error}")),
        ]
        for each in report.slowest
    ]
    caption = "Times are latencies, but those of the queue and the run are means."
    figures = "model share calls p50_us p99_us max_us queue_us run_us"
    return [
        Table("Slowest requests", f"Of {report.runs:,} requests.", columns, rows),
        _table("Callers", caption, report.callers, f"caller {figures}"),
        _table("Shapes", caption, report.shapes, f"inputs {figures}"),
    ]


def _of_hosts(hosts: Sequence[HostTime]) -> list[Table]:
    columns = [Column("Host", "text"), Column("Against others", "rate"), Column("Runs", "count")]
    columns += [Column(label, "time") for label in ("p50", "p99", "Queue p50")]
    rows: list[list[str | float | None]] = [
        [h.address, h.against_others, h.runs]
        + [
            us if h.latency.count else None
            for us in (h.latency.p50_us, h.latency.p99_us, h.queue.p50_us)
        ]
        for h in hosts
    ]
    caption = "A host's latency is set against that of the others on the same work."
    return [Table("Hosts", caption, columns, rows)] if hosts else []


def _of_sessions(sessions: Sessions | None) -> list[Table]:
    if not sessions:
        return []
    between = sessions.between_us / (sessions.duration.total_us or 1)
    shares = f"Shares are of the sessions' time, of which {between:.1%} passed between steps."
    steps = sorted(sessions.steps, key=lambda row: -row.self_us)
    figures = "model version share self_us calls"
    return [
        _table("Sessions", shares, sessions.models, f"{figures} first_us p50_us last_us"),
        _table("Steps", shares, steps, f"step {figures} min_us p50_us max_us"),
    ]


def _table(label: str, caption: str, rows: Sequence[Timed], fields: str) -> Table:
    if len(rows) > _ROWS:
        caption += f" These are the {_ROWS:,} with the most time, of {len(rows):,}."
    cells = [[_cell(getattr(row, field)) for field in fields.split()] for row in rows[:_ROWS]]
    return Table(label, caption, [_COLUMNS[field] for field in fields.split()], cells)


def _cell(value: str | float | None) -> str | float | None:
    return (clipped(value) or "(none)") if isinstance(value, str) else value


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
        yield Figure(
            "Median latency",
            format_microseconds(latency.p50_us),
            f"fastest {format_microseconds(latency.min_us)}",
        )
        yield Figure(
            "p99 latency",
            format_microseconds(latency.p99_us),
            f"slowest {format_microseconds(latency.max_us)}",
        )
        yield Figure(
            "Median wait",
            format_microseconds(report.queue.p50_us),
            f"p99 {format_microseconds(report.queue.p99_us)}",
        )
    if (overhead := report.overhead) and overhead.added_us is not None and overhead.usual_us:
        usual = f"to a run of {format_microseconds(overhead.usual_us)}"
        yield Figure("Profiling added", format_microseconds(overhead.added_us), usual)
    if gpu := report.gpu:
        yield Figure(
            "GPU time a run",
            format_microseconds((gpu.kernel_us + gpu.copy_us) / gpu.runs),
            f"{format_microseconds(gpu.copy_us / gpu.runs)} of it in copies",
        )
    if report.peak_bytes:
        yield Figure("Peak memory", format_size(report.peak_bytes), "in the allocator")


def _finding(finding: reports.Finding, name_model: bool) -> Finding:
    title = finding.kind.replace("_", " ").capitalize()
    whole = "time in operators" if finding.nodes else "latency"
    at_stake = format_microseconds(finding.at_stake_us)
    return Finding(
        title=f"{title} in {finding.model}, version {finding.version}" if name_model else title,
        stake=f"{at_stake} at stake, {finding.share:.0%} of the {whole}",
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
