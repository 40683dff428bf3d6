"""Printing a trace's report, for `trace report` and `profile`."""

import sys
from typing import Annotated

import typer
from msgspec import Struct

from inferd.analysis.trace import tabular, timings
from inferd.analysis.trace.report import Finding, Overhead, Report
from inferd.cli import flags, output
from inferd.cli.commands.trace import tables
from inferd.cli.commands.trace.tables import si, title
from inferd.cli.tables import wrapped
from inferd.units import format_microseconds, format_size

_TOP, _TOP_OF_ONE_TABLE = 10, 25
_NAMED_NODES = 3


class View(Struct, frozen=True):
    by: tabular.By | None
    top: int
    depth: int | None
    as_csv: bool
    as_json: bool


def report_view(
    by: Annotated[
        tabular.By | None, typer.Option(help="Show one table, with percentiles, and not all.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help=f"How many rows to show: {_TOP}, or {_TOP_OF_ONE_TABLE} with --by. "
            "JSON and CSV have them all.",
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Add up the modules below this many levels."),
    ] = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print the table of --by as CSV; by default the nodes.")
    ] = False,
    as_json: flags.Json = False,
) -> View:
    if as_csv and as_json:
        raise typer.BadParameter("--csv and --json exclude each other")
    rows = (_TOP_OF_ONE_TABLE if by else _TOP) if top is None else top
    return View(by, rows, depth, as_csv, as_json)


def print_report(report: Report, view: View) -> None:
    if view.as_json:
        output.json(report)
    elif view.as_csv:
        sys.stdout.buffer.write(tabular.to_csv(report, view.by or "node").encode())
        sys.stdout.flush()
    else:
        _summary(report)
        if not view.by:
            _in_brief(report, view.top)
        elif view.by == "step":
            tables.steps(report.sessions, view.top)
        elif view.by in ("caller", "shape"):
            tables.groups(report, view.by, view.top)
        elif report.nodes:
            tables.in_full(report, view.by, view.top)


def _in_brief(report: Report, top: int) -> None:
    if report.latency.count:
        output.line()
        tables.latency(report)
    if facts := _facts(report):
        output.line()
        output.fields(facts)
    if report.hosts:
        tables.hosts(report.hosts)
    if report.sessions:
        tables.sessions(report.sessions)
    for finding in report.findings:
        _finding(finding, report)
    if report.slowest and top:
        # A trace of mostly unprofiled runs was taken to catch slow requests.
        mostly_profiled = 2 * report.profiled_requests > report.runs
        tables.requests(report, min(top, 3) if mostly_profiled else top)
    if report.nodes:
        tables.operators(report, max(top, _TOP))
        if top and len(report.modules) > len(report.versions):
            tables.modules(report, top)
        if top:
            tables.nodes(report, top)


def _summary(report: Report) -> None:
    models = f" of {', '.join(report.models)}" if report.models else ""
    output.heading(f"Trace {report.id}: {output.count(report.runs, 'run')}{models}")
    lines = []
    if not report.runs and not report.dropped_runs:
        lines.append("No traced model was called while it was recorded.")
    if report.failed_runs:
        lines.append(f"Failed: {output.count(report.failed_runs, 'run')}, not in the latencies.")
    if report.profiled_requests < report.runs - report.failed_runs:
        lines.append(f"Operators were timed in {report.profiled_requests:,} of the runs.")
    if report.dropped_runs:
        lines.append(f"Dropped: {output.count(report.dropped_runs, 'run')}, not counted here.")
    if not report.complete:
        lines.append(f"Incomplete: {report.problem or 'it was still being recorded'}.")
    for text in (*lines, *report.notes):
        for line in wrapped(text, 0):
            output.line(line)


def _facts(report: Report) -> dict[str, str | list[str]]:
    facts = {}
    if runs := report.profiled_runs:
        facts["Operators"] = (
            f"{format_microseconds(report.operators_us / runs)} of a mean profiled run, and "
            f"{format_microseconds(report.outside_operators_us / runs)} more outside them"
        )
    if gpu := report.gpu:
        facts["GPU"] = (
            f"{format_microseconds(gpu.kernel_us / gpu.runs)} of a mean timed run in "
            f"{output.count(round(gpu.kernels / gpu.runs), 'kernel')}, and "
            f"{format_microseconds(gpu.copy_us / gpu.runs)} in copies"
        )
    if report.overhead:
        facts["Measuring"] = _measuring(report.overhead)
    peaks = {"by a run's allocator": report.peak_bytes}
    peaks["resident in the engine"] = int(report.counter_peaks.get("engine memory", 0))
    if any(peaks.values()):
        facts["Peak memory"] = ", ".join(f"{format_size(n)} {of}" for of, n in peaks.items() if n)
    lines: dict[str, str | list[str]] = {key: wrapped(text, 13) for key, text in facts.items()}
    work = [
        (f"{title(each)}: " if len(report.versions) > 1 else "")
        + f"{si(each.macs)} multiply-adds a run, "
        + (f"{si(each.macs_per_request)} a request, " if each.macs_per_request < each.macs else "")
        + f"{si(each.parameters)} parameters, "
        + f"on {timings.short_name(each.provider)}"
        for each in report.versions
        if each.macs
    ]
    return lines | ({"Work": work} if work else {})


def _measuring(overhead: Overhead) -> str:
    writing = format_microseconds(overhead.writing_us)
    if overhead.added_us is None or overhead.usual_us is None:
        unknown = "added an unknown time, as no run like these was seen without it"
        return unknown + (f"; writing a profile took {writing}" if overhead.writing_us else "")
    usual = f"a run that usually takes {format_microseconds(overhead.usual_us)}"
    if overhead.added_us <= 0:
        return f"added less than the noise to {usual}"
    added = f"added {format_microseconds(overhead.added_us)} to {usual}"
    return added + (f"; writing the profile took {writing}" if overhead.writing_us else "")


def _finding(finding: Finding, report: Report) -> None:
    where = f" in {title(finding)}" if len(report.versions) > 1 else ""
    whole = "operator time" if finding.nodes else "latency"
    nodes = finding.nodes[:_NAMED_NODES]
    if more := len(finding.nodes) - len(nodes):
        nodes.append(f"and {more:,} more")
    output.line()
    output.heading(
        f"Finding: {finding.kind}{where}, "
        f"{format_microseconds(finding.at_stake_us)} at stake ({finding.share:.0%} of {whole})"
    )
    parts = {"  What": finding.message, "  Nodes": ", ".join(nodes), "  Try": finding.advice}
    output.fields({label: wrapped(text, 9) for label, text in parts.items()})
