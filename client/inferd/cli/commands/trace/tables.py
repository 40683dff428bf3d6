"""The tables of a report."""

import re
from collections.abc import Sequence
from typing import Protocol

from rich.text import Text

from inferd.analysis.graph.modules import module_of
from inferd.analysis.trace.report import (
    CallerTime,
    HostTime,
    ModuleTime,
    NodeTime,
    OperatorTime,
    Report,
    Request,
    Sessions,
    ShapeTime,
    Timed,
)
from inferd.analysis.trace.tabular import By
from inferd.analysis.trace.timings import Stats
from inferd.cli import output
from inferd.cli.tables import Cell, room, table
from inferd.units import format_microseconds, format_size

_FIGURES = (">CALLS", ">TOTAL", ">PER CALL", ">SHARE")
_SPREAD = (">MIN", ">P10", ">P50", ">P90", ">P99", ">MAX")
_NAMED_INPUTS = 3
_EIGHTHS = " ▏▎▍▌▋▊▉"
_HEAT = ((0.75, "red"), (0.4, "dark_orange"), (0.15, "yellow"), (0.0, "green"))


class _OfVersion(Protocol):
    @property
    def model(self) -> str: ...
    @property
    def version(self) -> int: ...


def latency(report: Report) -> None:
    rows = [("latency", report.latency), ("  queue", report.queue), ("  run", report.run)]
    if len(report.versions) > 1:
        rows += [(title(each), each.latency) for each in report.versions if each.latency.count]
    table(
        ["~", ">RUNS", *_SPREAD],
        (
            [name, f"{stats.count:,}", *map(format_microseconds, _spread(stats))]
            for name, stats in rows
        ),
    )


def requests(report: Report, top: int) -> None:
    rows = report.slowest[:top]
    _heading("Slowest requests", len(rows), report.runs)
    batch = [">BATCH"] if report.batches else []
    table(
        [
            "~REQUEST",
            ">LATENCY",
            ">QUEUE",
            *batch,
            "~HOST" if report.hosts else "~CALLER",
            "~INPUTS",
        ],
        (
            [
                _within(row, row.request_id, report),
                format_microseconds(row.latency_us),
                format_microseconds(row.queue_us),
                *(f"{row.batch_size:,}" for _ in batch),
                row.host or row.caller or "-",
                _inputs(row.inputs) + (f" failed: {row.error}" if row.error else ""),
            ]
            for row in rows
        ),
    )


def hosts(rows: Sequence[HostTime]) -> None:
    _heading("Hosts, the slowest first", len(rows), len(rows))
    table(
        ["~HOST", ">RUNS", ">FAILED", ">P50", ">P99", ">QUEUE P50", ">VS OTHERS", "~DEVICE"],
        (
            [
                row.address,
                f"{row.runs:,}",
                f"{row.failed_runs:,}",
                *(
                    format_microseconds(us) if row.latency.count else "-"
                    for us in (row.latency.p50_us, row.latency.p99_us, row.queue.p50_us)
                ),
                f"{row.against_others:.2f}x" if row.against_others else "-",
                row.device or "no trace",
            ]
            for row in rows
        ),
    )


def sessions(summary: Sessions) -> None:
    whole_us, top = summary.duration.total_us or 1, summary.models[0]
    partial = f", {summary.partial:,} traced only in part" if summary.partial else ""
    each = "" if summary.count == 1 else "a median of "
    output.line()
    output.heading(
        f"Time in {output.count(summary.count, 'session')} "
        f"({each}{format_microseconds(summary.duration.p50_us)}{partial})"
    )
    rows: list[list[Cell]] = [
        [
            title(row),
            f"{row.calls:,}",
            format_microseconds(row.self_us),
            f"{row.share:.1%}",
            *map(format_microseconds, (row.first_us, row.p50_us, row.last_us)),
            _bar(row, top, 16),
        ]
        for row in summary.models
    ]
    between = format_microseconds(summary.between_us), f"{summary.between_us / whole_us:.1%}"
    table(
        ["~MODEL", ">STEPS", ">TOTAL", ">SHARE", ">FIRST", ">MEDIAN", ">LAST", ""],
        [*rows, ["between steps", "", *between, "", "", "", ""]],
    )


def groups(report: Report, by: By, top: int) -> None:
    named: list[tuple[str, CallerTime | ShapeTime]] = [(r.caller or "-", r) for r in report.callers]
    if by == "shape":
        named = [(_inputs(row.inputs) or "-", row) for row in report.shapes]
    _heading(f"Latency by {by}", len(named[:top]), len(named))
    table(
        [f"~{by.upper()}", "MODEL", ">CALLS", ">SHARE", ">P50", ">P99", ">MAX", ">QUEUE", ">RUN"],
        (
            [
                name,
                r.model,
                f"{r.calls:,}",
                f"{r.share:.1%}",
                *map(format_microseconds, (r.p50_us, r.p99_us, r.max_us, r.queue_us, r.run_us)),
            ]
            for name, r in named[:top]
        ),
    )


def steps(summary: Sessions | None, top: int) -> None:
    if not summary:
        output.line("It has no sessions, and so no steps.")
        return
    rows = summary.steps[:top]
    _heading("Time by step", len(rows), len(summary.steps))
    slowest = max(summary.steps, key=lambda row: row.share)
    table(
        [">STEP", "~MODEL", ">CALLS", ">SHARE", ">MIN", ">P50", ">MAX", ""],
        (
            [
                f"{row.step:,}",
                title(row),
                f"{row.calls:,}",
                f"{row.share:.1%}",
                *map(format_microseconds, (row.min_us, row.p50_us, row.max_us)),
                _bar(row, slowest, 16),
            ]
            for row in rows
        ),
    )


def operators(report: Report, top: int) -> None:
    rows, width = report.operators[:top], 32 if room() >= 100 else 16
    _heading("Self time by operator type", len(rows), len(report.operators))
    table(
        ["~OPERATOR", *_FIGURES, *_gpu_heading(report), ""],
        (
            [row.op_type, *_figures(row), *_gpu(row, report), _bar(row, rows[0], width)]
            for row in rows
        ),
    )


def modules(report: Report, top: int) -> None:
    rows = report.modules[:top]
    runs = {title(each): each.profiled_runs or 1 for each in report.versions}
    _heading("Slowest modules", len(rows), len(report.modules))
    table(
        ["~MODULE", ">NODES", ">TOTAL", ">PER RUN", ">SHARE", ""],
        (
            [
                _module(row, report),
                f"{row.nodes:,}",
                format_microseconds(row.self_us),
                format_microseconds(row.self_us / runs[title(row)]),
                f"{row.share:.1%}",
                _bar(row, rows[0], 12),
            ]
            for row in rows
        ),
    )


def nodes(report: Report, top: int) -> None:
    rows = report.nodes[:top]
    _heading("Slowest nodes", len(rows), len(report.nodes))
    cells = [(row, _figures(row) + _gpu(row, report)) for row in rows]
    _node_table([*_FIGURES, *_gpu_heading(report)], cells, report)


def in_full(report: Report, by: By, top: int) -> None:
    """One table with its percentiles. They are bare microseconds, to leave room for the names."""
    named: Sequence[tuple[str, Timed]]
    if by == "operator":
        named = [(row.op_type, row) for row in report.operators]
    elif by == "module":
        named = [(_module(row, report), row) for row in report.modules]
    else:
        named = [(_within(row, row.node, report), row) for row in report.nodes]
    each = "run" if by == "module" else "call"
    _heading(f"Self time by {by}, and µs a {each}", len(named[:top]), len(named))
    gpu = [] if by == "module" else _gpu_heading(report)
    table(
        [f"~{by.upper()}", ">CALLS", ">TOTAL", ">SHARE", *gpu, *_SPREAD],
        (
            [name, f"{row.calls:,}", format_microseconds(row.self_us), f"{row.share:.1%}"]
            + _gpu(row, report)
            + [f"{us:,.0f}" for us in _spread(row)]
            for name, row in named[:top]
        ),
    )
    if by == "node":
        _costs(report, report.nodes[:top])


def si(number: float) -> str:
    """Three figures and a prefix, as `1.43 G`."""
    rounded = float(f"{number:.3g}")
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= scale:
            return f"{rounded / scale:g} {prefix}"
    return f"{rounded:g}"


def title(row: _OfVersion) -> str:
    return f"{row.model} v{row.version}"


def _inputs(shapes: str) -> str:
    """List only the first few inputs, since a decoder has dozens."""
    inputs = re.split(r"(?<=[\])]) ", shapes)
    more = len(inputs) - _NAMED_INPUTS
    return f"{' '.join(inputs[:_NAMED_INPUTS])} and {more} more" if more > 1 else shapes


def _costs(report: Report, rows: Sequence[NodeTime]) -> None:
    _heading("Cost of a call", len(rows), len(report.nodes))
    columns = (">MULT-ADDS", ">PARAMS", ">BYTES", ">GFLOP/S")
    _node_table(columns, [(row, _cost(row)) for row in rows], report)


def _cost(row: NodeTime) -> list[str]:
    return [
        si(row.macs) if row.macs else "-",
        si(row.parameters) if row.parameters else "-",
        format_size(row.bytes_moved) if row.bytes_moved else "-",
        "-" if row.gflops is None else f"{row.gflops:,.1f}",
    ]


def _node_table(
    columns: Sequence[str], rows: Sequence[tuple[NodeTime, list[str]]], report: Report
) -> None:
    """The end of a name repeats the operator, so that is cut short before the name is folded."""
    headings = ["OPERATOR", *columns]
    rest = [[row.op_type, *cells] for row, cells in rows]
    taken = zip([each.lstrip(">") for each in headings], *rest, strict=True)
    width = room() - sum(max(map(len, column)) + 2 for column in taken)

    def name(row: NodeTime) -> str:
        whole = _within(row, row.node, report)
        module = _within(row, module_of(row.node), report)
        cut = "/" in row.node and len(module) < width - 1 < len(whole) - 1
        return whole[: width - 1] + ("…" if output.has_unicode() else "~") if cut else whole

    table(
        ["~NODE", *headings],
        ([name(row), *cells] for (row, _), cells in zip(rows, rest, strict=True)),
    )


def _heading(text: str, shown: int, total: int) -> None:
    output.line()
    output.heading(f"{text} ({shown:,} of {total:,})" if shown < total else text)


def _within(row: ModuleTime | NodeTime | Request, name: str, report: Report) -> str:
    return f"{title(row)}: {name}" if len(report.versions) > 1 else name


def _module(row: ModuleTime, report: Report) -> str:
    return _within(row, row.module or "(unnamed)", report)


def _figures(row: Timed) -> list[str]:
    per_call = row.self_us / row.calls
    return [
        f"{row.calls:,}",
        format_microseconds(row.self_us),
        format_microseconds(per_call),
        f"{row.share:.1%}",
    ]


def _gpu_heading(report: Report) -> list[str]:
    return [">GPU TIME"] if report.gpu else []


def _gpu(row: Timed, report: Report) -> list[str]:
    """The cell under `_gpu_heading`, if there is one."""
    if not (report.gpu and isinstance(row, OperatorTime | NodeTime)):
        return []
    return ["-" if row.gpu_us is None else format_microseconds(row.gpu_us)]


def _spread(row: Stats | Timed) -> tuple[float, ...]:
    return row.min_us, row.p10_us, row.p50_us, row.p90_us, row.p99_us, row.max_us


def _bar(row: Timed, hottest: Timed, width: int) -> Text:
    """A bar whose length and colour compare a row with the hottest of its table."""
    heat = max(row.share / hottest.share, 0) if hottest.share > 0 else 0
    whole, eighths = divmod(round(heat * width * 8), 8)
    bar = "█" * whole + _EIGHTHS[eighths].strip() if output.has_unicode() else "#" * whole
    return Text(bar, style=next(colour for least, colour in _HEAT if heat >= least))
