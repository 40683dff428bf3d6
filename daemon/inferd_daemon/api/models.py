"""ModelService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from inferd.types import Progress
from inferd.v1 import models_pb2 as pb
from inferd.v1 import models_pb2_grpc
from inferd.wire.messages import build, read
from inferd_daemon.api.guard import check_version
from inferd_daemon.api.progress import with_progress
from inferd_daemon.models.catalog import Catalog, Load, Update


class ModelService(models_pb2_grpc.ModelServiceServicer):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def LoadModel(
        self, request: pb.LoadModelRequest, context: Any
    ) -> AsyncIterator[pb.LoadModelResponse]:
        work = partial(self._catalog.load, read(request, Load))
        async with aclosing(with_progress(work)) as events:
            async for event in events:
                field = "progress" if isinstance(event, Progress) else "model"
                yield build(pb.LoadModelResponse, **{field: event})

    async def GetModel(self, request: pb.GetModelRequest, context: Any) -> pb.GetModelResponse:
        check_version(request.version)
        model = await self._catalog.describe(request.name, request.version)
        return build(pb.GetModelResponse, model=model)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Any
    ) -> pb.ListModelsResponse:
        return build(pb.ListModelsResponse, models=self._catalog.list())

    async def UpdateModel(
        self, request: pb.UpdateModelRequest, context: Any
    ) -> pb.UpdateModelResponse:
        model = await self._catalog.update(read(request, Update))
        return build(pb.UpdateModelResponse, model=model)

    async def RollbackModel(
        self, request: pb.RollbackModelRequest, context: Any
    ) -> pb.RollbackModelResponse:
        model = await self._catalog.rollback(request.name, request.version)
        return build(pb.RollbackModelResponse, model=model)

    async def UnloadModel(
        self, request: pb.UnloadModelRequest, context: Any
    ) -> pb.UnloadModelResponse:
        await self._catalog.unload(request.name)
        return pb.UnloadModelResponse()

    async def RemoveModel(
        self, request: pb.RemoveModelRequest, context: Any
    ) -> pb.RemoveModelResponse:
        await self._catalog.remove(request.name)
        return pb.RemoveModelResponse()
