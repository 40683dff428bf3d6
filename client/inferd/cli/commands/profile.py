"""`infer-ctl profile`: from a model's file to its report, on a private daemon."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from inferd.cli import flags, output
from inferd.cli.commands.trace.files import Html, save_page
from inferd.cli.commands.trace.report import View, print_report, report_view
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import model_options
from inferd.cli.output import showing_progress
from inferd.cli.values import describe
from inferd.client.embedding import embedded
from inferd.types import ModelOptions, Progress

app = typer.Typer()

_WARMUP_RUNS = 3


@app.command(
    epilog=flags.examples(
        "infer-ctl profile hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --set sequence_length=128",
        "infer-ctl profile model.onnx --inputs batch.npz --threads 1 -o trace.json",
    )
)
@flags.bundles(inputs=input_sources, options=model_options, view=report_view)
def profile(
    source: flags.Source,
    *,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs to trace.")] = 20,
    inputs: InputSources,
    fixed: Annotated[
        bool,
        typer.Option("--fixed", help="Compile for the sizes of --set, as `model load --set` does."),
    ] = False,
    options: ModelOptions,
    view: View,
    destination: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Keep the trace here.")
    ] = None,
    html: Html = None,
    force: flags.Force = False,
) -> None:
    """Show where a model file's time goes, with no daemon.

    Inputs that no file gives are random.
    """
    flags.check_destination(destination, force)
    flags.check_destination(html, force)
    # `--set` goes to the compiler or to the inputs: a fixed dimension no longer has its name.
    inputs = replace(inputs, random=True, sizes={} if fixed else inputs.sizes)
    options = replace(options, dimensions=options.dimensions if fixed else {})
    with embedded() as client, showing_progress() as progress:
        model = client.load(source, options=options, progress=progress)
        progress(Progress("warming up"))
        feed, _ = inputs.run(model, partial(client.infer, model.name))
        for _ in range(_WARMUP_RUNS - 1):
            client.infer(model.name, feed)
        progress(Progress("tracing"))
        with client.trace() as capture:
            for _ in range(runs):
                client.infer(model.name, feed)
        trace = client.pull_trace(capture.id, destination)
    if feed and not view.as_json:
        output.note("Inputs: " + ", ".join(f"{key} {describe(each)}" for key, each in feed.items()))
    print_report(report := trace.report(view.depth), view)
    if report.findings and not view.as_json:
        load = shlex.join(["infer-ctl", "model", "load", source, "--name", model.name])
        output.note(f"Commands that name {model.name} need it served first: `{load}`")
    save_page(trace, html, view.depth)
    if destination:
        output.note(f"Saved the trace to {destination}")
