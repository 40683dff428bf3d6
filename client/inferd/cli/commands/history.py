"""`infer-ctl history`: how latency went over the last day, and what happened meanwhile."""

from datetime import datetime
from typing import Annotated

import typer
from rich.text import Text

from inferd.cli import flags, output
from inferd.cli.completion import model_names
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.names import printable
from inferd.types import Incident, Period
from inferd.units import format_duration

app = typer.Typer()

_COLUMNS = [
    "TIME",
    "MODEL",
    ">VERSION",
    ">CALLS",
    ">ERRORS",
    ">P50",
    ">P90",
    ">P99",
    ">MAX",
    "~EVENT",
]


@app.command(
    epilog=flags.examples("infer-ctl history minilm --since 30m", "infer-ctl history --step 1h")
)
def history(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="One model; by default all.", autocompletion=model_names
        ),
    ] = None,
    since: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=flags.duration, help="How far back; by default a day."),
    ] = None,
    step: Annotated[
        float | None,
        typer.Option(
            metavar="TIME", parser=flags.duration, help="The time in a row; by default 1m."
        ),
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Show latency minute by minute. Swaps, evictions and restarts stand beside it."""
    with connect(address) as client:
        found = client.history(name, since=since, step=step)
    rows = [(each.start_time, _period(each)) for each in found.periods]
    rows += [(each.time, _incident(each)) for each in found.incidents]
    if as_json:
        output.json(found)
    elif rows:
        table(_COLUMNS, (row for _, row in sorted(rows, key=lambda row: row[0])))
    else:
        output.note("Nothing happened in that time.")


def _period(period: Period) -> list[Cell]:
    times = (period.p50_us, period.p90_us, period.p99_us, period.max_us)
    return [
        _clock(period.start_time)[:-3],
        period.model,
        str(period.version),
        f"{period.calls:,}",
        Text(f"{period.errors:,}", style="red" if period.errors else ""),
        *("-" if time is None else format_duration(time / 1e6) for time in times),
        "",
    ]


def _incident(incident: Incident) -> list[Cell]:
    words = incident.kind + (f": {incident.detail}" if incident.detail else "")
    if incident.count > 1:
        words += f" ({incident.count:,} times)"
    event = Text(printable(words), style="red" if incident.kind == "restart" else "yellow")
    return [_clock(incident.time), incident.model, str(incident.version or ""), *[""] * 6, event]


def _clock(moment: datetime) -> str:
    return f"{moment.astimezone():%a %H:%M:%S}"
