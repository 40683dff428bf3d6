"""One call to a model: by lane if that works, and otherwise by gRPC.

The lane is only the fast path. Whatever is unusual (a model that the engine has never seen, an
engine that died) goes by gRPC, where the daemon knows what to do. So errors are the same both ways.
"""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from inferd import errors
from inferd.calls.connection import Connection, time_left, timed_out
from inferd.calls.lanes import LanePool
from inferd.v1 import inference_pb2
from inferd.wire import protos
from inferd.wire.codec import Payload, decode, encode
from inferd.wire.frames import Failure, Reply, Request
from inferd.wire.lane import ANSWERS, Lane


def prepare(
    model: str, inputs: Mapping[str, object], outputs: Sequence[str] | None, version: int | None
) -> tuple[Request, Payload]:
    if type(model) is not str:
        if not isinstance(model, str):
            raise errors.InvalidArgument(f"give the model's name, not {type(model).__name__}")
        model = _plain(model)
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise errors.InvalidArgument(
            f"inputs are a dict from input name to value, not {type(inputs).__name__}"
        )
    payload, values = Payload(), {}
    for name, value in inputs.items():
        try:
            if not isinstance(name, str):
                raise errors.InvalidArgument("an input's name is a string")
            values[name if type(name) is str else _plain(name)] = encode(value, payload)
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"input {name!r} of model {model!r}: {error}") from None
    request = Request(model, values, payload.size)
    if outputs is not None:
        if not isinstance(outputs, Iterable):
            raise errors.InvalidArgument(f"outputs are a list of names, not {outputs!r}")
        request.outputs = list(map(_plain, [outputs] if isinstance(outputs, str) else outputs))
    try:
        "".join((model, *values, *(request.outputs or ()))).encode()
    except UnicodeError:
        raise errors.InvalidArgument("a name in this call cannot be written as UTF-8") from None
    if version is not None:
        if type(version) is not int or not 0 < version < 2**32:
            raise errors.InvalidArgument(f"a version is a number from 1, not {version!r}")
        request.version = version
    return request, payload


def _plain(name: object) -> str:
    """The text of a numpy string or an enum's member, which the wire takes only as a `str`."""
    return str.__str__(name) if isinstance(name, str) else str(name)


async def by_lane(
    connection: Connection,
    pool: LanePool,
    lane: Lane,
    request: Request,
    payload: Payload,
    deadline: float | None,
) -> dict[str, Any] | None:
    """The outputs, or None if the request has to go to the daemon."""
    reusable = False
    try:
        try:
            if payload.size:
                payload.write(lane.arena.reserve(0, payload.size))
            lane.send(request, payload.size)
        except OSError:  # It broke while idle, so the other idle ones have too.
            pool.discard_idle()
            return None
        timeout = None if deadline is None else time_left(deadline)
        if not await connection.transport.wait_for_frame(lane, timeout):
            raise timed_out()
        try:
            answer = lane.receive(ANSWERS)
        except OSError:
            pool.discard_idle()
            request.suspect = True
            return None
        if isinstance(answer, Reply):
            outputs = _outputs(answer, lane.payload(answer))
            lane.arena.trim(answer.payload_offset + answer.payload_size)
            reusable = True
            return outputs
        lane.arena.trim(payload.size)
        reusable = True
        if isinstance(answer, Failure):
            raise errors.from_reason(answer.reason, answer.message)
        return None
    finally:
        if reusable:
            pool.release(lane)
        else:
            pool.discard(lane)  # Which cancels the request, if it is still running.


async def by_grpc(
    connection: Connection,
    request: Request,
    payload: Payload,
    deadline: float | None,
    *,
    profile: bool = False,
) -> tuple[dict[str, Any], Reply]:
    """The outputs, and what else the daemon said."""
    head = inference_pb2.StreamInferRequest(head=protos.request_to_proto(request))
    head.head.profile = profile

    def parts() -> Iterator[inference_pb2.StreamInferRequest]:
        yield head
        for chunk in payload.chunks():
            yield inference_pb2.StreamInferRequest(chunk=chunk)

    return await connection.stream(connection.inference.StreamInfer, parts, _receive, deadline)


async def _receive(
    parts: AsyncGenerator[inference_pb2.StreamInferResponse],
) -> tuple[dict[str, Any], Reply]:
    reply = protos.reply_from_proto((await anext(parts)).head)
    payload, received = np.empty(reply.payload_size, np.uint8).data, 0
    async for part in parts:
        chunk = part.chunk
        payload[received : received + len(chunk)] = chunk
        received += len(chunk)
    return _outputs(reply, payload[:received]), reply


def _outputs(reply: Reply, payload: memoryview) -> dict[str, Any]:
    outputs = {}
    for name, value in reply.outputs.items():
        outputs[name] = decode(value, payload)
    return outputs
