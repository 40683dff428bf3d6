"""`infer-ctl run`: one call to a model."""

from functools import partial

import typer

from inferd.cli import dumps, flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.outputs import as_jsonable, check_destination, print_outputs
from inferd.cli.progress import showing_progress
from inferd.client import connect
from inferd.inputs.saving import check_format, write_outputs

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
    wanted: flags.Outputs = None,
    version: flags.Version = None,
    timeout: flags.Timeout = None,
    destination: flags.Destination = None,
    dump: dumps.Dump | None,
    force: flags.Force = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Run a model once, on inputs from files or random ones."""
    check_destination(destination, force)
    if dump:
        flags.check_destination(dump.path, force)
        if destination and destination.resolve() == dump.path.resolve():
            raise typer.BadParameter("-o and --dump-intermediates name the same file")
    with connect(address) as client:
        model = client.model(name, version=version, timeout=timeout)
        if destination:
            check_format(destination.suffix, model.outputs, wanted)
        call = partial(client.infer, name, outputs=wanted or None, version=version, timeout=timeout)
        feed, outputs = inputs.run(model, call)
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
    if dump and as_json:
        if destination:
            write_outputs(outputs, destination)
        output.json({"outputs": as_jsonable(outputs), "intermediates": dumps.summary(found, dump)})
        return
    print_outputs(outputs, destination, as_json)
    if dump:
        output.line()
        dumps.print_summary(found, dump)
