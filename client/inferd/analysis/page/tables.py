"""The page's tables. Their cells are bare values, which page.js sorts and formats by their kind."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from inferd.analysis.page.charts import clipped
from inferd.analysis.report import HostTime, Report, Sessions, Timed

_ROWS = 1000

Kind: TypeAlias = Literal[
    "text", "name", "operator", "share", "count", "time", "amount", "bytes", "rate"
]


class Column(Struct, frozen=True):
    label: str
    kind: Kind


class Table(Struct, frozen=True):
    label: str
    caption: str
    columns: list[Column]
    rows: list[list[str | float | None]]


_COLUMNS = {
    "model": Column("Model", "text"),
    "version": Column("Version", "count"),
    "node": Column("Node", "name"),
    "module": Column("Module", "name"),
    "op_type": Column("Operator", "operator"),
    "share": Column("Share", "share"),
    "self_us": Column("Self time", "time"),
    "calls": Column("Calls", "count"),
    "nodes": Column("Nodes", "count"),
    **{f"{at}_us": Column(at, "time") for at in ("min", "p10", "p50", "p90", "p99", "max")},
    "step": Column("Step", "count"),
    "first_us": Column("First step", "time"),
    "last_us": Column("Last step", "time"),
    "macs": Column("Mult-adds", "amount"),
    "parameters": Column("Parameters", "amount"),
    "bytes_moved": Column("Moved", "bytes"),
    "gflops": Column("GFLOP/s", "rate"),
}


def tables(report: Report) -> list[Table]:
    if not report.nodes:
        return [*_of_hosts(report.hosts), *_of_sessions(report.sessions)]
    owner = "model version " if len(report.versions) > 1 else ""
    spread = "min_us p10_us p50_us p90_us p99_us max_us"
    of_calls = "Percentiles are of single calls."
    return [
        _table("Operators", of_calls, report.operators, f"op_type share self_us calls {spread}"),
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
            f"{owner}node op_type share self_us calls p50_us p99_us macs parameters bytes_moved "
            "gflops",
        ),
        *_of_hosts(report.hosts),
        *_of_sessions(report.sessions),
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
