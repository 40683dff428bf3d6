"""`infer-ctl trace diff`: what got slower, and a gate for CI."""

import re
from typing import Annotated

import typer

from inferd.analysis.diff import Diff
from inferd.cli import flags, output
from inferd.cli.diff import print_diff
from inferd.cli.trace_files import open_trace
from inferd.errors import FailedPrecondition

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def _percentage(text: str) -> float:
    # A bare 0.1 could mean a tenth, or a tenth of a percent.
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?%", text):
        raise typer.BadParameter(f"{text!r} is not a percentage; write it like 10%")
    return float(text[:-1]) / 100


@app.command(
    epilog=flags.examples(
        "infer-ctl trace diff float.json int8.json",
        "infer-ctl trace diff main.json branch.json --fail-above 10%",
    )
)
def diff(
    before: Annotated[str, typer.Argument(metavar="A", help="The trace before: an id or a file.")],
    after: Annotated[str, typer.Argument(metavar="B", help="The trace after.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="N%",
            parser=_percentage,
            help="Exit with 1 if a run got slower by more than this, beyond the noise.",
        ),
    ] = None,
    drift: Annotated[
        float,
        typer.Option(
            metavar="N%",
            parser=_percentage,
            help="How far apart two captures of the same work may be on this machine.",
        ),
    ] = "5%",  # type: ignore[assignment]  # It goes through the parser.
    top: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many rows to show. JSON has them all.")
    ] = 10,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Show what got slower or faster from one trace to another."""
    result = open_trace(before, address).diff(open_trace(after, address), drift=drift)
    if as_json:
        output.json(result)
    else:
        print_diff(result, top)
    if fail_above is not None:
        _gate(result, fail_above)


def _gate(result: Diff, limit: float) -> None:
    """A gate that could not judge fails too: otherwise a broken capture would pass for ever."""
    if slower := result.slower_than(limit):
        found = ", ".join(f"{model.after} by {model.run.fraction:.0%}" for model in slower)
        raise FailedPrecondition(f"runs got slower by more than {limit * 100:g}%: {found}")
    if unjudged := [model.after for model in result.models if model.run.verdict == "unknown"]:
        raise FailedPrecondition(
            f"--fail-above cannot judge {', '.join(unjudged)} on so few runs; record more"
        )
