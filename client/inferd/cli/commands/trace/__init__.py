"""`infer-ctl trace`: captures of a live daemon, and their reports."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from inferd.cli import captures, flags, fleet, output, trace_start
from inferd.cli.commands.trace.files import Html, open_trace, save_page
from inferd.cli.commands.trace.report import View, print_report, report_view
from inferd.cli.completion import model_names
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.names import printable
from inferd.transport import addresses
from inferd.types import Capture
from inferd.units import format_duration, format_size

app = flags.group(
    "trace",
    "Record where a live daemon's time goes.",
    flags.examples(
        "infer-ctl trace start --model minilm",
        "infer-ctl trace stop -o trace.json",
        "infer-ctl trace report trace.json",
    ),
)
flags.add_commands(app, diff="inferd.cli.commands.trace.diff")

TraceId = Annotated[str, typer.Argument(metavar="ID", help="As `trace list` shows it.")]

_STATE_STYLES = {"recording": "green", "complete": "", "incomplete": "yellow", "failed": "red"}


@app.command(
    epilog=flags.examples(
        "infer-ctl trace start --model minilm --runs 200",
        "infer-ctl trace start --slower-than 50ms --keep-inputs --max-size 50MB",
    )
)
def start(
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Trace this model, and not all of them. Repeatable.",
            autocompletion=model_names,
        ),
    ] = None,
    duration: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=flags.duration, help="End by itself after this time."),
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=trace_start.MAX_COUNT,
            help="End by itself after this many runs.",
        ),
    ] = None,
    sample: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=trace_start.MAX_COUNT,
            help="Record one call in N; with --slower-than, profile one in N, or in 100.",
        ),
    ] = None,
    slower_than: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=flags.duration,
            help="Keep every request this slow, and no other.",
        ),
    ] = None,
    keep_inputs: Annotated[
        bool, typer.Option("--keep-inputs", help="Keep the inputs, for `run --inputs TRACE`.")
    ] = False,
    cuda_gpu_trace: Annotated[
        bool,
        typer.Option("--cuda-gpu-trace", help="Also start and stop an attached Nsight Systems."),
    ] = False,
    max_size: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE", parser=flags.size, help="Keep the newest runs that fit, such as 50MB."
        ),
    ] = None,
    address: flags.Addresses = None,
    as_json: flags.Json = False,
) -> None:
    """Start recording calls. Two captures may run at once if one has --slower-than."""
    # Its usual forms skip typer: see `inferd.cli.trace_start`.
    trace_start.start(
        address,
        as_json,
        model=model,
        duration=duration,
        runs=runs,
        sample=sample,
        slower_than=slower_than,
        keep_inputs=keep_inputs,
        max_size=max_size,
        cuda_gpu_trace=cuda_gpu_trace,
    )
    if cuda_gpu_trace:
        output.note(
            "Kernels are recorded only if a profiler is attached: start the daemon under\n"
            "  nsys profile -c cudaProfilerApi --capture-range-end=repeat -t cuda,nvtx inferd"
        )


@app.command(epilog=flags.examples("infer-ctl trace stop -o trace.json"))
def stop(
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Which capture; by default the newest.")
    ] = None,
    destination: Annotated[
        Path | None, typer.Option("-o", metavar="FILE", help="Save the trace here too.")
    ] = None,
    force: flags.Force = False,
    address: flags.Addresses = None,
    as_json: flags.Json = False,
) -> None:
    """Stop recording, and store the trace. A fleet's is saved as one file."""
    flags.check_destination(destination, force)
    if several := addresses.fleet(address):
        fleet.stop_trace(several, id, destination, as_json)
        return
    with connect(address) as client:
        capture = captures.stop(client, id)
        if destination:
            with captures.saving(capture.id):
                client.pull_trace(capture.id, destination)
    output.result(capture, f"Stopped trace {capture.id}: {captures.runs(capture)}", as_json)
    if capture.problem:
        output.note(f"It is {capture.state}: {capture.problem}")
    if destination:
        output.note(f"Saved the trace to {destination}")


@app.command(epilog=flags.examples("infer-ctl trace status"))
def status(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Show the running captures."""
    with connect(address) as client:
        daemon = client.status()
    if as_json:
        return output.json(daemon.capture)
    for text in captures.recordings(daemon):
        output.line(f"Recording trace {text}")
    return None if daemon.capture else output.line("Not recording")


@app.command("list", epilog=flags.examples("infer-ctl trace list"))
def list_(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """List the stored traces, oldest first."""
    with connect(address) as client:
        traces = client.traces()
    if as_json:
        output.json(traces)
    elif traces:
        table(["ID", "STATE", "STARTED", ">LENGTH", ">RUNS", ">SIZE", "~MODELS"], map(_row, traces))
    else:
        output.note("There are no traces; record one with `infer-ctl trace start`.")


@app.command(epilog=flags.examples("infer-ctl trace pull ID -o trace.json"))
def pull(
    id: TraceId,
    destination: Annotated[Path, typer.Option("-o", metavar="FILE", help="Where to save it.")],
    force: flags.Force = False,
    address: flags.Addresses = None,
    as_json: flags.Json = False,
) -> None:
    """Save a trace as a file, which Perfetto opens."""
    flags.check_destination(destination, force)
    if several := addresses.fleet(address):
        fleet.pull_trace(several, id, destination)
    else:
        with connect(address) as client:
            client.pull_trace(id, destination)
        output.note(f"Saved the trace to {destination}")
    if as_json:
        output.json({"id": id, "path": printable(str(destination))})


@app.command(
    epilog=flags.examples(
        "infer-ctl trace report trace.json",
        "infer-ctl trace report trace.json --by module --csv",
    )
)
@flags.bundles(view=report_view)
def report(
    trace: Annotated[
        str,
        typer.Argument(metavar="ID|FILE", help="A stored trace, or a file: that needs no daemon."),
    ],
    view: View,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Report on this model alone.")
    ] = None,
    html: Html = None,
    force: flags.Force = False,
    address: flags.Addresses = None,
) -> None:
    """Show where the time went, and what to try."""
    flags.check_destination(html, force)
    opened = open_trace(trace, address)
    if model is not None:
        opened = opened.of_model(model)
    print_report(opened.report(view.depth), view)
    save_page(opened, html, view.depth)


@app.command(epilog=flags.examples("infer-ctl trace remove ID"))
def remove(id: TraceId, address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Delete a stored trace."""
    with connect(address) as client:
        client.remove_trace(id)
    output.result({"id": id}, f"Removed trace {id}", as_json)


def _row(capture: Capture) -> list[Cell]:
    began, ended = capture.start_time, capture.end_time
    return [
        capture.id,
        Text(capture.state, style=_STATE_STYLES[capture.state]),
        output.local_time(began),
        format_duration((ended - began).total_seconds()) if ended else "-",
        f"{capture.runs:,}",
        format_size(capture.size),
        captures.scope(capture),
    ]
