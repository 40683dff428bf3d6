"""A comparison of two models, for people to read."""

import math
from collections.abc import Callable, Sequence

from inferd.analysis.comparison import (
    CLOSE_COSINE,
    CLOSE_DB,
    ROUNDING_DB,
    Comparison,
    Gap,
    Side,
    Speed,
)
from inferd.cli import output
from inferd.cli.model_flags import as_flags
from inferd.cli.tables import table
from inferd.types import format_shape
from inferd.units import format_duration

_ROWS = 12
_FIGURES = [">MAX ABS", ">MSE", ">SNR dB"]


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
    outputs = _worst(comparison.outputs, every_layer, lambda gap: gap.level)
    rows = ([_name(gap), *_figures(gap), _cosine(gap)] for gap in outputs)
    table(["~OUTPUT", *_FIGURES, ">COSINE"], rows)
    if hidden := len(comparison.outputs) - len(outputs):
        output.line(
            f"... and {output.count(hidden, 'output')} with no larger gap; --all lists them"
        )
    if shown := _shown(comparison, every_layer):
        output.line()
        rows = ([_name(gap), *_figures(gap), _lost(gap)] for gap in shown)
        table(["~LAYER", *_FIGURES, ">LOST dB"], rows)
        if len(shown) < len(comparison.layers):
            output.line(
                f"These {len(shown)} lose the most against their inputs; "
                f"--all lists all {len(comparison.layers):,}."
            )


def _shown(comparison: Comparison, every_layer: bool) -> Sequence[Gap]:
    if every_layer or len(comparison.layers) <= _ROWS:
        return comparison.layers
    first, losing = comparison.first_growth, [gap for gap in comparison.layers if gap.lost_db]
    return _worst(losing, False, lambda gap: -math.inf if gap is first else -gap.lost_db)


def _worst(gaps: Sequence[Gap], every: bool, merit: Callable[[Gap], float]) -> Sequence[Gap]:
    """Those with the least merit, in their own order."""
    names = {gap.name for gap in sorted(gaps, key=merit)[:_ROWS]}
    return [gap for gap in gaps if every or gap.name in names]


def _side(side: Side) -> list[str]:
    return [side.model, " ".join([f"on {side.device}", *as_flags(side.options)])]


def _verdict(comparison: Comparison) -> list[str]:
    if comparison.verdict == "same":
        return ["same: the outputs differ by rounding at most"]
    outputs = comparison.outputs
    if broken := next((gap for gap in outputs if gap.problem), None):
        return [f"different: {_name(broken)}"]
    cosine = min(gap.cosine for gap in outputs if not math.isnan(gap.cosine))
    snr_db = min(gap.snr_db for gap in outputs)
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


def _name(gap: Gap) -> str:
    """With the operator, unless the name says it already, as PyTorch's names do."""
    notes = [note for note in (gap.op_type, gap.problem) if note not in gap.name]
    return f"{gap.name} ({'; '.join(notes)})" if notes else gap.name


def _figures(gap: Gap) -> list[str]:
    if math.isnan(gap.max_abs) or (gap.problem and not gap.max_abs):
        return ["-"] * len(_FIGURES)
    if not gap.max_abs:
        return ["0", "0", "equal"]
    return [f"{gap.max_abs:.3g}", f"{gap.mse:.2e}", f"{gap.snr_db:.1f}"]


def _cosine(gap: Gap) -> str:
    return "-" if math.isnan(gap.cosine) else f"{gap.cosine:.4f}"


def _lost(gap: Gap) -> str:
    return f"{gap.lost_db:.1f}" if gap.lost_db >= 0.05 and not gap.problem else ""
