"""Frames to the protobuf messages of inference.proto and sessions.proto, and back."""

from collections.abc import Mapping
from typing import get_args

from inferd.errors import InvalidArgument
from inferd.v1 import inference_pb2, sessions_pb2, values_pb2
from inferd.wire.frames import (
    NORMAL,
    PRIORITIES,
    Action,
    Map,
    Reply,
    Request,
    Sequence,
    Span,
    Step,
    Tensor,
    TensorRef,
    Value,
)

_ACTIONS: tuple[Action, ...] = get_args(Action)


def fill_request(message: inference_pb2.InferRequest, request: Request) -> None:
    """In place, since a message that is put inside another is copied."""
    message.model, message.version = request.model, request.version
    message.payload_size, message.suspect = request.payload_size, request.suspect
    message.priority = request.priority + 1  # type: ignore[assignment]
    message.has_deadline, message.traceparent = request.has_deadline, request.traceparent
    if request.outputs:
        message.outputs.extend(request.outputs)
    for name, value in request.inputs.items():
        _fill(message.inputs[name], value, None)


def request_from_proto(message: inference_pb2.InferRequest, request_id: str = "") -> Request:
    return Request(
        message.model,
        _values(message.inputs, sorted(message.inputs)),
        message.payload_size,
        list(message.outputs),
        message.version,
        message.suspect,
        request_id,
        priority=priority_of(message.priority),
        traceparent=message.traceparent,
        has_deadline=message.has_deadline,
    )


def priority_of(number: int) -> int:
    if not 0 <= number <= len(PRIORITIES):
        raise InvalidArgument(f"{number} is not a priority")
    return number - 1 if number else NORMAL


def fill_step(message: sessions_pb2.Step, step: Step) -> None:
    message.action = _ACTIONS.index(step.action) + 1  # type: ignore[assignment]
    fill_request(message.call, step.request)
    message.keep.extend(step.keep)
    message.release.extend(step.release)
    message.session_id = step.session_id
    message.carry.update(step.carry)


def step_from_proto(message: sessions_pb2.Step) -> Step:
    if not 0 <= message.action <= len(_ACTIONS):
        raise InvalidArgument(f"{message.action} is not an action")
    return Step(
        _ACTIONS[max(message.action - 1, 0)],
        request_from_proto(message.call),
        list(message.keep),
        list(message.release),
        message.session_id,
        dict(message.carry),
    )


def fill_reply(
    message: inference_pb2.InferResponse, reply: Reply, inline: memoryview | None = None
) -> None:
    """Given the reply's payload as `inline`, the message holds all the bytes itself."""
    message.output_names.extend(reply.outputs)
    message.version, message.payload_size = reply.version, 0 if inline else reply.payload_size
    message.trace, message.lane_device = reply.trace, reply.lane_device
    for name, value in reply.outputs.items():
        _fill(message.outputs[name], value, inline)


def reply_from_proto(message: inference_pb2.InferResponse) -> Reply:
    outputs = _values(message.outputs, list(message.output_names))
    return Reply(
        outputs, 0, message.payload_size, message.version, message.trace, message.lane_device
    )


def _fill(message: values_pb2.Value, value: Value, inline: memoryview | None) -> None:
    if isinstance(value, Tensor):
        _fill_tensor(message.tensor, value, inline)
    elif isinstance(value, Sequence):
        message.sequence.SetInParent()
        for item in value.items:
            _fill(message.sequence.items.add(), item, inline)
    elif isinstance(value, Map):
        _fill_tensor(message.map.keys, value.keys, inline)
        _fill_tensor(message.map.values, value.values, inline)
    elif isinstance(value, TensorRef):
        message.handle.id = value.id
        message.handle.data_type = value.dtype  # type: ignore[assignment]
        message.handle.shape.extend(value.shape)


def _fill_tensor(message: values_pb2.Tensor, tensor: Tensor, inline: memoryview | None) -> None:
    message.data_type = tensor.dtype  # type: ignore[assignment]
    message.shape.extend(tensor.shape)
    message.untyped = tensor.untyped
    if isinstance(tensor.data, bytes):
        message.data = tensor.data
    elif inline is not None:
        message.data = bytes(inline[tensor.data.offset : tensor.data.offset + tensor.data.size])
    else:
        message.span.offset, message.span.size = tensor.data.offset, tensor.data.size


def _values(messages: Mapping[str, values_pb2.Value], names: list[str]) -> dict[str, Value]:
    return {name: _value(messages[name]) for name in names}


def _value(message: values_pb2.Value) -> Value:
    match message.WhichOneof("kind"):
        case "tensor":
            return _tensor(message.tensor)
        case "sequence":
            return Sequence([_value(item) for item in message.sequence.items])
        case "map":
            return Map(_tensor(message.map.keys), _tensor(message.map.values))
        case "handle":
            return TensorRef(message.handle.id, message.handle.data_type, _shape(message.handle))
    return None


def _tensor(message: values_pb2.Tensor) -> Tensor:
    data = (
        Span(message.span.offset, message.span.size) if message.HasField("span") else message.data
    )
    return Tensor(message.data_type, _shape(message), data, message.untyped)


def _shape(message: values_pb2.Tensor | values_pb2.Handle) -> tuple[int, ...]:
    shape = tuple(message.shape)
    if shape and min(shape) < 0:
        raise InvalidArgument(f"the shape {list(shape)} has a negative dimension")
    return shape
