"""SessionService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from inferd.errors import Error, StateLost
from inferd.v1 import sessions_pb2 as pb
from inferd.v1 import sessions_pb2_grpc
from inferd.wire import protos
from inferd.wire.messages import build
from inferd_daemon import payloads
from inferd_daemon.api.chunked import LastingStreams, chunks_in
from inferd_daemon.api.guard import caller_name, check_version
from inferd_daemon.api.interceptor import request_id
from inferd_daemon.ipc.limits import idled
from inferd_daemon.sessions import Relay, Sessions

_RUN_SESSION = "/inferd.v1.SessionService/RunSession"


class SessionService(sessions_pb2_grpc.SessionServiceServicer):
    def __init__(self, sessions: Sessions, streams: LastingStreams) -> None:
        self._sessions, self._streams = sessions, streams

    async def RunSession(
        self, parts: AsyncIterator[pb.RunSessionRequest], context: Any
    ) -> AsyncIterator[pb.RunSessionResponse]:
        heads = self._streams.heads(parts := aiter(parts), _RUN_SESSION, context, in_session=True)
        with closing(Relay(self._sessions)) as relay:
            while part := await self._next(heads):
                chunks = chunks_in(parts, part.head.call.payload_size)
                peer = caller_name(context)
                try:
                    check_version(part.head.call.version)
                    step = protos.step_from_proto(part.head, request_id.get(), peer)
                    async with relay.step(step, chunks) as (reply, payload):
                        protos.fill_reply((response := pb.RunSessionResponse()).head, reply)
                        yield response
                        async for chunk in payloads.chunks_of(payload):
                            yield pb.RunSessionResponse(chunk=chunk)
                except StateLost:
                    raise
                except Error as error:
                    async for _ in chunks:  # Those that the step was refused before.
                        pass
                    yield pb.RunSessionResponse(
                        failure=pb.Failure(reason=error.reason, message=str(error))
                    )
                if part.head.action == pb.ACTION_CLOSE:
                    return

    async def PlaceSession(
        self, request: pb.PlaceSessionRequest, context: Any
    ) -> pb.PlaceSessionResponse:
        engine = await self._sessions.place(request.model, request.version, request.device)
        return pb.PlaceSessionResponse(device=engine.device)

    async def ListSessions(
        self, request: pb.ListSessionsRequest, context: Any
    ) -> pb.ListSessionsResponse:
        return build(pb.ListSessionsResponse, sessions=await self._sessions.describe())

    async def _next(self, heads: AsyncIterator[Any]) -> Any:
        """A caller whose machine has vanished never ends its stream."""
        try:
            async with asyncio.timeout((limit := self._sessions.idle_time) or None):
                return await anext(heads, None)
        except TimeoutError:
            raise idled(limit) from None
