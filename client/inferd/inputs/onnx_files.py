"""ONNX's .pb files, each of one value. onnx is slow to import, so import this module late."""

from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto, numpy_helper
from onnx.checker import ValidationError

from inferd.errors import InvalidArgument
from inferd.inputs.declared import unwrap

_Proto = TypeVar("_Proto", bound=Message)


def tensor_name(data: bytes) -> str:
    """The name that a tensor was saved under, if the data is a tensor and it has one."""
    tensor = _parse(data, TensorProto())
    return "" if tensor is None else tensor.name


def read(data: bytes, type_: str) -> Any:
    """The value in a file. A protobuf message does not say what it is, so the input's type does."""
    container, inner = unwrap(type_)
    proto: Message
    if container == "optional":
        optional = _parse(data, OptionalProto())
        # A bare sequence parses as an optional of its items.
        if optional is None or (inner.startswith("sequence") and optional.HasField("tensor_value")):
            return read(data, inner)
        proto = optional
    else:
        proto = {"": TensorProto, "sequence": SequenceProto, "map": MapProto}[container]()
    try:
        if _parse(data, proto) is not None:
            return _value(proto)
    except (ValueError, TypeError, KeyError, IndexError, ValidationError) as error:
        raise InvalidArgument(f"it is a damaged {type(proto).__name__} ({error})") from error
    raise InvalidArgument(f"it is not an ONNX {type(proto).__name__}")


def _parse(data: bytes, proto: _Proto) -> _Proto | None:
    """Most messages parse as any other, but they leave fields that it does not know."""
    try:
        proto.ParseFromString(data)
    except DecodeError:
        return None
    size = proto.ByteSize()
    proto.DiscardUnknownFields()
    return proto if proto.ByteSize() == size else None


def _value(proto: Message) -> Any:
    match proto:
        case TensorProto(data_location=TensorProto.EXTERNAL):
            raise InvalidArgument("its data is in another file, so save it with the data inside")
        case TensorProto():
            array = numpy_helper.to_array(proto)
            return array.astype(object) if proto.data_type == TensorProto.STRING else array
        case MapProto():
            keys = [*proto.keys, *(key.decode() for key in proto.string_keys)]
            values = (np.asarray(value).item() for value in _value(proto.values))
            return dict(zip(keys, values, strict=True))
    contents = [value for field, value in proto.ListFields() if field.message_type]
    if isinstance(proto, SequenceProto):
        return [_value(item) for items in contents for item in items]
    if isinstance(proto, OptionalProto):
        return _value(contents[0]) if contents else None
    raise InvalidArgument("sparse tensors cannot be inputs")


def dumps(name: str, value: Any) -> bytes:
    proto: Message
    try:
        if value is None:
            proto = OptionalProto(name=name)
        elif isinstance(value, list):
            proto = numpy_helper.from_list(value, name)
        elif isinstance(value, dict):
            proto = _map(name, value)
        else:
            proto = numpy_helper.from_array(value, name)
        return proto.SerializeToString()
    except (ValueError, TypeError, EncodeError) as error:
        raise InvalidArgument(f"ONNX cannot store {name!r} ({error})") from error


def _map(name: str, value: dict[Any, Any]) -> MapProto:
    """Up to 1.22 at least, onnx's `from_dict` takes a string key for the name of a dtype."""
    items = numpy_helper.from_list([np.asarray(item) for item in value.values()])
    if all(isinstance(key, str) for key in value):
        keys = [key.encode() for key in value]
        return MapProto(name=name, key_type=TensorProto.STRING, string_keys=keys, values=items)
    return MapProto(name=name, key_type=TensorProto.INT64, keys=list(value), values=items)
