"""Leaving the padding out of a run: the trailing positions that a mask rules out in every row.

The first call of each length runs whole. That length is trimmed from then on only if a trimmed run
gives the same outputs, on that call's inputs and on made-up ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferd.analysis.trace.format import Padding
from inferd.errors import InvalidArgument
from inferd.inputs.random import is_mask, random_inputs
from inferd.types import ValueSpec
from inferd_daemon.ipc.artifacts import Artifact, Description
from inferd_daemon.runtime.differences import first_difference

Feed: TypeAlias = dict[str, Any]
Axes: TypeAlias = tuple[int, ...]

_MOST_CUTS = 16384
_SHORTEST_BUCKET = 16


class Cut(NamedTuple):
    """All that a proof holds for."""

    whole: int
    kept: int
    """The positions that some row uses."""
    run: int
    """The length to run at. It is more than `kept` with `pad_batches`."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """The shape of a row of each input."""
    outputs: tuple[str, ...]


class Proof(NamedTuple):
    axes: list[Axes]
    """Where each output has the positions."""

    def restore(self, outputs: list[Any], cut: Cut) -> list[Any]:
        """The outputs at their whole length, with zeros for the padding."""
        pairs = zip(outputs, self.axes, strict=True)
        return [_resized(each, axes, cut.kept, cut.whole) for each, axes in pairs]


class Trimmer:
    def __init__(self, artifact: Artifact) -> None:
        self._recipe, self._specs = artifact.recipe, artifact.description.inputs
        self._mask = artifact.recipe.options.trim_padding
        (length,) = (
            spec.shape[1] for spec in self._specs if spec.shape and spec.name == self._mask
        )
        self._axes = {spec.name: _axes_like(spec, length) for spec in self._specs}
        self.proofs: dict[Cut, Proof | None] = {}
        """None for a cut that changes the outputs."""

    def cut_for(self, feed: Feed, outputs: list[str]) -> Cut | None:
        """None if the call runs whole. So does any mask but ones followed by zeros."""
        if not (kept := _used_length(mask := feed[self._mask])):
            return None
        run = _bucket(kept) if self._recipe.options.pad_batches else kept
        if run == (whole := mask.shape[1]) or any(type(v) is not np.ndarray for v in feed.values()):
            return None
        shapes = tuple([(name, array.shape[1:]) for name, array in feed.items()])
        cut = Cut(whole, kept, run, shapes, tuple(outputs))
        return cut if self.proofs.get(cut, len(self.proofs) < _MOST_CUTS) else None

    def trim(self, feed: Feed, cut: Cut) -> Feed:
        trimmed = {}
        for name, array in feed.items():
            axes = tuple([axis for axis in self._axes[name] if array.shape[axis] == cut.whole])
            trimmed[name] = _resized(array, axes, min(cut.run, cut.whole), cut.run)
        return trimmed

    def prove(
        self, cut: Cut, feed: Feed, whole: list[Any], run: Callable[[list[str], Feed], list[Any]]
    ) -> Proof | None:
        """`whole` has the outputs for the feed as it is. A made-up row has noise for padding."""
        names, shapes = list(cut.outputs), {}
        for spec in (each for each in self._specs if each.name in feed):
            shape, is_free = feed[spec.name].shape, spec.shape and type(spec.shape[0]) is not int
            has_rows = is_free and shape[0] == len(feed[self._mask])
            shapes[spec.name] = (1, *shape[1:]) if has_rows else shape
        made_up = random_inputs(self._specs, shapes=shapes, seed=cut.kept)
        made_up[self._mask][:] = np.arange(cut.whole) < cut.kept
        proof, expected = None, run(names, made_up)
        if all(_tells_much(each) for each in expected):
            proof = self._compare(cut, expected, run(names, self.trim(made_up, cut)))
        if proof:
            proof = self._compare(cut, whole, run(names, self.trim(feed, cut)))
        self.proofs[cut] = proof
        return proof

    def _compare(self, cut: Cut, whole: list[Any], trimmed: list[Any]) -> Proof | None:
        proof = Proof([])
        for long, short in zip(whole, trimmed, strict=True):
            sizes = zip(long.shape, short.shape, strict=False)
            proof.axes.append(tuple(n for n, p in enumerate(sizes) if p == (cut.whole, cut.run)))
        restored = proof.restore(whole, cut), proof.restore(trimmed, cut)
        return None if first_difference(self._recipe, cut.outputs, *restored) else proof


def check_model(name: str, description: Description, is_random: bool) -> None:
    inputs = description.inputs
    if coarse := [each for each in description.outputs if not each.type.startswith("float")]:
        raise InvalidArgument(
            f"trim_padding cannot be proved for output {coarse[0].name!r}, of {coarse[0].type}, "
            "which could agree by chance; export the model with floats as its only outputs"
        )
    if is_random:
        raise InvalidArgument("trim_padding cannot be proved for a model that draws random numbers")
    if name not in (masks := [spec.name for spec in inputs if _may_be_mask(spec)]):
        could = f"it could be {' or '.join(masks)}" if masks else "the model has none"
        raise InvalidArgument(
            f"trim_padding takes a mask, an input of numbers with the shape [rows, length] and a "
            f"free length, and {name!r} is not one; {could}"
        )


def padding_of(feed: Feed, artifact: Artifact) -> Padding | None:
    """For traces: how much of a call is masked, by the first input that is called a mask."""
    named = artifact.recipe.options.trim_padding
    for spec in filter(_may_be_mask, artifact.description.inputs):
        if spec.name == named or (not named and is_mask(spec.name)):
            mask = feed[spec.name]
            if not (mask == 1).any() or not (masked := float(np.mean(mask == 0))):
                return None
            kept = (not named and _used_length(mask)) or mask.shape[1]
            return Padding(spec.name, round(masked, 3), round(1 - kept / mask.shape[1], 3))
    return None


def _tells_much(output: NDArray[Any]) -> bool:
    """Labels and saturated values could agree by chance."""
    return bool((np.abs(output - np.round(output)) > 0).any())


def _may_be_mask(spec: ValueSpec) -> bool:
    is_number = spec.type.startswith(("int", "uint", "bool")) or spec.type in ("float16", "float32")
    shape = spec.shape or ()
    return spec.required and is_number and len(shape) == 2 and type(shape[1]) is not int


def _axes_like(spec: ValueSpec, length: object) -> Axes:
    """The axes of an input that may have the mask's length. A wrong guess fails the proof."""
    sizes = list(enumerate(spec.shape or ()))[1:]
    if named := tuple(axis for axis, size in sizes if length and size == length):
        return named
    return tuple(axis for axis, size in sizes[:1] if type(size) is not int)


def _used_length(mask: NDArray[Any]) -> int:
    """The longest row's length, or 0 unless each row is some ones and then zeros."""
    lengths = np.count_nonzero(mask, axis=1)
    is_plain = mask.size and lengths.min() and (mask == (np.c_[: mask.shape[1]] < lengths).T).all()
    return int(lengths.max()) if is_plain else 0


def _bucket(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    step = max(1 << max((length - 1).bit_length() - 2, 0), _SHORTEST_BUCKET)
    return -(-length // step) * step


def _resized(array: Any, axes: Axes, kept: int, length: int) -> Any:
    """The first so many positions along these axes, and zeros after them up to a length."""
    if not axes:
        return array
    part = tuple(slice(kept if axis in axes else None) for axis in range(array.ndim))
    shape = [length if axis in axes else size for axis, size in enumerate(array.shape)]
    resized = np.full(shape, "", object) if array.dtype == object else np.zeros(shape, array.dtype)
    resized[part] = array[part]
    return resized
