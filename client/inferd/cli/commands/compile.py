"""`infer-ctl compile`: a model compiled ahead of time, as files to keep."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from inferd.cli import flags, output
from inferd.cli.daemons import running_or_private
from inferd.cli.model_flags import model_options
from inferd.cli.output import showing_progress
from inferd.types import CompiledModel, ModelOptions
from inferd.units import format_size

app = typer.Typer()

_STANDARD = "-"


@app.command(
    "compile",
    epilog=flags.examples(
        "infer-ctl compile model.onnx -o compiled.onnx --external-threshold 1kB",
        "infer-ctl compile model.onnx -o npu.onnx --provider qnn --no-embed-context",
        "infer-ctl compile - -o - < model.onnx > compiled.onnx",
    ),
)
@flags.bundles(options=model_options)
def compile_(
    source: flags.Source,
    *,
    destination: Annotated[
        Path, typer.Option("-o", metavar="FILE", help="Where to write it. Side files go beside it.")
    ],
    embed_context: Annotated[
        bool, typer.Option(help="Whether a provider's compiled code goes inside the ONNX file.")
    ] = True,
    external_threshold: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE", parser=flags.size, help="Put initializers this large in a side file."
        ),
    ] = None,
    options: ModelOptions,
    force: flags.Force = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Compile a model into a file. It is for the daemon's machine, and `model load` takes it.

    With no daemon running, it compiles for this machine. `-` is standard input or output.
    """
    to_bytes = str(destination) == _STANDARD
    if to_bytes and (as_json or not embed_context or external_threshold is not None):
        raise typer.BadParameter("standard output takes the model alone: no side files, no JSON")
    if to_bytes and sys.stdout.isatty():
        raise typer.BadParameter("standard output is a terminal; redirect it, or name a file")
    if not to_bytes:
        flags.check_destination(destination, force)
    model = sys.stdin.buffer.read() if source == _STANDARD else source
    with running_or_private(address) as client, showing_progress() as progress:
        if to_bytes:
            sys.stdout.buffer.write(
                client.compile_to_bytes(model, options=options, progress=progress)
            )
            sys.stdout.flush()
            return
        compiled = client.compile(
            model,
            destination,
            options=options,
            embed_context=embed_context,
            external_threshold=external_threshold,
            overwrite=force,
            progress=progress,
        )
    if as_json:
        output.json(compiled)
    else:
        _show(compiled, destination.parent)


def _show(compiled: CompiledModel, folder: Path) -> None:
    machine = compiled.built_for
    output.fields(
        {
            "wrote": [
                f"{folder / file.name} ({format_size(file.size)})" for file in compiled.files
            ],
            "built for": [
                f"onnxruntime {machine.runtime_version}",
                f"provider {machine.provider} {machine.provider_version}",
                f"{machine.architecture} with this CPU's instruction sets",
                *filter(None, [machine.device]),
            ],
        }
    )
