"""The values of `inferd.types` to protobuf messages and back, field by field of the same name."""

from datetime import UTC
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

from inferd.errors import InvalidArgument

M = TypeVar("M", bound=Message)
S = TypeVar("S")

_TIMESTAMP, _DURATION = "google.protobuf.Timestamp", "google.protobuf.Duration"
_SHAPE = "inferd.v1.Shape"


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
    fields: dict[str, Any] = {}
    for name, value in values.items():
        field = descriptor.fields_by_name.get(name)
        if field is None or value is None:
            continue
        if entry := _map_value(field):
            fields[name] = {key: _to_proto(entry, item) for key, item in value.items()}
        elif field.is_repeated:
            fields[name] = [_to_proto(field, item) for item in value]
        else:
            fields[name] = _to_proto(field, value)
    return fields


def _to_proto(field: Any, value: Any) -> Any:
    if field.enum_type:
        return _enum_prefix(field) + value.upper()
    if not field.message_type:
        return value
    name = field.message_type.full_name
    if name in (_TIMESTAMP, _DURATION):
        seconds = value.timestamp() if name == _TIMESTAMP else value
        whole, micros = divmod(round(seconds * 1e6), 10**6)
        return {"seconds": whole, "nanos": micros * 1000}
    if name == _SHAPE:
        sizes = [{"name" if isinstance(size, str) else "size": size} for size in value]
        return {"dimensions": sizes}
    return _to_fields(field.message_type, msgspec.structs.asdict(value))


def _from_message(message: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if entry := _map_value(field):
            values[field.name] = {key: _from_proto(entry, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            values[field.name] = [_from_proto(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            values[field.name] = _from_proto(field, value)
    return values


def _from_proto(field: Any, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name.removeprefix(_enum_prefix(field)).lower() if known else value
    if not field.message_type:
        return value
    name = field.message_type.full_name
    if name == _TIMESTAMP:
        return value.ToDatetime(UTC)
    if name == _DURATION:
        return value.seconds + value.nanos / 1e9
    if name == _SHAPE:
        return [
            getattr(d, kind) if (kind := d.WhichOneof("kind")) else None for d in value.dimensions
        ]
    return _from_message(value)


def _map_value(field: Any) -> Any:
    """The field that describes a map's values, or None if `field` is not a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def _enum_prefix(field: Any) -> str:
    return str(field.enum_type.values[0].name).removesuffix("UNSPECIFIED")
