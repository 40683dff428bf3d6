"""Measuring how two models' values differ, layer by layer, and how their speeds compare."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.analysis.intermediates import Intermediates
from inferd.errors import InvalidArgument
from inferd.types import Model, ModelOptions, Shape, ValueSpec, format_shape

ROUNDING_DB = 80.0
"""Above this SNR, a difference is float32's rounding: at most a ten-thousandth of the signal."""
CLOSE_COSINE = 0.99
CLOSE_DB = 17.0
"""The SNR that goes with `CLOSE_COSINE`. It catches a change of scale, which a cosine cannot."""

Verdict: TypeAlias = Literal["same", "close", "different"]

_SWAMPED_DB = 20.0
"""A gain in SNR this large means that a huge constant, such as a mask, hides the difference."""
_FOLDED = ("Relu", "Clip")
_LABEL_TYPES = (np.bool_, np.int32, np.int64)
_BLOCK = 1 << 18


class Difference(Struct, frozen=True, kw_only=True):
    """How B's values of one tensor differ from A's."""

    name: str
    node: str = ""
    """A's node, as is `op_type`."""
    op_type: str = ""
    max_abs: float = math.nan
    mse: float = math.nan
    snr_db: float = math.nan
    """A's power over the difference's. Infinite where the two are equal."""
    cosine: float = math.nan
    """For an output: the cosine similarity of the batch's item that agrees least."""
    lost_db: float = 0.0
    """How far the SNR is below the worst of the layer's inputs, and below `ROUNDING_DB`."""
    problem: str = ""
    """What the figures cannot say, such as that the shapes differ."""

    @property
    def level(self) -> float:
        """The SNR, within the range where it tells layers apart. A problem counts as the worst."""
        return -ROUNDING_DB if self.problem else min(max(self.snr_db, -ROUNDING_DB), ROUNDING_DB)


class Speed(Struct, frozen=True, kw_only=True):
    """The time of a call through the engine, measured on each side alternately."""

    seconds_a: float
    seconds_b: float
    ratio: float
    """B's time over A's: the median over the rounds, with its 10th and 90th percentiles below."""
    ratio_low: float
    ratio_high: float
    rounds: int

    @classmethod
    def of(cls, a: Sequence[float], b: Sequence[float]) -> Self:
        """Summarise each side's time in each round. Within a round, both met the same load."""
        low, ratio, high = np.percentile(np.divide(b, a), [10, 50, 90]).tolist()
        return cls(
            seconds_a=float(np.median(a)),
            seconds_b=float(np.median(b)),
            ratio=ratio,
            ratio_low=low,
            ratio_high=high,
            rounds=len(a),
        )


class Side(Struct, frozen=True):
    """One of the two things compared."""

    model: str
    """A served name, or a source."""
    device: str
    options: ModelOptions


class Comparison(Struct, frozen=True, kw_only=True):
    """B, measured against A."""

    a: Side
    b: Side
    inputs: dict[str, Shape]
    verdict: Verdict
    """Whether B's outputs are A's but for rounding, are close to them, or are neither."""
    outputs: tuple[Difference, ...]
    """As the engine answers, with every fusion."""
    layers: tuple[Difference, ...]
    """The inner float tensors that both have, in A's order of execution."""
    first_growth: Difference | None
    """The first layer whose difference is more than rounding."""
    unmatched: tuple[str, ...]
    """A's inner tensors that B has under no name."""
    left_out: tuple[str, ...]
    """Those that did not fit the limit."""
    speed: Speed


def shared_inputs(a: Model, b: Model) -> tuple[ValueSpec, ...]:
    """The inputs that suit both models, with each dimension that either of them fixes."""
    of_a, of_b = ({spec.name: spec for spec in model.inputs} for model in (a, b))
    for letter, own, other in (("A", of_a, of_b), ("B", of_b, of_a)):
        if alone := [name for name, spec in own.items() if spec.required and name not in other]:
            raise _mismatch(f"only {letter} takes {', '.join(map(repr, alone))}", a, b)
    shared = []
    for name in (name for name in of_a if name in of_b):
        if not (spec := _common_spec(of_a[name], of_b[name])):
            kinds = f"{of_a[name].describe()} in A and {of_b[name].describe()} in B"
            raise _mismatch(f"{name!r} is {kinds}", a, b)
        shared.append(spec)
    return tuple(shared)


def _common_spec(a: ValueSpec, b: ValueSpec) -> ValueSpec | None:
    shape = b.shape if a.shape is None else a.shape
    if a.shape is not None and b.shape is not None:
        pairs = list(zip(a.shape, b.shape, strict=False))
        if len(a.shape) != len(b.shape) or any(
            isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs
        ):
            return None
        shape = tuple(y if isinstance(y, int) or x is None else x for x, y in pairs)
    rows = min(filter(None, (a.index_limit, b.index_limit)), default=None)
    common = ValueSpec(a.name, a.type, shape, a.has_default and b.has_default, rows)
    return common if a.type == b.type else None


def _mismatch(what: str, *models: Model) -> InvalidArgument:
    a, b = (", ".join(f"{s.name}: {s.describe()}" for s in each.inputs) for each in models)
    return InvalidArgument(
        f"the two models cannot run on the same inputs: {what}; "
        f"A takes {a or 'none'}, and B takes {b or 'none'}"
    )


def output_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[Difference, ...]:
    """Compare outputs by name. If each model has only one, compare those whatever their names."""
    if len(a) == len(b) == 1:
        b = dict(zip(a, b.values(), strict=True))
    return tuple(
        _output_difference(name, a[name], b[name])
        if name in a and name in b
        else Difference(name=name, problem=f"only in {'A' if name in a else 'B'}")
        for name in {**a, **b}
    )


def _output_difference(name: str, a: Any, b: Any) -> Difference:
    difference = measure(name, a, b)
    if math.isnan(difference.max_abs):  # The shapes differ.
        return difference
    pairs = list(zip(_arrays(a), _arrays(b), strict=True))
    # These types hold labels, where a near miss is a miss. Narrower ones hold pixels and samples.
    if wrong := sum(np.count_nonzero(p != q) for p, q in pairs if p.dtype in _LABEL_TYPES):
        difference = replace(difference, problem=difference.problem or f"{wrong:,} integers differ")
    cosines = (
        _cosine(u, v)
        for p, q in pairs
        if p.dtype.kind not in "OU" and q.dtype.kind not in "OU"
        for u, v in zip(np.atleast_2d(p), np.atleast_2d(q), strict=True)
    )
    return replace(difference, cosine=min(cosines, default=math.nan))


def _cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Over the values that are finite in both. All zeros agree only with all zeros."""
    u, v = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(u) & np.isfinite(v)
    u, v = u[finite], v[finite]
    if not (norms := np.linalg.norm(u) * np.linalg.norm(v)):
        return float(np.array_equal(u, v))
    return float(np.clip(u @ v / norms, -1, 1))


def verdict(outputs: Sequence[Difference]) -> Verdict:
    """Judge the outputs by the one that agrees least."""
    if any(
        difference.cosine < CLOSE_COSINE or difference.level < CLOSE_DB for difference in outputs
    ):
        return "different"
    return "close" if any(difference.level < ROUNDING_DB for difference in outputs) else "same"


def layer_differences(a: Intermediates, b: Intermediates) -> tuple[Difference, ...]:
    levels: dict[str, float] = {}
    of_b, differences = _unfolded(a, b), []
    for tensor in a.tensors:
        name = tensor.name
        before = min((levels.get(each, ROUNDING_DB) for each in tensor.inputs), default=ROUNDING_DB)
        if name in a.values and name in of_b:
            difference = measure(name, a.values[name], of_b[name])
            levels[name] = before if difference.level > before + _SWAMPED_DB else difference.level
            lost = max(before - difference.level, 0.0)
            differences.append(
                replace(difference, node=tensor.node, op_type=tensor.op_type, lost_db=lost)
            )
        elif tensor.op_type not in ("Shape", "Size"):  # These do not depend on the values.
            levels[name] = before
    return tuple(differences)


def _unfolded(a: Intermediates, b: Intermediates) -> dict[str, NDArray[Any]]:
    """B's values by A's names, where B does a Relu or a Clip by the range of a quantized tensor.

    That tensor may keep the name of the activation's input, though it holds the output.
    """
    values = dict(b.values)
    activations = {tensor.name for tensor in b.tensors if tensor.op_type in _FOLDED}
    for tensor in a.tensors:
        if tensor.op_type in _FOLDED and tensor.inputs and tensor.name not in activations:
            before, after = tensor.inputs[0], tensor.name
            if before in values and before in a.values and after in a.values:
                differences = [
                    measure(name, a.values[name], values[before]) for name in (before, after)
                ]
                if differences[1].mse < differences[0].mse:
                    values.setdefault(after, values.pop(before))
    return values


def measure(name: str, a: Any, b: Any) -> Difference:
    """The difference between two values. Where both hold the same NaN or Inf, they agree."""
    x, y = list(_arrays(a)), list(_arrays(b))
    if [each.shape for each in x] != [each.shape for each in y]:
        single = len(x) == len(y) == 1
        shapes = (
            f"{format_shape(x[0].shape)} and {format_shape(y[0].shape)}" if single else "differ"
        )
        return Difference(name=name, problem=f"shapes {shapes}")
    largest = signal = noise = 0.0
    counted = odd = texts = 0
    for p, q in zip(x, y, strict=True):
        if p.dtype.kind in "OU" or q.dtype.kind in "OU":
            texts += int(np.count_nonzero(p.astype(object) != q.astype(object)))
            continue
        for start in range(0, p.size, _BLOCK):  # In blocks, or float64 would take the memory.
            u, v = (each.reshape(-1)[start : start + _BLOCK].astype(np.float64) for each in (p, q))
            if not (finite := np.isfinite(u) & np.isfinite(v)).all():
                odd += int(np.count_nonzero(~(finite | (u == v) | (np.isnan(u) & np.isnan(v)))))
                u, v = u[finite], v[finite]
            difference = np.abs(u - v)
            largest = max(largest, float(difference.max(initial=0)))
            signal += float(np.einsum("i,i", u, u))
            noise += float(np.einsum("i,i", difference, difference))
            counted += u.size
    problem = (
        f"{odd:,} differ by NaN or Inf" if odd else f"{texts:,} strings differ" if texts else ""
    )
    mse = noise / max(counted, 1)
    return Difference(
        name=name, max_abs=largest, mse=mse, snr_db=_decibels(signal, noise), problem=problem
    )


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, dict):
        yield np.array(sorted(map(str, value)))
        yield np.array([value[key] for key in sorted(value, key=str)])
    elif value is not None:
        yield value
