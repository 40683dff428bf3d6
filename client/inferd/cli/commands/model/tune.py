"""`infer-ctl model tune`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import Programs, as_flags, note_unknown_programs
from inferd.cli.output import showing_progress
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.errors import InvalidArgument
from inferd.inputs.tokens import TEXT_SUFFIXES, read_texts
from inferd.names import printable
from inferd.types import Accuracy, Goal, Model, Trial, TuneReport, Tuning
from inferd.units import format_size

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_STYLES = {"faster": "green", "dropped": "dim", "rejected": "red"}
_LEAST_COSINE = 0.9
"""A form below this gives other answers, so it is not suggested."""
_WORTH_A_WORD = 1.1


@app.command(
    epilog=flags.examples(
        "infer-ctl model tune minilm --inputs real.json --min-cosine 0.98",
        "infer-ctl model tune minilm --inputs typical.npz --goal throughput --concurrency 16",
    )
)
@flags.bundles(inputs=input_sources)
def tune(
    name: flags.ModelName,
    *,
    min_cosine: Annotated[
        float | None,
        typer.Option(metavar="X", help="Allow outputs to move, down to this cosine similarity."),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Allow outputs to move, while this share keeps its top class."
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="X", help="Allow outputs to move, by at most this in any value."),
    ] = None,
    goal: Annotated[
        Goal, typer.Option(help="Quick single calls, or many calls a second.")
    ] = "latency",
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency", "-c", metavar="N", min=1, help="The callers to tune throughput for."
        ),
    ] = None,
    duration: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=flags.duration,
            help="How long each candidate is timed; by default 2s.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=flags.duration,
            help="The most time for all candidates; by default 10m.",
        ),
    ] = None,
    programs: Programs = None,
    path: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Also save the winner as ONNX.")
    ] = None,
    force: flags.Force = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and store nothing.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Undo an earlier tuning.")] = False,
    inputs: InputSources,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Make a model faster. It tries other forms and options on the inputs that you give.

    Here --inputs takes every call of a trace, a folder of input files, or a file of texts.
    """
    allows_loss = Accuracy(min_cosine, min_agreement, max_error) != Accuracy()
    if reset and dry_run:
        raise typer.BadParameter("--reset has no dry run; `model show` says what it would forget")
    if reset and (allows_loss or path):
        raise typer.BadParameter("--reset tunes nothing, so it takes no tolerance and no -o")
    flags.check_destination(path, force)
    with connect(address) as client, showing_progress() as progress:
        if reset:
            model = client.reset_tuning(name, programs=programs or ())
            return output.result(model, f"{name} now runs untuned", as_json)
        model, given = client.model(name), inputs.file_of_all
        note_unknown_programs(model, programs)
        feeds: list[Any]
        if model.text and given and given.suffix.lower() in TEXT_SUFFIXES:
            feeds, made_up = read_texts(given, pairs=model.text.task == "rerank"), list[str]()
        else:
            feeds, made_up = inputs.read_all(model)
        if made_up and allows_loss:
            raise InvalidArgument(
                f"the values of {', '.join(made_up)} would be random, which says nothing of "
                "accuracy; give real ones with --inputs, as from `trace start --keep-inputs`"
            )
        report = client.tune(
            name,
            feeds,
            min_cosine=min_cosine,
            min_agreement=min_agreement,
            max_error=max_error,
            goal=goal,
            concurrency=concurrency,
            duration="2s" if duration is None else duration,
            budget="10m" if budget is None else budget,
            programs=programs or (),
            path=path,
            random=bool(made_up),
            dry_run=dry_run,
            progress=progress,
        )
    if as_json:
        return output.json(report)
    callers, calls = (
        output.count(report.concurrency, "caller"),
        output.count(report.inputs, "input"),
    )
    output.heading(f"{name}: {goal} with {callers}, on {calls}")
    if report.trials:
        own: list[Cell] = ["untuned", "1.00x", "exact", format_size(report.memory), ""]
        columns = ["~TRIAL", ">SPEED-UP", "~ACCURACY", ">MEMORY", "~VERDICT"]
        table(columns, [own, *map(_row, report.trials)])
        output.line()
    for text in (
        *report.notes,
        _conclusion(report, dry_run, programs),
        *_offer(report, model, programs),
    ):
        output.line(text)
    if path:
        added = " ".join(as_flags(report.best.options)) if report.best else ""
        output.note(
            f"Saved the {'model' if report.best else 'untuned model'} to {path}"
            + (f"; the file does not hold {added}" * bool(added))
        )
    return None


def _label(tried: Trial | Tuning) -> str:
    return " ".join(filter(None, [tried.form, *as_flags(tried.options)]))


def _row(trial: Trial) -> list[Cell]:
    """Options are tried on top of the best form, which is not repeated."""
    added = " ".join(as_flags(trial.options))
    verdict = printable(": ".join(filter(None, [trial.verdict, trial.reason])))
    return [
        f"+ {added}" if trial.form and added else _label(trial),
        "" if trial.speedup is None else f"{trial.speedup:.2f}x",
        trial.accuracy.describe() if trial.accuracy else "" if trial.reason else "exact",
        format_size(trial.memory) if trial.memory else "",
        Text(verdict, style=_STYLES[trial.verdict]),
    ]


def _conclusion(report: TuneReport, dry_run: bool, programs: list[str] | None) -> str:
    if not report.trials:
        return "Nothing was tried."
    if not (best := report.best):
        stored = "" if dry_run or report.cut_short else ", so nothing is stored"
        if any(trial.verdict == "faster" for trial in report.trials):
            return f"In a last trial, the best of these did not beat the untuned model{stored}."
        return f"Nothing was reliably faster than the untuned model{stored}."
    kept = f"Stored for {', '.join(programs)}" if programs else "Stored, and in use"
    fate = "Not stored, as this was a dry run" if dry_run else kept
    return f"{fate}: {_label(best)}, {best.speed:.2f} times as fast."


def _offer(report: TuneReport, model: Model, programs: list[str] | None) -> list[str]:
    """What a tolerance, or a looser one, would buy."""
    least = _WORTH_A_WORD * (report.best.speed if report.best else 1)
    refused = (each for each in report.trials if each.verdict == "rejected" and each.accuracy)
    usable = (e for e in refused if e.accuracy and (e.accuracy.cosine or 1) >= _LEAST_COSINE)
    faster = [each for each in usable if (each.speedup or 0) >= least]
    if not faster or not (trial := max(faster, key=lambda t: t.speedup or 0)).accuracy:
        return []
    needs, words = trial.accuracy.rounded(), []
    if needs.cosine is not None and 0 < needs.cosine < 1:
        words += ["--min-cosine", str(needs.cosine)]
    elif needs.error is not None:
        words += ["--max-error", str(needs.error)]
    if needs.agreement:
        words += ["--min-agreement", str(needs.agreement)]
    only = model.used_by if len(model.used_by) == 1 else ["NAME"] * model.shared
    words += [word for name in programs or only for word in ("--program", name)]
    return [
        f"With {shlex.join(words)}, {_label(trial)} would be {trial.speedup:.2f} times as fast."
        + " If an output holds scores of classes, add --min-agreement." * (not needs.agreement)
    ]
