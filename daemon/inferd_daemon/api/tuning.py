"""TuningService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from inferd.types import Progress, TuneOptions
from inferd.v1 import tuning_pb2 as pb
from inferd.v1 import tuning_pb2_grpc
from inferd.wire import protos
from inferd.wire.messages import build, read
from inferd_daemon.api.chunked import head_and_chunks
from inferd_daemon.api.progress import with_progress
from inferd_daemon.models.tuning import Tuner


class TuningService(tuning_pb2_grpc.TuningServiceServicer):
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner

    async def TuneModel(
        self, parts: AsyncIterator[pb.TuneModelRequest], context: Any
    ) -> AsyncIterator[pb.TuneModelResponse]:
        head, chunks = await head_and_chunks(parts)
        call, options = protos.request_from_proto(head.call), read(head.options, TuneOptions)
        work = partial(self._tuner.tune, call, options, chunks)
        async with aclosing(with_progress(work)) as events:
            async for event in events:
                field = "progress" if isinstance(event, Progress) else "report"
                yield build(pb.TuneModelResponse, **{field: event})

    async def ResetTuning(
        self, request: pb.ResetTuningRequest, context: Any
    ) -> pb.ResetTuningResponse:
        return build(pb.ResetTuningResponse, model=await self._tuner.reset(request.name))
