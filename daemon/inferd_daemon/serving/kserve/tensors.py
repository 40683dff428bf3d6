"""Translating KServe calls to requests, and replies back. Raw bytes have one layout in both."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import codec, dtypes
from inferd.wire.codec import Payload
from inferd.wire.frames import HIGH, NORMAL, Reply, Request, Span, Tensor, Value
from inferd_daemon.repository.config import DATATYPES, TYPES, Dims, TritonConfig, fits, reshaped
from inferd_daemon.serving.kserve import protocol_pb2 as pb
from inferd_daemon.serving.kserve.parameters import (
    class_counts,
    number,
    refuse_sequences,
    refuse_shared_memory,
    version_number,
)


def to_request(
    message: pb.ModelInferRequest, raw: Sequence[Any], config: TritonConfig
) -> tuple[Request, Payload]:
    refuse_sequences(message.parameters)
    payload = Payload()
    if raw and len(raw) != len(message.inputs):
        raise InvalidArgument(
            f"the call has {len(message.inputs)} inputs, and raw contents for {len(raw)}"
        )
    inputs: dict[str, Value] = {}
    for index, given in enumerate(message.inputs):
        try:
            if given.name in inputs:
                raise InvalidArgument("it is given twice")
            inputs[given.name] = tensor = _tensor(given, raw[index] if raw else None, payload)
            tensor.shape = _shape_for_model(tensor.shape, given.name, config)
        except InvalidArgument as error:
            raise InvalidArgument(f"input {given.name!r}: {error}") from None
    for wanted in message.outputs:
        refuse_shared_memory(wanted.parameters)
    outputs = [each.name for each in message.outputs] or list(config.outputs)
    version = version_number(message.model_version)
    request = Request(message.model_name, inputs, payload.size, outputs, version)
    request.priority = HIGH if number(message.parameters, "priority") == 1 else NORMAL
    request.has_deadline = number(message.parameters, "timeout") > 0
    return request, payload


def to_response(
    asked: pb.ModelInferRequest,
    reply: Reply,
    payload: memoryview,
    config: TritonConfig,
    has_rows: bool,
) -> tuple[pb.ModelInferResponse, list[bytes | memoryview]]:
    """The response without its contents, and each output's bytes, which may lie in the payload."""
    response = pb.ModelInferResponse(
        model_name=asked.model_name, model_version=str(reply.version), id=asked.id
    )
    classes, contents = class_counts(asked), list[bytes | memoryview]()
    for name, value in reply.outputs.items():
        if not isinstance(value, Tensor) or dtypes.NAMES[value.dtype] not in DATATYPES:
            raise InvalidArgument(
                f"output {name!r} is of a kind that this protocol cannot carry; ask for the "
                "others by name, or use inferd's own"
            )
        shape = _shape_for_client(value.shape, name, config)
        if count := classes.get(name):
            labels = config.outputs[name].labels if name in config.outputs else ()
            value = _top_classes(codec.view(value, payload), count, labels, has_rows)
            shape = value.shape
        data = value.data
        datatype = DATATYPES[dtypes.NAMES[value.dtype]]
        response.outputs.add(name=name, datatype=datatype, shape=shape)
        contents.append(payload[data.offset :][: data.size] if isinstance(data, Span) else data)
    return response, contents


def _tensor(
    given: pb.ModelInferRequest.InferInputTensor, raw: bytes | None, payload: Payload
) -> Tensor:
    refuse_shared_memory(given.parameters)
    if given.datatype not in TYPES:
        raise InvalidArgument(f"{given.datatype!r:.40} is none of {', '.join(TYPES)}")
    (name, field), shape = TYPES[given.datatype], tuple(given.shape)
    if shape and min(shape) < 0:
        raise InvalidArgument(f"the shape {list(shape)} has a negative dimension")
    if raw is not None:
        if given.contents.ByteSize():
            raise InvalidArgument("it has both raw and typed contents; send one or the other")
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
    is_widened = field in ("int_contents", "uint_contents")
    array = dtypes.cast(np.array(items, np.int64), name) if is_widened else np.array(items, name)
    return Tensor(dtypes.CODES[name], shape, payload.add(array))


def _shape_for_model(shape: Dims, name: str, config: TritonConfig) -> Dims:
    tensor = config.inputs.get(name)
    if tensor is None or tensor.dims is None:
        return shape
    if not fits(shape, dims := config.with_batch(tensor.dims)):
        raise InvalidArgument(
            f"its shape is {list(shape)}, but the model's config.pbtxt takes {list(dims)}"
        )
    if tensor.reshape is None:
        return shape
    return reshaped(shape, dims, config.with_batch(tensor.reshape))


def _shape_for_client(shape: Dims, name: str, config: TritonConfig) -> Dims:
    tensor = config.outputs.get(name)
    if tensor is None or tensor.dims is None or tensor.reshape is None:
        return shape
    if not fits(shape, expected := config.with_batch(tensor.reshape)):
        raise InvalidArgument(
            f"the model gave output {name!r} the shape {list(shape)}, but its config.pbtxt "
            f"expects {list(expected)}; correct that output's reshape"
        )
    return reshaped(shape, expected, config.with_batch(tensor.dims))


def _top_classes(scores: NDArray[Any], count: int, labels: Sequence[str], per_row: bool) -> Tensor:
    """The highest scores as `SCORE:INDEX[:LABEL]`, of each row or else of the whole tensor."""
    if scores.dtype == object or not scores.size:
        raise InvalidArgument("only an output that has numbers can be classified")
    per_row, whole_numbers = per_row and scores.ndim > 0, scores.dtype.kind in "biu"
    rows = scores.reshape(len(scores) if per_row else 1, -1)
    # `~` reverses the order of integers, where `-` could overflow.
    best = np.argsort(~rows if whole_numbers else -rows.astype(float), kind="stable")[:, :count]

    def text(score: Any, index: int) -> str:
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        return f"{int(score) if whole_numbers else format(float(score), 'f')}:{index}{label}"

    texts = [[text(row[n], n) for n in order] for row, order in zip(rows, best, strict=True)]
    data = codec.join_strings(np.array(texts, object)).tobytes()
    return Tensor(dtypes.STRING, best.shape if per_row else best.shape[1:], data)
