"""JSON, and the nested Python values that it parses to."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.inputs.declared import shaped, to_vector, unwrap
from inferd.inputs.numpy_files import typed, widened
from inferd.types import ValueSpec, format_shape

_MAX_RANK = 64


def parse(text: str) -> Any:
    """Python's dialect of JSON, which has NaN and Infinity, less what it would silently lose."""
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        if error.msg == "Extra data":
            raise InvalidArgument(
                f"{place}: more follows the first JSON value, as in JSON Lines; "
                "put the items of a batch in one list"
            ) from error
        raise InvalidArgument(f"{place}: this is not JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise InvalidArgument("it is nested too deeply, or has too long a number") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidArgument(f"the key {key!r} appears more than once")
    return members


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise InvalidArgument(f"{text:.40} is too large for any float")
    return value


def to_value(value: Any, spec: ValueSpec) -> Any:
    """Nested lists, dicts and arrays as the value of an input."""

    def convert(value: Any, type_: str, place: str) -> Any:
        container, inner = unwrap(type_)
        if container == "optional":
            return None if value is None else convert(value, inner, place)
        if container == "sequence":
            if not isinstance(value, list):
                raise InvalidArgument(f"{place} is not a list")
            return [convert(item, inner, f"{place}[{i}]") for i, item in enumerate(value)]
        if container == "map":
            return _map(value, inner.partition(",")[0], spec.dtype, place)
        if isinstance(value, np.ndarray):
            return shaped(typed(value, type_), spec.shape)
        return shaped(_tensor(value, type_, place), spec.shape)

    return convert(value, spec.type, spec.name)


def _map(value: Any, key_type: str, value_type: str, place: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{place} is not a map of keys to values")
    names = list(value)
    keys = to_vector(names, key_type, lambda _: f"a key of {place}")
    values = to_vector(list(value.values()), value_type, lambda i: f"{place}[{names[i]!r}]")
    return _unique(list(zip(keys.tolist(), values.tolist(), strict=True)))


def _tensor(value: Any, dtype: str, place: str) -> NDArray[Any]:
    shape: list[int] = []

    def element(index: int) -> str:
        return place + "".join(f"[{i}]" for i in np.unravel_index(index, shape))

    items = [value]
    while items and isinstance(items[0], list) and len(shape) < _MAX_RANK:
        length = len(items[0])
        for index, row in enumerate(items):
            if not isinstance(row, list) or len(row) != length:
                raise InvalidArgument(
                    f"{element(index)} is not a list of {length} items, as {element(0)} is"
                )
        shape.append(length)
        items = [item for row in items for item in row]
    return to_vector(items, dtype, element).reshape(shape)


def to_jsonable(value: object) -> Any:
    """A value as strict JSON allows it: "NaN", "Infinity" and "-Infinity" are strings."""
    if isinstance(value, np.ndarray | np.generic):
        array = widened(np.asarray(value))
        plain = array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all())
        return array.tolist() if plain else to_jsonable(array.tolist())
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def dumps(outputs: Mapping[str, Any]) -> str:
    """One object, with a line for each output."""
    for name, value in outputs.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, np.ndarray) and 0 in item.shape[:-1]:
                shape = format_shape(item.shape)
                raise InvalidArgument(f"JSON has no way to write the shape {shape} of {name!r}")
    lines = (
        json.dumps({name: to_jsonable(value)}, ensure_ascii=False, allow_nan=False)[1:-1]
        for name, value in outputs.items()
    )
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"
