"""Converting values to the containers, element type and shape that a `ValueSpec` declares."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.types import Shape, ValueSpec, format_shape
from inferd.wire import dtypes
from inferd.wire.dtypes import cast

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,4})?", re.IGNORECASE | re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_TRUTH = {"true": 1, "false": 0}
_UNDECODED = re.compile("[\ud800-\udfff]")


def unwrap(type_: str) -> tuple[str, str]:
    """Split `sequence(float32)` into `sequence` and `float32`. A tensor has no container."""
    container, bracket, inner = type_.partition("(")
    return (container, inner.removesuffix(")")) if bracket else ("", type_)


def is_tensor(spec: ValueSpec) -> bool:
    """Whether the input takes one tensor, be it optional."""
    return spec.type in (spec.dtype, f"optional({spec.dtype})")


def fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    """Whether a tensor of this shape is one that the model takes."""
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )


def shaped(array: NDArray[Any], declared: Shape | None) -> NDArray[Any]:
    """The array with the dimensions of 1 that people leave out, such as a batch of one."""
    if declared is None:
        return array
    ones = (1,) * (len(declared) - array.ndim)
    shapes = [ones + array.shape, array.shape + ones]
    if array.size == 1:
        shapes.append((1,) * len(declared))
    elif array.size == 0:  # `[]` cannot spell the dimensions that follow its 0.
        rest = declared[array.ndim :]
        shapes = [array.shape + tuple(size if isinstance(size, int) else 0 for size in rest)]
    for shape in shapes:
        if fits(shape, declared):
            return array.reshape(shape)
    raise InvalidArgument(f"its shape is {format_shape(array.shape)}")


@contextmanager
def reading(spec: ValueSpec) -> Iterator[None]:
    """Add what the model takes to any complaint about the value of this input."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{error}; input {spec.name!r} takes {spec.describe()}") from error


def is_number(text: str) -> bool:
    """Whether the text spells a number or a truth value."""
    text = _plain(text)
    return bool(_NUMBER.fullmatch(text) or _NOT_FINITE.fullmatch(text)) or text.lower() in _TRUTH


def to_vector(items: Sequence[object], dtype: str, place: Callable[[int], str]) -> NDArray[Any]:
    """Convert the items or raise, naming the `place` of the first that is not of this type."""
    try:
        return _convert(items, dtype)
    except InvalidArgument as error:
        problem = error
    # Halving finds the item in about the time that converting them all takes.
    start, end = 0, len(items)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            _convert(items[start:middle], dtype)
            start = middle
        except InvalidArgument:
            end = middle
    try:
        _convert(items[start:end], dtype)
    except InvalidArgument as error:
        problem = error
    raise InvalidArgument(f"{place(start)}: {problem}")


def _convert(items: Sequence[object], dtype: str) -> NDArray[Any]:
    if dtype == "string":
        return np.array([_text(item) for item in items], dtypes.named(dtype))
    if "float" in dtype:
        return cast(np.array([_float(item) for item in items], np.float64), dtype)
    integers = [_integer(item) for item in items]
    try:
        return cast(np.array(integers, np.uint64 if dtype == "uint64" else np.int64), dtype)
    except OverflowError:
        raise InvalidArgument(f"{items[0]!s:.40} is outside the range of {dtype}") from None


def _text(item: object) -> str:
    if not isinstance(item, str):
        raise InvalidArgument(f"{item!r:.40} is not a string")
    if _UNDECODED.search(item):
        raise InvalidArgument("the text is not UTF-8 or UTF-16, so save the file as one of them")
    return item


def _float(item: object) -> float:
    if isinstance(item, float):
        return item
    text = _spelling(item)
    value = float(text)
    if math.isinf(value) and not _NOT_FINITE.fullmatch(text):
        raise InvalidArgument(f"{text:.40} is too large for any float")
    return value


def _integer(item: object) -> int:
    if isinstance(item, int):
        return item
    if isinstance(item, float) and abs(item) >= 2**53:
        raise InvalidArgument(f"{item} may have been rounded, so write it as an integer")
    exact = Decimal(_spelling(item))  # numpy.savetxt writes 101 as 1.010000000000000000e+02.
    if not exact.is_finite() or exact != exact.to_integral_value():
        raise InvalidArgument(f"{item!s:.40} is not a whole number")
    return int(exact)


def _spelling(item: object) -> str:
    """The item as text that `float` and `Decimal` read."""
    if item is None or item == "":
        raise InvalidArgument("the value is missing (a float that is not a number is written NaN)")
    text = _plain(str(item))
    if _NUMBER.fullmatch(text) or _NOT_FINITE.fullmatch(text):
        return text
    if text.lower() in _TRUTH:
        return str(_TRUTH[text.lower()])
    hint = " (a comment starts with '# ')" if text.startswith("#") else ""
    raise InvalidArgument(f"{item!r:.40} is not a number{hint}")


def _plain(text: str) -> str:
    return text.strip().replace("\N{MINUS SIGN}", "-")
