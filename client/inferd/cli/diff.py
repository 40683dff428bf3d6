"""Drawing the difference between two traces."""

from collections.abc import Sequence

from rich.text import Text

from inferd.analysis.diff import Diff, ModelDiff
from inferd.analysis.noise import Change
from inferd.cli import output
from inferd.cli.report_tables import duration
from inferd.cli.tables import Cell, table

_VERDICTS = {
    "slower": ("slower", "red"),
    "faster": ("faster", "green"),
    "same": ("within noise", "dim"),
    "unknown": ("too few runs", "yellow"),
}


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
            _parts("module", model.modules, top)
            _parts("operator", model.operators, top)


def _headline(model: ModelDiff) -> str:
    name = model.after if model.before == model.after else f"{model.after}, against {model.before}"
    run = model.run
    if run.verdict == "unknown":
        return f"{name}: too few runs to tell"
    if run.verdict == "same" or run.fraction is None:
        return f"{name}: a run's change is within the noise"
    if run.fraction >= 1:
        return f"{name}: a run takes {run.fraction + 1:.1f} times as long"
    more = "more" if run.verdict == "slower" else "less"
    return f"{name}: a run takes {abs(run.fraction):.0%} {more} time"


def _parts(noun: str, changes: Sequence[Change], top: int) -> None:
    """What got slower is never crowded out by what got faster, and noise comes last."""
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
        duration(change.before_us),
        duration(change.after_us),
        Text(("+" if change.delta_us > 0 else "") + duration(change.delta_us), style=style),
        Text(relative, style=style),
        Text(interval, style="dim"),
        Text(word, style=style),
    ]
