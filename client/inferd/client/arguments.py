"""Checking a call's arguments, and turning them into what is sent."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from inferd import errors
from inferd.errors import InvalidArgument
from inferd.types import ModelOptions, Priority, device_name
from inferd.units import parse_duration, parse_size
from inferd.wire.codec import Payload, encode
from inferd.wire.frames import PRIORITIES, Request

Duration: TypeAlias = float | str
"""Seconds, or text such as `5m`."""

Size: TypeAlias = int | str
"""Bytes, or text such as `512MB`."""
OPENTELEMETRY = "opentelemetry.trace"


def seconds(duration: Duration | None) -> float | None:
    return None if duration is None else parse_duration(duration)


def size(amount: Size | None) -> int | None:
    return None if amount is None else parse_size(amount)


def model_names(models: str | Sequence[str] | None) -> tuple[str, ...]:
    return (models,) if isinstance(models, str) else tuple(models or ())


def model_options(
    options: ModelOptions | Mapping[str, Any] | None, device: str | None = None
) -> ModelOptions:
    fields = msgspec.structs.asdict(options) if isinstance(options, ModelOptions) else options or {}
    try:
        checked = msgspec.convert(fields, ModelOptions)
    except msgspec.ValidationError as error:
        known = ", ".join(ModelOptions.__struct_fields__)
        raise InvalidArgument(f"wrong model options: {error}; the options are {known}") from None
    return msgspec.structs.replace(checked, device=device_name(device or checked.device))


def build_request(
    model: str,
    inputs: Mapping[str, object],
    outputs: Sequence[str] | None,
    version: int | None,
    priority: Priority = "normal",
    payload: Payload | None = None,
) -> tuple[Request, Payload]:
    if type(model) is not str:
        if not isinstance(model, str):
            raise errors.InvalidArgument(f"give the model's name, not {type(model).__name__}")
        model = _plain(model)
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise errors.InvalidArgument(
            f"inputs are a dict from input name to value, not {type(inputs).__name__}"
        )
    payload, values = payload or Payload(), {}
    for name, value in inputs.items():
        try:
            if not isinstance(name, str):
                raise errors.InvalidArgument("an input's name is a string")
            values[name if type(name) is str else _plain(name)] = encode(value, payload)
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"input {name!r} of model {model!r}: {error}") from None
    request = Request(model, values, payload.size)
    if outputs is not None:
        request.outputs = names(outputs, "outputs")
    _check_text((model, *values))
    if version is not None:
        if type(version) is not int or not 0 < version < 2**32:
            raise errors.InvalidArgument(f"a version is a number from 1, not {version!r}")
        request.version = version
    if priority != "normal":
        request.priority = PRIORITIES.index(checked_priority(priority))
    request.traceparent = traceparent()
    return request, payload


def checked_priority(priority: Priority) -> Priority:
    if priority not in PRIORITIES:
        raise errors.InvalidArgument(f"a priority is high, normal or low, not {priority!r:.40}")
    return priority


def traceparent() -> str:
    """That of the current span, in a program that has imported OpenTelemetry."""
    current = getattr(sys.modules.get(OPENTELEMETRY), "get_current_span", None)
    if not (current and (span := current().get_span_context()).is_valid):
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def names(given: Iterable[str], argument: str) -> list[str]:
    if not isinstance(given, Iterable):
        raise errors.InvalidArgument(f"{argument} is a list of names, not {given!r}")
    _check_text(found := list(map(_plain, [given] if isinstance(given, str) else given)))
    return found


def _check_text(names: Iterable[str]) -> None:
    try:
        "".join(names).encode()
    except UnicodeError:
        raise errors.InvalidArgument("a name in this call cannot be written as UTF-8") from None


def _plain(name: object) -> str:
    """The text of a numpy string or an enum's member, which the wire takes only as a `str`."""
    return str.__str__(name) if isinstance(name, str) else str(name)
