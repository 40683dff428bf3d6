"""Drawing the report of a trace."""

import sys
from typing import Annotated

import typer
from rich.text import Text

from inferd.analysis.report import NodeTime, OperatorTime, Report
from inferd.cli import output
from inferd.cli.tables import Cell, room, table
from inferd.units import format_duration

DEFAULT_TOP = 10
Top = Annotated[
    int, typer.Option(metavar="N", min=0, help="How many nodes to show. JSON has them all.")
]

_EIGHTHS = " ▏▎▍▌▋▊▉"
_HEAT = ((0.75, "red"), (0.4, "dark_orange"), (0.15, "yellow"), (0.0, "green"))


def print_report(report: Report, top: int, as_json: bool) -> None:
    if as_json:
        output.json(report)
        return
    _summary(report)
    if report.operators:
        _operators(report)
        if top:
            _nodes(report, top)


def _summary(report: Report) -> None:
    models = f" of {', '.join(report.models)}" if report.models else ""
    output.heading(f"Trace {report.id}: {output.count(report.runs, 'run')}{models}")
    if report.runs:
        in_operators = sum(row.self_us for row in report.operators)
        output.line(
            f"A run took {_time(report.run.mean_us)} on average, "
            f"{_time(in_operators / report.runs)} of it in operators, "
            f"after {_time(report.queue.mean_us)} in the queue."
        )
    elif not report.dropped_runs:
        output.line("No traced model was called while it was recorded.")
    if report.dropped_runs:
        output.line(f"Dropped: {output.count(report.dropped_runs, 'run')}, not counted here.")
    if not report.complete:
        output.line(f"Incomplete: {report.problem or 'it was still being recorded'}.")


def _operators(report: Report) -> None:
    hottest, width = report.operators[0].share, 32 if room() >= 100 else 16
    output.line()
    output.heading("Self time by operator type")
    table(
        ["~OPERATOR", ">CALLS", ">TOTAL", ">PER CALL", ">SHARE", ""],
        (
            [row.op_type, *_figures(row), _bar(row.share, hottest, width)]
            for row in report.operators
        ),
    )


def _nodes(report: Report, top: int) -> None:
    nodes, hottest = report.nodes[:top], report.nodes[0].share
    several_models = len(report.models) > 1
    output.line()
    output.heading(f"Slowest nodes ({len(nodes):,} of {len(report.nodes):,})")
    table(
        ["~NODE", "OPERATOR", ">CALLS", ">TOTAL", ">PER CALL", ">SHARE", ""],
        (
            [
                f"{row.model}: {row.node}" if several_models else row.node,
                row.op_type,
                *_figures(row),
                _bar(row.share, hottest, 6),
            ]
            for row in nodes
        ),
    )


def _figures(row: OperatorTime | NodeTime) -> list[Cell]:
    return [
        f"{row.calls:,}",
        _time(row.self_us),
        _time(row.self_us / row.calls),
        f"{row.share:.1%}",
    ]


def _time(microseconds: float) -> str:
    return format_duration(microseconds / 1e6)


def _bar(share: float, hottest: float, width: int) -> Text:
    """A bar whose length and colour compare a row with the hottest of its table."""
    heat = max(share / hottest, 0) if hottest > 0 else 0
    whole, eighths = divmod(round(heat * width * 8), 8)
    unicode = sys.stdout.encoding.lower().startswith("utf")
    bar = "█" * whole + _EIGHTHS[eighths].strip() if unicode else "#" * whole
    return Text(bar, style=next(colour for least, colour in _HEAT if heat >= least))
