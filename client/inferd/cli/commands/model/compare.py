"""`infer-ctl model compare`: the values and the speed of two models, side by side."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from typer import Option

from inferd.analysis.comparison import (
    CLOSE_COSINE,
    CLOSE_DB,
    ROUNDING_DB,
    Comparison,
    Difference,
    Side,
    Speed,
)
from inferd.cli import flags, output
from inferd.cli.daemons import running_or_private
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import as_flags
from inferd.cli.output import showing_progress
from inferd.cli.tables import table
from inferd.client.comparison import DEFAULT_DURATION, DEFAULT_LIMIT
from inferd.types import Optimization, device_name, format_shape
from inferd.units import format_duration

_ROWS = 12
_FIGURES = [">MAX ABS", ">MSE", ">SNR dB"]

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def _side_flags(
    letter: str,
    device: Annotated[
        str | None,
        Option(metavar="DEVICE", parser=flags.usage(device_name), help="That side's device."),
    ] = None,
    provider: Annotated[str | None, Option(metavar="NAME", help="Its execution provider.")] = None,
    provider_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option of its provider. Repeatable.")
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=0, max=1024, help="Its threads for one run.")
    ] = None,
    optimization: Annotated[
        Optimization | None, Option(metavar="LEVEL", help="none, basic, extended or all.")
    ] = None,
    config: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A session config entry. Repeatable.")
    ] = None,
) -> dict[str, Any]:
    """The options that were given. For the others, a served model keeps its own."""
    entries = flags.pairs(f"--provider-option-{letter} KEY=VALUE", provider_option, str)
    given = {
        "device": device,
        "provider": provider,
        "provider_options": entries or None,
        "threads": threads,
        "optimization": optimization,
        "config": flags.pairs(f"--config-{letter} KEY=VALUE", config, str) or None,
    }
    return {name: value for name, value in given.items() if value is not None}


def side_options(letter: str) -> Callable[..., dict[str, Any]]:
    """`_side_flags` with the letter after each flag, as in `--provider-a`."""
    _, *parameters = inspect.signature(_side_flags).parameters.values()

    def build(**values: Any) -> dict[str, Any]:
        return _side_flags(letter, *(values[f"{each.name}_{letter}"] for each in parameters))

    lettered = [each.replace(name=f"{each.name}_{letter}") for each in parameters]
    build.__signature__ = inspect.Signature(lettered)  # type: ignore[attr-defined]
    return build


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


def print_comparison(comparison: Comparison, *, every_layer: bool) -> None:
    output.fields(
        {
            "A": _side(comparison.a),
            "B": _side(comparison.b),
            "inputs": [
                f"{name} {format_shape(shape)}" for name, shape in comparison.inputs.items()
            ],
            "verdict": _verdict(comparison),
            "speed": _speed(comparison.speed),
            "layers": _coverage(comparison),
            "gap": _growth(comparison),
        }
    )
    output.line()
    outputs = _worst(comparison.outputs, every_layer, lambda each: each.level)
    rows = ([_name(each), *_figures(each), _cosine(each)] for each in outputs)
    table(["~OUTPUT", *_FIGURES, ">COSINE"], rows)
    if hidden := len(comparison.outputs) - len(outputs):
        output.line(
            f"... and {output.count(hidden, 'output')} with no larger gap; --all lists them"
        )
    if shown := _shown(comparison, every_layer):
        output.line()
        rows = ([_name(each), *_figures(each), _lost(each)] for each in shown)
        table(["~LAYER", *_FIGURES, ">LOST dB"], rows)
        if len(shown) < len(comparison.layers):
            output.line(
                f"These {len(shown)} lose the most against their inputs; "
                f"--all lists all {len(comparison.layers):,}."
            )


def _shown(comparison: Comparison, every_layer: bool) -> Sequence[Difference]:
    if every_layer or len(comparison.layers) <= _ROWS:
        return comparison.layers
    first, losing = comparison.first_growth, [each for each in comparison.layers if each.lost_db]
    return _worst(losing, False, lambda each: -math.inf if each is first else -each.lost_db)


def _worst(
    differences: Sequence[Difference], every: bool, merit: Callable[[Difference], float]
) -> Sequence[Difference]:
    """Choose the rows with the lowest `merit`, keeping their order."""
    names = {each.name for each in sorted(differences, key=merit)[:_ROWS]}
    return [each for each in differences if every or each.name in names]


def _side(side: Side) -> list[str]:
    return [side.model, " ".join([f"on {side.device}", *as_flags(side.options)])]


def _verdict(comparison: Comparison) -> list[str]:
    if comparison.verdict == "same":
        return ["same: the outputs differ by rounding at most"]
    outputs = comparison.outputs
    if broken := next((each for each in outputs if each.problem), None):
        return [f"different: {_name(broken)}"]
    cosine = min(each.cosine for each in outputs if not math.isnan(each.cosine))
    snr_db = min(each.snr_db for each in outputs)
    return [
        f"{comparison.verdict}: at worst, cosine similarity {cosine:.4f} and SNR {snr_db:.1f} dB",
        f"close means at least {CLOSE_COSINE} and {CLOSE_DB:.0f} dB",
    ]


def _speed(speed: Speed) -> list[str]:
    if speed.ratio_low <= 1 <= speed.ratio_high:
        verdict = "no clear difference"
    else:
        verdict = "B is faster" if speed.ratio < 1 else "B is slower"
    times = f"{format_duration(speed.seconds_b)} against {format_duration(speed.seconds_a)}"
    return [
        f"{verdict}: it takes {speed.ratio:.2f}x the time of A, {times}",
        f"{speed.ratio_low:.2f}x to {speed.ratio_high:.2f}x in the middle 80% of "
        f"{speed.rounds} rounds, taken in turns",
    ]


def _coverage(comparison: Comparison) -> str:
    parts = [f"{len(comparison.layers):,} matched by name"]
    if comparison.unmatched:
        parts.append(f"{len(comparison.unmatched):,} only in A")
    if comparison.left_out:
        parts.append(f"{len(comparison.left_out):,} left out by --limit")
    return ", ".join(parts)


def _growth(comparison: Comparison) -> list[str]:
    if first := comparison.first_growth:
        how = first.problem or f"the SNR falls to {first.snr_db:.1f} dB"
        return [f"first grows at {first.name}", f"after {first.op_type} node {first.node}: {how}"]
    if comparison.layers:
        return [f"no layer differs by more than rounding: every SNR is above {ROUNDING_DB:.0f} dB"]
    return []


def _name(each: Difference) -> str:
    """The tensor's name, with its operator and problem unless the name already has them."""
    notes = [note for note in (each.op_type, each.problem) if note not in each.name]
    return f"{each.name} ({'; '.join(notes)})" if notes else each.name


def _figures(each: Difference) -> list[str]:
    if math.isnan(each.max_abs) or (each.problem and not each.max_abs):
        return ["-"] * len(_FIGURES)
    if not each.max_abs:
        return ["0", "0", "equal"]
    return [f"{each.max_abs:.3g}", f"{each.mse:.2e}", f"{each.snr_db:.1f}"]


def _cosine(each: Difference) -> str:
    return "-" if math.isnan(each.cosine) else f"{each.cosine:.4f}"


def _lost(each: Difference) -> str:
    return f"{each.lost_db:.1f}" if each.lost_db >= 0.05 and not each.problem else ""
