"""`infer-ctl run`: one call to a model, which can also save its inner tensors."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import Struct
from typer import BadParameter, Option

from inferd.analysis.intermediates import Intermediates, NonFinite
from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.output import showing_progress
from inferd.cli.values import as_jsonable, check_destination, print_outputs
from inferd.client.blocking import connect
from inferd.client.intermediates import DEFAULT_LIMIT
from inferd.inputs.saving import check_format, write_outputs
from inferd.units import format_size, parse_size

_NAMED = 3

app = typer.Typer()


class Dump(Struct, frozen=True):
    path: Path
    tensors: tuple[str, ...]
    limit: int


def dump_flags(
    dump_path: Annotated[
        Path | None,
        Option(
            "--dump-intermediates",
            metavar="FILE.npz",
            help="Save the inner tensors here, and name the first NaN or Inf.",
        ),
    ] = None,
    tensors: Annotated[
        list[str] | None,
        Option("--tensor", metavar="GLOB", help="Save only these tensors or nodes. Repeatable."),
    ] = None,
    dump_limit: Annotated[
        int | None,
        Option(
            metavar="SIZE", parser=flags.size, help=f"The most to save; by default {DEFAULT_LIMIT}."
        ),
    ] = None,
) -> Dump | None:
    if dump_path is None:
        if tensors or dump_limit is not None:
            raise BadParameter("--tensor and --dump-limit need --dump-intermediates FILE.npz")
        return None
    if dump_path.suffix.lower() != ".npz":
        raise BadParameter("the file's name must end in .npz", param_hint="'--dump-intermediates'")
    limit = parse_size(DEFAULT_LIMIT) if dump_limit is None else dump_limit
    return Dump(dump_path, tuple(tensors or ()), limit)


@app.command(
    epilog=flags.examples(
        "infer-ctl run minilm --random --set sequence_length=128",
        "infer-ctl run resnet --input image=cat.npy -o scores.npz",
        "infer-ctl run minilm --random --dump-intermediates inner.npz --tensor '*Softmax*'",
    )
)
@flags.bundles(inputs=input_sources, dump=dump_flags)
def run(
    name: flags.ModelName,
    *,
    inputs: InputSources,
    wanted: flags.Outputs = None,
    version: flags.Version = None,
    timeout: flags.Timeout = None,
    destination: flags.Destination = None,
    dump: Dump | None,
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
        output.json({"outputs": as_jsonable(outputs), "intermediates": summary(found, dump)})
        return
    print_outputs(outputs, destination, as_json)
    if dump:
        output.line()
        print_summary(found, dump)


def summary(found: Intermediates, dump: Dump) -> dict[str, Any]:
    """What `--json` says of a dump."""
    return {
        "file": str(dump.path),
        "saved": list(found.values),
        "left_out": [tensor.name for tensor in found.left_out],
        "first_nan": found.first_nan,
        "first_inf": found.first_inf,
        "non_finite": found.non_finite,
        "non_finite_inputs": found.non_finite_inputs,
        "tensors": found.tensors,
    }


def print_summary(found: Intermediates, dump: Dump) -> None:
    size = format_size(sum(tensor.size for tensor in found.tensors if tensor.fate == "saved"))
    total = output.count(len(found.tensors), "inner tensor")
    others = [tensor.name for tensor in found.tensors if tensor.fate == "not_a_tensor"]
    lines: dict[str, str | list[str]] = {
        "saved": f"{len(found.values):,} of {total} ({size}) to {dump.path}",
        "left out": _left_out(found, dump),
        "not tensors": _some(others),
    }
    lines |= {f"first {each.kind}": _where(each) for each in found.non_finite}
    if not found.non_finite:
        lines["NaN, Inf"] = f"none in {total}"
    if found.non_finite or found.non_finite_inputs:
        given = [f"{each.tensor} already had {_share(each)}" for each in found.non_finite_inputs]
        lines["inputs"] = given or "had no NaN or Inf"
    output.fields(lines)


def _left_out(found: Intermediates, dump: Dump) -> list[str]:
    if not (left := found.left_out):
        return []
    size, limit = format_size(sum(tensor.size for tensor in left)), format_size(dump.limit)
    why = f"{len(left):,} ({size}) did not fit in {limit}; raise --dump-limit, or use --tensor"
    return [why, *_some([tensor.name for tensor in left])]


def _some(names: list[str]) -> list[str]:
    more = len(names) - _NAMED
    return names[:_NAMED] + ([f"and {more:,} more, which --json lists"] if more > 0 else [])


def _where(found: NonFinite) -> list[str]:
    return [f"{found.tensor}: {_share(found)}", f"from {found.op_type} node {found.node}"]


def _share(found: NonFinite) -> str:
    return f"{found.count:,} {found.kind} in {output.count(found.elements, 'element')}"
