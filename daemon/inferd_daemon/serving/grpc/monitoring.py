"""The gRPC services that report on the daemon: status, devices, usage, history and traces."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from inferd.types import Capture, CaptureOptions, Status, Usage
from inferd.v1 import (
    devices_pb2,
    devices_pb2_grpc,
    history_pb2,
    history_pb2_grpc,
    status_pb2,
    status_pb2_grpc,
    traces_pb2,
    traces_pb2_grpc,
    usage_pb2,
    usage_pb2_grpc,
)
from inferd.wire.messages import build, read
from inferd.wire.sizes import CHUNK_SIZE
from inferd_daemon.history import queries
from inferd_daemon.history.journal import Journal
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.grpc.streams import LeaseStreams
from inferd_daemon.serving.guard import caller
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.traces.recorder import CaptureControl


class StatusService(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    async def GetStatus(
        self, request: status_pb2.GetStatusRequest, context: Any
    ) -> status_pb2.GetStatusResponse:
        status = replace(self._status(), balanced=caller.get().is_balanced)
        if status.captures and not caller.get().is_admin:  # One may name a program's shared model.
            bare = [replace(c, options=replace(c.options, models=())) for c in status.captures]
            status = replace(status, capture=bare[-1], captures=tuple(bare))
        return build(status_pb2.GetStatusResponse, status=status)


class DeviceService(devices_pb2_grpc.DeviceServiceServicer):
    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    async def ListDevices(
        self, request: devices_pb2.ListDevicesRequest, context: Any
    ) -> devices_pb2.ListDevicesResponse:
        return build(devices_pb2.ListDevicesResponse, devices=await self._engines.describe())


class UsageService(usage_pb2_grpc.UsageServiceServicer):
    def __init__(self, usage: Callable[[], Usage]) -> None:
        self._usage = usage

    async def GetUsage(
        self, request: usage_pb2.GetUsageRequest, context: Any
    ) -> usage_pb2.GetUsageResponse:
        return build(usage_pb2.GetUsageResponse, usage=self._usage())


class HistoryService(history_pb2_grpc.HistoryServiceServicer):
    def __init__(self, journal: Journal, catalog: Catalog) -> None:
        self._journal, self._catalog = journal, catalog

    async def GetHistory(
        self, request: history_pb2.GetHistoryRequest, context: Any
    ) -> history_pb2.GetHistoryResponse:
        history = await queries.read(self._journal, read(request, queries.Query))
        if request.model and not history.periods and not any(i.model for i in history.incidents):
            self._catalog.registration(request.model)  # A removed model still has its history.
        return await asyncio.to_thread(build, history_pb2.GetHistoryResponse, history=history)

    async def PullHistory(
        self, request: history_pb2.PullHistoryRequest, context: Any
    ) -> AsyncIterator[history_pb2.PullHistoryResponse]:
        query, store = read(request, queries.Query), self._journal.store
        part, is_known = partial(build, history_pb2.PullHistoryResponse), not query.model
        await self._journal.flush()
        yield part(time=datetime.now(UTC))
        async with aclosing(store.steps(query.model, query.start)) as pages:
            async for steps in pages:
                is_known |= bool(steps)
                yield await asyncio.to_thread(part, steps=steps)
        async for events in store.events(query.model, query.start):
            is_known |= any(event.model for event in events)
            yield await asyncio.to_thread(part, incidents=list(map(queries.incident, events)))
        if not is_known:
            self._catalog.registration(query.model)


class TraceService(traces_pb2_grpc.TraceServiceServicer):
    def __init__(self, recorder: CaptureControl, catalog: Catalog, streams: LeaseStreams) -> None:
        self._recorder, self._catalog, self._streams = recorder, catalog, streams

    async def StartTrace(
        self, request: traces_pb2.StartTraceRequest, context: Any
    ) -> traces_pb2.StartTraceResponse:
        return build(traces_pb2.StartTraceResponse, capture=await self._start(request))

    async def LeaseTrace(
        self, requests: AsyncIterator[traces_pb2.LeaseTraceRequest], context: Any
    ) -> AsyncIterator[traces_pb2.LeaseTraceResponse]:
        async with self._streams.holding(requests) as (request, releases):
            releases.callback(self._recorder.release, capture := await self._start(request.start))
            yield build(traces_pb2.LeaseTraceResponse, capture=capture)

    async def StopTrace(
        self, request: traces_pb2.StopTraceRequest, context: Any
    ) -> traces_pb2.StopTraceResponse:
        return build(traces_pb2.StopTraceResponse, capture=await self._recorder.stop(request.id))

    async def ListTraces(
        self, request: traces_pb2.ListTracesRequest, context: Any
    ) -> traces_pb2.ListTracesResponse:
        return build(traces_pb2.ListTracesResponse, captures=self._recorder.list())

    async def PullTrace(
        self, request: traces_pb2.PullTraceRequest, context: Any
    ) -> AsyncIterator[traces_pb2.PullTraceResponse]:
        with await self._recorder.open(request.id) as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
                yield traces_pb2.PullTraceResponse(chunk=chunk)

    async def RemoveTrace(
        self, request: traces_pb2.RemoveTraceRequest, context: Any
    ) -> traces_pb2.RemoveTraceResponse:
        await self._recorder.remove(request.id)
        return traces_pb2.RemoveTraceResponse()

    async def _start(self, request: traces_pb2.StartTraceRequest) -> Capture:
        options = read(request.options, CaptureOptions)
        for name in options.models:
            self._catalog.registration(name)
        return await self._recorder.start(options, request.id)
