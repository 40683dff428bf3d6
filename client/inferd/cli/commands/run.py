"""`infer-ctl run`: one call to a model."""

from pathlib import Path
from typing import Annotated

import typer

from inferd.cli import dumps, flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.previews import describe, preview
from inferd.cli.progress import showing_progress
from inferd.cli.tables import table
from inferd.client import connect
from inferd.inputs.saving import check_output_path, to_jsonable, write_outputs

app = typer.Typer()


@app.command(
    epilog=flags.examples(
        "infer-ctl run minilm --random --set sequence_length=128",
        "infer-ctl run resnet --input image=cat.npy -o scores.npz",
        "infer-ctl run minilm --random --dump-intermediates inner.npz --tensor '*Softmax*'",
    )
)
@flags.bundles(inputs=input_sources, dump=dumps.dump_flags)
def run(
    name: flags.ModelName,
    *,
    inputs: InputSources,
    wanted: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME", help="Return only this output. Repeatable."),
    ] = None,
    version: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run this version, not the current one.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="TIME", parser=flags.duration, help="Give up after this, such as 30s."
        ),
    ] = None,
    destination: Annotated[
        Path | None,
        typer.Option("-o", metavar="FILE", help="Save the outputs, in the format of the suffix."),
    ] = None,
    dump: dumps.Dump | None,
    force: flags.Force = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Run a model once, on inputs from files or random ones."""
    if destination:
        check_output_path(destination)
        flags.check_destination(destination, force)
    if dump:
        flags.check_destination(dump.path, force)
        if destination and destination.resolve() == dump.path.resolve():
            raise typer.BadParameter("-o and --dump-intermediates name the same file")
    with connect(address) as client:
        feed = inputs.read(client.model(name, version=version, timeout=timeout))
        outputs = client.infer(name, feed, outputs=wanted or None, version=version, timeout=timeout)
        if dump:
            with showing_progress() as progress:
                found = client.intermediates(
                    name,
                    feed,
                    tensors=dump.tensors,
                    limit=dump.limit,
                    version=version,
                    progress=progress,
                    timeout=timeout,
                )
            write_outputs(found.values, dump.path)
    if destination:
        write_outputs(outputs, destination)
    if as_json:
        values = {key: to_jsonable(value) for key, value in outputs.items()}
        output.json(
            {"outputs": values, "intermediates": dumps.summary(found, dump)} if dump else values
        )
    else:
        rows = ([key, describe(value), preview(value)] for key, value in outputs.items())
        table(["~OUTPUT", "TYPE", "~VALUES"], rows)
        if dump:
            output.line()
            dumps.print_summary(found, dump)
    if destination:
        output.note(f"Saved the outputs to {destination}")
