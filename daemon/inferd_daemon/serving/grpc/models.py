"""The gRPC services for models: loads, uploads, the cache, compiling, tuning, inner tensors."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from inferd.analysis.intermediates import Selection
from inferd.errors import InvalidArgument
from inferd.types import File, ModelOptions, Progress, TuneOptions
from inferd.v1 import (
    blobs_pb2,
    blobs_pb2_grpc,
    cache_pb2,
    cache_pb2_grpc,
    compiler_pb2,
    compiler_pb2_grpc,
    intermediates_pb2,
    intermediates_pb2_grpc,
    models_pb2,
    models_pb2_grpc,
    tuning_pb2,
    tuning_pb2_grpc,
)
from inferd.wire import protos
from inferd.wire.messages import build, read
from inferd_daemon import memory
from inferd_daemon.ipc import payloads
from inferd_daemon.models.catalog import Catalog, Load, Update
from inferd_daemon.models.exports import Compile, Exporter
from inferd_daemon.models.inspections import Inspection, Inspector
from inferd_daemon.models.leases import Lease, ModelLeases
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.sharing import Share, SharedModels
from inferd_daemon.models.tuning import Tuner
from inferd_daemon.serving.grpc.streams import LeaseStreams, head_and_chunks, with_progress
from inferd_daemon.serving.guard import caller, check_offered, check_version, request_id
from inferd_daemon.storage.blobs import Blobs
from inferd_daemon.storage.cache import DiskCache


class ModelService(models_pb2_grpc.ModelServiceServicer):
    def __init__(
        self, catalog: Catalog, leases: ModelLeases, sharing: SharedModels, streams: LeaseStreams
    ) -> None:
        self._catalog, self._leases, self._streams = catalog, leases, streams
        self._sharing = sharing

    async def LoadModel(
        self, request: models_pb2.LoadModelRequest, context: Any
    ) -> AsyncIterator[models_pb2.LoadModelResponse]:
        work = partial(self._catalog.load, read(request, Load))
        async with aclosing(with_progress(work)) as events:
            async for event in events:
                field = "progress" if isinstance(event, Progress) else "model"
                yield build(models_pb2.LoadModelResponse, **{field: event})

    async def LeaseModel(
        self, requests: AsyncIterator[models_pb2.LeaseModelRequest], context: Any
    ) -> AsyncIterator[models_pb2.LeaseModelResponse]:
        async with self._streams.holding(requests) as (request, releases):
            lease = Lease(replace(read(request.load, Load), temporary=True))
            releases.push_async_callback(self._leases.release, lease)
            async with aclosing(with_progress(partial(self._leases.acquire, lease))) as events:
                async for event in events:
                    field = "progress" if isinstance(event, Progress) else "model"
                    yield build(models_pb2.LeaseModelResponse, **{field: event})

    async def ShareModel(
        self, requests: AsyncIterator[models_pb2.ShareModelRequest], context: Any
    ) -> AsyncIterator[models_pb2.ShareModelResponse]:
        async with self._streams.holding(requests := aiter(requests)) as (request, releases):
            lease = self._sharing.lease(share := read(request, Share))
            releases.push_async_callback(self._sharing.release, lease)
            work = partial(self._sharing.acquire, lease, share)
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    field = "progress" if isinstance(event, Progress) else "model"
                    yield build(models_pb2.ShareModelResponse, **{field: event})
            async with aclosing(self._streams.changes(requests, lease.changed)) as changes:
                async for _ in changes:
                    model = self._sharing.model_for(lease, share)
                    yield build(models_pb2.ShareModelResponse, model=model)

    async def GetModel(
        self, request: models_pb2.GetModelRequest, context: Any
    ) -> models_pb2.GetModelResponse:
        check_version(request.version)
        check_offered(self._catalog, request.name)
        model = await self._catalog.describe(request.name, request.version)
        return build(models_pb2.GetModelResponse, model=model)

    async def ListModels(
        self, request: models_pb2.ListModelsRequest, context: Any
    ) -> models_pb2.ListModelsResponse:
        models = self._catalog.list(with_shared=caller.get().is_admin)
        return await asyncio.to_thread(build, models_pb2.ListModelsResponse, models=models)

    async def UpdateModel(
        self, request: models_pb2.UpdateModelRequest, context: Any
    ) -> models_pb2.UpdateModelResponse:
        model = await self._catalog.update(read(request, Update))
        return build(models_pb2.UpdateModelResponse, model=model)

    async def RollbackModel(
        self, request: models_pb2.RollbackModelRequest, context: Any
    ) -> models_pb2.RollbackModelResponse:
        model = await self._catalog.rollback(request.name, request.version)
        return build(models_pb2.RollbackModelResponse, model=model)

    async def UnloadModel(
        self, request: models_pb2.UnloadModelRequest, context: Any
    ) -> models_pb2.UnloadModelResponse:
        await self._catalog.unload(request.name)
        return models_pb2.UnloadModelResponse()

    async def RemoveModel(
        self, request: models_pb2.RemoveModelRequest, context: Any
    ) -> models_pb2.RemoveModelResponse:
        await self._catalog.remove(request.name)
        return models_pb2.RemoveModelResponse()


class BlobService(blobs_pb2_grpc.BlobServiceServicer):
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def FindMissingBlobs(
        self, request: blobs_pb2.FindMissingBlobsRequest, context: Any
    ) -> blobs_pb2.FindMissingBlobsResponse:
        return blobs_pb2.FindMissingBlobsResponse(digests=self._blobs.missing(request.digests))

    async def UploadBlob(
        self, parts: AsyncIterator[blobs_pb2.UploadBlobRequest], context: Any
    ) -> blobs_pb2.UploadBlobResponse:
        parts = aiter(parts)
        if (first := await anext(parts, None)) is None:
            raise InvalidArgument("an upload begins with the file's digest and size")

        async def chunks() -> AsyncIterator[bytes]:
            yield first.chunk
            async for part in parts:
                yield part.chunk

        await self._blobs.receive(first.digest, first.size, chunks())
        memory.give_back()
        return blobs_pb2.UploadBlobResponse()


class CacheService(cache_pb2_grpc.CacheServiceServicer):
    def __init__(self, cache: DiskCache, leftovers: Leftovers) -> None:
        self._cache, self._leftovers = cache, leftovers

    async def ListCacheEntries(
        self, request: cache_pb2.ListCacheEntriesRequest, context: Any
    ) -> cache_pb2.ListCacheEntriesResponse:
        return build(
            cache_pb2.ListCacheEntriesResponse, entries=await asyncio.to_thread(self._cache.entries)
        )

    async def VerifyCache(
        self, request: cache_pb2.VerifyCacheRequest, context: Any
    ) -> cache_pb2.VerifyCacheResponse:
        return build(
            cache_pb2.VerifyCacheResponse, entries=await asyncio.to_thread(self._cache.verify)
        )

    async def PruneCache(
        self, request: cache_pb2.PruneCacheRequest, context: Any
    ) -> cache_pb2.PruneCacheResponse:
        max_size = request.max_size if request.HasField("max_size") else None
        return build(cache_pb2.PruneCacheResponse, entries=await self._leftovers.prune(max_size))


class CompilerService(compiler_pb2_grpc.CompilerServiceServicer):
    def __init__(self, exporter: Exporter, scratch: Path) -> None:
        self._exporter, self._scratch = exporter, scratch

    async def CompileModel(
        self, request: compiler_pb2.CompileModelRequest, context: Any
    ) -> AsyncIterator[compiler_pb2.CompileModelResponse]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            work = partial(self._exporter.export, read(request, Compile), Path(folder))
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        yield build(compiler_pb2.CompileModelResponse, progress=event)
                    else:
                        yield build(compiler_pb2.CompileModelResponse, compiled=(compiled := event))
            for each in compiled.files:
                async for chunk in payloads.chunks_of_file(Path(folder, each.name)):
                    yield compiler_pb2.CompileModelResponse(chunk=chunk)


class TuningService(tuning_pb2_grpc.TuningServiceServicer):
    def __init__(self, tuner: Tuner, scratch: Path) -> None:
        self._tuner, self._scratch = tuner, scratch

    async def TuneModel(
        self, parts: AsyncIterator[tuning_pb2.TuneModelRequest], context: Any
    ) -> AsyncIterator[tuning_pb2.TuneModelResponse]:
        head, chunks = await head_and_chunks(parts)
        calls = [protos.request_from_proto(each) for each in (head.call, *head.more_calls)]
        options = read(head.options, TuneOptions)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            work = partial(self._tuner.tune, calls, options, chunks, Path(folder))
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        yield build(tuning_pb2.TuneModelResponse, progress=event)
                    else:
                        yield build(tuning_pb2.TuneModelResponse, report=(report := event))
            if report.file:
                async for chunk in payloads.chunks_of_file(Path(folder, report.file.name)):
                    yield tuning_pb2.TuneModelResponse(chunk=chunk)

    async def ResetTuning(
        self, request: tuning_pb2.ResetTuningRequest, context: Any
    ) -> tuning_pb2.ResetTuningResponse:
        model = await self._tuner.reset(request.name, request.programs)
        return build(tuning_pb2.ResetTuningResponse, model=model)


class IntermediateService(intermediates_pb2_grpc.IntermediateServiceServicer):
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    async def GetIntermediates(
        self, parts: AsyncIterator[intermediates_pb2.GetIntermediatesRequest], context: Any
    ) -> AsyncIterator[intermediates_pb2.GetIntermediatesResponse]:
        head, chunks = await head_and_chunks(parts)
        with self._inspector.destination() as saved:
            work = partial(self._inspector.inspect, _inspection(head), chunks, saved)
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        yield build(intermediates_pb2.GetIntermediatesResponse, progress=event)
                    else:  # A large graph's survey takes too long to translate on the event loop.
                        translate = partial(
                            build, intermediates_pb2.GetIntermediatesResponse, survey=event
                        )
                        yield await asyncio.to_thread(translate)
            async for chunk in payloads.chunks_of_file(saved):
                yield intermediates_pb2.GetIntermediatesResponse(chunk=chunk)

    async def ListModelFiles(
        self, request: intermediates_pb2.ListModelFilesRequest, context: Any
    ) -> intermediates_pb2.ListModelFilesResponse:
        files = self._inspector.files(request.name, request.version)
        return build(intermediates_pb2.ListModelFilesResponse, files=files)


def _inspection(head: intermediates_pb2.IntermediatesHead) -> Inspection:
    return Inspection(
        call=protos.request_from_proto(head.call, request_id.get()),
        selection=read(head.selection, Selection),
        files=tuple(read(file, File) for file in head.files),
        options=read(head.options, ModelOptions) if head.HasField("options") else None,
    )
