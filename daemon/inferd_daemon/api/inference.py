"""InferenceService."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from inferd.errors import FailedPrecondition, InvalidArgument
from inferd.v1 import inference_pb2 as pb
from inferd.v1 import inference_pb2_grpc
from inferd.wire import protos
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.frames import PROTOCOL_VERSION, Reply
from inferd_daemon import payloads
from inferd_daemon.api.chunked import MAX_INLINE, LastingStreams, chunks_in
from inferd_daemon.api.guard import caller, caller_name, check_version, require_admin
from inferd_daemon.api.interceptor import request_id
from inferd_daemon.inference import Inference
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.lanes import issue_ticket

_STREAM_INFER = "/inferd.v1.InferenceService/StreamInfer"


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, inference: Inference, engines: Engines, streams: LastingStreams) -> None:
        self._inference, self._engines, self._streams = inference, engines, streams

    async def Infer(self, request: pb.InferRequest, context: Any) -> pb.InferResponse:
        async with self._run(request, context, payloads.chunks_of(b"")) as (reply, payload):
            if len(payload) > MAX_INLINE:
                raise InvalidArgument("the outputs are too large for one message; use StreamInfer")
            protos.fill_reply(response := pb.InferResponse(), reply, inline=payload)
            return response

    async def StreamInfer(
        self, parts: AsyncIterator[pb.StreamInferRequest], context: Any
    ) -> AsyncIterator[pb.StreamInferResponse]:
        async for part in self._streams.heads(parts := aiter(parts), _STREAM_INFER, context):
            chunks = chunks_in(parts, part.head.payload_size)
            async with self._run(part.head, context, chunks) as (reply, payload):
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

    def _run(
        self, message: pb.InferRequest, context: Any, chunks: AsyncIterator[bytes]
    ) -> AbstractAsyncContextManager[tuple[Reply, memoryview]]:
        if message.profile:
            require_admin("trace a call")
        check_version(message.version)
        call = protos.request_from_proto(message, request_id.get(), caller_name(context))
        call.suspect &= caller.get().is_admin  # A suspect holds up every other call.
        return self._inference.run(call, chunks, profile=message.profile)
