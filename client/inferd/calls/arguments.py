"""Arguments that callers may write in more than one way."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from inferd.devices import device_name
from inferd.errors import InvalidArgument
from inferd.types import ModelOptions
from inferd.units import parse_duration, parse_size

Duration: TypeAlias = float | str
"""Seconds, or text such as `5m`."""

Size: TypeAlias = int | str
"""Bytes, or text such as `512MB`."""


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
