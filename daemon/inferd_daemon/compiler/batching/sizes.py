"""Arithmetic on the number of rows, which the trials see only for the smallest batches.

What they show holds for any batch if each element of each size is either constant or a multiple of
the number of rows, and comes from an operator that cannot bend later on, as `min(rows, 4)` does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from inferd_daemon.compiler.batching.rules import WITH_OPERANDS
from inferd_daemon.compiler.batching.trials import Trial

Series = NDArray[Any]
"""A tensor's value in each trial, along a new last axis."""

_MOVES = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
_STRAIGHT = {"Abs", "Add", "Concat", "Mul", "ReduceProd", "Sub"}


def series(trials: Sequence[Trial], name: str) -> Series:
    return np.stack([trial.values[name] for trial in trials], axis=-1)


def changes(values: Series) -> NDArray[Any]:
    return np.asarray((values != values[..., :1]).any(axis=-1))


def is_steady(node: NodeProto, with_sizes: list[int], name: str, trials: Sequence[Trial]) -> bool:
    """Whether this output goes on as the trials show it, given that the node's inputs do."""
    made = series(trials, name)
    if len(growing := made[changes(made)]):
        multiples = growing[:, :1] * [trial.rows for trial in trials]
        if made.itemsize < 4 or (growing <= 0).any() or (growing != multiples).any():
            return False
    if node.op_type in WITH_OPERANDS:
        operands = np.broadcast_arrays(*(series(trials, each) for each in node.input))
        return len(operands) == 2 and bool(_CHECKS[node.op_type](*operands, made).all())
    if node.op_type in _MOVES:
        return with_sizes == [0] and (node.op_type != "Cast" or len(growing) > 0)
    return 0 not in with_sizes if node.op_type == "Where" else node.op_type in _STRAIGHT


def _no_remainder(a: Series, b: Series, made: Series) -> NDArray[Any]:
    return np.asarray(~(changes(a) | changes(b)) | (made * b == a).all(axis=-1))


def _never_overtaken(a: Series, b: Series, made: Series) -> NDArray[Any]:
    """One that grows is no smaller than one that does not, from the first row on."""
    lead = np.where(changes(a), a[..., 0] - b[..., 0], b[..., 0] - a[..., 0])
    return np.asarray((changes(a) == changes(b)) | (lead >= 0))


_CHECKS: dict[str, Callable[..., NDArray[Any]]] = {
    "Div": _no_remainder,
    "Equal": _never_overtaken,
    "Max": _never_overtaken,
}
