"""`infer-ctl history`: how latency went over the last days, and what happened meanwhile."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer
from rich.text import Text

from inferd.cli import flags, output
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.names import printable
from inferd.types import HistoryBy, Incident, Period, Total
from inferd.units import format_microseconds, format_size

app = typer.Typer()

_COLUMNS = "TIME MODEL >VERSION >CALLS >ERRORS >P50 >P90 >P99 >MAX >QUEUE >RUN >BATCH ~EVENT"


@app.command(
    epilog=flags.examples(
        "infer-ctl history minilm --since 30m", "infer-ctl history minilm --by operator --step 1h"
    )
)
def history(
    name: flags.AnyModel = None,
    since: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=flags.duration, help="How far back; by default all."),
    ] = None,
    step: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=flags.duration,
            help="The time that each row covers; by default 1m or more, or with --by all of it.",
        ),
    ] = None,
    by: Annotated[
        HistoryBy | None, typer.Option(help="Show where the time went, in place of percentiles.")
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Show latency minute by minute. Swaps, evictions and restarts stand beside it."""
    with connect(address) as client:
        found = client.history(name, since=since, step=step, by=by)
    rows = [(each.start_time, _period(each, step)) for each in found.periods]
    rows += [(each.time, _incident(each)) for each in found.incidents]
    if as_json:
        output.json(found)
    elif by:
        _print_totals(found.totals, by)
    elif rows:
        table(_COLUMNS.split(), (row for _, row in sorted(rows, key=lambda row: row[0])))
    else:
        output.note("Nothing happened in that time.")


def _print_totals(totals: Sequence[Total], by: HistoryBy) -> None:
    if by == "operator":
        columns = "FROM MODEL ~OPERATOR >SHARE >SAMPLES >MEAN"
        nothing = "No operators were timed then. By default that is done for one call in 1,000."
    else:
        columns = f"FROM MODEL ~{by.upper()} >SHARE >CALLS >MEAN >QUEUE >RUN >SIZE >ERRORS"
        nothing = "There were no calls in that time."
    rows = [
        [
            *(_clock(each.start_time), each.model, each.name or "-"),
            *(f"{each.share:.1%}", f"{each.calls:,}"),
            *map(_time, (each.mean_us, each.queue_us, each.run_us)),
            *(format_size(each.input_size or 0), f"{each.errors:,}"),
        ][: len(columns.split())]
        for each in totals
    ]
    table(columns.split(), rows) if rows else output.note(nothing)


def _period(period: Period, step: float | None) -> list[Cell]:
    times = (period.p50_us, period.p90_us, period.p99_us, period.max_us)
    return [
        _clock(period.start_time)[: None if step and step % 60 else -3],
        period.model,
        str(period.version),
        f"{period.calls:,}",
        Text(f"{period.errors:,}", style="red" if period.errors else ""),
        *map(_time, (*times, period.queue_us, period.run_us)),
        "-" if period.batch_size is None else f"{period.batch_size:.1f}",
        "",
    ]


def _incident(incident: Incident) -> list[Cell]:
    words = incident.kind + (f": {incident.detail}" if incident.detail else "")
    if incident.count > 1:
        words += f" ({incident.count:,} times)"
    event = Text(printable(words), style="red" if incident.kind == "restart" else "yellow")
    return [_clock(incident.time), incident.model, str(incident.version or ""), *[""] * 9, event]


def _time(us: float | None) -> str:
    return "-" if us is None else format_microseconds(us)


def _clock(moment: datetime) -> str:
    return f"{moment.astimezone():%a %H:%M:%S}"
