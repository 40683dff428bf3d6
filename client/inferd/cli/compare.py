"""`infer-ctl model compare`: the values and the speed of two models, side by side."""

from typing import Annotated, Any

import typer
from msgspec.structs import replace

from inferd.calls.comparison import DEFAULT_DURATION, DEFAULT_LIMIT
from inferd.cli import flags, output
from inferd.cli.daemons import running_or_private
from inferd.cli.gaps import print_comparison
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.progress import showing_progress
from inferd.cli.side_flags import side_options

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(
    epilog=flags.examples(
        "infer-ctl model compare model.onnx model_quantized.onnx --set sequence_length=128",
        "infer-ctl model compare resnet resnet --device-a cpu --device-b cuda:0",
    )
)
@flags.bundles(inputs=input_sources, options_a=side_options("a"), options_b=side_options("b"))
def compare(
    a: Annotated[
        str, typer.Argument(metavar="A", help="The reference: a served name or a source.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="What is measured against it.")],
    *,
    inputs: InputSources,
    options_a: dict[str, Any],
    options_b: dict[str, Any],
    tensors: Annotated[
        list[str] | None,
        typer.Option(
            "--tensor", metavar="GLOB", help="Compare only these tensors or nodes of A. Repeatable."
        ),
    ] = None,
    every_layer: Annotated[
        bool, typer.Option("--all", help="List every layer, not only those that lose most.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=flags.size,
            help=f"The most of each side's inner tensors to compare; by default {DEFAULT_LIMIT}.",
        ),
    ] = None,
    duration: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=flags.duration,
            help=f"How long to measure the speeds; by default {DEFAULT_DURATION}.",
        ),
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Compare the values and the speed of two models.

    The verdict says whether B's outputs are the same as A's, close, or different.
    Inputs that no file gives are random. With no daemon running, it starts a private one.
    """
    with running_or_private(address) as client, showing_progress() as progress:
        comparison = client.compare(
            a,
            b,
            replace(inputs, random=True).read,
            options_a=options_a,
            options_b=options_b,
            tensors=tensors or (),
            limit=DEFAULT_LIMIT if limit is None else limit,
            duration=DEFAULT_DURATION if duration is None else duration,
            progress=progress,
        )
    if as_json:
        output.json(comparison)
    else:
        print_comparison(comparison, every_layer=every_layer)
