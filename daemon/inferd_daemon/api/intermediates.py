"""IntermediateService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from inferd.analysis.intermediates import Selection
from inferd.types import File, ModelOptions, Progress
from inferd.v1 import intermediates_pb2 as pb
from inferd.v1 import intermediates_pb2_grpc
from inferd.wire import protos
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.messages import build, read
from inferd_daemon.api.chunked import head_and_chunks
from inferd_daemon.api.interceptor import request_id
from inferd_daemon.api.progress import with_progress
from inferd_daemon.models.inspections import Inspection, Inspector


class IntermediateService(intermediates_pb2_grpc.IntermediateServiceServicer):
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    async def GetIntermediates(
        self, parts: AsyncIterator[pb.GetIntermediatesRequest], context: Any
    ) -> AsyncIterator[pb.GetIntermediatesResponse]:
        head, chunks = await head_and_chunks(parts)
        with self._inspector.destination() as saved:
            work = partial(self._inspector.inspect, _order(head), chunks, saved)
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        yield build(pb.GetIntermediatesResponse, progress=event)
                    else:  # A large graph's survey takes too long to translate on the event loop.
                        translate = partial(build, pb.GetIntermediatesResponse, survey=event)
                        yield await asyncio.to_thread(translate)
            with saved.open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
                    yield pb.GetIntermediatesResponse(chunk=chunk)

    async def ListModelFiles(
        self, request: pb.ListModelFilesRequest, context: Any
    ) -> pb.ListModelFilesResponse:
        files = self._inspector.files(request.name, request.version)
        return build(pb.ListModelFilesResponse, files=files)


def _order(head: pb.IntermediatesHead) -> Inspection:
    return Inspection(
        call=protos.request_from_proto(head.call, request_id.get()),
        selection=read(head.selection, Selection),
        files=tuple(read(file, File) for file in head.files),
        options=read(head.options, ModelOptions) if head.HasField("options") else None,
    )
