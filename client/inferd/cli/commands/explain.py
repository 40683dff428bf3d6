"""`infer-ctl explain`: when a model was slower than its usual, and why."""

from pathlib import Path
from typing import Annotated

import typer

from inferd.analysis.history import explanation
from inferd.analysis.history.explanation import Examined, Explanation, SlowPeriod
from inferd.analysis.history.stretches import StoredHistory
from inferd.analysis.page import history as page
from inferd.cli import flags, fleet, output
from inferd.cli.tables import wrapped
from inferd.client.blocking import Client, connect
from inferd.files import saving
from inferd.transport import addresses
from inferd.units import format_duration, format_microseconds

app = typer.Typer()


@app.command(
    epilog=flags.examples(
        "infer-ctl explain minilm --since 2h", "infer-ctl explain --html history.html"
    )
)
def explain(
    name: flags.AnyModel = None,
    since: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=flags.duration, help="How far back; by default a day."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Draw it too, as a page that stands alone."),
    ] = None,
    force: flags.Force = False,
    address: flags.Addresses = None,
    as_json: flags.Json = False,
) -> None:
    """Say when a model was slower than its usual, and why. It needs no capture."""
    flags.check_destination(html, force)
    seconds = explanation.USUAL_SINCE if since is None else since

    def pull(client: Client) -> StoredHistory:
        return client.pull_history(name, since=seconds + explanation.LOOK_BACK)

    def show(histories: dict[str, StoredHistory]) -> None:
        found = explanation.explain(histories, seconds)
        output.json(found) if as_json else _print(found, seconds)
        if html:
            with saving(html) as partial:
                partial.write_text(page.render(histories, found, seconds), "utf-8")
            output.note(f"Saved the page to {html}")

    if several := addresses.fleet(address):
        fleet.gather(several, pull, show)
    else:
        with connect(address) as client:
            show({"": pull(client)})


def _print(found: Explanation, seconds: float) -> None:
    for incident in found.incidents:
        _print_incident(incident)
    if not found.models:
        output.line(f"There were no calls in the last {format_duration(seconds)}.")
    slow = {(each.host, each.model) for each in found.incidents}
    for each in found.models:
        if (each.host, each.model) not in slow:
            output.line(f"{page.title(each)}: {_calm(each)}.")


def _calm(model: Examined) -> str:
    verdict = "no slow period" if model.has_usual else "too short a history to know its usual"
    median, tail = map(format_microseconds, (model.p50_us, model.p99_us))
    calls = output.count(model.calls, "call") + f", {model.errors:,} failed" * bool(model.errors)
    return f"{verdict}; {calls}" + f", median {median}, p99 {tail}" * bool(model.p99_us)


def _print_incident(incident: SlowPeriod) -> None:
    start, end = incident.start_time.astimezone(), incident.end_time.astimezone()
    until = f"{end:%H:%M:%S}" if end.date() == start.date() else f"{end:%a %H:%M:%S}"
    when = f"{start:%a %H:%M:%S} to {'now' if incident.ongoing else until}"
    output.heading(f"{page.title(incident)}, {when}: {incident.describe()}")
    if incident.errors:
        output.line(f"  {incident.errors:,} of its {incident.calls:,} calls failed.")
    for cause in incident.causes:
        output.fields({"  Why": wrapped(cause.message, 7), "  Try": wrapped(cause.advice, 7)})
    output.line()
