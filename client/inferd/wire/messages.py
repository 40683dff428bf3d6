"""The values of `inferd.types` to protobuf messages and back, field by field of the same name."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeAlias, TypeVar

import msgspec
from google.protobuf.message import Message

from inferd.errors import InvalidArgument

M = TypeVar("M", bound=Message)
S = TypeVar("S")

_TIMESTAMP, _DURATION = "google.protobuf.Timestamp", "google.protobuf.Duration"
_SHAPE = "inferd.v1.Shape"
_EPOCH = datetime.fromtimestamp(0, UTC)
_Convert: TypeAlias = Callable[[Any], Any]


def build(kind: type[M], **fields: Any) -> M:
    """A message from Python values: structs, datetimes, seconds, shapes, lower-case enum names."""
    try:
        return kind(**_to_fields(kind.DESCRIPTOR, fields))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"an argument has the wrong type or range: {error}") from None


def read(message: Message, kind: type[S]) -> S:
    """The value of type `kind` that a message stands for. Absent fields take their defaults."""
    try:
        return msgspec.convert(_from_message(message), kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"wrong {message.DESCRIPTOR.name}: {error}") from None


def _to_fields(descriptor: Any, values: dict[str, Any]) -> dict[str, Any]:
    writers = _writers(descriptor)
    return {n: writers[n](v) for n, v in values.items() if v is not None and n in writers}


def _from_message(message: Any) -> dict[str, Any]:
    return {
        name: convert(getattr(message, name))
        for name, may_be_absent, convert in _readers(message.DESCRIPTOR)
        if not may_be_absent or message.HasField(name)
    }


@cache
def _writers(descriptor: Any) -> dict[str, _Convert]:
    return {field.name: _over_items(field, _writer) for field in descriptor.fields}


@cache
def _readers(descriptor: Any) -> list[tuple[str, bool, _Convert]]:
    return [(f.name, f.has_presence, _over_items(f, _reader)) for f in descriptor.fields]


def _over_items(field: Any, for_one: Callable[[Any], _Convert]) -> _Convert:
    convert = for_one((entry := _map_value(field)) or field)
    if entry:
        return lambda items: {key: convert(items[key]) for key in sorted(items)}
    return (lambda items: list(map(convert, items))) if field.is_repeated else convert


def _writer(field: Any) -> _Convert:
    if field.enum_type:
        prefix = _enum_prefix(field)
        return lambda value: prefix + value.upper()
    if not (kind := field.message_type):
        return _as_it_is
    special: dict[str, _Convert] = {
        _TIMESTAMP: lambda moment: _time_fields(moment.timestamp()),
        _DURATION: _time_fields,
        _SHAPE: lambda shape: {
            "dimensions": [{"name" if isinstance(size, str) else "size": size} for size in shape]
        },
    }
    return special.get(kind.full_name, lambda v: _to_fields(kind, msgspec.structs.asdict(v)))


def _reader(field: Any) -> _Convert:
    if field.enum_type:
        prefix = _enum_prefix(field)
        names = {v.number: v.name.removeprefix(prefix).lower() for v in field.enum_type.values}
        return lambda number: names.get(number, number)
    if not (kind := field.message_type):
        return _as_it_is
    special: dict[str, _Convert] = {
        _TIMESTAMP: lambda time: _EPOCH + timedelta(0, time.seconds, time.nanos // 1000),
        _DURATION: lambda time: time.seconds + time.nanos / 1e9,
        _SHAPE: lambda shape: [
            getattr(d, which) if (which := d.WhichOneof("kind")) else None for d in shape.dimensions
        ],
    }
    return special.get(kind.full_name, _from_message)


def _as_it_is(value: Any) -> Any:
    return value


def _time_fields(seconds: float) -> dict[str, int]:
    whole, micros = divmod(round(seconds * 1e6), 10**6)
    return {"seconds": whole, "nanos": micros * 1000}


def _map_value(field: Any) -> Any:
    """The field that describes a map's values, or None if `field` is not a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def _enum_prefix(field: Any) -> str:
    return str(field.enum_type.values[0].name).removesuffix("UNSPECIFIED")
