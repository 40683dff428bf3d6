"""TraceService."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from inferd.types import CaptureOptions
from inferd.v1 import traces_pb2 as pb
from inferd.v1 import traces_pb2_grpc
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.messages import build, read
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.traces.recorder import Recorder


class TraceService(traces_pb2_grpc.TraceServiceServicer):
    def __init__(self, recorder: Recorder, catalog: Catalog) -> None:
        self._recorder, self._catalog = recorder, catalog

    async def StartTrace(
        self, request: pb.StartTraceRequest, context: Any
    ) -> pb.StartTraceResponse:
        options = read(request.options, CaptureOptions)
        for name in options.models:
            self._catalog.registration(name)
        capture = await self._recorder.start(options, request.id)
        return build(pb.StartTraceResponse, capture=capture)

    async def StopTrace(self, request: pb.StopTraceRequest, context: Any) -> pb.StopTraceResponse:
        return build(pb.StopTraceResponse, capture=await self._recorder.stop(request.id))

    async def ListTraces(
        self, request: pb.ListTracesRequest, context: Any
    ) -> pb.ListTracesResponse:
        return build(pb.ListTracesResponse, captures=self._recorder.list())

    async def PullTrace(
        self, request: pb.PullTraceRequest, context: Any
    ) -> AsyncIterator[pb.PullTraceResponse]:
        with await self._recorder.open(request.id) as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
                yield pb.PullTraceResponse(chunk=chunk)

    async def RemoveTrace(
        self, request: pb.RemoveTraceRequest, context: Any
    ) -> pb.RemoveTraceResponse:
        await self._recorder.remove(request.id)
        return pb.RemoveTraceResponse()
