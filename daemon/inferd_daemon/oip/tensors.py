"""The protocol's calls and answers, to a lane's and back. Raw contents are laid out alike."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import casting, codec, dtypes
from inferd.wire.codec import Payload
from inferd.wire.frames import NORMAL, Reply, Request, Span, Tensor, Value
from inferd_daemon.oip import protocol_pb2 as pb

_TYPES = {
    "BOOL": ("bool", "bool_contents"),
    "INT8": ("int8", "int_contents"),
    "INT16": ("int16", "int_contents"),
    "INT32": ("int32", "int_contents"),
    "INT64": ("int64", "int64_contents"),
    "UINT8": ("uint8", "uint_contents"),
    "UINT16": ("uint16", "uint_contents"),
    "UINT32": ("uint32", "uint_contents"),
    "UINT64": ("uint64", "uint64_contents"),
    "FP16": ("float16", ""),
    "BF16": ("bfloat16", ""),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
    "BYTES": ("string", "bytes_contents"),
}
"""Our name for each, and the field of its typed contents."""
DATATYPES = {ours: theirs for theirs, (ours, _) in _TYPES.items()}
_HIGH = 0


def version_number(text: str) -> int:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise InvalidArgument(f"a version is a number from 1, not {text!r:.40}")
    return int(text or 0)


def number(parameters: Any, name: str) -> int:
    """Zero if it is absent."""
    return (
        max(parameters[name].int64_param, parameters[name].uint64_param)
        if name in parameters
        else 0
    )


def to_request(message: pb.ModelInferRequest) -> tuple[Request, Payload]:
    raw, payload = message.raw_input_contents, Payload()
    if raw and len(raw) != len(message.inputs):
        raise InvalidArgument(
            f"the call has {len(message.inputs)} inputs, and raw contents for {len(raw)}"
        )
    inputs: dict[str, Value] = {}
    for index, given in enumerate(message.inputs):
        try:
            if given.name in inputs:
                raise InvalidArgument("it is given twice")
            inputs[given.name] = _tensor(given, raw[index] if raw else None, payload)
        except InvalidArgument as error:
            raise InvalidArgument(f"input {given.name!r}: {error}") from None
    for wanted in message.outputs:
        _refuse_shared_memory(wanted.parameters)
    outputs, version = [each.name for each in message.outputs], message.model_version
    request = Request(message.model_name, inputs, payload.size, outputs, version_number(version))
    request.priority = _HIGH if number(message.parameters, "priority") == 1 else NORMAL
    return request, payload


def to_response(
    asked: pb.ModelInferRequest, reply: Reply, payload: memoryview
) -> pb.ModelInferResponse:
    response = pb.ModelInferResponse(
        model_name=asked.model_name, model_version=str(reply.version), id=asked.id
    )
    classes = {each.name: number(each.parameters, "classification") for each in asked.outputs}
    for name, value in reply.outputs.items():
        if not isinstance(value, Tensor) or dtypes.NAMES[value.dtype] not in DATATYPES:
            raise InvalidArgument(
                f"output {name!r} is of a kind that this protocol cannot carry; ask for the "
                "others by name, or use inferd's own"
            )
        data = value.data
        if count := classes.get(name):
            value, data = _top_classes(codec.view(value, payload), count)
        elif isinstance(data, Span):
            data = bytes(payload[data.offset : data.offset + data.size])
        datatype = DATATYPES[dtypes.NAMES[value.dtype]]
        response.outputs.add(name=name, datatype=datatype, shape=value.shape)
        response.raw_output_contents.append(data)
    return response


def _tensor(
    given: pb.ModelInferRequest.InferInputTensor, raw: bytes | None, payload: Payload
) -> Tensor:
    _refuse_shared_memory(given.parameters)
    if given.datatype not in _TYPES:
        raise InvalidArgument(f"{given.datatype!r:.40} is none of {', '.join(_TYPES)}")
    (name, field), shape = _TYPES[given.datatype], tuple(given.shape)
    if shape and min(shape) < 0:
        raise InvalidArgument(f"the shape {list(shape)} has a negative dimension")
    if raw is not None:
        return Tensor(dtypes.CODES[name], shape, payload.add(np.frombuffer(raw, np.uint8)))
    if not field:
        raise InvalidArgument(f"{given.datatype} has no typed contents; send it raw")
    items = getattr(given.contents, field)
    if len(items) != math.prod(shape):
        raise InvalidArgument(f"{field} has {len(items)} items, and the shape is {list(shape)}")
    if name == "string":
        return Tensor(
            dtypes.STRING, shape, payload.add(codec.join_strings(np.array(items, object)))
        )
    narrow = field in ("int_contents", "uint_contents")
    array = casting.cast(np.array(items, np.int64), name) if narrow else np.array(items, name)
    return Tensor(dtypes.CODES[name], shape, payload.add(array))


def _refuse_shared_memory(parameters: Any) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidArgument("Triton's shared memory is not served; inferd's library has its own")


def _top_classes(scores: NDArray[Any], count: int) -> tuple[Tensor, bytes]:
    """For each row, the highest scores as `SCORE:INDEX`."""
    if scores.dtype == object or not scores.size:
        raise InvalidArgument("only an output that has numbers can be classified")
    rows = scores.astype(float).reshape(len(scores) if scores.ndim > 1 else 1, -1)
    best = np.argsort(-rows, axis=1, kind="stable")[:, :count]
    texts = [[f"{row[n]:f}:{n}" for n in order] for row, order in zip(rows, best, strict=True)]
    shape = best.shape if scores.ndim > 1 else best.shape[1:]
    data = codec.join_strings(np.array(texts, object)).tobytes()
    return Tensor(dtypes.STRING, shape, data), data
