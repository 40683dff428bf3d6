"""`infer-ctl trace diff`: what got slower or faster, with an exit status for CI."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from inferd.analysis.trace.diff import Change, Diff, ModelDiff, runs_needed
from inferd.cli import flags, output
from inferd.cli.commands.trace.files import open_trace
from inferd.cli.tables import Cell, table
from inferd.errors import FailedPrecondition
from inferd.units import format_microseconds

_VERDICTS = {
    "slower": ("slower", "red"),
    "faster": ("faster", "green"),
    "same": ("within noise", "dim"),
    "unknown": ("too few runs", "yellow"),
}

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
    fail_tail_above: Annotated[
        float | None,
        typer.Option(
            metavar="N%",
            parser=_percentage,
            help="The same for the p99 of the latency, or for its p90 with under 500 requests.",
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
        _fail_if_slower(result, fail_above)
    if fail_tail_above is not None:
        _fail_if_tail_is_slower(result, fail_tail_above)


def print_diff(diff: Diff, top: int) -> None:
    output.heading(f"From trace {diff.before} to trace {diff.after}")
    for caveat in diff.caveats:
        output.line(caveat)
    for model in diff.models:
        output.line()
        output.heading(_headline(model))
        output.line(f"Medians of {model.runs[0]:,} and {output.count(model.runs[1], 'run')}.")
        for caveat in model.caveats:
            output.line(caveat)
        _table("OVERALL", [model.run, *model.requests])
        if top:
            _print_changes("module", model.modules, top)
            _print_changes("operator", model.operators, top)


def _headline(model: ModelDiff) -> str:
    name = model.after if model.before == model.after else f"{model.after}, against {model.before}"
    run = model.run
    if run.verdict == "unknown":
        return f"{name}: too few runs to tell"
    if run.verdict == "same" or run.fraction is None:
        tail = model.tail
        if tail and tail.verdict in ("slower", "faster") and tail.fraction is not None:
            return f"{name}: a median run is as before, but the {tail.name} is {tail.fraction:+.0%}"
        return f"{name}: a run's change is within the noise"
    if run.fraction >= 1:
        return f"{name}: a run takes {run.fraction + 1:.1f} times as long"
    more = "more" if run.verdict == "slower" else "less"
    return f"{name}: a run takes {abs(run.fraction):.0%} {more} time"


def _print_changes(noun: str, changes: Sequence[Change], top: int) -> None:
    """Print the top slower and the top faster rows, or the unchanged ones if there are none."""
    slower, faster, others = (
        [change for change in changes if change.verdict in verdicts]
        for verdicts in (["slower"], ["faster"], ["same", "unknown"])
    )
    shown = (slower[:top] + faster[:top]) or others[:top]
    if not shown:
        return
    _table(noun.upper(), shown)
    if left_out := len(changes) - len(shown):
        changed = len(slower[top:]) + len(faster[top:])
        output.line(f"And {left_out:,} more; {changed or 'none'} of them changed beyond the noise.")


def _table(heading: str, changes: Sequence[Change]) -> None:
    output.line()
    table([f"~{heading}", ">BEFORE", ">AFTER", ">CHANGE", ">", ">RANGE", ""], map(_row, changes))


def _row(change: Change) -> list[Cell]:
    word, style = _VERDICTS[change.verdict]
    if change.fraction is None:
        relative, interval = "new" if change.after_us else "", ""
    elif not change.after_us:
        relative, interval = "gone", ""
    else:
        relative = f"{change.fraction:+.0%}"
        interval = " to ".join(f"{end:+.0%}" for end in change.interval or ())
    return [
        change.name or "(no module)",
        format_microseconds(change.before_us),
        format_microseconds(change.after_us),
        Text(
            ("+" if change.delta_us > 0 else "") + format_microseconds(change.delta_us), style=style
        ),
        Text(relative, style=style),
        Text(interval, style="dim"),
        Text(word, style=style),
    ]


def _fail_if_slower(result: Diff, limit: float) -> None:
    """Fail too if there are too few runs to judge, or a broken capture would always pass."""
    if slower := result.slower_than(limit):
        found = ", ".join(f"{model.after} by {model.run.fraction:.0%}" for model in slower)
        raise FailedPrecondition(f"runs got slower by more than {limit * 100:g}%: {found}")
    if unjudged := [model.after for model in result.models if model.run.verdict == "unknown"]:
        raise FailedPrecondition(
            f"--fail-above cannot judge {', '.join(unjudged)} on so few runs; record more"
        )


def _fail_if_tail_is_slower(result: Diff, limit: float) -> None:
    if slower := [(m.after, m.tail) for m in result.slower_than(limit, tail=True) if m.tail]:
        found = ", ".join(f"{name}'s {tail.name} by {tail.fraction:.0%}" for name, tail in slower)
        raise FailedPrecondition(f"the tail got slower by more than {limit * 100:g}%: {found}")
    if unjudged := [model.after for model in result.models if not model.tail]:
        raise FailedPrecondition(
            f"--fail-tail-above cannot judge {', '.join(unjudged)}: each trace needs "
            f"{runs_needed(90)} requests for a p90, and {runs_needed(99)} for a p99"
        )
