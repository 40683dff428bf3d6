"""The services that run models: InferenceService and SessionService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, closing
from typing import Any

from inferd.errors import Error, FailedPrecondition, InvalidArgument, StateLost
from inferd.v1 import inference_pb2, inference_pb2_grpc, sessions_pb2, sessions_pb2_grpc
from inferd.wire import protos
from inferd.wire.frames import PROTOCOL_VERSION, Reply
from inferd.wire.messages import build
from inferd.wire.sizes import CHUNK_SIZE
from inferd_daemon.calls.inference import Inference, RemoteSession, Sessions
from inferd_daemon.calls.lanes import issue_ticket
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.limits import idle_error
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.grpc.streams import MAX_INLINE, CallStreams, chunks_in
from inferd_daemon.serving.guard import (
    caller,
    check_offered,
    check_version,
    require_admin,
    sign,
)
from inferd_daemon.supervisor.engines import Engines

_STREAM_INFER = "/inferd.v1.InferenceService/StreamInfer"
_RUN_SESSION = "/inferd.v1.SessionService/RunSession"


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(
        self, inference: Inference, catalog: Catalog, engines: Engines, streams: CallStreams
    ) -> None:
        self._catalog = catalog
        self._inference, self._engines, self._streams = inference, engines, streams

    async def Infer(
        self, request: inference_pb2.InferRequest, context: Any
    ) -> inference_pb2.InferResponse:
        async with self._run(request, payloads.chunks_of(b"")) as (reply, payload):
            if len(payload) > MAX_INLINE:
                raise InvalidArgument("the outputs are too large for one message; use StreamInfer")
            protos.fill_reply(response := inference_pb2.InferResponse(), reply, inline=payload)
            return response

    async def StreamInfer(
        self, parts: AsyncIterator[inference_pb2.StreamInferRequest], context: Any
    ) -> AsyncIterator[inference_pb2.StreamInferResponse]:
        async for part in self._streams.heads(parts := aiter(parts), _STREAM_INFER):
            chunks = chunks_in(parts, part.head.payload_size)
            async with self._run(part.head, chunks) as (reply, payload):
                protos.fill_reply((response := inference_pb2.StreamInferResponse()).head, reply)
                yield response
                for start in range(0, len(payload), CHUNK_SIZE):
                    yield inference_pb2.StreamInferResponse(
                        chunk=bytes(payload[start : start + CHUNK_SIZE])
                    )

    async def OpenLane(
        self, request: inference_pb2.OpenLaneRequest, context: Any
    ) -> inference_pb2.OpenLaneResponse:
        if not context.peer().startswith("unix:"):
            raise FailedPrecondition("lanes are offered on the daemon's Unix socket only")
        if PROTOCOL_VERSION not in request.protocol_versions:
            raise FailedPrecondition(
                f"this daemon speaks version {PROTOCOL_VERSION} of the lane protocol"
            )
        engine = self._engines.for_lane(request.device)
        return inference_pb2.OpenLaneResponse(
            protocol_version=PROTOCOL_VERSION,
            socket_path=engine.socket_path,
            ticket=await issue_ticket(engine, for_daemon=False),
        )

    def _run(
        self, message: inference_pb2.InferRequest, chunks: AsyncIterator[bytes]
    ) -> AbstractAsyncContextManager[tuple[Reply, memoryview]]:
        if message.profile:
            require_admin("trace a call")
        check_version(message.version)
        check_offered(self._catalog, message.model)
        sign(call := protos.request_from_proto(message))
        call.suspect &= caller.get().is_admin  # A suspect holds up every other call.
        return self._inference.run(call, chunks, profile=message.profile)


class SessionService(sessions_pb2_grpc.SessionServiceServicer):
    def __init__(self, sessions: Sessions, catalog: Catalog, streams: CallStreams) -> None:
        self._sessions, self._catalog, self._streams = sessions, catalog, streams

    async def RunSession(
        self, parts: AsyncIterator[sessions_pb2.RunSessionRequest], context: Any
    ) -> AsyncIterator[sessions_pb2.RunSessionResponse]:
        heads = self._streams.heads(parts := aiter(parts), _RUN_SESSION, in_session=True)
        with closing(RemoteSession(self._sessions)) as session:
            while part := await self._next(heads):
                chunks = chunks_in(parts, part.head.call.payload_size)
                try:
                    check_version(part.head.call.version)
                    check_offered(self._catalog, part.head.call.model)
                    step = protos.step_from_proto(part.head)
                    sign(step.request)
                    async with session.step(step, chunks) as (reply, payload):
                        protos.fill_reply(
                            (response := sessions_pb2.RunSessionResponse()).head, reply
                        )
                        yield response
                        async for chunk in payloads.chunks_of(payload):
                            yield sessions_pb2.RunSessionResponse(chunk=chunk)
                except StateLost:
                    raise
                except Error as error:
                    async for _ in chunks:  # Those that the step was refused before.
                        pass
                    yield sessions_pb2.RunSessionResponse(
                        failure=sessions_pb2.Failure(reason=error.reason, message=str(error))
                    )
                if part.head.action == sessions_pb2.ACTION_CLOSE:
                    return

    async def PlaceSession(
        self, request: sessions_pb2.PlaceSessionRequest, context: Any
    ) -> sessions_pb2.PlaceSessionResponse:
        engine = await self._sessions.place(request.model, request.version, request.device)
        return sessions_pb2.PlaceSessionResponse(device=engine.device)

    async def ListSessions(
        self, request: sessions_pb2.ListSessionsRequest, context: Any
    ) -> sessions_pb2.ListSessionsResponse:
        return build(sessions_pb2.ListSessionsResponse, sessions=await self._sessions.describe())

    async def _next(self, heads: AsyncIterator[Any]) -> Any:
        """A caller whose machine has vanished never ends its stream."""
        try:
            async with asyncio.timeout((limit := self._sessions.idle_time) or None):
                return await anext(heads, None)
        except TimeoutError:
            raise idle_error(limit) from None
