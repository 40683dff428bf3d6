"""`infer-ctl model tune`."""

from typing import Annotated

import typer
from msgspec.structs import replace
from rich.text import Text

from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import as_flags
from inferd.cli.output import showing_progress
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.names import printable
from inferd.types import Goal, Trial, TuneReport

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_STYLES = {"faster": "green", "dropped": "dim", "rejected": "red"}


@app.command(
    epilog=flags.examples(
        "infer-ctl model tune minilm --set sequence_length=128 --dry-run",
        "infer-ctl model tune minilm --inputs typical.npz --goal throughput --concurrency 16",
    )
)
@flags.bundles(inputs=input_sources)
def tune(
    name: flags.ModelName,
    *,
    goal: Annotated[Goal, typer.Option(help="What to make best.")] = "latency",
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency", "-c", metavar="N", min=1, help="The callers to tune throughput for."
        ),
    ] = None,
    duration: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=flags.duration, help="For each trial; by default 2s."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and store nothing.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Forget what was stored.")] = False,
    inputs: InputSources,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Find the fastest options for a model. Inputs that no file gives are random."""
    if reset and dry_run:
        raise typer.BadParameter("--reset has no dry run; `model show` says what it would forget")
    with connect(address) as client, showing_progress() as progress:
        if reset:
            model = client.reset_tuning(name)
            return output.result(model, f"{name} runs with its own options", as_json)
        report = client.tune(
            name,
            replace(inputs, random=True).read(client.model(name)),
            goal=goal,
            concurrency=concurrency,
            duration="2s" if duration is None else duration,
            dry_run=dry_run,
            progress=progress,
        )
    if as_json:
        return output.json(report)
    output.heading(f"{name}: {goal} with {output.count(report.concurrency, 'caller')}")
    if report.trials:
        table(["~TRIAL", ">AGAINST THE BEST SO FAR", "~VERDICT"], map(_row, report.trials))
        output.line()
    return output.line(_conclusion(report, dry_run))


def _row(trial: Trial) -> list[Cell]:
    verdict = printable(": ".join(filter(None, [trial.verdict, trial.reason])))
    return [
        " ".join(as_flags(trial.options)),
        "" if trial.speed is None else f"{trial.speed:.2f}x",
        Text(verdict, style=_STYLES[trial.verdict]),
    ]


def _conclusion(report: TuneReport, dry_run: bool) -> str:
    if not report.trials:
        return "Its options leave nothing to try."
    if not (best := report.best):
        stored = "" if dry_run else ", so it runs with those"
        if any(trial.verdict == "faster" for trial in report.trials):
            return (
                f"The best of these lost its lead in a last trial against its own options{stored}."
            )
        return f"Nothing was reliably faster than its own options{stored}."
    fate = "Not stored, as this was a dry run" if dry_run else "Stored, and in use"
    return f"{fate}: {' '.join(as_flags(best.options))}, {best.speed:.2f} times as fast."
