"""InferenceService."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

from inferd.errors import FailedPrecondition, InvalidArgument
from inferd.v1 import inference_pb2 as pb
from inferd.v1 import inference_pb2_grpc
from inferd.wire import protos
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.frames import PROTOCOL_VERSION
from inferd_daemon.api.activity import Activity
from inferd_daemon.api.interceptor import request_id
from inferd_daemon.inference import Inference
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.lanes import issue_ticket

_MAX_INLINE = 2**31 - 2**20


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, inference: Inference, engines: Engines, activity: Activity) -> None:
        self._inference, self._engines, self._activity = inference, engines, activity

    async def Infer(self, request: pb.InferRequest, context: Any) -> pb.InferResponse:
        call = protos.request_from_proto(request, request_id.get(), context.peer())
        answer = self._inference.run(call, _chunks(_nothing()), profile=request.profile)
        async with answer as (reply, payload):
            if len(payload) > _MAX_INLINE:
                raise InvalidArgument("the outputs are too large for one message; use StreamInfer")
            protos.fill_reply(response := pb.InferResponse(), reply, inline=payload)
            return response

    async def StreamInfer(
        self, parts: AsyncIterator[pb.StreamInferRequest], context: Any
    ) -> AsyncIterator[pb.StreamInferResponse]:
        parts, peer, stream_id = aiter(parts), context.peer(), request_id.get()
        for number in itertools.count():
            with self._activity.resting():
                part = await anext(parts, None)
            if part is None:
                return
            if not part.HasField("head"):
                raise InvalidArgument("a call must begin with a head, and have no chunks to spare")
            request_id.set(id := f"{stream_id}.{number}" if number else stream_id)
            call = protos.request_from_proto(part.head, id, peer)
            answer = self._inference.run(call, _chunks(parts), profile=part.head.profile)
            async with answer as (reply, payload):
                protos.fill_reply((response := pb.StreamInferResponse()).head, reply)
                yield response
                for start in range(0, len(payload), CHUNK_SIZE):
                    yield pb.StreamInferResponse(chunk=bytes(payload[start : start + CHUNK_SIZE]))

    async def OpenLane(self, request: pb.OpenLaneRequest, context: Any) -> pb.OpenLaneResponse:
        if not context.peer().startswith("unix:"):
            raise FailedPrecondition("lanes are offered on the daemon's Unix socket only")
        if PROTOCOL_VERSION not in request.protocol_versions:
            raise FailedPrecondition(
                f"this daemon speaks version {PROTOCOL_VERSION} of the lane protocol"
            )
        engines = self._engines
        engine = next((each for each in engines if each.device == request.device), engines.first)
        return pb.OpenLaneResponse(
            protocol_version=PROTOCOL_VERSION,
            socket_path=engine.socket_path,
            ticket=await issue_ticket(engine, for_daemon=False),
        )


async def _chunks(parts: AsyncIterator[pb.StreamInferRequest]) -> AsyncIterator[bytes]:
    while (part := await anext(parts, None)) is not None and not part.HasField("head"):
        yield part.chunk


async def _nothing() -> AsyncIterator[pb.StreamInferRequest]:
    return
    yield
