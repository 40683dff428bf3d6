"""Frames to the protobuf messages of inference.proto, and back."""

from collections.abc import Mapping

from inferd.errors import InvalidArgument
from inferd.v1 import inference_pb2, values_pb2
from inferd.wire.frames import Map, Reply, Request, Sequence, Span, Tensor, Value


def request_to_proto(request: Request) -> inference_pb2.InferRequest:
    message = inference_pb2.InferRequest(
        model=request.model,
        outputs=request.outputs,
        version=request.version,
        payload_size=request.payload_size,
        suspect=request.suspect,
    )
    for name, value in request.inputs.items():
        _fill(message.inputs[name], value, None)
    return message


def request_from_proto(message: inference_pb2.InferRequest, request_id: str) -> Request:
    return Request(
        message.model,
        _values(message.inputs, sorted(message.inputs)),
        message.payload_size,
        list(message.outputs),
        message.version,
        message.suspect,
        request_id,
    )


def reply_to_proto(reply: Reply, inline: memoryview | None = None) -> inference_pb2.InferResponse:
    """Given the reply's payload as `inline`, the message holds all the bytes itself."""
    message = inference_pb2.InferResponse(
        output_names=list(reply.outputs),
        version=reply.version,
        trace=reply.trace,
        lane_device=reply.lane_device,
        payload_size=reply.payload_size if inline is None else 0,
    )
    for name, value in reply.outputs.items():
        _fill(message.outputs[name], value, inline)
    return message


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
    return None


def _tensor(message: values_pb2.Tensor) -> Tensor:
    shape = tuple(message.shape)
    if shape and min(shape) < 0:
        raise InvalidArgument(f"the shape {list(shape)} has a negative dimension")
    data = (
        Span(message.span.offset, message.span.size) if message.HasField("span") else message.data
    )
    return Tensor(message.data_type, shape, data, message.untyped)
