"""The values of the small tensors with which a graph computes shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd_daemon.compiler.batching.sizes import MINUS_ONE, ONE, ZERO, Size, Step, product, require

MEASURES = ("Shape", "Size")
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def as_sizes(numbers: NDArray[Any], make: Callable[[Any], Size] = Size) -> NDArray[Any]:
    return np.array([make(n) for n in numbers.ravel().tolist()], object).reshape(numbers.shape)


def evaluate(step: Step, seen: NDArray[Any]) -> NDArray[Any] | None:
    """The output's values, of which the trial has shown one case. None if this is no arithmetic."""
    operator = step.node.op_type
    if operator == "Shape":
        return np.array(step.shape[step.attribute("start") : step.attribute("end")], object)
    if operator == "Size":
        return np.array(product(step.shape), object)
    values = [tensor.values for tensor in step.inputs.values() if tensor.values is not None]
    if operator not in OPERATORS or len(values) < len(step.inputs):
        return None
    if operator in _ELEMENTWISE:
        columns = zip(seen.flat, *(each.flat for each in np.broadcast_arrays(*values)), strict=True)
        elements = [_element(operator, *column) for column in columns]
        return np.array(elements, object).reshape(seen.shape)
    if operator == "Concat":
        return np.concatenate(values, step.attribute("axis"))
    if not all(tensor.is_constant for at, tensor in step.inputs.items() if at):
        return None
    return np.array(_rearranged(step, values[0], seen), object).reshape(seen.shape)


def _rearranged(step: Step, values: NDArray[Any], seen: NDArray[Any]) -> Any:
    match step.node.op_type:
        case "Gather":
            return np.take(values, step.numbers(1), step.axis(0))
        case "ReduceProd":
            require(seen.size == 1 and seen.dtype.kind == "i")
            return product(values.flat)
        case "Slice":
            starts, ends = step.numbers(1, "starts"), step.numbers(2, "ends")
            ranges = map(slice, starts, ends, step.numbers(4, "steps", [1] * len(starts)))
            by_axis = dict(zip(step.axes(3, range(len(starts))), ranges, strict=True))
            return values[tuple(by_axis.get(axis, slice(None)) for axis in range(values.ndim))]
    return values


def _element(operator: str, seen: Any, *operands: Size) -> Size:
    if all(each.is_known for each in operands):
        return Size(seen.item())
    # Floats round, and short integers overflow.
    is_exact = operator == "Equal" or (seen.dtype.kind == "i" and seen.itemsize >= 4)
    result = _ELEMENTWISE[operator](*operands) if is_exact else None
    if result and result.in_trial(1) == seen:  # Which is not so for a fraction cast to an integer.
        return result
    least = sum(each.least for each in operands) if is_exact and operator == "Add" else -np.inf
    return Size.unknown(seen.item(), least, grows=any(each.grows for each in operands))


def _exceeds(a: Size, b: Size) -> bool:
    return b.is_known and a.least > b.factor


def _equal(a: Size, b: Size) -> Size | None:
    return ZERO if _exceeds(a, b) or _exceeds(b, a) else None


def _max(*operands: Size) -> Size | None:
    largest = max(operands, key=lambda each: (each.least, not each.is_known))
    return largest if all(each.is_known or each == largest for each in operands) else None


_ELEMENTWISE: dict[str, Callable[..., Size | None]] = {
    "Abs": lambda a: a if a.least >= 0 else None,
    "Add": Size.plus,
    "Cast": lambda a: a,
    "Div": Size.over,
    "Equal": _equal,
    "Max": _max,
    "Mul": Size.__mul__,
    "Sub": lambda a, b: a.plus(b * MINUS_ONE),
    "Where": lambda condition, a, b: {ONE: a, ZERO: b}.get(condition),
}
"""Each gives the exact result, or None if there is none in terms of the operands."""

OPERATORS = {*_ELEMENTWISE, *_RESHAPES, "Concat", "Gather", "ReduceProd", "Slice"}
