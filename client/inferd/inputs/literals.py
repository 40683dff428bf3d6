"""Values with no type of their own, as in JSON and CSV, turned into the type that a model takes."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import dtypes
from inferd.wire.casting import cast

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,4})?", re.IGNORECASE | re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_TRUTH = {"true": 1, "false": 0}
_UNDECODED = re.compile("[\ud800-\udfff]")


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
